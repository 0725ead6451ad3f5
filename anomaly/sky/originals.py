"""Exports of sky data: cutouts of the unprocessed maps, and the searched area as a MOC."""

from collections.abc import Iterator

import healpy as hp
import numpy as np
import pandas as pd
from astropy.wcs import WCS
from mocpy import MOC

from anomaly.data import Coverage
from anomaly.data.originals import OriginalImage, Originals
from anomaly.geometry import to_unit_vectors
from anomaly.sky.map_set import MapSet
from anomaly.sky.maps.bands import get_beam_arcmin
from anomaly.sky.maps.healpix import compute_pixel_deg, get_rotation_from_galactic
from anomaly.sky.maps.polarisation import refer_to_pole
from anomaly.sky.maps.reader import MapFile, read_pixels
from anomaly.sky.maps.sparse import CHUNK_SIZE, find_rows

_WIDTH_PER_RADIUS, _MIN_WIDTH_MAP_PX, _MAX_WIDTH_DEG = 5, 32, 90
_MAX_HALF_WIDTH_PX = 256
_COARSE_ORDER = 7  # of the cells that give a first approximation of the searched area
_MAX_CELL_COUNT = 13_000_000  # the full sky at order 10, in cells of 3.4′


class SkyOriginals(Originals):
    """Reads the files of `maps` without masking, smoothing or scaling."""

    def __init__(self, maps: MapSet, coverage: Coverage, samples: pd.DataFrame) -> None:
        self.maps, self.coverage, self.samples = maps, coverage, samples
        self.nside = max(file.nside for file in maps.files.values())

    def compute_radii_deg(self, candidates: pd.DataFrame) -> np.ndarray:
        sizes_deg = candidates.reindex(columns=["scale_deg"])["scale_deg"].to_numpy(float)
        return np.fmax(sizes_deg, 2 * compute_pixel_deg(self.nside))

    def iter_images(
        self, candidates: pd.DataFrame, side_deg: float | None
    ) -> Iterator[tuple[int, OriginalImage]]:
        """Yield nearest-neighbour cutouts, with one band in memory at a time."""
        min_width_deg = _MIN_WIDTH_MAP_PX * compute_pixel_deg(self.nside)
        widths_deg = np.maximum(
            _WIDTH_PER_RADIUS * self.compute_radii_deg(candidates), min_width_deg
        )
        widths_deg = np.minimum(np.full_like(widths_deg, side_deg or widths_deg), _MAX_WIDTH_DEG)
        grids = list(map(self._create_wcs, candidates["glon"], candidates["glat"], widths_deg))
        for band, file in self.maps.files.items():
            stokes = _StokesMap(file, polarised=self.maps.settings.stokes == "IQU")
            keywords = _create_header_keywords(file, polarised=self.maps.settings.stokes == "IQU")
            for row, wcs in zip(candidates.index, grids, strict=True):
                y, x = np.indices(wcs.array_shape)
                values = stokes.sample_values(
                    to_unit_vectors(*wcs.wcs_pix2world(x.ravel(), y.ravel(), 0))
                )
                for suffix, pixels in zip(("", "_Q", "_U"), values.T, strict=False):
                    yield row, OriginalImage(band + suffix, pixels.reshape(x.shape), wcs, keywords)

    def _create_wcs(self, glon: float, glat: float, side_deg: float) -> WCS:
        """Return a gnomonic WCS with Galactic north up, at half the finest map's pixel size."""
        step_deg = max(compute_pixel_deg(self.nside) / 2, side_deg / 2 / _MAX_HALF_WIDTH_PX)
        half_px = max(1, round(side_deg / 2 / step_deg))
        wcs = WCS(naxis=2)
        wcs.wcs.ctype, wcs.wcs.crval = ["GLON-TAN", "GLAT-TAN"], [glon, glat]
        wcs.wcs.crpix, wcs.wcs.cdelt = [half_px + 1] * 2, [-step_deg, step_deg]
        wcs.wcs.lonpole, wcs.array_shape = 180, (2 * half_px + 1,) * 2
        return wcs

    def compute_searched_area(self) -> MOC:
        """Return the searched area. A MOC is equatorial, so it has up to 4 cells per pixel."""
        order = int(self.nside).bit_length()
        coarse_order = min(order, _COARSE_ORDER)
        nside, coordinates = 1 << coarse_order, self.samples[["ra", "dec"]].to_numpy().T
        coarse_cells = np.union1d(
            self._select_searched_cells(np.arange(12 * nside**2), coarse_order),
            hp.ang2pix(nside, *coordinates, nest=True, lonlat=True),
        )
        neighbors = hp.get_all_neighbours(nside, coarse_cells, nest=True)
        coarse_cells = np.union1d(coarse_cells, neighbors[neighbors >= 0])
        while len(coarse_cells) * 4 ** (order - coarse_order) > _MAX_CELL_COUNT:
            order -= 1
        child_offsets = np.arange(4 ** (order - coarse_order))
        area = MOC.new_empty(order)
        for chunk in np.array_split(
            coarse_cells, 1 + len(coarse_cells) * len(child_offsets) // CHUNK_SIZE
        ):
            cells = self._select_searched_cells(
                (chunk[:, None] * len(child_offsets) + child_offsets).ravel(), order
            )
            if len(cells):
                area += MOC.from_healpix_cells(cells, np.full(len(cells), order), order)
        return area

    def _select_searched_cells(self, cells: np.ndarray, order: int) -> np.ndarray:
        return cells[self.coverage.contains(*hp.pix2ang(1 << order, cells, True, lonlat=True))]


class _StokesMap:
    """The unprocessed I, or I, Q and U, of one file."""

    def __init__(self, file: MapFile, *, polarised: bool) -> None:
        self.file, self.polarised = file, polarised
        columns = file.column, *(file.polarisation if polarised else ())
        self.columns = [read_pixels(file, column) for column in columns]

    def sample_values(self, galactic_vectors: np.ndarray) -> np.ndarray:
        """Return (N, 1 or 3) values. Q and U refer to Galactic north, in the IAU convention."""
        rotation = get_rotation_from_galactic(self.file.frame)
        vectors = galactic_vectors @ rotation
        pixels = hp.vec2pix(self.file.nside, *vectors.T, nest=True)
        rows = find_rows(self.columns[0][0], pixels)
        values = np.stack([column[rows] for _, column in self.columns], axis=1)
        values[rows < 0] = np.nan
        if self.polarised:
            values[:, 2] *= -1 if self.file.iau else 1
            refer_to_pole(values, vectors, np.array([0.0, 0.0, 1.0]), rotation[2])
            values[:, 2] *= -1
        return values


def _create_header_keywords(file: MapFile, *, polarised: bool) -> dict[str, object]:
    beam_deg = get_beam_arcmin(file) / 60
    keywords = {"BUNIT": file.unit, "ORIGFILE": file.path.name, "NSIDE": file.nside}
    keywords |= {"BMAJ": beam_deg, "BMIN": beam_deg, "POLCCONV": polarised and "IAU"}
    return {key: value for key, value in keywords.items() if value}
