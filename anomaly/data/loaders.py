"""Data loaders over datasets whose items are whole batches."""

import multiprocessing
from collections.abc import Iterable

from torch.utils.data import DataLoader, Dataset


def create_loader[BatchT](
    batches: Dataset[BatchT],
    indices: Iterable[int] | None = None,
    *,
    workers: int = 0,
    persistent_workers: bool = False,
    pin_memory: bool = False,
) -> DataLoader[BatchT]:
    """Return a loader of the `batches` at `indices`, or of all of them in order.

    Workers are forked in place of Python's default `forkserver`. That start method imports torch
    again, and runs the caller's script again unless it has a `__main__` guard.

    Args:
        batches: A dataset whose items are whole batches.
        indices: The batch indices in loading order, or None for all.
        workers: The number of worker processes; 0 loads in this process.
        persistent_workers: Whether workers outlive an epoch. Ignored without workers.
        pin_memory: Whether to return tensors in page-locked memory, for faster copies to a GPU.
    """
    start_method = multiprocessing.get_start_method().replace("forkserver", "fork")
    return DataLoader(
        batches,
        batch_size=None,
        sampler=indices,
        num_workers=workers,
        multiprocessing_context=start_method if workers else None,
        persistent_workers=persistent_workers and workers > 0,
        pin_memory=pin_memory,
    )
