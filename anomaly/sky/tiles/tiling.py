"""Renders maps as a pyramid of scaled tiles, from their native resolution to pixels of 7°."""

import logging
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import healpy as hp
import numpy as np
import pandas as pd
import torch

from anomaly.errors import InputError
from anomaly.io.cache import compute_digest
from anomaly.samples import FWHM_PER_SIGMA, TileLevel, Tiles
from anomaly.sky.map_set import MapSet
from anomaly.sky.maps.bands import compute_unit_factor, get_beam_arcmin
from anomaly.sky.maps.healpix import (
    compute_observed_fwhm_deg,
    compute_pixel_deg,
    get_rotation_from_galactic,
)
from anomaly.sky.maps.scaling import Scaling, fit_scaling
from anomaly.sky.maps.sparse import SparseMaps
from anomaly.sky.patches.background import Background
from anomaly.sky.patches.centres import Box
from anomaly.sky.tiles.grid import GRIDDING_VARIANCE_PX, TileGrid, grid_maps
from anomaly.sky.tiles.pyramid import COARSEST_NSIDE, Pyramid

log = logging.getLogger(__name__)

_PIXELS_PER_FWHM = 1.5  # finer sampling does not improve the search
_OVERSAMPLE_BELOW_PX = 1.3  # a narrower source would be lost in gridding at the native pixel size
_SAMPLE_SIZE = 200_000
_PEDESTAL_WIDTHS = 30  # a higher zero level is subtracted before the float32 gridding


