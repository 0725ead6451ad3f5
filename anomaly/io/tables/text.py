"""Reading and writing of delimited text, including the variants that spreadsheets save."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from astropy.units import Unit, UnrecognizedUnit

from anomaly.errors import InputError
from anomaly.io.files import write_text
from anomaly.io.tables import column_names

log = logging.getLogger(__name__)

DELIMITERS = ",;\t| "
HEADER_SEARCH_LINES = 30
MARKDOWN_FENCE = "```"
MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "--", "---"]
INTEGER = r"[+-]?[0-9]+"
NUMBER = r"(?i)[+-]?(?:(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:e[+-]?[0-9]+)?|inf)"
NEGATIVE = r"-[0-9]+(?:[.,][0-9]+)?(?:[eE][+-]?[0-9]+)?"
# Names that would not survive as floats: an id of 16 digits or more, or a plate such as 12E3.
NUMERIC_IDENTIFIER = r"[+-]?[0-9]{16,}|[0-9]{2,}[eE][0-9]+"
THOUSANDS = r"[+-]?[1-9][0-9]{0,2},[0-9]{3}"

# Text that a spreadsheet would evaluate, or that the reader would trim or treat as a comment, gets
# a leading apostrophe. The pattern skips existing ones, so that the escaping is reversible.
NEEDS_APOSTROPHE = re.compile(r"'*[=+\-@#\s]|.*\s\Z", re.DOTALL)


def write_csv(frame: pd.DataFrame, path: str | Path) -> None:
    """Write `frame` atomically to `path`, with text escaped so that it cannot run as a formula."""
    write_cells(_escape_text_columns(frame), path)


def write_cells(cells: pd.DataFrame, path: str | Path, remarks: Sequence[str] = ()) -> str:
    """Write `cells` verbatim to `path`, below the comment lines `remarks`; return the text."""
    cells = cells.rename(columns=escape_cell)
    text = cells.to_csv(index=False, lineterminator="\n")
    comments = (line if _is_comment(line) else f"# {line}" for line in remarks)
    text = "".join(f"{line}\n" for line in comments) + text
    write_text(Path(path), text)
    return text


def escape_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that matches `NEEDS_APOSTROPHE`, except a negative number."""
    needs_escape = isinstance(value, str) and NEEDS_APOSTROPHE.match(value)
    return f"'{value}" if needs_escape and not re.fullmatch(NEGATIVE, value) else value


def unescape_cell(cell: str) -> str:
    """Invert `escape_cell`. A cell that is not escaped is stripped of whitespace."""
    is_escaped = cell.startswith("'") and NEEDS_APOSTROPHE.match(cell[1:])
    return cell[1:] if is_escaped else cell.strip()


def _escape_text_columns(frame: pd.DataFrame) -> pd.DataFrame:
    escaped = frame.copy(deep=False)
    for name in escaped.select_dtypes(exclude=["number", "bool"]):
        escaped[name] = escaped[name].astype(object).map(escape_cell)
    return escaped


def format_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Return the text that `write_csv` would write in each cell of `table`."""
    return _escape_text_columns(table).astype("string").fillna("").astype(object)


def parse_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Convert each column of the strings `cells` to numbers, booleans or unescaped text."""
    delimiter = cells.attrs.get("delimiter", ",")
    table = pd.DataFrame({name: _infer_column_type(cells[name], name, delimiter) for name in cells})
    table.attrs = {name: cells.attrs.get(name, {}) for name in ("units", "ucds", "frames")}
    return table


