"""Joining user catalogues to samples, and the catalogue of Shamir (2021)."""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.errors import InputError
from anomaly.geometry import POSITION_COLUMNS
from anomaly.io.files import to_absolute_path
from anomaly.io.tables import SampleNameIndex, column_names, take_rows

PAPER_OBJECTS = Path(__file__).with_name("shamir2021.csv")
_RESERVED_COLUMNS = {"id", *POSITION_COLUMNS, "score", "rank", "flagged", "artefact"}
# Patterns for the names of id columns in survey catalogues, in order of preference.
_ID_COLUMN_PATTERNS = (
    "id",
    "objectid",
    "sourceid",
    "objid",
    "iauname",
    "name",
    "filenames?",
    "file",
)
_ANY_ID_COLUMN_PATTERN = "|".join(_ID_COLUMN_PATTERNS)


def resolve_catalogue_path(setting: str | Path | None) -> Path | None:
    """Return the absolute path of `data.catalogue`, or None if `setting` is unset.

    Raises:
        InputError: If the file does not exist.
    """
    path = to_absolute_path(setting) if setting else None
    if path and not path.is_file():
        raise InputError(f"data.catalogue: file not found: {setting}")
    return path


def match_catalogue_rows(
    table: pd.DataFrame,
    ids: pd.Series,
    catalogue_path: Path,
    list_files: Callable[[], list[Path]],
    fallback_rows: np.ndarray | None,
) -> pd.DataFrame:
    """Return the row of `table` that names each stamp, or a null row.

    Args:
        table: The catalogue.
        ids: The stamp ids. The result has the same index.
        catalogue_path: The file of `table`, for error messages.
        list_files: Returns the paths of the stamp files.
        fallback_rows: The row of each stamp, used if `table` names none of them.

    Raises:
        InputError: If no row names a stamp, or a name is ambiguous or repeated.
    """
    keys = [
        table[name].astype("string").fillna("").tolist()
        for name in column_names.find_columns(table, _ANY_ID_COLUMN_PATTERN)
    ]
    key_index, matches = SampleNameIndex(ids, list_files).find_rows_in_best_column(keys or [[]])
    if fallback_rows is not None and not any(matches):
        return table.iloc[fallback_rows].set_axis(ids.index)
    if not any(matches):
        raise InputError(
            f"data.catalogue: {catalogue_path} names no stamp. "
            f"Add a `file` column with names like {ids.iloc[0]!r}."
        )
    catalogue_rows: dict[int, int] = {}
    for catalogue_row, (name, rows) in enumerate(zip(keys[key_index], matches, strict=True)):
        if len(rows) > 1:
            first, second = ids.iloc[rows[:2]]
            raise InputError(
                f"data.catalogue: {name!r} in {catalogue_path} could be {first!r} or {second!r}. "
                "Use the full stamp id."
            )
        if rows and catalogue_rows.setdefault(rows[0], catalogue_row) != catalogue_row:
            raise InputError(
                f"data.catalogue: {catalogue_path} lists {name!r} twice. Keep one row."
            )
    return take_rows(table, [catalogue_rows.get(row, -1) for row in range(len(ids))]).set_axis(
        ids.index
    )


def rename_conflicting_columns(
    table: pd.DataFrame, existing_columns: Collection[str]
) -> pd.DataFrame:
    """Prefix `catalogue_` to each column of `table` that is reserved or in `existing_columns`.

    The comparison ignores case, as FITS column names do.
    """
    used_names = _RESERVED_COLUMNS | {name.lower() for name in existing_columns}
    renamed = []
    for name in map(str, table.columns):
        while name.lower() in used_names:
            name = f"catalogue_{name}"
        used_names.add(name.lower())
        renamed.append(name)
    return table.set_axis(renamed, axis=1)


def decode_text_column(byte_strings: np.ndarray) -> pd.api.extensions.ExtensionArray:
    """Decode `byte_strings` with few distinct values, without a Python string for each row."""
    values, indices = np.unique(byte_strings, return_inverse=True)
    return pd.array(values.astype(str), str)[indices]


def find_id_column(table: pd.DataFrame) -> pd.Series | None:
    """Return, as text, the first id column of `table` with unique and non-empty values."""
    for name in (
        name
        for pattern in _ID_COLUMN_PATTERNS
        for name in column_names.find_columns(table, pattern)
    ):
        if table[name].notna().all():
            ids = table[name].astype(str).str.strip()
            if ids.is_unique and (ids != "").all():
                return ids
    return None


def get_catalogue_ids(table: pd.DataFrame) -> pd.Series:
    """Return the `id` column as text if it is unique, or else `row1`, `row2` and so on."""
    ids = find_id_column(table[[name for name in table if str(name).lower() == "id"]])
    return (
        pd.Series([f"row{n + 1}" for n in range(len(table))], table.index) if ids is None else ids
    )
