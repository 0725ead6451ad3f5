"""Parsing of the sky positions in a table."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from anomaly.errors import InputError
from anomaly.geometry import build_positions_from_galactic, build_positions_from_icrs
from anomaly.io.tables import column_names
from anomaly.io.tables.celestial_frames import convert_to_icrs
from anomaly.io.tables.sexagesimal import find_split_columns, join_split_columns
from anomaly.io.tables.text import MISSING, NUMBER

# Pairs of names, in the order of preference, with the system that they imply.
NAMED_PAIRS = (
    (column_names.RA, column_names.DEC, "equatorial"),
    (column_names.GLON, column_names.GLAT, "galactic"),
    (column_names.SHORT_GLON, column_names.SHORT_GLAT, "galactic"),
    *(
        (re.compile(ra), re.compile(dec), "equatorial")
        for ra, dec in (
            ("ramean", "decmean"),  # Pan-STARRS
            ("rastack", "decstack"),
            ("coordra", "coorddec"),  # Rubin
            ("skycentroidra", "skycentroiddec"),  # photutils and JWST
            ("(?:s|targ|target|obj|source|match)ra", "(?:s|targ|target|obj|source|match)dec"),
            ("ra(?:obj|cent|centre|center)", "dec(?:obj|cent|centre|center)"),
            ("alpha(?:peak|psf|model)j2000", "delta(?:peak|psf|model)j2000"),  # Source Extractor
            ("alpha(?:win)?sky", "delta(?:win)?sky"),
            ("x(?:win)?world", "y(?:win)?world"),
            ("(?:ra|alpha(?:win)?)b?19[0-9]{2}", "(?:dec?|delta(?:win)?)b?19[0-9]{2}"),
        )
    ),
    (re.compile("elon|ecllon"), re.compile("elat|ecllat"), "ecliptic"),
)
UCD_PAIRS = (
    (r"pos[._]eq[._]ra", r"pos[._]eq[._]dec", "equatorial"),
    (r"pos\.galactic\.lon", r"pos\.galactic\.lat", "galactic"),
    (r"pos\.ecliptic\.lon", r"pos\.ecliptic\.lat", "ecliptic"),
)
MAIN_UCD = r"(?:;meta\.main|_main)"
SAME_POSITION_DEG = 0.02  # the rounding tolerance between two columns for one angle


class CoordinateColumns(NamedTuple):
    """The columns that hold each of two angles. Several columns for one angle must agree."""

    lon: list[str]
    lat: list[str]
    system: str


def has_positions(table: pd.DataFrame) -> bool:
    """Return whether any row has a position, going by the columns' names and UCDs."""
    if split_columns := find_split_columns(table):
        return bool(table[split_columns[0][0]].notna().any())
    return any(table[pair.lon[0]].notna().any() for pair in _find_coordinate_columns(table))


def parse_positions(table: pd.DataFrame, source: str | Path) -> pd.DataFrame:
    """Return `ra`, `dec`, `glon` and `glat` in degrees, with the index of `table`.

    Numbers are degrees unless the column states another unit. Sexagesimal RA is in hours. The frame
    is ICRS unless the file or the column's name states another. Blank rows give NaN.

    Args:
        table: A table from `read_table`.
        source: The table's file, for error messages.

    Raises:
        InputError: If there are no position columns, or a value is invalid or out of range.
    """
    table = join_split_columns(table, source)
    for lon_names, lat_names, system in _find_coordinate_columns(table):
        lon = _parse_angle_columns(
            table, lon_names, source, -180, 360, is_ra=system == "equatorial"
        )
        lat = _parse_angle_columns(table, lat_names, source, -90, 90, is_ra=False)
        incomplete_rows = np.flatnonzero(np.isnan(lon) != np.isnan(lat))
        if len(incomplete_rows):
            row = incomplete_rows[0] + 1
            raise InputError(f"{source}: row {row} has only one coordinate. Give both.")
        if len(table) == 0 or not np.isnan(lon).all():
            if system == "galactic":
                return build_positions_from_galactic(lon % 360, lat).set_axis(table.index)
            frame = _get_column_frame(table, lon_names[0], system)
            return build_positions_from_icrs(
                *convert_to_icrs(lon % 360, lat, *frame, source)
            ).set_axis(table.index)
    raise InputError(
        f"{source} has no positions in its columns ({column_names.format_column_names(table)}). "
        "Give ra and dec (J2000), or glon and glat."
    )


