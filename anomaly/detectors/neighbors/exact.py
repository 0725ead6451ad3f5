"""Exact blockwise nearest-neighbour search under the L1 or L2 distance."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from anomaly.detectors.neighbors import kernels
from anomaly.detectors.preprocessing import split_into_chunks
from anomaly.parallel import map_in_threads
from anomaly.progress import track_progress

BLOCK_SIZE = 256  # a block of distances stays in the CPU's L2 cache
BLOCKS_PER_TASK = 32
TORCH_BLOCK_VALUES = 2**26


@dataclass(frozen=True)
class SearchSpace:
    """The points to search. Two with `centres` closer than `radius` overlap and are not paired."""

    points: np.ndarray  # (N, D) float32
    power: int  # 1 for the L1 distance, 2 for the Euclidean
    centres: np.ndarray  # (N, any) float64
    radius: float


class NeighborLists(NamedTuple):
    """The neighbours of each query, nearest first, excluding the query itself."""

    rows: np.ndarray  # (n, count) int32
    distances: np.ndarray  # (n, count) float64


def find_nearest_neighbors(
    space: SearchSpace, count: int, device: str, queries: np.ndarray | None = None
) -> NeighborLists:
    """Find the `count` nearest points to each row in `queries`, or to every point if it is None.

    If fewer than `count` points do not overlap a query, the last entry of its list repeats. If all
    points overlap it, overlaps are not excluded for that query.
    """
    query_indices = np.arange(len(space.points)) if queries is None else queries
    if device.startswith("cuda"):
        result = search_with_torch(space, count, query_indices, device)
    else:
        result = search_with_numba(space, count, query_indices, mirror=queries is None)
    rows, distances = (
        sort_by_exact_distance(space, query_indices, result.rows) if space.power == 2 else result
    )
    lengths = (rows >= 0).sum(1, keepdims=True)
    if lengths.min() < count:
        columns = np.minimum(np.arange(count), lengths - 1)
        rows, distances = (np.take_along_axis(array, columns, 1) for array in (rows, distances))
    fully_overlapped = np.flatnonzero(lengths == 0)
    if len(fully_overlapped) and space.radius > 0:
        rows[fully_overlapped], distances[fully_overlapped] = find_nearest_neighbors(
            replace(space, radius=0.0), count, device, query_indices[fully_overlapped]
        )
    return NeighborLists(rows, distances)


def sort_by_exact_distance(
    space: SearchSpace, queries: np.ndarray, rows: np.ndarray
) -> NeighborLists:
    """Sort each query's `rows` by directly summed distances, which have no cancellation error."""

    def compute_distances(chunk: slice) -> np.ndarray:
        query_points = space.points[queries[chunk]]
        return kernels.compute_listed_distances(
            query_points, space.points, rows[chunk], space.power
        )

    distances = np.concatenate(
        map_in_threads(compute_distances, split_into_chunks(len(rows), space.points.shape[1]))
    )
    order = np.argsort(distances, axis=1, kind="stable")
    return NeighborLists(
        np.take_along_axis(rows, order, 1), np.take_along_axis(distances, order, 1)
    )


