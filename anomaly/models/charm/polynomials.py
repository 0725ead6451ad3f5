"""Descriptor families from polynomial expansions: Chebyshev, Chebyshev-Fourier and Zernike."""

from functools import cache
from math import comb, factorial

import numpy as np

from anomaly.models.charm.planes import REASSOCIATE_FLAGS, Planes, compute_histograms
from anomaly.models.charm.transforms import apply_chebyshev_transform
from anomaly.parallel import compile_kernel

COEFFICIENT_BINS = 32
ZERNIKE_ORDERS = [(k, m) for k in range(16) for m in range(k % 2, k + 1, 2)]

_CHEBYSHEV_ORDER = 20
_ANGULAR_ORDER = 11
_POWER_COUNT = 17  # of x and of y in the Zernike sums: 0 to k + 1


def compute_chebyshev_histogram(planes: Planes) -> np.ndarray:
    """Return the histogram of each plane's Chebyshev coefficients, up to order 20."""
    coefficients = apply_chebyshev_transform(planes.values, min(_CHEBYSHEV_ORDER, planes.size_px))
    return compute_histograms(coefficients.reshape(planes.count, -1), COEFFICIENT_BINS)


def compute_chebyshev_fourier_histogram(planes: Planes) -> np.ndarray:
    """Return the histogram of |Σ I·T_k(2r − 1)·e^{imφ}| over the inscribed disc.

    |m| ≤ M and k ≤ 2M, where M is 11, or less on planes too small to resolve that order.
    """
    orbits, weights, angular_basis, radial = _build_octant_basis(planes.size_px)
    pixels = planes.values.reshape(planes.count, -1)
    scaled = zip(pixels, planes.unit_scale, strict=True)
    components = np.array(
        [_sum_orbits(*plane, orbits, weights, angular_basis) @ radial for plane in scaled], float
    )
    moduli = np.sqrt(components[:, 0::2] ** 2 + components[:, 1::2] ** 2)
    both_signs = np.hstack([moduli[:, :1] / 2, moduli[:, 1:], moduli[:, 1:]])
    counts = compute_histograms(both_signs.reshape(planes.count, -1), COEFFICIENT_BINS)
    return counts * (counts[:, -1:] > 0)  # equal moduli give an empty histogram


