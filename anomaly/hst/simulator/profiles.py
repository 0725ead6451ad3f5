"""Light profiles of ordinary galaxies and stars, centred in a square with a peak of 1."""

import numpy as np
from scipy import ndimage

from anomaly.samples import FWHM_PER_SIGMA

PSF_FWHM_PX = 2.6
ORDINARY_KINDS = ("elliptical", "disc", "spiral", "edge_on")


def make_rotated_grid(radius_px: int, angle: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets along and across `angle`, on a square of 2 × `radius_px` + 1 pixels."""
    steps = np.arange(-radius_px, radius_px + 1, dtype=np.float32)
    x, y = steps[None, :], steps[:, None]
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    return x * cos + y * sin, y * cos - x * sin


def evaluate_gaussian(offset: np.ndarray, width: float) -> np.ndarray:
    return np.exp(-0.5 * (offset / width) ** 2)


def evaluate_sersic(radius: np.ndarray, half_light_radius: float, index: float) -> np.ndarray:
    """Evaluate a Sérsic profile of `index`, with its cusp softened over half a pixel."""
    return np.exp(-(2 * index - 1 / 3) * (np.hypot(radius, 0.5) / half_light_radius) ** (1 / index))


def convolve_with_psf(flux: np.ndarray) -> np.ndarray:
    """Taper a square to 0 at its edge, convolve it with the PSF, and scale its peak to 1."""
    radius_px = len(flux) // 2
    taper = np.clip(4 * (1 - np.hypot(*make_rotated_grid(radius_px, 0)) / radius_px), 0, 1)
    blurred = ndimage.gaussian_filter(flux * taper, PSF_FWHM_PX / FWHM_PER_SIGMA)
    return (blurred / blurred.max()).astype(np.float32)


def render_ordinary_galaxy(rng: np.random.Generator, kind: str, half_light_px: float) -> np.ndarray:
    """Render a galaxy of one of the `ORDINARY_KINDS`, with a random orientation."""
    along, across = make_rotated_grid(int(min(6 * half_light_px + 6, 70)), rng.uniform(0, np.pi))
    axis_ratio_range = {"elliptical": (0.6, 1), "edge_on": (0.15, 0.3)}.get(kind, (0.45, 1))
    across /= rng.uniform(*axis_ratio_range)
    radius = np.hypot(along, across)
    if kind == "elliptical":
        return convolve_with_psf(evaluate_sersic(radius, half_light_px, rng.uniform(2, 4)))
    disc = evaluate_sersic(radius, half_light_px, 1)
    if kind == "spiral":
        winding = np.log(radius / half_light_px + 0.1) / np.tan(np.radians(rng.uniform(15, 30)))
        phase = 2 * (np.arctan2(across, along) + float(rng.choice([-1, 1])) * winding)
        arms = np.cos(phase + rng.uniform(0, 2 * np.pi)) * np.minimum(radius / half_light_px, 1)
        disc *= 1 + rng.uniform(0.3, 0.6) * arms
    return convolve_with_psf(
        disc + rng.uniform(0, 2) * evaluate_sersic(radius, half_light_px / 4, 1)
    )


def render_star() -> np.ndarray:
    """Render the PSF, with the wings and four diffraction spikes of a bright star."""
    along, across = make_rotated_grid(70, np.pi / 4)
    radius = np.hypot(along, across)
    wings = 0.02 / (1 + (radius / 2) ** 2) ** 1.6
    spikes = (
        0.01
        * (evaluate_gaussian(along, 0.6) + evaluate_gaussian(across, 0.6))
        / (1 + (radius / 6) ** 2)
    )
    return convolve_with_psf((radius == 0) + 0.15 * (wings + spikes))


def add_at_position(canvas: np.ndarray, flux: np.ndarray, x: int, y: int) -> None:
    """Add the square `flux`, centred on (`x`, `y`), to a (..., height, width) `canvas`."""
    size_px = flux.shape[-1]
    bottom, left = y - size_px // 2, x - size_px // 2
    target = canvas[
        ..., max(bottom, 0) : max(bottom + size_px, 0), max(left, 0) : max(left + size_px, 0)
    ]
    target += flux[..., max(-bottom, 0) :, max(-left, 0) :][
        ..., : target.shape[-2], : target.shape[-1]
    ]
