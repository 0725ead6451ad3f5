"""Gaussian smoothing by normalised convolution, without ringing or bias at holes and poles."""

import ducc0
import healpy as hp
import numpy as np

from anomaly.parallel import get_core_count
from anomaly.samples import FWHM_PER_SIGMA
from anomaly.sky.maps.healpix import compute_pixel_deg, get_ring_geometry

# The transform stops where the kernel has fallen to exp(-4.8² / 2) = 1e-5.
_BAND_LIMIT_SIGMAS = 4.8
# Equal weights are too low at the poles. These are the Euler-Maclaurin end corrections for a sum
# over rings of 4, 8, 12… pixels, placed on the first two.
_POLAR_WEIGHTS = np.repeat([1 + 41 / 360, 1 - 11 / 720], [4, 8])


class Smoother:
    """Each output pixel is the Gaussian-weighted mean of the valid input pixels.

    One pass through harmonic space gives the weighted sum, provided that the band limit follows
    the kernel and not the grid. Dividing by the same sum over the validity then cancels HEALPix's
    quadrature error, which `healpy.smoothing` must iterate away.
    """

    def __init__(self, fwhm_deg: float, nside: int) -> None:
        """Smooth by `fwhm_deg`, onto an output grid of `nside`."""
        self.fwhm_deg, self.nside = fwhm_deg, nside
        self._valid = np.empty(0, bool)
        self._weight = np.empty(0, np.float32)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Smooth a RING map. Missing pixels are NaN in both the input and the output.

        If the kernel is narrower than a pixel, return `values` unchanged, on the input grid.
        """
        if self.fwhm_deg < compute_pixel_deg(hp.npix2nside(len(values))):
            return values
        valid = np.isfinite(values)
        if not np.array_equal(valid, self._valid):  # bands usually have the same validity mask
            self._valid, self._weight = valid, self._convolve(valid.astype(np.float32))
            self._weight[~self._resample_validity(valid)] = np.nan
        # A large monopole would exhaust the precision of float32.
        monopole = np.median(values[valid][:: 1 + valid.sum() // 10_000])
        smoothed = self._convolve(np.where(valid, values - monopole, np.float32(0)))
        smoothed /= self._weight
        smoothed += monopole
        return smoothed

    def _resample_validity(self, valid: np.ndarray) -> np.ndarray:
        if len(valid) == hp.nside2npix(self.nside):
            return valid
        if valid.all():
            return np.ones(hp.nside2npix(self.nside), bool)
        return hp.ud_grade(valid.astype(np.float32), self.nside) > 0.5

    def _convolve(self, values: np.ndarray) -> np.ndarray:
        """Convolve `values` with the kernel in harmonic space. Modifies `values`."""
        sigma = np.radians(self.fwhm_deg) / FWHM_PER_SIGMA
        lmax = int(_BAND_LIMIT_SIGMAS / sigma) + 1
        source, target = (
            get_ring_geometry(hp.npix2nside(len(values))),
            get_ring_geometry(self.nside),
        )
        options = {"lmax": lmax, "spin": 0, "nthreads": get_core_count(), "theta_interpol": True}
        values[:12] *= _POLAR_WEIGHTS
        values[-12:] *= _POLAR_WEIGHTS[::-1]
        alm = ducc0.sht.adjoint_synthesis(map=values[None], **source, **options)
        window = hp.gauss_beam(np.radians(self.fwhm_deg), lmax) * 4 * np.pi / len(values)
        alm[0] *= np.concatenate([window[m:].astype(np.float32) for m in range(lmax + 1)])
        return ducc0.sht.synthesis(alm=alm, **target, **options)[0]