@cache
def _build_octant_basis(size_px: int) -> tuple[np.ndarray, ...]:
    """Represent the disc by N points of one octant, each with eight images at ±φ + j·90°.

    Returns:
        The images' flat indices (8, N); their weights (8, N), which are 0 for duplicates; cos mφ
        and sin mφ (M + 1, 2, N); and the weighted T_k (N, 2M + 1).
    """
    steps = np.arange(1 - size_px, size_px, 2)  # in half pixels from the centre
    x, y = np.meshgrid(steps, steps)
    inside = (y >= 0) & (y <= x) & (x**2 + y**2 < (size_px - 1) ** 2)
    points = x[inside] + 1j * y[inside]
    images = np.array(
        [z * rotation for z in (points, points.conj()) for rotation in (1, 1j, -1, -1j)]
    )
    orbits = ((images.imag + size_px - 1) // 2 * size_px + (images.real + size_px - 1) // 2).astype(
        "u4"
    )
    weights = np.array([(orbits[:image] != orbits[image]).all(0) for image in range(8)], "f4")
    order = min(_ANGULAR_ORDER, (size_px - 1) // 2)
    phases = np.outer(np.arange(order + 1), np.angle(points))
    radial = np.polynomial.chebyshev.chebvander(2 * abs(points) / (size_px - 1) - 1, 2 * order)
    radial[:, 0] /= 2
    angular_basis = np.stack([np.cos(phases), np.sin(phases)], 1)
    return orbits, weights, angular_basis.astype("f4"), radial.astype("f4")


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def _sum_orbits(
    pixels: np.ndarray,
    scale: float,
    orbits: np.ndarray,
    weights: np.ndarray,
    angular_basis: np.ndarray,
) -> np.ndarray:
    """Return (2M + 2, N) interleaved real and imaginary parts of Σ I·e^{imφ} over each orbit.

    The sum is e^{imφ}·A + e^{−imφ}·B, where A and B are term m mod 4 of the four-point DFTs of the
    rotated and of the mirrored images.
    """
    size = orbits.shape[1]
    images = np.empty((8, size), np.float32)
    for j in range(8):
        for i in range(size):
            images[j, i] = np.float32(pixels[orbits[j, i]] * scale) * weights[j, i]
    out = np.empty((2 * len(angular_basis), size), np.float32)
    a0, a1, a2, a3 = images[0], images[1], images[2], images[3]
    b0, b1, b2, b3 = images[4], images[5], images[6], images[7]
    for m in range(len(angular_basis)):
        cos, sin, real, imag = angular_basis[m, 0], angular_basis[m, 1], out[2 * m], out[2 * m + 1]
        sign = np.float32(1 if m % 4 < 2 else -1)
        if m % 2 == 0:
            for i in range(size):
                a = a0[i] + a2[i] + sign * (a1[i] + a3[i])
                b = b0[i] + b2[i] + sign * (b1[i] + b3[i])
                real[i], imag[i] = (a + b) * cos[i], (a - b) * sin[i]
        else:
            for i in range(size):
                a_real, a_imag = a0[i] - a2[i], sign * (a1[i] - a3[i])
                b_real, b_imag = b0[i] - b2[i], sign * (b1[i] - b3[i])
                real[i] = (a_real + b_real) * cos[i] - (a_imag - b_imag) * sin[i]
                imag[i] = (a_imag + b_imag) * cos[i] + (a_real - b_real) * sin[i]
    return out


def compute_zernike_moments(planes: Planes) -> np.ndarray:
    """Return (k + 1)/π·|Σ (I/ΣI)·R_k^m(ρ)·e^{−i(m+1)φ}| about the centroid.

    ρ is in units of the plane's width. The angular order m + 1 follows WND-CHARM. Each term is I/ρ
    times a polynomial in x and y, so all 72 follow from the separable geometric moments of I/ρ.
    """
    weighted, powers = _weight_by_inverse_radius(planes.values)
    moments = powers[:, 1].mT @ weighted @ powers[:, 0]
    components = moments.reshape(planes.count, 1, -1) @ _build_zernike_matrix()
    return np.abs(components[:, 0].view(complex))


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def _weight_by_inverse_radius(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return I/(ρ·ΣI) in the unit disc, and the powers of x and y, (count, 2, size_px, 17)."""
    count, size_px, _ = planes.shape
    weighted = np.zeros((count, size_px, size_px))
    powers = np.zeros((count, 2, size_px, _POWER_COUNT))
    offsets = np.empty((2, size_px))
    for p in range(count):
        total = x_moment = y_moment = 0.0
        for y in range(size_px):
            for x in range(size_px):
                total += planes[p, y, x]
                x_moment += planes[p, y, x] * x
                y_moment += planes[p, y, x] * y
        if max(abs(x_moment), abs(y_moment)) >= 3 * size_px * abs(total):
            continue  # the centroid is undefined, or its disc does not intersect the plane
        for axis, moment in enumerate((x_moment, y_moment)):
            for i in range(size_px):
                offsets[axis, i] = (i - moment / total) / size_px
                power = 1.0
                for exponent in range(_POWER_COUNT):
                    powers[p, axis, i, exponent] = power
                    power *= offsets[axis, i]
        for y in range(size_px):
            y_squared = offsets[1, y] ** 2
            for x in range(size_px):
                radius = np.sqrt(offsets[0, x] ** 2 + y_squared)
                value = planes[p, y, x] / (radius * total)
                weighted[p, y, x] = value if (radius >= 2.2e-16) & (radius <= 1) else 0.0
    return weighted, powers


@cache
def _build_zernike_matrix() -> np.ndarray:
    """Return (17², 2·72): the complex coefficient of y^b·x^a in each term, as pairs of floats."""
    table = np.zeros((_POWER_COUNT, _POWER_COUNT, len(ZERNIKE_ORDERS)), complex)
    for term, (k, m) in enumerate(ZERNIKE_ORDERS):
        for s in range((k - m) // 2 + 1):
            # This term of R is ρ^(m + 2q), and ρ^(m+1)·e^{−i(m+1)φ} = (x − iy)^(m+1).
            q = (k - m) // 2 - s
            radial = (-1) ** s * factorial(k - s) / (factorial(s) * factorial(m + q) * factorial(q))
            for u in range(q + 1):
                for v in range(m + 2):
                    binomials = comb(q, u) * comb(m + 1, v) * (-1j) ** v
                    table[2 * u + v, 2 * (q - u) + m + 1 - v, term] += radial * binomials
        table[..., term] *= (k + 1) / np.pi
    return table.reshape(_POWER_COUNT**2, -1).view(float)
