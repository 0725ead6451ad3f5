"""Writes scores as a HEALPix map."""

from pathlib import Path

import healpy as hp
import numpy as np

from anomaly.geometry import SkyIndex
from anomaly.io.files import write_atomically
from anomaly.sky.maps.healpix import VectorPredicate, compute_pixel_deg, evaluate_on_grid

_MAX_NSIDE = 1024


class ScoreMap:
    """A Galactic RING map with the nearest patch's score at each searched pixel, else UNSEEN."""

    def __init__(
        self,
        centres: np.ndarray,
        spacing_deg: float,
        radius_deg: float,
        is_searched: VectorPredicate,
    ) -> None:
        nside = 1
        while compute_pixel_deg(nside) > spacing_deg / 2 and nside < _MAX_NSIDE:
            nside *= 2
        index = SkyIndex(centres)

        def find_nearest_rows(vectors: np.ndarray) -> np.ndarray:
            rows, is_inside = np.full(len(vectors), -1, np.int32), is_searched(vectors)
            rows[is_inside] = index.find_nearest(vectors[is_inside], radius_deg)[1]
            return rows

        self._rows = evaluate_on_grid(find_nearest_rows, nside, "galactic")

    def write(self, path: Path, scores: np.ndarray) -> None:
        values = np.append(scores, hp.UNSEEN).astype(np.float32)[self._rows]
        write_score_map(path, values)


def write_score_map(path: Path, values: np.ndarray) -> None:
    with write_atomically(path) as temporary_path:
        hp.write_map(temporary_path, values, dtype=np.float32, coord="G", column_names=["SCORE"])
