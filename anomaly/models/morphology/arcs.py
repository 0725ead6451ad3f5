"""Detection of thin curved ridges anywhere in a stamp, by ridge tracing.

Positions and headings are complex numbers x + iy. Lengths are in units of the smoothing σ.
"""

import numpy as np

from anomaly.models.morphology.segmentation import SegmentedGalaxies
from anomaly.parallel import compile_kernel

# A trace starts from the sharpest ridge point in each of the best few cells of a grid.
_GRID_SIZE, _TRACE_COUNT, _MIN_SHARPNESS = 10, 12, 0.02
_SOFTENING_SIGMAS = 6.0  # this much noise is added to the denominator of a contrast
# Each step scores the ridge's clipped contrast with its flanks, minus a constant penalty. A change
# in brightness is also penalised, which distinguishes an arc from a chain of round sources.
_FLANK_OFFSET, _MAX_CONTRAST, _STEP_PENALTY, _VARIATION_PENALTY = 3.0, 0.4, 0.07, 1.5
_STEERING_GAIN, _MAX_LATERAL_SHIFT, _MAX_STEPS, _MAX_SCORE_DROP = 0.3, 0.5, 50, 1.0
# A trace stops above this multiple of its starting brightness, for example at a star.
_MAX_BRIGHTNESS_RATIO = 1.4
# Each pair bounds a linear ramp between two classes of ridge.
_WIDTH_RAMP = 0.3, 1.2  # rms width: from straight to curved
_CURVATURE_RAMP = 0.03, 0.08  # rms width over rms length: from straight to curved, for a long ridge
_CLOSURE_RAMP = 0.55, 0.75  # the same ratio: from an arc to a ring
_SYMMETRY_RAMP = 0.65, 0.9  # symmetry: from an arc to an edge-on disc or a spiral arm
_MAX_OFFSET = 1 / 3  # of the stamp's width; a ridge farther from the centre is another source's
_SCORE_SCALE = 10.0


