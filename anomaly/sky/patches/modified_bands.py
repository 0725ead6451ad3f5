"""Replaces the smoothed bands by injected or simulated ones from the cache."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from anomaly.io.cache import compute_digest
from anomaly.sky.maps.scaling import Scaling
from anomaly.sky.patches.preparation import Preparation


def save_band(directory: Path, band_index: int, values: np.ndarray) -> None:
    """Save one smoothed band in `directory`, for `ModifiedPreparation`."""
    np.save(directory / f"{band_index}.npy", values.astype(np.float32, copy=False))


@dataclass(frozen=True)
class ModifiedPreparation(Preparation):
    """Applies the cut and the scalings to the bands that `save_band` saved in `directory`."""

    directory: Path = field(kw_only=True)

    def smooth_bands(self) -> dict[str, np.ndarray]:
        return {
            band: np.asarray(np.load(self.directory / f"{band_index}.npy", mmap_mode="r"))
            for band_index, band in enumerate(self.files)
        }

    def _load_scalings(self, cut_directory: Path) -> dict[str, Scaling]:
        """Skip the background check: the simulation of a sparse map has a different scale."""
        return dict(self.trained_scalings or {})

    @cached_property
    def _band_keys(self) -> dict[str, str]:
        return {band: compute_digest(self.directory.name, band) for band in self.files}