def _find_coordinate_columns(table: pd.DataFrame) -> Iterator[CoordinateColumns]:
    """Yield candidates by priority: the main position by UCD, known names, then other UCDs."""
    ucds = {name: ucd.lower() for name, ucd in table.attrs.get("ucds", {}).items() if name in table}

    def find_by_ucd(suffix: str) -> Iterator[CoordinateColumns]:
        for *patterns, system in UCD_PAIRS:
            lon, lat = ([n for n in ucds if re.fullmatch(p + suffix, ucds[n])] for p in patterns)
            yield CoordinateColumns(lon[:1], lat[:1], system)

    by_name = (
        CoordinateColumns(
            column_names.find_columns(table, lon), column_names.find_columns(table, lat), system
        )
        for lon, lat, system in NAMED_PAIRS
    )
    return (
        pair
        for pair in (*find_by_ucd(MAIN_UCD), *by_name, *find_by_ucd(""))
        if pair.lon and pair.lat
    )


def _get_column_frame(table: pd.DataFrame, name: str, system: str) -> tuple[str, str]:
    """Return the system and equinox from the column's metadata, its name, or the table's header."""
    frames = table.attrs.get("frames", {})
    if system == "ecliptic":
        return frames.get(name, ("ecliptic", ""))
    if name in frames:
        return frames[name]
    if year := re.search("19[0-9]{2}", name):
        return "", year[0]
    return ("icrs", "") if re.search("2000|icrs", name.lower()) else frames.get("", ("", ""))


def _parse_angle_columns(
    table: pd.DataFrame,
    columns: list[str],
    source: str | Path,
    min_deg: float,
    max_deg: float,
    *,
    is_ra: bool,
) -> np.ndarray:
    """Return degrees from the first of `columns`, and check that the others agree."""
    first, *others = columns
    degrees = _parse_degrees(table, first, source, is_ra)
    invalid_rows = np.flatnonzero((degrees < min_deg) | (degrees > max_deg))
    if len(invalid_rows):
        raise InputError(
            f"{source}: {first} is {table[first].iloc[invalid_rows[0]]} "
            f"in row {invalid_rows[0] + 1}, outside {min_deg}° to {max_deg}°. "
            "Check the column's unit and order."
        )
    for other in others:
        difference = (_parse_degrees(table, other, source, is_ra) - degrees + 180) % 360 - 180
        if (np.abs(difference) > SAME_POSITION_DEG).any():
            raise InputError(f"{source}: columns {first} and {other} disagree. Rename one.")
    return degrees


def _parse_degrees(table: pd.DataFrame, name: str, source: str | Path, is_ra: bool) -> np.ndarray:
    scale = _get_degrees_per_unit(table, name)
    if pd.api.types.is_numeric_dtype(table[name]):
        return table[name].to_numpy(float, na_value=np.nan) * (scale or 1)

    from astropy.coordinates import Angle

    in_hours = scale == 15 or (scale is None and is_ra)
    degrees = np.full(len(table), np.nan)
    for row, cell in enumerate(table[name].fillna("")):
        text = str(cell).strip().replace("−", "-").replace(",", ".")
        if re.fullmatch(NUMBER, text):
            if re.match(r"[+-]?[0-9]{4}", text):
                raise InputError(f"{source}: {name} is {cell!r} in row {row + 1}. Add colons.")
            degrees[row] = float(text) * (scale or 1)
        elif text.lower() not in MISSING:
            try:
                with warnings.catch_warnings(action="ignore"):  # 60 seconds, from rounding
                    degrees[row] = Angle(text, "hourangle" if in_hours else "deg").deg
            except (ValueError, TypeError) as error:
                raise InputError(
                    f"{source}: {name} is {cell!r} in row {row + 1}, which is no angle. "
                    f"Give degrees or {'hh' if in_hours else 'dd'}:mm:ss."
                ) from error
    return degrees


def _get_degrees_per_unit(table: pd.DataFrame, name: str) -> float | None:
    """Return the scale of the unit that the file or the column's name states, if any."""
    matches = (
        p.fullmatch(column_names.normalize_name(name))
        for lon, lat, _ in NAMED_PAIRS
        for p in (lon, lat)
    )
    suffix = next(filter(None, matches), None)
    units = [
        table.attrs.get("units", {}).get(name, ""),
        *column_names.BRACKETS.findall(name),
        (suffix and suffix.groupdict().get("unit")) or "",
    ]
    return next(filter(None, map(column_names.parse_angle_unit, units)), None)
