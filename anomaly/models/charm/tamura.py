"""The Tamura descriptor family: coarseness, contrast and directionality, as in WND-CHARM."""

from functools import cache

import numpy as np

from anomaly.models.charm.planes import REASSOCIATE_FLAGS, Planes
from anomaly.parallel import compile_kernel

_SCALE_COUNT = 7
_MARGIN = 2 ** (_SCALE_COUNT - 1)  # half the widest window
_SIMD_WIDTH = 8  # doubles in the widest SIMD register
_DIRECTION_BINS = 125


def compute_tamura_features(planes: Planes) -> np.ndarray:
    """Return three coarseness bins, contrast, directionality and total coarseness."""
    padded = _normalise_and_pad(planes.values, planes.minimum, planes.maximum)
    coarseness = _compute_coarseness(padded, _build_interior_masks(planes.size_px))
    slopes, ends, power = _compute_gradient_slopes(padded)
    directionality = _compute_directionality(np.arctan(slopes), ends, power, planes.size_px**2)
    contrast = _compute_contrast(planes.sorted_values)
    return np.column_stack([coarseness[:, :3], contrast, directionality, coarseness[:, 3]])


@compile_kernel
def _normalise_and_pad(planes: np.ndarray, minimum: np.ndarray, maximum: np.ndarray) -> np.ndarray:
    """Return U = (I − min)/max with one pixel of zero padding; 0 where max is 0."""
    count, size_px, _ = planes.shape
    out = np.zeros((count, size_px + 2, size_px + 2))
    for p in range(count):
        start, scale = minimum[p], maximum[p]
        if scale != 0:
            for y in range(size_px):
                for x in range(size_px):
                    out[p, y + 1, x + 1] = (planes[p, y, x] - start) / scale
    return out


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def _compute_contrast(sorted_values: np.ndarray) -> np.ndarray:
    """Return the variance of U divided by the fourth root of its kurtosis."""
    count, size = sorted_values.shape
    out = np.zeros(count)
    for p in range(count):
        row = sorted_values[p]
        if row[-1] == 0 or row[-1] == row[0]:
            continue
        total = m2 = m4 = 0.0
        for i in range(size):
            total += row[i]
        mean = total / size
        for i in range(size):
            m2 += (row[i] - mean) ** 2
            m4 += (row[i] - mean) ** 4
        out[p] = m2 / (size - 1) / row[-1] ** 2 / (size * m4 / m2**2) ** 0.25
    return out


@cache
def _build_interior_masks(size_px: int) -> np.ndarray:
    """Return (scales, 2, size_px²) masks of pixels at least half a window from the x and y edges.

    Scales without any such pixel are omitted.
    """
    half_widths = 2 ** np.arange(_SCALE_COUNT)[:, None, None]
    coordinates = np.indices((size_px, size_px))[::-1].reshape(2, -1)
    inside = (coordinates >= half_widths) & (coordinates < size_px - half_widths)
    return inside[inside.any((1, 2))].astype(np.uint8)


