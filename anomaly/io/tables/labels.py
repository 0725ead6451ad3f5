"""Reading of label tables, which mark objects as outliers or inliers."""

from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.errors import InputError
from anomaly.geometry import POSITION_COLUMNS
from anomaly.io.tables import column_names
from anomaly.io.tables.coordinates import parse_positions
from anomaly.io.tables.formats import read_cells
from anomaly.io.tables.text import MISSING, parse_cells

LABELS_FORMAT = 1  # the review writes it into a `labels_format` column
TRUE_WORDS = ["1", "true", "t", "yes", "y"]
FALSE_WORDS = ["0", "false", "f", "no", "n"]
FILE_COLUMN_PATTERN = "file|filename"
CHECKSUM = "pixel_checksum"  # an optional column; see `PixelChecksums`


def read_labels(path: str | Path) -> pd.DataFrame:
    """Return `id`, a boolean `is_outlier` and the other columns, for the rows with a label.

    Raises:
        InputError: If the file is not a valid label table.
    """
    cells = read_label_cells(path)
    labelled = cells[cells["is_outlier"] != ""].reset_index(drop=True)
    return parse_cells(labelled).assign(is_outlier=(labelled["is_outlier"] == "1").astype(bool))


def read_label_cells(path: str | Path) -> pd.DataFrame:
    """Return `id`, `is_outlier` as "1", "0" or "", and the other cells as unparsed text.

    A row without an id uses its file name.

    Raises:
        InputError: If a required column is missing, or a label is invalid or identifies no object.
    """
    cells = _append_units_to_names(read_cells(path))
    if pd.to_numeric(cells.get("labels_format", pd.Series([1])), "coerce").max() > LABELS_FORMAT:
        raise InputError(f"{path} was written by a newer release. Upgrade anomaly.")
    id_columns, file_columns = (
        column_names.find_columns(cells, "id"),
        column_names.find_columns(cells, FILE_COLUMN_PATTERN),
    )
    label_columns, has_position = (
        column_names.find_columns(cells, column_names.OUTLIER),
        _has_position(cells),
    )
    if (
        len(label_columns) != 1
        or len(id_columns or file_columns) > 1
        or not (id_columns or file_columns or has_position.any())
    ):
        raise InputError(
            f"{path} needs one column named is_outlier, and one named id or file, or ra and dec. "
            f"It has {column_names.format_column_names(cells)}."
        )
    ids = cells.pop(id_columns[0]) if id_columns else pd.Series("", cells.index, dtype=object)
    for name in file_columns:
        ids = ids.where(ids.str.strip() != "", cells[name])
    raw_labels = cells.pop(label_columns[0])
    normalized_labels = (
        raw_labels.str.strip().str.lower().str.replace(r"(?:[.,]0+)?(?:e[+-]?0+)?$", "", regex=True)
    )
    for row in np.flatnonzero(~normalized_labels.isin(TRUE_WORDS + FALSE_WORDS + MISSING)):
        raise InputError(
            f"{path}: {label_columns[0]} is '{raw_labels.iloc[row]}' "
            f"for {ids.iloc[row] or row + 1!r}. "
            "Give 1 or 0, yes or no, true or false, or leave it blank."
        )
    for row in np.flatnonzero(
        normalized_labels.isin(TRUE_WORDS + FALSE_WORDS) & (ids.str.strip() == "") & ~has_position
    ):
        raise InputError(f"{path}: row {row + 1} has a label but no id or position. Fill it in.")
    cells.insert(0, "id", ids)
    cells.insert(
        1,
        "is_outlier",
        np.select(
            [normalized_labels.isin(TRUE_WORDS), normalized_labels.isin(FALSE_WORDS)],
            ["1", "0"],
            "",
        ),
    )
    return cells


def parse_label_positions(cells: pd.DataFrame, source: str | Path) -> pd.DataFrame:
    """Return `POSITION_COLUMNS` in degrees, from the first column pair that each row fills.

    Args:
        cells: A labels table, as text.
        source: The table's file, for error messages.

    Returns:
        A table with the index of `cells`, and NaN in rows without a position.

    Raises:
        InputError: If a coordinate is invalid or out of range.
    """
    positions = pd.DataFrame(np.nan, cells.index, POSITION_COLUMNS)
    for columns in _find_position_columns(cells):
        if (_is_filled(cells[columns]) & positions["ra"].isna()).any():
            positions = positions.fillna(parse_positions(parse_cells(cells[columns]), source))
    return positions


def _find_position_columns(cells: pd.DataFrame) -> list[list[str]]:
    """Return groups of position columns: first the review's `ra` and `dec`, then any others."""
    ra, dec, glon, glat = (
        column_names.find_columns(cells, angle)
        for angle in (column_names.RA, column_names.DEC, column_names.GLON, column_names.GLAT)
    )
    review_columns = [name for name in ra if name == "ra"], [name for name in dec if name == "dec"]
    if all(review_columns):
        ra, dec = [name for name in ra if name != "ra"], [name for name in dec if name != "dec"]
    return [lon + lat for lon, lat in (review_columns, (ra, dec), (glon, glat)) if lon and lat]


def _has_position(cells: pd.DataFrame) -> pd.Series:
    return _is_filled(cells[[name for group in _find_position_columns(cells) for name in group]])


def _is_filled(cells: pd.DataFrame) -> pd.Series:
    return ~cells.map(lambda cell: cell.strip().lower()).isin(MISSING).all(axis=1)


def _append_units_to_names(cells: pd.DataFrame) -> pd.DataFrame:
    """Rename angle columns to the form `ra [rad]`, as a CSV file has no field for units."""
    angles = [name for group in _find_position_columns(cells) for name in group]
    units = {name: cells.attrs.get("units", {}).get(name, "").strip() for name in angles}
    return cells.rename(columns={n: f"{n} [{u}]" for n, u in units.items() if u not in ("", "deg")})
