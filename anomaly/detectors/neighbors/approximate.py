"""Approximate nearest neighbours under the Euclidean distance, in nearly linear time.

Each of several random projection trees (Dasgupta and Freund 2008) partitions the points into
leaves, within which all pairs are compared. This misses some neighbours, especially those of
isolated points, so the most isolated points are then searched exactly.
"""

from itertools import pairwise

import numpy as np
from threadpoolctl import threadpool_limits

from anomaly.detectors.neighbors import kernels
from anomaly.detectors.neighbors.exact import (
    NeighborLists,
    SearchSpace,
    find_nearest_neighbors,
    sort_by_exact_distance,
)
from anomaly.parallel import map_in_threads
from anomaly.progress import track_progress

TREE_COUNT, LEAF_SIZE = 8, 512
EXACT_QUERY_COUNT = 4096
_SPLIT_SAMPLE_SIZE = 32  # the number of points from which a node's split direction is estimated


def find_approximate_neighbors(
    space: SearchSpace, count: int, rank: int, device: str
) -> NeighborLists:
    """Find `count` approximate neighbours of each point. Each distance is an upper bound.

    The lists of the points with the largest distance to their `rank`-th neighbour are exact.
    """
    rows = np.full((len(space.points), count), -1, np.int32)
    squared_distances = np.full(rows.shape, np.inf, np.float32)

    def search_leaf(members: np.ndarray) -> None:
        points = space.points[members]
        left, right = (
            kernels.augment_points(points, points[0].astype(float), as_query).astype(np.float32)
            for as_query in (True, False)
        )
        kernels.merge_leaf_block(
            left @ right.T, members, space.centres, space.radius, rows, squared_distances
        )

    with threadpool_limits(1, "blas"):
        for tree in track_progress(range(TREE_COUNT), "Neighbours", leave=False):
            map_in_threads(
                search_leaf,
                _partition_into_leaves(space.points, np.random.default_rng(tree), count),
            )
    rows, distances = sort_by_exact_distance(space, np.arange(len(rows)), rows)
    is_incomplete = np.isinf(distances[:, -1])  # excluding overlaps can leave too few neighbours
    isolated = np.argsort(-np.where(is_incomplete, np.inf, distances[:, rank - 1]), kind="stable")
    isolated = isolated[: is_incomplete.sum() + EXACT_QUERY_COUNT]
    rows[isolated], distances[isolated] = find_nearest_neighbors(space, count, device, isolated)
    return NeighborLists(rows, distances)


def argsort_by_projection(values: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return a row order that depends only on content. It is faster than `argsort_by_content`."""
    rng, rows = np.random.default_rng(0), np.arange(len(values))
    projections = kernels.project_rows(values, rows, rng.random(values.shape[1]))
    return np.argsort(projections + 1e-9 * np.nan_to_num(centres).sum(axis=1))


def _partition_into_leaves(
    points: np.ndarray, rng: np.random.Generator, count: int
) -> list[np.ndarray]:
    """Split `points` recursively along high-variance directions. Return each leaf's indices."""
    order = np.arange(len(points), dtype=np.int32)
    leaf_count = -(-len(points) // max(LEAF_SIZE, 4 * count))
    edges = np.linspace(0, len(points), leaf_count + 1).astype(int).tolist()
    pending_nodes = [(0, leaf_count)]
    while pending_nodes:
        low, high = pending_nodes.pop()
        if high - low > 1:
            members, middle = order[edges[low] : edges[high]], (low + high) // 2
            sample = points[members[rng.integers(len(members), size=_SPLIT_SAMPLE_SIZE)]]
            sample -= sample.mean(axis=0)
            projections = kernels.project_rows(points, members, (sample @ sample[0]) @ sample)
            members[:] = members[np.argpartition(projections, edges[middle] - edges[low])]
            pending_nodes += (low, middle), (middle, high)
    return [order[start:stop] for start, stop in pairwise(edges)]
