"""Converts the unit strings that the map reader accepts to astropy units."""

import math

from astropy import units

from anomaly.sky.maps.bands import parse_unit

_PREFIXES = {6: "M", 3: "k", 0: "", -3: "m", -6: "u", -9: "n"}  # by power of ten
# By the base unit from `parse_unit`. No standard distinguishes the temperature conventions.
_SYMBOLS = {
    **dict.fromkeys(("K", "Krj", "Kantenna", "Kthermo"), "K"),
    **{"Jy": "Jy", "Jysr": "Jy / sr", "Jybeam": "Jy / beam", "Jypixel": "Jy / pix"},
}


def to_standard_unit(stated_unit: str) -> units.UnitBase | None:
    """Return the astropy unit for `stated_unit`, or None if it is unknown."""
    factor, base = parse_unit(stated_unit) or (1.0, "")
    if base not in _SYMBOLS:
        return None
    return units.Unit(_PREFIXES[round(math.log10(factor))] + _SYMBOLS[base])
