"""The searched area and match radii, shared by patch and tile models."""

from pathlib import Path

import numpy as np

from anomaly.data import Coverage
from anomaly.geometry import get_galactic_rotation, to_unit_vectors
from anomaly.sky.map_set import MapSet
from anomaly.sky.maps.healpix import VectorPredicate, sample_map
from anomaly.sky.maps.masks import read_mask
from anomaly.sky.patches.geometry import PAPER_PATCH_FWHMS


class MapCoverage(Coverage):
    """The coverage of HEALPix maps.

    Args:
        maps: Determines the frame of a mask.
        is_searched: Tests (N, 3) Galactic vectors.
        resolution_deg: The FWHM of the working resolution.
        max_width_deg: The upper limit on twice the match radius.
    """

    def __init__(
        self,
        maps: MapSet,
        is_searched: VectorPredicate,
        resolution_deg: float,
        max_width_deg: float = 40,
    ) -> None:
        self.maps, self.is_searched = maps, is_searched
        self.resolution_deg, self.max_width_deg = resolution_deg, max_width_deg

    def contains(self, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
        return self.is_searched(to_unit_vectors(ra, dec) @ get_galactic_rotation())

    @property
    def match_radius_deg(self) -> float:
        """Half the paper's patch width, which gives 1° at the paper's resolution."""
        return min(PAPER_PATCH_FWHMS * self.resolution_deg, self.max_width_deg) / 2

    @property
    def min_match_radius_deg(self) -> float:
        return min(self.resolution_deg / 2, self.match_radius_deg)

    def is_masked(self, mask: Path, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
        frame = self.maps.resolve_mask_frame(mask)
        vectors = to_unit_vectors(ra, dec) @ get_galactic_rotation()
        return sample_map(read_mask(mask, frame), frame, vectors)
