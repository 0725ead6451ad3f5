"""The sky paper's statistical detector: k or more coordinates outside their central intervals q."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from anomaly.detectors import thresholds
from anomaly.detectors.base import Arrays, Detection, Detector, Workspace
from anomaly.detectors.neighbors.lists import round_up_list_length
from anomaly.detectors.preprocessing import get_feature_values
from anomaly.samples import FeatureTable
from anomaly.validation import PositiveFraction, PositiveInt, validate_arguments

FEATURES_PER_DEFAULT_K = 32


def compute_interval_levels(columns: np.ndarray) -> np.ndarray:
    """Return the widest central interval that excludes each value, as (D, N) steps of 1 / (N − 1).

    The interval bounds are `numpy.quantile` values, so tied values have the same level.
    """
    max_rank = columns.shape[1] - 1
    levels = np.empty(columns.shape, np.int32)
    for column, result in zip(columns, levels, strict=True):
        _, unique_indices, counts = np.unique(column, return_inverse=True, return_counts=True)
        highest_rank = np.cumsum(counts) - 1
        lowest_rank = highest_rank - counts + 1
        result[:] = np.maximum(max_rank - 2 * highest_rank, 2 * lowest_rank - max_rank).clip(0)[
            unique_indices
        ]
    return levels


def compute_robust_z_scores(columns: np.ndarray) -> np.ndarray:
    """Return the (D, N) distances from each row's median, in median absolute deviations."""
    offsets = np.abs(columns - np.median(columns, axis=1, keepdims=True).astype(np.float64))
    sorted_offsets = np.sort(offsets, axis=1)
    # If most values are equal, as after a saturated Tanh, use the mean absolute deviation.
    scale = np.median(sorted_offsets, axis=1, keepdims=True)
    scale = np.where(scale > 0, scale, sorted_offsets.mean(1, keepdims=True))
    return offsets / np.where(scale > 0, scale, 1)


def compute_scores_by_k(values: np.ndarray, max_k: int) -> np.ndarray:
    """Return each sample's score for k = 1 to `max_k`, as (max_k, N).

    The score is the k-th largest level minus up to half a step, which breaks ties by the k-th
    largest robust z-score.
    """
    levels, z = np.empty((len(values), 0), np.int32), np.empty((len(values), 0))
    for start in range(0, values.shape[1], max_k):
        columns = np.ascontiguousarray(values[:, start : start + max_k].T)
        levels = np.sort(np.hstack([levels, compute_interval_levels(columns).T]), axis=1)[
            :, -max_k:
        ]
        z = np.sort(np.hstack([z, compute_robust_z_scores(columns).T]), axis=1)[:, -max_k:]
    return np.ascontiguousarray(((levels - 0.5 / (1 + z)) / (len(values) - 1)).T[::-1])


class Statistical(Detector):
    """Flags a sample that has at least `k` features outside their central intervals.

    Args:
        q: The probability mass of each central interval. The default is set by `count`.
        k: The number of features. The default is one in 32.
        count: The number of samples to flag. The default is 2% of them.
        pca: The fraction of the variance to retain by PCA. The default is no projection.

    Raises:
        InputError: If an argument is invalid.
    """

    @validate_arguments("detector")
    def __init__(
        self,
        q: Annotated[float, Field(ge=0.5, le=1)] | None = None,
        k: PositiveInt | None = None,
        count: PositiveInt | None = None,
        pca: PositiveFraction | None = None,
    ) -> None:
        thresholds.validate_single_threshold("q", q, count)
        self.q, self.k, self.count, self.pca = q, k, count, pca

    def check_size(self, samples: int, features: int) -> None:
        thresholds.validate_sample_count(samples, self.count)
        thresholds.validate_at_most("k", self.k, features, f"{features:,} features")

    def detect(self, table: FeatureTable, workspace: Workspace) -> Detection:
        sample_count, feature_count = table.values.shape
        self.check_size(sample_count, feature_count)
        if self.pca is not None:
            feature_count = get_feature_values(table, workspace, self.pca).shape[1]
            thresholds.validate_at_most(
                "k", self.k, feature_count, f"{feature_count} principal components"
            )
        k = self.k or math.ceil(feature_count / FEATURES_PER_DEFAULT_K)
        max_k = round_up_list_length(k, feature_count)

        def compute_scores() -> Arrays:
            return {
                "scores": compute_scores_by_k(get_feature_values(table, workspace, self.pca), max_k)
            }

        score = workspace.get_or_compute("levels", (self.pca, max_k), compute_scores)["scores"][
            k - 1
        ]
        if self.q is None:
            return thresholds.flag_above(
                score, thresholds.compute_threshold(table, score, self.count)
            )
        # Round q down to an integer step, so that the tie-break cannot move a score across it.
        return thresholds.flag_above(
            score, math.floor(self.q * (sample_count - 1) + 1e-9) / (sample_count - 1)
        )
