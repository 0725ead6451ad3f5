"""The integrated colour of a galaxy, and the colour of its most deviant region.

A colour is the fraction of the flux in each band. The detector decides which colours are outliers,
because that depends on the other galaxies.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from anomaly.models.morphology.segmentation import SegmentedGalaxies
from anomaly.samples import RGB

_GRID_SIZE = 30  # Cells per axis. A region is 3 cells wide, which is wider than any band's PSF.
_MIN_FLUX_FRACTION = 1e-4  # for a band with data, because 0 marks a missing band
_REGION_SNR = 8.0  # a region with this signal-to-noise ratio has half weight
_REGION_PEAK_FRACTION = 0.15  # so does one with this fraction of the peak brightness
_REGION_RADIUS = 0.25  # and one at this fraction of the width, beyond which starlight dominates
# A bright star exceeds these levels in its brightest and faintest bands, and has a halo of false
# colour.
_SATURATED_MAX_BAND, _SATURATED_MIN_BAND = 0.93, 0.5
_NUCLEUS_RADIUS, _HALO_RADIUS = 0.08, 0.17  # as fractions of the stamp's width
_STEEPNESS = 20.0
_SKY_ERROR_FRACTION = 0.2  # the fraction of the sky colour (scattered light) added to the error
_MEDIAN_DIFFERENCE = 0.954  # the median absolute difference of two standard normal values


def get_colour_names(bands: Sequence[str]) -> list[str]:
    """Return the names of the colour features for `bands`. A single band has none."""
    if len(bands) == 1:
        return []
    return [
        *(f"{kind}_{band}" for kind in ("colour", "part_colour") for band in bands),
        "colour_error",
    ]


def measure_colours(
    images: np.ndarray, galaxies: SegmentedGalaxies, bands: Sequence[str]
) -> np.ndarray:
    """Return the features of `get_colour_names` for (B, bands, size_px, size_px) `images`.

    The regional colour is a difference from the integrated colour. A grey stamp gives zeros.
    """
    count, cells = len(images), _bin_to_cells(images)
    flat = cells.reshape(count, len(bands), -1)
    has_band = flat.any(axis=-1) | (bands == RGB)
    first_band = flat[np.arange(count), has_band.argmax(axis=1), None]
    is_coloured = ((flat != first_band).any(axis=-1) & has_band).any(axis=1)
    sky = _compute_medians(flat)
    cells -= sky[..., None, None]
    total = cells.sum(axis=1)
    noise = (
        _compute_medians(np.abs(total[:, 2:] - total[:, :-2]).reshape(count, -1))
        / _MEDIAN_DIFFERENCE
    )

    weight = _sample_cell_centres(galaxies.galaxy_flux).reshape(count, -1, 1)
    band_flux = np.maximum((flat @ weight)[..., 0], 0)
    total_flux = band_flux.sum(axis=1) + 1e-30
    integrated = np.maximum(band_flux / total_flux[:, None], _MIN_FLUX_FRACTION) * has_band
    regional = _find_deviant_colour(
        cells, integrated, _compute_search_weights(images, galaxies), noise
    )
    sky_colour = np.where(has_band, sky, sky.min()).max(axis=1)
    sky_colour -= np.where(has_band, sky, sky.max()).min(axis=1)
    error = np.hypot(
        noise * np.linalg.norm(weight, axis=(1, 2)),
        _SKY_ERROR_FRACTION * sky_colour * weight.sum(axis=(1, 2)),
    )
    values = np.column_stack([integrated, regional, np.minimum(error, total_flux) / total_flux])
    return values * (is_coloured & band_flux.any(axis=1))[:, None]


def _compute_medians(rows: np.ndarray) -> np.ndarray:
    return np.partition(rows, rows.shape[-1] // 2)[..., rows.shape[-1] // 2]


@cache
def _build_binning_matrix(size_px: int) -> np.ndarray:
    """Return the (cells, size_px) overlap of each row of pixels with each row of cells."""
    edges = np.linspace(0, size_px, min(size_px, _GRID_SIZE) + 1)[:, None]
    return np.diff((edges - np.arange(size_px)).clip(0, 1), axis=0).astype(np.float32)


def _bin_to_cells(images: np.ndarray) -> np.ndarray:
    overlaps = _build_binning_matrix(images.shape[-1])
    return overlaps @ images @ np.ascontiguousarray(overlaps.T)


def _sample_cell_centres(smoothed: np.ndarray) -> np.ndarray:
    """Sample the `smoothed` images at the centre of each cell."""
    size_px = smoothed.shape[-1]
    centres = (
        (np.arange(min(size_px, _GRID_SIZE)) + 0.5) * size_px / min(size_px, _GRID_SIZE)
    ).astype(int)
    return smoothed.take(centres, axis=1).take(centres, axis=2)


def _compute_search_weights(images: np.ndarray, galaxies: SegmentedGalaxies) -> np.ndarray:
    """Weight each cell by its connection and distance to the nucleus, and mask saturated stars."""
    size_px, is_connected = images.shape[-1], _sample_cell_centres(galaxies.saddle_level) > 0
    coordinates = (np.arange(is_connected.shape[-1], dtype=np.float32) + 0.5) / is_connected.shape[
        -1
    ]
    offsets = np.square(
        coordinates - (galaxies.nucleus[..., None].astype(np.float32) + 0.5) / size_px
    )
    squared_distance = offsets[:, 0, :, None] + offsets[:, 1, None]
    weight = is_connected / (1 + np.square(np.square(squared_distance / _REGION_RADIUS**2)))
    has_bright_pixel = images.reshape(len(images), -1).max(axis=1) > _SATURATED_MAX_BAND
    pixels = images[has_bright_pixel]
    is_saturated = (pixels.max(axis=1) > _SATURATED_MAX_BAND) & (
        pixels.min(axis=1) > _SATURATED_MIN_BAND
    )
    stars = (_bin_to_cells(is_saturated) > 0) & (
        squared_distance[has_bright_pixel] > _NUCLEUS_RADIUS**2
    )
    # Thresholding a steep Gaussian blur dilates each saturated cell to a disc.
    kernel = np.exp(
        -_STEEPNESS * np.square((coordinates - coordinates[:, None]) / _HALO_RADIUS), dtype=float
    )
    weight[has_bright_pixel] *= kernel @ stars @ kernel < np.exp(-_STEEPNESS)
    return weight


def _find_deviant_colour(
    cells: np.ndarray, integrated: np.ndarray, weights: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Return the largest weighted difference between a region's colour and `integrated`."""
    count, indices = len(cells), np.arange(cells.shape[-1])
    box = np.float32(np.abs(indices - indices[:, None]) <= 1) / 3
    regions = np.maximum(box @ cells @ box, 0).reshape(*integrated.shape, -1)
    total, weights = regions.sum(axis=1) + 1e-12, weights.reshape(count, -1)
    half_weight_flux = np.hypot(
        _REGION_SNR * noise, _REGION_PEAK_FRACTION * (total * weights).max(axis=1)
    )
    reliability = weights * total**2 / (total**2 + half_weight_flux[:, None] ** 2)
    differences = (regions / total[:, None] - integrated[..., None]) * reliability[:, None]
    return differences[np.arange(count), :, np.square(differences).sum(axis=1).argmax(axis=1)]
