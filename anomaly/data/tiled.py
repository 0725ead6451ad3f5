"""The data module interface for an `ObjectFinder`, which detects its samples in tiles."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
import pandas as pd
from torch.utils.data import DataLoader, Dataset

from anomaly.data.datamodule import SampleData
from anomaly.data.loaders import create_loader
from anomaly.data.stream import count_requested_workers
from anomaly.samples import FeatureTable, Tiles

# The columns of a model's output for all tiles, with a row for each peak. The column `copy` is 0
# for the data itself, and numbers the null simulations from 1.
Peaks = Mapping[str, np.ndarray]


class TiledData(SampleData[list[Tiles]]):
    """Provides a pyramid of tiles. Its samples are the objects that a model detects in them.

    `samples` is available only on the copy that `with_peaks` or `with_objects` returns.
    """

    @property
    @abstractmethod
    def tiles_key(self) -> str:
        """A digest of every file and setting that affects the tiles."""

    @property
    @abstractmethod
    def tile_count(self) -> int:
        """The number of tiles in all levels."""

    @property
    @abstractmethod
    def default_null_simulation_count(self) -> int:
        """The number of null simulations that can be searched in seconds; at least 1."""

    @abstractmethod
    def read_tile(self, row: int) -> Tiles:
        """Read the tile with index `row`, as a batch of one."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int, *, held_out: bool) -> list[Tiles]:
        """Draw `count` random tiles of each level.

        Args:
            rng: The source of all randomness in the batch.
            count: The number of tiles per level.
            held_out: Whether to draw from the held-out split instead of the training split.
        """

    @abstractmethod
    def with_peaks(self, peaks: Callable[[], Peaks], key: str) -> Self:
        """Return a copy whose samples are the distinct objects among the peaks.

        Args:
            peaks: Returns the model's peaks. It is called on first use.
            key: A digest that identifies the peaks.
        """

    @abstractmethod
    def with_objects(self, scores: pd.DataFrame) -> Self:
        """Return a copy whose samples are the rows of a finished run's `scores` table."""

    @property
    @abstractmethod
    def features(self) -> FeatureTable:
        """The measurements of each object, including the statistic `significance`."""

    @abstractmethod
    def get_significances(self, copy: int) -> dict[str, np.ndarray]:
        """Return the significances of the `point` objects and of the `extended` objects.

        Args:
            copy: 0 for the data itself, or the number of a null simulation.
        """

    def predict_dataloader(self) -> DataLoader[Tiles]:
        """Return a loader of all tiles in order, one in each batch."""
        return create_loader(
            TileDataset(self), workers=count_requested_workers(self.stream.workers)
        )


class TileDataset(Dataset[Tiles]):
    """All tiles of `data`, each as a batch of one."""

    def __init__(self, data: TiledData) -> None:
        self.data = data

    def __len__(self) -> int:
        return self.data.tile_count

    def __getitem__(self, row: int) -> Tiles:
        return self.data.read_tile(row)
