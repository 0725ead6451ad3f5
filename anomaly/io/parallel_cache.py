"""Cooperative building of many cache entries by several processes.

Each process iterates over all entries, each rank from a different offset, and builds those that are
neither complete nor locked. Ranks, nodes and sweep jobs thus share the work, and take over that of
a killed process.
"""

import logging
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from anomaly.errors import InputError
from anomaly.io.cache import Cache
from anomaly.parallel import get_rank_info, map_in_processes
from anomaly.progress import is_interactive, track_progress

log = logging.getLogger(__name__)

# The mean size of a partition, in files or in bytes, whichever is reached first.
_PARTITION_FILES, _PARTITION_BYTES = 512, 2**27
_LOG_INTERVAL_S = 60


class CacheEntry(NamedTuple):
    """The arguments of `Cache.get_or_build`."""

    kind: str
    key: str
    build: Callable[[Path], object]


def find_missing_entries(cache: Cache, entries: Iterable[CacheEntry]) -> list[CacheEntry]:
    """Return those of `entries` that are not yet in `cache`."""
    return [entry for entry in entries if not cache.get_entry_path(entry.kind, entry.key).is_dir()]


def build_unclaimed_entries(
    cache: Cache, entries: Sequence[CacheEntry], title: str, *, fork: bool = True
) -> None:
    """Build the missing entries that no other process has locked.

    An entry whose build raises `InputError` stays missing, so `Cache.get_or_build` raises it later.

    Args:
        cache: The cache to fill.
        entries: All the required entries.
        title: The label for progress messages.
        fork: Whether to use one worker process per core.

    Raises:
        InputError: If a worker is killed.
    """
    missing = find_missing_entries(cache, entries)
    if len(missing) < 2:
        return
    offset = (
        len(missing) * rank_info.rank // rank_info.world_size
        if (rank_info := get_rank_info())
        else 0
    )
    missing = missing[offset:] + missing[:offset]

    def try_build(index: int) -> None:
        with suppress(Timeout, InputError):
            cache.get_or_build(*missing[index], wait=False)

    attempts = (
        map_in_processes(try_build, len(missing)) if fork else map(try_build, range(len(missing)))
    )
    try:
        last_log_time_s = time.monotonic()
        for done_count, _ in enumerate(track_progress(attempts, title, total=len(missing)), 1):
            if not is_interactive() and time.monotonic() > last_log_time_s + _LOG_INTERVAL_S:
                last_log_time_s, missing_count = (
                    time.monotonic(),
                    len(find_missing_entries(cache, missing[done_count:])),
                )
                log.info("%s: %d of %d parts are left.", title, missing_count, len(entries))
    except BrokenExecutor as error:
        raise InputError(
            "A process was killed, possibly out of memory. Run the same command again to resume, "
            "with OMP_NUM_THREADS set to fewer cores."
        ) from error


def build_all_entries(
    cache: Cache, entries: Sequence[CacheEntry], title: str, *, fork: bool = True
) -> list[Path]:
    """Run `build_unclaimed_entries`, wait for the others, and return each entry's directory.

    Args:
        cache: The cache to fill.
        entries: All the required entries, in the order of the result.
        title: The label for progress messages.
        fork: Whether to use one worker process per core.

    Raises:
        InputError: If an entry's build raises it, or a worker is killed.
    """
    build_unclaimed_entries(cache, entries, title, fork=fork)
    return [cache.get_or_build(*entry) for entry in entries]


def partition_files(files: Iterable[tuple[str, int]]) -> Iterator[slice]:
    """Yield slices that partition `files`, each of which is a name and a size in bytes.

    This is content-defined chunking: whether a slice ends depends only on its last file, so adding
    a file leaves the other slices' contents, and their cache keys, unchanged.
    """
    start = stop = 0
    for stop, (name, size) in enumerate(files, 1):
        hash_fraction = (
            zlib.crc32(name.encode(errors="surrogateescape")) * 0x9E3779B1 % 2**32 / 2**32
        )
        if hash_fraction < 1 / _PARTITION_FILES + size / _PARTITION_BYTES:
            yield slice(start, stop)
            start = stop
    if stop > start:
        yield slice(start, stop)
