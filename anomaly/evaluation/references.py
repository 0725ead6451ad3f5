"""Cached loading and validation of reference files: catalogues, labels and masks."""

import logging
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.data import SampleData
from anomaly.errors import InputError
from anomaly.evaluation.crossmatch.extents import build_known_objects
from anomaly.evaluation.crossmatch.positions import (
    KnownObjects,
    MatchedPairs,
    select_nearest_objects,
)
from anomaly.evaluation.labels.matching import LabelMatcher
from anomaly.evaluation.labels.table import LabelTable
from anomaly.evaluation.subsampling import subsample_rows
from anomaly.io.cache import compute_digest
from anomaly.io.files import compute_file_fingerprint, to_absolute_path
from anomaly.io.tables import column_names, parse_positions, read_table
from anomaly.io.tables.labels import read_label_cells
from anomaly.io.tables.text import parse_cells

log = logging.getLogger(__name__)

OptionalPath = str | Path | None
_MAX_CHANCE_MATCH_FRACTION, _PROBE_COUNT = 0.1, 10_000
_NAME_COLUMNS = (
    "name",
    "mainid|objname|object(name)?|source(name)?|designation",
    "id",
    "(source|obj|object)id",
)


@dataclass(frozen=True)
class Catalogue:
    """A catalogue restricted to the searched area, with its matches to all samples."""

    path: Path
    positioned_count: int  # rows of the file that have a position
    table: pd.DataFrame  # `name`, `kind`, `ra` and `dec` of distinct objects in the searched area
    objects: KnownObjects
    sample_pairs: MatchedPairs

    def match_candidates(self, candidates: pd.DataFrame) -> pd.DataFrame:
        """Return each candidate's `status` ("known" or "new") and its nearest known object."""
        nearest, separation_deg = select_nearest_objects(
            self.objects.find_pairs(candidates), len(candidates)
        )
        columns = {
            **{name: candidates[name] for name in ("rank", "id")},
            "status": np.where(nearest >= 0, "known", "new"),
            "match": np.append(self.table["name"].to_numpy(object), "")[nearest],
            "match_kind": np.append(self.table["kind"].to_numpy(object), "")[nearest],
            "separation_arcsec": (3600 * separation_deg).round(2),
        }
        return pd.DataFrame(columns)


@dataclass(frozen=True)
class Labels:
    """The labelled samples of a run."""

    path: Path
    table: pd.DataFrame  # the file's columns, with a row for each of `rows`
    rows: np.ndarray  # of the labelled samples
    is_outlier: np.ndarray

    @property
    def key(self) -> str:
        """A digest of the rows and their classes, independent of the file's other content."""
        return compute_digest(self.rows.tolist(), self.is_outlier.tolist())


def validate_references(
    data: SampleData,
    mask: OptionalPath = None,
    catalogue: OptionalPath = None,
    labels: OptionalPath = None,
    *,
    matched: bool = True,
) -> None:
    """Check the reference files before any expensive work.

    Args:
        data: The data that they must apply to.
        mask: A HEALPix mask, or None.
        catalogue: A table of known objects, or None.
        labels: A labels file, or None.
        matched: Whether to also match them to the samples, once all have been read.

    Raises:
        InputError: If a file is missing, invalid or does not apply to `data`.
    """
    if catalogue:
        _read_catalogue(*_resolve_file("catalogue", catalogue))
    if labels:
        _validate_labels(*_resolve_file("labels", labels))
    if mask:
        _validate_mask(data, *_resolve_file("mask", mask))
    if catalogue and matched:
        load_catalogue(data, catalogue)
    if labels and matched:
        load_labels(data, labels)


def load_catalogue(
    data: SampleData, location: str | Path, radius_deg: float | None = None
) -> Catalogue:
    """Read a catalogue, and keep its distinct objects in the searched area.

    Args:
        data: The searched data.
        location: The catalogue file.
        radius_deg: A fixed match radius. By default it is derived from the data, the catalogue's
            density and the objects' sizes.

    Raises:
        InputError: If the file is missing or has no positions, or `data` has none.
    """
    return _load_catalogue(data, *_resolve_file("catalogue", location), radius_deg)


def load_labels(data: SampleData, location: str | Path) -> Labels:
    """Read the labels file at `location`, and match it to the samples of `data`.

    Returns:
        The labelled samples, each once and in the file's order.

    Raises:
        InputError: If the file is missing, invalid or ambiguous, or matches no sample.
    """
    return _load_labels(data, *_resolve_file("labels", location))


