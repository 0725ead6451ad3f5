"""Reads full-sky and partial HEALPix FITS files in either ordering."""

import logging
import re
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import healpy as hp
import numpy as np
from astropy.io import fits

from anomaly.errors import InputError
from anomaly.sky.maps.frequencies import Frequency, read_header_frequency
from anomaly.sky.maps.indexed_map import IndexedMap
from anomaly.sky.maps.ordering import is_ordering_mislabelled

log = logging.getLogger(__name__)

MAX_NSIDE = 8192
# A change of unit or precision alters sentinel values, but their magnitude remains extreme.
# Column densities, up to 1e28 per square metre, are valid data.
_MIN_VALUE, _MAX_VALUE = 1e-9 * hp.UNSEEN, 1e29
_INDEX_COLUMN = re.compile(
    r"(HPX|HEALPIX|HP|I)?_?(PIX|PIXEL|INDEX|IDX)(_?(ID|NUM|INDEX))?|HPX|HEALPIX"
)
# Columns of coordinates, weights, errors or flags.
_AUXILIARY_COLUMN = re.compile(
    r"(G|E|GAL_?)?(LON|LAT)|RA|DEC?|(RA|DEC?)_?J?2000|L|B|THETA|PHI|CHANNEL|N_?OBS|"
    r"(.*_)?(HITS?|WEIGHTS?|COV|I?VAR(IANCE)?|ERR(OR)?|SIGMA|RMS|FLAGS?)"
)
_FRAME_KEYWORDS = {
    "galactic": ("G", "GAL", "GALACTIC"),
    "icrs": ("C", "Q", "CEL", "CELESTIAL", "EQ", "EQU", "EQUATORIAL", "ICRS", "FK5", "J2000"),
    "ecliptic": ("E", "ECL", "ECLIPTIC"),
}


@dataclass(frozen=True)
class MapFile:
    """The header information of one column in a HEALPix table."""

    path: Path
    hdu: int
    column: int
    index_column: int | None  # partial maps list their pixels
    nside: int
    nested: bool
    frame: str
    unit: str
    frequency: Frequency | None
    bad_value: float
    polarisation: tuple[int, ...] = ()  # the columns of Q and U, if it has them
    iau: bool = False  # U has the IAU's sign, the opposite of HEALPix's
    beam_arcmin: float | None = None  # FWHM, from data.beams_arcmin
    is_cmb_mission: bool = False  # TELESCOP is Planck or WMAP, whose kelvin is thermodynamic
    is_frame_assumed: bool = False  # neither the header nor data.frame states it
    is_ordering_overridden: bool = False  # by data.ordering, which disables its validation
    needs_validation: bool = True  # see `validate_maps` of `SkyData`


