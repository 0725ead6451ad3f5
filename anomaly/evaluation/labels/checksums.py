"""Matching labels by pixel checksum, where an id may have been reassigned to another object."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from anomaly.data import SampleData
from anomaly.errors import InputError
from anomaly.pipeline.run import Run

REPLACED_SUFFIX = " (replaced)"  # appended to the id of a label that is set aside

LabelKey = tuple[str, str, int]  # a label's name and checksum, and the row of that name or -1


class ChecksumMatcher:
    """Finds labelled samples by their pixel checksums.

    Only the labelled samples are read, unless one of them no longer has its original id.
    """

    def __init__(self, data: SampleData) -> None:
        source = data.coverage.checksums
        assert source is not None
        self._data, self._source = data, source
        self._checksums: dict[int, str] = {}  # by row

    def get_checksums(self, rows: Collection[int]) -> dict[int, str]:
        """Return the checksum of each of `rows`, computing each once."""
        new_rows = [row for row in rows if row not in self._checksums]
        self._checksums.update(zip(new_rows, self._source.compute(new_rows), strict=True))
        return {row: self._checksums[row] for row in rows}

    def find_rows(self, labels: Sequence[LabelKey]) -> dict[LabelKey, int]:
        """Return the row of each label whose pixels are in the data.

        Of identical samples, a label takes the one that it names, or else one without a label.
        """
        current = self.get_checksums({row for *_, row in labels if row >= 0})
        rows = {
            (name, checksum, row): row
            for name, checksum, row in labels
            if row >= 0 and {*checksum.split()} & {*current[row].split()}
        }
        labelled_rows = set(rows.values())
        for label in (label for label in labels if label not in rows):
            candidates = (
                row for band_digest in label[1].split() for row in self._index.get(band_digest, ())
            )
            row = next((row for row in candidates if row not in labelled_rows), None)
            if row is not None:
                rows[label] = row
                labelled_rows.add(row)
        return rows

    def find_stale_rows(self, rows: Collection[int], labels_path: Path) -> set[int]:
        """Return those of `rows` whose ids may have denoted other pixels when they were labelled.

        This is for labels without a checksum. A run's own `labels.csv` describes the inputs of that
        run. If the data differs from those, an id is trusted only if its file was among them and
        has not changed since.
        """
        if not rows or labels_path.name != "labels.csv":
            return set()
        try:
            run = Run(labels_path.parent)
        except InputError:  # the directory holds no finished detection
            return set()
        if run.has_same_inputs(self._data):
            return set()
        images = run.record.settings["data"].get("images") or []
        patterns = images if isinstance(images, list) else [images]

        def is_unchanged_input(path: Path) -> bool:
            # Unlike the modification time, the change time also reveals a rename.
            return path.stat().st_ctime_ns < run.written_ns and any(
                path.is_relative_to(pattern) or fnmatchcase(str(path), pattern.replace("[", "[[]"))
                for pattern in patterns
            )

        return {row for row in rows if not is_unchanged_input(self._source.get_source_path(row))}

    @cached_property
    def _index(self) -> dict[str, list[int]]:
        """The rows that have each digest."""
        index = defaultdict(list)
        for row, checksum in enumerate(self._source.compute_all()):
            for band_digest in checksum.split():
                index[band_digest].append(row)
        return index
