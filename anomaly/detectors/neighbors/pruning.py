"""A pruned search for the exact largest R-th neighbour distances.

The distance to the R-th nearest point of a subset is an upper bound on the distance to the R-th
nearest of all points. Neighbours in a few principal components give a tight bound cheaply. Samples
are then searched exactly, in descending order of their bounds, until no remaining bound reaches the
scores that must be exact.
"""

import logging
from dataclasses import replace

import numpy as np

from anomaly.detectors.neighbors.exact import (
    BLOCK_SIZE,
    NeighborLists,
    SearchSpace,
    find_nearest_neighbors,
    sort_by_exact_distance,
)
from anomaly.detectors.preprocessing import fit_pca, project_onto_axes

log = logging.getLogger(__name__)

PCA_COMPONENT_COUNT = 32
PCA_SAMPLE_SIZE = 1024
EXTRA_CANDIDATE_COUNT = 32
RELATIVE_TOLERANCE = 1e-4  # the exact search sums in float32


def find_pruned_neighbors(
    space: SearchSpace, count: int, rank: int, top: int, device: str
) -> tuple[NeighborLists, np.ndarray]:
    """Find `count` neighbours of each point, and a mask of the lists that are only upper bounds.

    The `top` largest distances to the `rank`-th neighbour are exact, and exceed every bound.
    """
    rows, distances = _find_candidate_neighbors(space, count, device)
    score = distances[:, rank - 1]  # a view, so it reflects updates to `distances`
    is_bound = np.ones(len(rows), bool)
    pending, cutoff = np.argsort(-score, kind="stable"), -np.inf
    batch_size = max(top, BLOCK_SIZE)
    while len(pending) and score[pending[0]] * (1 + RELATIVE_TOLERANCE) > cutoff:
        batch, pending, batch_size = pending[:batch_size], pending[batch_size:], BLOCK_SIZE
        rows[batch], distances[batch] = find_nearest_neighbors(space, count, device, batch)
        is_bound[batch] = False
        cutoff = np.sort(score[~is_bound])[-top]
    log.info("Searched %d of %d samples in full", (~is_bound).sum(), len(rows))
    return NeighborLists(rows, distances), is_bound


def _find_candidate_neighbors(space: SearchSpace, count: int, device: str) -> NeighborLists:
    """Find `count` neighbours in a PCA subspace, with their distances in the full `space`."""
    sample_count = len(space.points)
    fit_rows = np.arange(0, sample_count, max(1, sample_count // PCA_SAMPLE_SIZE))
    mean, _, axes = fit_pca(space.points, fit_rows)
    reduced_space = replace(
        space, points=project_onto_axes(space.points, mean, axes[:, :PCA_COMPONENT_COUNT]), power=2
    )
    candidates = find_nearest_neighbors(
        reduced_space, min(count + EXTRA_CANDIDATE_COUNT, sample_count - 1), device
    ).rows
    rows, distances = sort_by_exact_distance(space, np.arange(sample_count), candidates)
    # An incomplete list repeats an entry, which must not count twice. Force an exact search.
    if candidates.shape[1] > 1:
        distances[candidates[:, -1] == candidates[:, -2]] = np.inf
    return NeighborLists(rows[:, :count].copy(), distances[:, :count].copy())
