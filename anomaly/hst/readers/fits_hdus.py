"""Opening of FITS files, and description of their image HDUs."""

import errno
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from astropy.io import fits

from anomaly.errors import InputError
from anomaly.hst.readers.astrometry import PixelGrid, read_celestial_wcs
from anomaly.hst.readers.bands import find_known_band, read_header_bands, split_words
from anomaly.hst.readers.calibration import read_calibration
from anomaly.hst.readers.plane_roles import PlaneRole, infer_role, read_bad_bits, read_header_label
from anomaly.hst.readers.planes import (
    PixelEncoding,
    Plane,
    Texture,
    classify_texture,
    has_bands_last,
)
from anomaly.hst.readers.size_limits import SizeLimit

type ImageHdu = fits.PrimaryHDU | fits.ImageHDU | fits.CompImageHDU
_DTYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}
# No image compresses this well, so a header that implies it is corrupt.
_MAX_PIXELS_PER_BYTE = 10_000
_SYSTEM_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE, errno.EMFILE
_SAMPLED_ROWS = 16
_MAX_FULL_READ_PIXELS = 2**18  # only the sampled rows of a larger plane are read


class DamagedFileError(InputError):
    """A file that no setting would make readable."""


def is_system_error(error: Exception) -> bool:
    """Return whether `error` is a disk or network failure, for which no file may be skipped."""
    return isinstance(error, OSError) and error.errno in _SYSTEM_ERRNOS


@contextmanager
def translate_read_errors(path: Path, file_type: str = "FITS image") -> Iterator[None]:
    """Convert any exception from decoding `path` into a `DamagedFileError` that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # astropy's decompressors raise nothing narrower
        if is_system_error(error):
            raise
        reason = " ".join(str(error).split())[:120]
        raise DamagedFileError(
            f"{path} is not a readable {file_type} ({reason}). Replace it."
        ) from error


def suppress_warnings() -> "warnings.catch_warnings[None]":
    """Suppress astropy's header warnings. Enter this outside threads: the filter is global."""
    return warnings.catch_warnings(action="ignore")


def open_unscaled(path: Path) -> fits.HDUList:
    """Open a FITS file without applying BSCALE and BZERO; `Plane.encoding` applies them."""
    return fits.open(path, memmap=False, do_not_scale_image_data=True)


def read_fits_planes(
    name: str, path: Path, limit: SizeLimit, wcs_warnings: list[str]
) -> list[Plane]:
    """Describe each image HDU in `path`, and append a line to `wcs_warnings` for each bad WCS."""
    with translate_read_errors(path), open_unscaled(path) as hdus:
        _validate_file_size(hdus, path, limit)
        hdu_indices = [index for index, hdu in enumerate(hdus) if len(_get_image_shape(hdu)) > 1]
        labels = _get_labels([hdus[hdu_index].header for hdu_index in hdu_indices])
        planes = []
        for hdu_index, label in zip(hdu_indices, labels, strict=True):
            plane = _describe_hdu(name, path, hdus, hdu_index, label)
            if infer_role(split_words(label)) in (None, PlaneRole.SCIENCE):
                plane = plane._replace(texture=_sample_texture(hdus[hdu_index], plane))
                try:
                    wcs = None if plane.is_stack else read_celestial_wcs(hdus, hdu_index)
                    plane = plane._replace(grid=wcs and PixelGrid.from_wcs(wcs, *plane.size))
                except ValueError as error:
                    reason = " ".join(str(error).split())
                    wcs_warnings.append(
                        f"{plane.display_name} has no positions: its WCS is invalid ({reason})"
                    )
            planes.append(plane)
        return planes


def _get_image_shape(hdu: ImageHdu) -> tuple[int, ...]:
    """Return the shape without leading axes of length 1, or () if `hdu` has no pixels."""
    if not (hdu.is_image and all(hdu.shape)):
        return ()
    return (*(length for length in hdu.shape[:-2] if length > 1), *hdu.shape[-2:])


def _get_labels(headers: list[fits.Header]) -> list[str]:
    """Label each HDU. GALFIT writes a blank, data, model and residual, and names the last two."""
    objects = [str(header.get("OBJECT", "")).lower() for header in headers]
    if "model" in objects[1:] and "residual map" in objects:
        data_index = objects.index("model", 1) - 1
        return [
            "GALFIT data" if index == data_index else "GALFIT model"
            for index in range(len(headers))
        ]
    return [read_header_label(header) for header in headers]


