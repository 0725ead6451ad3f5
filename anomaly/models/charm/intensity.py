"""Descriptor families that depend only on the distribution of pixel values."""

import numpy as np

from anomaly.models.charm.planes import REASSOCIATE_FLAGS, Planes, compute_sorted_histograms
from anomaly.parallel import compile_kernel

MULTISCALE_BINS = (3, 5, 7, 9)


def compute_multiscale_histograms(planes: Planes) -> np.ndarray:
    """Return histograms with each of `MULTISCALE_BINS` bins, divided by their largest count."""
    counts = np.hstack(
        [compute_sorted_histograms(planes.sorted_values, bins) for bins in MULTISCALE_BINS]
    )
    return counts / counts.max(1, keepdims=True)


def compute_pixel_statistics(planes: Planes) -> np.ndarray:
    """Return the mean, median, standard deviation, minimum and maximum of each plane."""
    mean, median, variance = compute_mean_median_variance(planes.sorted_values)
    return np.array([mean, median, np.sqrt(variance), planes.minimum, planes.maximum]).T


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def compute_mean_median_variance(sorted_values: np.ndarray) -> np.ndarray:
    """Return the (3, count) means, medians and variances of (count, N) `sorted_values`."""
    count, size = sorted_values.shape
    out = np.empty((3, count))
    for p in range(count):
        row = sorted_values[p]
        median = (row[(size - 1) // 2] + row[size // 2]) / 2
        total = sum_of_squares = 0.0
        for i in range(size):
            total += row[i] - median
            sum_of_squares += (row[i] - median) ** 2
        out[0, p] = median + total / size
        out[1, p] = median
        out[2, p] = (sum_of_squares - total**2 / size) / max(size - 1, 1)
    return out


def compute_gini(planes: Planes) -> np.ndarray:
    """Return the Gini coefficient of each plane's positive values."""
    return _compute_sorted_gini(planes.sorted_values)


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def _compute_sorted_gini(sorted_values: np.ndarray) -> np.ndarray:
    count, size = sorted_values.shape
    out = np.zeros((count, 1))
    for p in range(count):
        positive_count = 0
        total = rank_weighted_sum = 0.0
        for i in range(size):
            value = max(sorted_values[p, i], 0.0)
            positive_count += value > 0
            total += value
            rank_weighted_sum += (size - 1 - i) * value
        if positive_count > 1:
            out[p, 0] = 1 - 2 * rank_weighted_sum / ((positive_count - 1) * total)
    return out
