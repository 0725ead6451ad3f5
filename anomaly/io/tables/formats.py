"""Reading of tables, with the format detected from the file's content."""

import io
import json
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import pandas as pd
from astropy.io import votable
from astropy.io.registry import identify_format
from astropy.table import Table
from astropy.utils.data import get_readable_fileobj

from anomaly.errors import InputError
from anomaly.io.files import to_absolute_path
from anomaly.io.tables import column_names
from anomaly.io.tables.fits import convert_astropy_table, read_fits
from anomaly.io.tables.text import format_cells, parse_cells, read_delimited

# Each of these readers rejects text that lacks the format's header.
SELF_DESCRIBING_FORMATS = ("ascii.ecsv", "ascii.ipac", "ascii.sextractor", "ascii.mrt")


def read_table(path: str | Path) -> pd.DataFrame:
    """Read delimited text, ECSV, IPAC, MRT, Source Extractor, FITS, VOTable or Parquet.

    Returns:
        The table, with any stated units in `attrs["units"]`. The columns `id`, `file`, `name`,
        `note` and `class` are strings, with "" for a blank.

    Raises:
        InputError: If the file cannot be read or parsed.
    """
    table = _read_any_format(to_absolute_path(path))
    if "delimiter" in table.attrs:
        return parse_cells(table)
    for name in column_names.find_columns(table, column_names.TEXT):
        table[name] = table[name].astype("string").fillna("").astype(str)
    return table


def read_cells(path: str | Path) -> pd.DataFrame:
    """Read a table with each cell as its CSV text, so that it can be written back unchanged."""
    table = _read_any_format(to_absolute_path(path))
    return table if "delimiter" in table.attrs else format_cells(table)


def _read_any_format(path: Path) -> pd.DataFrame:
    """Return string cells for a delimited file, and the declared types for other formats."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as raw_file,
            get_readable_fileobj(raw_file, encoding="binary") as file,
        ):
            formats = identify_format("read", Table, str(path), file, [file], {})
            if "fits" in formats:
                return read_fits(path)
            if "parquet" in formats:
                return _read_parquet(path)
            content = file.read()
            if "votable" in formats:
                return _read_votable(content, path)
            text = _decode_text(content, path)
            if "ascii.ecsv" in formats:
                return _parse_with_astropy(text.splitlines(), path, "ascii.ecsv", guess=False)
            return _read_text(text, path)
    except (OSError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {reason}. Check the path and file.") from error


def _parse_with_astropy(
    content: object, path: Path, format_name: str, **options: object
) -> pd.DataFrame:
    try:
        return convert_astropy_table(Table.read(content, format=format_name, **options))
    except (ValueError, TypeError, LookupError) as error:
        raise _create_format_error(path, format_name, error) from error


def _read_votable(content: bytes, path: Path) -> pd.DataFrame:
    """Read the first table, with the frame of the COOSYS that each column refers to."""
    try:
        document = votable.parse(io.BytesIO(content), verify="ignore")
        first_table = document.get_first_table()
        table = convert_astropy_table(first_table.to_table(use_names_over_ids=True))
    except (ValueError, TypeError, LookupError) as error:
        raise _create_format_error(path, "votable", error) from error
    systems = {
        system.ID: (system.system or "", system.equinox or "") for system in document.iter_coosys()
    }
    table.attrs["frames"] |= {
        f.name: systems[f.ref] for f in first_table.fields if f.ref in systems
    }
    if len(systems) == 1:
        table.attrs["frames"][""] = next(iter(systems.values()))
    return table


def _read_parquet(path: Path) -> pd.DataFrame:
    """Read the scalar columns only, which excludes embedded images."""
    from pyarrow import ArrowException, parquet, types

    scalar_type_tests = (
        types.is_primitive,
        types.is_string,
        types.is_large_string,
        types.is_dictionary,
    )
    try:
        with parquet.ParquetFile(path) as file:
            scalar_columns = [
                f.name for f in file.schema_arrow if any(test(f.type) for test in scalar_type_tests)
            ]
            arrow_table, row_count = file.read(scalar_columns), file.metadata.num_rows
    except ArrowException as error:
        raise _create_format_error(path, "parquet", error) from error
    columns = {
        name: arrow_table[name].to_pandas(integer_object_nulls=True) for name in scalar_columns
    }
    table = pd.DataFrame(columns, range(row_count))
    nullable_columns = table[[name for name in scalar_columns if table[name].dtype == object]]
    return table.assign(**nullable_columns.convert_dtypes())


def _create_format_error(path: Path, format_name: str, error: Exception) -> InputError:
    reason = str(error).partition("\n")[0]
    return InputError(f"{path} is not valid as {format_name}: {reason}. Save it again.")


def _decode_text(content: bytes, path: Path) -> str:
    if zipfile.is_zipfile(io.BytesIO(content)):
        raise InputError(f"{path} is a workbook or an archive. Save the table as CSV.")
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, -16 or -32, BOM or none
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    if not text.strip():
        raise InputError(f"{path} is empty. Give a table with a row of column names.")
    return text


def _read_text(text: str, path: Path) -> pd.DataFrame:
    lines = text.splitlines()
    for format_name in SELF_DESCRIBING_FORMATS:
        with suppress(InputError):
            table = _parse_with_astropy(lines, path, format_name, guess=False)
            # A comment such as "# 1 March" parses as a Source Extractor header. The real
            # header is then read as a row, so no column is numeric.
            if format_name == "ascii.ecsv" or table.select_dtypes("number").size:
                return table
    return read_delimited(text, path)
