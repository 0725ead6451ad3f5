"""Positions whose sexagesimal fields are separate columns, such as RAh, RAm and RAs."""

from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.errors import InputError
from anomaly.io.tables import column_names
from anomaly.io.tables.text import MISSING

_MINUTES, _SECONDS = r"(?:m|mm|(?:arc)?min(?:utes?)?)", r"(?:s|ss|(?:arc)?sec(?:onds?)?)"
_RA_FIELDS = (r"ra(?:h|hh|hrs?|hours?)", f"ra{_MINUTES}", f"ra{_SECONDS}")
_DEC_FIELDS = (r"dec?(?:d|dd|deg|degrees?)", f"dec?{_MINUTES}", f"dec?{_SECONDS}")
_DEC_SIGN = r"dec?(?:si?gn)?|sign"  # `DE-` reduces to `de`


def find_split_columns(table: pd.DataFrame) -> tuple[list[str], list[str]] | None:
    """Return the RA and Dec field columns, unless one is missing or RA also has a single column."""
    ra, dec = (
        [name for field in fields for name in column_names.find_columns(table, field)[:1]]
        for fields in (_RA_FIELDS, _DEC_FIELDS)
    )
    required = (*_RA_FIELDS[:2], *_DEC_FIELDS[:2])  # the seconds are optional
    if not all(column_names.find_columns(table, field) for field in required):
        return None
    return None if set(column_names.find_columns(table, column_names.RA)) - set(ra) else (ra, dec)


def join_split_columns(table: pd.DataFrame, source: str | Path) -> pd.DataFrame:
    """Replace any sexagesimal field columns with `ra` and `dec` in degrees.

    Raises:
        InputError: A field is not a number, or the sign of a declination is ambiguous.
    """
    if (columns := find_split_columns(table)) is None:
        return table
    sign_columns = column_names.find_columns(table, _DEC_SIGN)
    ra, dec = (
        np.stack([_parse_field(table[name], source) for name in fields]) for fields in columns
    )
    is_south = np.signbit(dec).any(0)
    for name in sign_columns:
        is_south |= table[name].astype("string").str.contains("[-−]", na=False).to_numpy(bool)
    degrees_column = table[columns[1][0]]
    has_lost_sign = pd.api.types.is_integer_dtype(degrees_column) and not sign_columns
    if has_lost_sign and (dec[0] == 0).any() and not (dec[1:] < 0).any():
        raise InputError(
            f"{source}: {degrees_column.name} is the integer 0 in row {np.argmax(dec[0] == 0) + 1}"
            ", so the sign of the declination is ambiguous. Write it as the text +00 or -00, or "
            "add a DE- column of signs."
        )
    hours, degrees = (60.0 ** -np.arange(len(fields)) @ np.abs(fields) for fields in (ra, dec))
    return table.drop(columns=[*columns[0], *columns[1], *sign_columns]).assign(
        ra=15 * hours, dec=np.where(is_south, -degrees, degrees)
    )


def _parse_field(column: pd.Series, source: str | Path) -> np.ndarray:
    """Return floats, with -0.0 for `-00` and NaN for a blank."""
    values = np.full(len(column), np.nan)
    for row, cell in enumerate(column.astype("string").fillna("")):
        text = cell.replace("−", "-").replace(",", ".").replace(" ", "").lower()
        if text in MISSING:
            continue
        try:
            values[row] = float(text)
        except ValueError as error:
            raise InputError(
                f"{source}: {column.name} is {cell!r} in row {row + 1}. Give a number."
            ) from error
    return values
