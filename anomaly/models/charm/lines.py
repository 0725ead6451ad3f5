"""Descriptor families computed along rows, columns and diagonals: comb, Radon and fractal."""

from functools import cache

import numpy as np

from anomaly.models.charm.planes import REASSOCIATE_FLAGS, Planes, compute_histograms
from anomaly.parallel import compile_kernel

COMB_TEETH = 20
RADON_ANGLES_DEG = (0, 135, 45, 90)
FRACTAL_LAGS = 20

_BLOCK_SIZE = 4096  # the number of values that stay in the L1 cache while the lags are applied


def compute_comb_moments(planes: Planes) -> np.ndarray:
    """Return three-bin histograms of four moments of the lines, for four combs of twenty lines."""
    pixels = planes.values.reshape(planes.count, -1)
    return compute_histograms(
        _compute_line_moments(pixels, _build_combs(planes.size_px)), 3
    ).reshape(planes.count, -1)


@cache
def _build_combs(size_px: int) -> np.ndarray:
    """Return (4, 20, 3): each line's first flat index, step and length (0 if off the plane)."""
    # The rounding errors of this sum break ties at .5.
    shifts = np.cumsum([1 - size_px] + [size_px / 10] * (COMB_TEETH - 1))
    combs = np.zeros((4, COMB_TEETH, 3), np.int64)
    for tooth, t in enumerate(np.trunc(shifts + np.copysign(0.5, shifts)).astype(int)):
        if 0 <= (line_index := size_px // 2 - 1 - t) < size_px:
            combs[0, tooth] = line_index * size_px, 1, size_px
            combs[1, tooth] = line_index, size_px, size_px
        combs[2, tooth] = (t if t >= 0 else -t * size_px), size_px + 1, size_px - abs(t)
        combs[3, tooth] = (
            size_px - 1 - (t if t >= 0 else t * size_px),
            size_px - 1,
            size_px - abs(t),
        )
    return combs


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def _compute_line_moments(pixels: np.ndarray, combs: np.ndarray) -> np.ndarray:
    """Return (count, comb, moment, line): kurtosis, mean, skewness and standard deviation."""
    out = np.zeros((len(pixels), 4, 4, COMB_TEETH))
    for p in range(len(pixels)):
        for comb in range(4):
            for tooth in range(COMB_TEETH):
                start, step, length = combs[comb, tooth]
                if length == 0:
                    continue
                # Subtracting the first pixel gives a constant line a variance of exactly 0.
                first, total = pixels[p, start], 0.0
                for i in range(length):
                    total += pixels[p, np.uint64(start + i * step)] - first
                mean = first + total / length
                m2 = m3 = m4 = 0.0
                for i in range(length):
                    deviation = pixels[p, np.uint64(start + i * step)] - mean
                    m2 += deviation**2
                    m3 += deviation**3
                    m4 += deviation**4
                moments = out[p, comb]
                moments[0, tooth] = length * m4 / m2**2 if length > 4 else 0.0
                moments[1, tooth] = mean
                moments[2, tooth] = np.sqrt(length / m2) * m3 / m2 if length > 3 else 0.0
                moments[3, tooth] = np.sqrt(m2 / (length - 1)) if length > 2 else 0.0
    return out


def compute_radon_histograms(planes: Planes) -> np.ndarray:
    """Return three-bin histograms of the projections at `RADON_ANGLES_DEG`."""
    projections = _project_planes(planes.values, *_compute_projected_positions(planes.size_px))
    return compute_histograms(projections, 3).reshape(planes.count, -1)


@cache
def _compute_projected_positions(size_px: int) -> tuple[np.ndarray, int]:
    """Return the projected positions of four subpixels, (angle, line, 4), and the bin count.

    At these angles all pixels of a column, antidiagonal, diagonal or row project to one position.
    """
    origin = (size_px - 1) // 2
    radius = int(np.ceil(np.sqrt(2) * (size_px - 1 - origin))) + 1
    line = np.arange(2 * size_px - 1)
    clipped, overflow = np.minimum(line, size_px - 1), np.maximum(line - size_px + 1, 0)
    x = np.array([clipped, clipped, clipped, 0 * line]) - origin  # one pixel of each line
    y = size_px - 1 - origin - np.array([0 * line, overflow, size_px - 1 - overflow, clipped])
    angle = np.radians(RADON_ANGLES_DEG)[:, None, None]
    quarter_x, quarter_y = np.array([[-1, 1, -1, 1], [-1, -1, 1, 1]]) / 4
    x, y = x[..., None] + quarter_x, y[..., None] + quarter_y
    return radius + x * np.cos(angle) + y * np.sin(angle), 2 * radius + 1


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def _project_planes(planes: np.ndarray, positions: np.ndarray, length: int) -> np.ndarray:
    count, size_px, _ = planes.shape
    out = np.zeros((count, 4, length))
    for p in range(count):
        sums = np.zeros((4, 2 * size_px - 1))
        for y in range(size_px):
            columns, antidiagonals, diagonals = sums[0], sums[1, y:], sums[2, size_px - 1 - y :]
            row, total = planes[p, y], 0.0
            for x in range(size_px):
                columns[x] += row[x]
                antidiagonals[x] += row[x]
                diagonals[x] += row[x]
                total += row[x]
            sums[3, y] = total
        for quarter in range(4):
            for line in range(2 * size_px - 1):
                for angle in range(4):
                    mass, position = sums[angle, line] / 4, positions[angle, line, quarter]
                    if mass != 0:
                        lower_bin = int(position)
                        out[p, angle, lower_bin] += mass * (lower_bin + 1 - position)
                        out[p, angle, lower_bin + 1] += mass * (position - lower_bin)
    return out


def compute_fractal_features(planes: Planes) -> np.ndarray:
    """Return the mean absolute pixel difference at up to twenty lags below `size_px` / 5."""
    limit = planes.size_px // 5
    lags = np.arange(1, limit, max(1, limit // FRACTAL_LAGS))[:FRACTAL_LAGS]
    return _compute_structure_function(planes.values, planes.sorted_values, lags)


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def _compute_structure_function(
    planes: np.ndarray, sorted_values: np.ndarray, lags: np.ndarray
) -> np.ndarray:
    count, size_px, _ = planes.shape
    out = np.zeros((count, FRACTAL_LAGS))
    # These results are not binned, so float32 suffices once the plane is centred and scaled.
    stacked = np.empty((size_px, 2 * size_px), np.float32)  # the plane beside its transpose
    flat = stacked.reshape(-1)
    for p in range(count):
        median, value_range = (
            sorted_values[p, size_px * size_px // 2],
            sorted_values[p, -1] - sorted_values[p, 0],
        )
        if value_range == 0:
            continue
        scale = 1 / value_range
        for y in range(size_px):
            for x in range(size_px):
                stacked[y, x] = (planes[p, y, x] - median) * scale
        for y in range(size_px):
            right = stacked[y, size_px:]
            for x in range(size_px):
                right[x] = stacked[x, y]
        for start in range(0, len(flat), _BLOCK_SIZE):
            for k in range(len(lags)):
                shift = 2 * size_px * lags[k]
                block, lagged = flat[start:], flat[start + shift : start + shift + _BLOCK_SIZE]
                total = np.float32(0)
                for i in range(len(lagged)):
                    total += abs(block[i] - lagged[i])
                out[p, k] += total * value_range / (len(flat) - shift)
    return out
