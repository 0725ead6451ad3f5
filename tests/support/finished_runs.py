"""Small finished runs with known ground truth, created once per process."""

import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import healpy as hp
import numpy as np
import pandas as pd
from PIL import Image

import anomaly
from tests.support.galaxy_images import make_field, make_position_grid, pixels_to_sky, save_fits
from tests.support.sky_maps import compute_latitudes, make_blob, make_random_sky, write_map

MARKUP = "<img src=x onerror=alert(1)>"
PAIRS = [3, 11, 19, 26, 40, 47]  # the galaxies of the mosaic that have a second nucleus
SPOTS = [(40, 50, 1), (200, -35, -1), (310, 25, 1)]  # l, b and sign
_temporary_directory = tempfile.TemporaryDirectory()
RUNS_DIRECTORY = Path(_temporary_directory.name)


def copy_run(run, directory):
    """Copy `run` into `directory` with its file times, so that a test may write into it."""
    return Path(shutil.copytree(run, directory / "run"))


def read_metrics(run):
    """Return the content of the run's `metrics.json`, which must be strict JSON."""

    def reject_constant(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(
        (run / "metrics.json").read_text(encoding="utf-8"), parse_constant=reject_constant
    )


@cache
def get_mosaic_run():
    """Return a run on 49 galaxies of rising flux. `known.csv` and `labels.csv` name `PAIRS`."""
    positions = np.array(make_position_grid(760))
    image = make_field(positions[PAIRS] + [9, 4], (760, 760), peak=45)
    for index, position in enumerate(positions):
        image += make_field([position], (760, 760), peak=40 + 2 * index) - make_field(
            [], (760, 760)
        )
    ra, dec = pixels_to_sky(positions)
    ids = [f"g{index}" for index in range(len(positions))]
    sources = pd.DataFrame({"id": ids, "ra": ra, "dec": dec, "z": np.arange(len(ra)) / 16})
    sources.to_csv(RUNS_DIRECTORY / "sources.csv", index=False)
    known = sources.iloc[PAIRS].assign(name=[MARKUP, "=1+1", "c", "d", "e", "f"])
    known[["name", "ra", "dec"]].to_csv(RUNS_DIRECTORY / "known.csv", index=False)
    labels = sources[["id"]].assign(is_outlier=sources.index.isin(PAIRS))
    labels.to_csv(RUNS_DIRECTORY / "labels.csv", index=False)
    save_fits(RUNS_DIRECTORY / "field.fits", image)
    return detect_mosaic(RUNS_DIRECTORY / "mosaic")


def detect_mosaic(directory, *overrides):
    """Detect in the mosaic that `get_mosaic_run` wrote, with more `overrides`."""
    data = (
        f"data.images={RUNS_DIRECTORY / 'field.fits'}",
        f"data.catalogue={RUNS_DIRECTORY / 'sources.csv'}",
    )
    settings = "data.size=48", "model=morphology", "detector=neighbor", "detector.count=6", "top=20"
    return anomaly.detect("data=mosaic", *data, *settings, f"output_dir={directory}", *overrides)


@cache
def get_sky_maps():
    """Write two bands with `SPOTS`, and return their overrides. `mask.fits` removes b > 30°."""
    spots = sum(sign * make_blob(32, lon, lat, 2.5) for lon, lat, sign in SPOTS)
    write_map(
        RUNS_DIRECTORY / "maps" / "a.fits",
        make_random_sky(32, 1) + 25 * spots,
        freq=100,
        column_units="K",
    )
    write_map(
        RUNS_DIRECTORY / "maps" / "b.fits",
        make_random_sky(32, 2) + compute_latitudes(32) / 30,
        freq=143,
    )
    write_map(RUNS_DIRECTORY / "mask.fits", compute_latitudes(32) <= 30)
    ra, dec = hp.Rotator(coord="GC")(*np.transpose(SPOTS)[:2], lonlat=True)
    pd.DataFrame({"ra": ra % 360, "dec": dec}).to_csv(RUNS_DIRECTORY / "spots.csv", index=False)
    return (
        "data=healpix",
        f"data.maps={RUNS_DIRECTORY / 'maps'}",
        "data.smooth_deg=3",
        "data.patch_deg=24",
    )


@cache
def get_autoencoder_run():
    """Return the run of a small autoencoder on the sky maps."""
    model = anomaly.train(
        *get_sky_maps(),
        *("model=compact", "model.widths=[4,8]", "model.depths=[1,1]", "model.latent_size=8"),
        *("data.patch_pixels=16", "stream.steps_per_epoch=10", "stream.validation_steps=2"),
        *("trainer.max_epochs=2", "find_lr=false", f"output_dir={RUNS_DIRECTORY / 'model'}"),
    )
    return anomaly.detect(
        f"checkpoint={model}", "top=12", f"output_dir={RUNS_DIRECTORY / 'autoencoder'}"
    )


@cache
def get_filter_run():
    """Return the run of `model=rx` on the sky maps."""
    settings = "model=rx", "data.patch_pixels=24", "top=12"
    return anomaly.detect(*get_sky_maps(), *settings, f"output_dir={RUNS_DIRECTORY / 'filter'}")


def write_stamp_directory(directory, count):
    """Write `count` small PNG stamps without positions, and return `directory`."""
    rng, (y, x) = np.random.default_rng(0), np.indices((24, 24)) - 11.5
    directory.mkdir()
    for index in range(count):
        flux = 200 * np.exp(-((x / rng.uniform(2, 6)) ** 2) - (y / rng.uniform(2, 6)) ** 2)
        pixels = flux + rng.uniform(0, 12, flux.shape)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index:04}.png")
    return directory