def _resolve_file(setting: str, location: str | Path) -> tuple[Path, object]:
    """Return the absolute path, and the fingerprint that invalidates the caches below."""
    path = to_absolute_path(location)
    if not path.is_file():
        raise InputError(f"{setting}: file not found: {location}")
    return path, compute_file_fingerprint(path)


@lru_cache(maxsize=1)
def _validate_mask(data: SampleData, path: Path, _fingerprint: object) -> None:
    data.coverage.is_masked(path, np.zeros(1), np.zeros(1))


@lru_cache(maxsize=1)
def _read_catalogue(path: Path, _fingerprint: object) -> pd.DataFrame:
    table = read_table(path)
    entries = parse_positions(table, path)[["ra", "dec"]]
    if entries.empty:
        raise InputError(f"catalogue: {path} lists no objects. Give a file with at least one row.")
    if "scale_deg" in table:
        entries["scale_deg"] = pd.to_numeric(table["scale_deg"], errors="coerce")
    name = _get_text_column(table, *_NAME_COLUMNS)
    entries["name"] = name.where(name != "", [f"row {n + 1}" for n in range(len(table))])
    return entries.assign(kind=_get_text_column(table, "kind", "class|o?type")).dropna(subset="ra")


def _get_text_column(table: pd.DataFrame, *patterns: str) -> pd.Series:
    """Return as text the first column whose name fits a pattern, or blanks if none does."""
    columns = [name for pattern in patterns for name in column_names.find_columns(table, pattern)]
    return table[columns[0]].astype("string").fillna("") if columns else pd.Series("", table.index)


@lru_cache(maxsize=2)
def _load_catalogue(
    data: SampleData, path: Path, fingerprint: object, radius_deg: float | None
) -> Catalogue:
    entries = _read_catalogue(path, fingerprint)
    if data.samples["ra"].isna().all():
        raise InputError(f"catalogue={path}: this data has no sky positions. Use labels=.")
    table = entries.drop_duplicates(["ra", "dec"])
    table = table[data.coverage.contains(table["ra"].to_numpy(), table["dec"].to_numpy())]
    if radius_deg:
        objects = KnownObjects.from_table(table, radius_deg)
    else:
        objects = build_known_objects(data, table, _compute_default_radius_deg(data, table))
    return Catalogue(path, len(entries), table, objects, objects.find_pairs(data.samples))


def _compute_default_radius_deg(data: SampleData, table: pd.DataFrame) -> float:
    """Return the data's match radius, reduced where a dense catalogue would match by chance."""
    max_radius_deg, min_radius_deg = (
        data.coverage.match_radius_deg,
        data.coverage.min_match_radius_deg,
    )
    if min_radius_deg == max_radius_deg or table.empty:
        return max_radius_deg
    positions = data.samples.iloc[subsample_rows(len(data.samples), _PROBE_COUNT)]
    nearest_separations_deg = KnownObjects.from_table(table, 0).compute_nearest_separations_deg(
        positions
    )
    return float(
        np.clip(
            np.quantile(nearest_separations_deg, _MAX_CHANCE_MATCH_FRACTION),
            min_radius_deg,
            max_radius_deg,
        )
    )


@lru_cache(maxsize=2)
def _validate_labels(path: Path, _fingerprint: object) -> None:
    read_label_cells(path)


@lru_cache(maxsize=2)
def _load_labels(data: SampleData, path: Path, _fingerprint: object) -> Labels:
    label_table = LabelTable.from_file(path, LabelMatcher.from_data(data))
    answered = [record for record in label_table.records if record.cells["is_outlier"]]
    if not answered:
        raise InputError(f"labels: {path} contains no answers. Fill in is_outlier.")
    for record in answered:
        if record.is_ambiguous:
            raise InputError(f"{path}: {record.problem}")
    unmatched = [record for record in answered if record.row < 0]
    if len(unmatched) == len(answered):
        example = data.samples["id"].iloc[0]
        raise InputError(
            f"{path}: {unmatched[0].problem} Label the run's samples, like {example!r}."
        )
    if unmatched:
        log.warning(
            "%s: %d of %d labels match no sample. For example, %s",
            *(path, len(unmatched), len(answered), unmatched[0].problem),
        )
    by_row = {record.row: record.cells for record in answered if record.row >= 0}
    cells = pd.DataFrame(by_row.values(), columns=label_table.columns, dtype=object)
    is_outlier = (cells["is_outlier"] == "1").to_numpy(bool)
    return Labels(path, parse_cells(cells.fillna("")), np.array(list(by_row), np.int64), is_outlier)
