"""Measurements of samples in the physical units of the input files."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from astropy import units


@dataclass(frozen=True)
class BandPixels:
    """A random sample of one band's pixels, before and after scaling."""

    unscaled: np.ndarray
    scaled: np.ndarray


class Photometry:
    """Measures samples. The base class measures nothing, which suits data without units.

    Args:
        brightness_bands: The bands whose mean is a sample's brightness. Ranking by brightness is
            the baseline of every evaluation metric.
    """

    def __init__(self, brightness_bands: tuple[str, ...]) -> None:
        self.brightness_bands = brightness_bands

    @property
    def band_units(self) -> dict[str, str]:
        """The unit of each band before scaling, if its file states one."""
        return {}

    def to_standard_unit(self, stated_unit: str) -> units.UnitBase | None:
        """Convert a value of `band_units` to an astropy unit, or return None if it is unknown.

        No standard distinguishes K_CMB from K_RJ, so the temperature convention is dropped.
        """
        text = re.sub(r"(?<=K)[ _,]*\(?(?i:CMB|RJ|thermo\w*|antenna)\)?", "", stated_unit)
        unit = units.Unit(text, parse_strict="silent")
        return None if isinstance(unit, units.UnrecognizedUnit) else unit

    def sample_band_pixels(self, count: int) -> dict[str, BandPixels]:
        """Return about `count` valid pixels of each band, if all samples share one scaling."""
        return {}

    def compute_brightness(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the brightness of the samples in `rows`, or None if it requires their images."""
        return None

    def measure_candidates(self, candidates: pd.DataFrame) -> pd.DataFrame:
        """Return additional catalogue columns, with the index of `candidates`."""
        return pd.DataFrame(index=candidates.index)

    def write_maps(self, directory: Path, scores: np.ndarray) -> None:
        """Write `scores` as a map in `directory`, if the data has a map format."""
