"""The named peculiarity measures and general properties of a segmented galaxy.

Each peculiarity is a flux fraction or a contrast, and is 0 for a smooth ellipse. The noise is
subtracted from its numerator and added to its denominator, so a faint galaxy scores only if the
feature is significant.
"""

import numpy as np

from anomaly.models.morphology.arcs import measure_arcs
from anomaly.models.morphology.companions import measure_companions
from anomaly.models.morphology.polar import (
    HARMONIC_COUNT,
    RADII,
    compute_ellipses,
    compute_harmonics,
    compute_moments,
    compute_ring_means,
    integrate_profile,
    rotate_samples_180,
    sample_rings,
)
from anomaly.models.morphology.rings import measure_plateaus
from anomaly.models.morphology.segmentation import SEPARATE_SADDLE_RATIO, SegmentedGalaxies
from anomaly.models.morphology.structure import DETAIL_NAMES, measure_details
from anomaly.samples import StatName

PECULIARITIES: tuple[StatName, ...] = (
    "asymmetry",  # flux that is not symmetric under a 180° rotation about the centroid
    "lopsided_core",  # the same about the nucleus, in the inner region
    "tail",  # the same about the centroid, in the outskirts
    "companion",  # one separate nearby source of similar size and flux
    "second_nucleus",  # the second peak's fraction of the cubed flux
    "clumps",  # the number of further peaks
    "bend",  # the third angular harmonic: a curved or triangular shape
    "distortion",  # departure from nested ellipses
    "twist",  # departure from the best mirror symmetry
    "ring",  # a plateau or a ridge at all angles
    "arc",  # a thin, curved ridge, attached or not
    "pair",  # all nearby sources of similar size and flux, separate or not
    "lopsided_group",  # the first harmonic of the galaxy and all connected sources
)
STAT_NAMES: tuple[StatName, ...] = (*PECULIARITIES, "chance_pair")
TRAITS = ("size", "roundness", "concentration", "brightness", "signal_to_noise", "crowding")
# The prefix keeps a feature out of the `peculiarity` detector's score.
FEATURE_NAMES = PECULIARITIES + TRAITS + tuple(f"detail_{name}" for name in DETAIL_NAMES)

IS_INNER_RING, IS_BODY_RING = RADII < 1.5, RADII < 2.5
# Unweighted, the many details would dominate a distance. The reranker standardises its features, so
# this weight does not affect it.
DETAIL_WEIGHT = 0.1
_PLATEAU_WEIGHT = 3.0  # makes a clear ring score about as much as a clear asymmetry
_MIRROR_PHASES = np.exp(
    1j * np.outer(range(HARMONIC_COUNT), np.linspace(0, 2 * np.pi, 192, endpoint=False))
)


def measure_galaxies(galaxies: SegmentedGalaxies, blur_px: float) -> dict[str, np.ndarray]:
    """Return a (B,) array for each of `FEATURE_NAMES` and `STAT_NAMES`, on comparable scales.

    Fractions are returned as square roots, so that no single one dominates a sum.
    """
    flux, peak, noise = galaxies.galaxy_flux, galaxies.peak, galaxies.noise
    centroid, covariance = compute_moments(flux)
    radii, axes = compute_ellipses(covariance)
    minor, major = radii.T / blur_px
    nucleus_samples, centroid_samples = (
        sample_rings(flux, centre, axes) for centre in (galaxies.nucleus, centroid)
    )
    group_flux = np.minimum(
        galaxies.source_flux, galaxies.saddle_level * (1 / SEPARATE_SADDLE_RATIO)
    )
    fractions = _measure_asymmetries(nucleus_samples, centroid_samples, noise[:, None])
    companions = measure_companions(galaxies)
    fractions |= {"lopsided_group": _measure_lopsidedness(group_flux, noise)} | companions.fractions
    galaxy_fraction = _sum_pixels(flux) / _sum_pixels(
        galaxies.source_flux * (galaxies.saddle_level > 0)
    )
    visibility = _compute_visibility(minor, peak / noise)
    # A larger source's halo causes spurious asymmetry, but does not affect `pair`.
    reliability = visibility * (1 - companions.halo) ** 2 * np.minimum(5 * galaxy_fraction, 1)
    values = {name: np.sqrt(reliability * fraction) for name, fraction in fractions.items()}
    values["pair"] = np.sqrt(visibility * fractions["pair"])

    arc, closed_arc = measure_arcs(galaxies, blur_px)
    # Suppress the plateaus that lopsided arms and the edge of another source's halo cause.
    symmetry = (1 - np.sqrt(fractions["lopsided_core"])).clip(0) * (1 - 3 * companions.halo).clip(0)
    plateau = measure_plateaus(galaxies) * np.sqrt(reliability) * symmetry
    profile = compute_ring_means(nucleus_samples)
    values |= {
        "arc": arc,
        "ring": np.maximum(_PLATEAU_WEIGHT * plateau, closed_arc / 2),
        "chance_pair": companions.chance_pair,
        "size": np.log(minor * major) / 8,
        "roundness": minor / major / 2,
        "concentration": integrate_profile(profile * (RADII < 0.75))
        / _integrate_with_noise(profile, noise[:, None]),
        "brightness": peak / (1 + peak),
        "signal_to_noise": np.log1p(peak / noise) / 10,
        "crowding": (1 - galaxy_fraction) / 2,
    }
    details = measure_details(galaxies, nucleus_samples, centroid, covariance, blur_px)
    return values | {f"detail_{name}": DETAIL_WEIGHT * value for name, value in details.items()}


