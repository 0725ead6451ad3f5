"""Structural features that are not peculiarities, as input for the label-trained ranker.

They separate cases that the peculiarity measures confuse, such as a patchy disc and a smooth tidal
tail. Logarithms are scaled to have about the same variance as the flux fractions.
"""

import numpy as np

from anomaly.models.morphology.polar import (
    ANGLE_COUNT,
    HARMONIC_COUNT,
    RADII,
    compute_harmonics,
    compute_moments,
    compute_ring_means,
    integrate_profile,
)
from anomaly.models.morphology.segmentation import SegmentedGalaxies
from anomaly.parallel import compile_kernel

PROFILE_RINGS = (2, 5, 9, 14, 20)
ZONES = {"core": slice(0, 6), "disc": slice(6, 12), "rim": slice(12, 24)}
HARMONICS = {"m1": [1], "m2": [2], "m3": [3], "m4": [4], "fine": list(range(5, 13))}
DETAIL_NAMES = (
    *(f"profile_{ring}" for ring in PROFILE_RINGS),  # log of ring mean over peak
    *(f"{zone}_{name}" for zone in ZONES for name in HARMONICS),  # Fourier amplitudes
    "winding_m1",  # how consistently a harmonic's phase rotates with radius, as in a spiral
    "winding_m2",
    "outward_rise",  # the fraction of the gradient that rises away from the nucleus
    "sideways_slope",  # the fraction that is tangential
    "valleys",  # positive curvature: dust lanes and the gaps between arms
    "ridges",  # arms and filaments
    "knots",
    "gini",  # Lotz et al. (2004), on the flux above the threshold
    "m20",
)
_HARMONIC_GROUPS = np.array(
    [np.isin(range(HARMONIC_COUNT), orders) for orders in HARMONICS.values()], "f4"
).T
_GINI_GRID_SIZE = 36  # the approximate number of pixels per axis for the Gini coefficient


def measure_details(
    galaxies: SegmentedGalaxies,
    nucleus_samples: np.ndarray,
    centroid: np.ndarray,
    covariance: np.ndarray,
    blur_px: float,
) -> dict[str, np.ndarray]:
    """Return a (B,) array for each of `DETAIL_NAMES`, from the ring samples and the moments."""
    peak, noise = galaxies.peak[:, None, None], galaxies.noise[:, None, None]
    valleys, ridges, knots = _measure_texture(
        _apply_sqrt_stretch(galaxies.source_flux, peak, noise),
        galaxies.galaxy_flux
        * _compute_body_weight(galaxies.galaxy_flux, peak, noise)
        / (galaxies.source_flux + 1e-30),
        galaxies.nucleus.astype(np.float32),
        np.float32(blur_px),
    )
    texture = {"valleys": 4e3 * valleys, "ridges": 4e3 * ridges, "knots": 4e4 * knots}
    return (
        _measure_harmonics(nucleus_samples, peak[:, 0], noise[:, 0])
        | _measure_gradients(nucleus_samples, peak, noise)
        | {name: np.log1p(value) / 5 for name, value in texture.items()}
        | _measure_gini_m20(galaxies.galaxy_flux, centroid, covariance)
    )


