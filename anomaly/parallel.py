"""Compilation of numba kernels, and thread and process pools that run them."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import joblib
from threadpoolctl import threadpool_limits

_MAX_WORKERS = 32
_worker_function: Callable[[int], object]  # set in each forked worker


def compile_kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Decorate `function` with `numba.njit(**options)` and a disk cache.

    The cache is beside the source if that is writable, else in the user's cache directory. Kernels
    release the GIL and run on ordinary threads, because numba's thread pools are not fork-safe.
    """
    if function is None:
        return partial(compile_kernel, **options)
    from anomaly.workarounds.numba import compile_with_locked_cache  # slow to import

    return compile_with_locked_cache(function, nogil=True, error_model="numpy", **options)


class RankInfo(NamedTuple):
    """This process's rank within a distributed job."""

    rank: int
    world_size: int
    node_count: int
    launcher: str  # "srun", or "torchrun" for any launcher that sets torchrun's variables


def get_rank_info() -> RankInfo | None:
    """Read the rank from the environment of torchrun or srun.

    Returns:
        None for a single process, even within a SLURM allocation of several tasks.
    """
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env and (world_size := int(env["WORLD_SIZE"])) > 1:
        return RankInfo(
            int(env["RANK"]), world_size, world_size // int(env["LOCAL_WORLD_SIZE"]), "torchrun"
        )
    if "SLURM_PTY_PORT" not in env and (world_size := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        return RankInfo(
            int(env["SLURM_PROCID"]), world_size, int(env["SLURM_STEP_NUM_NODES"]), "srun"
        )
    return None


def get_core_count() -> int:
    """Return OMP_NUM_THREADS if it is set, else the core count from affinity and cgroup limits."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(limit)) if limit.isdigit() else joblib.cpu_count()


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Return `function(item)` for each of `items`, in order, using one thread per core."""
    with ThreadPoolExecutor(get_core_count()) as pool:
        return list(pool.map(function, items))


def map_in_processes[Result](function: Callable[[int], Result], count: int) -> Iterator[Result]:
    """Yield `function(index)` for each index in `range(count)`, using forked workers if possible.

    Use this for work that holds the GIL. The results must be picklable, but `function` need not be.
    """
    worker_count = min(count, get_core_count(), _MAX_WORKERS)
    if worker_count < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield from map(function, range(count))
        return
    context, threads_per_worker = (
        multiprocessing.get_context("fork"),
        get_core_count() // worker_count,
    )
    pool = ProcessPoolExecutor(
        worker_count, context, _initialize_worker, (function, threads_per_worker)
    )
    try:
        yield from pool.map(_call_worker_function, range(count))
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(function: Callable[[int], object], thread_count: int) -> None:
    import torch

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    global _worker_function
    _worker_function, parent = function, multiprocessing.parent_process() or sys.exit(1)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    os.environ["OMP_NUM_THREADS"] = str(thread_count)
    threadpool_limits(1)  # OpenMP's threads do not survive a fork
    torch.set_num_threads(1)


def _call_worker_function(index: int) -> Any:
    return _worker_function(index)


def prefetch_items[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items`, computing the next one on a thread. No item may be None."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as pool:
        next_item = pool.submit(next, iterator, None)
        while (item := next_item.result()) is not None:
            next_item = pool.submit(next, iterator, None)
            yield item
