"""Checks on the pixel values of the bands, shared by tile and patch models."""

import logging
from collections.abc import Mapping

import numpy as np

from anomaly.errors import InputError
from anomaly.sky.maps.apodisation import NARROW_TAPER_PX, classify_taper, grow_holes
from anomaly.sky.maps.exclusions import Exclusions
from anomaly.sky.maps.indexed_map import IndexedMap
from anomaly.sky.maps.reader import MapFile

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 100_000
_MIN_RELATIVE_RESIDUAL = 1e-4  # of a band's fit to the other bands, in units of its own scale
_UNTAPERED_WEIGHT = 0.999


def mark_missing(
    sky: IndexedMap, file: MapFile, zeros: str, exclusions: Exclusions, *, has_other_bands: bool
) -> None:
    """Set a band's masked zeros and their taper to NaN, in place.

    Raises:
        InputError: The band is a mask, is empty, or has a taper that `data.mask` does not cover.
    """
    values = sky.values
    if has_other_bands and is_mask(values):
        raise InputError(
            f"{file.path} is a mask, not a band. Remove it from data.maps, and pass it as "
            "data.mask to exclude that sky, or as mask= to evaluate against it."
        )
    taper = classify_taper(sky) if file.needs_validation and zeros != "data" else "none"
    if zeros == "missing" or (zeros == "auto" and (taper != "none" or has_masked_zeros(values))):
        log.info("Treating the zeros of %s as missing (see data.zeros).", file.path.name)
        values[values == 0] = np.nan
    if taper == "wide" and exclusions.mask:
        pixels = sky.get_pixels(np.arange(len(values)))
        is_masked = exclusions.find_masked(
            pixels, sky.nside, file.frame, nested=sky.nested, threshold=_UNTAPERED_WEIGHT
        )
        values[is_masked] = np.nan
        taper = classify_taper(sky)
    if taper == "wide":
        raise InputError(
            f"{file.path} appears to be apodised: its values taper to 0 at its holes or edges, "
            "which would be detected as anomalies. Use the map without apodisation, or set "
            "data.mask to the apodised mask to exclude the whole taper. If the taper is signal, "
            "set data.zeros=data."
        )
    if taper == "narrow":
        log.info("%s: excluding %d attenuated pixels at each edge.", file.path, NARROW_TAPER_PX)
        grow_holes(sky, NARROW_TAPER_PX)
    if np.isnan(values).all():
        raise InputError(f"{file.path} has no valid pixel. Check the file or data.column.")


def validate_independent_channels(channels: Mapping[str, np.ndarray]) -> None:
    """Reject channels that make the covariance between channels singular.

    Args:
        channels: The values on the searched pixels, keyed by a description for error messages.

    Raises:
        InputError: One of several channels is constant, or is a linear function of the others.
    """
    if len(channels) == 1:
        return
    samples: dict[str, np.ndarray] = {}
    for name, values in channels.items():
        if values.min() == values.max():
            raise InputError(
                f"{name} is constant ({values[0]:g}) on the searched sky. Remove it from "
                "data.maps, or check data.column and data.stokes."
            )
        sample = values[:: len(values) // _SAMPLE_SIZE | 1].astype(float)
        if sample.std() == 0 or len(sample) <= 2 * len(channels):
            continue
        if sources := _find_linear_dependencies(sample, samples):
            raise InputError(
                f"{name} is a duplicate or a linear function of {' and '.join(sources)}, so it "
                "has no independent data. Remove one of them from data.maps."
            )
        samples[name] = sample


def _find_linear_dependencies(sample: np.ndarray, others: Mapping[str, np.ndarray]) -> list[str]:
    """Return the names in `others` whose affine combination equals `sample`, if there is one."""
    if not others:
        return []
    columns = np.column_stack([*others.values(), sample])
    stds = columns.std(0)
    standardised = (columns - columns.mean(0)) / stds
    weights = np.linalg.lstsq(standardised[:, :-1], standardised[:, -1])[0]
    residual = np.std(standardised[:, -1] - standardised[:, :-1] @ weights)
    # The quantile range, unlike the std, is not inflated by a bright source common to all bands.
    scale = np.ptp(np.quantile(standardised[:, -1], [0.16, 0.84])) / 2
    magnitudes = np.sqrt(np.square(columns).mean(0)) / stds
    rounding = np.finfo(np.float32).eps / 2 * magnitudes @ np.abs([*weights, 1])
    if residual > _MIN_RELATIVE_RESIDUAL * scale + rounding or residual > 0.1:
        return []
    return [name for name, weight in zip(others, weights, strict=True) if abs(weight) > 1e-3]


def has_masked_zeros(values: np.ndarray) -> bool:
    """Return whether a RING map was multiplied by a mask: runs of zeros adjoin typical values.

    The zeros of a count map, and model tails that decay to zero, are data.
    """
    is_zero = values == 0
    if not (is_zero[1:] & is_zero[:-1]).any():
        return False
    is_nonzero = ~is_zero & np.isfinite(values)
    sample = values[is_nonzero][:: max(1, len(values) // 100_000)]
    edge_values = values[1:][is_nonzero[1:] & is_zero[:-1]]
    if (
        is_nonzero.mean() < 0.02
        or len(edge_values) == 0
        or len(np.unique(sample)) < len(sample) / 2
    ):
        return False
    return bool(np.median(np.abs(edge_values)) > 0.3 * np.median(np.abs(sample)))


def is_mask(values: np.ndarray) -> bool:
    """Return whether `values` are in [0, 1] and often exactly 1, as even in an apodised mask."""
    sample = values[:: len(values) // 100_000 | 1]
    return bool((sample == 1).mean() > 0.01 and not ((values < 0) | (values > 1)).any())
