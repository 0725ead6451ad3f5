"""A survey from an array store to a report: time, memory and cache.

python -m benchmarks.survey [stamps] [--directory DIRECTORY]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.stamp_store import write_store
from benchmarks.timing import run_command


def measure_disk_bytes(directory):
    return sum(512 * path.stat().st_blocks for path in directory.rglob("*"))


def main(count, directory):
    store, cache, run = (directory / name for name in ("stamps.h5", "cache", "run"))
    if not store.exists():
        write_store(store, count)
    data = "data=cutouts", f"data.images={store}", f"cache_dir={cache}"
    for arguments in (("detect", *data, f"output_dir={run}"), ("evaluate", f"run={run}")):
        cost = run_command(*arguments)
        print(
            f"{arguments[0]}.py, {count:,} stamps: {cost.cpu_s:.0f} CPU s, "
            f"{cost.wall_s:.0f} s on the "
            f"clock, {cost.private_gb:.2f} GB of private memory; for each stamp, "
            f"{measure_disk_bytes(cache) / count:.0f} bytes of cache and "
            f"{measure_disk_bytes(run) / count:.0f} of "
            "outputs",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stamps", nargs="?", type=int, default=2_000_000)
    parser.add_argument("--directory", type=Path, help="keep the store, the cache and the run here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(options.stamps, options.directory or Path(temporary_directory))
