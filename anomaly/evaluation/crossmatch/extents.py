"""Cross-matching that accounts for the angular sizes of candidates and objects."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from anomaly.data import SampleData
from anomaly.evaluation.crossmatch.positions import KnownObjects, MatchedPairs


@dataclass(frozen=True)
class ExtendedObjects(KnownObjects):
    """Known objects that match a position only if the two extents overlap, within `radius_deg`."""

    sizes_deg: np.ndarray  # 0 where the catalogue gives none
    tolerance_deg: float

    def find_pairs(self, positions: pd.DataFrame) -> MatchedPairs:
        pairs = super().find_pairs(positions)
        sizes_deg = (
            positions["scale_deg"].to_numpy()[pairs.query_indices]
            + self.sizes_deg[pairs.object_indices]
        )
        overlaps = pairs.separation_deg <= sizes_deg / 2 + self.tolerance_deg
        return MatchedPairs(*(column[overlaps] for column in pairs))


def build_known_objects(data: SampleData, table: pd.DataFrame, radius_deg: float) -> KnownObjects:
    """Index `table` for matching with the samples of `data`.

    Args:
        data: The searched data. If its samples have `scale_deg`, matching accounts for sizes.
        table: `ra`, `dec` and optionally `scale_deg` of each object.
        radius_deg: The maximum separation of a match.
    """
    objects, tolerance_deg = (
        KnownObjects.from_table(table, radius_deg),
        data.coverage.min_match_radius_deg,
    )
    if tolerance_deg >= radius_deg or "scale_deg" not in data.samples:
        return objects
    sizes_deg = table.reindex(columns=["scale_deg"])["scale_deg"].fillna(0).to_numpy(float)
    return ExtendedObjects(objects.vectors, radius_deg, sizes_deg, tolerance_deg)
