"""Checksums of stamps as they are stored, before any setting is applied."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from anomaly.data.checksums import PixelChecksums
from anomaly.hst.readers import fits_hdus
from anomaly.hst.readers.discovery.multiband import MultibandImage
from anomaly.hst.readers.planes import view_as_layers
from anomaly.hst.readers.stores.array_stores import ArrayStore, Origin
from anomaly.io.cache import Cache, compute_digest
from anomaly.io.parallel_cache import CacheEntry, build_all_entries

_ROWS_PER_ENTRY, _ROWS_PER_READ = 8192, 64
_CACHE_FILE = "checksums.txt"


@dataclass
class StampChecksums(PixelChecksums):
    """Hashes the values of arrays, and the bytes of encoded pictures.

    Args:
        disk_cache: Holds the result of `compute_all`.
        get_origin: Returns the files or the store row of a sample.
        get_data_key: Returns the digest of the data.
        get_sample_count: Returns the number of samples.
    """

    disk_cache: Cache
    get_origin: Callable[[int], Origin]
    get_data_key: Callable[[], str]
    get_sample_count: Callable[[], int]

    def compute(self, rows: Sequence[int]) -> list[str]:
        sorted_rows = sorted(set(rows))
        checksums: list[str] = []
        origins = map(self.get_origin, sorted_rows)
        for _, group in itertools.groupby(origins, _get_container_key):
            multiband_images, store_rows = [], []
            for origin in group:
                if isinstance(origin, MultibandImage):
                    multiband_images.append(origin)
                else:
                    store = origin[0]
                    store_rows.append(origin[1])
            checksums += (
                _hash_scenes(multiband_images)
                if multiband_images
                else _hash_store_rows(store, store_rows)
            )
        by_row = dict(zip(sorted_rows, checksums, strict=True))
        return [by_row[row] for row in rows]

    def compute_all(self) -> list[str]:
        def write_checksums(rows: range, directory: Path) -> None:
            (directory / _CACHE_FILE).write_text("\n".join(self.compute(rows)))

        key, rows = self.get_data_key(), range(self.get_sample_count())
        entries = [
            CacheEntry(
                "checksums",
                compute_digest(key, start),
                partial(write_checksums, rows[start : start + _ROWS_PER_ENTRY]),
            )
            for start in rows[::_ROWS_PER_ENTRY]
        ]
        directories = build_all_entries(self.disk_cache, entries, "Pixel checksums")
        return [
            line for path in directories for line in (path / _CACHE_FILE).read_text().split("\n")
        ]

    def get_source_path(self, row: int) -> Path:
        origin = self.get_origin(row)
        return (
            origin.anchor.science.path
            if isinstance(origin, MultibandImage)
            else origin[0].container.path
        )


def _get_container_key(origin: Origin) -> object:
    """Return a key that is equal for samples that can be read together."""
    return origin.anchor.science.path if isinstance(origin, MultibandImage) else id(origin[0])


def _hash_store_rows(store: ArrayStore, rows: list[int]) -> list[str]:
    with fits_hdus.translate_read_errors(store.container.path, "array store"):
        return [
            _hash_bytes(bytes(cell)) if np.ndim(cell) < 2 else _hash_pixels(view_as_layers(cell))
            for batch in itertools.batched(rows, _ROWS_PER_READ)
            for cell in store.read_cells(batch)
        ]


def _hash_scenes(multiband_images: list[MultibandImage]) -> list[str]:
    """Hash each science plane. Constant planes are omitted, since many stamps may share them."""
    checksums = []
    with ExitStack() as stack, fits_hdus.suppress_warnings():
        open_fits = cache(lambda path: stack.enter_context(fits_hdus.open_unscaled(path)))
        hash_file = cache(lambda path: _hash_bytes(path.read_bytes()))
        for multiband_image in multiband_images:
            varying: list[str] = []
            constant: list[str] = []
            for plane in dict.fromkeys(band.exposure.science for band in multiband_image.bands):
                with fits_hdus.translate_read_errors(plane.path):
                    if plane.is_picture:
                        varying.append(
                            _hash_bytes(f"{hash_file(plane.path)} {plane.hdu_index}".encode())
                        )
                        continue
                    hdu = open_fits(plane.path)[plane.hdu_index]
                    pixels = hdu.data
                    del hdu.data  # an open file would keep every stamp in memory
                is_varying = np.fmin.reduce(pixels, None) < np.fmax.reduce(pixels, None)
                (varying if is_varying else constant).append(_hash_pixels(pixels))
            checksums.append(" ".join(varying or constant))
    return checksums


def _hash_pixels(pixels: np.ndarray) -> str:
    """Hash the values as float32, so that the data type and the byte order do not matter."""
    with np.errstate(over="ignore"):
        values = np.array(pixels, "<f4", order="C")
    values[np.isnan(values)] = np.nan  # NaN has many bit patterns
    return _hash_bytes(values.tobytes())


def _hash_bytes(content: bytes) -> str:
    """Return 64 bits of SHA-256. The prefix keeps a spreadsheet from parsing them as a number."""
    return f"px{hashlib.sha256(content).hexdigest()[:16]}"
