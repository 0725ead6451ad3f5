"""Conversion of the `neighbors` column of candidates.csv to row indices."""

import pandas as pd


def parse_neighbor_rows(candidates: pd.DataFrame, ids: pd.Index) -> dict[int, list[int]]:
    """Map each candidate's row to the rows that its `neighbors` cell names, nearest first.

    Args:
        candidates: The run's candidates, indexed by row. The column may be absent.
        ids: The id of each row of the run.
    """
    if "neighbors" not in candidates:
        return {}
    cells = candidates["neighbors"].dropna().astype(str)
    return {row: _parse_cell(cell, ids) for row, cell in cells.items() if cell}


def _parse_cell(cell: str, ids: pd.Index) -> list[int]:
    """Return the rows of the ids that `cell` joins with "|". An id may itself contain "|"."""
    rows, tokens = [], []
    for token in cell.split("|"):
        tokens.append(token)
        if (sample_id := "|".join(tokens)) in ids:
            rows.append(ids.get_loc(sample_id))
            tokens = []
    return rows
