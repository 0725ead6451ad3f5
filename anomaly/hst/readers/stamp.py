"""A decoded stamp, as files and array stores both provide it."""

from typing import NamedTuple

import numpy as np


class Stamp(NamedTuple):
    """A stamp at its original size, with NaN where a band has no data."""

    pixels: np.ndarray  # (bands, height, width) float32
    bands: tuple[str, ...]
    is_linear: bool  # true for counts, false for a picture in [0, 1]
