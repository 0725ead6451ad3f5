"""Concurrent access to a run's labels.csv, which other servers and spreadsheets may modify.

Each update takes a lock, reloads the file if it has changed, and replaces it atomically. The user's
own rows and columns are preserved verbatim.
"""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from anomaly.data import SampleData
from anomaly.errors import InputError
from anomaly.evaluation.labels.checksums import REPLACED_SUFFIX
from anomaly.evaluation.labels.history import Cells, LabelHistory
from anomaly.evaluation.labels.matching import LabelMatcher
from anomaly.evaluation.labels.row_ids import is_row_id
from anomaly.evaluation.labels.table import (
    ANSWER_COLUMNS,
    LABEL_COLUMNS,
    LabelRecord,
    LabelTable,
    build_cell_table,
)
from anomaly.geometry import POSITION_COLUMNS
from anomaly.io.tables.labels import (
    CHECKSUM,
    LABELS_FORMAT,
    parse_label_positions,
    read_label_cells,
)
from anomaly.io.tables.text import (
    escape_cell,
    format_cells,
    parse_cells,
    unescape_cell,
    write_cells,
)

log = logging.getLogger(__name__)

ANSWER_CHOICES = ("interesting", "ordinary", "artefact")
EDITABLE_FIELDS = ("answer", "kind", "note")  # the fields of `Answer` that the user sets
FORMER_ID = "former_id"  # the column for an id that this run's id replaced
LOCK_TIMEOUT_S = 20


class Answer(NamedTuple):
    """The user's input for one object. The fields are in the order of `ANSWER_COLUMNS`."""

    answer: str = ""  # one of ANSWER_CHOICES, or "" if unanswered
    kind: str = ""  # the file's `class`
    note: str = ""
    time: str = ""

    @property
    def content(self) -> tuple[str, str, str]:
        return self.answer, self.kind, self.note

    def has_values(self, fields: Mapping[str, str]) -> bool:
        return all(getattr(self, name) == text for name, text in fields.items())


class AnswerChange(NamedTuple):
    """One sample's answer before and after an update."""

    row: int
    before: Answer
    after: Answer

    def revert(self, current: Answer) -> Answer | None:
        """Return `current` with this change reverted, or None if its fields have changed again."""
        if current.content == self.after.content:
            return self.before
        before, after = self.before._asdict(), self.after._asdict()
        changed = [name for name in EDITABLE_FIELDS if before[name] != after[name]]
        if not current.has_values({name: after[name] for name in changed}):
            return None
        return current._replace(**{name: before[name] for name in changed})


