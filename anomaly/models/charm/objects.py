"""The object descriptor families: connected components above and below the Otsu threshold."""

import numpy as np
from scipy import ndimage

from anomaly.models.charm.intensity import compute_mean_median_variance
from anomaly.models.charm.planes import Planes, compute_histograms, compute_sorted_histograms
from anomaly.parallel import compile_kernel

OBJECT_BINS = 10

_OTSU_BINS = 1024
_EIGHT_NEIGHBOURS = np.ones((3, 3), bool)


def apply_otsu_threshold(values: np.ndarray) -> np.ndarray:
    """Return a mask of the (count, N) `values` that exceed their row's Otsu threshold."""
    minimum, maximum = values.min(1), values.max(1)
    split = _find_otsu_bin(compute_histograms(values, _OTSU_BINS), values.shape[1])
    return values > (minimum + (maximum - minimum) * split / (_OTSU_BINS - 1))[:, None]


@compile_kernel
def _find_otsu_bin(counts: np.ndarray, size: int) -> np.ndarray:
    """Return the first bin of each histogram that maximises the between-class variance."""
    out = np.zeros(len(counts))
    for p in range(len(counts)):
        global_mean = weight = mean = max_variance = 0.0
        for t in range(_OTSU_BINS):
            global_mean += t * (counts[p, t] / size)
        for t in range(_OTSU_BINS - 1):
            weight += counts[p, t] / size
            mean += t * (counts[p, t] / size)
            between_variance = (global_mean * weight - mean) ** 2 / (weight * (1 - weight))
            if 0 < weight < 1 and between_variance > max_variance:
                max_variance, out[p] = between_variance, t
    return out


def describe_bright_objects(planes: Planes) -> np.ndarray:
    return _describe_objects(planes.values)


def describe_dark_objects(planes: Planes) -> np.ndarray:
    return _describe_objects(
        planes.maximum[:, None, None] - planes.values + planes.minimum[:, None, None]
    )


def _describe_objects(planes: np.ndarray) -> np.ndarray:
    """Return 34 statistics of the 8-connected objects above the Otsu threshold; 0 without any."""
    masks = apply_otsu_threshold(planes.reshape(len(planes), -1)).reshape(planes.shape)
    out = np.zeros((len(planes), 34))
    for mask, row in zip(masks, out, strict=True):
        labels, count = ndimage.label(mask, _EIGHT_NEIGHBOURS, np.int32)
        if count:
            sizes, row[15], row[16] = _measure_objects(labels, count)
            sizes.sort()
            areas, distances = compute_sorted_histograms(sizes, OBJECT_BINS)
            row[:10] = areas if areas[-1] else 0  # equal areas give an empty histogram
            row[18:28] = distances
            row[10:15], row[28:33] = _summarise_rows(sizes)
            row[17], row[33] = count, _compute_euler_number(mask.view(np.uint8))
    return out


@compile_kernel
def _measure_objects(labels: np.ndarray, count: int) -> tuple[np.ndarray, float, float]:
    """Return (2, count) areas and distances from the common centroid, and its 1-based x and y."""
    sums = np.zeros((count + 1, 3), np.int64)
    area = x_sum = y_sum = 0
    for y in range(len(labels)):
        for x in range(len(labels)):
            label = np.uint32(labels[y, x])
            if label:
                sums[label, 0] += 1
                sums[label, 1] += x + 1
                sums[label, 2] += y + 1
                area, x_sum, y_sum = area + 1, x_sum + x + 1, y_sum + y + 1
    out = np.empty((2, count))
    for i in range(count):
        out[0, i] = size = sums[i + 1, 0]
        dx, dy = sums[i + 1, 1] / size - x_sum / area, sums[i + 1, 2] / size - y_sum / area
        out[1, i] = np.sqrt(dx**2 + dy**2)
    return out, x_sum / area, y_sum / area


def _summarise_rows(sorted_values: np.ndarray) -> np.ndarray:
    """Return the (2, 5) maximum, mean, upper median, minimum and variance of two sorted rows."""
    mean, _, variance = compute_mean_median_variance(sorted_values)
    upper_median = sorted_values[:, sorted_values.shape[1] // 2]
    return np.array([sorted_values[:, -1], mean, upper_median, sorted_values[:, 0], variance]).T


@compile_kernel
def _compute_euler_number(mask: np.ndarray) -> int:
    """Count 2 × 2 window patterns, without a border or the diagonal term, as WND-CHARM does."""
    corners = 0
    for y in range(len(mask) - 1):
        for x in range(len(mask) - 1):
            filled = mask[y, x] + mask[y, x + 1] + mask[y + 1, x] + mask[y + 1, x + 1]
            corners += (filled == 1) - (filled == 3)
    return int(corners / 4)
