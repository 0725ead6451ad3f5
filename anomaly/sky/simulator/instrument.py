"""Components simulated in pixel space: faint point sources, and inhomogeneous noise."""

import healpy as hp
import numpy as np

from anomaly.geometry import to_unit_vectors
from anomaly.samples import FWHM_PER_SIGMA
from anomaly.sky.maps.channels import Channel, evaluate_greybody, evaluate_power_law
from anomaly.sky.maps.healpix import compute_observed_fwhm_deg

ECLIPTIC_POLE = to_unit_vectors(96.384, 29.811)  # Galactic
FAINTEST_RADIO_JY = 0.003  # at 100 GHz and 0.15°
FAINTEST_DUSTY_JY = 0.05  # at 857 GHz and 0.15°


class PointSources:
    """Radio and dusty galaxies with Euclidean number counts.

    They are fainter than real ones, as if catalogued sources had been subtracted. Otherwise they
    would outrank the injected anomalies.
    """

    def __init__(self, nside: int, resolution_deg: float, rng: np.random.Generator) -> None:
        self.nside = nside
        coarseness = resolution_deg / 0.15
        count = max(int(4000 / coarseness**2), 4)
        self.centres = to_unit_vectors(
            rng.uniform(0, 360, count), np.degrees(np.arcsin(rng.uniform(-1, 1, count)))
        )
        self.is_radio = np.arange(count) % 2 == 0
        self.brightness = 1 + rng.pareto(1.5, count)
        faintest_jy = np.where(self.is_radio, FAINTEST_RADIO_JY, FAINTEST_DUSTY_JY)
        self.flux_mjy = 1e-6 * faintest_jy * coarseness * self.brightness
        self.radio_index = rng.normal(-0.4, 0.3, count)
        self.kelvin = rng.uniform(18, 35, count)

    def add_to(self, values: np.ndarray, channel: Channel) -> None:
        """Add the sources to the NESTED map `values`, in place."""
        sigma = (
            np.radians(compute_observed_fwhm_deg(channel.beam_arcmin, self.nside)) / FWHM_PER_SIGMA
        )
        radio = [evaluate_power_law(channel, index) for index in self.radio_index]
        fluxes = self.flux_mjy * np.where(
            self.is_radio, radio, evaluate_greybody(channel, self.kelvin, 1.5)
        )
        for centre, flux in zip(self.centres, fluxes, strict=True):
            pixels = hp.query_disc(self.nside, centre, 4 * sigma, inclusive=True, nest=True)
            beam = np.exp((centre @ hp.pix2vec(self.nside, pixels, nest=True) - 1) / sigma**2)
            values[pixels] += flux * beam / (beam.sum() * hp.nside2pixarea(self.nside))

    def find_masked_pixels(self, radius_deg: float) -> np.ndarray:
        """Return the NESTED pixels within `radius_deg` of the brightest 5% of the sources."""
        bright = self.centres[self.brightness >= np.quantile(self.brightness, 0.95)]
        return np.concatenate(
            [hp.query_disc(self.nside, c, np.radians(radius_deg), nest=True) for c in bright]
        )


def draw_noise_depth(nside: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a NESTED map of relative noise rms: low at the ecliptic poles, varying between scans."""
    coarse_nside = min(nside, 256)
    vectors = np.stack(
        hp.pix2vec(coarse_nside, np.arange(12 * coarse_nside**2), nest=True), axis=-1
    )
    tangent = np.cross(ECLIPTIC_POLE, [0, 0, 1])
    x, y = vectors @ tangent, vectors @ np.cross(ECLIPTIC_POLE, tangent)
    cos_latitude = np.hypot(x, y) / np.linalg.norm(tangent)
    longitude = np.arctan2(y, x)
    scans = sum(np.cos(n * longitude + rng.uniform(0, 2 * np.pi)) for n in (2, 5, 11, 23))
    depth = np.sqrt(np.hypot(cos_latitude, 0.12)) * np.exp(0.08 * cos_latitude * scans)
    depth /= np.sqrt(np.mean(depth**2))
    return np.repeat(depth.astype(np.float32), (nside // coarse_nside) ** 2)


def draw_noise(channel: Channel, depth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw white noise at the mean level of `channel`, in its unit, scaled by `depth`."""
    pixel_deg = float(np.degrees(hp.nside2resol(hp.npix2nside(len(depth)))))
    return channel.noise_unit_deg / pixel_deg * depth * rng.standard_normal(len(depth), np.float32)
