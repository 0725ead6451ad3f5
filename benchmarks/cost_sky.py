"""CPU time and memory of a sky search: python -m benchmarks.cost_sky --help

Each command runs in a new process with an empty cache. The peer is the scan of overlapping
patches, `model=matched`, which is trained only briefly, as that does not change its cost.
"""

import argparse
import tempfile
from pathlib import Path

import healpy as hp
import numpy as np
from astropy.table import Table

from anomaly.io.cache import Cache, compute_digest
from anomaly.sky.simulator import BANDS, simulate_sky
from benchmarks.timing import run_command


def print_cost(title, maps, *settings):
    with tempfile.TemporaryDirectory() as run_directory:
        data = "data=healpix", f"data.maps='{maps}'"
        jobs = {"train": (*data, *settings), "detect": (f"checkpoint={run_directory}/train",)}
        for stage, arguments in jobs.items():
            directories = (
                f"output_dir={run_directory}/{stage}",
                f"cache_dir={run_directory}/{stage}-cache",
            )
            cost = run_command(stage, *arguments, *directories)
            print(f"{title}, {stage}: {cost.cpu_s:.0f} CPU s, {cost.private_gb:.2f} GB", flush=True)


def benchmark_small_field():
    pixels = hp.query_disc(8192, hp.ang2vec(30, 50, lonlat=True), np.radians(3))
    values = np.random.default_rng(0).standard_normal(len(pixels), np.float32)
    header = {"ORDERING": "RING", "NSIDE": 8192, "INDXSCHM": "EXPLICIT", "COORDSYS": "G"}
    with tempfile.TemporaryDirectory() as directory:
        Table({"PIXEL": pixels, "T": values}, meta=header).write(Path(directory, "field.fits"))
        print_cost("28 deg² at Nside 8192", directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nsides", type=int, nargs="*", default=[1024])
    parser.add_argument("--peer", action="store_true")
    options = parser.parse_args()
    benchmark_small_field()
    for nside in options.nsides:
        parameters = nside, 102, None, list(BANDS)
        directory = Cache().get_or_build(
            "benchmark-skies",
            compute_digest(parameters),
            lambda target_directory, r=parameters: simulate_sky(target_directory, *r),
        )
        print_cost(f"Seven bands at Nside {nside}", directory / "band_*")
        if options.peer:
            short_schedule = "trainer.max_epochs=1", "stream.steps_per_epoch=10"
            print_cost(
                "The same with model=matched",
                directory / "band_*",
                "model=matched",
                *short_schedule,
            )


if __name__ == "__main__":
    main()