@compile_kernel
def _compute_coarseness(padded: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Return (count, 4): the peak-normalised histogram and the total of each pixel's best scale.

    Rounding breaks the many ties between scales, so the order of operations must not change.
    """
    count, size_px = len(padded), padded.shape[1] - 2
    out = np.zeros((count, 4))
    table = np.zeros((size_px + 1, size_px + 1))
    numerators = np.zeros((2, size_px, _MARGIN + size_px + _SIMD_WIDTH))
    padding = _MARGIN * size_px  # padding both ends makes the contrasts one flat loop
    means = np.zeros(padding + size_px * size_px + padding)
    max_contrast = np.empty(size_px * size_px)
    for p in range(count):
        _fill_summed_area_table(padded[p], table)
        _fill_window_numerators(table, numerators)
        max_contrast.fill(0.0)
        scales = np.zeros(size_px * size_px, np.uint8)
        for k in range(len(inside)):
            half_width = 1 << k
            _fill_window_means(numerators, half_width, means[padding:])
            left, right = means[padding - half_width :], means[padding + half_width :]
            above, below = (
                means[padding - half_width * size_px :],
                means[padding + half_width * size_px :],
            )
            inside_x, inside_y = inside[k, 0], inside[k, 1]
            for i in range(len(max_contrast)):
                difference_x, difference_y = abs(right[i] - left[i]), abs(below[i] - above[i])
                contrast = max(
                    difference_x if inside_x[i] else 0.0, difference_y if inside_y[i] else 0.0
                )
                scales[i] = max(scales[i], np.uint8((k + 1) * (contrast > max_contrast[i])))
                max_contrast[i] = max(max_contrast[i], contrast)
        _summarise_scales(scales, out[p])
        out[p, 3] /= max(1, (size_px - 32) ** 2)  # WND-CHARM divides by 0 at size 32
    return out


@compile_kernel
def _fill_summed_area_table(padded: np.ndarray, table: np.ndarray) -> None:
    size_px = len(table) - 1
    # Interleave two rows, because each is a long chain of dependent additions.
    for y in range(1, size_px + 1, 2):
        next_y = min(y + 1, size_px)
        upper = lower = 0.0
        for x in range(size_px):
            previous = upper
            upper = padded[y, x + 1] + upper + table[y - 1, x + 1] - table[y - 1, x]
            lower = padded[next_y, x + 1] + lower + upper - previous
            table[next_y, x + 1] = lower
            table[y, x + 1] = upper


@compile_kernel
def _fill_window_numerators(table: np.ndarray, out: np.ndarray) -> None:
    """Compute WND-CHARM's substitute for a window sum, by the window's last row and first column.

    It is the column sum down to that row if the window touches the top edge (`out[0]`), and
    otherwise the single pixel (`out[1]`). The first column is replicated into the margin.
    """
    size_px = len(table) - 1
    for y in range(size_px):
        above, row = table[y], table[y + 1]
        column, pixel = out[0, y, _MARGIN:], out[1, y, _MARGIN:]
        for x in range(size_px):
            column[x] = row[x + 1] - row[x]
            pixel[x] = column[x] - above[x + 1] + above[x]
        out[0, y, :_MARGIN].fill(column[0])
        out[1, y, :_MARGIN].fill(pixel[0])


@compile_kernel
def _fill_window_means(numerators: np.ndarray, half_width: int, means: np.ndarray) -> None:
    size_px = numerators.shape[1]
    width = -(-size_px // _SIMD_WIDTH) * _SIMD_WIDTH  # the overrun into the next row is overwritten
    columns = np.ones(width)
    for x in range(size_px):
        columns[x] = min(x + half_width, size_px) - max(x - half_width, 0)
    for y in range(size_px):
        top, bottom = max(y - half_width, 0), min(y + half_width, size_px)
        source = numerators[min(top, 1), bottom - 1, _MARGIN - half_width :]
        row, rows = means[y * size_px :], float(bottom - top)
        for x in range(width):
            row[x] = source[x] / (rows * columns[x])


@compile_kernel
def _summarise_scales(scales: np.ndarray, out: np.ndarray) -> None:
    counts = np.zeros(_SCALE_COUNT + 1)
    low, high = _SCALE_COUNT, 0
    for k in range(_SCALE_COUNT + 1):
        match_count = np.int32(0)
        for i in range(len(scales)):
            match_count = np.int32(match_count + (scales[i] == np.uint8(k)))
        counts[k] = match_count
        if match_count:
            low, high = min(low, k), k
    scale = 3 / (high - low) if high > low else 0.0
    for k in range(low, high + 1):
        out[min(2, int((k - low) * scale))] += counts[k]
        out[3] += k * counts[k]
    peak = max(out[0], out[1], out[2])
    for b in range(3):
        out[b] /= peak


@compile_kernel
def _compute_gradient_slopes(padded: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return D_v/D_h where D_h ≥ 1e-4, concatenated; each plane's end index; and Σ(D_h² + D_v²).

    The convolution masks are WND-CHARM's malformed Sobel masks.
    """
    count, size_px = len(padded), padded.shape[1] - 2
    slopes = np.empty(count * size_px * size_px + 1)
    ends, power = np.empty(count, np.int64), np.zeros(count)
    row_slopes, row_power = np.empty(size_px), np.empty(size_px)
    end = np.uint64(0)
    for p in range(count):
        total = 0.0
        for y in range(size_px):
            above, row, below = padded[p, y], padded[p, y + 1], padded[p, y + 2]
            valid_count = 0
            for x in range(size_px):
                d_h = 2 * above[x + 1] - above[x] + above[x + 2] - 2 * row[x] + 2 * row[x + 2]
                d_h = d_h - below[x] - 2 * below[x + 1] - below[x + 2]
                d_v = above[x] - below[x]
                row_slopes[x] = d_v / d_h
                row_power[x] = d_h**2 + d_v**2 if d_h >= 1e-4 else 0.0
                valid_count += d_h >= 1e-4
            for x in range(size_px if valid_count else 0):
                slopes[end] = row_slopes[x]
                end += np.uint64(row_power[x] > 0)
                total += row_power[x]
        ends[p], power[p] = end, total
    return slopes[:end], ends, power


@compile_kernel
def _compute_directionality(
    arctangents: np.ndarray, ends: np.ndarray, power: np.ndarray, pixel_count: int
) -> np.ndarray:
    out = np.zeros(len(ends))
    for p in range(len(ends)):
        angles = arctangents[ends[p - 1] if p else 0 : ends[p]]
        if len(angles) == 0:
            continue
        low = 0.0 if len(angles) < pixel_count else np.inf  # the other pixels have angle 0
        high, norm = 0.0, power[p]
        for i in range(len(angles)):
            angles[i] = angles[i] + np.pi / 2 + 0.001
            low, high = min(low, angles[i]), max(high, angles[i])
            norm += angles[i] ** 2
        counts = np.zeros(_DIRECTION_BINS)
        counts[0] = pixel_count - len(angles)
        scale = _DIRECTION_BINS / (high - low) if high > low else 0.0
        for angle in angles:
            counts[min(_DIRECTION_BINS - 1, int((angle - low) * scale))] += 1
        peak, second_moment = 0, 0.0
        for b in range(_DIRECTION_BINS):
            peak = b if counts[b] > counts[peak] else peak
        for b in range(_DIRECTION_BINS):
            second_moment += counts[b] * (b + 1 - peak) ** 2
        out[p] = abs(np.log(second_moment / norm + 1e-7))
    return out
