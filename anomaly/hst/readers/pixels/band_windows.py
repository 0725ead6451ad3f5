"""Reading and reprojection of band windows, with NaN for missing or flagged pixels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from astropy.wcs import WCS

from anomaly.hst.readers.discovery.multiband import Band, MultibandImage
from anomaly.hst.readers.pixels.invalid_pixels import compute_relative_noise, mask_invalid_pixels
from anomaly.hst.readers.planes import Plane, Window, read_window, view_as_layers

PlaneLoader = Callable[[Plane], np.ndarray]  # returns a plane's stored values


class BandWindow(NamedTuple):
    pixels: np.ndarray
    noise: np.ndarray | None  # up to a constant factor


def read_band(band: Band, bad_bits: int, load: PlaneLoader, box: Window) -> BandWindow:
    """Read the counts of `band` in `box`. Fill values, zero weights and `bad_bits` become NaN."""

    def read_plane(plane: Plane, dtype: type = np.float32) -> np.ndarray:
        layers = view_as_layers(load(plane))
        return read_window(layers[band.layer % len(layers)], plane.encoding, box, dtype)

    science, noise_map, power, flags = band.exposure
    noise = compute_relative_noise(read_plane(noise_map), power) if noise_map else None
    pixels = mask_invalid_pixels(read_plane(science)[None], noise)[0]
    if flags and bad_bits:
        pixels[np.nan_to_num(read_plane(flags, np.float64)).astype(np.int64) & bad_bits != 0] = (
            np.nan
        )
    return BandWindow(pixels, noise)


def is_certainly_valid(
    band: Band, bad_bits: int, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return whether each pixel of an uncompressed band is unflagged and in no constant region."""

    def read_values(plane: Plane, at_columns: np.ndarray = columns) -> np.ndarray:
        layers = view_as_layers(plane.memory_map())
        return plane.encoding.decode(layers[band.layer % len(layers)][rows, at_columns])

    science, noise_map, _, flags = band.exposure
    is_valid = np.isfinite(pixels := read_values(science)) & (pixels != 0)
    for offset in (-1, 1):
        is_valid &= pixels != read_values(science, (columns + offset) % science.size[1])
    if noise_map:
        is_valid &= np.isfinite(noise := read_values(noise_map)) & (noise > 0)
    if flags and bad_bits:
        is_valid &= np.nan_to_num(read_values(flags)).astype(np.int64) & bad_bits == 0
    return is_valid


def needs_alignment(band: Band, multiband_image: MultibandImage) -> bool:
    """Return whether the grid of `band` differs from that of the anchor."""
    band_grid, anchor_grid = band.exposure.science.grid, multiband_image.anchor.science.grid
    return bool(band_grid and anchor_grid and not anchor_grid.is_aligned(band_grid))


def reproject_image(
    image: np.ndarray, source: WCS, target: WCS, size: tuple[int, ...]
) -> np.ndarray:
    """Interpolate `image` from the `source` WCS to the `target` WCS, with NaN for no data."""
    from reproject import reproject_interp

    options = {"return_footprint": False, "roundtrip_coords": False}
    return reproject_interp((image, source), target, size, **options).astype(np.float32)
