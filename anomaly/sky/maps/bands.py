"""Determines each map's band name, frequency, beam and unit conversions."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from anomaly.errors import InputError
from anomaly.sky.maps.channels import PLANCK, RAYLEIGH_JEANS_MJY_SR, Channel, get_channel_at
from anomaly.sky.maps.frequencies import (
    Frequency,
    find_name_frequency,
    find_planck_frequency,
    parse_frequency,
)
from anomaly.sky.maps.reader import MapFile
from anomaly.validation import validate_value

log = logging.getLogger(__name__)

_PREFIXES = {"": 1.0, "M": 1e6, "k": 1e3, "m": 1e-3, "u": 1e-6, "µ": 1e-6, "mu": 1e-6, "n": 1e-9}
_SPELLINGS = {"μ|micro[ -]?": "u", "milli[ -]?": "m", "kelvins?": "K", "jansky": "Jy"}
_UNIT = re.compile(r"(M|k|mu|m|u|µ|n|)(K|Jy)[ _,{]*(.*?)}?")
_RECIPROCAL = re.compile(r"(?<![a-z])(sr|beam|pix|pixel|s)[\s^*({]*(?:-1|⁻¹)[)}]?", re.IGNORECASE)
_EXPONENT = re.compile(r"[\d²³¹]|squared?", re.IGNORECASE)
_MIN_UNITLESS_GHZ, _MAX_UNITLESS_GHZ = 1, 1200
_MAX_CONVENTION_ERROR = 0.03  # relative; K_CMB and K_RJ differ by more above 34 GHz


def name_bands(
    files: Sequence[MapFile], names: object, trained_bands: Collection[str] = ()
) -> dict[str, MapFile]:
    """Return the files by band name, sorted, each with its frequency resolved.

    Args:
        files: The maps.
        names: `data.bands`, or None to name each map by its `FREQ` or its file name.
        trained_bands: The band names in the checkpoint, if there is one.

    Raises:
        InputError: The names are not unique, or `names` does not have one for each file.
    """
    if names is not None:
        labels = [str(name) for name in (names if isinstance(names, list | tuple) else [names])]
        if len(labels) != len(files) or len(set(labels)) != len(labels):
            raise InputError(
                f"data.bands={labels} must have a unique name for each of the {len(files)} maps."
            )
    else:
        header_labels = [_get_header_label(file, trained_bands) for file in files]
        labels = [
            label or find_planck_frequency(_get_stem(file)) or _get_stem(file)
            for label, file in zip(header_labels, files, strict=True)
        ]
        if len(set(labels)) < len(labels):
            labels = [
                label or _get_stem(file) for label, file in zip(header_labels, files, strict=True)
            ]
        for file, label in zip(files, labels, strict=True):
            if labels.count(label) > 1:
                raise InputError(
                    f"{file.path} and another map are both band {label}. "
                    "Remove one from data.maps, or name them with data.bands=[...]."
                )
    bands = {
        label: replace(file, frequency=_resolve_frequency(file, label, is_user_label=bool(names)))
        for label, file in zip(labels, files, strict=True)
    }
    order = (
        [*trained_bands] if set(trained_bands) == set(bands) else sorted(bands, key=_get_sort_key)
    )
    return {label: bands[label] for label in order}


def _get_header_frequency(file: MapFile) -> Frequency | None:
    """Return `FREQ`, with the file name's unit if the header states none for the same number."""
    in_header, in_name = file.frequency, find_name_frequency(_get_stem(file))
    if in_header and in_name and not in_header.unit and in_header.value == in_name.value:
        return in_name
    return in_header


def _get_header_label(file: MapFile, trained_bands: Collection[str]) -> str | None:
    frequency = _get_header_frequency(file)
    if frequency is None:
        return None
    # Checkpoints of release 0.2 name a band by the number in FREQ, whatever its unit.
    number = f"{frequency.value:g}"
    return number if number in trained_bands and frequency.value not in PLANCK else frequency.label


def _resolve_frequency(file: MapFile, label: str, *, is_user_label: bool) -> Frequency | None:
    """Return the band's frequency, or None if it is unknown or its unit is ambiguous."""
    in_label, in_header = parse_frequency(label), _get_header_frequency(file)
    if is_user_label and in_label and in_label.unit:
        return in_label
    frequency, in_name = in_header or in_label, find_name_frequency(_get_stem(file))
    if frequency is None or (in_name and not in_header and in_name.value == frequency.value):
        return in_name
    if frequency.unit:
        return frequency
    # Maps at MHz frequencies are in plain or Rayleigh-Jeans kelvin.
    unit = parse_unit(file.unit)
    could_be_mhz = unit == (1.0, "Krj") or (unit == (1.0, "K") and _is_plain_kelvin(file.unit))
    is_ghz = frequency.value in PLANCK or (is_user_label and in_label == frequency)
    is_ghz |= bool(in_name and in_name.ghz == frequency.value) or not could_be_mhz
    if is_ghz and _MIN_UNITLESS_GHZ <= frequency.value <= _MAX_UNITLESS_GHZ:
        return frequency
    log.warning(
        "%s: the frequency %g has no unit, so temperatures are not converted to fluxes. "
        "Set data.bands to names with units, such as [408MHz] or [94GHz].",
        file.path.name,
        frequency.value,
    )
    return None


