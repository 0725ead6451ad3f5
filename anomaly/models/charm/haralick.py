"""The Haralick descriptor family: thirteen statistics of the grey-level co-occurrence matrix.

The 256 × 256 matrix is sparse, so only its non-zero cells are visited. The cell index 256·|i − j| +
min(i, j) represents both (i, j) and (j, i).
"""

from functools import cache

import numpy as np

from anomaly.models.charm.planes import REASSOCIATE_FLAGS, Planes
from anomaly.parallel import compile_kernel

STATISTICS = (
    "energy",
    "contrast",
    "correlation",
    "difference_variance",
    "difference_entropy",
    "entropy",
    "information_1",
    "homogeneity",
    "information_2",
    "sum_average",
    "sum_entropy",
    "sum_variance",
    "variance",
)

# WND-CHARM adds this inside every logarithm. It is comparable to the product of two rare levels'
# probabilities, so it affects the two information measures.
_EPSILON = 1e-9
_EPSILON_BITS = _EPSILON / np.log(2)


def compute_haralick_features(planes: Planes) -> np.ndarray:
    """Return the mean and the range of each of `STATISTICS` over the four directions."""
    values = _compute_directional_statistics(
        planes.values, planes.minimum, planes.maximum, _build_c_log_c_table(planes.size_px)
    )
    return np.stack([values.mean(1), np.ptp(values, 1)], -1).reshape(planes.count, -1)


@cache
def _build_c_log_c_table(size_px: int) -> np.ndarray:
    """Return a lookup table of c·log2(c) for every possible co-occurrence count c."""
    counts = np.arange(2 * size_px**2)
    return counts * np.log2(np.maximum(counts, 1))


@compile_kernel
def _compute_directional_statistics(
    planes: np.ndarray, minimum: np.ndarray, maximum: np.ndarray, c_log_c: np.ndarray
) -> np.ndarray:
    """Return the (count, 4, 13) statistics of each plane and direction."""
    count, size_px, _ = planes.shape
    out = np.zeros((count, 4, 13))
    # Pairs with level 0 are ignored, so zero padding terminates the rows and columns.
    levels = np.zeros((size_px + 2, size_px + 1), np.uint8)
    cell_counts = np.zeros(256 * 256, np.uint32)
    nonzero_cells = np.empty(size_px * (size_px + 1) + 1, np.uint16)
    for p in range(count):
        ranks = _quantise(planes[p], minimum[p], maximum[p], levels)
        cells, run_ends = _encode_cell_runs(levels.reshape(-1), size_px)
        for direction in range(4):
            nonzero_count = start = np.uint64(0)
            for run in range(len(run_ends)):
                cell = np.uint16(cells[run] >> np.uint64(16 * direction))
                nonzero_cells[nonzero_count] = cell
                nonzero_count += np.uint64(cell_counts[cell] == 0)
                cell_counts[cell] += run_ends[run] - start
                start = run_ends[run]
            _fill_statistics(
                nonzero_cells[:nonzero_count], cell_counts, ranks, c_log_c, out[p, direction]
            )
    return out


@compile_kernel
def _quantise(plane: np.ndarray, minimum: float, maximum: float, levels: np.ndarray) -> np.ndarray:
    """Quantise `plane` into `levels`, and return each level's rank among those that occur."""
    scale = 255 / (maximum - minimum) if maximum > minimum else 0.0
    ranks = np.zeros(256, np.uint32)
    for y in range(len(plane)):
        for x in range(len(plane)):
            levels[y, x] = np.int32((plane[y, x] - minimum) * scale)
    for level in levels.reshape(-1):
        ranks[level] = 1
    ranks[0] = 0
    for level in range(1, 256):
        ranks[level] += ranks[level - 1]
    return ranks


