"""Builds the unsmoothed maps at their native Nside and at each coarser one, for the cache."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import ducc0
import healpy as hp
import numpy as np

from anomaly.errors import InputError
from anomaly.io.cache import compute_digest
from anomaly.io.files import compute_file_fingerprint
from anomaly.sky.maps.exclusions import Exclusions
from anomaly.sky.maps.healpix import get_common_frame, get_rotation_from_galactic
from anomaly.sky.maps.indexed_map import IndexedMap
from anomaly.sky.maps.polarisation import refer_to_pole
from anomaly.sky.maps.reader import MapFile, create_no_valid_pixel_error, read_pixels
from anomaly.sky.maps.sparse import CHUNK_SIZE, SparseMaps, find_rows
from anomaly.sky.maps.validation import mark_missing, validate_independent_channels

log = logging.getLogger(__name__)

COARSEST_NSIDE = 8


@dataclass(frozen=True)
class Pyramid:
    """The parameters of a pyramid. Its finest Nside is the coarsest band's; units are unchanged."""

    files: Mapping[str, MapFile]
    polarised: bool
    galactic_cut_deg: float
    zeros: str
    exclusions: Exclusions

    def __post_init__(self) -> None:
        for file in self.files.values():
            if file.nside & (file.nside - 1):
                raise InputError(
                    f"{file.path}: this model needs an Nside that is a power of two, not "
                    f"{file.nside}. Resample the map, or use model=matched."
                )
            if self.polarised and not file.polarisation:
                raise InputError(
                    f"{file.path} has no columns named Q and U, or Q_STOKES and U_STOKES. "
                    "Remove it from data.maps, or set data.stokes=I."
                )

    @property
    def nside(self) -> int:
        return min(file.nside for file in self.files.values())

    @property
    def frame(self) -> str:
        return get_common_frame(file.frame for file in self.files.values())

    @property
    def key(self) -> str:
        files = [
            (b, compute_file_fingerprint(f.path), f.column, f.frame, f.nested, f.needs_validation)
            for b, f in self.files.items()
        ]
        selection = float(self.galactic_cut_deg), self.zeros, self.exclusions.key
        return compute_digest(files, self.polarised, selection)

    def load(self, directory: Path) -> dict[int, SparseMaps]:
        """Memory-map the maps that `write` saved in `directory`, by Nside."""
        nsides = (self.nside >> n for n in range((self.nside // COARSEST_NSIDE).bit_length()))
        return {n: SparseMaps.load(directory, n, self.frame, self.polarised) for n in nsides}

    def write(self, directory: Path) -> None:
        """Read and validate the bands, and save all levels in `directory`."""
        pixels = None
        columns: list[np.ndarray] = []
        for band, file in self.files.items():
            log.info("Reading band %s (%s).", band, file.path.name)
            band_pixels, values = self._read_band(file, directory)
            if pixels is None:
                pixels = self._select_searched(band_pixels)
            rows = (
                slice(None)
                if np.array_equal(band_pixels, pixels)
                else find_rows(band_pixels, pixels)
            )
            if isinstance(rows, np.ndarray) and (rows < 0).any():
                columns = [column[rows >= 0] for column in columns]
                pixels, rows = pixels[rows >= 0], rows[rows >= 0]
            if not len(pixels):
                raise create_no_valid_pixel_error(self.files, self.galactic_cut_deg)
            columns.append(values[rows])
        assert pixels is not None
        suffixes = ("", "_Q", "_U") if self.polarised else ("",)
        if all(file.needs_validation for file in self.files.values()):
            validate_independent_channels(
                {
                    f"{file.path} (band {band}{suffix})": column[:, index]
                    for (band, file), column in zip(self.files.items(), columns, strict=True)
                    for index, suffix in enumerate(suffixes)
                }
            )
        channel_count = sum(column.shape[1] for column in columns)
        maps = SparseMaps.create(
            directory, self.nside, self.frame, self.polarised, pixels, channel_count
        )
        for start in range(0, len(pixels), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            maps.values[chunk] = np.hstack([column[chunk] for column in columns])
        columns.clear()
        write_coarser_levels(maps, directory)

    def _read_band(self, file: MapFile, directory: Path) -> tuple[np.ndarray, np.ndarray]:
        """Return one band's valid pixels on the common grid, and their (N, 1) or (N, 3) values."""
        pixels, intensity = read_pixels(file, file.column)
        sky = IndexedMap(file.nside, True, pixels, intensity)
        mark_missing(sky, file, self.zeros, self.exclusions, has_other_bands=len(self.files) > 1)
        values = intensity[:, None]
        if self.polarised:
            q, u = (read_pixels(file, column)[1] for column in file.polarisation)
            values = np.column_stack([intensity, q, -u if file.iau else u])
        if not (valid := np.isfinite(values).all(axis=1)).all():
            pixels, values = pixels[valid], values[valid]
        if not len(pixels):
            raise create_no_valid_pixel_error(self.files, self.galactic_cut_deg)
        if (file.nside, file.frame) == (self.nside, self.frame):
            return pixels, values
        weights = np.ones(len(pixels), np.float32)
        maps = SparseMaps(file.nside, file.frame, self.polarised, pixels, values, weights)
        with TemporaryDirectory(dir=directory) as temporary_directory:
            while maps.nside > self.nside:
                maps = maps.write_downgraded(Path(temporary_directory))
            is_complete = maps.weights > 0.5
            pixels, values = np.array(maps.pixels[is_complete]), np.array(maps.values[is_complete])
        if file.frame == self.frame:
            return pixels, values
        return self._rotate_to_galactic(pixels, values, file.frame)

    def _rotate_to_galactic(
        self, pixels: np.ndarray, values: np.ndarray, frame: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Interpolate a map in `frame` bilinearly at the Galactic pixels that it covers."""
        grid, rotation = self._grid, get_rotation_from_galactic(frame)
        nearest = grid.vec2pix(grid.pix2vec(pixels.astype(np.int64)) @ rotation.T)
        target_pixels = np.unique(grid.neighbors(nearest))
        target_pixels = target_pixels[target_pixels >= 0]
        if self.polarised:
            vectors = grid.pix2vec(pixels.astype(np.int64))
            refer_to_pole(values, vectors, np.array([0.0, 0.0, 1.0]), rotation[2])
        angles = hp.vec2ang(grid.pix2vec(target_pixels) @ rotation)
        corners, weights = hp.get_interp_weights(self.nside, *angles, nest=True)
        rows = find_rows(pixels, corners)
        is_complete = (rows >= 0).all(axis=0)
        interpolated = sum(
            values[r[is_complete]] * s[is_complete, None]
            for r, s in zip(rows, weights, strict=True)
        )
        return target_pixels[is_complete].astype(np.int32), np.asarray(interpolated, np.float32)

    @property
    def _grid(self) -> ducc0.healpix.Healpix_Base:
        return ducc0.healpix.Healpix_Base(self.nside, "NEST")

    def _select_searched(self, pixels: np.ndarray) -> np.ndarray:
        """Return the `pixels` outside the Galactic cut and the exclusions."""
        if not len(pixels):
            return pixels
        is_searched = self.exclusions.find_included(pixels, self.nside, self.frame, nested=True)
        pole, min_sin_lat = (
            get_rotation_from_galactic(self.frame)[2],
            np.sin(np.radians(self.galactic_cut_deg)),
        )
        for start in range(0, len(pixels), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            is_searched[chunk] &= (
                np.abs(self._grid.pix2vec(pixels[chunk].astype(np.int64)) @ pole) >= min_sin_lat
            )
        return pixels[is_searched]


def write_coarser_levels(maps: SparseMaps, directory: Path) -> None:
    """Save `maps` in `directory` at each coarser Nside, down to `COARSEST_NSIDE`."""
    while maps.nside > COARSEST_NSIDE:
        maps = maps.write_downgraded(directory)
