"""The Hubble paper's distance between two samples' descriptors (eqs. 1 and 2).

The earth mover's distance between two histograms of unit mass, with ground distance |i − j|, is
the L1 distance between their cumulative sums. So its sum over all groups is one L1 distance,
between the vectors that `compute_emd_points` returns.
"""

import numpy as np
from scipy.special import entr

from anomaly.detectors.preprocessing import split_into_chunks
from anomaly.parallel import compile_kernel, map_in_threads

ENTROPY_BINS = 10


def compute_descriptor_weights(values: np.ndarray, inverse: bool = False) -> np.ndarray:
    """Return the (D,) entropies in bits of each descriptor's 10-bin histogram (eq. 1).

    With `inverse`, return their reciprocals. A constant descriptor has weight 0 in both cases.
    """
    minimum, value_range = _compute_column_ranges(values)
    counts = map_in_threads(
        lambda rows: _compute_column_histograms(values[rows], minimum, value_range),
        split_into_chunks(*values.shape),
    )
    entropy = entr(np.sum(counts, axis=0) / len(values)).sum(1) / np.log(2)
    return np.divide(1, entropy, np.zeros_like(entropy), where=entropy > 0) if inverse else entropy


def compute_emd_points(
    values: np.ndarray, groups: np.ndarray, order: np.ndarray, inverse: bool = False
) -> np.ndarray:
    """Map descriptors to points whose L1 distances are weighted earth mover's distances.

    Args:
        values: The (N, D) descriptors.
        groups: The (D,) histogram index of each descriptor. A histogram's bins are adjacent.
        order: The indices of the rows to convert, in output order.
        inverse: Whether to weight each descriptor by the inverse of its entropy.

    Returns:
        The (N, D − group count) cumulative histograms without their last bins, which are always 1.
    """
    minimum, value_range = _compute_column_ranges(values)
    scale = compute_descriptor_weights(values, inverse) / value_range
    group_edges = np.r_[0, np.flatnonzero(np.diff(groups)) + 1, len(groups)]
    points = np.zeros((len(order), max(1, len(groups) - len(group_edges) + 1)), np.float32)
    map_in_threads(
        lambda rows: _fill_cumulative_histograms(
            values[order[rows]], minimum, scale, group_edges, points[rows]
        ),
        split_into_chunks(*points.shape),
    )
    return points


def _compute_column_ranges(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's minimum and range. The range of a constant column is set to 1."""
    minimum = values.min(0).astype(np.float64)
    value_range = values.max(0) - minimum
    return minimum, np.where(value_range > 0, value_range, 1)


@compile_kernel
def _compute_column_histograms(
    values: np.ndarray, minimum: np.ndarray, value_range: np.ndarray
) -> np.ndarray:
    counts = np.zeros((values.shape[1], ENTROPY_BINS), np.int32)
    for row in values:
        for j in range(len(row)):
            counts[
                j, min(int((row[j] - minimum[j]) * ENTROPY_BINS / value_range[j]), ENTROPY_BINS - 1)
            ] += 1
    return counts


@compile_kernel
def _fill_cumulative_histograms(
    values: np.ndarray,
    minimum: np.ndarray,
    scale: np.ndarray,
    group_edges: np.ndarray,
    points: np.ndarray,
) -> None:
    """Write each group's normalised cumulative sum to `points`. An empty group is uniform."""
    for i in range(len(values)):
        masses = (values[i] - minimum) * scale
        for group in range(len(group_edges) - 1):
            start, stop = group_edges[group], group_edges[group + 1]
            total, cumulative = masses[start:stop].sum(), 0.0
            for j in range(start, stop - 1):
                cumulative += masses[j] / total if total > 0 else 1 / (stop - start)
                points[i, j - group] = cumulative
