"""The input type of every descriptor family, and histogram functions."""

import numpy as np

from anomaly.parallel import compile_kernel

# These fastmath flags let a sum be reordered into SIMD lanes. Do not use them for results that are
# then binned, where exact ties matter.
REASSOCIATE_FLAGS = {"reassoc", "contract", "nsz"}


class Planes:
    """One transform of a stack of images.

    `values` is (count, size_px, size_px) float64. `sorted_values` is (count, size_px²), each plane
    in ascending order, so that the families share one sort.
    """

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.count, self.size_px, _ = values.shape
        self.sorted_values = np.sort(values.reshape(self.count, -1))
        self.minimum = self.sorted_values[:, 0].copy()
        self.maximum = self.sorted_values[:, -1].copy()

    @property
    def unit_scale(self) -> np.ndarray:
        """The (count,) factors that scale each plane to ±1, where float32 sums cannot overflow."""
        return divide_or_zero(np.ones(self.count), np.maximum(self.maximum, -self.minimum))


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, with 0 where `denominator` is 0."""
    return numerator / np.where(denominator == 0, np.inf, denominator)


def compute_histograms(values: np.ndarray, bins: int) -> np.ndarray:
    """Return (..., bins) counts of (..., N) `values`, in equal bins over each row's range.

    A constant row is counted in the first bin. NaN does not affect the range, and is counted in the
    last bin.
    """
    rows = values.reshape(-1, values.shape[-1])
    counts = _count_bins(rows, np.fmin.reduce(rows, 1), np.fmax.reduce(rows, 1), bins)
    return counts.reshape(*values.shape[:-1], bins)


@compile_kernel
def _count_bins(
    rows: np.ndarray, minimum: np.ndarray, maximum: np.ndarray, bins: int
) -> np.ndarray:
    counts = np.zeros((len(rows), bins))
    bin_indices = np.empty(rows.shape[1], np.uint16)
    for r in range(len(rows)):
        row, start, last = rows[r], minimum[r], bins - 1.0
        scale = bins / (maximum[r] - start) if maximum[r] > start else 0.0
        for i in range(len(row)):
            bin_index = (row[i] - start) * scale
            bin_indices[i] = np.int32(bin_index if bin_index < last else last)
        for bin_index in bin_indices:
            counts[r, bin_index] += 1
    return counts


@compile_kernel
def compute_sorted_histograms(sorted_values: np.ndarray, bins: int) -> np.ndarray:
    """Return `compute_histograms` of (count, N) ascending values, by binary search."""
    count, size = sorted_values.shape
    counts = np.zeros((count, bins))
    for r in range(count):
        row = sorted_values[r]
        scale = bins / (row[-1] - row[0]) if row[-1] > row[0] else 0.0
        bin_start = 0
        for b in range(bins - 1):
            low, high = bin_start, size
            while low < high:
                middle = (low + high) // 2
                if (row[middle] - row[0]) * scale < b + 1:
                    low = middle + 1
                else:
                    high = middle
            counts[r, b] = low - bin_start
            bin_start = low
        counts[r, -1] = size - bin_start
    return counts
