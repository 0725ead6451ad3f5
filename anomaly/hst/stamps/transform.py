"""Conversion of a source's pixels in its original bands to the model input."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anomaly.hst.readers.bands import GREY, sort_by_wavelength
from anomaly.hst.stamps.repair import repair_image, restore_nucleus
from anomaly.hst.stamps.resampling import resample_to_square
from anomaly.hst.stamps.stretch import apply_stretch, compute_significance
from anomaly.samples import RGB, to_greyscale, to_rgb

# A band is dropped if its invalid fraction exceeds the most complete band's by more than this.
_MAX_EXTRA_INVALID_FRACTION = 0.02


class Cutout(NamedTuple):
    """A normalised stamp at its original size. An invalid pixel is NaN in all bands."""

    pixels: np.ndarray  # (bands, height, width): (pixel − sky) / noise, or a picture's brightness
    bands: tuple[str, ...]
    noise: np.ndarray | None = None  # (bands,) in each one's flux unit; None for a picture
    is_saturated_star: bool = False

    @classmethod
    def from_counts(
        cls,
        pixels: np.ndarray,
        bands: Sequence[str],
        levels: np.ndarray,
        *,
        clean: bool,
        is_undersampled: bool = False,
        keep_nucleus: bool = False,
    ) -> "Cutout":
        """Convert counts to significance, and drop the bands that do not cover the stamp.

        Args:
            pixels: (bands, height, width) counts, with NaN for no data.
            bands: The band names.
            levels: The (2, bands) sky and noise.
            clean: Whether to remove cosmic rays and fill masked cores.
            is_undersampled: See `repair_image`.
            keep_nucleus: Whether to apply `restore_nucleus`.
        """
        sky, noise = levels.astype(np.float32)
        significance = compute_significance(pixels, sky[:, None, None], noise[:, None, None])
        stars = []
        for band in significance if clean else ():
            original = band.copy()
            stars += repair_image(band, is_undersampled=is_undersampled)
            if keep_nucleus:
                restore_nucleus(original, band)
        centre = [(length - 1) / 2 for length in pixels.shape[:0:-1]]
        is_star = any(math.dist(star, centre) < min(centre) / 4 for star in stars)
        if len(bands) > 1 and np.isnan(significance).any():
            invalid_fractions = np.isnan(significance).mean(axis=(1, 2))
            selected = np.flatnonzero(
                invalid_fractions <= invalid_fractions.min() + _MAX_EXTRA_INVALID_FRACTION
            ).tolist()
            significance = significance[selected]
            noise = noise[selected]
            bands = [bands[index] for index in selected]
            significance[:, np.isnan(significance).any(axis=0)] = np.nan
        return cls(significance, tuple(bands), noise, is_star)

    @property
    def combined(self) -> np.ndarray:
        """The (height, width) combination of all bands; for counts, in units of its noise."""
        if self.noise is None or len(self.bands) == 1:
            return to_greyscale(self.pixels, self.bands)
        return self.pixels.sum(axis=0) / np.float32(np.sqrt(len(self.bands)))


def choose_model_bands(
    band_sets: Iterable[tuple[str, ...]], colour: bool | None
) -> tuple[str, ...]:
    """Return the bands of the model input, from each image's bands and `data.colour`."""
    distinct_sets = dict.fromkeys(band_sets if colour is not False else ())
    named_sets = [bands for bands in distinct_sets if bands not in (("",), RGB)]
    if any(len(bands) > 1 for bands in named_sets):
        return sort_by_wavelength(band for bands in named_sets for band in bands)
    return RGB if colour or RGB in distinct_sets else GREY


def compute_typical_noise(measurements: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Return the median of the finite noise values of each band, from (band, noise) pairs."""
    values: dict[str, list[float]] = {}
    for band, noise in measurements:
        if np.isfinite(noise):
            values.setdefault(band, []).append(noise)
    return {band: float(np.median(noises)) for band, noises in values.items()}


@dataclass(frozen=True)
class StampTransform:
    """Resamples and stretches the stamps of one data set.

    Multi-band counts keep their flux ratios, as in Lupton et al. (2004): the stretch of the
    combined bands sets the brightest band, and the others are proportional. Fluxes are divided by
    `units`, which all stamps share, so that colours do not depend on the local depth.
    """

    bands: tuple[str, ...]
    size: int
    units: Mapping[str, float]
    emulate_format1: bool = False  # stretch each of R, G and B separately, or their luma
    binned: bool = False  # see `resample_to_square`

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.bands), self.size, self.size

    def apply(self, cutout: Cutout) -> np.ndarray:
        """Return a (bands, size, size) stamp in [0, 1], with NaN for no data and 0 for no band."""
        is_grey = self.bands == GREY or len(cutout.bands) == 1
        pixels = cutout.pixels
        if is_grey:
            pixels = (
                to_greyscale(pixels, cutout.bands) if self.emulate_format1 else cutout.combined
            )[None]
        square = resample_to_square(pixels, self.size, binned=self.binned)
        if cutout.noise is None:
            return self._map_bands(square.clip(0, 1, out=square), cutout.bands)
        if is_grey or self.emulate_format1:
            return self._map_bands(apply_stretch(square), cutout.bands)
        units = [
            self.units.get(band, local_noise)
            for band, local_noise in zip(cutout.bands, cutout.noise, strict=True)
        ]
        flux = square.clip(0) * (cutout.noise / np.array(units, np.float32))[:, None, None]
        flux = self._map_bands(flux, cutout.bands)
        level = apply_stretch(cutout._replace(pixels=square).combined)
        return flux * (level / np.maximum(flux.max(axis=0), 1e-30))

    def _map_bands(self, pixels: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
        """Convert `pixels` from the bands `names` to `self.bands`."""
        if names == self.bands or len(pixels) == len(self.bands) == 1:
            return pixels
        if self.bands == RGB and len(pixels) > 1 and not set(names) < set(RGB):
            return to_rgb(pixels)
        if not set(names) & set(self.bands):
            return np.repeat(to_greyscale(pixels, names)[None], len(self.bands), axis=0)
        missing_band = 0 * pixels[0]
        return np.stack(
            [pixels[names.index(band)] if band in names else missing_band for band in self.bands]
        )
