"""The band names of an array store, which may differ from row to row."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from anomaly.hst.readers.bands import normalise_band_name, split_words
from anomaly.hst.readers.stores.containers import Container, decode_text
from anomaly.io.cache import Cache, compute_digest

MAX_BANDS = 64
_ROWS_PER_READ = 4096


def read_band_names(
    container: Container, images: str, cache: Cache, key: str
) -> tuple[tuple[str, ...], str | None]:
    """Read an array such as `image_band`, which names the layers once or for each row.

    Args:
        container: The store's arrays.
        images: The name of the array of images.
        cache: Keeps the result of scanning all rows.
        key: A digest of the store's files.

    Returns:
        The names of the layers and None. If the rows differ or have unnamed padding layers, the
        names of all bands and the name of the array that gives each row's.
    """
    row_count = container.shapes[images][0]
    for name, shape in container.shapes.items():
        if split_words(name)[-1:] not in (("band",), ("bands",), ("filters",)):
            continue
        if len(shape) == 2 and shape[0] == row_count:
            orders = _list_band_orders(container, name, cache, key)
            if len(orders) == 1 and (all(orders[0]) or not any(orders[0])):
                return orders[0], None
            return tuple(sorted({band for order in orders for band in order} - {""})), name
        if len(shape) == 1 and shape[0] <= MAX_BANDS:
            cells = container.read_rows(name, range(shape[0]))
            return parse_band_names(np.asarray(cell).item() for cell in cells), None
    return (), None


def parse_band_names(cells: Iterable[object]) -> tuple[str, ...]:
    """Return the normalised name of each layer; "" for padding."""
    return tuple(map(_parse_band_name, cells))


@functools.cache
def _parse_band_name(cell: object) -> str:
    name = normalise_band_name(decode_text(cell))
    return "" if name in ("none", "nan") else name


def _list_band_orders(
    container: Container, name: str, cache: Cache, key: str
) -> list[tuple[str, ...]]:
    """Return the distinct rows of the array `name`."""
    rows = range(container.shapes[name][0])

    def build_entry(directory: Path) -> None:
        orders = {
            parse_band_names(cell.tolist())
            for start in rows[::_ROWS_PER_READ]
            for cell in container.read_rows(name, rows[start : start + _ROWS_PER_READ])
        }
        (directory / "orders.json").write_text(json.dumps(sorted(orders)))

    directory = cache.get_or_build("band_orders", compute_digest(key, name), build_entry)
    return list(map(tuple, json.loads((directory / "orders.json").read_text())))
