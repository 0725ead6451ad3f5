"""Segmentation of each stamp's central galaxy from the sky and from unrelated neighbours."""

from typing import NamedTuple

import numpy as np

from anomaly.models.morphology.smoothing import (
    blur_images,
    blur_valid_pixels,
    estimate_sky_and_noise,
    estimate_sky_gradient,
)
from anomaly.models.morphology.watershed import (
    CUBED_FLUX,
    FLUX,
    PEAK,
    SADDLE_LEVEL,
    SOURCE_COLUMNS,
    X,
    Y,
    segment_watershed,
)
from anomaly.parallel import compile_kernel

# The detection threshold is the larger of these: in σ of the noise, and relative to the nucleus.
THRESHOLD_SIGMAS, THRESHOLD_PEAK_FRACTION = 2.0, 0.02
# A source is a neighbour if its saddle level over its peak is below the first ratio, and part of
# the galaxy if it is above the second. Stars are compact, so their ratios are low.
SEPARATE_SADDLE_RATIO, MERGED_SADDLE_RATIO = 0.25, 0.65
_MAX_SOURCES = 24
_NEIGHBOUR_OFFSETS = np.array([(y, x) for y in (0, -1, 1) for x in (0, -1, 1)])


class SegmentedGalaxies(NamedTuple):
    """Smoothed (B, size_px, size_px) images of segmented stamps, and their measured properties."""

    smoothed: np.ndarray  # the sky-subtracted image, including noise
    source_flux: np.ndarray  # the flux of all sources above the threshold
    rotated_flux: np.ndarray  # `source_flux` rotated by 180° about the nucleus
    galaxy_flux: np.ndarray  # the flux of the central galaxy alone
    saddle_level: np.ndarray  # the highest level at which each pixel is connected to the nucleus
    nucleus: np.ndarray  # (B, 2) as y and x in pixels
    peak: np.ndarray  # (B,) the height of the nucleus
    noise: np.ndarray  # (B,) the σ of the smoothed noise
    source_table: np.ndarray  # (B, n, SOURCE_COLUMNS): the highest peaks, in descending order


def segment_galaxies(
    images: np.ndarray, valid: np.ndarray, blur_px: float
) -> tuple[SegmentedGalaxies, np.ndarray]:
    """Segment the central galaxy of each square image.

    Args:
        images: The (B, size_px, size_px) greyscale stamps.
        valid: The mask of their valid pixels.
        blur_px: The σ of the Gaussian smoothing.

    Returns:
        The segmentation of the stamps that contain a galaxy, and the (B,) mask of those stamps.
    """
    smoothed = blur_valid_pixels(images, valid, blur_px)
    smoothed -= estimate_sky_gradient(smoothed)
    sky, noise = estimate_sky_and_noise(smoothed)
    smoothed -= sky[:, None, None]
    invalid_mask = ~valid
    smoothed[invalid_mask] = 0
    nucleus = _find_nuclei(smoothed, noise, blur_px)
    at_nucleus = np.arange(len(images)), *nucleus.round().astype(int).T
    threshold = np.maximum(THRESHOLD_SIGMAS * noise, THRESHOLD_PEAK_FRACTION * smoothed[at_nucleus])
    source_flux = np.maximum(smoothed - threshold[:, None, None], 0)
    if invalid_mask.any():  # fill from the opposite side, to avoid spurious asymmetry
        source_flux[invalid_mask] = rotate_images_180(source_flux, nucleus)[invalid_mask]
    galaxy_flux, saddle_level = np.zeros((2, *source_flux.shape), np.float32)
    source_table = np.zeros((len(images), _MAX_SOURCES, SOURCE_COLUMNS), np.float32)
    rotated_flux = rotate_images_180(source_flux, nucleus)
    asymmetric_flux = np.maximum(source_flux - rotated_flux, 0)
    _deblend_sources(
        source_flux, asymmetric_flux, nucleus, noise, galaxy_flux, saddle_level, source_table
    )
    peak = source_flux[at_nucleus]
    galaxies = SegmentedGalaxies(
        smoothed,
        source_flux,
        rotated_flux,
        galaxy_flux,
        saddle_level,
        nucleus,
        peak,
        noise,
        source_table,
    )
    has_galaxy = galaxy_flux[at_nucleus] > 1e-3 * noise
    if not has_galaxy.all():
        galaxies = SegmentedGalaxies(*(array[has_galaxy] for array in galaxies))
    return galaxies, has_galaxy


