"""Workarounds that depend on numba's internals."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core.caching import FunctionCache

LOCK_FILE = "kernels.lock"


class _LockedFunctionCache(FunctionCache):
    def load_overload(self, sig: object, target_context: object) -> object:
        with FileLock(Path(self.cache_path) / LOCK_FILE):
            return super().load_overload(sig, target_context)

    def save_overload(self, sig: object, data: object) -> None:
        with FileLock(Path(self.cache_path) / LOCK_FILE):
            super().save_overload(sig, data)


def compile_with_locked_cache(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Return `numba.njit(function, cache=True, **options)`, with a file lock on the disk cache.

    numba updates a function's index file without a lock. Two processes that compile different
    signatures concurrently can assign both to one data file, and later load the wrong code.
    """
    dispatcher = numba.njit(function, **options)
    dispatcher._cache = _LockedFunctionCache(function)  # type: ignore[attr-defined]
    return dispatcher
