"""Removal of repeated detections where tiles or mosaics overlap."""

import numpy as np
from scipy.spatial import KDTree


def select_unique_rows(
    centres: np.ndarray, radii: np.ndarray, image_indices: np.ndarray, quality: np.ndarray
) -> np.ndarray:
    """Select the detection of highest `quality` for each source.

    Two detections are of one source if they come from different images and either lies within the
    other's radius. The nearest pairs are matched first, and a source has at most one detection from
    each image, so close neighbours stay distinct.

    Args:
        centres: (N, D) pixel coordinates or unit vectors. NaN matches nothing.
        radii: (N,) Euclidean radii.
        image_indices: (N,) the tile or mosaic of each detection.
        quality: (N,) higher is better.

    Returns:
        The selected rows, sorted.
    """
    finite_rows = np.flatnonzero(np.isfinite(centres).all(axis=1))
    tree = KDTree(centres[finite_rows], balanced_tree=False)
    rows_with_neighbours = finite_rows[
        tree.query_ball_point(tree.data, radii[finite_rows], return_length=True) > 1
    ]
    neighbours = tree.query_ball_point(centres[rows_with_neighbours], radii[rows_with_neighbours])
    first = np.repeat(rows_with_neighbours, [len(rows) for rows in neighbours])
    second = finite_rows[[row for rows in neighbours for row in rows]]
    pairs = np.stack([first, second], axis=1)[image_indices[first] != image_indices[second]]
    distance = np.linalg.norm(centres[pairs[:, 0]] - centres[pairs[:, 1]], axis=1)
    groups: dict[int, list[int]] = {}
    for a, b in pairs[np.argsort(distance, kind="stable")].tolist():
        rows = groups.get(a, [a]) + groups.get(b, [b])
        if len(set(image_indices[rows])) == len(rows):
            groups.update(dict.fromkeys(rows, rows))
    is_selected = np.ones(len(centres), bool)
    for row, rows in groups.items():
        is_selected[row] = row == max(rows, key=lambda other: (quality[other], -other))
    return np.flatnonzero(is_selected)
