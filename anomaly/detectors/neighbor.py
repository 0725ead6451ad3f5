"""The Hubble paper's detector: the distance to the R-th nearest other sample."""

from dataclasses import replace
from typing import Literal

import numpy as np

from anomaly.detectors import thresholds
from anomaly.detectors.base import Detection, Detector, Workspace
from anomaly.detectors.neighbors.lists import (
    Metric,
    get_approximate_neighbors,
    get_exact_neighbors,
    get_pruned_neighbors,
    select_reported_neighbors,
)
from anomaly.samples import FeatureTable
from anomaly.validation import NonNegativeInt, PositiveFraction, PositiveInt, validate_arguments

DEFAULT_R = 10


class Neighbor(Detector):
    """Scores a sample by the distance to its R-th nearest neighbour.

    Grouped descriptors are compared by summed EMD, and other features by Euclidean distance.

    Args:
        R: The rank of the neighbour. The default is 10, or less on small data.
        count: The number of samples to flag. The default is 2% of them.
        weights: How descriptor groups are weighted: by their entropy or by its inverse.
        pca: The fraction of the variance to retain by PCA. The default is no projection.
        exclude_overlaps: Whether to exclude samples of the same object from the neighbours.
        exact_up_to: The sample count above which EMD scores below the top may be upper bounds.
        approximate: Whether to approximate a Euclidean search of more than `exact_up_to` samples.

    Raises:
        InputError: If an argument is invalid.
    """

    @validate_arguments("detector")
    def __init__(
        self,
        R: PositiveInt | None = None,
        count: PositiveInt | None = None,
        weights: Literal["entropy", "inverse"] = "entropy",
        pca: PositiveFraction | None = None,
        exclude_overlaps: bool = True,
        exact_up_to: NonNegativeInt = 20_000,
        approximate: bool = False,
    ) -> None:
        self.approximate = approximate
        self.R, self.count, self.weights, self.exact_up_to = R, count, weights, exact_up_to
        self.metric = Metric(pca, exclude_overlaps)

    def check_size(self, samples: int, features: int) -> None:
        thresholds.validate_sample_count(samples, self.count)
        thresholds.validate_at_most("R", self.R, samples - 1, f"{samples:,} samples")

    def detect(self, table: FeatureTable, workspace: Workspace) -> Detection:
        self.check_size(*table.values.shape)
        sample_count = len(table)
        rank = self.R or min(DEFAULT_R, sample_count // 2)
        use_emd = table.groups is not None and self.metric.pca is None
        metric = replace(self.metric, emd_weights=self.weights) if use_emd else self.metric
        # The threshold is the highest unflagged score, so that score must be exact too.
        top = max(
            workspace.top or sample_count,
            thresholds.resolve_flag_count(self.count, sample_count) + 1,
        )
        columns: dict[str, np.ndarray] = {}
        # A pruned search cannot use the symmetry that halves the cost of a full search.
        if use_emd and sample_count > self.exact_up_to and top < sample_count / 4:
            neighbor_lists, columns["score_is_bound"] = get_pruned_neighbors(
                table, workspace, metric, rank, top
            )
        elif self.approximate and not use_emd:
            neighbor_lists = get_approximate_neighbors(
                table, workspace, metric, rank, self.exact_up_to
            )
        else:
            neighbor_lists = get_exact_neighbors(table, workspace, metric, rank)
        score = neighbor_lists.distances[:, rank - 1]
        threshold = thresholds.compute_threshold(table, score, self.count)
        return thresholds.flag_above(
            score, threshold, select_reported_neighbors(neighbor_lists), columns
        )
