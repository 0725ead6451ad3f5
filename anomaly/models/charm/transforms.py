"""The four image transforms. Each maps a (count, size_px, size_px) float64 stack to another."""

from functools import cache

import ducc0
import numpy as np
import pywt

from anomaly.parallel import compile_kernel

_SYMLET = pywt.Wavelet("sym5")
_HIGH_THEN_LOW_PASS = np.array([_SYMLET.dec_hi, _SYMLET.dec_lo])


def apply_fourier_transform(planes: np.ndarray) -> np.ndarray:
    """Return the modulus of the unnormalised DFT, with zero frequency at (0, 0)."""
    count, size_px, _ = planes.shape
    half_spectra = np.empty((count, size_px, size_px // 2 + 1), complex)
    # Transform one plane per call, so that rounding does not depend on its index in the stack.
    for plane, half_spectrum in zip(planes, half_spectra, strict=True):
        ducc0.fft.r2c(plane, out=half_spectrum)
    return _expand_half_spectra(half_spectra)


@compile_kernel
def _expand_half_spectra(half_spectra: np.ndarray) -> np.ndarray:
    """Return the modulus of each full spectrum, using Hermitian symmetry."""
    count, size_px, half_width = half_spectra.shape
    out = np.empty((count, size_px, size_px))
    for p in range(count):
        for y in range(size_px):
            for x in range(half_width):
                value = half_spectra[p, y, x]
                out[p, y, x] = np.sqrt(value.real**2 + value.imag**2)
        for y in range(size_px):
            mirror, right_half = out[p, -y], out[p, y, half_width:]
            for x in range(len(right_half)):
                right_half[x] = mirror[np.uint64(len(right_half) - x)]
    return out


def apply_chebyshev_transform(planes: np.ndarray, order: int | None = None) -> np.ndarray:
    """Return A·Iᵀ·Aᵀ for the Chebyshev basis A of `order` rows (by default the plane's width).

    WND-CHARM's nodes are equally spaced and asymmetric, so this is not a DCT.
    """
    size_px = planes.shape[-1]
    basis = _build_chebyshev_basis(size_px, order or size_px)
    return basis @ (basis @ planes).mT


@cache
def _build_chebyshev_basis(size_px: int, order: int) -> np.ndarray:
    nodes = 2 * np.arange(1, size_px + 1) / size_px - 1
    basis = np.cos(np.outer(np.arange(order), np.arccos(nodes))) / size_px
    basis[0] /= 2
    return basis


def apply_wavelet_transform(planes: np.ndarray) -> np.ndarray:
    """Return one zero-padded level of symlet 5, with the low/low band at the bottom right.

    The output width is 2·⌊(size_px + 9)/2⌋. PyWavelets' `dwt2` gives the same bands, but takes four
    times as long.
    """
    size = (planes.shape[-1] + 9) // 2
    along_y = _filter_and_downsample(planes, _HIGH_THEN_LOW_PASS)
    bands = _filter_and_downsample(np.ascontiguousarray(along_y.mT), _HIGH_THEN_LOW_PASS)
    # Transpose each band within its quadrant: top right is low-pass in y and high-pass in x.
    return bands.reshape(-1, 2, size, 2, size).swapaxes(2, 4).reshape(-1, 2 * size, 2 * size)


@compile_kernel(fastmath={"contract"})
def _filter_and_downsample(planes: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Compute out[p, f·size + y] = Σ_j filters[f, j] · planes[p, 2y + 1 − j] for 2 × 10 taps."""
    count, height, width = planes.shape
    size = (height + 9) // 2
    out = np.empty((count, 2 * size, width))
    padded = np.zeros((height + 18, width))
    for p in range(count):
        for y in range(height):
            for x in range(width):
                padded[y + 8, x] = planes[p, y, x]
        for y in range(size):
            rows = padded[2 * y :]
            for x in range(width):
                first = second = 0.0
                for j in range(10):
                    first += filters[0, j] * rows[9 - j, x]
                    second += filters[1, j] * rows[9 - j, x]
                out[p, y, x], out[p, size + y, x] = first, second
    return out


@compile_kernel
def apply_edge_transform(planes: np.ndarray) -> np.ndarray:
    """Return each pixel's largest absolute difference from a neighbour.

    An axis is used only where the pixel has both neighbours on it.
    """
    count, size_px, _ = planes.shape
    out = np.zeros((count, size_px, size_px))
    for p in range(count):
        for y in range(size_px):
            row, largest = planes[p, y], out[p, y]
            for x in range(size_px - 2):
                largest[x + 1] = max(abs(row[x + 1] - row[x]), abs(row[x + 1] - row[x + 2]))
            if 0 < y < size_px - 1:
                above, below = planes[p, y - 1], planes[p, y + 1]
                for x in range(size_px):
                    largest[x] = max(largest[x], abs(row[x] - above[x]), abs(row[x] - below[x]))
    return out