def read_map_header(
    path: Path,
    column: str | int | None = None,
    frame: str | None = None,
    ordering: str | None = None,
) -> MapFile:
    """Validate and parse a file's header.

    Args:
        path: The HEALPix FITS file.
        column: The column's name or index. None selects the first that is a sky map.
        frame: The frame if the header states none. None assumes Galactic.
        ordering: "ring" or "nested", to override the header's ORDERING.

    Raises:
        InputError: The file is not a complete HEALPix map, or lacks `column`.
    """
    is_ordering_overridden = ordering is not None
    with _open_fits(path) as hdus:
        tables = [i for i, hdu in enumerate(hdus) if isinstance(hdu, fits.BinTableHDU)]
        keywords = {"NSIDE", "PIXTYPE", "ORDERING"}
        hdu_index = next((i for i in tables if keywords & set(hdus[i].header)), None)
        if hdu_index is None:
            raise InputError(
                f"{path} is not a HEALPix map: it has no table with NSIDE and ORDERING. "
                "Remove it from data.maps, or for a flat image use data=mosaic."
            )
        table = hdus[hdu_index]
        header = hdus[0].header.copy()
        header.update(table.header)
        ordering = (ordering or _get_keyword_text(header, "ORDERING")).upper()
        if ordering not in ("RING", "NEST", "NESTED"):
            raise InputError(
                f"{path}: ORDERING is '{ordering}'. Set data.ordering to ring or nested."
            )
        names = [name.upper() for name in table.columns.names]
        scheme = _get_keyword_text(header, "INDXSCHM").upper()
        if scheme not in ("", "IMPLICIT", "EXPLICIT"):
            raise InputError(f"{path}: INDXSCHM is '{scheme}'. Save it as IMPLICIT or EXPLICIT.")
        is_partial = scheme == "EXPLICIT" or bool(_INDEX_COLUMN.fullmatch(names[0]))
        column_index = _select_column(path, names, column, first_index=int(is_partial))
        value_count = header["NAXIS2"] * table.columns[column_index].format.repeat
        nside = _parse_nside(
            path, header, value_count, is_partial=is_partial, nested=ordering != "RING"
        )
        file = table.fileinfo()
        if not file["file"].compression and path.stat().st_size < file["datLoc"] + table.size:
            raise InputError(f"{path} is truncated. Copy or download it again.")
        frame_keyword = (
            _get_keyword_text(header, "COORDSYS") or _get_keyword_text(header, "COORD")
        ).upper()
        return MapFile(
            path=path,
            hdu=hdu_index,
            column=column_index,
            index_column=0 if is_partial else None,
            nside=nside,
            nested=ordering != "RING",
            frame=_parse_frame(path, frame_keyword, frame),
            unit=(table.columns[column_index].unit or _get_keyword_text(header, "BUNIT")).strip(),
            frequency=read_header_frequency(header),
            bad_value=float(header.get("BAD_DATA", hp.UNSEEN)),
            polarisation=_find_polarisation_columns(names),
            iau=_get_keyword_text(header, "POLCCONV").upper() == "IAU",
            is_cmb_mission=_get_keyword_text(header, "TELESCOP").upper() in ("PLANCK", "WMAP"),
            is_frame_assumed=not (frame_keyword or frame),
            is_ordering_overridden=is_ordering_overridden,
        )


def read_values(file: MapFile) -> np.ndarray:
    """Read the full-sky float32 map in RING order and the file's frame, NaN where missing."""
    pixels, values = _read_column(file, file.column)
    if pixels is not None:
        full_sky = np.full(hp.nside2npix(file.nside), np.nan, np.float32)
        full_sky[pixels] = values
        values = full_sky
    return hp.reorder(values, n2r=True) if file.nested else values


def read_pixels(file: MapFile, column: int) -> tuple[np.ndarray, np.ndarray]:
    """Read the file's ascending NESTED pixel indices, and `column`'s values, NaN where missing."""
    pixels, values = _read_column(file, column)
    if pixels is None:
        values = values if file.nested else hp.reorder(values, r2n=True)
        return np.arange(len(values), dtype=np.int32), values
    pixels = pixels if file.nested else hp.ring2nest(file.nside, pixels)
    order = np.argsort(pixels)
    return pixels[order].astype(np.int32), values[order]


def _read_column(file: MapFile, column: int) -> tuple[np.ndarray | None, np.ndarray]:
    """Return a partial map's ascending pixel indices, and float32 values in the file's ordering."""
    with _open_fits(file.path) as hdus, np.errstate(over="ignore"):
        table = hdus[file.hdu]
        stored = table.data.field(column).ravel()
        values = stored.astype(np.float32)
        if table.columns[column].null is not None:
            values[stored == table.columns[column].null] = np.nan
        values[~((values > _MIN_VALUE) & (values < _MAX_VALUE)) | (values == file.bad_value)] = (
            np.nan
        )
        pixels = None
        if file.index_column is not None:
            pixels = table.data.field(file.index_column).ravel().astype(np.int64)
    if pixels is not None:
        if len(pixels) != len(values) or ((pixels < 0) | (pixels >= 12 * file.nside**2)).any():
            raise InputError(
                f"{file.path}: its pixel indices are out of range for NSIDE={file.nside}."
            )
        pixels, first_rows = np.unique(pixels, return_index=True)
        values = values[first_rows]
    if column == file.column and file.needs_validation and not file.is_ordering_overridden:
        _validate_ordering(IndexedMap(file.nside, file.nested, pixels, values), file.path)
    return pixels, values


def _validate_ordering(sky: IndexedMap, path: Path) -> None:
    if is_ordering_mislabelled(sky):
        declared, other = ("NESTED", "RING") if sky.nested else ("RING", "NESTED")
        raise InputError(
            f"{path} has ORDERING={declared}, but its pixels appear to be in {other} ordering, in "
            f"which neighbours are more alike. Set ORDERING={other} in its header. For data.maps, "
            f"data.ordering={other.lower()} or data.ordering={declared.lower()} also decides it."
        )


