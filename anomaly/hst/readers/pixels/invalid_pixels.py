"""Detection of pixels without data: NaN, zero, fill values and zero weight.

The thresholds are empirical. In the real fields and stamps of the tests, they mask only pixels that
are NaN, zero or without weight.
"""

import math

import numpy as np
from scipy import ndimage

from anomaly.hst.readers.planes import Texture, classify_texture

_MAX_SCATTERED_FRACTION = 0.01  # a value that is more frequent outside its blocks is also data
_MIN_EXPECTED_EVENTS = 25  # an empty block that should hold this many counts is not due to chance
_MIN_INITIAL_RATE, _MIN_RATE = 6e-3, 1e-6  # counts per pixel; the first gives blocks of 65 pixels
FILL_BLOCK_PX = 5  # the smallest constant square that is taken for a fill value
_MAX_FILL_VALUES = 8  # an image with more constant regions is upsampled, or has no noise
# A sentinel lies this far below all other pixels, in units of their 16th to 84th percentile range.
_REPEATED_SENTINEL_DEPTH, _SINGLE_SENTINEL_DEPTH = 10, 50
_SENTINEL_TOLERANCE = 0.01  # relative; lossy compression dithers a constant
_SAMPLE_SIZE = 1024


def mask_invalid_pixels(pixels: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
    """Return linear (bands, height, width) `pixels` with NaN in all bands where data is missing.

    A pixel is invalid if it is not finite, is zero, holds a fill value, or has NaN in `noise`.
    """
    invalid_mask = ~np.isfinite(pixels).all(axis=0) | _drop_measured_values(
        (pixels == 0).all(axis=0)
    )
    if noise is not None:
        invalid_mask |= np.isnan(noise)
    for band in pixels:
        invalid_mask |= _find_constant_regions(band, invalid_mask)
        invalid_mask |= _find_sentinels(band, invalid_mask)
    return np.where(invalid_mask, np.nan, pixels) if invalid_mask.any() else pixels


def compute_relative_noise(noise_map: np.ndarray, power: float) -> np.ndarray:
    """Convert a weight, RMS or variance map to noise up to a factor, with NaN for no data."""
    noise = np.where((noise_map > 0) & np.isfinite(noise_map), noise_map, np.nan) ** power
    sample = noise[::8, ::8]
    sample = np.sort(sample[~np.isnan(sample)])
    if sample.size:  # RMS maps mark missing data with a huge value
        noise[noise / 1000 > sample[sample.size // 20]] = np.nan
    return noise


def _drop_measured_values(matches: np.ndarray) -> np.ndarray:
    """Return the pixels of `matches`, which all have one value, that mean no data.

    That is all of them, unless the image is quantised and the value also occurs as a measurement.
    Then it is only the blocks that are too large to have that value by chance.
    """
    if not matches.any():
        return matches
    blocks = ndimage.maximum_filter(ndimage.minimum_filter(matches, 3), 3)
    match_count = ndimage.correlate(matches.view(np.uint8), np.ones((3, 3), np.uint8))
    isolated_count = np.count_nonzero(~matches & (match_count == 8))
    scattered_count = np.count_nonzero(matches & ~blocks) + isolated_count
    if scattered_count <= _MAX_SCATTERED_FRACTION * np.count_nonzero(~blocks):
        return matches
    fraction = float(np.clip(matches[~blocks].mean(), _MIN_RATE, 1 - _MIN_RATE))
    expected_isolated_count = np.count_nonzero(~blocks) * fraction**8 * (1 - fraction)
    if isolated_count <= 3 * (expected_isolated_count + 1):
        return _find_improbable_blocks(matches, -math.log(fraction))
    # The blocks are sky with sparse counts. Gaps lower its measured rate, so measure it twice.
    interior, blocks = match_count == 9, np.zeros_like(matches)
    for min_rate in (_MIN_INITIAL_RATE, _MIN_RATE):
        rate = math.log1p(isolated_count / max(int(np.count_nonzero(interior & ~blocks)), 1))
        blocks = _find_improbable_blocks(matches, max(rate, min_rate))
    return blocks


def _find_improbable_blocks(matches: np.ndarray, rate: float) -> np.ndarray:
    """Return blocks of `matches` too large for chance, at a probability of exp(-`rate`) a pixel."""
    size_px = max(3, math.ceil(math.sqrt(_MIN_EXPECTED_EVENTS / rate))) | 1
    centres = ndimage.minimum_filter(matches, size_px, mode="constant")
    return ndimage.maximum_filter(centres, size_px)


def _find_constant_regions(image: np.ndarray, invalid_mask: np.ndarray) -> np.ndarray:
    """Return a mask of the non-zero values that fill regions of an otherwise noisy image."""
    filled = np.zeros_like(invalid_mask)
    values = _list_constant_values(image, invalid_mask)
    for value in values.tolist() if len(values) <= _MAX_FILL_VALUES else ():
        matches = image == value
        others = np.where(matches | invalid_mask, np.nan, image)
        rows = others[~np.isnan(others).all(axis=1)]
        is_noisy = not len(rows) or classify_texture(rows[:: 1 + len(rows) // 64]) > Texture.SMOOTH
        if is_noisy and not _is_saturation_level(value, matches, others):
            filled |= _drop_measured_values(matches)
    return filled


def _list_constant_values(image: np.ndarray, invalid_mask: np.ndarray) -> np.ndarray:
    """Return the non-zero values outside `invalid_mask` that fill a block, a row or a column."""
    equals_left, equals_below = image[:, 1:] == image[:, :-1], image[1:] == image[:-1]
    if np.count_nonzero(equals_left) + np.count_nonzero(equals_below) < FILL_BLOCK_PX**2:
        return np.empty(0)
    is_constant = np.zeros_like(invalid_mask)
    is_flat = equals_left[1:] & equals_below[:, 1:] & ~invalid_mask[1:, 1:]
    if np.count_nonzero(is_flat) >= (FILL_BLOCK_PX - 1) ** 2:
        is_constant[1:, 1:] = ndimage.minimum_filter(is_flat, FILL_BLOCK_PX - 1, mode="constant")
    is_constant[equals_left.all(axis=1)] = is_constant[:, equals_below.all(axis=0)] = True
    values = np.unique(image[is_constant & ~invalid_mask])
    return values[values != 0]


def _is_saturation_level(value: float, matches: np.ndarray, others: np.ndarray) -> bool:
    """Return whether the pixels with `value` lie in bright sources, whereas a fill borders sky."""
    is_valid = ~np.isnan(others)
    rim = others[ndimage.maximum_filter(matches, 3) & is_valid]
    if not rim.size:
        return False
    sky, scale = _measure_median_and_scale(others[is_valid])
    height, rim_height = value - sky, float(np.percentile(rim, 75)) - sky
    return height > _REPEATED_SENTINEL_DEPTH * scale and rim_height > height / 10


def _find_sentinels(image: np.ndarray, invalid_mask: np.ndarray) -> np.ndarray:
    """Return a mask of a negative value, such as -9999, that lies far below all other pixels."""
    values = image[~invalid_mask] if invalid_mask.any() else image.ravel()
    if (minimum := float(values.min(initial=0))) < 0:
        limit = minimum * (1 - _SENTINEL_TOLERANCE)
        others = values[values > limit]
        if others.size:
            sky, scale = _measure_median_and_scale(others)
            is_repeated = others.size < values.size - 1
            depth = _REPEATED_SENTINEL_DEPTH if is_repeated else _SINGLE_SENTINEL_DEPTH
            lowest = float(others.min())
            if scale and lowest - limit > max(depth * scale, sky - lowest):
                return image <= limit
    return np.zeros_like(invalid_mask)


def _measure_median_and_scale(values: np.ndarray) -> tuple[float, float]:
    """Return the median and the 16th to 84th percentile range; the full range if that is zero."""
    sample = np.sort(values[:: 1 + len(values) // _SAMPLE_SIZE])
    low, median, high = (float(sample[int(q * len(sample))]) for q in (0.16, 0.5, 0.84))
    return median, high - low or float(values.max()) - float(values.min())