@compile_kernel
def _encode_cell_runs(levels: np.ndarray, size_px: int) -> tuple[np.ndarray, np.ndarray]:
    """Pack each pixel's four cell indices into one word, and run-length encode the words.

    The runs are long because most transformed planes are nearly constant.
    """
    size = size_px * (size_px + 1)
    cells = np.empty(size, np.uint64)
    right, below = levels[1:], levels[size_px:]
    for i in range(size):
        word = np.uint64(0)
        for other in (below[i + 2], below[i + 1], below[i], right[i]):
            lower, upper = min(levels[i], other), max(levels[i], other)
            cell = np.uint16(256 * (upper - lower) + lower if lower else 0)
            word = word << np.uint64(16) | cell
        cells[i] = word
    run_ends = np.empty(size, np.uint64)
    run_index, previous = np.uint64(0), cells[0]
    for i in range(size):
        word = cells[i]
        run_index += np.uint64(word != previous)
        cells[run_index], run_ends[run_index], previous = word, i + 1, word
    return cells, run_ends[: int(run_index) + 1]


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def _fill_statistics(
    cells: np.ndarray,
    cell_counts: np.ndarray,
    ranks: np.ndarray,
    c_log_c: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` from `cell_counts[cells]`, and reset those counts for the next direction."""
    cell_counts[0] = 0
    level_count = int(ranks[255]) + 1
    marginal, differences = np.zeros(level_count, np.uint32), np.zeros(level_count, np.uint32)
    sums = np.zeros(2 * level_count, np.uint32)
    total = entries = 0
    squares = log_sum = 0.0
    for cell in cells:
        if cell == 0:
            continue
        pairs, i, j = cell_counts[cell], ranks[cell & 255], ranks[(cell & 255) + (cell >> 8)]
        marginal[i] += pairs
        marginal[j] += pairs
        sums[i + j] += 2 * pairs
        differences[j - i] += 2 * pairs
        total += 2 * int(pairs)
        copies, entry = (1, 2 * pairs) if i == j else (2, 1 * pairs)
        entries += copies
        squares += copies * float(entry) ** 2
        log_sum += copies * c_log_c[entry]
    if total == 0:
        out[2] = out[6] = 1.0
        return

    inverse_marginal = np.empty(level_count)
    for i in range(level_count):
        inverse_marginal[i] = np.sqrt(_EPSILON) * total / marginal[i]
    excess = 0.0  # Σ P·ln(1 + ε/(p_i·p_j))
    for cell in cells:
        if cell != 0:
            u = (
                inverse_marginal[ranks[cell & 255]]
                * inverse_marginal[ranks[(cell & 255) + (cell >> 8)]]
            )
            excess += cell_counts[cell] * (u - u * u / 2 if u < 0.02 else np.log1p(u))
            cell_counts[cell] = 0
    excess *= 2 / total

    _, variance, marginal_entropy, occupied_count = _summarise_histogram(marginal, total, c_log_c)
    sum_mean, sum_variance, sum_entropy, _ = _summarise_histogram(sums, total, c_log_c)
    difference_mean, difference_variance, difference_entropy, _ = _summarise_histogram(
        differences, total, c_log_c
    )
    entropy = (c_log_c[total] - log_sum) / total - entries * _EPSILON_BITS
    twice_marginal_entropy = 2 * (marginal_entropy + occupied_count * _EPSILON_BITS)  # without ε
    cross_entropy = twice_marginal_entropy - excess / np.log(2)
    product_entropy = (
        twice_marginal_entropy
        - _sum_product_terms(inverse_marginal, occupied_count) * _EPSILON_BITS
    )
    contrast = difference_variance + difference_mean**2

    out[0] = squares / total**2
    out[1] = contrast
    out[2] = 1 - contrast / (2 * variance) if variance > 0 else 1.0
    out[3] = difference_variance
    out[4] = difference_entropy
    out[5] = entropy
    out[6] = (entropy - cross_entropy) / marginal_entropy if occupied_count > 1 else 0.0
    homogeneity = 0.0
    for k in range(level_count):
        homogeneity += differences[k] / (1 + k * k)
    out[7] = homogeneity / total
    out[8] = np.sqrt(abs(1 - np.exp(-2 * (product_entropy - entropy))))
    out[9] = sum_mean
    out[10] = sum_entropy
    out[11] = sum_variance + (sum_mean - sum_entropy) ** 2  # WND-CHARM centres it on the entropy
    out[12] = variance


@compile_kernel(fastmath={"reassoc"})
def _summarise_histogram(counts: np.ndarray, total: int, c_log_c: np.ndarray) -> tuple[float, ...]:
    """Return the mean, variance, entropy in bits and number of occupied bins of `counts`."""
    first_moment = occupied_count = 0
    log_sum = second_moment = 0.0
    for k in range(len(counts)):
        first_moment += k * int(counts[k])
        occupied_count += counts[k] > 0
        log_sum += c_log_c[counts[k]]
    mean = first_moment / total
    for k in range(len(counts)):
        second_moment += counts[k] * (k - mean) ** 2
    entropy = (c_log_c[total] - log_sum) / total - occupied_count * _EPSILON_BITS
    return mean, second_moment / total, entropy, float(occupied_count)


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def _sum_product_terms(inverse_marginal: np.ndarray, occupied_count: float) -> float:
    """Return Σ ln(1 + u)/u over level pairs, with u = ε/(p_i·p_j); 1 unless both are rare."""
    rare, count = np.empty(len(inverse_marginal)), 0
    for value in inverse_marginal:
        rare[count] = value
        count += 0.05 < value < np.inf
    correction = 0.0
    for i in range(count):
        for j in range(count):
            u = rare[i] * rare[j]
            correction += 3 * u / (6 + 4 * u)  # Padé: within 0.007 for u ≤ 1
    return occupied_count**2 - correction
