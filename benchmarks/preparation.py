"""Preparing seven simulated maps, against healpy.smoothing with its defaults on one of them."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import healpy as hp
import numpy as np

from anomaly.io.cache import Cache
from anomaly.sky.datamodule import SkyData
from anomaly.sky.simulator import simulate_sky
from benchmarks.timing import measure_min_seconds, print_comparison


def measure_preparation(directory):
    """Return the seconds of an uncached and a cached run, and the peak memory in GB."""

    def load_maps():
        return SkyData(Cache(directory / "cache"), maps=directory / "band_*.fits").sky

    first, second = (
        measure_min_seconds(load_maps, 1),
        measure_min_seconds(load_maps, 1, time.perf_counter),
    )
    return first, second, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nside", type=int, default=2048)
    nside = parser.parse_args().nside
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        run_in_subprocess(simulate_sky, directory, nside, 11, None)
        seconds, cached_seconds, peak_gb = run_in_subprocess(measure_preparation, directory)
        data = SkyData(Cache(directory / "cache"), maps=directory / "band_*.fits")
        sky = hp.read_map(data.files["143"].path)
        start = time.process_time()
        # Its three iterations converge: the beam has vanished long before its band limit.
        converged = hp.smoothing(sky, fwhm=np.radians(data.geometry["smooth_deg"]))
        peer_seconds = 7 * (time.process_time() - start)
        error = np.abs(data.preparation.smooth_bands()["143"] - converged).max() / converged.std()
    print_comparison(
        f"Seven Nside {nside} maps", seconds, "healpy.smoothing (7 × one map)", peer_seconds, 10
    )
    print(
        f"Largest error {error:.2%} of σ; peak {peak_gb:.1f} GB; second run {cached_seconds:.3f} s"
    )


if __name__ == "__main__":
    main()
