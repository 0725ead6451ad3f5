"""FITS tables. Their text must be ASCII, so other characters are percent-encoded, as in a URL."""

import io
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
import pandas as pd
from astropy.io import fits
from astropy.table import MaskedColumn, Table, vstack
from astropy.utils.exceptions import AstropyWarning

from anomaly.errors import InputError
from anomaly.geometry import POSITION_COLUMNS
from anomaly.io.files import write_atomically
from anomaly.io.tables.celestial_frames import read_frame_keywords

_CHUNK_ROWS, _FITS_BLOCK_BYTES = 50_000, 2880
ENCODED_KEYWORD = "PCTENC"
INTEGER_NULL = np.iinfo(np.int64).min
# The characters to encode. A percent sign is encoded only if it looks like an escape.
NOT_KEPT_BY_FITS = re.compile(r"[^ -~]|%(?=[0-9A-Fa-f]{2})| \Z")


def write_fits(
    frame: pd.DataFrame, path: str | Path, header: Mapping[str, object] | None = None
) -> None:
    """Write `frame` atomically to `path` as one binary table, with the keywords in `header`."""
    table = Table(
        {_percent_encode(str(name)): _to_fits_column(frame[name]) for name in frame.columns},
        copy=False,
    )
    for name in {*POSITION_COLUMNS} & {*table.colnames}:
        table[name].unit = "deg"
    table.meta[ENCODED_KEYWORD] = True
    for key, value in (header or {}).items():
        keyword = key if len(key) <= 8 else f"HIERARCH {key}"
        table.meta[keyword] = _percent_encode(value) if isinstance(value, str) else value
    with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
        # Astropy makes several copies of what it writes, so rows are written in chunks.
        for start in range(0, max(len(table), 1), _CHUNK_ROWS):
            hdu = fits.table_to_hdu(table[start : start + _CHUNK_ROWS], character_as_bytes=True)
            hdu.writeto(buffer := io.BytesIO())
            size = hdu.header["NAXIS1"] * hdu.header["NAXIS2"]
            end = buffer.getbuffer().nbytes - -size % _FITS_BLOCK_BYTES
            if not start:
                hdu.header["NAXIS2"] = len(table)
                file.write(
                    buffer.getbuffer()[:_FITS_BLOCK_BYTES].tobytes()
                    + hdu.header.tostring().encode()
                )
            file.write(buffer.getbuffer()[end - size : end])
        file.write(bytes(-file.tell() % _FITS_BLOCK_BYTES))


def _percent_encode(text: str) -> str:
    return NOT_KEPT_BY_FITS.sub(lambda match: quote(match[0], errors="surrogateescape"), text)


