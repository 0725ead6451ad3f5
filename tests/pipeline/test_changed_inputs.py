"""A finished run rejects inputs whose content changed, and accepts moved or touched ones."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits

import anomaly
from anomaly.errors import InputError
from anomaly.pipeline.run import Run
from anomaly.review.session import ReviewSession
from tests.support.commands import run_command
from tests.support.galaxy_images import (
    make_field,
    make_galaxies,
    make_position_grid,
    pixels_to_sky,
    save_fits,
)
from tests.support.sky_maps import compute_latitudes, make_random_sky, write_map

STORE = "data=cutouts", "data.images=stack.npy", "data.size=32"
FEW_STAMPS = "data=cutouts", "data.images=other.npy", "data.size=32"
DETECTIONS = {
    "store": STORE,
    "mosaic": ("data=mosaic", "data.images=field.fits", "data.size=32"),
    "listed": ("data=mosaic", "data.images=field.fits", "data.size=32", "data.catalogue=list.csv"),
    "sky": (
        *("data=healpix", "data.maps=map.fits", "data.mask=mask.fits"),
        *("model=rx", "detector.null_skies=0"),
    ),
}


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        np.save("stack.npy", make_galaxies(24, 32))
        np.save("other.npy", make_galaxies(3, 32, ringed=1) + 1)
        save_fits("field.fits", make_field(make_position_grid(400)))
        ra, dec = pixels_to_sky(make_position_grid(400))
        pd.DataFrame({"ra": ra, "dec": dec, "z": 0.5}).to_csv("list.csv", index=False)
        write_map(Path("map.fits"), make_random_sky(16), freq=143, column_units="K_CMB")
        write_map(Path("mask.fits"), np.abs(compute_latitudes(16)) > 10)
        for name, overrides in DETECTIONS.items():
            anomaly.detect(*overrides, f"output_dir=runs/{name}")
        anomaly.detect(*FEW_STAMPS, "reference=runs/store", "output_dir=runs/few")
    return directory


@pytest.fixture(autouse=True)
def project_copy(finished_project, tmp_path, monkeypatch):
    """A copy in which every file has a new path and new times."""
    shutil.copytree(finished_project, tmp_path / "copy", copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path / "copy")


def swap_lowest_ranked_rows():
    rows, stack = Run("runs/store").candidates.index[-2:], np.load("stack.npy")
    stack[rows] = stack[rows[::-1]]
    np.save("stack.npy", stack)


def change_one_pixel(path):
    with fits.open(path, "update") as hdus:
        values = hdus[1].data.field(0)
        values.flat[5] = 1 - values.flat[5]


def change_redshifts():
    Path("list.csv").write_text(Path("list.csv").read_text().replace(",0.5", ",0.6"))


def shift_mosaic():
    fits.setval("field.fits", "CRVAL2", value=2 + 1.5 / 3600)


@pytest.mark.parametrize("name", [*DETECTIONS, "few"])
def test_copied_inputs_are_accepted(name):
    run = Run(f"runs/{name}")
    assert run.search.data.samples["id"].tolist() == run.scores["id"].tolist()
    assert run.search.data.key != run.record.data_key


@pytest.mark.parametrize(
    ("name", "file_name", "change_input"),
    [
        ("store", "stack.npy", swap_lowest_ranked_rows),
        ("few", "stack.npy", swap_lowest_ranked_rows),
        ("mosaic", "field.fits", shift_mosaic),
        ("listed", "list.csv", change_redshifts),
        ("sky", "map.fits", lambda: change_one_pixel("map.fits")),
        ("sky", "map.fits", lambda: fits.setval("map.fits", "TUNIT1", value="mK", ext=1)),
        ("sky", "mask.fits", lambda: change_one_pixel("mask.fits")),
    ],
)
def test_changed_input_is_rejected_by_name(name, file_name, change_input):
    # In the past, so that the change is later even on a file system with a coarse clock.
    for path in [*Path().glob("*.*"), *Path("runs").glob("*/scores.fits")]:
        os.utime(path, (1e9, 1e9))
    change_input()
    with pytest.raises(InputError, match=f"has changed.*{file_name}"):
        anomaly.export(f"run=runs/{name}")
    assert not Path(f"runs/{name}/export").exists()


def test_every_command_rejects_a_changed_store():
    answers = ReviewSession(Run("runs/store"), []).answers
    answers.update_answers([5], {"answer": "interesting"})
    answers.update_answers([0, 1], {"answer": "ordinary"})
    swap_lowest_ranked_rows()
    assert "has changed" in run_command("evaluate", "run=runs/store", "report=false")
    for setting in ("reference", "ranker"):
        overrides = *FEW_STAMPS, f"{setting}=runs/store", "output_dir=new"
        assert "has changed" in run_command("detect", *overrides)
    with pytest.raises(InputError, match="has changed"):
        ReviewSession(Run("runs/store"), [])


def test_reference_that_was_detected_again_on_other_data_is_rejected():
    swap_lowest_ranked_rows()
    anomaly.detect(*STORE, "output_dir=runs/store", "overwrite=true")
    with pytest.raises(InputError, match=r"reference=.*has changed"):
        anomaly.export("run=runs/few")


@pytest.mark.parametrize("version", [1, 2])
def test_released_run_rejects_a_shifted_mosaic(version, tmp_path, monkeypatch):
    archive = Path(__file__).parents[1] / "formats" / f"format-{version}.tar.xz"
    shutil.unpack_archive(archive, tmp_path / "released", filter="data")
    monkeypatch.chdir(tmp_path / "released")
    with fits.open("field.fits", "update", disable_image_compression=True) as hdus:
        hdus[1].header["CRVAL2"] += 1 / 3600
    with pytest.raises(InputError, match="has changed"):
        anomaly.export("run=runs/field")


def test_released_training_is_rejected_as_a_reference_after_its_data_changed(tmp_path, monkeypatch):
    archive = Path(__file__).parents[1] / "formats" / "format-2.tar.xz"
    shutil.unpack_archive(archive, tmp_path / "released", filter="data")
    monkeypatch.chdir(tmp_path / "released")
    shutil.copytree("stamps", "new")
    overrides = "data.images=new", "reference=runs/galaxy_compact"
    assert run_command("detect", *overrides, "output_dir=runs/a") is None
    shutil.copyfile("stamps/g000.png", "stamps/g001.png")
    assert "since the training" in run_command("detect", *overrides, "output_dir=runs/b")
