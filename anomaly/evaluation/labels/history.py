"""The revision log of a labels file, stored beside it.

A spreadsheet saves the rows as they were when it opened the file. Each row carries the name of the
revision that wrote it, so the changes that a stale save omits can be distinguished from rows that
the user edited or deleted.
"""

import json
import os
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

Cells = dict[str, str]  # a row of the file, by column


class Revision(NamedTuple):
    """One write to the labels file. The field names are keys in the log."""

    name: str
    changes: list[tuple[Cells, Cells]]  # each row before and after; a new row was empty before
    follows_empty_file: bool


class LabelHistory:
    """The append-only log `<stem>_history.jsonl` of the file at `labels_path`."""

    def __init__(self, labels_path: Path) -> None:
        self.path = labels_path.with_name(f"{labels_path.stem}_history.jsonl")

    def find_missed_revisions(
        self, revisions: Collection[str], *, is_empty: bool
    ) -> list[Revision]:
        """Return the revisions that are newer than a saved file.

        Args:
            revisions: The names in the file's `revision` column. If none is in the log, every
                revision is returned.
            is_empty: Whether the file has no rows, and so no names. Unless a revision followed an
                empty file, the user has deleted all rows and nothing is returned.
        """
        history = self._read_revisions()
        if is_empty:
            starts = [
                index for index, revision in enumerate(history) if revision.follows_empty_file
            ]
            return history[max(starts, default=len(history)) :]
        known_indices = [
            index for index, revision in enumerate(history) if revision.name in revisions
        ]
        return history[max(known_indices, default=-1) + 1 :]

    @contextmanager
    def record_revision(
        self, changes: list[tuple[Cells, Cells]], *, was_empty: bool
    ) -> Iterator[str]:
        """Append a revision and yield its name. Roll it back if the `with` block raises."""
        name = f"r{secrets.token_hex(4)}"  # the prefix stops spreadsheets parsing a number
        line = json.dumps(Revision(name, changes, was_empty)._asdict())
        with self.path.open("ab", buffering=0) as file:
            original_size = file.tell()
            try:
                if file.write(content := f"\n{line}".encode()) != len(content):
                    raise OSError(f"{self.path} was only partly written")
                os.fsync(file.fileno())
                yield name
            except Exception:
                file.truncate(original_size)
                raise

    def _read_revisions(self) -> list[Revision]:
        history = []
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            with suppress(ValueError, TypeError):  # a crash may have truncated the line
                history.append(Revision(**json.loads(line)))
        return history
