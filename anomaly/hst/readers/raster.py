"""Decoding of PNG, JPEG and TIFF files."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from anomaly.hst.readers.fits_hdus import DamagedFileError, is_system_error
from anomaly.hst.readers.planes import Plane
from anomaly.hst.readers.size_limits import SizeLimit
from anomaly.parallel import compile_kernel

_JPEG_SUFFIXES = (".jpg", ".jpeg")
PICTURE_SUFFIXES = (".png", *_JPEG_SUFFIXES, ".tif", ".tiff")
_GREY_MODES = ("1", "L", "LA", "I", "F")
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations
# A 16-bit PNG is a stretched picture if a pixel reaches this value, and otherwise raw counts.
_MIN_DISPLAY_PEAK = 2**13
_MIN_WHITE_SKY = 0.6
_START_OF_FRAME = 0xC0, 0xC1, 0xC2  # JPEG's markers for baseline, extended and progressive


class RasterImage(NamedTuple):
    pixels: np.ndarray  # (bands, height, width) float32, row 0 at the bottom, NaN if transparent
    is_linear: bool  # true for counts, false for a stretched picture in [0, 1]


def is_picture(path: Path) -> bool:
    return path.name.lower().endswith(PICTURE_SUFFIXES)


def read_picture_planes(name: str, path: Path, limit: SizeLimit) -> list[Plane]:
    """Describe the picture in `path`, or each page of a TIFF, from the header only."""
    with _translate_decode_errors(path, limit):
        shapes = _read_tiff_shapes(path) if _is_tiff(path) else [_read_header_shape(path)]
    for shape in shapes:
        limit.validate_shape(path, *shape[1:])
    return [Plane(name, path, page_index, shape) for page_index, shape in enumerate(shapes)]


def read_picture(plane: Plane, limit: SizeLimit, *, emulate_format1: bool = False) -> RasterImage:
    """Decode a picture, or a page of a TIFF, as bright sources on a dark sky.

    With `emulate_format1`, colour is truncated to 8 bits and a white sky is not inverted, as in
    release 0.1.0.
    """
    with _translate_decode_errors(plane.path, limit):
        if (
            _is_tiff(plane.path)
            and not emulate_format1
            and (counts := _read_high_depth_tiff(plane))
        ):
            return counts
        if _is_jpeg(plane.path) and not emulate_format1:
            return decode_picture(plane.path.read_bytes(), plane.path, limit)
        with Image.open(plane.path) as file:
            file.seek(plane.hdu_index)
            if emulate_format1:
                return _decode_with_pillow(file)
            is_deep = file.format == "PNG" and file.tile[0][3] in ("RGB;16B", "RGBA;16B")
            return invert_if_negative(
                _read_16_bit_png(plane.path) if is_deep else _decode_with_pillow(file)
            )


def decode_picture(content: bytes, source: Path, limit: SizeLimit) -> RasterImage:
    """Decode the bytes of a PNG or JPEG, from a file or from a cell of an array store."""
    with _translate_decode_errors(source, limit):
        if shape := _parse_simple_jpeg_shape(content):
            from imagecodecs import jpeg8_decode

            limit.validate_shape(source, *shape[1:])
            return invert_if_negative(
                RasterImage(convert_8_bit_image(jpeg8_decode(content)), is_linear=False)
            )
        with Image.open(io.BytesIO(content)) as file:
            limit.validate_shape(source, file.height, file.width)
            return invert_if_negative(_decode_with_pillow(file))


def _parse_simple_jpeg_shape(content: bytes) -> tuple[int, int, int] | None:
    """Return (bands, height, width) of a complete grey or RGB JPEG without EXIF, or else None.

    For a small stamp, Pillow takes longer to parse the header than libjpeg takes to decode it.
    """
    is_complete = content.startswith(b"\xff\xd8") and content.endswith(b"\xff\xd9")
    if not is_complete or b"Exif" in content or b"Orientation" in content:
        return None
    offset = 2
    while offset + 10 <= len(content) and content[offset] == 0xFF:
        marker, length, bits, height, width, bands = struct.unpack_from(
            ">BHBHHB", content, offset + 1
        )
        if marker in _START_OF_FRAME:
            return (bands, height, width) if bits == 8 and bands in (1, 3) and height else None
        offset += 2 + length
    return None


def scale_picture(pixels: np.ndarray, white_level: float) -> np.ndarray:
    """Convert (bands, height, width) values from 0 to `white_level` to `RasterImage.pixels`."""
    scaled = pixels / np.float32(white_level)
    if not (is_finite := np.isfinite(scaled)).all():
        scaled[:, ~is_finite.all(axis=0)] = np.nan
    return invert_if_negative(RasterImage(scaled, is_linear=False)).pixels


def invert_if_negative(picture: RasterImage) -> RasterImage:
    """Invert `picture` if its sky is bright and its sources are darker; otherwise return it."""
    if picture.is_linear:
        return picture
    step = max(1, picture.pixels.shape[1] // 64)
    if not _has_white_rim(picture.pixels, step):
        return picture
    sample = picture.pixels[:, ::step, ::step].mean(axis=0)
    rim = np.concatenate([sample[0], sample[-1], sample[:, 0], sample[:, -1]])
    sky = np.nanmedian(rim)
    is_negative = sky - np.nanmin(sample) > np.nanmax(sample) - sky
    return RasterImage(1 - picture.pixels, is_linear=False) if is_negative else picture


@compile_kernel
def _has_white_rim(pixels: np.ndarray, step: int) -> bool:
    """Return whether most edge pixels are bright, sampling every `step` pixels."""
    bands, height, width = pixels.shape
    top, right, votes = (height - 1) // step * step, (width - 1) // step * step, 0
    for y in range(0, height, step):
        for x in range(0, width, step if y in (0, top) else max(right, 1)):
            total = 0.0
            for band in range(bands):
                total += pixels[band, y, x]
            votes += int(total > _MIN_WHITE_SKY * bands) - int(total <= _MIN_WHITE_SKY * bands)
    return votes > 0


@contextmanager
def _translate_decode_errors(path: Path, limit: SizeLimit) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise limit.make_error(path) from error
    except (OSError, ValueError, SyntaxError, TypeError, RuntimeError, EOFError) as error:
        if is_system_error(error):
            raise
        raise DamagedFileError(
            f"{path} is not a readable picture ({error}). Replace it."
        ) from error


def _is_jpeg(path: Path) -> bool:
    return str(path).lower().endswith(_JPEG_SUFFIXES)


def _is_tiff(path: Path) -> bool:
    """Return whether `path` has a TIFF suffix and no other format. Pillow cannot open all TIFFs."""
    if not str(path).lower().endswith((".tif", ".tiff")):
        return False
    with suppress(UnidentifiedImageError), Image.open(path) as file:
        return file.format == "TIFF"
    return True


def _read_header_shape(path: Path) -> tuple[int, ...]:
    if _is_jpeg(path) and (shape := _parse_simple_jpeg_shape(path.read_bytes())):
        return shape
    with Image.open(path) as file:
        # Asking a PNG for EXIF data that its header lacks would decode it.
        orientation = file.getexif().get(ExifTags.Base.Orientation) if "exif" in file.info else None
        size = file.size if orientation in _TRANSPOSED_ORIENTATIONS else file.size[::-1]
        return 1 if _is_grey(file) else 3, *size


def _read_tiff_shapes(path: Path) -> list[tuple[int, ...]]:
    import tifffile

    with tifffile.TiffFile(path) as file:
        shapes = []
        for page in (page.aspage() for page in file.pages):
            bands = page.samplesperpixel - sum(map(bool, page.extrasamples))  # less any alpha
            if page.bitspersample <= 8:
                bands = 1 if page.photometric <= tifffile.PHOTOMETRIC.MINISBLACK else 3
            shapes.append((bands, page.imagelength, page.imagewidth))
    if not shapes:
        raise ValueError("it has no page")
    return [*shapes]


def _read_high_depth_tiff(plane: Plane) -> RasterImage | None:
    """Read a page of more than 8 bits as counts. Pillow would truncate its colours to 8 bits."""
    import tifffile

    with tifffile.TiffFile(plane.path) as file:
        page = file.pages[plane.hdu_index].aspage()
        if page.bitspersample <= 8:
            return None
        stored, axes = page.asarray(), page.axes
    layers = np.moveaxis(stored, axes.index("S"), 0) if "S" in axes else stored[None]
    pixels = layers[: plane.layer_count, ::-1].astype(np.float32)
    if len(layers) > plane.layer_count:
        pixels[:, layers[-1, ::-1] == 0] = np.nan
    is_inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
    return RasterImage(-pixels if is_inverted else pixels, is_linear=True)


def _read_16_bit_png(path: Path) -> RasterImage:
    from imagecodecs import png_decode

    layers = png_decode(path.read_bytes()).transpose(2, 0, 1)[:, ::-1]
    pixels = layers[:3].astype(np.float32)
    pixels[:, (layers[3:] == 0).any(axis=0)] = np.nan
    return _convert_16_bit_image(pixels)


def _convert_16_bit_image(pixels: np.ndarray) -> RasterImage:
    is_display = bool((pixels >= _MIN_DISPLAY_PEAK).any())
    return RasterImage(pixels / 65535 if is_display else pixels, is_linear=not is_display)


def _is_grey(image: Image.Image) -> bool:
    return image.mode.partition(";")[0] in _GREY_MODES


def _decode_with_pillow(file: Image.Image) -> RasterImage:
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image, np.float32)[None, ::-1]
        return (
            _convert_16_bit_image(pixels)
            if file.format == "PNG"
            else RasterImage(pixels, is_linear=True)
        )
    mode = "L" if _is_grey(image) else "RGB"
    if not image.has_transparency_data:
        return RasterImage(convert_8_bit_image(np.asarray(image.convert(mode))), is_linear=False)
    bands = convert_8_bit_image(np.asarray(image.convert(mode + "A")))
    return RasterImage(np.where(bands[-1] > 0, bands[:-1] * bands[-1], np.nan), is_linear=False)


def convert_8_bit_image(image: np.ndarray) -> np.ndarray:
    """Convert (height, width[, bands]) bytes, top row first, to `RasterImage.pixels`."""
    return _flip_and_scale(np.require(np.atleast_3d(image), requirements=["C", "W"]))


@compile_kernel
def _flip_and_scale(image: np.ndarray) -> np.ndarray:
    height, width, bands = image.shape
    levels = np.arange(256, dtype=np.float32) / np.float32(255)
    pixels = np.empty((bands, height, width), np.float32)
    for y in range(height):
        for band in range(bands):
            for x in range(width):
                pixels[band, height - 1 - y, x] = levels[image[y, x, band]]
    return pixels
