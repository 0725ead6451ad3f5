"""Row-wise access to the arrays in NumPy, HDF5, Zarr, Parquet and FITS files."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from astropy.io import fits

from anomaly.hst.readers.discovery.exposures import Exposure
from anomaly.hst.readers.planes import Plane
from anomaly.io.files import compute_file_fingerprint
from anomaly.io.tables import read_table

_MAX_LEADING_NULLS = 1000
ENCODED = (-1, -1)  # placeholder height and width of PNG or JPEG files stored as bytes


class Container(ABC):
    """A file of named arrays. It keeps no open handle, so it can be pickled or forked."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def identity(self) -> object:
        """The values, other than the file, that identify the arrays in a cache key."""
        return None

    @property
    def _chunks(self) -> dict[str, tuple[int, Any]]:
        """The last decompressed chunk of each array, with its position, reused for later rows."""
        return _get_chunk_cache(self)

    @cached_property
    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each array; (rows, *ENCODED) for encoded pictures."""

    @abstractmethod
    def read_rows(self, name: str, rows: Sequence[int]) -> list[Any]:
        """Read `rows` of the array `name`."""

    def load_table(self, row_count: int) -> pd.DataFrame:
        """Read the arrays of shape (`row_count`,) as columns."""
        return pd.DataFrame(index=range(row_count))


@lru_cache(maxsize=1)  # reading another file releases the chunks
def _get_chunk_cache(container: Container) -> dict[str, tuple[int, Any]]:
    return {}


class _SliceableContainer(Container):
    """A container whose arrays support NumPy slicing."""

    @abstractmethod
    def _open(self) -> AbstractContextManager[Any]:
        """Open the file as a mapping from names to arrays."""

    def _list_arrays(self, root: Any) -> Mapping[str, Any]:
        return root

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        with self._open() as root:
            return {name: self._get_shape(array) for name, array in self._list_arrays(root).items()}

    def _get_shape(self, array: Any) -> tuple[int, ...]:
        return tuple(array.shape)

    def read_rows(self, name: str, rows: Sequence[int]) -> list[Any]:
        with self._open() as root:
            array, cells = root[name], []
            step = (getattr(array, "chunks", None) or (1,))[0]
            if step < len(rows) and list(rows) == list(range(rows[0], rows[-1] + 1)):
                return list(np.array(array[rows[0] : rows[-1] + 1]))
            for row in rows:
                start, chunk = row - row % step, self._chunks.get(name)
                if chunk is None or chunk[0] != start:
                    chunk = self._chunks[name] = start, array[start : start + step]
                cells.append(np.array(chunk[1][row - start]))  # a view would retain the chunk
            return cells

    def load_table(self, row_count: int) -> pd.DataFrame:
        names = [name for name, shape in self.shapes.items() if shape == (row_count,)]
        with self._open() as root:
            columns = {name: np.asarray(root[name][:]) for name in names}
        scalar_columns = {
            name: _to_table_column(values)
            for name, values in columns.items()
            if not values.dtype.names
        }
        return pd.DataFrame(scalar_columns, range(row_count))


def _to_table_column(values: np.ndarray) -> Any:
    if values.dtype.kind in "biuf":
        return values.astype(values.dtype.newbyteorder("="))
    return pd.array([decode_text(cell) for cell in values.tolist()], str)


def decode_text(cell: object) -> str:
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


class NpyContainer(_SliceableContainer):
    """A `.npy` file, whose only array has the name ""."""

    def _open(self) -> AbstractContextManager[Any]:
        return nullcontext({"": np.load(self.path, "r")})


class Hdf5Container(_SliceableContainer):
    """An HDF5 file, whose datasets are named by their paths."""

    def _open(self) -> AbstractContextManager[Any]:
        import h5py

        return h5py.File(self.path, "r", locking=False)

    def _list_arrays(self, root: Any) -> Mapping[str, Any]:
        names: list[str] = []
        root.visit(names.append)
        return {name: root[name] for name in names if getattr(root[name], "shape", None)}

    def _get_shape(self, array: Any) -> tuple[int, ...]:
        import h5py

        is_encoded = array.ndim == 1 and h5py.check_vlen_dtype(array.dtype) == np.uint8
        return (*array.shape, *ENCODED) if is_encoded else array.shape


class ZarrContainer(_SliceableContainer):
    """A Zarr array or group."""

    def _open(self) -> AbstractContextManager[Any]:
        import zarr

        root = zarr.open(self.path, mode="r")
        return nullcontext({"": root} if isinstance(root, zarr.Array) else root)

    def _list_arrays(self, root: Any) -> Mapping[str, Any]:
        members = root.items() if isinstance(root, dict) else root.members(max_depth=None)
        return {name: member for name, member in sorted(members) if hasattr(member, "shape")}


class FitsStackContainer(_SliceableContainer):
    """A stack of stamps in one HDU, with its noise, its flags and any table of equal length."""

    def __init__(self, path: Path, exposure: Exposure, bad_bits: int) -> None:
        super().__init__(path)
        self.exposure, self.bad_bits = exposure, bad_bits

    @property
    def identity(self) -> object:
        planes = [plane for plane in self.exposure if isinstance(plane, Plane)]
        return [
            (compute_file_fingerprint(plane.path), plane.hdu_index) for plane in planes
        ], self.bad_bits

    @contextmanager
    def _open(self) -> Iterator[Mapping[str, np.ndarray]]:
        planes = self.exposure._asdict().items()
        yield {name: plane.memory_map() for name, plane in planes if isinstance(plane, Plane)}

    def read_rows(self, name: str, rows: Sequence[int]) -> list[Any]:
        is_shared = self.shapes[name] != self.shapes["science"]  # one map may serve every stamp
        plane = getattr(self.exposure, name)
        stored = [plane.memory_map()] * len(rows) if is_shared else super().read_rows(name, rows)
        images = [plane.encoding.decode(image) for image in stored]
        if name != "science" or not self.bad_bits:
            return images
        flags = (
            np.nan_to_num(flag_image).astype(np.int64)
            for flag_image in self.read_rows("flags", rows)
        )
        return [
            np.where(mask & self.bad_bits, np.nan, image)
            for image, mask in zip(images, flags, strict=True)
        ]

    def load_table(self, row_count: int) -> pd.DataFrame:
        with fits.open(self.path) as hdus:
            has_table = not all(hdu.is_image for hdu in hdus)
        table = read_table(self.path) if has_table else pd.DataFrame()
        return table if len(table) == row_count else pd.DataFrame(index=range(row_count))


class ParquetContainer(Container):
    """Images as nested lists, tensors or encoded pictures. `image.flux` names a struct field."""

    def _open_file(self) -> Any:
        from pyarrow.parquet import ParquetFile

        return ParquetFile(self.path)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        with self._open_file() as file:
            row_count, schema = file.metadata.num_rows, file.schema_arrow
            names = [leaf for field in schema for leaf in _iter_leaf_paths(field.name, field.type)]
            cells: dict[tuple[str, ...], np.ndarray | bytes] = {}
            pending = names
            # A null cell has no shape, so a later row gives it.
            for batch in itertools.islice(file.iter_batches(1), _MAX_LEADING_NULLS):
                cells |= {name: _convert_arrow_cell(batch[name[0]], name[1:]) for name in pending}
                pending = [n for n in pending if _is_empty_list(cells[n])]
                if not pending:
                    break
        return {
            ".".join(name): (row_count, *(ENCODED if isinstance(cell, bytes) else cell.shape))
            for name, cell in cells.items()
        }

    def read_rows(self, name: str, rows: Sequence[int]) -> list[Any]:
        with self._open_file() as file:
            column, *fields = [name] if name in file.schema_arrow.names else name.split(".")
            sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
            starts, cells = np.cumsum([0, *sizes]), []
            for row in rows:
                group = int(np.searchsorted(starts, row, "right")) - 1
                chunk = self._chunks.get(column)
                if chunk is None or chunk[0] != group:
                    chunk = self._chunks[column] = group, file.read_row_group(group, [column])[0]
                cells.append(
                    _convert_arrow_cell(
                        chunk[1].slice(row - starts[group], 1).combine_chunks(), fields
                    )
                )
            return cells

    def load_table(self, row_count: int) -> pd.DataFrame:
        return read_table(self.path)


def _is_empty_list(cell: np.ndarray | bytes) -> bool:
    return not isinstance(cell, bytes) and not cell.size


def _iter_leaf_paths(name: str, arrow_type: Any) -> Iterator[tuple[str, ...]]:
    """Yield the path to each array within a column of `arrow_type`."""
    from pyarrow import types

    while hasattr(arrow_type, "value_type"):
        arrow_type = arrow_type.value_type
    if types.is_struct(arrow_type):
        yield from (
            (name, *leaf)
            for field in arrow_type
            for leaf in _iter_leaf_paths(field.name, field.type)
        )
    else:
        yield (name,)


def _convert_arrow_cell(array: Any, fields: Sequence[str]) -> np.ndarray | bytes:
    """Convert a one-row Arrow `array`, descending through the struct `fields`."""
    from pyarrow import FixedShapeTensorArray, types

    shape, fields = [], list(fields)
    while True:
        if isinstance(array, FixedShapeTensorArray):
            return array.to_numpy_ndarray()[0]
        if hasattr(array, "storage"):
            array = array.storage
        elif types.is_struct(array.type):
            array = array.field(fields.pop(0))
        elif types.is_nested(array.type) and not types.is_map(array.type):
            count, array = len(array), array.flatten()
            shape.append(len(array) // max(count, 1))
        elif types.is_binary(array.type) or types.is_large_binary(array.type):
            return array[0].as_py() or b""
        else:
            values = array.to_numpy(zero_copy_only=False)
            return values.reshape(shape) if values.size == np.prod(shape) else values


CONTAINER_CLASSES: dict[str, type[Container]] = {
    ".npy": NpyContainer,
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), Hdf5Container),
    ".zarr": ZarrContainer,
    ".parquet": ParquetContainer,
}
