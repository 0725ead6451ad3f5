"""The manifest of files that this package wrote to a directory.

A file that is not in the manifest, or that has changed since, is never replaced or deleted.
"""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from anomaly.errors import InputError
from anomaly.io.files import BACKUP_DIRECTORY, compute_file_fingerprint

log = logging.getLogger(__name__)

MANIFEST_FILE = ".written.jsonl"
STAGING_PREFIX = ".anomaly-staging-"


class ManifestEntry(NamedTuple):
    """One line of the manifest: a version of a file that this package wrote."""

    name: str  # relative to the manifest's directory
    signature: str
    group: str
    verified: bool


class Manifest:
    """The signatures of the files that this package wrote to `directory`.

    A file is recorded before it is renamed into place, and lines are only appended, so the manifest
    is valid after a kill and needs no lock. A group labels the files that are replaced together.

    Args:
        directory: The directory that the manifest describes.
        hashed: Whether signatures are content hashes. Otherwise they are the size and modification
            time, which avoids reading large files.
    """

    def __init__(self, directory: Path, *, hashed: bool = True) -> None:
        self.directory, self.path = directory, directory / MANIFEST_FILE
        self._hashed = hashed
        self._hash_cache: dict[object, str] = {}  # by fingerprint, as checkpoints are large
        self._parsed_content = b""  # the lines that `_entries_by_name` holds
        self._entries_by_name: dict[str, list[ManifestEntry]] = {}

    def list_files(self, group: str | None = None) -> list[str]:
        """Return the recorded files of `group`, or of all groups, that exist, changed or not."""
        names = (
            name
            for name, entries in self._read_entries().items()
            if any(group in (None, e.group) for e in entries)
        )
        return [name for name in names if (self.directory / name).is_file()]

    def record_files(self, names: Iterable[str], group: str = "", *, verified: bool = True) -> None:
        """Record existing files. Those that are not `verified` are backed up, never deleted."""
        self._append_entries(
            [
                ManifestEntry(n, self._compute_signature(self.directory / n), group, verified)
                for n in names
            ]
        )

    def validate_replaceable(self, names: Iterable[str]) -> None:
        """Raise `InputError` if one of `names` exists and is unrecorded or has changed."""
        for name in names:
            if os.path.lexists(self.directory / name) and not self._find_matching_entry(name):
                reason = (
                    "was changed after it was written"
                    if name in self.list_files()
                    else "was not written by anomaly"
                )
                raise InputError(
                    f"{self.directory / name} {reason}, so it will not be replaced. "
                    "Rename it or move it away, and run the command again."
                )

    def remove_files(self, names: Iterable[str]) -> None:
        """Remove those of `names` that are unchanged, and any subdirectory that becomes empty."""
        for name in names:
            path = self.directory / name
            if (entry := self._find_matching_entry(name)) is None:
                log.warning("Kept %s, which was changed after it was written.", path)
                continue
            path.unlink() if entry.verified else self._back_up_file(name)
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.directory / parent).rmdir()

    def remove_or_back_up(self, names: Iterable[str]) -> None:
        """Back up those of `names` that are unrecorded or changed, before a library writes them."""
        for name in names:
            if (self.directory / name).is_file() and not self._find_matching_entry(name):
                self._back_up_file(name)

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield a temporary directory from which `publish_files` can rename files."""
        with tempfile.TemporaryDirectory(
            prefix=STAGING_PREFIX, dir=self.directory
        ) as temporary_directory:
            yield Path(temporary_directory)

    def find_changed_files(self, staging_directory: Path) -> list[str]:
        """Return the staged files that differ from the last version written under their names.

        If a file's content is the same as before, the user's edited copy may stay.
        """
        latest_signatures = {
            name: entries[-1].signature for name, entries in self._read_entries().items()
        }
        new_signatures = {
            name: self._compute_signature(staging_directory / name)
            for name in list_relative_files(staging_directory)
        }
        return [
            name
            for name in new_signatures
            if latest_signatures.get(name) != new_signatures[name]
            or not self._is_current_or_edited(name, new_signatures[name])
        ]

    def publish_files(
        self, staging_directory: Path, group: str, *, replace_group: bool = True
    ) -> None:
        """Move all the files in `staging_directory` into place, or none of them.

        Args:
            staging_directory: A directory from `create_staging_directory`.
            group: The group in which to record the files.
            replace_group: Whether to remove the group's other files.

        Raises:
            InputError: If a destination is unrecorded or has changed.
        """
        changed = [
            ManifestEntry(n, self._compute_signature(staging_directory / n), group, True)
            for n in self.find_changed_files(staging_directory)
        ]
        self.validate_replaceable(entry.name for entry in changed)
        if replace_group:
            self.remove_files(
                sorted(set(self.list_files(group)) - set(list_relative_files(staging_directory)))
            )
        for entry in changed:
            if (previous := self._find_matching_entry(entry.name)) and not previous.verified:
                self._back_up_file(entry.name)
            self._append_entries([entry])
            (self.directory / entry.name).parent.mkdir(parents=True, exist_ok=True)
            path = (staging_directory / entry.name).replace(self.directory / entry.name)
            self._hash_cache[compute_file_fingerprint(path)] = entry.signature

    @contextmanager
    def write_file(self, name: str, group: str) -> Iterator[Path]:
        """Yield a temporary path, and on success publish it as the file `name` in `group`."""
        with self.create_staging_directory() as staging_directory:
            (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            yield staging_directory / name
            self.validate_replaceable([name])
            self.publish_files(staging_directory, group, replace_group=False)

    def _compute_signature(self, path: Path) -> str:
        _, size, modified_ns, _ = fingerprint = compute_file_fingerprint(path)
        if not self._hashed:
            return f"{size} bytes at {modified_ns}"
        if fingerprint not in self._hash_cache:
            self._hash_cache[fingerprint] = compute_content_hash(path)
        return self._hash_cache[fingerprint]

    def _is_current_or_edited(self, name: str, signature: str) -> bool:
        """Return whether the file has this `signature`, or has been edited by the user."""
        entry = self._find_matching_entry(name)
        return entry.signature == signature if entry else (self.directory / name).is_file()

    def _find_matching_entry(self, name: str) -> ManifestEntry | None:
        """Return the entry whose signature matches the file's current content, if any."""
        path, entries = self.directory / name, self._read_entries().get(name)
        if not entries or path.is_symlink() or not path.is_file():
            return None
        signature = self._compute_signature(path)
        return next((entry for entry in entries[::-1] if entry.signature == signature), None)

    def _read_entries(self) -> dict[str, list[ManifestEntry]]:
        """Return each file's entries, oldest first. Only new lines are parsed."""
        content = self.path.read_bytes() if self.path.is_file() else b""
        new_content = content[len(self._parsed_content) :]
        if not content.startswith(self._parsed_content) or new_content[:1] not in (b"", b"\n"):
            new_content, self._entries_by_name = content, {}
        self._parsed_content = content
        for line in new_content.splitlines():
            with suppress(ValueError, TypeError):  # a full disk may have truncated the line
                entry = ManifestEntry(*json.loads(line))
                if not Path(entry.name).is_absolute() and ".." not in Path(entry.name).parts:
                    self._entries_by_name.setdefault(entry.name, []).append(entry)
        return self._entries_by_name

    def _append_entries(self, entries: list[ManifestEntry]) -> None:
        with self.path.open("a") as file:
            file.write("".join(f"\n{json.dumps(entry)}" for entry in entries))

    def _back_up_file(self, name: str) -> None:
        candidates = (self.directory / BACKUP_DIRECTORY / str(index) / name for index in count(1))
        backup_path = next(backup_path for backup_path in candidates if not backup_path.exists())
        backup_path.parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).rename(backup_path)
        log.info("Moved the previous %s to %s.", name, backup_path)


def record_written_files(directory: Path, names: Iterable[str]) -> None:
    """Record large files without hashing them, so that `anomaly-cache clear` may remove them."""
    Manifest(directory, hashed=False).record_files(names)


def list_relative_files(directory: Path) -> list[str]:
    """Return the sorted paths of all files under `directory`, relative to it."""
    return sorted(
        str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()
    )


def compute_content_hash(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    hasher = hashlib.sha256()
    with path.open("rb", buffering=0) as file:  # `file_digest` is slow to start on a small file
        while block := file.read(2**16):
            hasher.update(block)
    return hasher.hexdigest()
