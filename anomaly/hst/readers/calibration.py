"""The flux scales that FITS headers state, and their comparison between files."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from astropy import units
from astropy.io import fits

from anomaly.errors import InputError

# (system, magnitude of a pixel value of 1) pairs, the most reliable first. Magnitudes are
# comparable only within one system.
Calibration = tuple[tuple[str, float], ...]

_ZERO_POINT_KEYWORDS = ("MAGZERO", "MAGZP", "MAG_ZP", "MAGZPT", "ABMAGZP", "ZEROPT", "ZP", "ZPAB")
_UNIT_SPELLINGS = {
    r"(?<![a-z])(electrons?|e-|e|counts?|cts?|adus?|dn)(?![a-z])": "count",
    r"(?<![a-z])(seconds?|sec|s)(?![a-z])": "s",
    r"nanomagg(y|ies)|nmgy": "3.631 uJy",
    r"(?<![a-z])cps": "count/s",
}
_UNIT_PREFIX = "BUNIT "
_MAX_COLOUR_OFFSET_MAG = 0.1


class BandCalibration(NamedTuple):
    """The flux scale of one band, and the name of the file that states it."""

    file_name: str
    calibration: Calibration


def read_calibration(headers: Sequence[fits.Header]) -> Calibration:
    """Read the zero point, `PHOTFLAM` and `BUNIT`, each from the first of `headers` with it."""

    def find_positive_number(*keywords: str) -> float | None:
        values = (header.get(keyword) for header in headers for keyword in keywords)
        return next((float(v) for v in values if type(v) in (int, float) and v > 0), None)

    stated_unit = next((str(header["BUNIT"]) for header in headers if header.get("BUNIT")), "")
    unit = _parse_unit(stated_unit.strip())
    calibration = []
    if zero_point := find_positive_number(*_ZERO_POINT_KEYWORDS):
        calibration.append(("zero point", zero_point))
    if flux_density := find_positive_number("PHOTFLAM"):  # of one count per second
        if unit == _parse_unit("count"):
            flux_density /= find_positive_number("EXPTIME") or 1
        calibration.append(("PHOTFLAM", -2.5 * math.log10(flux_density)))
    return (*calibration, unit) if unit else tuple(calibration)


def collect_calibrations(
    images: Iterable[Mapping[str, BandCalibration]], trained: Mapping[str, Calibration]
) -> dict[str, Calibration]:
    """Return the first calibration of each band, after checking that the others agree with it.

    A factor that all bands of an image share does not change its colours, and is accepted.

    Args:
        images: The calibration of each band, for each image.
        trained: The result of this function for the checkpoint's or reference's images.

    Raises:
        InputError: If the flux scales would shift the colours of an image.
    """
    references = {
        band: BandCalibration("the checkpoint's or reference's data", calibration)
        for band, calibration in trained.items()
    }
    for image in images:
        offsets = {}
        for band, stated in image.items():
            if stated.calibration:
                reference = references.setdefault(band, stated)
                offset = _compute_offset_mag(stated.calibration, reference.calibration)
                if offset is not None:
                    offsets[band] = offset
        if len(image) < 2 or not offsets:
            continue
        band = max(offsets, key=lambda name: abs(offsets[name]))
        spread_mag = max(offsets.values()) - min(offsets.values())
        if math.isinf(offsets[band]) or spread_mag > _MAX_COLOUR_OFFSET_MAG:
            raise InputError(
                f"data.images: band {band} has a different zero point or BUNIT in "
                f"{image[band].file_name} than in {references[band].file_name}, so their colours "
                "are not comparable. Convert the files to one flux scale, search them separately, "
                "or set data.colour=false."
            )
    return {band: reference.calibration for band, reference in references.items()}


def _compute_offset_mag(calibration: Calibration, reference: Calibration) -> float | None:
    """Return the difference in a shared system, infinity for incompatible units, or else None."""
    magnitudes = dict(reference)
    for system, magnitude in calibration:
        if system in magnitudes:
            return magnitude - magnitudes[system]
    has_units = all(pairs[-1][0].startswith(_UNIT_PREFIX) for pairs in (calibration, reference))
    return math.inf if has_units else None


@cache
def _parse_unit(text: str) -> tuple[str, float] | None:
    """Return the base units and the scale in magnitudes, or None if `text` is not a unit."""
    for pattern, symbol in _UNIT_SPELLINGS.items():
        text = re.sub(pattern, symbol, text, flags=re.IGNORECASE)
    unit = units.Unit(text, parse_strict="silent") if text.isascii() else None
    if isinstance(unit, units.UnrecognizedUnit) or not isinstance(unit, units.UnitBase):
        return None
    unit = unit.decompose()
    if not unit.bases or not unit.scale > 0:
        return None
    bases = units.CompositeUnit(1, unit.bases, unit.powers)
    return f"{_UNIT_PREFIX}{bases}", -2.5 * math.log10(unit.scale)