def validate_frames(files: Collection[MapFile]) -> None:
    """Reject a file without a frame if another is not Galactic, since either could apply."""
    assumed = [file for file in files if file.is_frame_assumed]
    non_galactic = [file for file in files if file.frame != "galactic"]
    if assumed and non_galactic:
        raise InputError(
            f"{assumed[0].path} has no COORDSYS, and {non_galactic[0].path} is in the "
            f"{non_galactic[0].frame} frame, so its frame is ambiguous. Add COORDSYS to its "
            f"header, or set data.frame={non_galactic[0].frame} or data.frame=galactic."
        )


def create_no_valid_pixel_error(
    files: Mapping[str, MapFile], galactic_cut_deg: float
) -> InputError:
    return InputError(
        f"No pixel of {', '.join(file.path.name for file in files.values())} is valid in every "
        f"band and outside data.galactic_cut_deg={galactic_cut_deg}, data.mask and data.exclude. "
        "Reduce the cut, or use maps that overlap."
    )


@contextmanager
def _open_fits(path: Path) -> Iterator[fits.HDUList]:
    try:
        with warnings.catch_warnings(action="ignore"), fits.open(path) as hdus:
            yield hdus
    except (OSError, EOFError, TypeError, ValueError, zlib.error, fits.VerifyError) as error:
        raise InputError(
            f"{path} is not a complete FITS file ({error}). Copy or download it again."
        ) from error


def _get_keyword_text(header: fits.Header, keyword: str) -> str:
    return str(header.get(keyword) or "").strip()


def _select_column(path: Path, names: list[str], column: str | int | None, first_index: int) -> int:
    if isinstance(column, str) and column.upper() in names:
        return names.index(column.upper())
    if isinstance(column, int) and 0 <= column < len(names) - first_index:
        return first_index + column
    if column is None:
        map_indices = [
            n for n in range(first_index, len(names)) if not _AUXILIARY_COLUMN.fullmatch(names[n])
        ]
        if not map_indices and len(names) > first_index + 1:
            raise InputError(
                f"{path}: none of {', '.join(names)} is recognised as a sky map. Set data.column."
            )
        if len(names) > first_index + 1:
            log.info(
                "%s: using column %s of %s.", path.name, names[map_indices[0]], ", ".join(names)
            )
        if len(names) > first_index:
            return map_indices[0] if map_indices else first_index
    raise InputError(f"{path} has no data.column={column}. It has {', '.join(names)}.")


def _find_polarisation_columns(names: list[str]) -> tuple[int, ...]:
    patterns = (rf"(STOKES[ _-]?)?{letter}([ _-]?(STOKES|POLARI[SZ]ATION|POL))?" for letter in "QU")
    matches = [[n for n, name in enumerate(names) if re.fullmatch(p, name)] for p in patterns]
    return tuple(columns[0] for columns in matches) if all(matches) else ()


def _parse_nside(
    path: Path, header: fits.Header, value_count: int, *, is_partial: bool, nested: bool
) -> int:
    nside = int(float(header.get("NSIDE", 0 if is_partial else (value_count / 12) ** 0.5)))
    if not 1 <= nside <= MAX_NSIDE or not hp.isnsideok(nside, nest=nested):
        raise InputError(
            f"{path}: NSIDE={nside} is not supported. Use a power of two up to {MAX_NSIDE}."
        )
    if value_count > 12 * nside**2 or (not is_partial and value_count < 12 * nside**2):
        raise InputError(
            f"{path} is truncated or mislabelled: NSIDE={nside} has {12 * nside**2:,} pixels, "
            f"but it holds {value_count:,}. Copy or download it again."
        )
    return nside


def _parse_frame(path: Path, keyword: str, fallback: str | None) -> str:
    for frame, keywords in _FRAME_KEYWORDS.items():
        if keyword in keywords:
            return frame
    if keyword and not fallback:
        raise InputError(f"{path}: COORDSYS='{keyword}' is unknown. Set data.frame.")
    if not fallback:
        log.info("%s has no COORDSYS: assuming Galactic (see data.frame).", path.name)
    return fallback or "galactic"
