"""Measures from a stamp's secondary peaks: second nuclei, clumps, companions and chance pairs."""

from typing import NamedTuple

import numpy as np

from anomaly.models.morphology.segmentation import SEPARATE_SADDLE_RATIO, SegmentedGalaxies
from anomaly.models.morphology.watershed import CUBED_FLUX, FLUX, PEAK, SADDLE_LEVEL, X, Y

# The separation, in summed radii, at which a companion has half weight.
_PAIR_SEPARATION_SCALE = 5.0
_DISCONNECTED_WEIGHT = 0.3  # the weight of a companion that no flux connects to the galaxy
_MAX_FLUX_RATIO = 2.0  # a source brighter than this multiple of the galaxy is down-weighted
_FIELD_INNER_RADIUS = 1 / 4  # of the stamp's width; sources beyond it estimate the field density
# As fractions of a peak's height: with a prominence below the first it is part of a disc, and above
# the second it is a separate source.
_MIN_PROMINENCE, _FULL_PROMINENCE = 0.15, 0.4
_CLUMP_COUNT_SCALE = 6  # the clump count that gives a fraction of 0.5
_TRUE_PAIR_FRACTION = 0.1  # the approximate fraction of galaxies with a physical companion


class CompanionMeasures(NamedTuple):
    """Measures of each galaxy's neighbours. All arrays are (B,), with values between 0 and 1."""

    fractions: dict[str, np.ndarray]  # by peculiarity name
    chance_pair: np.ndarray  # the probability of a chance projection at this field density
    halo: np.ndarray  # the fraction of the nucleus's height due to a much larger source's halo


class _SourceProperties:
    """The (B, n) properties of each stamp's sources, relative to the central galaxy."""

    def __init__(self, galaxies: SegmentedGalaxies) -> None:
        table, self.size_px = (
            np.moveaxis(galaxies.source_table, -1, 0),
            galaxies.source_flux.shape[-1],
        )
        self.peak, self.noise = galaxies.peak[:, None], galaxies.noise[:, None]
        self.height, self.flux = table[PEAK] + 1e-20, table[FLUX] + 1e-20
        self.is_used, self.saddle_level, self.cubed_flux = (
            table[PEAK] > 0,
            table[SADDLE_LEVEL],
            table[CUBED_FLUX],
        )
        positions = table[[Y, X]]
        self.distance = np.hypot(*(positions - galaxies.nucleus.T[..., None]))
        self.at_edge = (positions.min(axis=0) < 1) | (positions.max(axis=0) > self.size_px - 2)
        connected_distance = np.where(self.is_used & (self.saddle_level > 0), self.distance, np.inf)
        self.galaxy_index = np.arange(len(connected_distance)), connected_distance.argmin(axis=1)
        self.flux_ratio = self.flux / self.flux[self.galaxy_index][:, None].astype(float)
        self.prominence = 1 - self.saddle_level / np.minimum(self.height, self.peak)
        self.distinctness = np.clip(self.prominence / _MIN_PROMINENCE, 0, 1)
        self.significance = self.is_used * self.height**2 / (self.height**2 + (3 * self.noise) ** 2)
        self.significance[self.galaxy_index] = 0


def measure_companions(galaxies: SegmentedGalaxies) -> CompanionMeasures:
    """Measure the companions, second nucleus and clumps of each of `galaxies`."""
    sources = _SourceProperties(galaxies)
    weight = _compute_pair_weights(sources)
    total = weight.sum(axis=1)
    # The clumps of a disc are numerous and similar, and have low prominence.
    *_, runner_up, best = np.sort(
        weight * np.interp(sources.prominence, (_MIN_PROMINENCE, _FULL_PROMINENCE), (0, 1))
    ).T
    dominant_weight = np.maximum(best - runner_up - (total - weight.max(axis=1)) / 2, 0)
    fractions = {"companion": dominant_weight / (1 + dominant_weight), "pair": total / (1 + total)}
    chance = (weight * _compute_chance_probabilities(sources)).sum(axis=1) / (total + 0.05)
    # A source on a steep halo has no local maximum, so its nucleus ends up at the stamp's edge.
    is_off_centre = np.abs(galaxies.nucleus / (sources.size_px - 1) - 0.5).max(axis=1) > 0.4
    return CompanionMeasures(
        fractions | _measure_clumps(sources),
        chance,
        np.maximum(_measure_halo_fraction(sources), is_off_centre),
    )


def _compute_pair_weights(sources: _SourceProperties) -> np.ndarray:
    """Return each source's weight as a companion: about 1 for an equal galaxy in contact."""
    radius = np.sqrt(sources.flux / sources.height / np.pi)
    galaxy_radius = radius[sources.galaxy_index][:, None]
    weight = np.minimum(sources.flux_ratio, _MAX_FLUX_RATIO**2 / sources.flux_ratio)
    weight *= sources.significance * sources.distinctness * ~sources.at_edge
    weight *= np.minimum(radius / galaxy_radius, 1) ** 2  # stars are smaller than the galaxy
    weight *= np.where(sources.saddle_level > 0, 1, _DISCONNECTED_WEIGHT)
    return weight / (
        1 + (sources.distance / (_PAIR_SEPARATION_SCALE * (radius + galaxy_radius))) ** 4
    )


def _compute_chance_probabilities(sources: _SourceProperties) -> np.ndarray:
    """Return the probability that each source is a chance projection.

    It follows from the number of field sources that are as bright as the fainter of the pair.
    """
    flux, distance = sources.flux, sources.distance / sources.size_px
    is_separate = (sources.saddle_level < SEPARATE_SADDLE_RATIO * sources.height) & (
        distance > _FIELD_INNER_RADIUS
    )
    in_field = sources.significance * is_separate
    fainter = np.minimum(flux, flux[sources.galaxy_index][:, None])
    relative_flux = np.minimum(flux[:, None] / fainter[..., None], 1)
    count = (relative_flux @ in_field[..., None])[..., 0] - in_field
    expected = count.clip(0) * np.pi * distance**2 / (1 - np.pi * _FIELD_INNER_RADIUS**2)
    return expected / (expected + _TRUE_PAIR_FRACTION)


def _measure_halo_fraction(sources: _SourceProperties) -> np.ndarray:
    """Return the fraction of the nucleus's height that is the halo of a much larger source."""
    ratio = sources.flux_ratio
    dominance = np.where(sources.at_edge, np.minimum(ratio, 1), np.interp(ratio, (3, 10), (0, 1)))
    return (sources.is_used * dominance * sources.saddle_level / sources.peak).max(axis=1)


def _measure_clumps(sources: _SourceProperties) -> dict[str, np.ndarray]:
    """Return `second_nucleus` and `clumps`, from cubed flux so that each peak dominates."""
    peak_fractions = np.sort(sources.cubed_flux * sources.is_used)[:, ::-1].astype(float)
    peak_fractions /= peak_fractions.sum(axis=1, keepdims=True) + 1e-60
    peak_fractions *= sources.peak / (sources.peak + 5 * sources.noise)
    # A spiral's two arms give similar second and third peaks, which cancel here.
    brightest = sources.galaxy_index[0], (sources.cubed_flux * sources.significance).argmax(axis=1)
    second = (peak_fractions[:, 1] - peak_fractions[:, 2]) * sources.distinctness[brightest]
    # Further peaks are soft-counted: one with a tenth of the first's height counts 0.3.
    count = ((peak_fractions[:, 2:] / (peak_fractions[:, :1] + 1e-60)) ** (1 / 6)).sum(axis=1)
    return {"second_nucleus": second, "clumps": count / (count + _CLUMP_COUNT_SCALE)}
