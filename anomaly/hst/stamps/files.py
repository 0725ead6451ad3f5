"""Decoding of stamps that are stored as individual files or HDUs."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
from astropy.io import fits
from astropy.utils.data import get_readable_fileobj
from astropy.wcs import WCS

from anomaly.errors import InputError
from anomaly.geometry import to_lon_lat
from anomaly.hst.readers import fits_hdus, size_limits
from anomaly.hst.readers.astrometry import read_celestial_wcs
from anomaly.hst.readers.discovery.multiband import Band, MultibandImage
from anomaly.hst.readers.options import ReaderOptions
from anomaly.hst.readers.pixels.band_windows import needs_alignment, read_band, reproject_image
from anomaly.hst.readers.pixels.invalid_pixels import mask_invalid_pixels
from anomaly.hst.readers.planes import Plane, view_as_layers
from anomaly.hst.readers.raster import RasterImage, read_picture, scale_picture
from anomaly.hst.readers.stamp import Stamp
from anomaly.io.parallel_cache import partition_files
from anomaly.samples import RGB


@dataclass(frozen=True)
class StampFiles:
    """A group of stamps that are read from their files on demand."""

    multiband_images: list[MultibandImage]
    reader_options: ReaderOptions
    white_level: float | None = None  # set if the numeric arrays are pictures

    @property
    def name(self) -> str:
        return f"the files starting at {self.multiband_images[0].name}"

    @property
    def row_count(self) -> int:
        return len(self.multiband_images)

    @property
    def identity(self) -> object:
        """The values that identify these stamps in a cache key."""
        return [
            multiband_image.identity for multiband_image in self.multiband_images
        ], self.white_level

    def try_read_stamps(self, rows: Sequence[int]) -> Iterator[Stamp | InputError]:
        """Yield the stamp or the error for each of `rows`. Adjacent rows share an open file."""
        for _, same_file in itertools.groupby(
            (self.multiband_images[row] for row in rows), _get_anchor_path
        ):
            with _StampDecoder(self.reader_options, self.white_level) as files:
                for multiband_image in same_file:
                    try:
                        yield files.read_stamp(multiband_image)
                    except InputError as error:
                        yield error


def partition_stamp_files(
    multiband_images: list[MultibandImage], reader_options: ReaderOptions, white_level: float | None
) -> list[StampFiles]:
    """Partition the stamps into groups that stay mostly unchanged when a file is added."""
    sizes = (
        (multiband_image.name, math.prod(multiband_image.anchor.science.shape))
        for multiband_image in multiband_images
    )
    return [
        StampFiles(multiband_images[group], reader_options, white_level)
        for group in partition_files(sizes)
    ]


def iterate_raw_images(
    multiband_images: Iterable[MultibandImage], reader_options: ReaderOptions
) -> Iterator[np.ndarray]:
    """Yield the readable FITS and deep TIFF stamps as (bands, height, width), without masking."""
    for _, same_file in itertools.groupby(multiband_images, _get_anchor_path):
        with _StampDecoder(reader_options) as files:
            for multiband_image in same_file:
                with suppress(InputError):
                    if (pixels := files.read_raw_image(multiband_image)) is not None:
                        yield pixels


def build_position_table(multiband_images: Sequence[MultibandImage]) -> pd.DataFrame:
    """Return the `id`, the centre (`ra`, `dec`) and the longer side (`side_deg`) of each stamp."""
    grids = [multiband_image.anchor.science.grid for multiband_image in multiband_images]
    centres = np.array([grid.centre if grid else (np.nan,) * 3 for grid in grids]).reshape(-1, 3)
    widths_deg = [grid.pixel_deg * max(grid[3:]) if grid else np.nan for grid in grids]
    values = np.column_stack([*to_lon_lat(centres), widths_deg])
    table = pd.DataFrame(values, columns=["ra", "dec", "side_deg"], dtype=float)
    return table.assign(
        id=pd.Series([multiband_image.name for multiband_image in multiband_images], dtype=str)
    )


def _get_anchor_path(multiband_image: MultibandImage) -> Path:
    return multiband_image.anchor.science.path


class _StampDecoder(ExitStack):
    """Decodes stamps, and keeps their files open until the context exits."""

    def __init__(self, reader_options: ReaderOptions, white_level: float | None = None) -> None:
        super().__init__()
        self.reader_options, self.white_level = reader_options, white_level
        self.files: dict[Path, fits.HDUList] = {}
        self.streams: dict[Path, IO[bytes]] = {}
        self.pictures: dict[Plane, RasterImage] = {}

    def read_raw_image(self, multiband_image: MultibandImage) -> np.ndarray | None:
        """Return a stamp's unmasked values, or None if its files already give the pixel type."""
        self.pictures.clear()
        if not multiband_image.may_be_cast_picture:
            return None
        layers = []
        for band in multiband_image.bands:
            if not (plane := band.exposure.science).is_picture:
                image = plane.encoding.decode(view_as_layers(self._read_stored_values(plane)))
            elif (picture := self._read_picture(plane)).is_linear:
                image = picture.pixels
            else:
                return None
            layers.append(image[band.layer % len(image)])
        return np.stack(layers).astype(np.float32)

    def read_stamp(self, multiband_image: MultibandImage) -> Stamp:
        if self.white_level and (raw_image := self.read_raw_image(multiband_image)) is not None:
            return Stamp(
                scale_picture(raw_image, self.white_level),
                multiband_image.band_names,
                is_linear=False,
            )
        self.pictures.clear()
        anchor = multiband_image.anchor.science
        if anchor.is_picture and multiband_image.band_names in (
            ("",),
            RGB,
        ):  # fast path without copies
            layers, is_linear = self._read_picture(anchor)
            if not is_linear and len(layers) == len(multiband_image.bands):
                return Stamp(layers, multiband_image.band_names, is_linear)
        pixels = np.stack(
            [self._read_band(band, multiband_image) for band in multiband_image.bands]
        )
        is_linear = all(picture.is_linear for picture in self.pictures.values())
        return Stamp(pixels, multiband_image.band_names, is_linear)

    def _read_band(self, band: Band, multiband_image: MultibandImage) -> np.ndarray:
        plane = band.exposure.science
        if plane.is_picture:
            layers, is_linear = self._read_picture(plane)
            layer = layers[band.layer % len(layers)]
            return mask_invalid_pixels(layer[None])[0] if is_linear else layer
        box = 0, 0, plane.size[0], plane.size[1]
        pixels = read_band(
            band, self.reader_options.get_bad_bits(band), self._read_stored_values, box
        ).pixels
        if not needs_alignment(band, multiband_image):
            return pixels
        anchor = multiband_image.anchor.science
        return reproject_image(pixels, self._read_wcs(plane), self._read_wcs(anchor), anchor.size)

    def _read_picture(self, plane: Plane) -> RasterImage:
        if plane not in self.pictures:
            is_format1 = self.reader_options.emulate_format1
            self.pictures[plane] = read_picture(
                plane, size_limits.STAMP, emulate_format1=is_format1
            )
        return self.pictures[plane]

    def _read_stored_values(self, plane: Plane) -> np.ndarray:
        with fits_hdus.translate_read_errors(plane.path):
            if plane.tiled:
                with fits_hdus.suppress_warnings():
                    return self._open_fits(plane)[plane.hdu_index].data.reshape(plane.shape)
            if plane.path not in self.streams:
                self.streams[plane.path] = self.enter_context(
                    get_readable_fileobj(plane.path, encoding="binary")
                    if plane.zipped
                    else plane.path.open("rb")
                )
            stream, count = self.streams[plane.path], math.prod(plane.shape)
            stream.seek(plane.offset)
            stored = stream.read(count * np.dtype(plane.dtype).itemsize)
            return np.frombuffer(stored, plane.dtype).reshape(plane.shape)

    def _read_wcs(self, plane: Plane) -> WCS | None:
        with fits_hdus.suppress_warnings(), fits_hdus.translate_read_errors(plane.path):
            return read_celestial_wcs(self._open_fits(plane), plane.hdu_index)

    def _open_fits(self, plane: Plane) -> fits.HDUList:
        if plane.path not in self.files:
            self.files[plane.path] = self.enter_context(fits_hdus.open_unscaled(plane.path))
        return self.files[plane.path]
