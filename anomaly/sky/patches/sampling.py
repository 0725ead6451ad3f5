"""Numba kernels that sample a RING map along rays.

`source` (npix,) and `images` (N, rays) hold one record of `bands` per pixel; `axes` (N, 3, 3)
rotate `rays` (3, rays) into the map's frame. The work is split into short branch-free loops, so
that they compile to vector instructions.
"""

import numpy as np

from anomaly.parallel import compile_kernel

_FASTMATH_FLAGS = {"contract", "nnan", "ninf", "nsz"}
_TAN_PI_8 = float(np.tan(np.pi / 8))
# arctan(t) / t in quarter turns, as a polynomial in t²: accurate to 1e-12 for |t| up to tan(π/8).
_ARCTAN: tuple[float, ...] = tuple(
    np.polynomial.Chebyshev.interpolate(
        lambda t2: np.arctan(t2**0.5) / t2**0.5 * 2 / np.pi, 7, [0, _TAN_PI_8**2]
    )
    .convert(kind=np.polynomial.Polynomial)
    .coef.tolist()
)


@compile_kernel(inline="always", fastmath=_FASTMATH_FLAGS)
def _compute_quarter_turns(x: float, y: float) -> float:
    """Return arctan2(y, x) in units of π/2, from 0 to 4."""
    small, large = min(abs(x), abs(y)), max(abs(x), abs(y), 1e-300)
    folded = small > _TAN_PI_8 * large
    t = (small - large if folded else small) / (small + large if folded else large)
    c, t2, t4 = _ARCTAN, t * t, (t * t) * (t * t)
    low = c[0] + c[1] * t2 + (c[2] + c[3] * t2) * t4
    high = c[4] + c[5] * t2 + (c[6] + c[7] * t2) * t4
    angle = (low + high * (t4 * t4)) * t + (0.5 if folded else 0.0)
    angle = 1 - angle if abs(y) > abs(x) else angle
    angle = 2 - angle if x < 0 else angle
    return 4 - angle if y < 0 else angle


@compile_kernel(fastmath=_FASTMATH_FLAGS)
def _rotate_rays(axes: np.ndarray, rays: np.ndarray, turns: np.ndarray, z: np.ndarray) -> None:
    """Fill `turns` with each ray's longitude in quarter turns, and `z` with sin(latitude)."""
    (x0, y0, z0), (x1, y1, z1), (x2, y2, z2) = axes[0], axes[1], axes[2]
    for i in range(len(turns)):
        a, b, c = rays[0, i], rays[1, i], rays[2, i]
        angle = _compute_quarter_turns(a * x0 + b * x1 + c * x2, a * y0 + b * y1 + c * y2)
        turns[i] = min(angle, 4 - 1e-14)
        z[i] = a * z0 + b * z1 + c * z2


@compile_kernel(fastmath=_FASTMATH_FLAGS)
def _compute_nearest_pixels(
    nside: float, turns: np.ndarray, z: np.ndarray, pixels: np.ndarray
) -> None:
    """Fill `pixels` with RING indices (Górski et al. 2005, section 4); floats vectorise best."""
    cap_count = 0
    for i in range(len(pixels)):
        cap_count += abs(z[i]) > 2 / 3
    for i in range(len(pixels) if cap_count < len(pixels) else 0):
        rising = np.floor(nside * (0.5 + turns[i] - 0.75 * z[i]))
        falling = np.floor(nside * (0.5 + turns[i] + 0.75 * z[i]))
        along = np.floor((rising + falling - nside + 1) * 0.5)
        along = along - 4 * nside if along >= 4 * nside else along
        pixel = 2 * nside * (nside - 1) + (nside + rising - falling) * 4 * nside + along
        pixels[i] = np.int32(pixel)
    for i in range(len(pixels) if cap_count else 0):
        within = turns[i] - np.floor(turns[i])
        scaled_distance = nside * np.sqrt(3 * max(1 - abs(z[i]), 0.0))
        ring = np.floor(within * scaled_distance) + np.floor((1 - within) * scaled_distance) + 1
        first = 2 * ring * (ring - 1) if z[i] > 0 else 12 * nside * nside - 2 * ring * (ring + 1)
        if abs(z[i]) > 2 / 3:
            pixels[i] = np.int32(first + np.floor(turns[i] * ring))


@compile_kernel
def _gather_pixels(
    source: np.ndarray, valid: np.ndarray, pixels: np.ndarray, image: np.ndarray, mask: np.ndarray
) -> None:
    mask[:] = True
    for i in range(len(pixels)):
        pixel = pixels[i]
        # Invalid pixels are 0, so the validity map is rarely read.
        if source[pixel].bands[0] == 0:
            mask[i] = valid[pixel]
        image[i] = source[pixel]


@compile_kernel
def find_nearest_pixels(nside: int, axes: np.ndarray, rays: np.ndarray, pixels: np.ndarray) -> None:
    """Fill the (N, rays) uint32 `pixels` with the RING indices that `cut_nearest` reads."""
    turns, z = np.empty(rays.shape[1]), np.empty(rays.shape[1])
    for patch in range(len(axes)):
        _rotate_rays(axes[patch], rays, turns, z)
        _compute_nearest_pixels(float(nside), turns, z, pixels[patch])


@compile_kernel
def cut_nearest(
    source: np.ndarray,
    valid: np.ndarray,
    nside: int,
    axes: np.ndarray,
    rays: np.ndarray,
    images: np.ndarray,
    masks: np.ndarray,
) -> None:
    """Fill `images` and `masks` from the pixel nearest to each ray."""
    ray_count = rays.shape[1]
    turns, z, pixels = np.empty(ray_count), np.empty(ray_count), np.empty(ray_count, np.uint32)
    for patch in range(len(axes)):
        _rotate_rays(axes[patch], rays, turns, z)
        _compute_nearest_pixels(float(nside), turns, z, pixels)
        _gather_pixels(source, valid, pixels, images[patch], masks[patch])


