"""Positions for labels whose only key is a catalogue row number, such as `row12`."""

from pathlib import Path

import pandas as pd

from anomaly.errors import InputError
from anomaly.geometry import POSITION_COLUMNS
from anomaly.io.tables.labels import parse_label_positions
from anomaly.pipeline.run import Run


def is_row_id(ids: pd.Series) -> pd.Series:
    """Return a mask of the `ids` that are catalogue row numbers."""
    return ids.astype(str).str.fullmatch(r"row\d+")


def add_run_positions(cells: pd.DataFrame, labels_path: Path) -> pd.DataFrame:
    """Give each label that has a row id and no position the position of that id in its run.

    A row id denotes another object once the catalogue is reordered. The ids in a run's own
    `labels.csv` refer to that run, whose scores record their positions. The ids in any other file
    can only refer to the current catalogue.

    Args:
        cells: The labels as text, with `id` and `POSITION_COLUMNS`.
        labels_path: The file that they were read from.

    Returns:
        A copy of `cells` with those positions, or `cells` itself if there are none to add.
    """
    if labels_path.name != "labels.csv" or not (has_row_id := is_row_id(cells["id"])).any():
        return cells
    ids = cells["id"][has_row_id & parse_label_positions(cells, labels_path)["ra"].isna()]
    if ids.empty:
        return cells
    try:
        scores = Run(labels_path.parent).scores
    except InputError:  # the directory contains no finished detection
        return cells
    positions = scores.set_index("id")[POSITION_COLUMNS].reindex(ids).set_axis(ids.index).dropna()
    if positions.empty:
        return cells
    cells = cells.copy()
    cells.loc[positions.index, POSITION_COLUMNS] = positions.map(str)
    return cells
