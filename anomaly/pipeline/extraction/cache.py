"""Resumable, distributed caching of a model's outputs.

A task maps a sequence of batches to one cache entry. Several tasks are distributed among cores,
ranks and nodes as whole entries. A single task is distributed among the ranks batch by batch, and
resumes from its saved batches. A batch holds the same rows for any number of ranks.
"""

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Fabric

from anomaly.data.loaders import create_loader
from anomaly.data.stream import RowBatches, Workers, count_requested_workers
from anomaly.data.tiled import TileDataset
from anomaly.io.cache import Cache
from anomaly.io.files import write_atomically
from anomaly.io.parallel_cache import CacheEntry, build_all_entries, find_missing_entries
from anomaly.parallel import prefetch_items
from anomaly.progress import track_progress

log = logging.getLogger(__name__)

type NamedArrays = dict[str, np.ndarray]

# The name of the (N, D) float32 feature matrix, which is memory-mapped. It cannot be a statistic's.
VALUES_KEY = ""
_CACHE_KIND = "features"
_VALUES_FILE, _ARRAYS_FILE, _BATCH_DIRECTORY = "values.npy", "arrays.npz", "batches"


@dataclass(frozen=True)
class PredictionTask:
    """The computation of one cache entry.

    Attributes:
        key: The key of the entry.
        batches: A dataset whose items are whole batches.
        predict: Maps a batch on the device to arrays, which are concatenated along axis 0.
        batch_size: Distinguishes the saved batches of attempts with other batch sizes.
        is_on_device: Whether `batches` creates its tensors on the device.
    """

    key: str
    batches: RowBatches | TileDataset
    predict: Callable[[Any], NamedArrays]
    batch_size: int = 1
    is_on_device: bool = False


def has_predictions(cache: Cache, key: str) -> bool:
    """Return whether the entry of `key` is complete."""
    return cache.get_entry_path(_CACHE_KIND, key).is_dir()


def load_predictions(cache: Cache, key: str) -> NamedArrays:
    """Return the arrays of the entry of `key`. The feature matrix is a read-only memory map."""
    directory = cache.get_entry_path(_CACHE_KIND, key)
    with np.load(directory / _ARRAYS_FILE) as archive:
        arrays = dict(archive)
    if (directory / _VALUES_FILE).exists():
        arrays[VALUES_KEY] = np.load(directory / _VALUES_FILE, mmap_mode="r")
    return arrays


@dataclass(frozen=True)
class PredictionRunner:
    """Runs prediction tasks on the ranks of `fabric`, each with `workers` loader processes."""

    fabric: Fabric
    cache: Cache
    workers: Workers

    def run_tasks(self, tasks: Sequence[PredictionTask], title: str, *, fork: bool = False) -> None:
        """Compute the missing entries. Every rank must call this.

        Args:
            tasks: One task for each entry.
            title: Describes the work in the log.
            fork: Whether to distribute the tasks among the cores of each rank too.
        """
        if len(tasks) == 1:
            self._distribute_batches(tasks[0], title)
        else:
            self._distribute_tasks(tasks, title, fork=fork)

    def _distribute_tasks(self, tasks: Sequence[PredictionTask], title: str, *, fork: bool) -> None:
        def build_entry(task: PredictionTask, directory: Path) -> None:
            outputs = list(self._predict_batches(task, range(len(task.batches))))
            _write_entry(lambda: iter(outputs), directory)

        entries = [CacheEntry(_CACHE_KIND, task.key, partial(build_entry, task)) for task in tasks]
        if missing := find_missing_entries(self.cache, entries):
            log.info("%s: %d of %d parts are left.", title, len(missing), len(entries))
        build_all_entries(self.cache, missing, "Features", fork=fork)
        self.fabric.barrier()

    def _distribute_batches(self, task: PredictionTask, title: str) -> None:
        """Save each batch as it completes. Rank 0 holds the entry's lock for all ranks."""
        fabric, cache = self.fabric, self.cache
        staging_directory = cache.get_entry_path(_CACHE_KIND, task.key).with_suffix(".draft")
        paths = [
            staging_directory / _BATCH_DIRECTORY / f"{task.batch_size}-{index}.npz"
            for index in range(len(task.batches))
        ]
        with ExitStack() as locks:
            missing = None
            if fabric.is_global_zero:
                locks.enter_context(cache.get_lock(_CACHE_KIND, task.key))
                if not has_predictions(cache, task.key):
                    cache.get_staging_directory(_CACHE_KIND, task.key)
                    (staging_directory / _BATCH_DIRECTORY).mkdir(exist_ok=True)
                    missing = [index for index, path in enumerate(paths) if not path.exists()]
                    log.info("%s: %d of %d batches are left.", title, len(missing), len(paths))
            missing = fabric.broadcast(missing)
            if missing is None:
                return
            indices = missing[fabric.global_rank :: fabric.world_size]
            outputs = track_progress(
                self._predict_batches(task, indices),
                "Batches",
                total=len(indices),
                quiet=not fabric.is_global_zero,
            )
            for index, arrays in zip(indices, outputs, strict=True):
                with write_atomically(paths[index]) as temporary_path:
                    np.savez(temporary_path, allow_pickle=False, **arrays)
            fabric.barrier()
            if fabric.is_global_zero:
                _write_entry(partial(_open_archives, paths), staging_directory)
                cache.publish_entry(_CACHE_KIND, task.key)
                shutil.rmtree(cache.get_entry_path(_CACHE_KIND, task.key) / _BATCH_DIRECTORY)
        fabric.barrier()

    def _predict_batches(
        self, task: PredictionTask, indices: Sequence[int]
    ) -> Iterator[NamedArrays]:
        """Yield the output of each batch at `indices`. Batches are read ahead for a GPU."""
        on_gpu = self.fabric.device.type != "cpu"
        workers = count_requested_workers(self.workers)
        loader = create_loader(
            task.batches, indices, workers=workers, pin_memory=on_gpu and not task.is_on_device
        )
        for batch in prefetch_items(loader) if on_gpu and not workers else loader:
            with torch.inference_mode(), self.fabric.autocast():
                arrays = task.predict(self.fabric.to_device(batch))
            yield arrays


def _open_archives(paths: Sequence[Path]) -> Iterator[NamedArrays]:
    for path in paths:
        with np.load(path) as archive:
            yield archive


def _write_entry(iter_outputs: Callable[[], Iterator[NamedArrays]], directory: Path) -> None:
    """Concatenate the batches' outputs. The feature matrix is never in memory as a whole."""
    chunks: dict[str, list[np.ndarray]] = {}
    value_shapes = []
    for arrays in iter_outputs():
        for name, array in arrays.items():
            if name == VALUES_KEY:
                value_shapes.append(array.shape)
            else:
                chunks.setdefault(name, []).append(array)
    concatenated = {name: np.concatenate(arrays) for name, arrays in chunks.items()}
    np.savez(directory / _ARRAYS_FILE, allow_pickle=False, **concatenated)
    if not value_shapes:
        return
    path = directory / _VALUES_FILE
    shape = sum(row_count for row_count, _ in value_shapes), value_shapes[0][1]
    offset = np.lib.format.open_memmap(path, "w+", np.float32, shape).offset
    with path.open("r+b") as file:  # on a full disk, a write raises where a memory map gets SIGBUS
        file.seek(offset)
        for arrays in iter_outputs():
            if VALUES_KEY in arrays:
                file.write(arrays[VALUES_KEY].tobytes())
