"""Creation of memory-mapped arrays."""

import math
import tempfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

_BLOCK_BYTES = 1 << 26


def create_memmap(path: Path, dtype: DTypeLike, shape: tuple[int, ...]) -> np.ndarray:
    """Create and map a zero-filled `.npy` file at `path`.

    The zeros are written first, so that a full disk raises `OSError` instead of a later SIGBUS.

    Args:
        path: The file to create or overwrite.
        dtype: The element type.
        shape: The array's shape.

    Returns:
        A writable array that is backed by the file.
    """
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    with path.open("r+b") as file:
        file.seek(array.offset)
        _write_zeros(file, array.nbytes)
    return np.asarray(array)


def create_temporary_memmap(
    directory: Path, dtype: DTypeLike, shape: tuple[int, ...]
) -> np.ndarray:
    """Map a zero-filled, unnamed file in `directory`, which is deleted with the array.

    Args:
        directory: An existing directory on the file system that will hold the data.
        dtype: The element type.
        shape: The array's shape.

    Returns:
        A writable array that is backed by the file.
    """
    with tempfile.TemporaryFile(dir=directory) as file:
        _write_zeros(file, max(1, math.prod(shape) * np.dtype(dtype).itemsize))
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))


def _write_zeros(file: IO[bytes], byte_count: int) -> None:
    for start in range(0, byte_count, _BLOCK_BYTES):
        file.write(bytes(min(_BLOCK_BYTES, byte_count - start)))
    file.flush()
