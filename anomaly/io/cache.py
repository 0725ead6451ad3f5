"""The disk cache. Each entry is a directory, keyed by its inputs and published atomically."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
from filelock import FileLock

from anomaly.io.code_digest import compute_package_digest
from anomaly.io.files import to_absolute_path
from anomaly.io.manifest import list_relative_files, record_written_files

STAGING_MARKER = ".anomaly-draft"


def compute_digest(*values: object) -> str:
    """Return a 20-digit hexadecimal SHA-256 digest of JSON-like `values`."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


class Cache:
    """A directory of entries that processes can share. An entry has a `kind` and a `key`.

    Every key also includes a digest of this package's code.

    Args:
        root: The directory. The default is $ANOMALY_CACHE, else the user's cache directory.
        plugin_code: A digest of any user-defined code on which the entries depend.
    """

    def __init__(self, root: str | Path | None = None, plugin_code: str = "") -> None:
        root = root or os.environ.get("ANOMALY_CACHE") or platformdirs.user_cache_dir("anomaly")
        self.root = to_absolute_path(root)
        self.code_digest = compute_digest(compute_package_digest(), plugin_code)

    def get_entry_path(self, kind: str, key: str) -> Path:
        """Return the entry's directory. If it exists, the entry is complete."""
        return self.root / kind / compute_digest(self.code_digest, key)

    def get_lock(self, kind: str, key: str) -> FileLock:
        """Return the lock that a process holds while it builds the entry."""
        (self.root / kind).mkdir(parents=True, exist_ok=True)
        return FileLock(self.get_entry_path(kind, key).with_suffix(".lock"))

    def get_staging_directory(self, kind: str, key: str) -> Path:
        """Return the directory in which the entry is built, keeping any files already in it."""
        staging_directory = self.get_entry_path(kind, key).with_suffix(".draft")
        staging_directory.mkdir(parents=True, exist_ok=True)
        (staging_directory / STAGING_MARKER).touch()
        return staging_directory

    def publish_entry(self, kind: str, key: str) -> None:
        """Rename the staging directory to the entry's path. The caller must hold the lock."""
        staging_directory, entry_path = (
            self.get_staging_directory(kind, key),
            self.get_entry_path(kind, key),
        )
        _validate_array_files(staging_directory)
        record_written_files(
            staging_directory,
            [name for name in list_relative_files(staging_directory) if not name.startswith(".")],
        )
        staging_directory.rename(entry_path)
        (entry_path / STAGING_MARKER).unlink()

    def get_or_build(
        self,
        kind: str,
        key: str,
        build: Callable[[Path], object],
        *,
        resume: bool = False,
        wait: bool = True,
    ) -> Path:
        """Return the entry's directory, building it first if it does not exist.

        Args:
            kind: The entry's category, which names a subdirectory of `root`.
            key: A digest of all the entry's inputs.
            build: Writes the entry's files to the directory that it receives.
            resume: Whether `build` receives the files of an interrupted attempt.
            wait: Whether to block while another process builds the entry.

        Raises:
            filelock.Timeout: If another process is building the entry and `wait` is false.
        """
        entry_path = self.get_entry_path(kind, key)
        if entry_path.is_dir():
            return entry_path
        with self.get_lock(kind, key).acquire(blocking=wait):
            if not entry_path.is_dir():
                if not resume:
                    shutil.rmtree(self.get_staging_directory(kind, key))
                build(self.get_staging_directory(kind, key))
                self.publish_entry(kind, key)
        return entry_path

    @contextmanager
    def lock_usage(self, *, exclusive: bool = False) -> Iterator[None]:
        """Hold the cache-wide lock: shared for a job, or `exclusive` to clear the cache.

        Raises:
            BlockingIOError: If `exclusive` is set while a job holds the lock.
        """
        self.root.mkdir(parents=True, exist_ok=True)
        mode = os.O_RDWR if exclusive else os.O_RDONLY  # NFS requires these for each lock type
        file_descriptor = os.open(self.root / ".in-use.lock", mode | os.O_CREAT, 0o666)
        try:
            fcntl.flock(
                file_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH
            )
            yield
        finally:
            os.close(file_descriptor)


def _validate_array_files(staging_directory: Path) -> None:
    """Detect truncated files: `np.save` ignores a write error in its last buffer."""
    import numpy as np

    for path in staging_directory.rglob("*.npy"):
        try:
            np.load(path, mmap_mode="r")
        except (ValueError, EOFError) as error:
            path.unlink()
            raise OSError(errno.ENOSPC, "Could not write all of", str(path)) from error
