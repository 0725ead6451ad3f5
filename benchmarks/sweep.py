"""A 100-job `detect.py -m` sweep on the demo sky, beside its budget.

The budget is one run that computes its features, plus three times what Hydra needs for 100 jobs
with no task and no config files. Our jobs are evaluated too. All times are CPU seconds.

    python -m benchmarks.sweep
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import anomaly
from benchmarks.timing import print_comparison

DETECT = [str(Path(__file__).parents[1] / "detect.py")]
EMPTY = [
    "-c",
    "import hydra, anomaly.workarounds.hydra\n"
    "with anomaly.workarounds.hydra.allow_lazy_argparse_help(): hydra.main(None, None, "
    "'1.3')(lambda _: 0)()",
]
GRID = ["detector=dbscan", "detector.eps=range(1,11)", "detector.m=range(3,23,2)"]


def measure_cpu_seconds(*arguments):
    def read_child_cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = read_child_cpu_seconds()
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return read_child_cpu_seconds() - before


def main(directory):
    cache = directory / "cache"
    os.environ["ANOMALY_CACHE"] = str(cache)
    short_schedule = "trainer.max_epochs=1", "stream.steps_per_epoch=20", "find_lr=false"
    model = anomaly.train("model=compact", *short_schedule, f"output_dir={directory / 'model'}")
    prepared = set(cache.iterdir())

    def measure_uncached(name, *arguments):
        for entries in set(cache.iterdir()) - prepared:
            shutil.rmtree(entries)
        return measure_cpu_seconds(
            *arguments, f"checkpoint={model}", f"output_dir={directory / name}"
        )

    single_run_seconds = measure_uncached("one", *DETECT, "detector=dbscan", "evaluate=true")
    empty_sweep_seconds = measure_cpu_seconds(
        *EMPTY, "-m", "+job=range(100)", f"hydra.sweep.dir={directory / 'empty'}"
    )
    sweep_seconds = measure_uncached("sweep", *DETECT, "-m", *GRID)
    assert len(list(directory.glob("sweep/*/metrics.json"))) == 100
    print(
        f"One uncached run {single_run_seconds:.1f} s; "
        f"Hydra's 100 empty jobs {empty_sweep_seconds:.1f} s"
    )
    print_comparison(
        "100-job sweep",
        sweep_seconds,
        "budget",
        single_run_seconds + 3 * empty_sweep_seconds,
        target=1,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
