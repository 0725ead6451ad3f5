"""Source injection and user-provided null simulations for tile models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import healpy as hp
import numpy as np
import pandas as pd

from anomaly.data import Injector, SampleData
from anomaly.io.cache import compute_digest
from anomaly.sky.maps.bands import get_beam_arcmin, get_channel
from anomaly.sky.maps.healpix import compute_observed_fwhm_deg, compute_pixel_deg
from anomaly.sky.maps.sparse import SparseMaps, find_rows
from anomaly.sky.patches.centres import SPHERE_DEG2, draw_accepted_points
from anomaly.sky.patches.geometry import compute_default_resolution_deg
from anomaly.sky.patches.injection import inject_random_anomalies, read_truth
from anomaly.sky.simulator.injection import InjectionTarget
from anomaly.sky.tiles.pyramid import write_coarser_levels
from anomaly.sky.tiles.tiling import SkyTiling

_AREA_SAMPLE_COUNT = 100_000


@dataclass(frozen=True)
class ObjectInjector[Data: SampleData](Injector):
    """Writes a pyramid with injected sources to the cache, and opens it as a data module."""

    tiling: SkyTiling
    load_modified_pyramid: Callable[[Path], Data]
    load_null_maps: Callable[[Path], Data]

    def inject_sources(self, strengths: Sequence[float], seed: int) -> tuple[Data, pd.DataFrame]:
        key = compute_digest(self.tiling.key, list(strengths), seed)
        directory = self.tiling.map_set.cache.get_or_build(
            "injections", key, lambda staging: self._write_pyramid(staging, strengths, seed)
        )
        return self.load_modified_pyramid(directory), read_truth(directory)

    def load_null_simulation(self, location: Path) -> Data:
        return self.load_null_maps(location)

    def _propose_positions(self, rng: np.random.Generator, count: int) -> np.ndarray:
        vectors = self.tiling.draw_positions(rng, count)
        return vectors[self.tiling.is_searched(vectors)]

    def _write_pyramid(self, directory: Path, strengths: Sequence[float], seed: int) -> None:
        rng, original = np.random.default_rng(seed), self.tiling.finest
        nside, frame, channels = original.nside, original.frame, list(self.tiling.channels)
        maps = SparseMaps.create(
            directory, nside, frame, original.polarised, original.pixels, len(channels)
        )
        maps.values[:] = original.values
        targets = [
            InjectionTarget(
                cast(np.ndarray, _FullSkyView(maps, channels.index(band))),
                compute_observed_fwhm_deg(get_beam_arcmin(file), nside),
                get_channel(file),
            )
            for band, file in self.tiling.map_set.files.items()
        ]
        area_deg2 = min(len(original.pixels) * compute_pixel_deg(nside) ** 2, SPHERE_DEG2)
        area_deg2 *= len(self._propose_positions(rng, _AREA_SAMPLE_COUNT)) / _AREA_SAMPLE_COUNT
        positions = draw_accepted_points(self._propose_positions, rng, 500 * len(strengths))
        resolution_deg = compute_default_resolution_deg(nside)
        truth = inject_random_anomalies(
            targets, frame, positions, area_deg2, strengths, resolution_deg, rng
        )
        truth.to_csv(directory / "truth.csv", index=False)
        write_coarser_levels(maps, directory)


class _FullSkyView:
    """One channel of sparse maps, indexed by NESTED pixel like a full-sky array."""

    def __init__(self, maps: SparseMaps, channel: int) -> None:
        self.maps, self.values = maps, maps.values[:, channel]

    def __len__(self) -> int:
        return hp.nside2npix(self.maps.nside)

    def __getitem__(self, pixels: np.ndarray) -> np.ndarray:
        rows = find_rows(self.maps.pixels, pixels)
        return np.where(rows >= 0, self.values[rows], np.nan)

    def __setitem__(self, pixels: np.ndarray, values: np.ndarray) -> None:
        rows = find_rows(self.maps.pixels, pixels)
        self.values[rows[rows >= 0]] = values[rows >= 0]