def read_delimited(text: str, source: Path) -> pd.DataFrame:
    """Split `text` into a table of unparsed strings, detecting its header and delimiter.

    Returns:
        The table. Its `attrs` holds the `delimiter`, the `units` if a row states them, and the
        title and comment lines as `remarks`.

    Raises:
        InputError: If the header or a row is invalid. The message names the file `source`.
    """
    lines = io.StringIO(text, newline="").readlines()
    start, delimiter = _find_header(lines, source)
    lines[start] = lines[start].lstrip(" ").lstrip("#")
    remarks = [line for line in lines[:start] if line.replace(delimiter, "").strip()]
    (_, header), *records = _read_records(lines, start, delimiter, source, remarks)
    rows = [
        _fit_to_header(cells, header, delimiter, f"{source}, line {line}")
        for line, cells in records
        if cells != header
    ]
    header = [unescape_cell(name) for name in header]
    units: dict[str, str] = {}
    # VizieR puts a row of units and a row of dashes below the names.
    is_above_rule = len(rows) > 1 and _is_rule(rows[1]) and not any(map(_is_numeric, rows[0]))
    rows = [
        cells for index, cells in enumerate(rows) if index > is_above_rule or not _is_rule(cells)
    ]
    if rows and (is_above_rule or _is_units_row(rows[0], header, rows[1:HEADER_SEARCH_LINES])):
        units = {name: unit.strip(" []()") for name, unit in zip(header, rows.pop(0), strict=True)}

    columns = {}
    for index, name in enumerate(header):
        column = pd.Series([cells[index] for cells in rows], dtype=object)
        if name in columns:
            raise InputError(f"{source} has two columns named {name!r}. Rename one.")
        if name or "".join(column).strip():
            columns[name or f"column_{index + 1}"] = column
    table = pd.DataFrame(columns)
    table.attrs = {"delimiter": delimiter, "units": units, "remarks": [*map(str.rstrip, remarks)]}
    return table


def _is_rule(cells: list[str]) -> bool:
    return all(re.fullmatch(r"\s*-+\s*", cell) for cell in cells)


def _is_numeric(cell: str) -> bool:
    """Return whether a cell starts like a number or a sexagesimal angle."""
    return bool(re.match(r"\s*[+−-]?\.?[0-9]", cell))


def _is_units_row(cells: list[str], header: list[str], rows: list[list[str]]) -> bool:
    """Return whether `cells` has no numbers, and has units above the numbers in `rows`."""
    if any(re.fullmatch(NUMBER, cell.strip()) for cell in cells):
        return False
    if all(re.fullmatch(r"[\s–—-]*", cell) for cell in cells):  # no column has a unit
        return True
    units, has_name = [], False
    for index, (name, cell) in enumerate(zip(header, cells, strict=True)):
        below = [row[index] for row in rows if row[index].strip().lower() not in MISSING]
        if cell.strip().lower() in MISSING:
            continue
        if column_names.TEXT.fullmatch(column_names.normalize_name(name)):
            has_name = True
        elif column_names.OUTLIER.fullmatch(column_names.normalize_name(name)) or re.match(
            r"\W*[0-9]+[:hd° ]", cell
        ):
            return False
        elif all(map(_is_numeric, below)) and (below or column_names.is_known(name)):
            units.append(cell)
    if any(map(column_names.parse_angle_unit, units)):
        return True
    return not has_name and bool(units) and all(map(_is_unit, units))


def _is_unit(cell: str) -> bool:
    unit = Unit(cell.strip(" []()"), parse_strict="silent")
    return not isinstance(unit, UnrecognizedUnit) or bool(
        column_names.BRACKETS.fullmatch(cell.strip())
    )


def _split_lines(lines: Iterable[str], delimiter: str, *, strict: bool) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _is_comment(line: str) -> bool:
    return line.lstrip(" ").startswith("#")


