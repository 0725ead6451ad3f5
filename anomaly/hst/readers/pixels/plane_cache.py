"""Cached copies of the planes that cannot be memory-mapped: compressed or on another grid."""

import itertools
import logging
import shutil
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.utils.data import get_readable_fileobj
from astropy.wcs import WCS

from anomaly.hst.readers import fits_hdus, size_limits
from anomaly.hst.readers.astrometry import icrs_to_pixels, pixels_to_icrs, read_celestial_wcs
from anomaly.hst.readers.discovery.exposures import Exposure
from anomaly.hst.readers.discovery.multiband import Band
from anomaly.hst.readers.pixels.band_windows import read_band, reproject_image
from anomaly.hst.readers.planes import PixelEncoding, Plane, Window
from anomaly.hst.readers.raster import read_picture
from anomaly.io.arrays import create_memmap
from anomaly.io.cache import Cache, compute_digest
from anomaly.io.files import compute_file_fingerprint

log = logging.getLogger(__name__)

_STRIP_PX, _TILE_PX, _MARGIN_PX = 512, 1024, 4


def get_uncompressed_exposure(exposure: Exposure, cache: Cache) -> Exposure:
    """Return `exposure` with planes that can be memory-mapped."""
    science, noise, power, flags = exposure
    return Exposure(
        _get_uncompressed_plane(science, cache),
        noise and _get_uncompressed_plane(noise, cache),
        power,
        flags and _get_uncompressed_plane(flags, cache),
    )


def read_wcs(plane: Plane, cache: Cache) -> WCS | None:
    """Return the celestial WCS of `plane`, or None if it has none."""
    if plane.grid is None:
        return None
    with (
        fits_hdus.suppress_warnings(),
        fits_hdus.translate_read_errors(plane.path),
        fits_hdus.open_unscaled(_get_unzipped_path(plane, cache)) as hdus,
    ):
        return read_celestial_wcs(hdus, plane.hdu_index)


def read_header(plane: Plane, cache: Cache, *, inherit: bool = True) -> fits.Header:
    """Return the header of `plane`; with `inherit`, completed from the primary header."""
    with (
        fits_hdus.translate_read_errors(plane.path),
        fits_hdus.open_unscaled(_get_unzipped_path(plane, cache)) as hdus,
    ):
        header = hdus[plane.hdu_index].header.copy()
        header.extend(hdus[0].header if inherit else [], unique=True)
        return header


def get_decoded_picture(plane: Plane, cache: Cache, emulate_format1: bool) -> tuple[Plane, bool]:
    """Return a plane of the decoded pixels of a picture, and whether they are counts."""
    size_limits.PICTURE.validate_shape(plane.path, *plane.size)

    def build_entry(directory: Path) -> None:
        pixels, is_linear = read_picture(
            plane, size_limits.PICTURE, emulate_format1=emulate_format1
        )
        np.save(
            directory / ("counts.npy" if is_linear else "picture.npy"), np.ascontiguousarray(pixels)
        )

    key = compute_digest(compute_file_fingerprint(plane.path), plane.hdu_index, emulate_format1)
    [path] = cache.get_or_build("unpacked", key, build_entry).glob("*.npy")
    return _redirect_to_npy(plane, path), path.name == "counts.npy"