def apply_beams_and_units(
    files: Sequence[MapFile], beams_arcmin: object, units: object
) -> list[MapFile]:
    """Return `files` with the user's beams and units, each one value or one per file."""
    updated = list(files)
    for setting, name, provided in (
        ("beams_arcmin", "beam_arcmin", beams_arcmin),
        ("units", "unit", units),
    ):
        if provided is None:
            continue
        values: list[Any] = (
            list(provided) if isinstance(provided, list | tuple) else [provided] * len(files)
        )
        if len(values) != len(files):
            raise InputError(f"data.{setting}={provided}: must have 1 or {len(files)} values.")
        for value in values:
            if name != "unit":
                validate_value("data.beams_arcmin", value, Annotated[float, Field(ge=0, le=1800)])
            elif not isinstance(value, str) or parse_unit(value) is None:
                raise InputError(
                    f"data.units={value} is not a unit such as K_CMB, uK_RJ or MJy/sr."
                )
        updated = [replace(file, **{name: v}) for file, v in zip(updated, values, strict=True)]
    return updated


def get_beam_arcmin(file: MapFile) -> float:
    """Return the beam FWHM: the user's, else Planck's at a Planck frequency, else 0."""
    if file.beam_arcmin is not None:
        return file.beam_arcmin
    return get_channel_at(file.frequency.ghz).beam_arcmin if file.frequency else 0.0


def get_channel(file: MapFile) -> Channel | None:
    """Return the spectral response of `file`, or None if its frequency or unit is unknown."""
    factor, base = parse_unit(file.unit) or (1.0, "")
    if file.frequency is None or base not in ("K", "Krj", "Jysr"):
        return None
    ghz = file.frequency.ghz
    channel = replace(get_channel_at(ghz), beam_arcmin=get_beam_arcmin(file))
    if base == "K":
        return replace(channel, unit="K_CMB", per_unit=1 / factor)
    per_mjy_sr = 1e6 if base == "Jysr" else 1 / (RAYLEIGH_JEANS_MJY_SR * ghz**2)
    return replace(channel, unit="MJy/sr", per_unit=per_mjy_sr / factor)


def compute_jy_sr_per_unit(file: MapFile) -> float:
    """Return the intensity in Jy/sr of a map value of 1, or NaN if it is unknown."""
    factor, base = parse_unit(file.unit) or (1.0, "")
    if base == "Jysr":
        return factor
    channel = None if has_ambiguous_temperature(file) else get_channel(file)
    return 1e6 / channel.per_mjy_sr if channel else float("nan")


def has_ambiguous_temperature(file: MapFile) -> bool:
    """Return whether `file` may be in K_CMB or K_RJ, and the two differ at its frequency."""
    if file.frequency is None or file.is_cmb_mission or not _is_plain_kelvin(file.unit):
        return False
    ghz = file.frequency.ghz
    ratio = get_channel_at(ghz).mjy_sr_per_kelvin / (RAYLEIGH_JEANS_MJY_SR * ghz**2)
    return bool(abs(ratio - 1) > _MAX_CONVENTION_ERROR)


def _is_plain_kelvin(unit: str) -> bool:
    """Return whether `unit` is a multiple of K that names no temperature convention."""
    _, base = parse_unit(unit) or (1.0, "")
    return base == "K" and not re.search("cmb|thermo", unit, re.IGNORECASE)


def compute_unit_factor(file: MapFile, trained_unit: str) -> float:
    """Return the factor from the unit of `file` to `trained_unit`, or 1 if either is unknown."""
    file_unit, model_unit = parse_unit(file.unit), parse_unit(trained_unit)
    if file_unit is None or model_unit is None:
        parsed_unit = file_unit or model_unit
        unparsed = file.unit if file_unit is None else trained_unit
        if not (parsed_unit and re.search(r"(K|Jy).*[\d²³]", unparsed)):
            return 1.0
    if model_unit and file_unit and file_unit[1] == "Krj" and _is_plain_kelvin(trained_unit):
        return file_unit[0] / model_unit[0]
    if file_unit is None or model_unit is None or file_unit[1] != model_unit[1]:
        raise InputError(
            f"{file.path} is in {file.unit}, but the model was trained in {trained_unit}. "
            "Convert the map."
        )
    return file_unit[0] / model_unit[0]


def parse_unit(unit: str) -> tuple[float, str] | None:
    """Return the factor and base of a unit that is linear in K or Jy, or else None."""
    for word, symbol in _SPELLINGS.items():
        unit = re.sub(word, symbol, unit, flags=re.IGNORECASE)
    match = _UNIT.fullmatch(_RECIPROCAL.sub(r"/\1", unit))
    if match is None or _EXPONENT.match(re.sub(r"(?i)cmb|rj|sr|[^\w²³¹]|_", "", match[3])):
        return None
    prefix, base, kind = match.groups()
    kind = re.sub(r"\W", "", kind).lower()
    return _PREFIXES[prefix], base + ("" if kind in ("cmb", "thermodynamic") else kind)


def _get_stem(file: MapFile) -> str:
    name = os.fsencode(file.path.name).decode(errors="replace")  # it need not be UTF-8
    return re.sub(r"\.(fits?|fts)(\.gz|\.fz)?$", "", name, flags=re.IGNORECASE)


def _get_sort_key(label: str) -> tuple[float, str]:
    frequency = parse_frequency(label)
    return (frequency.ghz if frequency else float("inf"), label)
