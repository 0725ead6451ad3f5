"""The commands on a GPU, end to end, on simulated data. Name sections to run only those."""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.timing import print_comparison, run_command

PAPER = "experiment=planck_paper", "data=sky_demo"
PAPER_EPOCH_PATCHES = 480 * 32
PAPER_DETECTORS = "statistical", "dbscan", "reconstruction"


def measure_epoch_rate(log):
    """Return the median patches per second of the logged epochs, without the first."""
    seconds = [float(value) for value in re.findall(r"^Epoch .*\(([\d.]+) s\)", log, re.MULTILINE)]
    return PAPER_EPOCH_PATCHES / np.median(seconds[1:])


def benchmark_paper(directory, options):
    """Time the paper's training and its scoring, and report what its detectors find."""
    data, checkpoint = f"data.nside={options.nside}", directory / "paper"
    eager = "trainer.compile=false", "workers=4", "trainer.max_epochs=2", "find_lr=false"
    baseline = run_command("train", *PAPER, data, *eager, f"output_dir={directory / 'eager'}")
    print(f"Uncompiled, with 4 workers: {measure_epoch_rate(baseline.log):,.0f} patches/s")
    epochs = f"trainer.max_epochs={options.epochs}"
    cost = run_command("train", *PAPER, data, epochs, f"output_dir={checkpoint}")
    print(
        f"Default: {measure_epoch_rate(cost.log):,.0f} patches/s; "
        f"{options.epochs * PAPER_EPOCH_PATCHES:,} patches in {cost.wall_s:.0f} s, start included"
    )
    optional = "workers=device", "background_checkpoints=true", "trainer.compile=true"
    output = "trainer.max_epochs=5", "find_lr=false", f"output_dir={directory / 'device'}"
    log = run_command("train", *PAPER, data, *optional, *output).log
    print(f"With {' '.join(optional)}: {measure_epoch_rate(log):,.0f} patches/s")
    detection = "experiment=planck_paper", f"checkpoint={checkpoint}"
    seconds = {}
    for count in (10_240, 210_240):
        output = f"output_dir={directory / str(count)}"
        seconds[count] = run_command("detect", *detection, f"data.random_patches={count}", output)[
            0
        ]
        print(f"detect.py on {count:,} patches: {seconds[count]:.1f} s")
    print(f"  {200_000 / (seconds[210_240] - seconds[10_240]):,.0f} further patches/s")
    sweep = "-m", f"detector={','.join(PAPER_DETECTORS)}", f"output_dir={directory / 'detectors'}"
    run_command("detect", *detection, *sweep)
    for index, name in enumerate(PAPER_DETECTORS):
        metrics = json.loads((directory / f"detectors/{index}/metrics.json").read_text())
        methods = metrics["catalogue"]["methods"]
        print(
            f"{name}: {methods['run']['found']} found, {methods['chance']['found']:.0f} by chance"
        )


def compare_devices(directory, title, *data):
    """Train and detect with the default model on the GPU and on all CPU cores."""
    costs, candidates = {}, {}
    for accelerator in ("gpu", "cpu"):
        root = directory / title / accelerator
        shared = f"trainer.accelerator={accelerator}", f"cache_dir={root / 'cache'}"
        # A trial simulates and prepares the data, and compiles the kernels, before the timing.
        run_command("train", *data, *shared, "trainer.fast_dev_run=true")
        checkpoint = directory / title / "gpu" / "model"
        costs[accelerator] = (
            run_command("train", *data, *shared, f"output_dir={root / 'model'}"),
            run_command(
                "detect", f"checkpoint={checkpoint}", *shared, f"output_dir={root / 'run'}"
            ),
        )
        candidates[accelerator] = set(pd.read_csv(root / "run/candidates.csv")["id"][:100])
    for stage, gpu, cpu in zip(("train", "detect"), costs["gpu"], costs["cpu"], strict=True):
        print_comparison(f"{title}, {stage}.py on the GPU", gpu.wall_s, "all CPU cores", cpu.wall_s)
    print(f"  {len(candidates['gpu'] & candidates['cpu'])} of the first 100 ids are the same")


def benchmark_sky(directory, options):
    compare_devices(directory, "Sky", "data=sky_demo", "data.nside=1024")


def benchmark_galaxies(directory, options):
    compare_devices(directory, "Galaxies", "data=hst_demo")


SECTIONS = {"paper": benchmark_paper, "sky": benchmark_sky, "galaxies": benchmark_galaxies}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=list(SECTIONS))
    parser.add_argument("--nside", type=int, default=2048, help="of the paper's maps")
    parser.add_argument("--epochs", type=int, default=100, help="of the paper's training")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("No CUDA device: nothing was measured.")
    print(torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as directory:
        for name in options.sections or SECTIONS:
            SECTIONS[name](Path(directory), options)


if __name__ == "__main__":
    main()
