"""A parsed labels file: each record matched to its sample, with overwritten answers restored."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from anomaly.errors import InputError
from anomaly.evaluation.labels.history import Cells, LabelHistory
from anomaly.evaluation.labels.matching import LabelMatcher
from anomaly.evaluation.labels.row_ids import add_run_positions
from anomaly.geometry import POSITION_COLUMNS
from anomaly.io.tables.labels import CHECKSUM, read_label_cells

log = logging.getLogger(__name__)

IS_OUTLIER = {"interesting": "1", "ordinary": "0", "artefact": "0", "": ""}  # by answer
ANSWER_COLUMNS = ("answer", "class", "note", "time")
LABEL_COLUMNS = ["id", "is_outlier", "answer", "class", "note", *POSITION_COLUMNS, "time"]
LABEL_COLUMNS += ["labels_format", "revision"]
_DERIVED_COLUMNS = {*LABEL_COLUMNS, CHECKSUM} - {"answer", "class", "note"}


class LabelRecord(NamedTuple):
    """One line of a labels file. Here "row" always means a sample's index in the run."""

    cells: Cells  # verbatim text, with all of `LABEL_COLUMNS`
    row: int  # -1 if it matches no sample of this run
    problem: str = ""
    is_ambiguous: bool = False
    is_replaced: bool = False  # its id has been reassigned to another sample

    @property
    def key(self) -> Hashable:
        """A value that is equal for records of the same object."""
        if self.row >= 0:
            return self.row
        return self.cells.get(CHECKSUM) or (self.cells["id"], self.problem)

    @property
    def has_user_input(self) -> bool:
        """Whether any cell was entered by the user, as opposed to derived."""
        return any(cell for name, cell in self.cells.items() if name not in _DERIVED_COLUMNS)

    def with_cells(self, cells: Cells) -> "LabelRecord":
        """Return a copy updated with `cells`, and with `is_outlier` derived from `answer`."""
        cells = self.cells | cells
        return self._replace(cells=cells | {"is_outlier": IS_OUTLIER[cells["answer"]]})


@dataclass(frozen=True)
class LabelTable:
    """The columns, records and comments of a labels file."""

    columns: list[str] = field(default_factory=LABEL_COLUMNS.copy)
    records: list[LabelRecord] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)  # the file's titles and comments
    has_unsaved_changes: bool = False  # it has answers or positions that the file on disk lacks

    @classmethod
    def from_file(cls, path: Path, matcher: LabelMatcher) -> "LabelTable":
        """Read `path`, match it with `matcher`, and replay the revisions that it lacks.

        Raises:
            InputError: If the file is invalid, or gives one sample conflicting labels.
        """
        stored_cells = _add_standard_columns(read_label_cells(path))
        cells = add_run_positions(stored_cells, path)
        missed = LabelHistory(path).find_missed_revisions(
            {*cells["revision"]}, is_empty=cells.empty
        )
        changes = [change for revision in missed for change in revision.changes]
        identities = _collect_identities(changes)
        row_cells = cells.to_dict("records")
        identified = [_restore_identity(record, identities) for record in row_cells]
        records = _match_records(
            build_cell_table(identified) if identified != row_cells else cells, matcher, path
        )
        changes = [(before, _restore_identity(after, identities)) for before, after in changes]
        restored = _replay_changes(changes, records, matcher, path)
        if is_restored := restored != records or identified != row_cells:
            log.info("%s was overwritten by a stale copy; restored answers from its history.", path)
        _validate_consistent_labels(restored, matcher, path)
        filled = (name for record in restored for name, cell in record.cells.items() if cell)
        columns = list(dict.fromkeys([*cells.columns, *(filled if is_restored else ())]))
        has_unsaved_changes = is_restored or cells is not stored_cells
        return cls(columns, restored, cells.attrs.get("remarks", []), has_unsaved_changes)