def _compute_visibility(width_sigmas: np.ndarray, signal_to_noise: np.ndarray) -> np.ndarray:
    """Return a weight that is near 1, but lower for a poorly resolved or faint source.

    Such sources are common in deep fields, where blends, dust and noise make them asymmetric.
    """
    resolved = 1 / (1 + (2.5 / width_sigmas) ** 2)
    significant = 1 / (1 + (8 / signal_to_noise) ** 2)
    return resolved * significant


def _sum_pixels(images: np.ndarray) -> np.ndarray:
    return images.reshape(len(images), -1).sum(axis=1)


def _integrate_with_noise(
    profile: np.ndarray, noise: np.ndarray, zone: np.ndarray = IS_BODY_RING
) -> np.ndarray:
    """Integrate the (B, RADII) `profile`, with 2 σ of `noise` added on the rings in `zone`."""
    return integrate_profile(profile + 2 * noise * zone)


def _compute_excess_profile(difference: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return the mean on each ring of the amount by which |`difference`| exceeds (B, 1) `noise`."""
    return compute_ring_means(np.maximum(np.abs(difference) - noise[..., None], 0))


def _measure_asymmetries(
    nucleus_samples: np.ndarray, centroid_samples: np.ndarray, noise: np.ndarray
) -> dict[str, np.ndarray]:
    """Return six asymmetry fractions from the ring samples about the nucleus and the centroid."""
    nucleus_profile, profile = (
        compute_ring_means(nucleus_samples),
        compute_ring_means(centroid_samples),
    )
    total_flux, core_flux = (
        _integrate_with_noise(profile, noise),
        _integrate_with_noise(nucleus_profile * IS_INNER_RING, noise, IS_INNER_RING),
    )
    asymmetric = _compute_excess_profile(
        centroid_samples - rotate_samples_180(centroid_samples), noise
    )
    medians = np.sort(nucleus_samples)[..., nucleus_samples.shape[-1] // 2, None]
    harmonics = compute_harmonics(centroid_samples)
    powers = harmonics.real**2 + harmonics.imag**2
    # A ring's convolution with itself is its overlap with its reflection in each axis.
    overlap = ((RADII @ harmonics**2)[:, None] @ _MIRROR_PHASES).real.max(axis=(1, 2))
    mirror_residual = (
        2 * ((RADII @ powers).sum(axis=1) - overlap)
        - integrate_profile(noise**2 * (profile > 0)) / 4
    )
    total_power = integrate_profile(
        compute_ring_means(centroid_samples**2) + 4 * noise * (profile + noise) * IS_BODY_RING
    )
    return {
        "asymmetry": integrate_profile(asymmetric) / total_flux,
        "lopsided_core": integrate_profile(
            _compute_excess_profile(nucleus_samples - rotate_samples_180(nucleus_samples), noise)
            * IS_INNER_RING
        )
        / core_flux,
        "tail": integrate_profile(asymmetric * ~IS_INNER_RING) / total_flux,
        "bend": integrate_profile(np.sqrt(np.maximum(powers[..., 3] - (noise / 4) ** 2, 0)))
        / total_flux,
        "distortion": integrate_profile(_compute_excess_profile(nucleus_samples - medians, noise))
        / _integrate_with_noise(nucleus_profile, noise),
        "twist": np.sqrt(np.maximum(mirror_residual, 0) / total_power),
    }


def _measure_lopsidedness(flux: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return the amplitude of the first harmonic of `flux`, relative to the total flux."""
    centroid, covariance = compute_moments(flux)
    harmonics = np.abs(
        compute_harmonics(sample_rings(flux, centroid, compute_ellipses(covariance)[1]))[..., :2]
    )
    first_harmonic = np.maximum(harmonics[..., 1] - noise[:, None] / 4, 0)
    return integrate_profile(first_harmonic) / _integrate_with_noise(
        harmonics[..., 0], noise[:, None]
    )
