"""Scoring a few samples as if they were part of a larger reference search."""

from dataclasses import replace

import numpy as np

from anomaly.detectors.base import Detection
from anomaly.samples import FeatureTable, Footprints


def concatenate_tables(searched: FeatureTable, reference: FeatureTable) -> FeatureTable:
    """Return one table with the rows of `searched` and then those of `reference`."""
    tables = searched, reference
    artefact_masks = [
        np.zeros(len(table), bool) if table.is_artefact is None else table.is_artefact
        for table in tables
    ]
    return replace(
        searched,
        values=np.concatenate([table.values for table in tables]),
        stats={
            name: np.concatenate([table.stats[name] for table in tables]) for name in searched.stats
        },
        footprints=_concatenate_footprints(searched, reference),
        is_artefact=np.concatenate(artefact_masks),
    )


def drop_reference_rows(detection: Detection, reference: FeatureTable) -> Detection:
    """Return the searched rows of a concatenated table's `detection`, with `reference_rank`."""
    row_count = len(detection.score) - len(reference)
    score = detection.score[:row_count]
    reference_scores = np.sort(detection.score[row_count:][reference.non_artefact_rows])
    ranks = 1 + len(reference_scores) - np.searchsorted(reference_scores, score, "right")
    columns = {name: values[:row_count] for name, values in detection.columns.items()}
    columns["reference_rank"] = ranks
    return Detection(score, detection.flagged[:row_count], detection.threshold, None, columns)


def _concatenate_footprints(searched: FeatureTable, reference: FeatureTable) -> Footprints | None:
    """Return footprints that overlap between the two tables only if they do so on the sky.

    Centres that are not unit vectors encode row indices, which identify duplicate stamps within
    one table only. The reference's are therefore moved clear of the others.
    """
    footprints = searched.footprints or reference.footprints
    if footprints is None:
        return None
    searched_centres, reference_centres = (
        table.footprints.centres
        if table.footprints
        else np.outer(np.arange(len(table)), [2 * footprints.radius, 0, 0])  # no overlaps
        for table in (searched, reference)
    )
    centres = np.concatenate([searched_centres, reference_centres])
    if not np.allclose(np.linalg.norm(centres, axis=1), 1):
        centres[len(searched) :, 2] += np.ptp(centres[:, 2]) + 2 * footprints.radius
    return Footprints(centres, footprints.radius)