class SkyTiling:
    """Builds the pyramid on first use, through the cache, and renders tiles from it.

    Args:
        map_set: The band files and the checkpoint state.
        box: Restricts the searched area.
        min_size_deg: The minimum FWHM to search (`data.smooth_deg`).
        modified_directory: A cache entry with a pyramid of other values on the same pixels.
    """

    def __init__(
        self,
        map_set: MapSet,
        box: Box | None,
        min_size_deg: float | None,
        modified_directory: Path | None = None,
    ) -> None:
        self.map_set, self.box, self.min_size_deg = map_set, box, min_size_deg
        self.modified_directory = modified_directory
        self.pyramid = Pyramid(
            map_set.files,
            map_set.settings.stokes == "IQU",
            map_set.exclusion_settings.galactic_cut_deg,
            map_set.settings.zeros,
            map_set.exclusions,
        )

    def with_modified_pyramid(self, directory: Path | None) -> "SkyTiling":
        """Return a copy that reads the pyramid in `directory`, or the original if it is None."""
        return SkyTiling(self.map_set, self.box, self.min_size_deg, directory)

    def __getstate__(self) -> dict[str, object]:
        """Drop the maps, so that loader workers memory-map the cache themselves."""
        return {name: value for name, value in vars(self).items() if name != "maps"}

    @cached_property
    def channels(self) -> dict[str, str]:
        """The band of each channel, by channel name."""
        suffixes = ("", "_Q", "_U") if self.pyramid.polarised else ("",)
        return {band + suffix: band for band in self.map_set.files for suffix in suffixes}

    @cached_property
    def point_deg(self) -> np.ndarray:
        """The FWHM of a point source in each channel of the maps."""
        beams = [get_beam_arcmin(self.map_set.files[band]) for band in self.channels.values()]
        return np.array([compute_observed_fwhm_deg(beam, self.pyramid.nside) for beam in beams])

    @cached_property
    def grids(self) -> list[TileGrid]:
        nside = self.pyramid.nside
        if nside < 2 * COARSEST_NSIDE:
            raise InputError(
                f"data.maps: Nside {nside} is too coarse for this model. "
                f"Use maps of Nside {2 * COARSEST_NSIDE} or more."
            )
        nside, trained = self._finest_nside, self.map_set.trained
        if trained and len(trained["point_deg"]) != len(self.channels):
            raise InputError(
                f"data.stokes={self.map_set.settings.stokes} conflicts with the checkpoint."
            )
        if trained and trained["finest_nside"] != nside:
            raise InputError(
                f"The checkpoint searches at Nside {trained['finest_nside']}, but these maps and "
                f"their beams need {nside}. Use maps of the same resolution, or retrain."
            )
        if trained and not np.allclose(trained["point_deg"], self.point_deg, rtol=0.05):
            raise InputError("The checkpoint was trained with other beams or pixels. Retrain it.")
        coarser = [TileGrid(nside >> n) for n in range(1, (nside // COARSEST_NSIDE).bit_length())]
        return [
            TileGrid(nside, self._min_fwhm_deg < _OVERSAMPLE_BELOW_PX * compute_pixel_deg(nside)),
            *coarser,
        ]

    @property
    def _min_fwhm_deg(self) -> float:
        return float(max(self.point_deg.min(), self.min_size_deg or 0, self._one_count_deg))

    @cached_property
    def _one_count_deg(self) -> float:
        """The width of the area with one expected count in the sparsest count map, or else 0.

        On finer scales such a map is mostly zero, so any single count would appear significant.
        """
        if self.map_set.trained:
            return self.map_set.trained.get("one_count_deg", 0.0)
        sample = self._sample
        means = sample.mean(0)[((sample >= 0) & (sample % 1 == 0)).all(0) & sample.any(0)]
        return float(compute_pixel_deg(self.pyramid.nside) / np.sqrt(means.min(initial=np.inf)))

    @property
    def _sample(self) -> np.ndarray:
        values = self.finest.values
        return values[:: len(values) // _SAMPLE_SIZE | 1]

    @property
    def _finest_nside(self) -> int:
        nside, finest_deg = self.pyramid.nside, self._min_fwhm_deg
        while (
            nside > 2 * COARSEST_NSIDE
            and _PIXELS_PER_FWHM * compute_pixel_deg(nside // 2) <= finest_deg
        ):
            nside //= 2
        return nside

    @property
    def levels(self) -> tuple[TileLevel, ...]:
        levels = []
        for grid in self.grids:
            added_area = (
                compute_pixel_deg(self._get_source_nside(grid)) ** 2
                - compute_pixel_deg(self.pyramid.nside) ** 2
            )
            variance = GRIDDING_VARIANCE_PX + added_area / 12 / grid.pixel_deg**2
            point_px = np.hypot(self.point_deg / grid.pixel_deg, FWHM_PER_SIGMA * variance**0.5)
            sizes = grid.pixel_deg, grid.size_px, grid.margin, tuple(point_px.tolist())
            levels.append(TileLevel(*sizes, has_counts=self._one_count_deg > 0))
        return tuple(levels)

    def _get_source_nside(self, grid: TileGrid) -> int:
        return min(2 * grid.nside, self.pyramid.nside)

    @cached_property
    def key(self) -> str:
        state = self.map_set.trained or {}
        modified_key = self.modified_directory and self.modified_directory.name
        return compute_digest(
            self.pyramid.key,
            self.levels,
            self.box,
            state,
            modified_key,
            self._unit_factors.tolist(),
        )

    @cached_property
    def maps(self) -> dict[int, SparseMaps]:
        """The levels of the pyramid, by Nside."""
        directory = self.modified_directory or self.map_set.cache.get_or_build(
            "pyramids", self.pyramid.key, self.pyramid.write
        )
        return self.pyramid.load(directory)

    @property
    def finest(self) -> SparseMaps:
        return self.maps[self.pyramid.nside]

    @cached_property
    def _unit_factors(self) -> np.ndarray:
        """The factors that convert each channel's unit to the model's."""
        units, files = (self.map_set.trained or {}).get("units", {}), self.map_set.files
        return np.array(
            [compute_unit_factor(files[b], units.get(b, "")) for b in self.channels.values()]
        )

    @cached_property
    def scalings(self) -> dict[str, Scaling]:
        """The scaling of each band. Q and U use the width of I, and are not centred."""
        sample = self._sample * self._unit_factors
        if not np.ptp(sample, axis=0).any() and not np.ptp(self.finest.values, axis=0).any():
            raise InputError("data.maps: all the pixels have one value. Check data.column.")
        samples = {band: sample[:, list(self.channels).index(band)] for band in self.map_set.files}
        if not (trained := self.map_set.trained):
            return {
                band: fit_scaling(values, band, linear=True) for band, values in samples.items()
            }
        if self.modified_directory:
            return self.with_modified_pyramid(None).scalings
        return self._background.adapt_scalings(
            {band: Scaling(**trained["scalings"][band]) for band in samples},
            samples,
            trained.get("background"),
            is_simulation=self.map_set.is_null_simulation,
        )

    @property
    def _background(self) -> Background:
        def read_values(vectors: np.ndarray) -> np.ndarray:
            rows = self.finest.find_rows_at(vectors)
            return np.where(
                rows[:, None] >= 0, self.finest.values[rows] * self._unit_factors, np.nan
            )

        return Background(list(self.channels), self.draw_positions, read_values)

    @cached_property
    def widths(self) -> np.ndarray:
        """The value, in each channel's file unit, that is scaled to 1 in a tile."""
        return (
            np.array([self.scalings[b].width for b in self.channels.values()]) / self._unit_factors
        )

    def trained_state(self) -> dict[str, Any]:
        return self.map_set.trained or {
            "finest_nside": self.grids[0].nside,
            "one_count_deg": self._one_count_deg,
            "point_deg": self.point_deg.tolist(),
            "background": self._background.measure_profile(
                1.5 * compute_pixel_deg(self.pyramid.nside)
            ),
            "scalings": {band: asdict(scaling) for band, scaling in self.scalings.items()},
            "units": {band: file.unit for band, file in self.map_set.files.items()},
        }

    @cached_property
    def _searched_px(self) -> list[int]:
        return [max(1, round(float(self.maps[grid.nside].weights.sum()))) for grid in self.grids]

    @cached_property
    def tiles(self) -> pd.DataFrame:
        """The `level` and grid `index` of each tile whose core contains searched sky."""
        tables = []
        for level, grid in enumerate(self.grids):
            # A cell's corners and its centre may be in different cores.
            cells = self.maps[max(COARSEST_NSIDE, grid.nside // 16)]
            corners = hp.boundaries(cells.nside, cells.pixels, nest=True).reshape(-1, 3, 4)
            vectors = (
                corners.swapaxes(1, 2).reshape(-1, 3) @ get_rotation_from_galactic(cells.frame).T
            )
            if box := self.box:
                vectors = box.select_nearby(vectors, 2 * compute_pixel_deg(cells.nside))
            tables.append(
                pd.DataFrame({"level": level, "index": np.unique(grid.find_tile_indices(vectors))})
            )
        if tables[0].empty:
            raise InputError(
                "No valid sky is left to scan. Check data.box_icrs, data.box_galactic and "
                "data.galactic_cut_deg."
            )
        return pd.concat(tables, ignore_index=True)

    def read_tile(self, row: int) -> Tiles:
        """Render the tile in `row` of `tiles`."""
        level, tile_index = self.tiles.iloc[row].tolist()
        centres = self.grids[level].compute_centres(np.array([tile_index]))
        return self._render_tiles(level, centres)._replace(row=torch.tensor([row]))

    def draw_tiles(self, rng: np.random.Generator, count: int) -> list[Tiles]:
        """Render `count` tiles per level, at random positions and with random holes."""
        return [
            self._render_tiles(n, self.draw_positions(rng, count), rng)
            for n in range(len(self.grids))
        ]

    def draw_positions(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw the (count, 3) Galactic centres of random valid pixels."""
        rows = rng.integers(len(self.finest.pixels), size=count)
        return self.finest.compute_vectors(rows) @ get_rotation_from_galactic(self.finest.frame).T

    def is_searched(self, vectors: np.ndarray) -> np.ndarray:
        """Return which (N, 3) Galactic `vectors` are on valid pixels and inside `box`."""
        valid = self.finest.find_rows_at(vectors) >= 0
        return valid & self.box.contains(vectors) if self.box else valid

    def render_image(
        self,
        level: int,
        centre: np.ndarray,
        size_px: int,
        hole_rng: np.random.Generator | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a scaled (channels, size_px, size_px) image at `centre`, and its coverage."""
        grid = self.grids[level]
        maps = self.maps[self._get_source_nside(grid)]
        centres = {band: scaling.centre + scaling.shift for band, scaling in self.scalings.items()}
        zeros = [centres[b] * (b == name) for name, b in self.channels.items()] / self._unit_factors
        pedestals = zeros.astype(np.float32) * (np.abs(zeros) > _PEDESTAL_WIDTHS * self.widths)
        image, coverage = grid_maps(maps, centre, grid.pixel_deg, size_px, hole_rng, pedestals)
        image -= (zeros - pedestals).astype(np.float32)
        image *= (coverage > 0)[..., None] / self.widths.astype(np.float32)
        return np.moveaxis(image, 2, 0), coverage

    def _render_tiles(
        self, level: int, centres: np.ndarray, hole_rng: np.random.Generator | None = None
    ) -> Tiles:
        size_px = self.grids[level].size_px
        images, coverages = zip(
            *(self.render_image(level, c, size_px, hole_rng) for c in centres), strict=True
        )
        return Tiles(
            torch.full((len(centres),), -1),
            level,
            torch.from_numpy(np.ascontiguousarray(np.stack(images))),
            torch.from_numpy(np.stack(coverages))[:, None],
            self._searched_px[level],
        )
