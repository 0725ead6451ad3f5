"""The base `LightningDataModule` of the sky and galaxy tracks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from anomaly.data.coverage import Coverage
from anomaly.data.injection import Injector
from anomaly.data.loaders import create_loader
from anomaly.data.originals import Originals
from anomaly.data.photometry import Photometry
from anomaly.data.presentation import Presentation
from anomaly.data.shards import Shard
from anomaly.data.stream import RowBatches, TrainingStream, count_requested_workers
from anomaly.io.cache import Cache
from anomaly.samples import Batch, ImageLayout, Tiles


@dataclass(frozen=True)
class ReferenceFiles:
    """The default mask and catalogue against which a run is evaluated."""

    mask: Path | Callable[[], Path | None] | None = None  # a callable fetches it on demand
    catalogue: Path | None = None

    def get_path(self, name: str) -> Path | None:
        """Return the default file for the setting `name`, or None if it has none."""
        default = getattr(self, name, None)
        return default() if callable(default) else default


class SampleData[TrainingBatch](LightningDataModule, ABC):
    """Loads images with stable ids, validity masks and, where known, sky positions.

    A constructor only validates settings, and `layout` reads at most headers. The other properties
    are computed on first use, through the cache, so any rank may access them.

    `TrainingBatch` is the type that `draw` returns: `Batch`, or `list[Tiles]` for tiled data.

    Args:
        cache: The disk cache. None selects the default directory.
        trained: The `trained_state()` of a checkpoint's data, which this data must match.

    Attributes:
        stream: The batch size, epoch length, seed and worker count of the data loaders.
        is_simulated: Whether the images are synthetic, so that their positions are not real.
    """

    is_simulated = False

    def __init__(self, cache: Cache | None = None, trained: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.cache = Cache() if cache is None else cache
        self.trained = trained
        self.stream = TrainingStream()

    @property
    @abstractmethod
    def layout(self) -> ImageLayout:
        """The bands, size and resolution of the images: the first argument of every model."""

    @property
    @abstractmethod
    def key(self) -> str:
        """A digest of every file and setting that affects `samples` and their pixels."""

    def list_input_files(self) -> list[Path] | None:
        """Return every input file, so that a run is identified by content and survives a move.

        If this returns None, the run is identified by `key`.
        """
        return None

    @property
    @abstractmethod
    def samples(self) -> pd.DataFrame:
        """A row per sample to score: `id`, `ra`, `dec`, `glon`, `glat`, then any other columns.

        Unknown positions are NaN. The optional `artefact` column holds a reason or "".
        """

    @abstractmethod
    def read(self, rows: np.ndarray) -> Batch:
        """Read the images at the indices `rows` of `samples`."""

    @property
    def shards(self) -> list[Shard] | None:
        """The groups of images whose features are cached separately, or None for one entry."""
        return None

    @property
    def shard_row_indices(self) -> np.ndarray:
        """Each sample's index in the concatenated rows of all `shards`."""
        return np.arange(len(self.samples))

    @property
    def skipped_inputs(self) -> list[str]:
        """A message for each damaged input that `samples` omits, with its name and its fault."""
        return []

    def read_for_display(self, rows: np.ndarray) -> Batch:
        """Read the same fields of view as `read`, without any binning for the model."""
        return self.read(rows)

    def linearize_images(self, images: Tensor) -> Tensor:
        """Invert any non-linear stretch of `read`, so that `images` are linear in flux."""
        return images

    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int, *, held_out: bool) -> TrainingBatch:
        """Draw a random batch.

        Args:
            rng: The only source of randomness, so that the batch is reproducible.
            count: The number of images.
            held_out: Whether to draw from the held-out split instead of the training split.
        """

    @abstractmethod
    def trained_state(self) -> dict[str, Any]:
        """Return the state that a checkpoint stores about this data, as Python primitives."""

    @property
    @abstractmethod
    def coverage(self) -> Coverage:
        """The searched sky area."""

    @property
    @abstractmethod
    def injector(self) -> "Injector[SampleData]":
        """The factory of source injections and null simulations."""

    @property
    @abstractmethod
    def presentation(self) -> Presentation:
        """The display options for reports and the review page."""

    @property
    def domains(self) -> list[str]:
        """The types of image in the data. Features are comparable only within one type."""
        return [f"{self.presentation.noun} images"]

    def compute_widths_deg(self, rows: np.ndarray) -> np.ndarray:
        """Return the angular width of the image in each of `rows`, or NaN if it is unknown."""
        return np.full(len(rows), (self.presentation.pixel_deg or np.nan) * self.layout.side)

    @property
    def photometry(self) -> Photometry:
        """The measurements of samples in physical units."""
        return Photometry(self.layout.bands)

    @property
    def originals(self) -> Originals:
        """The unscaled pixels of the input files, for export."""
        return Originals()

    @property
    def reference_files(self) -> ReferenceFiles:
        """The default mask and catalogue for evaluation."""
        return ReferenceFiles()

    def tiled(self) -> "SampleData[list[Tiles]] | None":
        """Return this data as `TiledData` for an `ObjectFinder`, or None if it cannot be tiled."""
        return None

    def move_to_device(self, device: torch.device) -> Self:
        """Return a view that creates its batches on `device`, or `self` if that is unsupported.

        A view cannot be used in loader workers.
        """
        return self

    def train_dataloader(self) -> DataLoader[TrainingBatch]:
        """Return a loader of `stream.steps_per_epoch` new random batches in each epoch."""
        return self._create_stream_loader(held_out=False)

    def val_dataloader(self) -> DataLoader[TrainingBatch]:
        """Return a loader of `stream.validation_steps` fixed batches of the held-out split."""
        return self._create_stream_loader(held_out=True)

    def test_dataloader(self) -> DataLoader[TrainingBatch]:
        """Return the validation batches, as there is no third split.

        For an independent test, pass a data module with other files to `Trainer.test`.
        """
        return self.val_dataloader()

    def predict_dataloader(self) -> DataLoader[Batch | Tiles]:
        """Return a loader of all `samples` in order, in the model's `predict_batch_size`."""
        model = self.trainer and self.trainer.lightning_module
        batch_size = getattr(model, "predict_batch_size", self.stream.batch_size)
        batches = RowBatches(self.read, len(self.samples), batch_size)
        return create_loader(batches, workers=count_requested_workers(self.stream.workers))

    def _create_stream_loader(self, *, held_out: bool) -> DataLoader[TrainingBatch]:
        assert self.trainer is not None, "pass the data module itself to the Trainer"
        device = self.trainer.strategy.root_device
        source = self.move_to_device(device) if self.stream.workers == "device" else self
        return self.stream.create_loader(
            source.draw, self.trainer, held_out=held_out, on_device=source is not self
        )

    def __getstate__(self) -> dict[str, object]:
        """Omit the trainer, which cannot be pickled for spawned loader workers."""
        return vars(self) | {"trainer": None}
