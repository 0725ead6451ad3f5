"""Formatting of numbers, angles and nouns for display."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

METHOD_TITLES = {
    "run": "This run",
    "statistical": "Statistical",
    "dbscan": "DBSCAN",
    "e_r": "Reconstruction, E_r",
    "e_max": "Reconstruction, E_max",
    "brightness": "Brightness",
    "chance": "Chance",
}


def pluralise(noun: str) -> str:
    return f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}{'es' * noun.endswith('h') or 's'}"


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 galaxy" or "2 galaxies"."""
    return f"{count:,} {noun if count == 1 else pluralise(noun)}"


def format_count_with_verb(count: int) -> str:
    """Return a phrase such as "1 is" or "2 are"."""
    return f"{count:,} {'is' if count == 1 else 'are'}"


def join_with_and(items: Iterable[str]) -> str:
    """Return a phrase such as "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def format_false_alarms(count: float) -> str:
    return "fewer than 0.01" if count < 0.01 else f"about {format_number(count, 2)}"


def format_angle(degrees: float) -> str:
    """Format `degrees`, in arcminutes or arcseconds if it is below one of the larger unit."""
    value, unit = degrees, "°"
    for smaller_unit in ("′", "″"):
        if value < 1:
            value, unit = 60 * value, smaller_unit
    return f"{round(value, 1 if value < 10 else 0):g}{unit}"


def format_interval(bounds: Sequence[float]) -> str:
    """Format a lower and an upper bound, with enough digits that they differ."""
    for digits in range(3, 9):
        low, high = (format_number(bound, digits) for bound in bounds)
        if low != high:
            break
    return f"{low} to {high}"


def format_cell(value: object, digits: int = 3) -> str:
    """Format a table cell. Only floats are rounded, so that an id keeps every digit.

    Args:
        value: The cell's value. None, NA and NaN are shown as a dash.
        digits: The number of significant digits of a float.
    """
    if isinstance(value, float) or value is None or value is pd.NA:
        return format_number(value if isinstance(value, float) else None, digits)
    return str(value)


def format_number(value: float | None, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits; a large one in full, and NaN as a dash."""
    if value is None or not np.isfinite(value):
        return "–"
    is_large = 10**digits - 0.5 <= abs(value) < 1e9
    return (f"{value:,.0f}" if is_large else f"{value + 0:.{digits}g}").replace("-", "−")
