"""Gaussian smoothing, and sky and noise estimation, for stacks of square stamps."""

import numpy as np

from anomaly.parallel import compile_kernel

_SKY_SAMPLES = 25  # per axis
_MEDIAN_CURVATURE = 1.652  # the median absolute second difference of unit noise: 0.674 × √6


def blur_images(images: np.ndarray, sigma_px: float) -> np.ndarray:
    """Apply a Gaussian filter to (B, size_px, size_px) float32 `images`, with reflected edges."""
    radius_px = min(round(3 * sigma_px), images.shape[-1])
    weights = np.exp(
        -0.5 * (np.arange(-radius_px, radius_px + 1, dtype=np.float32) / sigma_px) ** 2
    )
    result = np.zeros(images.shape, np.float32)
    _convolve_separable(np.ascontiguousarray(images), weights / weights.sum(), result)
    return result


@compile_kernel(fastmath=True)
def _convolve_separable(images: np.ndarray, weights: np.ndarray, result: np.ndarray) -> None:
    size_px, radius_px = images.shape[-1], len(weights) // 2
    padded = np.zeros(size_px + 2 * radius_px, np.float32)
    interior = padded[radius_px:]
    for n in range(len(images)):
        for y in range(size_px):
            for x in range(size_px):
                interior[x] = 0
            for tap in range(len(weights)):
                j, weight = y + tap - radius_px, weights[tap]
                j = -1 - j if j < 0 else min(j, 2 * size_px - 1 - j)
                for x in range(size_px):
                    interior[x] += weight * images[n, j, x]
            for x in range(radius_px):
                padded[radius_px - 1 - x], interior[size_px + x] = (
                    interior[x],
                    interior[size_px - 1 - x],
                )
            for tap in range(len(weights)):
                shifted, weight = padded[tap:], weights[tap]
                for x in range(size_px):
                    result[n, y, x] += weight * shifted[x]


def blur_valid_pixels(images: np.ndarray, valid: np.ndarray, sigma_px: float) -> np.ndarray:
    """Apply a Gaussian filter that ignores invalid pixels. They are NaN in the result."""
    smoothed, has_invalid = blur_images(images, sigma_px), ~valid.all(axis=(1, 2))
    if has_invalid.any():
        valid_mask = valid[has_invalid]
        valid_weight = np.where(
            valid_mask, blur_images(valid_mask.astype(np.float32), sigma_px), np.nan
        )
        smoothed[has_invalid] = (
            blur_images(images[has_invalid] * valid_mask, sigma_px) / valid_weight
        )
    return smoothed


def estimate_sky_gradient(smoothed: np.ndarray) -> np.ndarray:
    """Return each image's linear sky gradient, as from a star's halo, from its edge medians."""
    count, size_px, _ = smoothed.shape
    inset = size_px // 25
    edges = np.stack(
        [
            smoothed[:, inset],
            smoothed[:, -1 - inset],
            smoothed[..., inset],
            smoothed[..., -1 - inset],
        ],
        1,
    )
    levels = _compute_median_below(np.sort(edges.reshape(4 * count, size_px)), np.inf).reshape(
        count, 2, 2
    )
    # Keep only the slope that both halves share, because a one-sided halo is not linear.
    centre_level = levels.mean(axis=-1)[:, ::-1]
    rises = np.stack(
        [centre_level - levels[..., 0], levels[..., 1] - centre_level, 0 * centre_level]
    )
    slopes = np.nan_to_num(np.sort(rises, axis=0)[1]) / ((size_px - 1) / 2 - inset)
    ramps = slopes[..., None] * (np.arange(size_px, dtype=np.float32) - (size_px - 1) / 2)
    return ramps[:, 0, :, None] + ramps[:, 1, None]


def estimate_sky_and_noise(smoothed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (B,) sigma-clipped medians, and the (B,) noise from second differences.

    The lag is a twelfth of the width, at which the noise is independent even in an upsampled stamp.
    A linear gradient cancels in a second difference.
    """
    count, step = len(smoothed), max(1, smoothed.shape[-1] // _SKY_SAMPLES)
    subsampled = np.ascontiguousarray(smoothed[:, ::step, ::step])
    lag = max(1, subsampled.shape[-1] // 12)
    curvature = np.concatenate(
        [
            (rows[:, 2 * lag :] + rows[:, : -2 * lag] - 2 * rows[:, lag:-lag]).reshape(count, -1)
            for rows in (subsampled, subsampled.transpose(0, 2, 1))
        ],
        axis=1,
    )
    noise = _compute_median_below(np.sort(np.abs(curvature)), np.inf) / _MEDIAN_CURVATURE
    levels = np.sort(subsampled.reshape(count, -1))
    value_range = np.fmax.reduce(levels, axis=1) - levels[:, 0]
    noise = np.fmax(np.fmax(noise, 1e-3 * value_range), 1e-6)
    sky = _compute_median_below(levels, np.inf)
    for _ in range(4):
        sky = _compute_median_below(levels, (sky + 2.5 * noise)[:, None])
    return np.nan_to_num(sky), noise


def _compute_median_below(sorted_values: np.ndarray, limit: np.ndarray | float) -> np.ndarray:
    """Return the median of the values below `limit` in each sorted row, ignoring NaN."""
    count = (sorted_values < limit).view(np.uint8).sum(axis=1, dtype=np.uint16)
    return sorted_values[np.arange(len(sorted_values)), count // 2]
