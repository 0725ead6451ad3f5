"""The prepared maps of a patch model, and the positions at which it samples them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from anomaly.errors import InputError
from anomaly.io.cache import compute_digest
from anomaly.sky.map_set import MapSet
from anomaly.sky.maps.healpix import sample_map
from anomaly.sky.maps.scaling import Scaling
from anomaly.sky.patches.centres import (
    SkySplit,
    ValidSphere,
    create_covering_grid,
    draw_accepted_points,
)
from anomaly.sky.patches.geometry import compute_resolution_deg
from anomaly.sky.patches.modified_bands import ModifiedPreparation
from anomaly.sky.patches.preparation import Preparation, PreparedSky
from anomaly.sky.patches.projection import Gnomonic
from anomaly.sky.settings import MAX_PATCH_COUNT, ScanSettings

_BOX_OVERSAMPLING = 4  # patch spacing in a box is this many times finer than on the full sky


@dataclass(frozen=True)
class PatchScan:
    """Prepares maps and patch centres on first use, through the cache. Vectors are Galactic."""

    maps: MapSet
    geometry: dict[str, Any]  # from `PatchGeometry.resolve_defaults`
    settings: ScanSettings
    modified_directory: Path | None = None  # a cache entry that replaces the smoothed bands

    @property
    def resolution_deg(self) -> float:
        return compute_resolution_deg(self.geometry["smooth_deg"], self.maps.coarsest_nside)

    @property
    def projection(self) -> Gnomonic:
        return Gnomonic(self.geometry["patch_deg"], self.geometry["patch_pixels"])

    @property
    def spacing_deg(self) -> float:
        oversampling = _BOX_OVERSAMPLING if self.settings.box else 1
        return self.settings.stride * self.projection.patch_deg / oversampling

    @cached_property
    def preparation(self) -> Preparation:
        maps, trained = self.maps, self.maps.trained or {}
        scalings = {band: Scaling(**fields) for band, fields in trained.get("scalings", {}).items()}
        preparation = Preparation(
            maps.cache,
            maps.files,
            self.geometry["smooth_deg"],
            maps.exclusion_settings.galactic_cut_deg,
            linear=self.geometry["scaling"] == "linear",
            zeros=maps.settings.zeros,
            trained_scalings=scalings or None,
            trained_units=trained.get("units"),
            exclusions=maps.exclusions,
            trained_background=trained.get("background"),
            is_null_simulation=maps.is_null_simulation,
        )
        if self.modified_directory:
            return ModifiedPreparation(**vars(preparation), directory=self.modified_directory)
        return preparation

    @cached_property
    def sky(self) -> PreparedSky:
        return self.preparation.load()

    @cached_property
    def sphere(self) -> ValidSphere:
        return ValidSphere(self.sky.valid, self.sky.frame)

    @cached_property
    def split(self) -> SkySplit:
        return SkySplit(self.sphere, self.projection.corner_deg)

    @cached_property
    def key(self) -> str:
        settings = self.settings
        sampling = settings.stride, settings.box, settings.random_patches, settings.seed
        return compute_digest(self.preparation.key, self.geometry, settings.interpolation, sampling)

    @cached_property
    def centres(self) -> np.ndarray:
        """The (N, 3) centres of the patches to score."""

        def write_centres(directory: Path) -> None:
            np.save(directory / "centres.npy", self._select_centres())

        directory = self.maps.cache.get_or_build("centres", self.key, write_centres)
        return np.load(directory / "centres.npy")

    def is_searched(self, vectors: np.ndarray) -> np.ndarray:
        """Return which (N, 3) `vectors` are on valid pixels and inside the box, if there is one."""
        is_valid, box = sample_map(self.sky.valid, self.sky.frame, vectors), self.settings.box
        return is_valid & box.contains(vectors) if box else is_valid

    def draw_positions(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw (count, 3) vectors uniformly from the searched sky."""

        def propose_positions(rng: np.random.Generator, count: int) -> np.ndarray:
            vectors = self.sphere.draw(rng, count)
            return vectors[self.is_searched(vectors)]

        return draw_accepted_points(propose_positions, rng, count)

    def _select_centres(self) -> np.ndarray:
        settings = self.settings
        if settings.random_patches:
            rng = np.random.default_rng(settings.seed)
            return self.draw_positions(rng, settings.random_patches)
        if self.sphere.area_deg2 / self.spacing_deg**2 > MAX_PATCH_COUNT and not settings.box:
            raise InputError(
                f"The scan needs more than {MAX_PATCH_COUNT:,} patches. "
                "Increase data.patch_deg or data.stride."
            )
        centres = create_covering_grid(self.spacing_deg, self.is_searched)
        if not len(centres):
            raise InputError(
                "No valid sky is left to scan. Check data.box_icrs, data.box_galactic and "
                "data.galactic_cut_deg."
            )
        return centres
