"""The brightness baseline and the score map of the objects that a tile model detects."""

from collections.abc import Callable
from pathlib import Path

import healpy as hp
import numpy as np
import pandas as pd

from anomaly.geometry import to_unit_vectors
from anomaly.sky.catalogue.coverage import iter_object_pixels
from anomaly.sky.maps.score_map import write_score_map
from anomaly.sky.photometry import MapPhotometry
from anomaly.sky.tiles.tiling import SkyTiling

_MAX_SCORE_MAP_NSIDE = 512


class ObjectPhotometry(MapPhotometry):
    """Fits no profiles, because the table from `get_objects` already has each object's fluxes."""

    def __init__(self, tiling: SkyTiling, get_objects: Callable[[], pd.DataFrame]) -> None:
        super().__init__(tiling.map_set.files)
        self.tiling, self._get_objects = tiling, get_objects

    @property
    def band_units(self) -> dict[str, str]:
        units = super().band_units
        return {name: units[band] for name, band in self.tiling.channels.items() if band in units}

    def compute_brightness(self, rows: np.ndarray) -> np.ndarray:
        """Return the last band's value at each object, or the minimum for an invalid pixel."""
        objects, maps = self._get_objects().iloc[rows], self.tiling.finest
        map_rows = maps.find_rows_at(to_unit_vectors(objects["glon"], objects["glat"]))
        values = maps.values[map_rows, list(self.tiling.channels).index(self.brightness_bands[0])]
        return np.where((map_rows >= 0) & np.isfinite(values), values, np.nanmin(values))

    def write_maps(self, directory: Path, scores: np.ndarray) -> None:
        """Write each object's score on its disc, and at most 0 on the other searched pixels."""
        tiling = self.tiling
        nside = min(tiling.grids[0].nside, _MAX_SCORE_MAP_NSIDE)
        values = np.full(hp.nside2npix(nside), hp.UNSEEN, np.float32)
        vectors = np.stack(hp.pix2vec(nside, np.arange(len(values))), axis=1)
        is_searched = tiling.maps[nside].find_rows_at(vectors) >= 0
        is_searched &= tiling.box.contains(vectors) if tiling.box else True
        values[is_searched] = min(0, scores.min())
        discs = iter_object_pixels(self._get_objects(), nside, "galactic")
        for disc, score in zip(discs, scores, strict=True):
            values[disc] = np.where(is_searched[disc], np.maximum(values[disc], score), hp.UNSEEN)
        write_score_map(directory / "score_map.fits", values)
