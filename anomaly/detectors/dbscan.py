"""The sky paper's DBSCAN detector, as a score: the minimum ε at which a sample joins a cluster."""

import numpy as np

from anomaly.detectors import thresholds
from anomaly.detectors.base import Detection, Detector, Workspace
from anomaly.detectors.neighbors.exact import NeighborLists
from anomaly.detectors.neighbors.lists import Metric, get_exact_neighbors, select_reported_neighbors
from anomaly.samples import FeatureTable
from anomaly.validation import PositiveFloat, PositiveFraction, PositiveInt, validate_arguments

DEFAULT_M = 10


def compute_min_cluster_eps(neighbor_lists: NeighborLists, m: int) -> np.ndarray:
    """Return the minimum ε at which each sample joins a cluster and is no longer noise.

    Sample j is a core point for ε ≥ c(j), the distance to its `m`-th neighbour including itself. It
    then reaches sample i for ε ≥ max(d(i, j), c(j)). Only the `m` nearest samples to i need
    checking, because no other j gives a lower value than c(i).
    """
    if m == 1:
        return np.zeros(len(neighbor_lists.rows))
    core_distance = neighbor_lists.distances[:, m - 2]
    min_eps = core_distance.copy()
    for rank in range(m - 1):
        reachability = np.maximum(
            neighbor_lists.distances[:, rank], core_distance.take(neighbor_lists.rows[:, rank])
        )
        np.minimum(min_eps, reachability, out=min_eps)
    return min_eps


class Dbscan(Detector):
    """Scores a sample by the smallest DBSCAN radius at which it joins a cluster.

    Args:
        eps: The neighbourhood radius. The default is set by `count`.
        m: The minimum number of samples within `eps` of a core point, including itself.
        count: The number of samples to flag. The default is 2% of them.
        pca: The fraction of the variance to retain by PCA. The default is no projection.
        exclude_overlaps: Whether to exclude samples of the same object from the neighbours.

    Raises:
        InputError: If an argument is invalid.
    """

    @validate_arguments("detector")
    def __init__(
        self,
        eps: PositiveFloat | None = None,
        m: PositiveInt | None = None,
        count: PositiveInt | None = None,
        pca: PositiveFraction | None = None,
        exclude_overlaps: bool = True,
    ) -> None:
        thresholds.validate_single_threshold("eps", eps, count)
        self.eps, self.m, self.count = eps, m, count
        self.metric = Metric(pca, exclude_overlaps)

    def check_size(self, samples: int, features: int) -> None:
        thresholds.validate_sample_count(samples, self.count)
        thresholds.validate_at_most("m", self.m, samples, f"{samples:,} samples")

    def detect(self, table: FeatureTable, workspace: Workspace) -> Detection:
        self.check_size(*table.values.shape)
        m = self.m or min(DEFAULT_M, len(table) // 2 + 1)
        neighbor_lists = get_exact_neighbors(table, workspace, self.metric, m - 1)
        score = compute_min_cluster_eps(neighbor_lists, m)
        eps = self.eps or thresholds.compute_threshold(table, score, self.count)
        return thresholds.flag_above(score, eps, select_reported_neighbors(neighbor_lists))
