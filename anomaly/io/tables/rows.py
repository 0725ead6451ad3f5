"""Row selection that preserves integer values."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


def take_rows(table: pd.DataFrame, indices: ArrayLike) -> pd.DataFrame:
    """Return the rows of `table` at `indices`, with a blank row for each -1.

    By default pandas converts an integer column with a blank to floats, which cannot hold the 19
    digits of an SDSS or Gaia id.
    """
    table = table.reset_index(drop=True)
    if (np.asarray(indices) < 0).any():
        exact_columns = table.select_dtypes(["integer", "bool"])
        table[exact_columns.columns] = exact_columns.convert_dtypes()
    return table.reindex(indices).reset_index(drop=True)
