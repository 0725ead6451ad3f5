"""Source injection and null simulations: copies of the data with a known ground truth."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from anomaly.errors import InputError


class Injector[Data](ABC):
    """Creates modified copies of a data module of type `Data`, in the cache or in memory.

    The input files are never written.
    """

    @abstractmethod
    def inject_sources(self, strengths: Sequence[float], seed: int) -> tuple[Data, pd.DataFrame]:
        """Inject synthetic sources into a copy of the data.

        Args:
            strengths: The peak amplitudes, in units of the local noise.
            seed: The seed of the random draws.

        Returns:
            The copy, and a table of each source's `ra`, `dec`, `kind` and `strength`.
        """

    def create_null_simulation(self, seed: int) -> Data | None:
        """Return anomaly-free data with the same statistics, or None if that is unsupported."""
        return None

    def load_null_simulation(self, location: Path) -> Data:
        """Load the user's null simulation from `location`, with this data's preprocessing.

        Raises:
            InputError: If this type of data does not support simulated maps.
        """
        raise InputError(f"null_maps={location}: only HEALPix data takes simulated maps.")
