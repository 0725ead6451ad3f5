"""HEALPix maps that store only their valid pixels, so that cost scales with the covered area."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import ducc0
import numpy as np

from anomaly.io.arrays import create_memmap
from anomaly.sky.maps.healpix import get_rotation_from_galactic
from anomaly.sky.maps.polarisation import transport_to_parents

CHUNK_SIZE = 1 << 20
_ARRAY_NAMES = ("pixels", "values", "weights")


@dataclass(frozen=True)
class SparseMaps:
    """Several maps on the same NESTED pixels. Polarised bands have three channels: I, Q and U."""

    nside: int
    frame: str
    polarised: bool
    pixels: np.ndarray  # (N,) int32, ascending
    values: np.ndarray  # (N, channels) float32
    weights: np.ndarray  # (N,) float32: the valid fraction of each pixel

    @classmethod
    def load(cls, directory: Path, nside: int, frame: str, polarised: bool) -> "SparseMaps":
        """Memory-map the arrays that `create` saved in `directory`, read-only."""
        arrays = (
            np.load(directory / f"{nside}-{name}.npy", mmap_mode="r") for name in _ARRAY_NAMES
        )
        return cls(nside, frame, polarised, *map(np.asarray, arrays))

    @classmethod
    def create(
        cls,
        directory: Path,
        nside: int,
        frame: str,
        polarised: bool,
        pixels: np.ndarray,
        channel_count: int,
    ) -> "SparseMaps":
        """Create memory-mapped files for `pixels` in `directory`. The caller fills `values`."""
        stored, values, weights = (
            create_memmap(directory / f"{nside}-{name}.npy", dtype, (len(pixels), *shape))
            for name, dtype, shape in zip(
                _ARRAY_NAMES, ("i4", "f4", "f4"), ((), (channel_count,), ()), strict=True
            )
        )
        stored[:], weights[:] = pixels, 1
        return cls(nside, frame, polarised, stored, values, weights)

    @cached_property
    def grid(self) -> ducc0.healpix.Healpix_Base:
        return ducc0.healpix.Healpix_Base(self.nside, "NEST")

    def compute_vectors(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the (N, 3) pixel centres of `rows`, in the maps' frame."""
        return self.grid.pix2vec(self.pixels[rows].astype(np.int64))

    def find_rows_at(self, galactic_vectors: np.ndarray) -> np.ndarray:
        """Return the row of the pixel at each vector, or −1 where the pixel is invalid."""
        vectors = galactic_vectors @ get_rotation_from_galactic(self.frame)
        return find_rows(self.pixels, self.grid.vec2pix(np.nan_to_num(vectors, nan=1.0)))

    def find_rows_within(self, cells: np.ndarray, cell_nside: int) -> np.ndarray:
        """Return the rows of all pixels inside the NESTED `cells` of a grid at `cell_nside`."""
        edges = np.stack([cells, cells + 1]) * (self.nside // cell_nside) ** 2
        starts, stops = np.searchsorted(self.pixels, edges.astype(np.int32))
        counts = stops - starts
        return np.repeat(stops - counts.cumsum(), counts) + np.arange(counts.sum())

    def write_downgraded(self, directory: Path) -> "SparseMaps":
        """Write and return the maps at half the Nside, as weighted means of the child pixels."""
        parents = self.pixels >> 2
        starts = np.append(np.flatnonzero(np.diff(parents, prepend=-1)), len(parents))
        coarse = SparseMaps.create(
            directory,
            self.nside // 2,
            self.frame,
            self.polarised,
            parents[starts[:-1]],
            self.values.shape[1],
        )
        for first in range(0, len(coarse.pixels), CHUNK_SIZE):
            edges, chunk = starts[first : first + CHUNK_SIZE + 1], slice(first, first + CHUNK_SIZE)
            rows, offsets = slice(edges[0], edges[-1]), edges[:-1] - edges[0]
            weighted = self.values[rows] * self.weights[rows, None]
            if self.polarised:
                centres = np.repeat(coarse.compute_vectors(chunk), np.diff(edges), axis=0)
                transport_to_parents(weighted, self.compute_vectors(rows), centres)
            total = np.add.reduceat(self.weights[rows], offsets)
            coarse.values[chunk] = np.add.reduceat(weighted, offsets) / total[:, None]
            coarse.weights[chunk] = total / 4
        return coarse


def find_rows(pixels: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of each of `queries` in ascending `pixels`, or −1 where it is absent."""
    rows = np.searchsorted(pixels, queries.astype(pixels.dtype)).clip(max=len(pixels) - 1)
    return np.where(pixels[rows] == queries, rows, -1)