@compile_kernel(fastmath=_FASTMATH_FLAGS)
def _find_adjacent_rings(
    nside: float,
    colatitudes: np.ndarray,
    z: np.ndarray,
    north: np.ndarray,
    south_fraction: np.ndarray,
) -> None:
    """Find the ring `north` of each point, and its fractional distance to the next ring."""
    for i in range(len(z)):
        height = min(abs(z[i]), 1.0)
        from_pole = np.floor(nside * np.sqrt(3 * (1 - height)))
        in_cap = from_pole if z[i] > 0 else 4 * nside - from_pole - 1
        north[i] = np.int32(np.floor(nside * (2 - 1.5 * z[i])) if height <= 2 / 3 else in_cap)
        south_fraction[i] = _compute_quarter_turns(z[i], np.sqrt((1 - height) * (1 + height))) * (
            np.pi / 2
        )
    for i in range(len(z)):
        above, below = colatitudes[north[i]], colatitudes[north[i] + 1]
        south_fraction[i] = (south_fraction[i] - above) / (below - above)


@compile_kernel(fastmath=_FASTMATH_FLAGS)
def _find_ring_pairs(
    nside: float,
    south: int,
    north: np.ndarray,
    south_fraction: np.ndarray,
    turns: np.ndarray,
    pixels: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Find the (2, N) pixels that bracket each point on ring `north + south`, and their weights.

    At a pole, whose value is the mean of its four pixels, they are the pair on the far side.
    """
    for i in range(len(turns)):
        ring = np.float64(north[i]) + south
        at_pole = (ring == 0) | (ring == 4 * nside)
        quarter = max(min(ring, nside, 4 * nside - ring), 1.0)
        first = 2 * quarter * (quarter - 1)
        first += 4 * nside * (ring - nside) if ring > nside else 0.0
        first = 12 * nside**2 - 2 * quarter * (quarter + 1) if ring > 3 * nside else first
        odd = (ring - nside) * 0.5 - np.floor((ring - nside) * 0.5)
        shift = 0.5 if (ring < nside) | (ring > 3 * nside) else 0.5 - odd
        position = turns[i] * quarter - shift
        left = np.floor(position)
        for side in (0, 1):
            along = left + side + (2.0 if at_pole else 0.0)
            along = along + 4 * quarter if along < 0 else along
            along = along - 4 * quarter if along >= 4 * quarter else along
            pixels[side, i] = np.int32(first + along)
        ring_weight = south_fraction[i] if south else 1 - south_fraction[i]
        # The near pair also carries its half of the pole's weight.
        pole_weight = (1 - ring_weight) / 4 if (ring == 1) & (south == 1) else 0.0
        pole_weight = (
            (1 - ring_weight) / 4 if (ring == 4 * nside - 1) & (south == 0) else pole_weight
        )
        weights[0, i] = (
            ring_weight / 4 if at_pole else ring_weight * (1 - (position - left)) + pole_weight
        )
        weights[1, i] = (
            ring_weight / 4 if at_pole else ring_weight * (position - left) + pole_weight
        )


@compile_kernel(fastmath=_FASTMATH_FLAGS)
def _interpolate_pixels(
    source: np.ndarray,
    valid: np.ndarray,
    pixels: np.ndarray,
    weights: np.ndarray,
    image: np.ndarray,
    mask: np.ndarray,
) -> None:
    """Interpolate with weights renormalised over valid pixels, which need a total above 0.5."""
    mask[:] = True
    for i in range(len(image)):
        a, b, c, d = pixels[0, i], pixels[1, i], pixels[2, i], pixels[3, i]
        wa, wb, wc, wd = weights[0, i], weights[1, i], weights[2, i], weights[3, i]
        if source[a].bands[0] * source[b].bands[0] * source[c].bands[0] * source[d].bands[0] == 0:
            total = wa * valid[a] + wb * valid[b] + wc * valid[c] + wd * valid[d]
            mask[i] = total > 0.5
            scale = np.float32(1 / total if total > 0.5 else 0)
            wa, wb, wc, wd = wa * scale, wb * scale, wc * scale, wd * scale
        for band in range(len(image[i].bands)):
            north = wa * source[a].bands[band] + wb * source[b].bands[band]
            image[i].bands[band] = north + wc * source[c].bands[band] + wd * source[d].bands[band]


@compile_kernel
def cut_bilinear(
    source: np.ndarray,
    valid: np.ndarray,
    nside: int,
    colatitudes: np.ndarray,
    axes: np.ndarray,
    rays: np.ndarray,
    images: np.ndarray,
    masks: np.ndarray,
) -> None:
    """Fill `images` and `masks` with the pixels and weights of `healpy.get_interp_weights`."""
    ray_count = rays.shape[1]
    turns, z, south_fraction = np.empty(ray_count), np.empty(ray_count), np.empty(ray_count)
    north, pixels = np.empty(ray_count, np.uint32), np.empty((4, ray_count), np.uint32)
    weights = np.empty((4, ray_count), np.float32)
    for patch in range(len(axes)):
        _rotate_rays(axes[patch], rays, turns, z)
        _find_adjacent_rings(float(nside), colatitudes, z, north, south_fraction)
        for south in range(2):
            pair = slice(2 * south, 2 * south + 2)
            _find_ring_pairs(
                float(nside), south, north, south_fraction, turns, pixels[pair], weights[pair]
            )
        _interpolate_pixels(source, valid, pixels, weights, images[patch], masks[patch])
