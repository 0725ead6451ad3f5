"""A run's output directory: one job writes it at a time, and removes only files in its manifest."""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from anomaly.errors import InputError
from anomaly.io.manifest import STAGING_PREFIX, Manifest, list_relative_files
from anomaly.storage.migrations import format1
from anomaly.storage.run_record import RunRecord, read_record, write_record

log = logging.getLogger(__name__)


class OutputDirectoryConflictError(InputError):
    """The output directory holds the results of another run."""


class OutputDirectory:
    """Locks a run's directory, and publishes its record and files."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, Manifest(path)

    def find_differences(self, record: RunRecord) -> list[str]:
        """Return the keys in which the stored run differs from `record`; none without a run."""
        previous = read_record(self.path)
        return record.list_differences(previous) if previous else []

    def validate_available(
        self, differences: list[str], names: Iterable[str], *, overwrite: bool
    ) -> None:
        """Check, before any work, that the directory can take the job's files.

        Args:
            differences: The result of `find_differences`.
            names: The relative paths that the job will write.
            overwrite: Whether another run may be replaced.

        Raises:
            OutputDirectoryConflictError: If it holds another run and `overwrite` is false.
            InputError: If it is not writable, or a name belongs to a user's or an edited file.
        """
        validate_writable(self.path)
        untracked = self._list_untracked_files()
        results = [*self.manifest.list_files("training"), *self.manifest.list_files("detection")]
        results += [*untracked.get("training", ()), *untracked.get("detection", ())]
        if differences and results and not overwrite:
            raise OutputDirectoryConflictError(
                f"{self.path} holds a run that differs in {', '.join(differences[:3])}. "
                "Choose another output_dir, or add overwrite=true to replace it."
            )
        # A repeated run may reproduce its files, and then leaves an edited one unchanged.
        exempt = {*(() if differences else self.manifest.list_files()), *chain(*untracked.values())}
        self.manifest.validate_replaceable(name for name in names if name not in exempt)

    @contextmanager
    def acquire_lock(self, *, wait: bool = False) -> Iterator[None]:
        """Hold the lock as `lock_directory` does, and add a format 1 run to the manifest."""
        with lock_directory(self.path, wait=wait):
            for group, names in self._list_untracked_files().items():
                self.manifest.record_files(names, group, verified=False)
            yield

    def mark_started(self, record: RunRecord, *, restart: bool) -> RunRecord:
        """Write and return the unfinished `record`. `restart` removes the previous run's files."""
        previous = read_record(self.path)
        if previous and restart:
            logger_id_files = self.manifest.list_files(f"id {record.key}")  # already in use
            self.manifest.remove_files(
                name for name in self.manifest.list_files() if name not in logger_id_files
            )
        elif previous:
            record = record.replace(first_log=previous.first_log)
        record = record.with_user_keys_of(previous)
        write_record(self.path, record)
        return record

    def mark_finished(self, record: RunRecord) -> None:
        """Write `record` as finished."""
        write_record(self.path, record.replace(finished=True))

    def publish_detection(
        self, record: RunRecord, staging_directory: Path, *, overwrite: bool
    ) -> None:
        """Publish a detection's files. If they differ, remove the stale evaluation and export."""
        previous = read_record(self.path)
        differences = record.list_differences(previous) if previous else []
        self.validate_available(
            differences, list_relative_files(staging_directory), overwrite=overwrite
        )
        changed = self.manifest.find_changed_files(staging_directory)
        self.manifest.validate_replaceable(changed)
        if differences or changed or previous is None:
            record = self.mark_started(record, restart=bool(differences))
            self.manifest.remove_files(
                self.manifest.list_files("evaluation") + self.manifest.list_files("export")
            )
            self.manifest.publish_files(staging_directory, "detection")
        else:
            record = record.with_user_keys_of(previous)
        self.mark_finished(record)

    def _list_untracked_files(self) -> dict[str, list[str]]:
        """Return, by group, the files of a format 1 run that is not yet in the manifest."""
        is_tracked = any(
            self.manifest.list_files(group) for group in ("training", "detection", "logs")
        )
        record = None if is_tracked else read_record(self.path)
        return (
            format1.list_run_files(self.path, record.stage) if record and record.format == 1 else {}
        )


def validate_writable(directory: Path) -> None:
    """Raise `InputError` if `directory` can be neither written nor created."""
    nearest_ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not nearest_ancestor.is_dir() or not os.access(nearest_ancestor, os.W_OK):
        raise InputError(f"{nearest_ancestor} is not a writable directory. Choose another.")


@contextmanager
def lock_directory(directory: Path, *, wait: bool = False) -> Iterator[None]:
    """Create `directory`, lock it, and remove the staging directories of killed jobs.

    Raises:
        InputError: If another job holds the lock and `wait` is false.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        if not wait:
            raise InputError(
                f"Another job is writing {directory}. Wait for it, or choose another output_dir."
            ) from error
        log.info("Waiting for the job that is writing %s.", directory)
        lock.acquire()
    try:
        for leftover in directory.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        yield
    finally:
        lock.release()
