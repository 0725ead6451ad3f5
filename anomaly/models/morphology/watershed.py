"""Watershed segmentation of a smoothed image: local maxima, their basins and their saddles."""

import numpy as np

from anomaly.parallel import compile_kernel

# The columns of a source table: the peak's position and height, the level at which it connects to
# the nucleus, the flux in its basin, and the sum of the cubed galaxy flux in that basin.
Y, X, PEAK, SADDLE_LEVEL, FLUX, CUBED_FLUX = range(6)
SOURCE_COLUMNS = 6

# The next three kernels take a zero-padded, flattened image, so that each neighbour is at a fixed
# offset. Unsigned indices avoid numba's check for negative indices.


@compile_kernel(fastmath=True)
def _find_uphill_neighbours(image: np.ndarray, width: int) -> np.ndarray:
    """Return for each pixel the index of the maximum of its 3 × 3 neighbourhood.

    Ties go to the first index, so that ascent on a plateau terminates. The loops are branchless.
    """
    size = len(image)
    row_maximum, index = np.zeros(size, np.float32), np.zeros(size, np.uint32)
    for n in range(size - 2):
        left, middle, right = image[n], image[n + 1], image[n + 2]
        row_maximum[n + 1] = max(max(left, middle), right)
        index[n + 1] = n + (left < max(middle, right)) * (1 + (middle < right))
    uphill = np.zeros(size, np.uint32)
    for n in range(size - 2 * width):
        current, below = np.uint64(n + width), np.uint64(n + 2 * width)
        first, second, third = index[n], index[current], index[below]
        lower_best = third if row_maximum[current] < row_maximum[below] else second
        uphill[current] = (
            lower_best if row_maximum[n] < max(row_maximum[current], row_maximum[below]) else first
        )
    return uphill


@compile_kernel
def label_basins(image: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Label each positive pixel, from 1, by the local maximum that it ascends to. Others get 0.

    Returns:
        The labels, and the flat index of each label's maximum.
    """
    size, uphill = len(image), _find_uphill_neighbours(image, width)
    labels, maxima, count = np.zeros(size, np.uint32), np.zeros(size, np.uint32), 1
    for n in range(size):
        if image[n] > 0:
            root = uphill[n]
            while not labels[root] and uphill[root] != root:
                root = uphill[root]
            if not labels[root]:
                labels[root], maxima[count], count = count, root, count + 1
            index = np.uint32(n)
            while index != root:
                labels[index], index = labels[root], uphill[index]
    return labels, maxima[:count]


@compile_kernel
def find_saddles(
    image: np.ndarray, labels: np.ndarray, width: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the adjacent label pairs and the highest level on each border, in descending order."""
    saddle_matrix, border_count = np.zeros((count, count), np.float32), 0
    is_border = np.zeros(len(labels), np.uint32)
    right, below = labels[1:], labels[width - 1 :]
    for n in range(len(below) - 2):
        label, a, b, c, d = labels[n], right[n], below[n], below[n + 1], below[n + 2]
        differs = ((a != label) & (a != 0)) | ((b != label) & (b != 0))
        is_border[n] = (label != 0) & (
            differs | ((c != label) & (c != 0)) | ((d != label) & (d != 0))
        )
    for n in range(len(labels)):
        if is_border[n]:
            for step in (1, width - 1, width, width + 1):
                a, b = min(labels[n], labels[n + step]), max(labels[n], labels[n + step])
                border_count += (saddle_matrix[a, b] == 0) & (a != b) & (a != 0)
                saddle_matrix[a, b] = max(saddle_matrix[a, b], min(image[n], image[n + step]))
    pairs, levels, listed_count = (
        np.zeros((2, border_count), np.int32),
        np.zeros(border_count, np.float32),
        0,
    )
    for a in range(count):
        for b in range(a + 1, count):
            if saddle_matrix[a, b] > 0:
                n, listed_count = listed_count, listed_count + 1
                while n and levels[n - 1] < saddle_matrix[a, b]:
                    pairs[0, n], pairs[1, n] = pairs[0, n - 1], pairs[1, n - 1]
                    levels[n] = levels[n - 1]
                    n -= 1
                pairs[0, n], pairs[1, n], levels[n] = a, b, saddle_matrix[a, b]
    return pairs, levels


@compile_kernel
def segment_watershed(
    image: np.ndarray, y: int, x: int, min_prominence: float, max_saddle_ratio: float
) -> tuple[np.ndarray, np.ndarray]:
    """Segment a square `image` into sources.

    A local maximum is merged into a higher one if their saddle is within `min_prominence` of it, or
    above `max_saddle_ratio` times its height.

    Returns:
        A label for each pixel, and a table with a row for each label. SADDLE_LEVEL is the minimum
        along the highest path to (`y`, `x`). Unused rows are 0.
    """
    size_px, width = len(image), len(image) + 2
    padded = np.zeros(width * width, np.float32)
    for j in range(size_px):
        row = padded[(j + 1) * width + 1 :]
        for i in range(size_px):
            row[i] = image[j, i]
    labels, maxima = label_basins(padded, width)
    count = len(maxima)
    pairs, levels = find_saddles(padded, labels, width, count)
    peaks, saddle_levels = np.zeros(count, np.float32), np.zeros(count, np.float32)
    merged_label = np.zeros(count, np.uint32)
    for label in range(1, count):
        merged_label[label], peaks[label] = label, padded[maxima[label]]
    saddle_levels[labels[(y + 1) * width + x + 1]], changed = image[y, x], True
    while changed:
        changed = False
        for n in range(len(levels)):
            for end in range(2):
                level = min(levels[n], saddle_levels[pairs[end, n]])
                if level > saddle_levels[pairs[1 - end, n]]:
                    saddle_levels[pairs[1 - end, n]], changed = level, True
    for n in range(len(levels)):
        a, b = merged_label[pairs[0, n]], merged_label[pairs[1, n]]
        upper, lower = (a, b) if peaks[a] >= peaks[b] else (b, a)
        if peaks[lower] - levels[n] < min_prominence or levels[n] > max_saddle_ratio * peaks[lower]:
            for label in range(count):
                merged_label[label] = upper if merged_label[label] == lower else merged_label[label]
    table = np.zeros((count, SOURCE_COLUMNS), np.float32)
    for label in range(1, count):
        if merged_label[label] == label:
            table[label, Y], table[label, X] = (
                maxima[label] // width - 1,
                maxima[label] % width - 1,
            )
            table[label, PEAK] = peaks[label]
        table[merged_label[label], SADDLE_LEVEL] = max(
            table[merged_label[label], SADDLE_LEVEL], saddle_levels[label]
        )
    source_labels = np.zeros((size_px, size_px), np.uint32)
    for j in range(size_px):
        basin = labels[(j + 1) * width + 1 :]
        for i in range(size_px):
            source_labels[j, i] = merged_label[basin[i]]
    return source_labels, table