def _describe_hdu(name: str, path: Path, hdus: fits.HDUList, hdu_index: int, label: str) -> Plane:
    hdu, primary = hdus[hdu_index], hdus[0].header
    header, file_info, words = hdu.header, hdu.fileinfo(), split_words(label)
    is_softened = (
        "BSOFTEN" in header and "BOFFSET" in header and infer_role(words) is not PlaneRole.FLAGS
    )
    encoding = PixelEncoding(
        *(float(header.get("BSCALE", 1)), float(header.get("BZERO", 0))),
        header.get("BLANK") if header["BITPIX"] > 0 else None,
        *(float(header[key]) if is_softened else 0.0 for key in ("BSOFTEN", "BOFFSET")),
    )
    plane = Plane(
        *(name, path, hdu_index, _get_image_shape(hdu), label, hdu.name.lower(), hdu.ver),
        bad_bits=read_bad_bits(header, primary),
        dtype=_DTYPES[header["BITPIX"]],
        offset=file_info["datLoc"],
        encoding=encoding,
        zipped=bool(file_info["file"].compression),
        tiled=isinstance(hdu, fits.CompImageHDU),
        calibration=read_calibration([header, primary]),
    )
    if (
        plane.tiled
        and np.prod(plane.shape, dtype=float) > _MAX_PIXELS_PER_BYTE * file_info["datSpan"]
    ):
        raise InputError(f"{path} is too small for the {hdu.shape} pixels it claims. Replace it.")
    if len(plane.shape) > 3:
        layer_count = plane.shape[-1 if has_bands_last(plane.shape) else -3]
        return plane._replace(bands=read_header_bands([header, primary], layer_count))
    if plane.layer_count == 1 and (band := _parse_band_from_label(words)):
        return plane._replace(bands=(band,))
    return plane._replace(bands=read_header_bands([header, primary], plane.layer_count))


def _parse_band_from_label(words: tuple[str, ...]) -> str:
    """Return the band in a label such as `NIR_Y_FLUX` or `CHANNEL_2`, but not in `J_1234`."""
    if len(words) == 2 and words[0] in ("band", "channel") and words[1].isdigit():
        return f"band{words[1]}"
    return "" if any(word.isdigit() for word in words) else find_known_band(words)


def _sample_texture(hdu: ImageHdu, plane: Plane) -> Texture:
    if has_bands_last(plane.shape) or plane.is_stack:
        return Texture.NOISY
    rows = np.unique(np.linspace(0, plane.size[0] - 1, _SAMPLED_ROWS + 2).astype(int)[1:-1])
    first_layer = (0,) * (len(hdu.shape) - 2)
    if np.prod(plane.shape) <= _MAX_FULL_READ_PIXELS:
        stored = hdu.data[first_layer][rows]
        del hdu.data  # a file may hold thousands of HDUs
    else:
        stored = np.array([hdu.section[(*first_layer, row)] for row in rows.tolist()])
    return classify_texture(plane.encoding.decode(stored))


def _validate_file_size(hdus: fits.HDUList, path: Path, limit: SizeLimit) -> None:
    """Reject a file whose image exceeds `limit`, or that is shorter than its headers declare."""
    for hdu in hdus:
        if len(shape := _get_image_shape(hdu)) > 1:
            limit.validate_shape(path, *(shape[-3:-1] if has_bands_last(shape) else shape[-2:]))
    stream = hdus[0].fileinfo()["file"]
    stream.seek(0, os.SEEK_END)
    length = stream.tell()
    for hdu in hdus:
        file_info = hdu.fileinfo()
        end = file_info["datLoc"] + file_info["datSpan"]
        # Some writers leave out the padding of the last block.
        if (
            end - 2879 if isinstance(hdu, fits.CompImageHDU) else file_info["datLoc"] + hdu.size
        ) > length:
            raise InputError(
                f"{path} is truncated, or its header is wrong: it holds {length:,} bytes "
                f"of the {end:,} claimed. Download it again."
            )
    if end < length:
        stream.seek(end)
        if stream.read(8) == b"XTENSION":
            raise InputError(f"{path} is truncated inside a header. Download it again.")