@compile_kernel(fastmath=True)
def rotate_images_180(images: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Rotate each image by 180° about its (y, x) in `centres`, filling with 0."""
    size_px, result = images.shape[-1], np.zeros(images.shape, np.float32)
    row = np.zeros(size_px, np.float32)
    for n in range(len(images)):
        top, left = int(2 * centres[n, 0]), int(2 * centres[n, 1])
        fraction_y, fraction_x = (
            np.float32(2 * centres[n, 0] - top),
            np.float32(2 * centres[n, 1] - left),
        )
        for y in range(max(0, top - size_px + 2), min(size_px, top + 1)):
            upper, lower = images[n, top - y], images[n, top - y + 1]
            for i in range(size_px):
                row[i] = upper[i] + fraction_y * (lower[i] - upper[i])
            for x in range(max(0, left - size_px + 2), min(size_px, left + 1)):
                near, far = row[np.uint64(left - x)], row[np.uint64(left - x + 1)]
                result[n, y, np.uint64(x)] = near + fraction_x * (far - near)
    return result


def _find_nuclei(smoothed: np.ndarray, noise: np.ndarray, blur_px: float) -> np.ndarray:
    """Return the subpixel (y, x) of the local maximum of the brightest flux near each centre."""
    count, size_px, _ = smoothed.shape
    coarse = blur_images(smoothed, 1.7 * blur_px)
    offsets = np.square((np.arange(size_px, dtype=np.float32) - (size_px - 1) / 2) / (size_px / 15))
    centre_weight = (1 + offsets + offsets[:, None]) ** -3
    starts = ((coarse - noise[:, None, None]) * centre_weight).reshape(count, -1).argmax(axis=1)
    maxima = _ascend_to_maxima(coarse, starts)
    # The vertex of a parabola through three pixels, along each axis.
    rows, (y, x) = np.arange(count), maxima.T
    before, value, after = (
        np.column_stack([coarse[rows, y + step, x], coarse[rows, y, x + step]])
        for step in (-1, 0, 1)
    )
    shift = (before - after) / (2 * np.minimum(before - 2 * value + after, -1e-12))
    return maxima + shift.clip(-0.5, 0.5).astype(float)


def _ascend_to_maxima(images: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Follow the steepest ascent from the flat indices `starts`. Return (y, x) off the border."""
    rows, size_px = np.arange(len(images)), images.shape[-1]
    positions = np.column_stack(np.divmod(starts, size_px)).clip(1, size_px - 2)
    while True:
        neighbours = (positions[:, None] + _NEIGHBOUR_OFFSETS).clip(1, size_px - 2)
        best = images[rows[:, None], neighbours[..., 0], neighbours[..., 1]].argmax(axis=1)
        if not best.any():
            return positions
        positions = neighbours[rows, best]


@compile_kernel
def _deblend_sources(
    source_flux: np.ndarray,
    asymmetric_flux: np.ndarray,
    nucleus: np.ndarray,
    noise: np.ndarray,
    galaxy_flux: np.ndarray,
    saddle_level: np.ndarray,
    source_table: np.ndarray,
) -> None:
    """Fill `galaxy_flux`, `saddle_level` and `source_table`, as in `SegmentedGalaxies`.

    Flux that is symmetric about the nucleus belongs to the galaxy. The asymmetric residual is split
    into watershed segments. A segment is subtracted as a neighbour with a weight that rises as its
    saddle level falls, or entirely if it peaks at the border.
    """
    size_px = source_flux.shape[-1]
    border_px = max(1, size_px // 40)
    for n in range(len(source_flux)):
        y, x, min_prominence = round(nucleus[n, 0]), round(nucleus[n, 1]), 2.0 * noise[n]
        labels, table = segment_watershed(source_flux[n], y, x, min_prominence, 1.0)
        residual_labels, residual_table = segment_watershed(
            asymmetric_flux[n], y, x, min_prominence, 0.5
        )
        neighbour_weight = np.zeros(len(residual_table), np.float32)
        for label in range(len(residual_table)):
            j, i = int(residual_table[label, Y]), int(residual_table[label, X])
            level = min(table[labels[j, i], SADDLE_LEVEL], source_flux[n, j, i])
            saddle_ratio = (level + noise[n]) / (source_flux[n, j, i] + noise[n])
            is_inside = border_px <= min(j, i) and max(j, i) < size_px - border_px
            neighbour_weight[label] = (
                min(
                    max(
                        (MERGED_SADDLE_RATIO - saddle_ratio)
                        / (MERGED_SADDLE_RATIO - SEPARATE_SADDLE_RATIO),
                        0,
                    ),
                    1,
                )
                if is_inside
                else 1
            )
        for j in range(size_px):
            for i in range(size_px):
                if source_flux[n, j, i] > 0:
                    source = labels[j, i]
                    level = saddle_level[n, j, i] = min(
                        table[source, SADDLE_LEVEL], source_flux[n, j, i]
                    )
                    flux = (
                        source_flux[n, j, i]
                        - asymmetric_flux[n, j, i] * neighbour_weight[residual_labels[j, i]]
                    )
                    # The limit removes two neighbours that are symmetric about the nucleus.
                    flux = galaxy_flux[n, j, i] = min(
                        flux, level * np.float32(1 / SEPARATE_SADDLE_RATIO)
                    )
                    table[source, FLUX] += source_flux[n, j, i]
                    table[source, CUBED_FLUX] += flux * flux * flux
        _select_highest_peaks(table, source_table[n])


@compile_kernel
def _select_highest_peaks(table: np.ndarray, selected: np.ndarray) -> None:
    """Copy the highest-peak rows to `selected`, in order, and zero their PEAK in `table`."""
    for rank in range(len(selected)):
        best = 0
        for row in range(len(table)):
            best = row if table[row, PEAK] > table[best, PEAK] else best
        for column in range(SOURCE_COLUMNS):
            selected[rank, column] = table[best, column]
        table[best, PEAK] = 0
