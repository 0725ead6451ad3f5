"""scikit-learn's local outlier factor (Breunig et al. 2000), on cached neighbour lists."""

import numpy as np

from anomaly.detectors import thresholds
from anomaly.detectors.base import Detection, Detector, Workspace
from anomaly.detectors.neighbors.exact import NeighborLists
from anomaly.detectors.neighbors.lists import Metric, get_exact_neighbors, select_reported_neighbors
from anomaly.samples import FeatureTable
from anomaly.validation import PositiveFraction, PositiveInt, validate_arguments

DEFAULT_NEIGHBORS = 20


def compute_outlier_factor(neighbor_lists: NeighborLists, n_neighbors: int) -> np.ndarray:
    """Return the (N,) local outlier factors from the first `n_neighbors` of each list."""
    from scipy.sparse import csr_matrix
    from sklearn import neighbors

    sample_count = len(neighbor_lists.rows)
    distances = neighbor_lists.distances[:, :n_neighbors]
    # Duplicate samples have infinite density, which would make every nearby sample an outlier. Clip
    # their density to the highest finite one.
    k_distance = distances[:, -1]
    distances = distances.clip(k_distance[k_distance > 0].min() if k_distance.any() else 1)
    # scikit-learn expects each sample to be its own first neighbour.
    rows = np.column_stack([np.arange(sample_count), neighbor_lists.rows[:, :n_neighbors]])
    distances = np.column_stack([np.zeros(sample_count), distances])
    row_offsets = np.arange(sample_count + 1) * (n_neighbors + 1)
    graph = csr_matrix(
        (distances.ravel(), rows.ravel(), row_offsets), shape=(sample_count, sample_count)
    )
    model = neighbors.LocalOutlierFactor(n_neighbors, metric="precomputed").fit(graph)
    return -model.negative_outlier_factor_


class LocalOutlierFactor(Detector):
    """Scores a sample by its neighbours' density relative to its own.

    Args:
        n_neighbors: The number of neighbours. The default is 20, or fewer on small data.
        count: The number of samples to flag. The default is 2% of them.
        pca: The fraction of the variance to retain by PCA. The default is no projection.
        exclude_overlaps: Whether to exclude samples of the same object from the neighbours.

    Raises:
        InputError: If an argument is invalid.
    """

    @validate_arguments("detector")
    def __init__(
        self,
        n_neighbors: PositiveInt | None = None,
        count: PositiveInt | None = None,
        pca: PositiveFraction | None = None,
        exclude_overlaps: bool = True,
    ) -> None:
        self.n_neighbors, self.count = n_neighbors, count
        self.metric = Metric(pca, exclude_overlaps)

    def check_size(self, samples: int, features: int) -> None:
        thresholds.validate_sample_count(samples, self.count)
        size = f"{samples:,} samples"
        thresholds.validate_at_most("n_neighbors", self.n_neighbors, samples - 1, size)

    def detect(self, table: FeatureTable, workspace: Workspace) -> Detection:
        self.check_size(*table.values.shape)
        n_neighbors = self.n_neighbors or min(DEFAULT_NEIGHBORS, max(1, len(table) // 3))
        neighbor_lists = get_exact_neighbors(table, workspace, self.metric, n_neighbors)
        score = workspace.get_or_compute(
            "lof",
            (self.metric, n_neighbors),
            lambda: {"score": compute_outlier_factor(neighbor_lists, n_neighbors)},
        )["score"]
        threshold = thresholds.compute_threshold(table, score, self.count)
        return thresholds.flag_above(score, threshold, select_reported_neighbors(neighbor_lists))