def get_reprojected_band(
    band: Band, bad_bits: int, original: Plane, anchor: Plane, cache: Cache
) -> Band:
    """Reproject `band` and its noise onto the grid of `anchor`, one tile at a time.

    `original` is the plane that `band` was decompressed from, whose header has the WCS.
    """
    science, noise_map = band.exposure[:2]
    height, width = anchor.size

    def build_entry(directory: Path) -> None:
        log.info("Aligning %s with %s in the cache.", science.display_name, anchor.display_name)
        source, target = read_wcs(original, cache), read_wcs(anchor, cache)
        assert source and target
        names = ["science.npy", "noise.npy"][: 2 if noise_map else 1]
        outputs = [create_memmap(directory / name, np.float32, (height, width)) for name in names]
        for y, x in itertools.product(range(0, height, _TILE_PX), range(0, width, _TILE_PX)):
            tile = np.s_[y : min(y + _TILE_PX, height), x : min(x + _TILE_PX, width)]
            if box := _find_source_box(tile, target, source, science.size):  # other tiles stay 0
                bottom, left, rows, columns = box
                window_wcs = source[bottom : bottom + rows, left : left + columns]
                images = read_band(band, bad_bits, Plane.memory_map, box)
                for output, image in zip(
                    outputs, [i for i in images if i is not None], strict=True
                ):
                    output[tile] = reproject_image(
                        image, window_wcs, target[tile], output[tile].shape
                    )

    files = [
        compute_file_fingerprint(p.path) for p in (anchor, *band.exposure) if isinstance(p, Plane)
    ]
    directory = cache.get_or_build(
        "aligned", compute_digest(band, bad_bits, anchor, files), build_entry
    )
    image = _redirect_to_npy(science._replace(encoding=PixelEncoding()), directory / "science.npy")
    return Band(
        band.name, Exposure(image, noise_map and _redirect_to_npy(image, directory / "noise.npy"))
    )


def _find_source_box(
    tile: tuple[slice, slice], target: WCS, source: WCS, size: tuple[int, ...]
) -> Window | None:
    """Return the box of the source image that covers `tile` of the target, or None."""
    y, x = np.meshgrid(*(np.linspace(span.start, span.stop, 5) for span in tile))
    points = np.array(icrs_to_pixels(source, *pixels_to_icrs(target, x.ravel(), y.ravel())))[::-1]
    points = points[:, np.isfinite(points).all(axis=0)]
    if not points.size:
        return None
    bottom, left = np.maximum(points.min(axis=1) - _MARGIN_PX, 0).astype(int).tolist()
    top, right = np.minimum(points.max(axis=1) + _MARGIN_PX, size).astype(int).tolist()
    return (bottom, left, top - bottom, right - left) if top > bottom and right > left else None


def _get_uncompressed_plane(plane: Plane, cache: Cache) -> Plane:
    path = _get_unzipped_path(plane, cache)
    if not plane.tiled:
        return plane._replace(path=path, zipped=False)

    def build_entry(directory: Path) -> None:
        log.info("Unpacking %s into the cache.", plane.display_name)
        with fits_hdus.translate_read_errors(plane.path), fits_hdus.open_unscaled(path) as hdus:
            hdu = hdus[plane.hdu_index]
            dtype = hdu.section[(0,) * (len(hdu.shape) - 1)].dtype
            output = create_memmap(directory / "pixels.npy", dtype, tuple(map(int, hdu.shape)))
            for band in np.ndindex(hdu.shape[:-2]):
                for bottom in range(0, hdu.shape[-2], _STRIP_PX):
                    strip = (*band, slice(bottom, bottom + _STRIP_PX))
                    output[strip] = hdu.section[strip]

    directory = cache.get_or_build(
        "unpacked",
        compute_digest(compute_file_fingerprint(plane.path), plane.hdu_index),
        build_entry,
    )
    return _redirect_to_npy(plane, directory / "pixels.npy")._replace(shape=plane.shape)


def _get_unzipped_path(plane: Plane, cache: Cache) -> Path:
    def build_entry(directory: Path) -> None:
        log.info("Unpacking %s into the cache.", plane.name)
        with (
            fits_hdus.translate_read_errors(plane.path),
            get_readable_fileobj(plane.path, encoding="binary") as source_file,
            (directory / "image.fits").open("wb") as target_file,
        ):
            shutil.copyfileobj(source_file, target_file)

    if not plane.zipped:
        return plane.path
    return (
        cache.get_or_build(
            "unpacked", compute_digest(compute_file_fingerprint(plane.path)), build_entry
        )
        / "image.fits"
    )


def _redirect_to_npy(plane: Plane, path: Path) -> Plane:
    """Return `plane` with its pixels read from the `.npy` file at `path`."""
    stored = np.load(path, "r")
    storage_fields = {"shape": stored.shape, "dtype": stored.dtype.str, "offset": stored.offset}
    return plane._replace(path=path, zipped=False, tiled=False, **storage_fields)
