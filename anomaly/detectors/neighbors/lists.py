"""Cached neighbour lists of a feature table, shared by all jobs of a sweep."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from anomaly.detectors.base import Arrays, Workspace
from anomaly.detectors.neighbors.approximate import (
    argsort_by_projection,
    find_approximate_neighbors,
)
from anomaly.detectors.neighbors.emd import compute_emd_points
from anomaly.detectors.neighbors.exact import NeighborLists, SearchSpace, find_nearest_neighbors
from anomaly.detectors.neighbors.pruning import find_pruned_neighbors
from anomaly.detectors.preprocessing import argsort_by_content, get_feature_values
from anomaly.samples import FeatureTable

log = logging.getLogger(__name__)

MIN_LIST_LENGTH = 64
REPORTED_NEIGHBOR_COUNT = 5


@dataclass(frozen=True)
class Metric:
    """The settings that define the distance between two samples."""

    pca: float | None = None
    exclude_overlaps: bool = True
    emd_weights: str | None = None  # "entropy" or "inverse"; None for the Euclidean distance


def round_up_list_length(min_length: int, max_length: int) -> int:
    """Round `min_length` up to 64, 256, …, so that one cached list serves many settings."""
    length = MIN_LIST_LENGTH
    while length < min_length:
        length *= 4
    return min(length, max_length)


def get_exact_neighbors(
    table: FeatureTable, workspace: Workspace, metric: Metric, min_length: int
) -> NeighborLists:
    """Compute or load at least `min_length` exact nearest neighbours of each sample."""
    length = round_up_list_length(min_length, len(table) - 1)

    def compute_lists() -> Arrays:
        space, order = _create_search_space(table, workspace, metric)
        return _restore_table_order(find_nearest_neighbors(space, length, workspace.device), order)

    arrays = workspace.get_or_compute("neighbors", (metric, length), compute_lists)
    return NeighborLists(np.asarray(arrays["rows"]), np.asarray(arrays["distances"]))


def get_pruned_neighbors(
    table: FeatureTable, workspace: Workspace, metric: Metric, rank: int, top: int
) -> tuple[NeighborLists, np.ndarray]:
    """Compute or load neighbour lists that are exact for at least the `top` most isolated samples.

    Returns:
        The lists, and an (N,) mask of those whose distances are only upper bounds.
    """
    length = min(max(rank, REPORTED_NEIGHBOR_COUNT), len(table) - 1)

    def compute_lists() -> Arrays:
        space, order = _create_search_space(table, workspace, metric)
        neighbor_lists, is_bound = find_pruned_neighbors(space, length, rank, top, workspace.device)
        return _restore_table_order(neighbor_lists, order) | {
            "is_bound": is_bound[np.argsort(order)]
        }

    arrays = workspace.get_or_compute("neighbors", (metric, "top", rank, top), compute_lists)
    return NeighborLists(arrays["rows"], arrays["distances"]), np.array(arrays["is_bound"])


def get_approximate_neighbors(
    table: FeatureTable, workspace: Workspace, metric: Metric, rank: int, exact_up_to: int
) -> NeighborLists:
    """Compute or load short lists, which are approximate for more than `exact_up_to` samples."""
    length, is_exact = (
        min(max(rank, REPORTED_NEIGHBOR_COUNT), len(table) - 1),
        len(table) <= exact_up_to,
    )

    def compute_lists() -> Arrays:
        space, order = _create_search_space(
            table, workspace, metric, argsort_by_content if is_exact else argsort_by_projection
        )
        if is_exact:
            return _restore_table_order(
                find_nearest_neighbors(space, length, workspace.device), order
            )
        return _restore_table_order(
            find_approximate_neighbors(space, length, rank, workspace.device), order
        )

    arrays = workspace.get_or_compute("neighbors", (metric, "quick", rank, is_exact), compute_lists)
    return NeighborLists(np.asarray(arrays["rows"]), np.asarray(arrays["distances"]))


def select_reported_neighbors(neighbor_lists: NeighborLists) -> np.ndarray:
    """Return the first row indices of each list, with −1 in place of repeated padding entries."""
    rows = np.array(neighbor_lists.rows[:, :REPORTED_NEIGHBOR_COUNT], np.int64)
    rows[:, 1:][rows[:, 1:] == rows[:, :-1]] = -1
    return rows


def _create_search_space(
    table: FeatureTable,
    workspace: Workspace,
    metric: Metric,
    argsort_rows: Callable[..., np.ndarray] = argsort_by_content,
) -> tuple[SearchSpace, np.ndarray]:
    """Return the search space, with its points sorted by content, and that row order."""
    log.info("Finding the neighbours of %s samples on %s", f"{len(table):,}", workspace.device)
    values = get_feature_values(table, workspace, metric.pca)
    centres, radius = np.zeros((len(table), 0)), 0.0
    if metric.exclude_overlaps and table.footprints is not None:
        centres, radius = table.footprints.centres, float(table.footprints.radius)
    order = argsort_rows(values, centres)
    if metric.emd_weights is None or table.groups is None:
        return SearchSpace(values[order], 2, centres[order], radius), order
    points = compute_emd_points(
        values, table.groups, order, inverse=metric.emd_weights == "inverse"
    )
    return SearchSpace(points, 1, centres[order], radius), order


def _restore_table_order(neighbor_lists: NeighborLists, order: np.ndarray) -> Arrays:
    """Undo `order`. The arrays are column-major because most settings read only a few columns."""
    rows, distances = (np.empty_like(array, order="F") for array in neighbor_lists)
    for column in range(rows.shape[1]):
        rows[order, column] = order[neighbor_lists.rows[:, column]]
        distances[order, column] = neighbor_lists.distances[:, column]
    return {"rows": rows, "distances": distances}
