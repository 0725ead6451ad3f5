"""The Gabor descriptor family: the image area that responds to waves along y, at 7 frequencies."""

from functools import cache

import numpy as np

from anomaly.models.charm.objects import apply_otsu_threshold
from anomaly.models.charm.planes import Planes, divide_or_zero
from anomaly.parallel import compile_kernel

FREQUENCIES = range(1, 8)  # radians per pixel

_FILTER_RADIUS_PX = 19
_TAPS_PER_PASS = 5
_BLOCK_SIZE = 2048  # the number of sums that stay in the L1 cache while the taps are applied


def compute_gabor_features(planes: Planes) -> np.ndarray:
    """Return the responding area at each of `FREQUENCIES`, divided by that at a low frequency."""
    padded = np.zeros(
        (
            planes.count,
            planes.size_px + 2 * _FILTER_RADIUS_PX + 2,
            planes.size_px + _FILTER_RADIUS_PX,
        ),
        "f4",
    )
    scaled = planes.values * planes.unit_scale[:, None, None]
    padded[:, _FILTER_RADIUS_PX + 1 : -_FILTER_RADIUS_PX - 1, : planes.size_px] = scaled
    low_frequency_response = _compute_response(padded, *_build_gabor_filter(0.1))
    reference_area = (
        low_frequency_response > 0.4 * low_frequency_response.max(1, keepdims=True)
    ).sum(1, np.int32)
    areas = [
        apply_otsu_threshold(_compute_response(padded, *_build_gabor_filter(f))).sum(1, np.int32)
        for f in FREQUENCIES
    ]
    return divide_or_zero(np.array(areas), reference_area).T


@cache
def _build_gabor_filter(frequency: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the unnormalised separable filter: taps along x, then real and imaginary along y."""
    sigma = 0.56 * 2 * np.pi / frequency
    offsets = np.arange(-_FILTER_RADIUS_PX, _FILTER_RADIUS_PX)
    u, v = offsets[abs(offsets) < 12 * sigma], offsets[abs(offsets) < 6 * sigma]  # tails < 2e-8
    along_y = np.exp(-(v**2) / (2 * sigma**2) + 1j * frequency * v)
    along_x = np.exp(-(u**2) / (8 * sigma**2))
    return along_x.astype("f4"), along_y.real.astype("f4"), along_y.imag.astype("f4")


@compile_kernel
def _compute_response(
    padded: np.ndarray, along_x: np.ndarray, real_y: np.ndarray, imag_y: np.ndarray
) -> np.ndarray:
    """Return the (count, size_px²) modulus of the filter response.

    The zero padding allows each plane to be convolved as one flat array.
    """
    count, height, stride = padded.shape
    size_px, start = stride - _FILTER_RADIUS_PX, (_FILTER_RADIUS_PX + 1) * stride
    out = np.empty((count, size_px * size_px))
    blurred = np.zeros(height * stride, np.float32)
    real, imag = np.empty(size_px * stride, np.float32), np.empty(size_px * stride, np.float32)
    for p in range(count):
        _convolve(padded[p].reshape(-1), start, 1, along_x, blurred[start : start + len(real)])
        _convolve(blurred, start, stride, real_y, real)
        _convolve(blurred, start, stride, imag_y, imag)
        for i in range(len(real)):
            real[i] = np.sqrt(real[i] ** 2 + imag[i] ** 2)
        for y in range(size_px):
            row, modulus = out[p, y * size_px :], real[y * stride :]
            for x in range(size_px):
                row[x] = modulus[x]
    return out


@compile_kernel(fastmath={"contract"})
def _convolve(
    signal: np.ndarray, origin: int, step: int, taps: np.ndarray, out: np.ndarray
) -> None:
    """Compute out[i] = Σ_j taps[j] · signal[origin + i − (j − centre)·step]."""
    out.fill(0)
    unrolled_count = len(taps) - len(taps) % _TAPS_PER_PASS
    for start in range(0, len(out), _BLOCK_SIZE):
        total, offset = out[start : start + _BLOCK_SIZE], origin + start + len(taps) // 2 * step
        for j in range(0, unrolled_count, _TAPS_PER_PASS):
            a, b, c, d, e = taps[j], taps[j + 1], taps[j + 2], taps[j + 3], taps[j + 4]
            s0, s1 = signal[offset - j * step :], signal[offset - (j + 1) * step :]
            s2, s3 = signal[offset - (j + 2) * step :], signal[offset - (j + 3) * step :]
            s4 = signal[offset - (j + 4) * step :]
            for i in range(len(total)):
                total[i] = total[i] + a * s0[i] + b * s1[i] + c * s2[i] + d * s3[i] + e * s4[i]
        for j in range(unrolled_count, len(taps)):
            tap, shifted = taps[j], signal[offset - j * step :]
            for i in range(len(total)):
                total[i] += tap * shifted[i]
