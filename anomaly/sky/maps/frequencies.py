"""Parsing of frequencies in FITS headers, file names and band names."""

import re
from typing import NamedTuple

from astropy.io import fits

_GHZ_PER_UNIT = {"hz": 1e-9, "khz": 1e-6, "mhz": 1e-3, "ghz": 1.0, "thz": 1e3}
_UNIT_KEYWORDS = ("FREQUNIT", "FREQ_UNIT", "FUNIT", "UNITFREQ")
_UNIT = r"[kmgt]?hz"
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_NAME_NUMBER = r"(?<!\d)\d+(?:[.p]\d+)?"  # 1p4 is 1.4
_NAME_FREQUENCY = re.compile(rf"({_NAME_NUMBER})[ _-]?({_UNIT})", re.IGNORECASE)
_NAME_OTHER_QUANTITY = re.compile(
    rf"{_NAME_NUMBER}[ _-]?(?:[kmt]?hz|microns?|mic|[uµμmcn]m|mu|[kmg]ev|arcmin|amin|deg)(?![a-z])",
    re.IGNORECASE,
)
_PLANCK_NUMBER = re.compile(
    r"(?<![\d.])0?(30|44|70|100|143|217|353|545|857)(?!\d|[.p]\d*[1-9]\d*[ _-]?[Gg][Hh][Zz])"
)
_MIN_UNITLESS_HZ = 1e6  # no radio map has a frequency this high in any other unit


class Frequency(NamedTuple):
    """A number, and its lower-case unit, which is empty if the source states none."""

    value: float
    unit: str = ""

    @property
    def ghz(self) -> float:
        """The value in GHz, which is also the unit assumed if none is stated."""
        return float(f"{self.value * _GHZ_PER_UNIT[self.unit or 'ghz']:.9g}")

    @property
    def label(self) -> str:
        """The band name: a number in GHz, or below 1 GHz a string such as `408MHz`."""
        return f"{self.ghz * 1e3:g}MHz" if self.unit and self.ghz < 1 else f"{self.ghz:g}"


def parse_frequency(text: str) -> Frequency | None:
    """Parse a string such as `143` or `408 MHz`, or return None."""
    match = re.fullmatch(rf"({_NUMBER})[ _]*({_UNIT})?", text.strip().lower())
    return Frequency(float(match[1]), match[2] or "") if match else None


def read_header_frequency(header: fits.Header) -> Frequency | None:
    """Read `FREQ`, with the unit in its value, in a unit card or in its comment."""
    text = str(header.get("FREQ") or "").strip().lower()
    number = re.match(_NUMBER, text)
    if number is None or (_NAME_OTHER_QUANTITY.fullmatch(text) and "hz" not in text):
        return None
    value, comment = float(number[0]), header.comments["FREQ"]
    unit_cards = [str(header.get(keyword, "")) for keyword in _UNIT_KEYWORDS]
    for source in (text, *unit_cards, *re.findall(r"\[(.*?)]", comment), comment):
        units = set(re.findall(rf"(?<![a-z]){_UNIT}", source.lower()))
        if len(units) == 1:
            return Frequency(value, units.pop())
    return Frequency(value, "hz" if value >= _MIN_UNITLESS_HZ else "")


def find_name_frequency(stem: str) -> Frequency | None:
    """Return the frequency that a file name states with a unit, unless it is ambiguous."""
    matches = list(_NAME_FREQUENCY.finditer(stem))
    if len(matches) != 1:
        return None
    match = matches[0]
    if re.search(r"(?<![^\W_])\d[_,]$|\d-$", stem[: match.start()]):  # 1_4GHz, 170-231MHz
        return None
    return Frequency(float(match[1].lower().replace("p", ".")), match[2].lower())


def find_planck_frequency(stem: str) -> str | None:
    """Return the one Planck frequency in a file name, ignoring numbers in other units."""
    matches = set(_PLANCK_NUMBER.findall(_NAME_OTHER_QUANTITY.sub("_", stem)))
    return matches.pop() if len(matches) == 1 else None
