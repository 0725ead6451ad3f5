"""The position of each sample's object, in its image and on the sky."""

from functools import cached_property

import numpy as np
import pandas as pd

from anomaly.data.tiled import TiledData
from anomaly.geometry import format_galactic_name
from anomaly.pipeline.candidates import locate_hits
from anomaly.pipeline.run import Run


class ObjectLocator:
    """Locate the object that a sample shows, which in a sky patch is off-centre.

    Each `row` argument is an index into `run.scores`.
    """

    def __init__(self, run: Run) -> None:
        self._scores, self._data = run.scores, run.search.data
        self._has_peaks = "peak_x" in run.scores

    @property
    def has_markers(self) -> bool:
        """Whether `get_marker` returns a position."""
        return self._has_peaks or isinstance(self._data, TiledData)

    def get_marker(self, row: int) -> tuple[float, float] | None:
        """Return the object's x and y, as fractions of the image size from its top left corner.

        Returns None if the model scores the image as a whole.
        """
        if not self._has_peaks:
            return (0.5, 0.5) if self.has_markers else None  # TiledData centres each image
        x, y = (
            (float(self._scores[column].iloc[row]) + 0.5) / self._data.layout.side
            for column in ("peak_x", "peak_y")
        )
        return None if np.isnan(x) else (x, 1 - y)

    def get_position(self, row: int) -> dict[str, float]:
        """Return the object's `ra`, `dec`, `glon` and `glat` in degrees, or NaN if unknown."""
        return {str(name): value for name, value in self._positions.iloc[row].items()}

    def get_peak_name(self, row: int) -> str | None:
        """Return the Galactic name of a sky patch's peak, or None for any other sample.

        A patch's id encodes the patch centre, so it does not identify the object.
        """
        presentation = self._data.presentation
        if not (self._has_peaks and presentation.as_map and presentation.pixel_deg):
            return None
        position = self.get_position(row)
        return format_galactic_name(position["glon"], position["glat"], presentation.pixel_deg)

    @cached_property
    def _positions(self) -> pd.DataFrame:
        return locate_hits(self._data, self._scores)[0]
