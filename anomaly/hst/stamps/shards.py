"""Shards of stamps that are read in place. Only their inspection records are cached."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from anomaly.data import Shard
from anomaly.errors import InputError
from anomaly.hst.readers.options import ReaderOptions
from anomaly.hst.readers.stamp import Stamp
from anomaly.hst.readers.stores.array_stores import StoreRows
from anomaly.hst.stamps.batch import make_stamp_batch
from anomaly.hst.stamps.files import StampFiles
from anomaly.hst.stamps.inspection import (
    INSPECTION_DTYPE,
    count_bands_with_data,
    inspect_cutout,
    normalise_stamp,
)
from anomaly.hst.stamps.transform import Cutout, StampTransform
from anomaly.io.cache import Cache, compute_digest
from anomaly.io.files import escape_undecodable
from anomaly.io.parallel_cache import CacheEntry
from anomaly.samples import Batch

DAMAGED = b"damaged"  # the artefact type of an unreadable row
_VALUES_PER_READ = 2**23
_QUANTISATION_LEVELS = 255 * 256  # a multiple of 255, so that 8-bit values stay exact


@dataclass(frozen=True, eq=False)
class StampShard:
    """Consecutive stamps from files or from a store, with one cache entry for their inspection."""

    stamp_reader: StampFiles | StoreRows
    side_px: int  # the width of the largest expected stamp
    reader_options: ReaderOptions
    cache: Cache
    # Stamps are inspected while a model reads them, which avoids decoding them twice.
    _pending_records: dict[int, tuple[str, int, int, bool] | InputError] = field(
        default_factory=dict
    )

    @cached_property
    def entry(self) -> CacheEntry:
        """The cache entry with each row's inspection record, and the errors of damaged rows."""
        return CacheEntry(
            "stamps",
            compute_digest(self.stamp_reader.identity, self.reader_options),
            self._save_inspection,
        )

    def load_inspection(self) -> tuple[np.ndarray, list[str]]:
        """Return the `INSPECTION_DTYPE` record of each row, and the errors of damaged rows."""
        directory = self.cache.get_or_build(*self.entry)
        return np.load(directory / "records.npy"), json.loads(
            (directory / "skipped.json").read_text()
        )

    def make_shard(self, stamp_transform: StampTransform) -> Shard:
        key = compute_digest(self.entry.key, stamp_transform)
        return Shard(
            self.stamp_reader.name,
            key,
            self.stamp_reader.row_count,
            partial(self._read_batch, stamp_transform),
        )

    def read_cutouts(self, rows: list[int]) -> Iterator[Cutout | InputError]:
        """Yield the normalised stamp or the error for each of `rows`."""
        step = max(1, _VALUES_PER_READ // self.side_px**2)
        for start in range(0, len(rows), step):
            for stamp in self.stamp_reader.try_read_stamps(rows[start : start + step]):
                yield (
                    normalise_stamp(stamp, self.reader_options)
                    if isinstance(stamp, Stamp)
                    else stamp
                )

    def transform_cutout(self, cutout: Cutout, stamp_transform: StampTransform) -> np.ndarray:
        """Transform `cutout`, and round unbinned stamps from files to 16 bits.

        The descriptors of Shamir (2021) are sensitive to the least significant digits.
        """
        stamp = stamp_transform.apply(cutout)
        if stamp_transform.binned or not isinstance(self.stamp_reader, StampFiles):
            return stamp
        return np.rint(stamp * _QUANTISATION_LEVELS) / np.float32(_QUANTISATION_LEVELS)

    def _read_batch(self, stamp_transform: StampTransform, rows: np.ndarray) -> Batch:
        needs_inspection = not self.cache.get_entry_path(self.entry.kind, self.entry.key).is_dir()
        stamps = np.empty((len(rows), *stamp_transform.shape), np.float32)
        readable_rows = list[int]()
        for row, cutout in zip(rows.tolist(), self.read_cutouts(rows.tolist()), strict=True):
            if needs_inspection:
                self._inspect_row(row, cutout)
            if isinstance(cutout, Cutout):
                stamps[len(readable_rows)] = self.transform_cutout(cutout, stamp_transform)
                readable_rows.append(row)
        if len(self._pending_records) == self.stamp_reader.row_count:
            self.cache.get_or_build(*self.entry)
        return make_stamp_batch(np.array(readable_rows, np.int64), stamps[: len(readable_rows)])

    def _inspect_row(self, row: int, cutout: Cutout | InputError) -> None:
        if isinstance(cutout, InputError):
            self._pending_records[row] = cutout
        else:
            artefact, checksum = inspect_cutout(cutout, clean=self.reader_options.clean)
            is_linear = cutout.noise is not None
            self._pending_records[row] = (
                artefact,
                checksum,
                count_bands_with_data(cutout),
                is_linear,
            )

    def _save_inspection(self, directory: Path) -> None:
        rows = [
            row for row in range(self.stamp_reader.row_count) if row not in self._pending_records
        ]
        for row, cutout in zip(rows, self.read_cutouts(rows), strict=True):
            self._inspect_row(row, cutout)
        results = [self._pending_records.pop(row) for row in range(self.stamp_reader.row_count)]
        records = [
            (DAMAGED, 0, 0, False) if isinstance(result, InputError) else result
            for result in results
        ]
        error_messages = [
            escape_undecodable(str(result)) for result in results if isinstance(result, InputError)
        ]
        np.save(directory / "records.npy", np.array(records, INSPECTION_DTYPE))
        (directory / "skipped.json").write_text(json.dumps(error_messages))
