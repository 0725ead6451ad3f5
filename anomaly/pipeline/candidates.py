"""The score table, and the selection of distinct candidates from it."""

import numpy as np
import pandas as pd

from anomaly.data import SampleData
from anomaly.detectors.base import Detection
from anomaly.errors import InputError
from anomaly.geometry import POSITION_COLUMNS, select_distinct_vectors
from anomaly.samples import FeatureTable, Footprints

LEADING_COLUMNS = ["id", *POSITION_COLUMNS, "score", "flagged"]


def build_score_table(data: SampleData, table: FeatureTable, detection: Detection) -> pd.DataFrame:
    """Return a row per sample: `LEADING_COLUMNS`, the data's columns, then the statistics.

    A column of the data whose name is taken gets the suffix `_input`.
    """
    samples = data.samples
    added_columns = {str(name): stat for name, stat in table.stats.items() if stat.ndim == 1}
    added_columns |= {**detection.columns, "score": detection.score, "flagged": detection.flagged}
    input_columns = samples.rename(columns={name: f"{name}_input" for name in added_columns})
    scores = pd.concat([input_columns, pd.DataFrame(added_columns, index=samples.index)], axis=1)
    return scores[LEADING_COLUMNS + [name for name in scores if name not in LEADING_COLUMNS]]


def get_artefact_mask(table: pd.DataFrame) -> np.ndarray:
    """Return whether each row of `table` is a likely artefact."""
    return np.array(table["artefact"] != "" if "artefact" in table else np.zeros(len(table), bool))


def rank_rows(scores: pd.DataFrame) -> np.ndarray:
    """Return the row indices of `scores`, best first, with likely artefacts last.

    Patches in which a filter found no peak are omitted.

    Raises:
        InputError: If no patch has a peak.
    """
    order = np.lexsort((-scores["score"].to_numpy(), get_artefact_mask(scores)))
    if "peak_x" in scores and "significance" in scores:
        order = order[scores["significance"].to_numpy()[order] > 0]
    if not len(order):
        raise InputError(
            "No peak lies clear of the missing pixels. "
            "Fill the maps' small holes, or lower data.smooth_deg."
        )
    return order


def locate_hits(data: SampleData, scores: pd.DataFrame) -> tuple[pd.DataFrame, Footprints]:
    """Return each sample's position, at its peak if any, and the footprints that merge them.

    Args:
        data: The data module, whose coverage converts peak pixels to positions.
        scores: A row for each sample, with `POSITION_COLUMNS` and optionally `peak_x` and `peak_y`.
    """
    positions, at_peaks = None, "peak_x" in scores
    if at_peaks:
        positions = data.coverage.compute_peak_positions(
            scores["peak_x"].to_numpy(), scores["peak_y"].to_numpy()
        )
    positions = scores[POSITION_COLUMNS] if positions is None else positions
    return positions, data.coverage.compute_hit_footprints(positions, at_peaks=at_peaks)


def select_candidates(data: SampleData, scores: pd.DataFrame, top: int | None) -> pd.DataFrame:
    """Return the `top` distinct objects, at their peaks if any, indexed by row in `scores`.

    Args:
        data: The data module, whose coverage defines which samples show the same object.
        scores: A row for each sample.
        top: The maximum number of candidates, or None for no limit.

    Returns:
        The selected rows, best first, with a `rank` column that starts at 1.
    """
    positions, hits = locate_hits(data, scores)
    order = rank_rows(scores)
    rows = order[select_distinct_vectors(hits.centres[order], hits.radius, top)]
    candidates = scores.iloc[rows].assign(**positions.iloc[rows])
    candidates.insert(0, "rank", np.arange(1, len(rows) + 1))
    return candidates


def format_neighbor_ids(data: SampleData, neighbors: np.ndarray) -> list[str]:
    """Return the ids of each row of the (N, n) indices `neighbors`, joined by "|". Skip -1."""
    ids = data.samples["id"].iloc[neighbors.ravel()].to_numpy().reshape(neighbors.shape)
    return ["|".join(row_ids[rows >= 0]) for row_ids, rows in zip(ids, neighbors, strict=True)]
