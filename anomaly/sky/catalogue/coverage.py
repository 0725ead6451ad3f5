"""The searched area of a tile model, and the pixels that its objects cover."""

from collections.abc import Callable, Iterator
from pathlib import Path

import healpy as hp
import numpy as np
import pandas as pd

from anomaly.geometry import to_unit_vectors
from anomaly.sky.coverage import MapCoverage
from anomaly.sky.maps.healpix import get_rotation_from_galactic
from anomaly.sky.maps.masks import read_mask
from anomaly.sky.patches.geometry import compute_default_resolution_deg
from anomaly.sky.tiles.tiling import SkyTiling


def iter_object_pixels(objects: pd.DataFrame, nside: int, frame: str) -> Iterator[np.ndarray]:
    """Yield the RING pixels, at least one, in each object's disc of diameter `scale_deg`."""
    centres = to_unit_vectors(objects["glon"], objects["glat"]) @ get_rotation_from_galactic(frame)
    for centre, diameter in zip(centres, np.radians(objects["scale_deg"]), strict=True):
        pixels = hp.query_disc(nside, centre, diameter / 2)
        yield pixels if len(pixels) else np.array([hp.vec2pix(nside, *centre)])


class ObjectCoverage(MapCoverage):
    """The coverage of `tiling`. `get_objects` is called only for masked fractions."""

    def __init__(self, tiling: SkyTiling, get_objects: Callable[[], pd.DataFrame]) -> None:
        resolution_deg = compute_default_resolution_deg(tiling.pyramid.nside)
        super().__init__(tiling.map_set, tiling.is_searched, resolution_deg)
        self._get_objects = get_objects

    def get_merge_radius_deg(self, *, at_peaks: bool) -> float:
        """Return 0, because the samples are already distinct objects."""
        return 0.0

    def compute_masked_fractions(self, mask: Path) -> np.ndarray:
        frame = self.maps.resolve_mask_frame(mask)
        is_masked = read_mask(mask, frame)
        discs = iter_object_pixels(self._get_objects(), hp.npix2nside(len(is_masked)), frame)
        return np.array([is_masked[pixels].mean() for pixels in discs])
