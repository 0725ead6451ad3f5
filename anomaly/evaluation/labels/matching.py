"""Matching labels to samples: by position, else by pixel checksum, else by name."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from anomaly.data import SampleData
from anomaly.evaluation.labels.checksums import REPLACED_SUFFIX, ChecksumMatcher
from anomaly.geometry import (
    POSITION_COLUMNS,
    SkyIndex,
    angle_to_chord,
    chord_to_deg,
    to_unit_vectors,
)
from anomaly.io.tables import SampleNameIndex, column_names
from anomaly.io.tables.labels import CHECKSUM, FILE_COLUMN_PATTERN, parse_label_positions
from anomaly.io.tables.text import unescape_cell
from anomaly.samples import Footprints

IDENTICAL_DISTANCE = angle_to_chord(0.05 / 3600)  # positions closer than this are identical
DISTANCE_RATIO = 2  # a sample this many times farther than the nearest is rejected
# Labels that agree with the samples to 0.01″ come from the same catalogue, and one that is 1″ off
# is then for another object. So the radius is at most this many times the median offset.
RADIUS_PER_MEDIAN_OFFSET = 10


class LabelMatch(NamedTuple):
    """The sample that a label refers to, or the reason why there is none."""

    row: int  # of the sample, or -1
    problem: str = ""  # the error message if `row` is -1
    is_ambiguous: bool = False  # several samples match
    offset: float = np.nan  # the chord from label to sample, if matched by position
    is_replaced: bool = False  # its id has been reassigned to another sample


@dataclass(frozen=True)
class LabelMatcher:
    """Resolves labels to sample rows. All distances are chords of the unit sphere."""

    names: SampleNameIndex
    positions: pd.DataFrame  # `POSITION_COLUMNS` of each sample
    radius: float  # the maximum distance between a label and its sample
    merge_radius: float  # samples nearer than this show one object
    overlap_width: float | None = None  # where samples overlap, the width of one
    checksums: ChecksumMatcher | None = None  # where ids can be reassigned to other objects

    @classmethod
    def from_data(
        cls, data: SampleData, positions: pd.DataFrame | None = None, hits: Footprints | None = None
    ) -> "LabelMatcher":
        """Build a matcher for the samples of `data`.

        Args:
            data: The data to match labels to.
            positions: The positions of a run's peaks, to use instead of the sample centres.
            hits: The footprints of those peaks.
        """
        samples, coverage = data.samples, data.coverage
        sample_names = SampleNameIndex(samples["id"], data.list_input_files)
        positions = (samples if positions is None else positions)[POSITION_COLUMNS]
        checksums = ChecksumMatcher(data) if coverage.checksums else None
        # The footprints of stamps only group duplicates, and are not areas of the sky.
        if checksums is None and (footprints := coverage.footprints) is not None:
            radius = hits.radius if hits else footprints.radius / 2
            return cls(sample_names, positions, radius, radius, footprints.radius)
        merge_radius = angle_to_chord(coverage.get_merge_radius_deg(at_peaks=False))
        radius = max(angle_to_chord(coverage.match_radius_deg), merge_radius)
        return cls(sample_names, positions, radius, merge_radius, checksums=checksums)

    def match(self, cells: pd.DataFrame, source: Path) -> list[LabelMatch]:
        """Match each row of `cells`, which `read_label_cells` read from `source`."""
        # A table with both columns may only number its rows in `id`, so `file` wins a tie.
        keys = [
            cells[name] for name in (*column_names.find_columns(cells, FILE_COLUMN_PATTERN), "id")
        ]
        columns = [key.where(key != "", cells["id"]).map(unescape_cell).tolist() for key in keys]
        best_column, named_rows = self.names.find_rows_in_best_column(columns)
        matches = [
            self._match_by_name(*pair)
            for pair in zip(columns[best_column], named_rows, strict=True)
        ]
        positions = np.full((len(cells), 2), np.nan)
        has_position = self.positions["ra"].notna().to_numpy()
        if has_position.any():
            positions = parse_label_positions(cells, source)[["ra", "dec"]].to_numpy()
        # If every sample has a position, a label's position decides without reading any pixels.
        needs_checksum = np.isnan(positions[:, 0]) | (not has_position.all())
        indices = np.flatnonzero(needs_checksum).tolist()
        checksums = cells.get(CHECKSUM, pd.Series("", cells.index)).tolist()
        labels = [(columns[best_column][n], checksums[n].strip(), matches[n]) for n in indices]
        for index, match in zip(indices, self._match_by_checksum(labels, source), strict=True):
            matches[index] = match
        if not has_position.any():
            return matches
        # A sample without a position can only be known by its name.
        unpositioned_rows = set(np.flatnonzero(~has_position).tolist())
        positioned_indices = [
            index
            for index in np.flatnonzero(np.isfinite(positions[:, 0])).tolist()
            if matches[index].row not in unpositioned_rows
        ]
        position_matches = self._match_by_position(
            positions[positioned_indices], [named_rows[index] for index in positioned_indices]
        )
        for index, match in zip(
            positioned_indices,
            self._reject_distant_labels(position_matches, positions[positioned_indices]),
            strict=True,
        ):
            matches[index] = match
        return matches

    def _match_by_checksum(
        self, labels: list[tuple[str, str, LabelMatch]], source: Path
    ) -> list[LabelMatch]:
        """Revise the match by name of each (name, checksum, match) with the samples' pixels."""
        if self.checksums is None:
            return [match for *_, match in labels]
        keys = [(name, checksum, match.row) for name, checksum, match in labels]
        rows = self.checksums.find_rows([key for key in keys if key[1]])
        stale_rows = self.checksums.find_stale_rows(
            {row for _, checksum, row in keys if row >= 0 and not checksum}, source
        )
        matches = []
        for key, (name, checksum, by_name) in zip(keys, labels, strict=True):
            name = name.removesuffix(REPLACED_SUFFIX)
            if key in rows:
                match = LabelMatch(rows[key])
            elif checksum:
                problem = f"no sample has the pixels that were labelled as {name!r} ({CHECKSUM})."
                match = LabelMatch(-1, problem, is_replaced=by_name.row >= 0)
            elif by_name.row in stale_rows:
                problem = f"{name!r} has no {CHECKSUM}, and its file changed after the review."
                match = LabelMatch(-1, problem, is_replaced=True)
            else:
                match = by_name
            matches.append(match)
        return matches

    def _match_by_name(self, name: str, rows: list[int]) -> LabelMatch:
        if len(rows) > 1:
            return self._create_ambiguous(repr(name), rows, "Give its full id.")
        return LabelMatch(rows[0]) if rows else LabelMatch(-1, f"no sample is named {name!r}.")

    def _match_by_position(
        self, positions: np.ndarray, named_rows: list[list[int]]
    ) -> list[LabelMatch]:
        """Match by position. `named_rows` only selects among the samples within the radius."""
        vectors = to_unit_vectors(*positions.T)
        _, nearest = self._index.find_nearest(vectors)
        offsets = np.linalg.norm(self._vectors[nearest] - vectors, axis=1)
        matched_offsets = offsets[offsets <= self.radius]
        adaptive_radius = (
            RADIUS_PER_MEDIAN_OFFSET * np.median(matched_offsets) if len(matched_offsets) else 0
        )
        radius = float(np.clip(adaptive_radius, self.merge_radius, self.radius))
        matches = []
        for position, vector, offset, row, rows, rounding in zip(
            *(
                positions,
                vectors,
                offsets,
                nearest,
                named_rows,
                _estimate_rounding_errors(positions),
            ),
            strict=True,
        ):
            search_radius = max(min(DISTANCE_RATIO * offset, radius), rounding)
            search_radius = self.overlap_width or (
                2 * IDENTICAL_DISTANCE if offset < IDENTICAL_DISTANCE else search_radius
            )
            if len(allowed := self._filter_within(rows, vector, search_radius)) == 1:
                matches.append(LabelMatch(allowed[0], offset=0 if self.overlap_width else offset))
            elif offset > min(max(radius, rounding), self.radius):
                matches.append(_create_unmatched(position))
            elif competing_rows := self._find_competing_rows(row, vector, search_radius):
                subject = f"the label at {_format_position(position)}"
                matches.append(
                    self._create_ambiguous(
                        subject, [row, *competing_rows], "Give its id or exact position."
                    )
                )
            else:
                matches.append(LabelMatch(int(row), offset=offset))
        return matches

    def _find_competing_rows(self, row: int, vector: np.ndarray, search_radius: float) -> list[int]:
        """Return the other objects within `search_radius`; none where the samples overlap."""
        if self.overlap_width:
            return []
        nearby_rows = self._index.find_within(vector, float(chord_to_deg(search_radius))).tolist()
        return sorted(
            {*nearby_rows}
            - {*self._filter_within(nearby_rows, self._vectors[row], self.merge_radius)}
        )

    def _reject_distant_labels(
        self, matches: list[LabelMatch], positions: np.ndarray
    ) -> list[LabelMatch]:
        """Of several labels near one sample, reject those that are clearly more distant."""
        table = pd.DataFrame(matches, columns=LabelMatch._fields)
        min_offsets = table.groupby("row")["offset"].transform("min").to_numpy(float)
        limits = min_offsets if self.overlap_width else DISTANCE_RATIO * min_offsets
        is_distant = (
            table["offset"].to_numpy(float)
            > limits + _estimate_rounding_errors(positions) + IDENTICAL_DISTANCE
        )
        return [
            _create_unmatched(position) if is_rejected else match
            for match, position, is_rejected in zip(matches, positions, is_distant, strict=True)
        ]

    def _filter_within(
        self, rows: list[int], vector: np.ndarray, search_radius: float
    ) -> list[int]:
        return [row for row in rows if np.linalg.norm(self._vectors[row] - vector) <= search_radius]

    def _create_ambiguous(self, subject: str, rows: list[int], remedy: str) -> LabelMatch:
        first, second = (self.names.ids[row] for row in rows[:2])
        return LabelMatch(
            -1, f"{subject} could be {first!r} or {second!r}. {remedy}", is_ambiguous=True
        )

    @cached_property
    def _vectors(self) -> np.ndarray:
        return to_unit_vectors(self.positions["ra"], self.positions["dec"])

    @cached_property
    def _index(self) -> SkyIndex:
        return SkyIndex(self._vectors)


def _estimate_rounding_errors(positions: np.ndarray) -> np.ndarray:
    """Return the maximum error of each (ra, dec) from rounding to its number of decimals.

    A position with fewer than two decimals would be useless if rounded, so it is taken as exact.
    """
    decimals = np.arange(1, 6)
    is_round = [(np.abs(positions.round(n) - positions) < 1e-10).all(axis=1) for n in decimals]
    errors = np.radians(10.0**-decimals) / np.sqrt(2) * (decimals > 1)
    return np.select(is_round, errors, 0.0)


def _create_unmatched(position: np.ndarray) -> LabelMatch:
    return LabelMatch(-1, f"no sample is the object at {_format_position(position)}.")


def _format_position(position: np.ndarray) -> str:
    return f"RA {position[0]:.5f}°, Dec {position[1]:+.5f}°"
