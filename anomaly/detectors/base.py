"""The detector interface, its result type and its execution context."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from anomaly.io.cache import Cache, compute_digest
from anomaly.samples import FeatureTable, StatName

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Detection:
    """The scores and flags that a detector assigns to N samples."""

    score: np.ndarray  # (N,) finite float64; higher is more anomalous
    flagged: np.ndarray  # (N,) bool
    threshold: float
    neighbors: np.ndarray | None = None  # (N, n) row indices, nearest first; -1 where unknown
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # extra (N,) output columns


@dataclass(frozen=True)
class Workspace:
    """The device and cache that a detector uses."""

    device: str = "cpu"
    top: int | None = None  # the number of highest scores that must be exact; None for all
    cache: Cache | None = None
    table_key: str = ""  # the cache key of the feature table

    def get_or_compute(self, name: str, settings: object, compute: Callable[[], Arrays]) -> Arrays:
        """Return the cached result of `compute()`, calling it once per table and `settings`.

        Args:
            name: The cache namespace.
            settings: Every value, other than the feature table, on which the result depends.
            compute: A function that returns arrays by name.

        Returns:
            The arrays by name. They are read-only memory maps if there is a cache.
        """
        if self.cache is None:
            return compute()

        def save_arrays(directory: Path) -> None:
            for array_name, array in compute().items():
                np.save(directory / f"{array_name}.npy", array)

        directory = self.cache.get_or_build(
            name, compute_digest(self.table_key, settings), save_arrays
        )
        return {path.stem: np.load(path, mmap_mode="r") for path in directory.glob("*.npy")}


class Detector(ABC):
    """Scores samples and flags those above a threshold. The constructor validates the settings."""

    required_stats: tuple[StatName, ...] = ()  # keys of `FeatureTable.stats`
    max_false_alarms: float | None = None  # sets the flags if false-alarm estimates are available

    @abstractmethod
    def check_size(self, samples: int, features: int) -> None:
        """Validate the settings against the shape of the feature table before it is computed.

        Args:
            samples: The number of rows.
            features: The number of columns.

        Raises:
            InputError: If the settings cannot be applied to a table of this shape.
        """

    @abstractmethod
    def detect(self, table: FeatureTable, workspace: Workspace) -> Detection:
        """Score every sample and flag those above the threshold.

        Args:
            table: The features and statistics of all samples.
            workspace: The device to compute on, and the cache for intermediate results.

        Returns:
            A score and a flag for each row of `table`.

        Raises:
            InputError: If `table` is too small for the settings, or contains non-finite values.
        """

    def detect_excluding_artefacts(self, table: FeatureTable, workspace: Workspace) -> Detection:
        """Call `detect`, then clear the flags of the samples in `table.is_artefact`."""
        detection = self.detect(table, workspace)
        if table.is_artefact is None:
            return detection
        return replace(detection, flagged=detection.flagged & ~table.is_artefact)
