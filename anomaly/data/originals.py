"""Access to the unscaled pixels of the input files, for follow-up exports."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from astropy.wcs import WCS
    from mocpy import MOC


@dataclass(frozen=True)
class OriginalImage:
    """A cutout of one band, or of its weights, with the values stored in the input file."""

    name: str
    pixels: np.ndarray  # (height, width), row 0 at the bottom
    wcs: "WCS | None" = None
    keywords: Mapping[str, object] = field(default_factory=dict)  # for a FITS header


class Originals:
    """Provides cutouts and regions for export. The base class has none, so only tables export."""

    @property
    def user_columns(self) -> set[str]:
        """The columns of `samples` that come from the user's tables, so have no known meaning."""
        return set()

    def iter_images(
        self, candidates: pd.DataFrame, side_deg: float | None
    ) -> Iterator[tuple[int, OriginalImage]]:
        """Yield a (row index, cutout) pair for each image of each candidate.

        Args:
            candidates: The table of candidates.
            side_deg: The width of a cutout. None selects the data's default.
        """
        yield from ()

    def compute_radii_deg(self, candidates: pd.DataFrame) -> np.ndarray | None:
        """Return the radius of a circle around each candidate, or None if sizes are unknown."""
        return None

    def compute_searched_area(self) -> "MOC | None":
        """Return the searched area as a multi-order coverage map, or None without positions."""
        return None
