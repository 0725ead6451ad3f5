"""A 100-point (eps, m) grid against refitting scikit-learn: python -m benchmarks.dbscan_grid."""

import argparse
import tempfile

import numpy as np
from sklearn.cluster import DBSCAN

from anomaly.detectors.base import Workspace
from anomaly.detectors.dbscan import Dbscan
from anomaly.io.cache import Cache
from anomaly.samples import FeatureTable
from benchmarks.timing import measure_min_seconds, print_comparison

FEATURE_COUNT = 128


def simulate_latent_vectors(sample_count):
    """Simulate an autoencoder's features: tanh of a few factors whose scale varies by patch."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(sample_count, 24)) * rng.lognormal(0, 0.4, (sample_count, 1))
    mixed = factors @ rng.normal(0, 0.1, (24, FEATURE_COUNT)) + rng.normal(
        0, 0.03, (sample_count, FEATURE_COUNT)
    )
    return FeatureTable(np.tanh(mixed).astype(np.float32), [f"z{i}" for i in range(FEATURE_COUNT)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=int, nargs="?", default=10_240)
    table = simulate_latent_vectors(parser.parse_args().samples)

    # Radii that leave between a fifth and a thousandth of the samples as noise.
    score = Dbscan().detect(table, Workspace()).score
    radii = np.quantile(score, 1 - np.geomspace(0.2, 0.001, 10)).round(3).tolist()
    grid = [(eps, m) for eps in radii for m in (2, 3, 5, 8, 10, 15, 20, 30, 40, 50)]
    flags_by_point, peer_flags = {}, {}

    def run_sweep():
        with tempfile.TemporaryDirectory() as directory:
            workspace = Workspace(cache=Cache(directory))
            for eps, m in grid:
                flags_by_point[eps, m] = Dbscan(eps, m).detect(table, workspace).flagged

    def run_peer():
        for eps, m in grid[::11]:  # every eps once, and every m
            peer_flags[eps, m] = DBSCAN(eps, min_samples=m).fit_predict(table.values) == -1

    seconds = measure_min_seconds(run_sweep)
    peer_seconds = measure_min_seconds(run_peer, repeats=1) * len(grid) / len(peer_flags)
    print_comparison(
        f"DBSCAN, {len(grid)} (eps, m) on {len(table):,} × {FEATURE_COUNT} from an empty cache",
        seconds,
        f"scikit-learn (extrapolated from {len(peer_flags)} points)",
        peer_seconds,
        target=20,
    )
    differing = sum((flags_by_point[point] != flags).sum() for point, flags in peer_flags.items())
    print(f"  flags that differ from scikit-learn's: {differing}")


if __name__ == "__main__":
    main()