class AnswerFile:
    """A labels file that is safe to use from several threads and processes.

    Args:
        path: The file, which need not exist yet.
        matcher: Resolves its records to sample rows.

    Raises:
        InputError: From any method, if the file is invalid or its lock times out.
    """

    def __init__(self, path: Path, matcher: LabelMatcher) -> None:
        self.path, self._matcher, self._ids = path, matcher, matcher.names.ids
        self._positions = matcher.positions.to_numpy(float)
        self._history = LabelHistory(path)
        self._thread_lock = threading.Lock()
        self._process_lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=LOCK_TIMEOUT_S)
        self._cache_table(LabelTable(), None)
        self.get_answers_by_row()  # fail early on an invalid file or read-only directory

    def get_answers_by_row(self) -> Mapping[int, Answer]:
        """Return the answers for this run's samples: the same object until the file changes."""
        with self._lock_and_reload():
            return self._by_row

    def get_interesting_table(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the table of interesting objects, and their rows (-1 if not in this run)."""
        with self._lock_and_reload():
            label_table = self._table
        records = {
            record.key: record
            for record in label_table.records
            if record.cells["answer"] == "interesting"
        }
        cells = build_cell_table((record.cells for record in records.values()), label_table.columns)
        table = _parse_lossless(cells).assign(**dict.fromkeys(POSITION_COLUMNS, np.nan))
        with suppress(InputError):  # an invalid position must not block an export
            table[POSITION_COLUMNS] = parse_label_positions(cells, self.path)
        internal = ["is_outlier", "answer", "labels_format", "revision", CHECKSUM]
        table = table.drop(columns=internal, errors="ignore")
        return table, np.array([record.row for record in records.values()], int)

    def update_answers(
        self,
        rows: Iterable[int],
        fields: Mapping[str, str],
        expected: Mapping[str, str] | None = None,
    ) -> list[AnswerChange]:
        """Set `fields` for each of `rows`, and write the file.

        Args:
            rows: The samples to update.
            fields: New values of some of `EDITABLE_FIELDS`.
            expected: The values that the user last saw. A row that no longer has them is skipped,
                so that a concurrent answer is never overwritten unseen.

        Returns:
            The changes that were applied.
        """
        stamped_values = {**fields, "time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")}
        with self._lock_and_reload():
            before = {row: self._by_row.get(row, Answer()) for row in rows}
            changes = [
                AnswerChange(row, previous, previous._replace(**stamped_values))
                for row, previous in before.items()
                if previous.has_values(expected or {})
            ]
            self._save_answers({change.row: change.after for change in changes})
        return changes

    def undo(self, changes: list[AnswerChange]) -> list[int]:
        """Revert the `changes` that have not been superseded, and return their rows."""
        with self._lock_and_reload():
            reverted = {
                change.row: answer
                for change in changes
                if (answer := change.revert(self._by_row.get(change.row, Answer())))
            }
            self._save_answers(reverted)
        return list(reverted)

    def import_answers(self, source: Path) -> int:
        """Copy the records of `source` for objects that this file lacks, and return their count."""
        source_table, _ = self._read_table(source)
        if all(record.row < 0 for record in source_table.records):
            problem = source_table.records[0].problem if source_table.records else "it has no rows."
            raise InputError(
                f"labels={source} matches no sample of this run: {problem} "
                f"Give ids like {self._ids[0]!r}."
            )
        with self._lock_and_reload():
            existing_keys = {record.key for record in self._table.records}
            added = [
                record._replace(
                    cells={name: escape_cell(unescape_cell(c)) for name, c in record.cells.items()}
                )
                for record in source_table.records
                if record.key not in existing_keys
            ]
            columns = list(dict.fromkeys(self._table.columns + source_table.columns))
            label_table = replace(self._table, columns=columns, records=self._table.records + added)
            self._write_table(label_table, [({}, record.cells) for record in added])
        return len(added)

    @contextmanager
    def _lock_and_reload(self) -> Iterator[None]:
        """Hold both locks, with the cached table up to date."""
        try:
            with self._thread_lock, self._process_lock:
                content = self.path.read_bytes() if self.path.exists() else None
                if content != self._content:
                    label_table, changes = (
                        (LabelTable(), []) if content is None else self._read_table(self.path)
                    )
                    self._cache_table(label_table, content)
                    if label_table.has_unsaved_changes or changes:
                        with suppress(OSError):  # the next answer writes them too
                            self._write_table(label_table, changes)
                yield
        except Timeout as error:
            raise InputError(f"{self.path} is locked by another review. Stop it.") from error

    def _cache_table(self, label_table: LabelTable, content: bytes | None) -> None:
        """Cache `label_table` as the parsed form of the file's `content`."""
        self._table, self._content = label_table, content
        # Of two records for one sample, the one with an answer takes precedence.
        records = sorted(label_table.records, key=lambda record: bool(record.cells["answer"]))
        self._by_row = {
            record.row: Answer(*(unescape_cell(record.cells[name]) for name in ANSWER_COLUMNS))
            for record in records
            if record.row >= 0
        }

    def _save_answers(self, answers: Mapping[int, Answer]) -> None:
        if not answers:
            return
        existing_keys = {record.row for record in self._table.records}
        blank = dict.fromkeys(LABEL_COLUMNS, "")
        new = self._update_identities(
            [LabelRecord(blank, row) for row in answers if row not in existing_keys]
        )
        records, changes = [], []
        for record in self._table.records + new:
            if record.row not in answers:
                records.append(record)
                continue
            new_texts = zip(ANSWER_COLUMNS, answers[record.row], strict=True)
            revised = record.with_cells(
                {
                    name: escape_cell(text)
                    for name, text in new_texts
                    if text != unescape_cell(record.cells[name])
                }
            )
            changes.append((record.cells, revised.cells))
            if revised.has_user_input:
                records.append(revised)
        self._write_table(replace(self._table, records=records), changes)

    def _write_table(self, label_table: LabelTable, changes: list[tuple[Cells, Cells]]) -> None:
        label_table = _add_identity_columns(label_table)
        cells = build_cell_table(
            (record.cells for record in label_table.records), label_table.columns
        )
        was_empty = self._content is not None and not self._table.records
        with self._history.record_revision(changes, was_empty=was_empty) as revision:
            stamped_values = cells.assign(labels_format=LABELS_FORMAT, revision=revision)
            content = write_cells(stamped_values, self.path, label_table.comments)
        self._cache_table(label_table, content.encode(errors="backslashreplace"))

    def _read_table(self, path: Path) -> tuple[LabelTable, list[tuple[Cells, Cells]]]:
        """Return the table with this run's ids, and the changes that must be saved immediately.

        Where ids can be reassigned, the file must not keep one that denotes another sample.
        """
        label_table = LabelTable.from_file(path, self._matcher)
        for record in label_table.records:
            if record.is_ambiguous:
                log.warning("%s: a label is kept but not used, as %s", path, record.problem)
        if replaced := [record for record in label_table.records if record.is_replaced]:
            log.warning(
                "%s: %d labels are kept but not used, with %r after their ids. For example, %s",
                *(path, len(replaced), REPLACED_SUFFIX, replaced[0].problem),
            )
        records = self._update_identities(label_table.records)
        changes = [
            (before.cells, after.cells)
            for before, after in zip(label_table.records, records, strict=True)
            if self._matcher.checksums and before.cells != after.cells
        ]
        return _add_identity_columns(replace(label_table, records=records)), changes

    def _update_identities(self, records: list[LabelRecord]) -> list[LabelRecord]:
        """Give each record its sample's id and checksum, or mark an id that was reassigned."""
        matcher = self._matcher.checksums
        rows = [record.row for record in records if record.row >= 0]
        checksums = matcher.get_checksums(rows) if matcher else {}
        identified = []
        for record in records:
            cells = record.cells
            if record.row >= 0:
                cells = self._update_id_and_position(record).cells
                cells |= {CHECKSUM: checksums[record.row]} if checksums else {}
            elif record.is_replaced:
                cells = cells | {"id": cells["id"] + REPLACED_SUFFIX}
            identified.append(record._replace(cells=cells))
        return identified

    def _update_id_and_position(self, record: LabelRecord) -> LabelRecord:
        """Return `record` with this run's id, and with the sample's position if it has none."""
        cells = record.cells | {"id": escape_cell(self._ids[record.row])}
        previous_id = record.cells["id"].removesuffix(REPLACED_SUFFIX)
        if previous_id not in ("", *cells.values()) and not cells.get(FORMER_ID):
            cells[FORMER_ID] = previous_id
        position = self._positions[record.row].tolist()
        if np.isfinite(position[0]) and not any(cells[name] for name in POSITION_COLUMNS):
            cells |= zip(POSITION_COLUMNS, map(str, position), strict=True)
        return record._replace(cells=cells)


def reconcile_labels(path: Path, data: SampleData) -> None:
    """Update the ids in a run's labels file for `data`, before a detection replaces the run.

    Labels with neither a checksum nor a position can be verified only while the previous run
    exists. An invalid file is logged and left unchanged.

    Args:
        path: The labels file, which need not exist.
        data: The data module of the new detection.
    """
    if not path.is_file():
        return
    try:
        if data.coverage.checksums or is_row_id(read_label_cells(path)["id"]).any():
            AnswerFile(path, LabelMatcher.from_data(data))
    except InputError as error:
        log.warning("The labels were not checked against the new data: %s", error)


def _add_identity_columns(label_table: LabelTable) -> LabelTable:
    """Add the checksum and former-id columns if any record has them."""
    names = [
        n for n in (CHECKSUM, FORMER_ID) if any(n in record.cells for record in label_table.records)
    ]
    return replace(label_table, columns=list(dict.fromkeys(label_table.columns + names)))


def _parse_lossless(cells: pd.DataFrame) -> pd.DataFrame:
    """Parse a column as numbers only if they round-trip to the same text: 1.10 is not 1.1."""
    table = parse_cells(cells)
    for name in cells.columns[(format_cells(table) != cells).any()]:
        table[name] = cells[name].map(unescape_cell).astype(str)
    return table
