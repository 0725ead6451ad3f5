"""Patterns for known column names, ignoring case, punctuation and a bracketed unit."""

import math
import re

import pandas as pd

_FRAME = r"(?:j?2000|icrs)"
_UNIT = r"(?P<unit>deg|degrees?|dms|hms|hrs?|hours?|rad|radians?)?"

TEXT = re.compile(r"id|file|filename|name|note|class")
OUTLIER = re.compile(r"(?:is)?outlier")
RA = re.compile(rf"(?:(?:ra|rightascension){_FRAME}?|alpha(?:win)?{_FRAME}){_UNIT}")
DEC = re.compile(rf"(?:(?:de|decl?|declination){_FRAME}?|delta(?:win)?{_FRAME}){_UNIT}")
GLON = re.compile(rf"(?:glon|lii|galacticlongitude){_UNIT}")
GLAT = re.compile(rf"(?:glat|bii|galacticlatitude){_UNIT}")
SHORT_GLON = re.compile(rf"l{_UNIT}")
SHORT_GLAT = re.compile(rf"b{_UNIT}")
KNOWN = (TEXT, OUTLIER, RA, DEC, GLON, GLAT, SHORT_GLON, SHORT_GLAT)

BRACKETS = re.compile(r"[\[(](.*?)[\])]")
_DEGREES_PER_UNIT = {
    r"d|(?:decimal)?deg.*|dms|ddmmss.*|°": 1.0,
    r"h|hrs?|hour.*|hms|hhmmss.*": 15.0,
    r"rad.*": 180 / math.pi,
    r"arcmin": 1 / 60,
    r"arcsec": 1 / 3600,
}


def parse_angle_unit(unit: str) -> float | None:
    """Return the degrees per unit of a string such as `[deg]` or `h:m:s`, or None."""
    unit = re.sub(r"[\s:\"'\[\]()]", "", unit).lower()
    return next(
        (v for pattern, v in _DEGREES_PER_UNIT.items() if re.fullmatch(pattern, unit)), None
    )


def normalize_name(name: str) -> str:
    """Reduce a column's name to letters and digits: `RA_J2000 [deg]` becomes `raj2000`."""
    return re.sub(r"[\W_]", "", BRACKETS.sub("", name)).lower()


def is_known(name: str) -> bool:
    """Return whether the column `name` matches one of the `KNOWN` patterns."""
    return any(pattern.fullmatch(normalize_name(name)) for pattern in KNOWN)


def find_columns(table: pd.DataFrame, pattern: str | re.Pattern[str]) -> list[str]:
    """Return the columns of `table` whose normalised names fully match `pattern`."""
    return [name for name in table.columns if re.fullmatch(pattern, normalize_name(str(name)))]


def format_column_names(table: pd.DataFrame) -> str:
    """Format the first 12 column names of `table`, for an error message."""
    names = ", ".join(map(repr, table.columns[:12])) or "no columns"
    return names + (", …" if table.shape[1] > 12 else "")
