"""Numba kernels for the neighbour search on the CPU."""

import numpy as np

from anomaly.parallel import compile_kernel

# These fastmath flags let sums be reordered and vectorised, but preserve infinities.
REASSOCIATE_FLAGS = {"reassoc", "contract", "nsz"}


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def compute_l1_block(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the (m, n) L1 distances between float32 rows, in 4 × 4 tiles that share loads."""
    m, n = len(left), len(right)
    block = np.empty((m + 3, n + 3), np.float32)
    for i in range(0, m, 16):  # 16 rows of `left` stay in the cache while `right` streams past
        for j in range(0, n, 4):
            for k in range(i, min(i + 16, m), 4):
                _fill_l1_tile(left, right, k, j, block)
    return block[:m, :n].copy()


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def _fill_l1_tile(left: np.ndarray, right: np.ndarray, i: int, j: int, block: np.ndarray) -> None:
    """Fill the 4 × 4 tile of `block` that starts at row `i` and column `j`."""
    m, n = len(left) - 1, len(right) - 1
    a, b, c, d = left[i], left[min(i + 1, m)], left[min(i + 2, m)], left[min(i + 3, m)]
    w, x, y, z = right[j], right[min(j + 1, n)], right[min(j + 2, n)], right[min(j + 3, n)]
    aw = ax = ay = az = bw = bx = by = bz = cw = cx = cy = cz = dw = dx = dy = dz = np.float32(0)
    for k in range(len(a)):
        aw, ax = aw + abs(a[k] - w[k]), ax + abs(a[k] - x[k])
        ay, az = ay + abs(a[k] - y[k]), az + abs(a[k] - z[k])
        bw, bx = bw + abs(b[k] - w[k]), bx + abs(b[k] - x[k])
        by, bz = by + abs(b[k] - y[k]), bz + abs(b[k] - z[k])
        cw, cx = cw + abs(c[k] - w[k]), cx + abs(c[k] - x[k])
        cy, cz = cy + abs(c[k] - y[k]), cz + abs(c[k] - z[k])
        dw, dx = dw + abs(d[k] - w[k]), dx + abs(d[k] - x[k])
        dy, dz = dy + abs(d[k] - y[k]), dz + abs(d[k] - z[k])
    for index, total in enumerate((aw, ax, ay, az, bw, bx, by, bz, cw, cx, cy, cz, dw, dx, dy, dz)):
        block[i + index // 4, j + index % 4] = total


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def augment_points(points: np.ndarray, origin: np.ndarray, as_query: bool) -> np.ndarray:
    """Map points to (−2x, |x|², 1) or (y, 1, |y|²), whose dot product is the squared distance."""
    rows = np.ones((len(points), points.shape[1] + 2))
    scale = -2.0 if as_query else 1.0
    for i in range(len(points)):
        squared_norm = 0.0
        for k in range(points.shape[1]):
            offset = points[i, k] - origin[k]
            rows[i, k] = scale * offset
            squared_norm += offset * offset
        rows[i, -2 if as_query else -1] = squared_norm
    return rows


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def compute_listed_distances(
    queries: np.ndarray, points: np.ndarray, rows: np.ndarray, power: int
) -> np.ndarray:
    """Return float64 L1 or L2 distances from each query to its `rows`; infinity for row −1."""
    distances = np.full(rows.shape, np.inf)
    for i in range(len(rows)):
        for rank in range(rows.shape[1]):
            if rows[i, rank] >= 0:
                query, point, total = queries[i], points[rows[i, rank]], 0.0
                for k in range(len(query)):
                    offset = np.float64(query[k]) - np.float64(point[k])
                    total += abs(offset) if power == 1 else offset * offset
                distances[i, rank] = total if power == 1 else np.sqrt(total)
    return distances


@compile_kernel
def merge_block_rows(
    block: np.ndarray,
    queries: np.ndarray,
    block_start: int,
    centres: np.ndarray,
    radius: float,
    rows: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Merge `block[i, j]`, the distance from `queries[i]` to `block_start + j`, into list i."""
    for i in range(len(queries)):
        max_distance, candidate_count = distances[i, -1], 0
        for j in range(block.shape[1]):  # a vectorised pre-check, which usually counts 0
            candidate_count += block[i, j] <= max_distance
        for j in range(block.shape[1] if candidate_count else 0):
            if block[i, j] <= max_distance and _is_allowed_pair(
                queries[i], block_start + j, centres, radius
            ):
                _insert_neighbor(rows, distances, i, block_start + j, block[i, j])
                max_distance = distances[i, -1]


@compile_kernel
def merge_block_columns(
    block: np.ndarray,
    queries: np.ndarray,
    block_start: int,
    centres: np.ndarray,
    radius: float,
    rows: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Merge `block[i, j]` into sorted list j, which belongs to point `block_start + j`."""
    max_distance = distances[:, -1].copy()
    for i in range(len(queries)):
        candidate_count = 0
        for j in range(len(max_distance)):
            candidate_count += block[i, j] <= max_distance[j]
        for j in range(len(max_distance) if candidate_count else 0):
            if block[i, j] <= max_distance[j] and _is_allowed_pair(
                queries[i], block_start + j, centres, radius
            ):
                _insert_neighbor(rows, distances, j, queries[i], block[i, j])
                max_distance[j] = distances[j, -1]


@compile_kernel
def merge_leaf_block(
    block: np.ndarray,
    members: np.ndarray,
    centres: np.ndarray,
    radius: float,
    rows: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Merge `block[i, j]` into the sorted list of `members[i]`, skipping duplicate entries."""
    for i in range(len(members)):
        query = members[i]
        max_distance = distances[query, -1]
        for j in range(len(members)):
            if block[i, j] < max_distance:
                is_listed = 0
                for rank in range(rows.shape[1]):
                    is_listed += rows[query, rank] == members[j]
                if not is_listed and _is_allowed_pair(query, members[j], centres, radius):
                    _insert_neighbor(rows, distances, query, members[j], block[i, j])
                    max_distance = distances[query, -1]


@compile_kernel(fastmath=REASSOCIATE_FLAGS)
def project_rows(points: np.ndarray, rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Compute `points[rows] @ direction` without copying the rows."""
    projections = np.zeros(len(rows), direction.dtype)
    for i in range(len(rows)):
        total = projections[i]
        for k in range(len(direction)):
            total += points[rows[i], k] * direction[k]
        projections[i] = total
    return projections


@compile_kernel(inline="always")
def _is_allowed_pair(a: int, b: int, centres: np.ndarray, radius: float) -> bool:
    """Return whether points `a` and `b` are distinct and do not overlap."""
    squared_distance = 0.0
    for k in range(centres.shape[1]):
        squared_distance += (centres[a, k] - centres[b, k]) ** 2
    return (a != b) & (not squared_distance < radius * radius)


@compile_kernel(inline="always")
def _insert_neighbor(
    rows: np.ndarray, distances: np.ndarray, i: int, row: int, distance: float
) -> None:
    """Insert `row` into sorted list `i`. The lower row wins a tie, regardless of thread order."""
    last = rank = rows.shape[1] - 1
    if distances[i, last] == distance and rows[i, last] < row:
        return
    while rank > 0 and distances[i, rank - 1] >= distance:
        if distances[i, rank - 1] == distance and rows[i, rank - 1] < row:
            break
        rows[i, rank], distances[i, rank] = rows[i, rank - 1], distances[i, rank - 1]
        rank -= 1
    rows[i, rank], distances[i, rank] = row, distance
