"""Ranking by EMD against faiss's exact L1 search: python -m benchmarks.neighbors [samples].

The Hubble paper has 176,808 samples, which takes a few minutes.
"""

import argparse
import resource
import time

import faiss
import numpy as np
from PIL import Image
from scipy.spatial.distance import cdist

from anomaly.detectors.base import Workspace
from anomaly.detectors.neighbor import Neighbor
from anomaly.detectors.neighbors.emd import compute_emd_points
from anomaly.models.charm.describe import describe
from anomaly.models.charm.layout import descriptor_names, get_descriptor_groups
from anomaly.samples import FeatureTable
from benchmarks.timing import REAL_DATA_DIRECTORY, print_comparison

R = 10
TOP_FRACTION = 1_100 / 176_808
REAL_STAMPS = 600
ALL_EXACT_SAMPLES = 5_000
PEER_QUERIES = 256
GROUPS = get_descriptor_groups(1)


def compute_real_descriptors():
    files = sorted((REAL_DATA_DIRECTORY / "galaxies/gz2/images").glob("*.jpg"))[:REAL_STAMPS]
    if not files:
        raise SystemExit(f"No galaxy images under {REAL_DATA_DIRECTORY}: set ANOMALY_TEST_DATA.")
    return describe(np.float32([Image.open(f).convert("L").resize((122, 122)) for f in files]))


def splice_descriptors(real, sample_count):
    """Build rows in which each group blends two of the 30 nearest neighbours of a real galaxy.

    Unlike jittered copies, these have no near duplicates that would make the search easy to prune.
    """
    rng = np.random.default_rng(0)
    points = compute_emd_points(real, GROUPS, np.arange(len(real)))
    neighbor_indices = np.argsort(cdist(points, points, "cityblock"))[
        rng.integers(len(real), size=sample_count), :30
    ]
    values = np.empty((sample_count, len(GROUPS)), np.float32)
    for columns in np.split(np.arange(len(GROUPS)), np.flatnonzero(np.diff(GROUPS)) + 1):
        first, second = real[:, columns][
            neighbor_indices[np.arange(sample_count), rng.integers(30, size=(2, sample_count))]
        ]
        weight = rng.beta(0.3, 0.3, (sample_count, 1)).astype(np.float32)
        values[:, columns[0] : columns[-1] + 1] = weight * first + (1 - weight) * second
    return FeatureTable(values, descriptor_names(["grey"]), GROUPS)


def benchmark_ranking(title, table, top, target):
    """Time the whole detector, and faiss on the best-ranked and on evenly spread queries."""
    start = time.process_time()
    detection = Neighbor(R, count=top, exact_up_to=0).detect(table, Workspace(top=top))
    seconds = time.process_time() - start
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6

    points = compute_emd_points(table.values, GROUPS, np.arange(len(table)))
    ranked = np.argsort(-detection.score)
    queries = ranked[np.geomspace(1, len(table), PEER_QUERIES).astype(int) - 1]
    start = time.process_time()
    expected = faiss.knn(points[queries], points, R + 1, faiss.METRIC_L1)[0][:, R]
    peer_seconds = (time.process_time() - start) * len(table) / PEER_QUERIES
    peer = f"faiss (extrapolated from {PEER_QUERIES} queries)"
    print_comparison(
        f"{title} of {len(table):,} × {points.shape[1]:,}", seconds, peer, peer_seconds, target
    )

    is_bound = detection.columns.get("score_is_bound", np.zeros(len(table), bool))
    excess, bounded = detection.score[queries] / expected - 1, is_bound[queries]
    np.testing.assert_allclose(excess[~bounded], 0, atol=1e-4)
    np.testing.assert_array_less(-1e-4, excess)
    print(f"  {(~is_bound).sum():,} scores exact; peak memory {peak_gb:.1f} GB")
    if bounded.any():
        print(f"  bounds exceed faiss's distances by {excess[bounded].mean():.1%} on average")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=int, nargs="?", default=25_000)
    sample_count = parser.parse_args().samples
    real = compute_real_descriptors()
    for top in (5, None):  # compiles both searches
        Neighbor(exact_up_to=0).detect(splice_descriptors(real, 600), Workspace(top=top))

    benchmark_ranking(
        "EMD ranking, every score", splice_descriptors(real, ALL_EXACT_SAMPLES), None, target=5
    )
    top = max(1, round(TOP_FRACTION * sample_count))
    benchmark_ranking(
        f"EMD ranking, exact top {top:,}", splice_descriptors(real, sample_count), top, target=20
    )


if __name__ == "__main__":
    main()
