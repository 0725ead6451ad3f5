"""Generates a null simulation of a set of smoothed maps.

    simulation = the data's largest scales + a stationary Gaussian field + a modulated field

The stationary field models the CMB, the infrared background and the noise. The modulated field
models cirrus: its amplitude follows the Galactic brightness. The cross-band spectra of both are
estimated on patches of the data, excluding patches with excess power.
"""

import logging
from collections.abc import Iterator, Sequence

import ducc0
import healpy as hp
import numpy as np
from scipy import fft, interpolate, ndimage, signal

from anomaly.parallel import get_core_count
from anomaly.progress import track_progress
from anomaly.sky.maps.healpix import compute_pixel_deg, get_ring_geometry
from anomaly.sky.maps.smoothing import Smoother
from anomaly.sky.patches.centres import ValidSphere, draw_accepted_points
from anomaly.sky.patches.projection import Gnomonic

log = logging.getLogger(__name__)

_LARGE_SCALE_FWHMS = 24  # wider structure is copied from the data
_BRIGHTNESS_FWHMS = 4
# Cirrus is clumpier than its smoothed brightness. This log-normal scatter was tuned so that
# simulated skies and their null simulations have similar false alarm counts, at Nside 256 to 1024.
_CLUMPINESS, _CLUMP_FWHMS = 0.6, 0.7
_PATCH_FWHMS = 64
_PATCH_COUNT = 400


def simulate_null_bands(
    bands: Sequence[np.ndarray],
    sphere: ValidSphere,
    resolution_deg: float,
    rng: np.random.Generator,
) -> Iterator[np.ndarray]:
    """Yield a simulation of each RING map in `bands`, in its unit, NaN outside `sphere`."""
    log.info("Generating a null simulation of the maps, to estimate false alarms.")
    valid, nside = sphere.valid, sphere.nside
    brightness = _estimate_brightness(
        bands, valid, Smoother(_BRIGHTNESS_FWHMS * resolution_deg, nside)
    )
    large_scale_smoother = Smoother(min(_LARGE_SCALE_FWHMS * resolution_deg, 45), nside)
    large_scales = [
        large_scale_smoother(np.where(valid, band, np.float32(np.nan))) for band in bands
    ]

    patch_deg = min(_PATCH_FWHMS * resolution_deg, 60)
    patches = _NullPatches(
        Gnomonic(patch_deg, max(8, round(2 * patch_deg / resolution_deg))), sphere, rng
    )
    modes = [
        patches.compute_modes(band - smoothed)
        for band, smoothed in zip(bands, large_scales, strict=True)
    ]
    levels = patches.compute_mean_square(brightness)
    # Deconvolve the window of the bilinear interpolation.
    sharpening = np.exp((patches.ell * np.radians(compute_pixel_deg(nside))) ** 2 / 12)
    factors = np.array([_decompose_spectra(ring, levels) for ring in patches.iter_annuli(modes)])
    factors *= sharpening[:, None, None, None]

    lmax = min(int(patches.ell[-1]), 3 * nside - 1)
    by_ell = interpolate.make_interp_spline(patches.ell, factors, k=1)(np.arange(lmax + 1))
    brightness *= _draw_clumps(nside, resolution_deg, lmax, rng)
    # Modulate before applying the spectra, which include the beams. Otherwise dust would not
    # cancel between bands with different beams.
    white_alms = [_draw_white_alm(lmax, rng) for _ in bands]
    white_alms += [_draw_modulated_alm(brightness, lmax, rng) for _ in bands]
    for band_index, smoothed in enumerate(
        track_progress(large_scales, "Null simulation", unit="band", leave=False)
    ):
        weights = by_ell[:, :, band_index].reshape(lmax + 1, -1).T
        yield smoothed + _synthesize_map(white_alms, weights, nside)


