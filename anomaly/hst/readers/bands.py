"""Parsing of filter names in headers and file names, and their order by wavelength."""

import math
import re
from collections.abc import Iterable, Sequence

from astropy.io import fits

GREY = ("grey",)

# Approximate central wavelengths; only their order matters.
_WAVELENGTHS_NM = {
    **{"fuv": 153, "nuv": 230, "u": 355, "b": 440, "g": 480, "v": 550, "r": 620, "vis": 715},
    **{"i": 760, "z": 900, "y": 1020, "j": 1250, "h": 1650, "k": 2150, "ks": 2150},
    **{"w1": 3400, "w2": 4600, "w3": 12_000, "w4": 22_000},
}
_REPLACEMENTS = {"r2": "r", "i2": "i"}  # HSC's second filters
# The number is in nm for Hubble's optical filters, and in 10 nm for its infrared filters and
# JWST's.
_NUMBERED_FILTER = re.compile(r"f(\d{3,4})(w2?|m|n|lp|x)")
_JWST_FROM_200 = re.compile(
    r"f((200|277|356|444|560|770)w|322w2|(210|250|300|335|360|380|410|430|460|480)m"
    r"|(212|323|405|466|470)n)"
)
# JWST's narrower filter is in the pupil wheel. ACS has two wheels, one of which is clear.
_FILTER_KEYS = ("PUPIL", "FILTER", "FILTER1", "FILTER2", "FILTNAM1", "BAND", "FPA.FILTER")
_NO_FILTER = re.compile(r"clear\w*|open|none|na|unknown|detection|multi\w*|\d*")


def split_words(text: str) -> tuple[str, ...]:
    """Split `text` into lower-case alphanumeric words."""
    return tuple(re.findall(r"[^\W_]+", text.lower()))


def is_numbered_filter(word: str) -> bool:
    """Return whether `word` is an unambiguous space telescope filter, such as `f814w`."""
    return bool(_NUMBERED_FILTER.fullmatch(word))


def find_known_band(words: Sequence[str]) -> str:
    """Return the known filter in `words`, or "". `HSC-G` and `DECAM_g` both give `g`."""
    words = [_REPLACEMENTS.get(word, word) for word in words]
    return next(filter(is_numbered_filter, words), "") or next(
        filter(_WAVELENGTHS_NM.get, words), ""
    )


def normalise_band_name(text: object) -> str:
    """Return the canonical name of a filter. An unknown filter keeps its words, joined by `_`."""
    words = split_words(str(text))
    return find_known_band(words) or "_".join(words)


def get_wavelength_nm(band: str) -> float:
    """Return the approximate wavelength of `band`, or infinity if it is unknown."""
    if match := _NUMBERED_FILTER.fullmatch(band):
        number = int(match[1])
        in_tens = number >= 1000 or (number < 200 and match[2] != "lp")
        return 10 * number if in_tens or _JWST_FROM_200.fullmatch(band) else number
    return _WAVELENGTHS_NM.get(band, math.inf)


def sort_by_wavelength(bands: Iterable[str]) -> tuple[str, ...]:
    """Sort the distinct `bands` from blue to red. Unknown bands follow in their input order."""
    return tuple(sorted(dict.fromkeys(bands), key=get_wavelength_nm))


def read_header_bands(headers: Sequence[fits.Header], layer_count: int) -> tuple[str, ...]:
    """Return the band of each layer from the first of `headers` that names them, or ()."""
    for header in headers:
        if bands := _read_cube_bands(header, layer_count) or (
            layer_count == 1 and _read_filter_name(header)
        ):
            return bands
    return ()


def _read_filter_name(header: fits.Header) -> tuple[str, ...]:
    values = [value for key in _FILTER_KEYS if isinstance(value := header.get(key), str)]
    known_bands = filter(None, (find_known_band(split_words(value)) for value in values))
    other_bands = (
        normalise_band_name(value)
        for value in values
        if not _NO_FILTER.fullmatch("".join(split_words(value)))
    )
    band = next(known_bands, "") or next(other_bands, "")
    return (band,) if band else ()


def _read_cube_bands(header: fits.Header, layer_count: int) -> tuple[str, ...]:
    """Parse `BANDS = 'grz'`, a list in one keyword, or a numbered keyword for each layer."""
    candidates: list[Sequence[object]] = [
        [header.get(f"{key}{index + first}") for index in range(layer_count)]
        for key in ("BAND", "FILTER")
        for first in (0, 1)
        if layer_count > 1 and f"{key}{first}" in header
    ]
    for key in ("BANDS", "FILTERS", "FILTER")[: 3 if layer_count > 1 else 1]:
        if isinstance(text := header.get(key), str):
            candidates += [re.split(r"[,;\s]+", text.strip()), text.strip()]
    for names in candidates:
        bands = tuple(normalise_band_name(name) for name in names if isinstance(name, str))
        if all(bands) and len(set(bands)) == len(names) == layer_count:
            return bands
    return ()
