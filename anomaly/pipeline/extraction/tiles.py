"""Feature extraction for an `ObjectFinder`, whose samples are the objects in the data's tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from lightning import Fabric

from anomaly.data import SampleData
from anomaly.data.tiled import Peaks, TileDataset, TiledData
from anomaly.errors import InputError
from anomaly.io.cache import compute_digest
from anomaly.models.base import ObjectFinder
from anomaly.pipeline.calibration import fit_false_alarms
from anomaly.pipeline.extraction.base import FeatureExtractor
from anomaly.pipeline.extraction.cache import (
    NamedArrays,
    PredictionRunner,
    PredictionTask,
    has_predictions,
    load_predictions,
)
from anomaly.samples import FeatureTable, Tiles


@dataclass(eq=False)
class TileExtractor(FeatureExtractor):
    """Caches the peaks of the tiles and of their null simulations, which `data` then merges."""

    has_fixed_samples = False

    data: TiledData
    model: ObjectFinder

    def __post_init__(self) -> None:
        self.data = self.data.with_peaks(self._load_peaks, compute_digest(self.model_key))

    @cached_property
    def key(self) -> str:
        return compute_digest(self.data.key)

    def is_cached(self) -> bool:
        return has_predictions(self.data.cache, self._peaks_key)

    def fill_cache(self, fabric: Fabric) -> None:
        self.model.to(fabric.device).eval()
        task = PredictionTask(self._peaks_key, TileDataset(self.data), self._find_peaks)
        PredictionRunner(fabric, self.data.cache, self.workers).run_tasks([task], "Searching")
        self.model.cpu()

    def load_features(self) -> FeatureTable:
        return self.data.features

    def get_max_shape(self) -> None:
        return None

    def estimate_false_alarms(
        self, scores: np.ndarray, score_simulation: Callable[[SampleData], np.ndarray]
    ) -> np.ndarray | None:
        if not self._tile_simulation_count:
            return None
        observed, *simulated = map(
            self.data.get_significances, range(self._tile_simulation_count + 1)
        )
        # Few knots are as small as a point source, so a wide tail of points is real sources.
        has_knots = {"point": False, "extended": self.model.has_foreground}
        counts = [
            fit_false_alarms(
                scores, observed[group], [null[group] for null in simulated], knots=has_knots[group]
            )
            for group in observed
        ]
        return np.sum(counts, axis=0)

    def restore_samples(self, scores: pd.DataFrame) -> None:
        """Take the run's objects, since another machine may round their positions differently."""
        self.data = self.data.with_objects(scores)

    @cached_property
    def _peaks_key(self) -> str:
        return compute_digest(self.data.tiles_key, self.model_key, self._tile_simulation_count)

    @cached_property
    def _tile_simulation_count(self) -> int:
        requested = self.simulation_count
        return requested and max(requested, self.data.default_null_simulation_count)

    def _find_peaks(self, tiles: Tiles) -> NamedArrays:
        peaks = self.model.find_peaks(tiles, self._tile_simulation_count)
        return {name: column.cpu().numpy() for name, column in peaks.items()}

    def _load_peaks(self) -> Peaks:
        self._fill_cache_locally()
        if peaks := load_predictions(self.data.cache, self._peaks_key):
            return peaks
        raise InputError("Too little valid sky is left to search. Check the masks.")