def search_with_numba(
    space: SearchSpace, count: int, queries: np.ndarray, mirror: bool
) -> NeighborLists:
    """Find nearest neighbours on the CPU. Lists are padded with −1; L2 distances are squared.

    Set `mirror` if `queries` lists all points: each block then also serves as its transpose.
    """
    points, origin = space.points, _choose_origin(space.points)
    rows = np.full((len(queries), count), -1, np.int32)
    distances = np.full(rows.shape, np.inf)
    locks = {start: Lock() for start in range(0, len(queries), BLOCK_SIZE)}

    def generate_tasks() -> Iterator[tuple[int, range]]:
        """Yield short runs of blocks, so that even a few queries use every core."""
        for start in locks:
            block_starts = range(start if mirror else 0, len(points), BLOCK_SIZE)
            for offset in range(0, len(block_starts), BLOCKS_PER_TASK):
                yield start, block_starts[offset : offset + BLOCKS_PER_TASK]

    def run_task(task: tuple[int, range]) -> None:
        start, block_starts = task
        query_slice = slice(start, start + BLOCK_SIZE)
        left = points[queries[query_slice]]
        left = kernels.augment_points(left, origin, True) if space.power == 2 else left
        for block_start in block_starts:
            point_slice = slice(block_start, block_start + BLOCK_SIZE)
            if space.power == 2:
                block = left @ kernels.augment_points(points[point_slice], origin, False).T
            else:
                block = kernels.compute_l1_block(left, points[point_slice])
            merge_arguments = block, queries[query_slice], block_start, space.centres, space.radius
            with locks[start]:
                kernels.merge_block_rows(
                    *merge_arguments, rows[query_slice], distances[query_slice]
                )
            if mirror and block_start != start:
                with locks[block_start]:
                    kernels.merge_block_columns(
                        *merge_arguments, rows[point_slice], distances[point_slice]
                    )
        progress_bar.update(len(block_starts))

    tasks = list(generate_tasks())
    with (
        _create_progress_bar(sum(len(block_starts) for _, block_starts in tasks)) as progress_bar,
        threadpool_limits(1, "blas"),
    ):
        map_in_threads(run_task, tasks)
    return NeighborLists(rows, distances)


def search_with_torch(
    space: SearchSpace, count: int, queries: np.ndarray, device: str
) -> NeighborLists:
    """Compute the result of `search_with_numba` on a torch device, with the same tie-breaking."""
    points = torch.tensor(space.points, device=device)
    centres = torch.tensor(space.centres, device=device)
    if space.power == 2:
        points = points.double().sub_(torch.tensor(_choose_origin(space.points), device=device))
        squared_norms = torch.einsum("nd,nd->n", points, points)
    rows, distances = [], []
    batches = torch.tensor(queries, device=device).split(max(1, TORCH_BLOCK_VALUES // len(points)))
    with _create_progress_bar(len(batches)) as progress_bar:
        for query_indices in batches:
            if space.power == 2:
                block = torch.addmm(squared_norms, points[query_indices], points.T, alpha=-2)
                block += squared_norms[query_indices, None]
            else:
                block = torch.cdist(points[query_indices], points, p=1)
            if space.radius > 0:
                offsets = ((axis[query_indices, None] - axis).square_() for axis in centres.T)
                block.masked_fill_(sum(offsets) < space.radius**2, torch.inf)  # type: ignore[arg-type]
            block.scatter_(1, query_indices[:, None], torch.inf)
            columns = _select_smallest_columns(block, count)
            nearest_distances = block.gather(1, columns)
            rows.append(columns.masked_fill(nearest_distances.isinf(), -1).int().cpu().numpy())
            distances.append(nearest_distances.double().cpu().numpy())
            progress_bar.update()
    return NeighborLists(np.concatenate(rows), np.concatenate(distances))


def _select_smallest_columns(block: torch.Tensor, count: int) -> torch.Tensor:
    """Return the columns of each row's `count` smallest values. Unlike `topk`, ties are stable."""
    kth_value = block.topk(count, largest=False).values[:, -1:]
    below, tied = block < kth_value, block == kth_value
    remaining_count = count - below.sum(1, keepdim=True)
    columns = (below | (tied & (tied.cumsum(1, dtype=torch.int32) <= remaining_count))).nonzero()
    columns = columns[:, 1].view(-1, count)
    return columns.gather(1, block.gather(1, columns).argsort(dim=1, stable=True))


def _choose_origin(points: np.ndarray) -> np.ndarray:
    """Return an origin among `points`, about which |x|² + |y|² − 2x·y loses little precision."""
    return np.median(points[:: max(1, len(points) // 64)], axis=0).astype(np.float64)


def _create_progress_bar(block_count: int) -> tqdm:
    return track_progress(None, "Neighbours", total=block_count, unit="block", leave=False)