def measure_arcs(galaxies: SegmentedGalaxies, blur_px: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the (B,) strengths of each stamp's best open arc and of its best closed arc."""
    smoothed, softening = galaxies.smoothed, _SOFTENING_SIGMAS * galaxies.noise
    seeds = _find_ridge_seeds(smoothed, softening, max(1, round(blur_px)))
    best = np.argsort(-seeds[..., 0], axis=1, kind="stable")[:, :_TRACE_COUNT, None]
    _, x, y, cos, sin = np.moveaxis(np.take_along_axis(seeds, best, axis=1), -1, 0)
    headings = blur_px * np.exp(0.5j * np.arctan2(sin, cos, dtype=float))
    sums = _trace_ridges(smoothed, softening, galaxies.nucleus @ [1j, 1], x + 1j * y, headings)
    score, weight, symmetry, centroid, variance, anisotropy = np.moveaxis(sums, -1, 0)
    symmetry, centroid, variance, anisotropy = (
        np.array([symmetry, centroid, variance, anisotropy]) / weight
    )
    variance, anisotropy = variance.real - np.abs(centroid) ** 2, np.abs(anisotropy - centroid**2)
    width, length = np.sqrt(np.maximum([variance - anisotropy, variance + anisotropy], 1e-9) / 2)
    offset = np.abs(centroid / (smoothed.shape[-1] - 1) - (0.5 + 0.5j))
    strength = score.real / _SCORE_SCALE / (1 + (offset / _MAX_OFFSET) ** 4)
    strength *= np.interp(width / blur_px, _WIDTH_RAMP, (0, 1))
    strength *= np.interp(width / length, _CURVATURE_RAMP, (0, 1))
    closure = np.interp(width / length, _CLOSURE_RAMP, (0, 1))
    arcs = strength * (1 - closure) * np.interp(symmetry.real, _SYMMETRY_RAMP, (1, 0))
    return arcs.max(axis=1), (strength * closure).max(axis=1)


@compile_kernel(fastmath=True)
def _find_ridge_seeds(smoothed: np.ndarray, softening: np.ndarray, lag: int) -> np.ndarray:
    """Return the sharpest ridge point of each grid cell, as (B, cells, 5).

    The columns are its sharpness, x, y, and a vector at twice the ridge's angle.
    """
    size_px, half = smoothed.shape[-1], np.float32(0.5)
    inner_size = size_px - 2 * lag
    seeds = np.zeros((len(smoothed), _GRID_SIZE * _GRID_SIZE, 5), np.float32)
    sharpness = np.zeros(size_px, np.float32)
    cos, sin = np.zeros(size_px, np.float32), np.zeros(size_px, np.float32)
    for n in range(len(smoothed)):
        for y in range(lag, size_px - lag, lag):
            up, row, down = smoothed[n, y - lag], smoothed[n, y], smoothed[n, y + lag]
            for left in range(inner_size):
                x, right = np.uint64(left + lag), np.uint64(left + 2 * lag)
                twice = row[x] + row[x]
                yy, xx = up[x] + down[x] - twice, row[left] + row[right] - twice
                xy = half * (down[right] + up[left] - down[left] - up[right])
                anisotropy = np.sqrt((xx - yy) * (xx - yy) + xy * xy)
                slope = half * (abs(down[x] - up[x]) + abs(row[right] - row[left]))
                ridge = anisotropy + min(anisotropy, -xx - yy) - slope
                sharpness[left], cos[left], sin[left] = (
                    ridge / (abs(row[x]) + softening[n]),
                    xx - yy,
                    xy,
                )
            for column in range(_GRID_SIZE):
                best, best_index = (
                    seeds[n, y * _GRID_SIZE // size_px * _GRID_SIZE + column],
                    np.uint64(0),
                )
                first, last = (
                    column * inner_size // _GRID_SIZE,
                    (column + 1) * inner_size // _GRID_SIZE,
                )
                max_sharpness = np.float32(0)
                for index in range(first, last):
                    value = sharpness[np.uint64(index)]
                    best_index, max_sharpness = (
                        np.uint64(index) if value > max_sharpness else best_index,
                        max(value, max_sharpness),
                    )
                if max_sharpness > max(best[0], _MIN_SHARPNESS):
                    best[0], best[1], best[2] = max_sharpness, best_index + lag, y
                    best[3], best[4] = cos[best_index], sin[best_index]
    return seeds


@compile_kernel(fastmath=True)
def _interpolate_bilinear(image: np.ndarray, position: complex) -> float:
    last = len(image) - 1.001
    x, y = min(max(position.real, 0.0), last), min(max(position.imag, 0.0), last)
    i, j = np.uint32(x), np.uint32(y)
    near = image[j, i] + (y - j) * (image[j + 1, i] - image[j, i])
    far = image[j, i + 1] + (y - j) * (image[j + 1, i + 1] - image[j, i + 1])
    return near + (x - i) * (far - near)


@compile_kernel(fastmath=True)
def _trace_ridges(
    smoothed: np.ndarray,
    softening: np.ndarray,
    nuclei: np.ndarray,
    starts: np.ndarray,
    headings: np.ndarray,
) -> np.ndarray:
    """Trace each ridge in both directions, and return six sums up to the step of maximum score.

    The sums are the score, the weights (ridge heights), and the weighted sums of the symmetry about
    the nucleus, z, |z|² and z².
    """
    size_px, sums = smoothed.shape[-1], np.zeros((len(smoothed), _TRACE_COUNT, 6), np.complex128)
    for n in range(len(smoothed)):
        image = smoothed[n]
        for trace in range(2 * _TRACE_COUNT):
            position, heading = (
                starts[n, trace // 2] + 0j,
                headings[n, trace // 2] * (trace % 2 * 2 - 1),
            )
            previous, total_turn = _interpolate_bilinear(image, position), 0.0
            max_value = _MAX_BRIGHTNESS_RATIO * previous + softening[n]
            score, weights, symmetry, sum_z, sum_r2, sum_z2 = 0.0, 1e-30, 0.0, 0j, 0.0, 0j
            best = score, weights, symmetry, sum_z, sum_r2, sum_z2
            for _ in range(_MAX_STEPS):
                position, flank_offset = position + heading, 1j * _FLANK_OFFSET * heading
                brightness, left = (
                    _interpolate_bilinear(image, position),
                    _interpolate_bilinear(image, position + flank_offset),
                )
                if brightness > max_value:
                    break
                right = _interpolate_bilinear(image, position - flank_offset)
                ridge, normaliser = brightness - (left + right) / 2, abs(brightness) + softening[n]
                score += (
                    min(ridge / normaliser, _MAX_CONTRAST)
                    - _VARIATION_PENALTY * abs(brightness - previous) / normaliser
                    - _STEP_PENALTY
                )
                ridge, previous = max(ridge, 0.0), brightness
                lateral_shift = _FLANK_OFFSET * (left - right) / (4 * ridge + 0.3 * normaliser)
                lateral_shift = min(max(lateral_shift, -_MAX_LATERAL_SHIFT), _MAX_LATERAL_SHIFT)
                position, bend = (
                    position + 1j * lateral_shift * heading,
                    _STEERING_GAIN * lateral_shift,
                )
                heading, total_turn = heading * (1 - bend * bend / 2 + 1j * bend), total_turn + bend
                opposite, weight = _interpolate_bilinear(image, 2 * nuclei[n] - position), ridge
                weights += weight
                symmetry += weight * max(
                    1 - abs(brightness - opposite) / (abs(brightness) + 1e-30), 0.0
                )
                sum_z, sum_z2 = sum_z + weight * position, sum_z2 + weight * position * position
                sum_r2 += weight * (position.real * position.real + position.imag * position.imag)
                if score > best[0]:
                    best = score, weights, symmetry, sum_z, sum_r2, sum_z2
                is_inside = 1 < position.real < size_px - 2 and 1 < position.imag < size_px - 2
                if score < best[0] - _MAX_SCORE_DROP or abs(total_turn) > np.pi or not is_inside:
                    break
            for column, value in enumerate(
                (best[0] + 0j, best[1] + 0j, best[2] + 0j, best[3], best[4] + 0j, best[5])
            ):
                sums[n, trace // 2, column] += value
    return sums