def build_cell_table(records: Iterable[Cells], columns: list[str] | None = None) -> pd.DataFrame:
    """Return `records` as a table of text, with "" for missing cells.

    Args:
        records: The cells of each row, by column name.
        columns: The columns in order, or None for all that occur in `records`.
    """
    table = pd.DataFrame(list(records), columns=columns, dtype=object)
    return table.where(table.notna(), "")


def _add_standard_columns(cells: pd.DataFrame) -> pd.DataFrame:
    """Return `cells` with `LABEL_COLUMNS` first, in lower case, and then the user's columns."""
    for name in cells.columns:
        if name.lower() in LABEL_COLUMNS and name.lower() not in cells:
            cells = cells.rename(columns={name: name.lower()})
    cells = cells.reindex(
        columns=list(dict.fromkeys([*LABEL_COLUMNS, *cells.columns])), fill_value=""
    )
    # `is_outlier` is what every command reads, so it overrules `answer`.
    answers = cells["is_outlier"].map({"1": "interesting", "0": "ordinary", "": ""})
    is_artefact = cells["answer"].map(str.lower).isin(["artefact", "artifact"])
    cells["answer"] = answers.mask((answers == "ordinary") & is_artefact, "artefact")
    return cells.astype(object)


def _match_records(cells: pd.DataFrame, matcher: LabelMatcher, path: Path) -> list[LabelRecord]:
    return [
        LabelRecord(row_cells, match.row, match.problem, match.is_ambiguous, match.is_replaced)
        for row_cells, match in zip(
            cells.to_dict("records"), matcher.match(cells, path), strict=True
        )
    ]


def _collect_identities(changes: list[tuple[Cells, Cells]]) -> dict[str, Cells]:
    """Map previous ids to the id and checksum that `changes` gave records without a checksum."""
    return {
        before["id"]: {"id": after["id"], CHECKSUM: after.get(CHECKSUM, "")}
        for before, after in changes
        if before.get("id") and not before.get(CHECKSUM)
        if after.get(CHECKSUM) or after["id"] != before["id"]
    }


def _restore_identity(cells: Cells, identities: dict[str, Cells]) -> Cells:
    """Add the checksum to a record that a spreadsheet loaded before it was recorded."""
    return cells if cells.get(CHECKSUM) else cells | identities.get(cells["id"], {})


def _replay_changes(
    changes: list[tuple[Cells, Cells]],
    records: list[LabelRecord],
    matcher: LabelMatcher,
    path: Path,
) -> list[LabelRecord]:
    """Reapply `changes` to `records`, except in cells that the user has edited."""
    if not changes:
        return records
    results = _match_records(build_cell_table(after for _, after in changes), matcher, path)
    # Changes may give one sample under its previous and its current id, of which only one matches.
    rows: dict[Hashable, int] = {
        result.cells.get(CHECKSUM): result.row for result in results if result.row >= 0
    }
    results = [
        LabelRecord(result.cells, rows[result.key])
        if result.row < 0 and result.key in rows
        else result
        for result in results
    ]
    records, indices_by_key = list(records), defaultdict(list)
    for index, record in enumerate(records):
        indices_by_key[record.key].append(index)
    for (before, _), result in zip(changes, results, strict=True):
        if result.key not in indices_by_key:
            indices_by_key[result.key].append(len(records))
            records.append(result)
        for index in indices_by_key[result.key]:
            current_cells = records[index].cells
            unedited = [
                name for name in ANSWER_COLUMNS if current_cells[name] == before.get(name, "")
            ]
            records[index] = records[index].with_cells(
                {name: result.cells[name] for name in unedited}
            )
    changed_keys = {result.key for result in results}
    return [record for record in records if record.has_user_input or record.key not in changed_keys]


def _validate_consistent_labels(
    records: list[LabelRecord], matcher: LabelMatcher, path: Path
) -> None:
    label_by_row: dict[int, str] = {}
    for record in records:
        answer = record.cells["is_outlier"]
        if answer and record.row >= 0 and label_by_row.setdefault(record.row, answer) != answer:
            name = matcher.names.ids[record.row]
            raise InputError(f"{path} labels {name!r} both as an outlier and not. Keep one row.")
