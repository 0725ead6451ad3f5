"""Neighbour lookup in a full or partial HEALPix map."""

from dataclasses import dataclass

import healpy as hp
import numpy as np

from anomaly.sky.maps.sparse import find_rows


@dataclass(frozen=True)
class IndexedMap:
    """The values of ascending pixel indices, NaN where missing. `pixels` is None for a full map."""

    nside: int
    nested: bool
    pixels: np.ndarray | None
    values: np.ndarray

    def get_pixels(self, rows: np.ndarray) -> np.ndarray:
        """Return the pixel index of each row of `values`."""
        return rows if self.pixels is None else self.pixels[rows].astype(np.int64)

    def get_values(self, pixels: np.ndarray) -> np.ndarray:
        """Return the values at `pixels`, NaN for an index that is not in the map."""
        if self.pixels is None or len(self.pixels) == hp.nside2npix(self.nside):
            rows = np.where(pixels < len(self.values), pixels, -1)
        else:
            rows = find_rows(self.pixels, pixels)
        return np.where(rows >= 0, self.values[rows], np.nan)

    def find_neighbors(self, pixels: np.ndarray) -> np.ndarray:
        """Return (8, N) neighbour indices. A pixel with seven neighbours has the first twice."""
        neighbors = hp.get_all_neighbours(self.nside, pixels, nest=self.nested)
        return np.where(neighbors < 0, neighbors[0], neighbors)

    def sample_rows(self, max_count: int) -> np.ndarray:
        """Return the finite rows among at most `max_count` evenly spaced ones."""
        rows = np.arange(0, len(self.values), len(self.values) // max_count | 1)
        return rows[np.isfinite(self.values[rows])]
