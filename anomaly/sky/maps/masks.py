"""Reads HEALPix masks, such as UT78."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from anomaly.errors import InputError
from anomaly.io.files import compute_file_fingerprint
from anomaly.sky.maps.reader import read_map_header, read_values


def read_mask(path: Path, frame: str, threshold: float = 0.5) -> np.ndarray:
    """Return a RING map that is true where the mask's weight is at most `threshold`.

    Args:
        path: A mask of any Nside and ordering, in which 1 keeps a pixel.
        frame: The mask's frame, from `MapSet.resolve_mask_frame`.
        threshold: The highest weight of a masked pixel.

    Raises:
        InputError: The file is not a mask.
    """
    return _read_mask(path, frame, threshold, compute_file_fingerprint(path))


@lru_cache(maxsize=1)  # a report reads the same mask several times
def _read_mask(path: Path, frame: str, threshold: float, _fingerprint: object) -> np.ndarray:
    file = read_map_header(path, frame=frame)
    values = read_values(file)
    if ((values < -0.01) | (values > 1.01)).any() or not (values > 0.5).any():
        raise InputError(
            f"{path} is not a mask: it must contain 1 to keep a pixel and 0 to mask it."
        )
    return ~(values > threshold)
