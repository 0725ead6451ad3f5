"""Datasets and samplers of whole batches. Training batch n is a pure function of the seed and n."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from lightning import Trainer
from torch.utils.data import DataLoader, Dataset, Sampler

from anomaly.data.loaders import create_loader
from anomaly.parallel import get_core_count
from anomaly.samples import Batch

# The number of loader processes. `auto` starts some only to train on a GPU. `device` starts none,
# and lets the data module create its batches on the GPU.
Workers = int | Literal["auto", "device"]
_MAX_AUTO_WORKERS = 4


def count_requested_workers(workers: Workers) -> int:
    """Return the number of loader processes that `workers` states explicitly, else 0."""
    return workers if isinstance(workers, int) else 0


@dataclass(frozen=True)
class TrainingStream:
    """Settings of the infinite stream of random batches.

    Attributes:
        seed: The seed from which each batch's generator is derived.
        batch_size: The number of images in a batch, on each rank.
        steps_per_epoch: The number of batches in an epoch, which are divided among the ranks.
        validation_steps: The number of held-out batches, which are divided likewise.
        workers: What loads the batches; see `Workers`.
    """

    seed: int = 0
    batch_size: int = 32
    steps_per_epoch: int = 100
    validation_steps: int = 8
    workers: Workers = "auto"

    def create_loader[BatchT](
        self,
        draw: Callable[..., BatchT],
        trainer: Trainer,
        *,
        held_out: bool,
        on_device: bool = False,
    ) -> DataLoader[BatchT]:
        """Return this rank's loader.

        Args:
            draw: A data module's `draw` method.
            trainer: Provides the rank, the device and the number of completed steps.
            held_out: Whether to load the validation batches instead of the training batches.
            on_device: Whether `draw` returns batches on the trainer's device.
        """
        world_size = trainer.world_size
        steps: Sampler[int] | range
        if held_out:
            steps = range(
                trainer.global_rank,
                -(-self.validation_steps // world_size) * world_size,
                world_size,
            )
        else:
            steps = _TrainingStepSampler(trainer, -(-self.steps_per_epoch // world_size))
        copies_to_gpu = trainer.strategy.root_device.type == "cuda" and not on_device
        workers = count_requested_workers(self.workers)
        if isinstance(self.workers, str) and copies_to_gpu:
            workers = min(_MAX_AUTO_WORKERS, get_core_count() - 1)
        return create_loader(
            _RandomBatches(draw, self, held_out=held_out),
            steps,
            workers=workers,
            persistent_workers=True,
            pin_memory=copies_to_gpu,
        )


class _RandomBatches[BatchT](Dataset[BatchT]):
    """Maps a batch index to a reproducible random batch."""

    def __init__(
        self, draw: Callable[..., BatchT], stream: TrainingStream, *, held_out: bool
    ) -> None:
        self.draw, self.stream, self.held_out = draw, stream, held_out

    def __len__(self) -> int:
        """Any index is valid. Lightning calls this only with `overfit_batches`."""
        return self.stream.validation_steps if self.held_out else self.stream.steps_per_epoch

    def __getitem__(self, index: int) -> BatchT:
        rng = np.random.default_rng([self.stream.seed, self.held_out, index])
        return self.draw(rng, self.stream.batch_size, held_out=self.held_out)


class RowBatches(Dataset[Batch]):
    """Consecutive batches of `row_count` rows. A batch holds the same rows on every rank.

    Args:
        read: Returns the batch for an array of row indices.
        row_count: The total number of rows.
        batch_size: The number of rows per batch. The last batch may have fewer.
    """

    def __init__(
        self, read: Callable[[np.ndarray], Batch], row_count: int, batch_size: int
    ) -> None:
        self.read, self.row_count, self.batch_size = read, row_count, batch_size

    def __len__(self) -> int:
        return -(-self.row_count // self.batch_size)

    def __getitem__(self, index: int) -> Batch:
        start = index * self.batch_size
        return self.read(np.arange(start, min(start + self.batch_size, self.row_count)))


class _TrainingStepSampler(Sampler[int]):
    """Yields this rank's batch indices for one epoch, continuing from the trainer's progress."""

    def __init__(self, trainer: Trainer, length: int) -> None:
        self.trainer, self.length = trainer, length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        world_size = self.trainer.world_size
        completed_steps = self.trainer.fit_loop.epoch_loop.batch_progress.total.ready
        first_index = completed_steps * world_size + self.trainer.global_rank
        return iter(range(first_index, first_index + self.length * world_size, world_size))
