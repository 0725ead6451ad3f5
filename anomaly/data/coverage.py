"""The searched sky area, and the radii for matching and merging positions in it."""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.data.checksums import PixelChecksums
from anomaly.errors import InputError
from anomaly.geometry import angle_to_chord, to_unit_vectors
from anomaly.samples import Footprints

_MASKS_UNSUPPORTED = "masks apply to HEALPix data only. Use catalogue= or labels=."


class Coverage(ABC):
    """Describes the searched area, and when two positions in it denote the same object."""

    @abstractmethod
    def contains(self, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
        """Return whether each position, in ICRS degrees, lies in the searched area.

        Args:
            ra: (N,) right ascensions.
            dec: (N,) declinations.

        Returns:
            An (N,) boolean array.
        """

    @property
    @abstractmethod
    def match_radius_deg(self) -> float:
        """The maximum separation at which a candidate matches a catalogue object."""

    @property
    def min_match_radius_deg(self) -> float:
        """The lower bound on the match radius, which shrinks to limit chance matches."""
        return self.match_radius_deg

    @abstractmethod
    def get_merge_radius_deg(self, *, at_peaks: bool) -> float:
        """Return the separation below which two hits are merged into one candidate.

        Args:
            at_peaks: Whether hits are located at their peak pixel, not at the sample's centre.
        """

    @property
    def footprints(self) -> Footprints | None:
        """The overlap between samples, or None if each sample shows a distinct source."""
        return None

    @property
    def checksums(self) -> PixelChecksums | None:
        """The samples' pixel checksums, or None if an id always denotes the same location."""
        return None

    def compute_peak_positions(self, x: np.ndarray, y: np.ndarray) -> pd.DataFrame | None:
        """Convert the pixel (`x`, `y`) of each sample to a sky position.

        Returns:
            A row of coordinates for each sample, or None to report samples at their centres.
        """
        return None

    def compute_hit_footprints(self, positions: pd.DataFrame, *, at_peaks: bool) -> Footprints:
        """Return the footprints by which hits are merged into candidates.

        Args:
            positions: The `ra` and `dec` of each sample's hit.
            at_peaks: See `get_merge_radius_deg`.
        """
        radius = angle_to_chord(self.get_merge_radius_deg(at_peaks=at_peaks))
        return Footprints(to_unit_vectors(positions["ra"], positions["dec"]), radius)

    def compute_masked_fractions(self, mask: Path) -> np.ndarray:
        """Return the fraction of each sample's valid pixels that the file `mask` excludes.

        Raises:
            InputError: If this type of data does not support masks.
        """
        raise InputError(f"mask={mask}: {_MASKS_UNSUPPORTED}")

    def is_masked(self, mask: Path, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
        """Return whether the file `mask` excludes each position, without reading the data.

        Args:
            mask: The mask file.
            ra: (N,) ICRS right ascensions in degrees.
            dec: (N,) ICRS declinations in degrees.

        Returns:
            An (N,) boolean array.

        Raises:
            InputError: If this type of data does not support masks.
        """
        raise InputError(f"mask={mask}: {_MASKS_UNSUPPORTED}")