def _find_header(lines: list[str], source: Path) -> tuple[int, str]:
    """Return the line index and the delimiter that look most like a row of column names."""
    nonblank_lines = [index for index, line in enumerate(lines) if line.strip()]
    body = [index for index in nonblank_lines if not _is_comment(lines[index])][
        :HEADER_SEARCH_LINES
    ]
    # numpy and TOPCAT write the names as a comment, above the first row.
    comments = [index for index in nonblank_lines if not body or index < body[0]]

    def split_line(index: int, delimiter: str) -> list[str]:
        line = lines[index].lstrip(" ").lstrip("#")[: csv.field_size_limit()]
        return [cell.strip() for cell in next(_split_lines([line], delimiter, strict=False), [])]

    scores = {}
    for index in comments + body:
        next_index = next((later for later in body if later > index), index)
        for delimiter in DELIMITERS:
            row = split_line(index, delimiter)
            known_count = sum(map(column_names.is_known, set(row)))
            matches_next_row = len(row) == len(split_line(next_index, delimiter)) > 1
            has_numbers = any(re.fullmatch(NUMBER, cell) for cell in row)
            could_be_prose = delimiter == " " or index in comments
            if (has_numbers and known_count < 2) or (index in comments and not matches_next_row):
                continue
            if known_count or len(row) > 1:
                trusted_count = known_count if matches_next_row or not could_be_prose else 0
                name_count = sum(map(bool, row))
                scores[index, delimiter] = (
                    trusted_count,
                    matches_next_row,
                    known_count,
                    index in body,
                    name_count,
                    -index,
                )
    if not scores:
        raise InputError(f"{source} has no row of column names. Add one, such as: id,ra,dec")
    return max(scores, key=lambda choice: scores[choice])


def _read_records(
    lines: list[str], start: int, delimiter: str, source: Path, remarks: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each non-blank row. Append comments to `remarks`."""
    line_number, comment_count, between_records = start, 0, True

    def skip_comments() -> Iterator[str]:
        nonlocal line_number, comment_count, between_records
        for line in lines[start:]:
            line_number += 1
            if between_records and _is_comment(line):
                comment_count += 1
                remarks.append(line)
            else:
                between_records = False
                yield line

    try:
        for cells in _split_lines(skip_comments(), delimiter, strict=True):
            between_records = True
            if "".join(cells).strip() not in ("", MARKDOWN_FENCE):
                yield line_number, cells
    except csv.Error as error:
        raise InputError(f"{source}, line {line_number}: {error}. Check its quotes.") from error
    if comment_count:
        log.info("%s: skipped %d lines that start with # below the header", source, comment_count)


def _fit_to_header(cells: list[str], header: list[str], delimiter: str, location: str) -> list[str]:
    """Pad or trim blank cells to the length of `header`, and reject any other mismatch."""
    missing_count = len(header) - len(cells)
    if "".join(cells[len(header) :]).strip() or (missing_count and delimiter == " "):
        raise InputError(
            f"{location} has {len(cells)} values for {len(header)} columns. "
            f"Fill any gaps, and quote the values that contain {delimiter!r}."
        )
    return cells[: len(header)] + [""] * missing_count


def _infer_column_type(cells: pd.Series, name: str, delimiter: str) -> pd.Series:
    """Convert `cells` to numbers or booleans if every cell is unambiguously one, else to text."""
    text = cells.map(unescape_cell).astype(str)
    if column_names.TEXT.fullmatch(column_names.normalize_name(name)):
        return text
    stripped = cells.str.strip().str.replace("−", "-")
    values = stripped[~stripped.str.lower().isin(MISSING)]
    if values.empty:
        return text if "".join(text) else pd.Series(np.nan, cells.index)
    if len(values) == len(cells) and values.isin(["True", "False"]).all():
        return values == "True"
    if values.str.fullmatch(INTEGER).all():
        integers = values.map(int)
        if values.str.match(r"0[0-9]").any() or integers.dtype != np.int64:
            return text
        if values.str.fullmatch(r"[+-]0+").any():  # as in degrees of declination, where -0 is not 0
            return values.map(float).reindex(cells.index)
        return (
            integers.astype("Int64").reindex(cells.index) if len(values) < len(cells) else integers
        )
    values_with_commas = values[values.str.contains(",")]
    could_be_thousands = (
        delimiter != ";"
        and len(values_with_commas)
        and values_with_commas.str.fullmatch(THOUSANDS).all()
    )
    if could_be_thousands or not values.str.fullmatch(NUMBER).all():
        return text
    if values.str.fullmatch(NUMERIC_IDENTIFIER).any():
        return text
    return values.str.replace(",", ".").astype(float).reindex(cells.index)