def _estimate_brightness(
    bands: Sequence[np.ndarray], valid: np.ndarray, smoother: Smoother
) -> np.ndarray:
    """Return the most skewed band above its floor, scaled to a median of 1; 0 where invalid."""
    pixels = np.flatnonzero(valid)[:: (valid.sum() // 100_000) | 1]
    low, median, high = np.quantile([band[pixels] for band in bands], [0.05, 0.5, 0.95], axis=1)
    tracer = int(np.argmax((high - median) / (median - low + 1e-30)))
    smoothed = smoother(np.where(valid, bands[tracer], np.float32(np.nan)))
    floor, smooth_median = np.quantile(smoothed[pixels], [0.01, 0.5]).tolist()
    return np.where(
        valid, (0.1 + 0.9 * (smoothed - floor) / (smooth_median - floor or 1)).clip(0.1), 0
    )


def _draw_clumps(
    nside: int, resolution_deg: float, lmax: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw a log-normal RING map with a mean square of 1."""
    window = hp.gauss_beam(np.radians(_CLUMP_FWHMS * resolution_deg), lmax)
    field = _synthesize_map([_draw_white_alm(lmax, rng)], window[None], nside)
    return np.exp(_CLUMPINESS / field.std() * field - _CLUMPINESS**2)


class _NullPatches:
    """Tapered patches at random positions, for flat-sky power spectra."""

    def __init__(self, projection: Gnomonic, sphere: ValidSphere, rng: np.random.Generator) -> None:
        self.projection, self.sphere = projection, sphere
        self.centres = draw_accepted_points(sphere.draw, rng, _PATCH_COUNT)
        size_px = projection.size_px
        valid = self._cut_patches(sphere.valid) > 0
        interior = ndimage.minimum_filter(valid, (1, 9, 9)).astype(np.float32)
        taper = signal.windows.hann(size_px, sym=False).astype(np.float32)
        # The small constant keeps the weights positive on a map with many small holes.
        window = (
            (ndimage.gaussian_filter(interior, (0, 2, 2)) + 1e-4) * valid * np.outer(taper, taper)
        )
        weight = np.square(window).sum((1, 2))
        is_complete = weight >= 0.8 * np.median(weight[weight > 0])
        self.centres = self.centres[is_complete]
        self.window = window[is_complete] / np.sqrt(weight[is_complete])[:, None, None]
        self.ell = np.arange(size_px // 2 + 1) * 360 / projection.patch_deg

    def compute_mean_square(self, values: np.ndarray) -> np.ndarray:
        return np.square(self._cut_patches(values) * self.window).sum((1, 2))

    def compute_modes(self, values: np.ndarray) -> np.ndarray:
        """Return (patches, modes) Fourier coefficients, whose mean square is C_ℓ."""
        modes = fft.rfft2(self._cut_patches(values) * self.window).reshape(len(self.centres), -1)
        return modes * np.float32(np.radians(self.projection.pixel_deg))

    def iter_annuli(self, modes: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield, for each multipole in `ell`, the (patches, bands, n) modes nearest to it."""
        size_px = self.projection.size_px
        radius = np.rint(
            size_px * np.hypot(fft.fftfreq(size_px)[:, None], fft.rfftfreq(size_px))
        ).ravel()
        for ring in range(len(self.ell)):
            yield np.stack([band[:, radius == ring] for band in modes], 1).astype(complex)

    def _cut_patches(self, values: np.ndarray) -> np.ndarray:
        valid, frame = self.sphere.valid, self.sphere.frame
        filled = np.where(valid, values, 0).astype(np.float32, copy=False)[:, None]
        return self.projection.cut(filled, valid, frame, self.centres, bilinear=True)[0][..., 0]


def _decompose_spectra(modes: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return (2, bands, bands) square roots of A and B, where spectrum = A + level × B."""
    spectra = (modes @ modes.conj().mT).real / modes.shape[2]
    faint, bright = levels <= np.quantile(levels, 0.4), levels >= np.quantile(levels, 0.75)
    clean, low = _compute_clipped_mean(
        spectra[faint], levels[faint], np.ones(faint.sum()), modes.shape[2]
    )
    dusty, high = _compute_clipped_mean(
        spectra[bright], levels[bright], 1 / levels[bright], modes.shape[2]
    )
    root = np.linalg.cholesky(clean)
    ratios, axes = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, dusty).T))
    modulated_power = ((ratios - 1) / max(high - low, low)).clip(0, 0.95 / low)
    # Rotating back removes the eigenvectors' arbitrary signs and order, so roots are smooth in ℓ.
    return (root @ axes * np.sqrt([1 - low * modulated_power, modulated_power])[:, None]) @ axes.T


def _compute_clipped_mean(
    spectra: np.ndarray, levels: np.ndarray, weights: np.ndarray, modes: int
) -> tuple[np.ndarray, float]:
    """Return the weighted mean spectrum and level of the patches without excess power."""
    clipped_weights = weights
    for _ in range(4):
        mean, level = (
            np.average(spectra, 0, clipped_weights),
            np.average(levels, 0, clipped_weights),
        )
        mean += np.diag(1e-7 * mean.diagonal() + 1e-60)
        power = np.einsum("ij,pij->p", np.linalg.inv(mean), spectra)
        clipped_weights = weights * (
            power <= np.median(power) * (1.4 + 6 / np.sqrt(modes * len(mean)))
        )
    return mean, float(level)


def _draw_white_alm(lmax: int, rng: np.random.Generator) -> np.ndarray:
    alm = rng.standard_normal((hp.Alm.getsize(lmax), 2), np.float32).view(np.complex64)[:, 0]
    alm[lmax + 1 :] *= np.sqrt(0.5)  # for m = 0, only the real part is used
    return alm


def _draw_modulated_alm(rms: np.ndarray, lmax: int, rng: np.random.Generator) -> np.ndarray:
    """Draw white noise whose local C_ℓ is the square of the RING map `rms`."""
    noise = rms.astype(np.float32) * rng.standard_normal(len(rms), np.float32)
    rings = get_ring_geometry(hp.npix2nside(len(rms)))
    alm = ducc0.sht.adjoint_synthesis(
        map=noise[None], lmax=lmax, spin=0, nthreads=get_core_count(), theta_interpol=True, **rings
    )[0]
    return alm * np.float32(np.sqrt(4 * np.pi / len(rms)))


def _synthesize_map(
    white_alms: Sequence[np.ndarray], weights: np.ndarray, nside: int
) -> np.ndarray:
    """Return the RING map of the sum of `white_alms`, with (fields, lmax + 1) `weights`."""
    lmax = weights.shape[1] - 1
    alm = np.zeros_like(white_alms[0])
    for sky, by_ell in zip(white_alms, weights.astype(np.float32), strict=True):
        alm += sky * np.concatenate([by_ell[m:] for m in range(lmax + 1)])
    rings = get_ring_geometry(nside)
    return ducc0.sht.synthesis(
        alm=alm[None], lmax=lmax, spin=0, nthreads=get_core_count(), theta_interpol=True, **rings
    )[0]
