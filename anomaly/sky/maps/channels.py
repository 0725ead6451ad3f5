"""Planck's seven frequency channels, and the emission spectra of sky components."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

KELVIN_PER_GHZ = 0.0479924  # h / k
CMB_KELVIN = 2.7255
RAYLEIGH_JEANS_MJY_SR = 0.030724  # of one kelvin at 1 GHz


@dataclass(frozen=True)
class Channel:
    """The frequency, beam, unit and noise level of one band."""

    ghz: float
    beam_arcmin: float  # FWHM
    mjy_sr_per_kelvin: float  # of CMB temperature
    unit: str  # "K_CMB" or "MJy/sr"
    noise_unit_deg: float = 0.0  # the rms of the mean over a square degree
    per_unit: float = 1.0  # one `unit` in the map's unit, such as 1e6 for a map in µK

    @property
    def per_mjy_sr(self) -> float:
        """One MJy/sr in the map's unit."""
        return self.per_unit / (1.0 if self.unit == "MJy/sr" else self.mjy_sr_per_kelvin)

    @property
    def per_kelvin(self) -> float:
        """One K_CMB in the map's unit."""
        return self.mjy_sr_per_kelvin * self.per_mjy_sr


PLANCK = {
    70: Channel(70, 13.08, 129.2, "K_CMB", 3.5e-6),
    100: Channel(100, 9.66, 244.1, "K_CMB", 1.29e-6),
    143: Channel(143, 7.22, 371.74, "K_CMB", 0.55e-6),
    217: Channel(217, 4.90, 483.69, "K_CMB", 0.78e-6),
    353: Channel(353, 4.92, 287.45, "K_CMB", 2.56e-6),
    545: Channel(545, 4.68, 58.04, "MJy/sr", 0.78e-3),
    857: Channel(857, 4.22, 2.27, "MJy/sr", 0.72e-3),
}


def get_channel_at(ghz: float) -> Channel:
    """Return Planck's channel at `ghz`, or else a monochromatic channel without a beam."""
    if ghz in PLANCK:
        return PLANCK[int(ghz)]
    x = KELVIN_PER_GHZ * ghz / CMB_KELVIN
    return Channel(
        ghz, 0.0, RAYLEIGH_JEANS_MJY_SR * ghz**2 * (x / 2 / np.sinh(x / 2)) ** 2, "K_CMB"
    )


def evaluate_power_law(channel: Channel, index: float) -> float:
    """Return a spectrum ∝ frequency**`index` with 1 MJy/sr at 100 GHz, in the map's unit."""
    return (channel.ghz / 100) ** index * channel.per_mjy_sr


def evaluate_greybody(channel: Channel, kelvin: ArrayLike, index: ArrayLike) -> np.ndarray:
    """Return a modified black body with 1 MJy/sr at 857 GHz, in the map's unit."""
    x_per_ghz = KELVIN_PER_GHZ / np.asarray(kelvin)
    planck_ratio = np.expm1(857 * x_per_ghz) / np.expm1(channel.ghz * x_per_ghz)
    return (channel.ghz / 857) ** (3 + np.asarray(index)) * planck_ratio * channel.per_mjy_sr


def evaluate_thermal_sz(channel: Channel) -> float:
    """Return the Sunyaev-Zeldovich distortion for a Compton parameter of 1, in the map's unit."""
    x = KELVIN_PER_GHZ * channel.ghz / CMB_KELVIN
    return float(CMB_KELVIN * (x / np.tanh(x / 2) - 4) * channel.per_kelvin)