def _measure_harmonics(
    nucleus_samples: np.ndarray, peak: np.ndarray, noise: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the radial profile, Fourier amplitude and winding features."""
    harmonics = compute_harmonics(nucleus_samples)
    profile = harmonics[..., 0].real + noise
    flux, levels = profile * RADII, np.log(profile / (peak + noise)) / 8
    values = {f"profile_{ring}": levels[:, ring] for ring in PROFILE_RINGS}
    amplitudes = np.sqrt((harmonics.real**2 + harmonics.imag**2) @ _HARMONIC_GROUPS)
    for zone, rows in ZONES.items():
        fractions = RADII[rows] @ amplitudes[:, rows] / flux[:, rows].sum(axis=1, keepdims=True)
        values |= {f"{zone}_{name}": np.sqrt(fractions[:, n]) for n, name in enumerate(HARMONICS)}
    for order in (1, 2):
        harmonic = harmonics[..., order] * np.sqrt(RADII / profile)
        winding = np.abs((harmonic[:, 2:] * harmonic[:, :-2].conj()).imag.sum(axis=1))
        values[f"winding_m{order}"] = np.sqrt(winding / flux.sum(axis=1))
    return values


def _compute_body_weight(flux: np.ndarray, peak: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return a weight that is near 1 in the bright region and falls to 0 in the outskirts."""
    return flux / (flux + (0.1 * peak + 2 * noise))


def _apply_sqrt_stretch(flux: np.ndarray, peak: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Apply a square-root stretch to `flux`, so that the nucleus does not dominate the disc."""
    normaliser = peak + 2 * noise
    return np.sqrt(flux * (1 / normaliser) + (2 * noise / normaliser + 0.02))


def _measure_gradients(
    nucleus_samples: np.ndarray, peak: np.ndarray, noise: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the fractions of the gradient that are positive radial, and tangential."""
    stretched, weight = (
        _apply_sqrt_stretch(nucleus_samples, peak, noise),
        _compute_body_weight(nucleus_samples, peak, noise),
    )
    radial = np.gradient(stretched, RADII[1] - RADII[0], axis=1)
    tangential = np.abs(np.roll(stretched, 1, -1) - np.roll(stretched, -1, -1))
    tangential *= (ANGLE_COUNT / (4 * np.pi * RADII))[:, None]
    total, positive_radial, total_tangential = (
        integrate_profile(compute_ring_means(weight * slope))
        for slope in (np.sqrt(radial**2 + tangential**2), np.maximum(radial, 0), tangential)
    )
    total += 1e-12
    return {
        "outward_rise": np.sqrt(positive_radial / total),
        "sideways_slope": total_tangential / total,
    }


@compile_kernel(fastmath=True)
def _measure_texture(
    stretched: np.ndarray, weight: np.ndarray, nucleus: np.ndarray, blur_px: float
) -> np.ndarray:
    """Return the (3, B) weighted means of valley, ridge and knot strength outside the nucleus.

    They are computed from the eigenvalues of the Hessian.
    """
    size_px, lag = stretched.shape[-1], max(1, round(blur_px))
    means, zero, half = np.zeros((3, len(stretched)), np.float32), np.float32(0), np.float32(0.5)
    for n in range(len(stretched)):
        valleys, ridges, knots, weights = zero, zero, zero, np.float32(1e-9)
        for y in range(lag, size_px - lag):
            up, row, down, weight_row = (
                stretched[n, y - lag],
                stretched[n, y],
                stretched[n, y + lag],
                weight[n, y],
            )
            for left in range(size_px - 2 * lag):
                x, right = np.uint64(left + lag), np.uint64(left + 2 * lag)
                dy, dx = np.float32(y) - nucleus[n, 0], np.float32(np.int32(x)) - nucleus[n, 1]
                pixel_weight = weight_row[x] * np.float32(
                    dy * dy + dx * dx > np.float32(9) * blur_px * blur_px
                )
                yy, xx = half * (up[x] + down[x]), half * (row[left] + row[right])
                xy = half * half * (down[right] + up[left] - down[left] - up[right])
                mean, half_difference = (
                    xx + yy - row[x] - row[x],
                    np.sqrt((xx - yy) * (xx - yy) + xy * xy),
                )
                upper, lower = mean + half_difference, mean - half_difference
                valleys += pixel_weight * max(upper - abs(lower), zero)
                ridges += pixel_weight * max(-lower - abs(upper), zero)
                knots, weights = knots + pixel_weight * max(-upper, zero), weights + pixel_weight
        weights *= (lag / blur_px) * (lag / blur_px)
        means[0, n], means[1, n], means[2, n] = valleys / weights, ridges / weights, knots / weights
    return means


def _measure_gini_m20(
    flux: np.ndarray, centroid: np.ndarray, covariance: np.ndarray
) -> dict[str, np.ndarray]:
    step, rows = max(1, flux.shape[-1] // _GINI_GRID_SIZE), np.arange(len(flux))
    levels = np.sort(flux[:, ::step, ::step].reshape(len(flux), -1))[:, ::-1]
    enclosed = levels.cumsum(axis=1)
    enclosed /= enclosed[:, -1:] + 1e-30
    positive_count = np.maximum(np.count_nonzero(levels > 0, axis=1), 1)
    gini = 1 - 2 * (1 - enclosed).sum(axis=1) / positive_count
    level = levels[rows, (enclosed >= 0.2).argmax(axis=1)]
    bright_centroid, bright_covariance = compute_moments(flux * (flux >= level[:, None, None]))
    bright_moment = np.trace(bright_covariance, axis1=1, axis2=2) + np.square(
        bright_centroid - centroid
    ).sum(axis=1)
    return {
        "gini": gini,
        "m20": np.log(0.2 * bright_moment / np.trace(covariance, axis1=1, axis2=2)) / 8,
    }
