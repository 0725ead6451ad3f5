"""Recall of injected sky anomalies: python -m benchmarks.quality_sky --help

Each method trains on and searches a simulated sky through the public commands. An anomaly is found
if it lies within 1° of one of the best 1.25 N candidates, for N injected; on coarse maps the radius
grows with the resolution. Settings were chosen on seeds 1 to 4, 101 and 102, and those of `matched`
on the `DEVELOPMENT` kinds of seed 1 alone.
"""

import argparse
import logging
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

import anomaly
from anomaly.evaluation.metrics.brightness_baseline import select_brightest_candidates
from anomaly.geometry import to_unit_vectors
from anomaly.io.cache import Cache, compute_digest
from anomaly.sky.datamodule import SkyData
from anomaly.sky.patches.geometry import compute_default_resolution_deg
from anomaly.sky.simulator import BANDS, simulate_sky

DEVELOPMENT = ("radio_source", "spot", "ring", "streak", "dust_cloud")
COMPACT = ("radio_source", "cluster", "cold_clump")
UNTRAINED = "compact model.lr=1e-9 trainer.max_epochs=1 stream.steps_per_epoch=1"  # a control
# The model that each method trains, if any, and its arguments to detect.py.
METHODS = {
    "brightness": (None, ()),
    "statistical": ("compact", ("detector=statistical",)),
    "dbscan": ("compact", ("detector=dbscan",)),
    "e_r": ("compact", ("detector=reconstruction", "detector.error=e_r")),
    "e_max": ("compact", ("detector=reconstruction", "detector.error=e_max")),
    "residual": ("compact", ("detector=significance",)),
    "untrained": (UNTRAINED, ("detector=significance",)),
    "rx": (None, ("model=rx",)),
    "matched": ("matched", ()),
    "default": ("multiscale", ()),
}
FALSE_ALARMS = (1, 10, 100)


class SimulatedSky:
    def __init__(self, options, seed, runs):
        parameters = options.nside, seed, options.anomalies, options.bands
        directory = Cache().get_or_build(
            "benchmark-skies",
            compute_digest(parameters),
            lambda target_directory: simulate_sky(target_directory, *parameters),
        )
        self.maps, self.runs = str(directory / "band_*.fits"), runs / str(seed)
        self.runs.mkdir()
        self.data = "data=healpix", f"data.maps='{self.maps}'"
        self.truth = pd.read_csv(directory / "truth.csv")
        self.top = round(1.25 * len(self.truth)) or 2 * max(FALSE_ALARMS)
        self.resolution_deg = compute_default_resolution_deg(options.nside)
        self.radius_deg = self.resolution_deg / 0.15

    def find_candidates(self, method, calibrate):
        if method == "brightness":
            return select_brightest_candidates(
                SkyData(Cache(), maps=self.maps), self.top, at_peaks=True
            )
        model, arguments = METHODS[method]
        source = [f"checkpoint='{train_model(self, model)}'"] if model else self.data
        if method in ("residual", "untrained", "rx", "matched", "default") and not calibrate:
            arguments += ("detector.null_skies=0",)
        output = f"output_dir='{self.runs / method}'"
        return pd.read_csv(
            anomaly.detect(*source, *arguments, f"top={self.top}", output) / "candidates.csv"
        )


@cache
def train_model(sky, model):
    output = f"output_dir='{tempfile.mkdtemp(dir=sky.runs)}'"
    return anomaly.train(*sky.data, *f"model={model}".split(), output)


def find_nearest(positions, others):
    """Return the separation in degrees and the row of the nearest of `others` to each position."""
    if others.empty:
        return np.full(len(positions), np.inf), np.zeros(len(positions), int)
    tree = KDTree(to_unit_vectors(others["glon"], others["glat"]))
    chords, rows = tree.query(to_unit_vectors(positions["glon"], positions["glat"]))
    return np.degrees(2 * np.arcsin(chords / 2)), rows


def print_counts(injected):
    """Print recall tables from `injected`, which has a row for each anomaly and method."""
    injected = injected.assign(
        half=np.where(injected["kind"].isin(DEVELOPMENT), "development", "held out")
    )
    found = injected.pivot_table(
        "found", ["half", "kind"], "method", "sum", sort=False
    ).sort_index()
    found.insert(0, "injected", injected.groupby(["half", "kind"]).size() // found.shape[1])
    totals = found.sum()
    print(found.to_string(), found.groupby("half").sum().to_string(), sep="\n\n")
    print("\nAll:", ", ".join(f"{name} {count}" for name, count in totals.items()))
    print(injected.pivot_table("found", "seed", "method", "sum", sort=False).to_string())
    union_count = injected.groupby(["seed", "glon", "glat"])["found"].any().sum()
    print(f"Found by at least one method, each with its own list: {union_count}")
    compact = injected[injected["found"] & injected["kind"].isin(COMPACT)]
    localised_fraction = (compact["off_fwhms"] <= 1).groupby(compact["method"], sort=False).mean()
    print(
        "Compact sources localised within the resolution:",
        ", ".join(f"{m} {s:.0%}" for m, s in localised_fraction.items()),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nside", type=int, default=1024)
    parser.add_argument("--seeds", type=int, nargs="+", default=[103])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--bands", type=int, nargs="+", choices=BANDS, default=list(BANDS))
    parser.add_argument("--anomalies", type=int, help="how many to inject; 320 at Nside 1024")
    parser.add_argument("--calibrate", action="store_true", help="check the false_alarms column")
    options = parser.parse_args()
    logging.disable(logging.INFO)

    tables = []
    with tempfile.TemporaryDirectory() as runs:
        for seed in options.seeds:
            sky = SimulatedSky(options, seed, Path(runs))
            for method in options.methods:
                candidates = sky.find_candidates(method, options.calibrate)
                separation_deg = find_nearest(sky.truth, candidates)[0]
                hits = {
                    "found": separation_deg <= sky.radius_deg,
                    "off_fwhms": separation_deg / sky.resolution_deg,
                }
                tables.append(sky.truth.assign(method=method, seed=seed, **hits))
                print(
                    f"Seed {seed}, {method}: {hits['found'].sum()} of {len(separation_deg)}",
                    flush=True,
                )
                if "false_alarms" in candidates:
                    false_positives = candidates[
                        find_nearest(candidates, sky.truth)[0] > sky.radius_deg
                    ]
                    counts = [
                        f"{(false_positives['false_alarms'] <= n).sum()} ({n})"
                        for n in FALSE_ALARMS
                    ]
                    print("  False candidates (and as many expected):", ", ".join(counts))
    if options.anomalies != 0:
        print_counts(pd.concat(tables))


if __name__ == "__main__":
    main()
