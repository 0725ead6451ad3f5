"""A versioned feed of answer changes, which keeps browser tabs in sync."""

import threading
from collections.abc import Mapping

from anomaly.review.answers import Answer, AnswerFile


class AnswerFeed:
    """Detects changes by diffing the file, which covers other servers and spreadsheets too."""

    def __init__(self, file: AnswerFile) -> None:
        self._file, self._lock = file, threading.Lock()
        self._previous: Mapping[int, Answer] = {}
        self._changed_rows: list[int] = []  # oldest first; its length is the version

    def get_changes_since(self, version: int) -> tuple[int, dict[int, Answer]]:
        """Return the current version, and the answers changed since `version`. 0 returns all."""
        with self._lock:
            previous, latest = self._previous, self._file.get_answers_by_row()
            if latest is not previous:
                rows = previous.keys() | latest.keys()
                self._changed_rows += [row for row in rows if previous.get(row) != latest.get(row)]
                self._previous = latest
            changed = {row: latest.get(row, Answer()) for row in self._changed_rows[version:]}
            return len(self._changed_rows), changed
