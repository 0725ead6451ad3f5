"""The diffuse sky: CMB, infrared background, dust, and free-free and synchrotron emission from gas.

The Galaxy is built on a Gauss-Legendre grid, whose harmonic transform is exact, so that applying a
beam leaves no artefact for a detector to find.
"""

from pathlib import Path

import ducc0
import healpy as hp
import numpy as np

from anomaly.parallel import get_core_count
from anomaly.sky.maps.channels import Channel, evaluate_greybody, evaluate_power_law
from anomaly.sky.maps.healpix import compute_observed_fwhm_deg, get_ring_geometry

_EE_OVER_TT = 0.01  # a rough approximation of the E-mode spectrum
_DUST_POLARISATION = 0.08  # the rms polarisation fraction
CIB_MEAN_MJY_SR = 0.64  # at 857 GHz
CIB_KELVIN = (14.0, 8.0)  # two redshift slices, so that the bands are not fully correlated


def compute_cmb_spectrum(ell: np.ndarray) -> np.ndarray:
    """Return the lensed ΛCDM temperature spectrum C_ℓ, in K²."""
    table_ell, d_ell = np.loadtxt(Path(__file__).with_name("cmb_spectrum.txt"), unpack=True)
    d_ell = np.interp(ell, table_ell, d_ell, left=0, right=0)
    return 2e-12 * np.pi * d_ell / np.maximum(ell * (ell + 1.0), 1)


