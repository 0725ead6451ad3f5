"""Mosaics on disk, which are read one window at a time."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
from astropy.wcs import WCS
from scipy import ndimage

from anomaly.errors import InputError
from anomaly.geometry import SkyIndex, chord_to_deg
from anomaly.hst.readers import fits_hdus
from anomaly.hst.readers.astrometry import PixelGrid, icrs_to_pixels
from anomaly.hst.readers.discovery.exposures import Exposure
from anomaly.hst.readers.discovery.multiband import Band, MultibandImage
from anomaly.hst.readers.options import ReaderOptions
from anomaly.hst.readers.pixels import plane_cache
from anomaly.hst.readers.pixels.band_windows import (
    BandWindow,
    is_certainly_valid,
    needs_alignment,
    read_band,
)
from anomaly.hst.readers.pixels.invalid_pixels import FILL_BLOCK_PX, mask_invalid_pixels
from anomaly.hst.readers.pixels.pixel_types import (
    COUNTS,
    PICTURES,
    AmbiguousPixelTypeError,
    choose_white_levels,
    load_summary,
    make_summary_entry,
    summarise_values,
)
from anomaly.hst.readers.planes import Plane, Texture, Window, read_window, view_as_layers
from anomaly.hst.readers.raster import RasterImage, invert_if_negative
from anomaly.hst.simulator.peculiar_features import InjectedSource, add_injected_sources
from anomaly.io.cache import Cache, compute_digest
from anomaly.io.parallel_cache import CacheEntry, build_unclaimed_entries

_NEARBY_PX, _STRIP_PX = 2, 128
_CELL_PX, _CELL_MARGIN_PX = 192, 32
_MAX_DISTORTION = 1.25  # ratio of a frame's true half-diagonal to that of its linear grid


@dataclass(frozen=True)
class Frame:
    """One mosaic, whose bands are uncompressed and share a pixel grid."""

    name: str
    key: str  # a digest of the files and settings that determine the pixels
    bands: tuple[Band, ...]
    bad_bits: tuple[int, ...]  # of each band's flags
    reader_options: ReaderOptions
    multiband_image: MultibandImage  # the original files
    cache: Cache
    is_linear: bool = True  # false for a picture, which is already stretched
    injected: tuple[InjectedSource, ...] = ()

    @cached_property
    def wcs(self) -> WCS | None:
        return plane_cache.read_wcs(self.multiband_image.anchor.science, self.cache)

    @property
    def grid(self) -> PixelGrid | None:
        return self.multiband_image.anchor.science.grid

    @cached_property
    def pixel_deg(self) -> float | None:
        return self.grid.pixel_deg if self.grid else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bands[0].exposure.science.size

    @property
    def band_names(self) -> tuple[str, ...]:
        return tuple(band.name for band in self.bands)

    @property
    def has_shared_background(self) -> bool:
        """Whether the bands share one sky and noise estimate, measured in greyscale."""
        return not self.is_linear or self.reader_options.emulate_format1

    def read_windows(self, boxes: list[Window]) -> list[tuple[np.ndarray, list[np.ndarray | None]]]:
        """Return the (bands, height, width) pixels and the relative noise maps of each box.

        Invalid pixels are NaN. The memory maps are released, so that resident memory stays bounded.
        """
        planes = {p for band in self.bands for p in band.exposure if isinstance(p, Plane)}
        stored = {plane: plane.memory_map() for plane in planes}

        def read_band_window(band: Band, bad_bits: int, box: Window) -> BandWindow:
            if self.is_linear:
                return read_band(band, bad_bits, stored.__getitem__, box)
            plane = band.exposure.science
            return BandWindow(
                read_window(view_as_layers(stored[plane])[band.layer], plane.encoding, box), None
            )

        results = []
        for box in boxes:
            band_windows = [
                read_band_window(*pair, box) for pair in zip(self.bands, self.bad_bits, strict=True)
            ]
            pixels = np.stack([window.pixels for window in band_windows])
            if self.is_linear and self.has_shared_background and len(pixels) > 1:
                pixels = mask_invalid_pixels(pixels)
            add_injected_sources(pixels, box[0], box[1], self.injected)
            results.append((pixels, [window.noise for window in band_windows]))
        return results

    def read_stamps(self, x: np.ndarray, y: np.ndarray, size: int) -> list[np.ndarray]:
        """Return the squares of `size` pixels that are best centred on (`x`, `y`)."""
        bottom, left = (np.floor(values + 1 - size / 2).astype(int).tolist() for values in (y, x))
        margin = FILL_BLOCK_PX  # so that a fill value is recognised in a corner of the stamp too
        corners, box_px = zip(bottom, left, strict=True), size + 2 * margin
        band_windows = self.read_windows(
            [(y0 - margin, x0 - margin, box_px, box_px) for y0, x0 in corners]
        )
        return [pixels[:, margin:-margin, margin:-margin].copy() for pixels, _ in band_windows]

    def has_data(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return whether each position is on the image and within two pixels of valid data."""
        height, width = self.shape
        has_data = (x >= -0.5) & (x < width - 0.5) & (y >= -0.5) & (y < height - 0.5)
        indices = np.flatnonzero(has_data)
        columns, rows = (np.floor(values[indices] + 0.5).astype(int) for values in (x, y))
        bands = zip(self.bands, self.bad_bits, strict=True)
        is_certain = np.any([is_certainly_valid(*band, rows, columns) for band in bands], axis=0)
        indices, rows, columns = indices[~is_certain], rows[~is_certain], columns[~is_certain]
        # A zero or constant pixel can be classified only with its surroundings, so read cells.
        cells = pd.DataFrame({"row": rows // _CELL_PX, "column": columns // _CELL_PX})
        for cell, members in cells.groupby(["row", "column"]).indices.items():
            bottom, left = (np.array(cell) * _CELL_PX - _CELL_MARGIN_PX).tolist()
            size_px = _CELL_PX + 2 * _CELL_MARGIN_PX
            [(pixels, _)] = self.read_windows([(bottom, left, size_px, size_px)])
            is_near_data = ndimage.maximum_filter(~np.isnan(pixels).all(axis=0), 2 * _NEARBY_PX + 1)
            has_data[indices[members]] = is_near_data[
                rows[members] - bottom, columns[members] - left
            ]
        return has_data

    def with_injected(self, injected: list[InjectedSource]) -> "Frame":
        """Return a frame that adds the `injected` features to the pixels as they are read."""
        if not injected:
            return self
        return replace(
            self, key=compute_digest(self.key, injected), injected=(*self.injected, *injected)
        )


class PositionIndex:
    """Sky positions with a spatial index, so that each frame projects only the nearby ones."""

    def __init__(self, ra: np.ndarray, dec: np.ndarray) -> None:
        self.ra, self.dec = ra, dec
        self._index = SkyIndex.from_lon_lat(ra, dec)

    def locate_in_frame(self, frame: Frame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows that lie on valid pixels of `frame`, and their x and y there."""
        rows = np.empty(0, int)
        if grid := frame.grid:
            chord = max(np.linalg.norm(np.array(grid[:2]).T @ (1, sign)) for sign in (1, -1))
            radius_deg = float(chord_to_deg(min(_MAX_DISTORTION * float(chord), 2)))
            rows = self._index.find_within(grid.centre, radius_deg)
        x, y = icrs_to_pixels(frame.wcs if len(rows) else None, self.ra[rows], self.dec[rows])
        has_data = frame.has_data(x, y)
        return rows[has_data], x[has_data], y[has_data]


def open_frames(
    multiband_images: list[MultibandImage], reader_options: ReaderOptions, cache: Cache
) -> list[Frame | InputError]:
    """Return the frame or the error for each image. Decompression runs in parallel."""

    def cache_frame(multiband_image: MultibandImage, _: Path) -> None:
        open_frame(multiband_image, reader_options, cache)

    entries = [
        CacheEntry(
            "frames",
            _compute_frame_key(multiband_image, reader_options),
            partial(cache_frame, multiband_image),
        )
        for multiband_image in multiband_images
        if any(plane.zipped or plane.tiled or plane.is_picture for plane in multiband_image.planes)
        or any(needs_alignment(band, multiband_image) for band in multiband_image.bands)
    ]
    build_unclaimed_entries(cache, entries, "Unpacking")
    frames: list[Frame | InputError] = []
    for multiband_image in multiband_images:
        try:
            frames.append(open_frame(multiband_image, reader_options, cache))
        except AmbiguousPixelTypeError:
            raise
        except InputError as error:
            frames.append(error)
    return frames


def open_frame(
    multiband_image: MultibandImage, reader_options: ReaderOptions, cache: Cache
) -> Frame:
    """Open an image for memory mapping, caching any decompressed or reprojected planes."""
    anchor, bands, is_linear = multiband_image.anchor.science, [], True
    bad_bits = tuple(map(reader_options.get_bad_bits, multiband_image.bands))
    with fits_hdus.suppress_warnings():
        for band, band_bad_bits in zip(multiband_image.bands, bad_bits, strict=True):
            science = band.exposure.science
            if science.is_picture:
                plane, is_linear = plane_cache.get_decoded_picture(
                    science, cache, reader_options.emulate_format1
                )
                uncompressed = band._replace(exposure=band.exposure._replace(science=plane))
            else:
                uncompressed = band._replace(
                    exposure=plane_cache.get_uncompressed_exposure(band.exposure, cache)
                )
            if needs_alignment(band, multiband_image):
                uncompressed = plane_cache.get_reprojected_band(
                    uncompressed, band_bad_bits, science, anchor, cache
                )
            bands.append(uncompressed)
    key = _compute_frame_key(multiband_image, reader_options)
    if is_linear and (
        white_level := _choose_white_level(multiband_image, bands, reader_options, cache)
    ):
        bands, is_linear = _scale_picture_bands(bands, white_level), False
    return Frame(
        multiband_image.name,
        key,
        tuple(bands),
        bad_bits,
        reader_options,
        multiband_image,
        cache,
        is_linear,
    )


def _choose_white_level(
    multiband_image: MultibandImage, bands: list[Band], reader_options: ReaderOptions, cache: Cache
) -> int | None:
    """Return the white level if the uncompressed `bands` are a picture, and None for counts."""
    is_forced = reader_options.pixel_type == PICTURES
    is_signed = multiband_image.anchor.science.texture is Texture.SIGNED and not is_forced
    if reader_options.pixel_type == COUNTS or is_signed or not multiband_image.may_be_cast_picture:
        return None
    strips = (
        band.exposure.science.encoding.decode(_map_layer(band)[None, start : start + _STRIP_PX])
        for band in bands
        for start in range(0, band.exposure.science.size[0], _STRIP_PX)
    )
    entry = make_summary_entry(
        _compute_frame_key(multiband_image, reader_options),
        lambda: summarise_values(strips, allow_resampled=is_forced),
    )
    summaries = [load_summary(cache.get_or_build(*entry))]
    return choose_white_levels(
        summaries, reader_options.pixel_type, reader_options.ambiguous_pixel_type
    )[0]


def _scale_picture_bands(bands: list[Band], white_level: int) -> list[Band]:
    """Return `bands` encoded so that the sky maps to 0 and white (black if inverted) to 1."""
    step = 1 + max(bands[0].exposure.science.size) // _STRIP_PX
    layers = [b.exposure.science.encoding.decode(_map_layer(b)[::step, ::step]) for b in bands]
    sample = RasterImage(np.stack(layers).astype(np.float32) / white_level, is_linear=False)
    gain, offset = (
        (1 / white_level, 0) if invert_if_negative(sample) is sample else (-1 / white_level, 1)
    )
    scaled = []
    for band in bands:
        plane, encoding = band.exposure.science, band.exposure.science.encoding
        encoding = encoding._replace(
            scale=encoding.scale * gain, zero=encoding.zero * gain + offset
        )
        scaled.append(band._replace(exposure=Exposure(plane._replace(encoding=encoding))))
    return scaled


def _map_layer(band: Band) -> np.ndarray:
    return view_as_layers(band.exposure.science.memory_map())[band.layer]


def _compute_frame_key(multiband_image: MultibandImage, reader_options: ReaderOptions) -> str:
    return compute_digest(multiband_image.identity, reader_options)