def _percent_decode(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def _to_fits_column(column: pd.Series) -> np.ndarray:
    """Convert `column` to a FITS type. Missing integers get a value that no row uses."""
    if column.dtype.kind in "iu":
        values = column.to_numpy(getattr(column.dtype, "numpy_dtype", None), na_value=0)
        if values.dtype == np.int8:  # astropy would write these as booleans
            values = values.astype(np.int16)
        if not column.hasnans:
            return values
        if values.max() <= np.iinfo(np.int64).max and values.min() > INTEGER_NULL:
            return MaskedColumn(
                values.astype(np.int64), mask=column.isna(), fill_value=INTEGER_NULL
            )
    elif column.dtype.kind == "f":
        return column.to_numpy(f"f{max(column.dtype.itemsize, 4)}", na_value=np.nan)
    elif column.dtype.kind == "b" and not column.hasnans:
        return column.to_numpy(bool)
    starts = range(0, max(len(column), 1), _CHUNK_ROWS)
    return np.concatenate(
        [_to_ascii_array(column.iloc[start : start + _CHUNK_ROWS]) for start in starts]
    )


def _to_ascii_array(column: pd.Series) -> np.ndarray:
    texts = list(map(str, column.to_numpy(object, na_value="")))
    joined = "".join(texts)
    if " " in joined or NOT_KEPT_BY_FITS.search(joined):
        texts = [_percent_encode(text) for text in texts]
    return np.array(texts, "S")


def read_fits(path: str | Path) -> pd.DataFrame:
    """Read the first table in a FITS file, with its keywords in `attrs["header"]`.

    Raises:
        InputError: If the file is damaged or has no table.
    """
    try:
        with (
            warnings.catch_warnings(action="ignore", category=AstropyWarning),
            fits.open(Path(path), memmap=False) as hdus,
        ):
            table_types = fits.BinTableHDU | fits.TableHDU
            # Source Extractor's LDAC files keep each image's header and sources in two tables.
            table_hdus = [hdu for hdu in hdus if hdu.name == "LDAC_OBJECTS"]
            table_hdus = table_hdus or [hdu for hdu in hdus if isinstance(hdu, table_types)][:1]
            if not table_hdus:
                raise InputError(f"{path} holds no table. Give a catalogue, not an image.")
            astropy_table = vstack(
                [Table.read(hdu, unit_parse_strict="silent") for hdu in table_hdus]
            )
            primary_frame = read_frame_keywords(hdus[0].header)
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(f"{path} is not a valid FITS table ({error}). Check the file.") from error
    table, header = convert_astropy_table(astropy_table), dict(astropy_table.meta)
    if primary_frame:
        table.attrs["frames"].setdefault("", primary_frame)
    if header.pop(ENCODED_KEYWORD, False):
        for name in table.select_dtypes(exclude=["number", "bool"]):
            if "%" in "".join(table[name].tolist()):
                table[name] = pd.Series(map(_percent_decode, table[name]), dtype=str)
        table = table.rename(columns=_percent_decode)
        header = {k: _percent_decode(v) if isinstance(v, str) else v for k, v in header.items()}
    table.attrs["header"] = header
    return table


def convert_astropy_table(table: Table) -> pd.DataFrame:
    """Return the scalar columns of `table` as a data frame.

    Its `attrs` holds `units`, `ucds` and celestial `frames`, by column. In `frames`, the key ""
    applies to all columns.
    """
    frames = (
        {"": header_frame}
        if (header_frame := read_frame_keywords(_get_header_keywords(table)))
        else {}
    )
    ucds = {
        name: (table[name].info.meta or {}).get("ucd") or table.meta.get(f"TUCD{column_number}")
        for column_number, name in enumerate(table.colnames, 1)
    }
    for name in [name for name in table.colnames if hasattr(table[name], "icrs")]:  # a SkyCoord
        position = table[name].icrs
        table.remove_column(name)
        for axis in ("ra", "dec"):
            column = f"{name}.{axis}"
            table[column] = getattr(position, axis).deg
            ucds[column], frames[column] = f"pos.eq.{axis}", ("icrs", "")
    scalar_columns = [name for name in table.colnames if table[name].ndim == 1]
    frame = table[scalar_columns].to_pandas(index=False) if scalar_columns else pd.DataFrame()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        cells = frame[name].to_numpy(object, na_value="")
        texts = (c.decode(errors="replace") if isinstance(c, bytes) else str(c) for c in cells)
        frame[name] = pd.Series([text.rstrip(" ") for text in texts], dtype=str)
    units = {name: getattr(table[name], "unit", None) for name in scalar_columns}
    frame.attrs["units"] = {name: str(unit) for name, unit in units.items() if unit is not None}
    frame.attrs |= {"ucds": {name: ucd for name, ucd in ucds.items() if ucd}, "frames": frames}
    return frame


def _get_header_keywords(table: Table) -> dict[str, object]:
    """Return the header of `table`. Astropy nests that of an IPAC table under `keywords`."""
    nested = table.meta.get("keywords")
    entries = nested.items() if isinstance(nested, dict) else ()
    return dict(table.meta) | {
        key: entry.get("value") for key, entry in entries if isinstance(entry, dict)
    }
