"""Positions on the sphere, in degrees: ICRS (`ra`, `dec`) and Galactic (`glon`, `glat`)."""

from functools import cache
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

POSITION_COLUMNS = ["ra", "dec", "glon", "glat"]


def to_unit_vectors(lon_deg: ArrayLike, lat_deg: ArrayLike) -> np.ndarray:
    """Return (..., 3) unit vectors, in the same frame as the angles.

    Args:
        lon_deg: Longitudes in degrees.
        lat_deg: Latitudes in degrees, with the shape of `lon_deg`.
    """
    lon, lat = np.radians(np.asarray(lon_deg, float)), np.radians(np.asarray(lat_deg, float))
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def to_lon_lat(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the longitude in [0, 360) and the latitude of (..., 3) `vectors` of any length."""
    x, y, z = np.moveaxis(vectors, -1, 0)
    # The second remainder folds the 360.0 that a tiny negative angle rounds to.
    return np.degrees(np.arctan2(y, x)) % 360 % 360, np.degrees(np.arctan2(z, np.hypot(x, y)))


def angle_to_chord(angle_deg: float) -> float:
    """Return the distance between unit vectors that are `angle_deg` apart: 2 sin(angle / 2)."""
    return float(2 * np.sin(np.radians(min(angle_deg, 180)) / 2))


@cache
def get_galactic_rotation() -> np.ndarray:
    """Return the matrix R for which `icrs_vectors @ R` are Galactic vectors."""
    from astropy.coordinates import SkyCoord

    axes = SkyCoord([0, 90, 0], [0, 0, 90], unit="deg", frame="icrs")
    return np.asarray(axes.galactic.cartesian.xyz.value.T)


def build_positions_from_icrs(ra: ArrayLike, dec: ArrayLike) -> pd.DataFrame:
    """Return a table of `POSITION_COLUMNS`. NaN, which means no position, is preserved.

    Args:
        ra: (N,) ICRS right ascensions in degrees.
        dec: (N,) ICRS declinations in degrees.
    """
    glon, glat = to_lon_lat(to_unit_vectors(ra, dec) @ get_galactic_rotation())
    return pd.DataFrame({"ra": np.asarray(ra), "dec": np.asarray(dec), "glon": glon, "glat": glat})


def build_positions_from_galactic(glon: ArrayLike, glat: ArrayLike) -> pd.DataFrame:
    """Return a table of `POSITION_COLUMNS`. NaN, which means no position, is preserved.

    Args:
        glon: (N,) Galactic longitudes in degrees.
        glat: (N,) Galactic latitudes in degrees.
    """
    ra, dec = to_lon_lat(to_unit_vectors(glon, glat) @ get_galactic_rotation().T)
    return pd.DataFrame({"ra": ra, "dec": dec, "glon": np.asarray(glon), "glat": np.asarray(glat)})


def format_galactic_name(glon: float, glat: float, pixel_deg: float) -> str:
    """Return an IAU-style name, such as `G209.01-19.38`, truncated to suit `pixel_deg`.

    Args:
        glon: The Galactic longitude in degrees.
        glat: The Galactic latitude in degrees.
        pixel_deg: The pixel size in degrees. The name has two decimals above 0.02, else three.
    """
    digits = 2 if pixel_deg > 0.02 else 3
    lon, lat = np.trunc(np.array([glon, glat]) * 10**digits) / 10**digits
    spec = f"0{digits + 4}.{digits}f"
    return f"G{lon:{spec}}{lat:+{spec}}"


def select_distinct_vectors(
    vectors: np.ndarray, radius: float, count: int | None = None
) -> np.ndarray:
    """Select vectors greedily, skipping each within `radius` of a selected one.

    This is non-maximum suppression, with the row order as the priority.

    Args:
        vectors: (N, 3) vectors. A NaN vector has no position, and is distinct from all others.
        radius: The Euclidean distance, which is a chord length for unit vectors.
        count: The maximum number to select, or None for no limit.

    Returns:
        The sorted indices of the selected rows.
    """
    finite_indices = np.flatnonzero(np.isfinite(vectors).all(axis=1))
    tree = KDTree(vectors[finite_indices], balanced_tree=False)
    has_neighbour = np.zeros(len(vectors), bool)
    has_neighbour[finite_indices] = True
    if count is None:  # one bulk query is faster, as most vectors have no neighbour
        distances, _ = tree.query(tree.data[tree.indices], [2])
        has_neighbour[finite_indices[tree.indices]] = distances[:, 0] <= radius
    is_selected, is_suppressed = ~has_neighbour, np.zeros(len(vectors), bool)
    selected_count = 0
    for row in np.flatnonzero(has_neighbour):
        if selected_count == count:
            break
        if not is_suppressed[row]:
            is_selected[row], selected_count = True, selected_count + 1
            is_suppressed[finite_indices[tree.query_ball_point(vectors[row], radius)]] = True
    return np.flatnonzero(is_selected)[:count]


def chord_to_deg(chord_length: ArrayLike) -> np.ndarray:
    """Return the angle between unit vectors that are `chord_length` apart. Infinity is kept."""
    length = np.asarray(chord_length, float)
    return np.where(np.isinf(length), np.inf, np.degrees(2 * np.arcsin(np.minimum(length / 2, 1))))


class PositionPairs(NamedTuple):
    """Pairs of a query position and an indexed position, sorted by both indices."""

    query_indices: np.ndarray
    indices: np.ndarray
    separations_deg: np.ndarray


class SkyIndex:
    """A k-d tree over positions on the sphere.

    A vector with a NaN has no position and matches nothing, in the index or in a query. Results
    are indices into the original `vectors`, and radii are inclusive.

    Args:
        vectors: (N, 3) unit vectors, in the same frame as the queries. N may be zero.
    """

    def __init__(self, vectors: ArrayLike) -> None:
        self._indices, finite_vectors = _select_finite(vectors)
        self._tree = KDTree(finite_vectors, balanced_tree=False)

    @classmethod
    def from_lon_lat(cls, lon_deg: ArrayLike, lat_deg: ArrayLike) -> Self:
        """Build the index from longitudes and latitudes."""
        return cls(to_unit_vectors(lon_deg, lat_deg))

    def find_nearest(
        self, vectors: ArrayLike, radius_deg: float = 180
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the nearest indexed position to each query.

        Args:
            vectors: (..., 3) unit vectors.
            radius_deg: The maximum separation. A small radius makes the search faster.

        Returns:
            The (...) separations in degrees and indices; infinity and -1 where nothing matches.
        """
        shape = np.shape(vectors)[:-1]
        query_indices, queries = _select_finite(vectors)
        limit = angle_to_chord(radius_deg) * (1 + 1e-15) + 1e-150  # scipy's bound is exclusive
        chords, nearest = self._tree.query(queries, distance_upper_bound=limit)
        matched = np.isfinite(chords)
        separations_deg, indices = np.full(shape, np.inf), np.full(shape, -1)
        separations_deg.put(query_indices[matched], chord_to_deg(chords[matched]))
        indices.put(query_indices[matched], self._indices[nearest[matched]])
        return separations_deg, indices

    def find_within(self, vector: ArrayLike, radius_deg: float) -> np.ndarray:
        """Return the sorted indices of the positions within `radius_deg` of one (3,) vector."""
        if not np.isfinite(vector).all():
            return self._indices[:0]
        matches = self._tree.query_ball_point(
            vector, angle_to_chord(radius_deg), return_sorted=True
        )
        return self._indices[matches]

    def find_pairs(self, vectors: ArrayLike, radius_deg: ArrayLike) -> PositionPairs:
        """Find every indexed position within `radius_deg` of each query.

        Args:
            vectors: (M, 3) unit vectors.
            radius_deg: One radius, or (M,) radii.

        Returns:
            The matching pairs and their separations.
        """
        query_indices, queries = _select_finite(vectors)
        radii_deg = np.broadcast_to(radius_deg, np.shape(vectors)[:1])[query_indices]
        chords = 2 * np.sin(np.radians(np.minimum(radii_deg, 180)) / 2)
        # Counting first avoids a Python list for each query without a match.
        counts = self._tree.query_ball_point(queries, chords, return_length=True)
        matched = np.flatnonzero(counts)
        matches = self._tree.query_ball_point(queries[matched], chords[matched], return_sorted=True)
        first = np.repeat(matched, counts[matched])
        second = np.fromiter(chain.from_iterable(matches), int, len(first))
        separations = np.linalg.norm(queries[first] - self._tree.data[second], axis=1)
        return PositionPairs(query_indices[first], self._indices[second], chord_to_deg(separations))


def _select_finite(vectors: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices and the values of the (..., 3) vectors that are finite."""
    flat = np.asarray(vectors, float).reshape(-1, 3)
    indices = np.flatnonzero(np.isfinite(flat).all(axis=1))
    return indices, flat if len(indices) == len(flat) else flat[indices]