class DiffuseSky:
    """One realisation of the diffuse components, which can be observed in any channel."""

    def __init__(self, nside: int, rng: np.random.Generator) -> None:
        self.nside, self.rng = nside, rng
        self.lmax = min(5 * nside // 2, 4000)
        self.ell = np.arange(self.lmax + 1.0)
        self.cmb = self._draw_alm(compute_cmb_spectrum(self.ell))
        cib_power = 1e-12 * (1.4e4 * ((self.ell + 50) / 1000) ** -1.2 + 5.5e3) * (self.ell > 1)
        self.cib = [self._draw_alm(fraction * cib_power) for fraction in (0.85, 0.15)]

        colatitude = ducc0.misc.GL_thetas(self.lmax + 1)[:, None]
        height = np.hypot(np.cos(colatitude), 0.03).astype(np.float32)
        clouds = self._draw_field(-2.7, largest_ell=8)
        # The zero contours of a smooth field are long and curved, like cirrus.
        filaments = np.exp(-((self._draw_field(-3.4, largest_ell=25) / 0.3) ** 2))
        patchiness = np.exp(0.4 * self._draw_field(-3.4, largest_ell=10))
        wisps = self._draw_field(-2.7, largest_ell=80) + 0.8 * filaments
        density = np.exp((0.5 + 0.3 * (1 - height)) * clouds + 0.12 * patchiness * wisps)
        self.dust_mjy_sr = 0.8 * height**-1.25 * density
        self.dust_kelvin = 19.6 * np.exp(
            0.05 * self._draw_field(-2.8, largest_ell=6) - 0.03 * clouds
        )
        self.dust_index = 1.62 + 0.07 * self._draw_field(-2.8, largest_ell=6)
        gas = np.exp(0.3 * clouds + 0.9 * self._draw_field(-3.0, largest_ell=8))
        self.gas_mjy_sr = 3.4e-4 * height**-1.8 * gas

    def observe(self, channel: Channel) -> np.ndarray:
        """Return a RING map in the unit of `channel`, with its beam and the pixel window."""
        dust = self.dust_mjy_sr * evaluate_greybody(channel, self.dust_kelvin, self.dust_index)
        alm = self._compute_alm(dust + self.gas_mjy_sr * evaluate_power_law(channel, -0.6))
        alm += self.cmb * channel.per_kelvin
        for slice_alm, kelvin in zip(self.cib, CIB_KELVIN, strict=True):
            alm += slice_alm * float(evaluate_greybody(channel, kelvin, 1.5))
        mean = CIB_MEAN_MJY_SR * float(evaluate_greybody(channel, 12.0, 1.5))
        return (
            self._synthesize_smoothed(
                alm, compute_observed_fwhm_deg(channel.beam_arcmin, self.nside)
            )
            + mean
        )

    def observe_polarised(self, channel: Channel, seed: int) -> np.ndarray:
        """Return (2, npix) RING maps of Q and U: CMB E modes, and dust in a smooth field."""
        self.rng = np.random.default_rng([seed, 1])  # the same realisation for every channel
        e_modes = self._draw_alm(_EE_OVER_TT * compute_cmb_spectrum(self.ell)) * channel.per_kelvin
        field = self._synthesize_spin2(
            np.stack([self._draw_alm((self.ell > 1) / (self.ell + 5) ** 3.5) for _ in "EB"])
        )
        dust = self.dust_mjy_sr * evaluate_greybody(channel, self.dust_kelvin, self.dust_index)
        fwhm_deg = compute_observed_fwhm_deg(channel.beam_arcmin, self.nside)
        window = hp.gauss_beam(np.radians(fwhm_deg), self.lmax)
        cmb = self._synthesize_spin2(np.stack([hp.almxfl(e_modes, window), 0 * e_modes]))
        fraction = _DUST_POLARISATION * field / np.sqrt(np.square(field).sum(0).mean())
        return cmb + fraction * self._synthesize_smoothed(self._compute_alm(dust), fwhm_deg)

    def _synthesize_spin2(self, e_and_b: np.ndarray) -> np.ndarray:
        return ducc0.sht.synthesis(
            alm=e_and_b.astype(np.complex64),
            spin=2,
            lmax=self.lmax,
            nthreads=get_core_count(),
            **get_ring_geometry(self.nside),
        )

    def compute_galaxy_map(self, fwhm_deg: float) -> np.ndarray:
        """Return a RING map of the Galactic contamination of the CMB, in arbitrary units."""
        brightness = self.dust_mjy_sr + 300 * self.gas_mjy_sr
        return self._synthesize_smoothed(self._compute_alm(brightness), fwhm_deg)

    def _draw_alm(self, power: np.ndarray) -> np.ndarray:
        pairs = self.rng.standard_normal((hp.Alm.getsize(self.lmax), 2), np.float32)
        alm = pairs.view(np.complex64)[:, 0]
        alm[: self.lmax + 1] = np.sqrt(2) * alm[: self.lmax + 1].real
        return hp.almxfl(alm, np.sqrt(power / 2)).astype(np.complex64)

    def _draw_field(self, slope: float, largest_ell: float) -> np.ndarray:
        """Draw a Gaussian field on the grid, whose variance would be 1 at full resolution."""
        ell = np.arange(4001.0)
        power = np.hypot(ell, largest_ell) ** slope * (ell > largest_ell / 2)
        power /= np.sum((2 * ell + 1) * power) / (4 * np.pi)
        return ducc0.sht.synthesis_2d(
            alm=self._draw_alm(power[: self.lmax + 1])[None],
            ntheta=self.lmax + 1,
            nphi=ducc0.fft.good_size(2 * self.lmax + 1, True),
            geometry="GL",
            spin=0,
            lmax=self.lmax,
            nthreads=get_core_count(),
        )[0]

    def _compute_alm(self, grid: np.ndarray) -> np.ndarray:
        return ducc0.sht.analysis_2d(
            map=grid.astype(np.float32)[None],
            geometry="GL",
            spin=0,
            lmax=self.lmax,
            nthreads=get_core_count(),
        )[0]

    def _synthesize_smoothed(self, alm: np.ndarray, fwhm_deg: float) -> np.ndarray:
        # The taper keeps bright clouds from ringing where the beam is narrower than the pixels.
        taper = np.sin(np.pi / 2 * np.minimum(5 * (1 - self.ell / (self.lmax + 1)), 1)) ** 2
        window = hp.gauss_beam(np.radians(fwhm_deg), self.lmax) * taper
        return ducc0.sht.synthesis(
            alm=hp.almxfl(alm, window).astype(np.complex64)[None],
            spin=0,
            lmax=self.lmax,
            nthreads=get_core_count(),
            **get_ring_geometry(self.nside),
        )[0]
