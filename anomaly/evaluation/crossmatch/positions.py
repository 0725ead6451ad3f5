"""Positional cross-matching of candidates with known objects, and retrieval metrics."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from anomaly.geometry import SkyIndex, to_unit_vectors


class MatchedPairs(NamedTuple):
    """All pairs of a query position and a known object within the match radius."""

    query_indices: np.ndarray
    object_indices: np.ndarray
    separation_deg: np.ndarray

    def select_nearest(self) -> "MatchedPairs":
        """Keep only the nearest object of each position, so that one candidate finds one object."""
        order = np.argsort(self.separation_deg, kind="stable")
        _, first = np.unique(self.query_indices[order], return_index=True)
        return MatchedPairs(*(column[order[first]] for column in self))


@dataclass(frozen=True)
class KnownObjects:
    """The positions of known objects, and the radius within which a query matches one."""

    vectors: np.ndarray  # (N, 3) ICRS unit vectors
    radius_deg: float

    @classmethod
    def from_table(cls, table: pd.DataFrame, radius_deg: float) -> "KnownObjects":
        """Build from the `ra` and `dec` columns of `table`."""
        return cls(_to_vectors(table), radius_deg)

    def __len__(self) -> int:
        return len(self.vectors)

    def compute_nearest_separations_deg(self, positions: pd.DataFrame) -> np.ndarray:
        """Return the separation of each of `positions` from its nearest object, however far."""
        return self._index.find_nearest(_to_vectors(positions))[0]

    def find_pairs(self, positions: pd.DataFrame) -> MatchedPairs:
        """Match `positions` with the objects within the radius. Rows without `ra` match nothing."""
        return MatchedPairs(*self._index.find_pairs(_to_vectors(positions), self.radius_deg))

    @cached_property
    def _index(self) -> SkyIndex:
        return SkyIndex(self.vectors)


def _to_vectors(table: pd.DataFrame) -> np.ndarray:
    return to_unit_vectors(table["ra"].to_numpy(float), table["dec"].to_numpy(float))


def count_recovered_by_rank(pairs: MatchedPairs, candidate_count: int) -> np.ndarray:
    """Count the objects recovered down to each rank. Each counts once, at its best candidate."""
    order = np.argsort(pairs.query_indices, kind="stable")
    _, first = np.unique(pairs.object_indices[order], return_index=True)
    return np.bincount(pairs.query_indices[order][first], minlength=candidate_count).cumsum()


def compute_expected_recovered(
    pairs: MatchedPairs, sample_count: int, candidate_count: int
) -> np.ndarray:
    """Return the mean of `count_recovered_by_rank` over all orderings of the samples.

    Args:
        pairs: The matches of all samples.
        sample_count: The number of samples, matched or not.
        candidate_count: The number of ranks to return.
    """
    recovered, remaining = np.zeros(candidate_count), sample_count - np.arange(candidate_count)
    _, match_counts = np.unique(pairs.object_indices, return_counts=True)
    for match_count, object_count in zip(*np.unique(match_counts, return_counts=True), strict=True):
        recovered += object_count * (1 - np.cumprod((1 - match_count / remaining).clip(0)))
    return recovered


def compute_list_average_precision(recovered: np.ndarray, object_count: int) -> float:
    """Return the mean precision at the rank of each object, with 0 for those not recovered.

    Args:
        recovered: The cumulative object count by rank. If it is an expectation, a match is taken as
            certain at its own rank and as average above it.
        object_count: The number of objects that could be recovered. If 0, the result is NaN.
    """
    increments = np.diff(recovered, prepend=0)
    precision = (recovered - increments + np.maximum(increments, 1)) / np.arange(
        1, len(recovered) + 1
    )
    return (
        float((increments * precision.clip(max=1)).sum() / object_count) if object_count else np.nan
    )


def select_nearest_objects(pairs: MatchedPairs, query_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's nearest object index (or −1) and separation in degrees (or NaN)."""
    pairs = pairs.select_nearest()
    nearest, separation = np.full(query_count, -1), np.full(query_count, np.nan)
    nearest[pairs.query_indices], separation[pairs.query_indices] = (
        pairs.object_indices,
        pairs.separation_deg,
    )
    return nearest, separation
