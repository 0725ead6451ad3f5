"""Cost per stamp of the default galaxy search, and the scaling of its detector.

python -m benchmarks.galaxies [stamps for the detector]
"""

import argparse
import logging
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import anomaly
from anomaly.config.build import build_default_detector
from anomaly.detectors.base import Workspace
from benchmarks.jobs import build_search
from benchmarks.stamp_store import write_store
from benchmarks.timing import REAL_DATA_DIRECTORY, measure_min_seconds

FILE_COUNT, WARMUP_FILE_COUNT, TOP_COUNT = 1000, 20, 1000


def measure_detection(paths, directory):
    """Return the CPU seconds and cache bytes of an uncached detection on copies of `paths`."""
    (directory / "images").mkdir(parents=True)
    for path in paths:
        shutil.copy(path, directory / "images")
    data = {"name": "cutouts", "images": directory / "images"}
    outputs = {"cache_dir": directory / "cache", "output_dir": directory / "run"}
    seconds = measure_min_seconds(partial(anomaly.detect, data=data, **outputs), 1)
    return seconds, sum(path.stat().st_size for path in directory.glob("cache/*/*/*"))


def benchmark_stamps(name, size_px, directory):
    """Print the marginal cost of a stamp. The first run compiles; the second is the fixed cost."""
    paths = sorted(REAL_DATA_DIRECTORY.glob(f"galaxies/{name}/images/*"))[:FILE_COUNT]
    _, (fixed_seconds, _), (seconds, cache_bytes) = (
        measure_detection(paths[:count], directory / f"{name}-{index}")
        for index, count in enumerate((WARMUP_FILE_COUNT, WARMUP_FILE_COUNT, FILE_COUNT))
    )
    milliseconds = 1000 * (seconds - fixed_seconds) / (len(paths) - WARMUP_FILE_COUNT)
    print(
        f"A stamp of {size_px} pixels, from file to list: {milliseconds:.2f} ms "
        f"and {cache_bytes / len(paths):,.0f} bytes of cache",
        flush=True,
    )


def select_first_rows(table, count):
    stats = {name: stat[:count] for name, stat in table.stats.items()}
    values, is_artefact = table.values[:count], table.is_artefact[:count]
    return replace(table, values=values, stats=stats, is_artefact=is_artefact, footprints=None)


def benchmark_detector(table):
    approximate, exact = (build_default_detector("peculiarity") for _ in range(2))
    exact.neighbor.exact_up_to = len(table)
    small, large = (select_first_rows(table, len(table) // divisor) for divisor in (10, 1))
    times = [
        measure_min_seconds(partial(approximate.detect, t, Workspace()), 2) for t in (small, large)
    ]
    print(
        f"The detector: {len(small):,} objects in {times[0]:.3g} s, and {len(large):,} in "
        f"{times[1]:.3g} s, which is {times[1] / times[0]:.1f} times as long"
    )
    top_rows = [
        np.argsort(-detector.detect(large, Workspace()).score)[:TOP_COUNT]
        for detector in (approximate, exact)
    ]
    print(f"  It keeps {len(np.intersect1d(*top_rows)):,} of the exact first {TOP_COUNT:,}")


def main(count):
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        benchmark_stamps("efigi", 88, directory)
        benchmark_stamps("gz2", 212, directory)
        write_store(directory / "stamps.h5", count)
        data = "data=cutouts", f"data.images={name}/stamps.h5", f"cache_dir={name}/cache"
        benchmark_detector(build_search(*data).features)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stamps", nargs="?", type=int, default=250_000)
    main(parser.parse_args().stamps)
