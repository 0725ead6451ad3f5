"""Outlier scores for the integrated colour of a galaxy and for the colour of a region in it."""

import numpy as np
from scipy.spatial import KDTree

from anomaly.detectors.preprocessing import argsort_by_content
from anomaly.samples import COLOUR_PREFIXES, FeatureTable

_ERROR_FEATURE = "colour_error"
_MAX_REFERENCE_COUNT, _NEIGHBOR_RANK, _MIN_REFERENCE_COUNT = 5000, 5, 10
# Distances are whitened by the colour covariance, with a floor of _MIN_STD in flux fraction.
# Galaxies vary mostly from blue to red, so an offset towards green has a larger whitened distance.
_MIN_STD, _TRIM_FRACTION = 0.012, 0.02
# A distance scores 0 up to _PERCENTILE_FACTOR times the 90th percentile, plus _MARGIN.
_PERCENTILE_FACTOR, _MARGIN = 2.0, 1.0
_ERROR_FACTOR = 2.0  # this multiple of its error is subtracted from an integrated colour difference


def compute_colour_scores(table: FeatureTable) -> np.ndarray | None:
    """Return (N,) scores from 0 (typical colour) towards 1, or None without colour features.

    A sample is compared only with samples that have all of its bands, and only in those bands.
    """
    names = list(table.names)
    if _ERROR_FEATURE not in names:
        return None
    integrated, regional = (
        table.values[
            :,
            [
                n
                for n, name in enumerate(names)
                if name.startswith(prefix) and name != _ERROR_FEATURE
            ],
        ]
        for prefix in COLOUR_PREFIXES
    )
    errors, scores = table.values[:, names.index(_ERROR_FEATURE)], np.zeros(len(table))
    non_artefact_rows = table.non_artefact_rows
    non_artefact_rows = non_artefact_rows[argsort_by_content(integrated[non_artefact_rows])]
    patterns, pattern_indices = np.unique(
        np.packbits(integrated > 0, axis=1), axis=0, return_inverse=True
    )
    for pattern_index, pattern in enumerate(patterns):
        bands = np.flatnonzero(np.unpackbits(pattern))
        rows = np.flatnonzero(pattern_indices.ravel() == pattern_index)
        reference_rows = non_artefact_rows[
            (integrated[np.ix_(non_artefact_rows, bands)] > 0).all(axis=1)
        ]
        if len(bands) < 2 or len(reference_rows) < _MIN_REFERENCE_COUNT:
            continue
        reference_rows = reference_rows[:: -(-len(reference_rows) // _MAX_REFERENCE_COUNT)]
        band_totals = integrated[:, bands].sum(axis=1, keepdims=True) + 1e-12
        integrated_scores = _score_against_reference(
            integrated[:, bands] / band_totals, rows, reference_rows, errors[rows]
        )
        scores[rows] = np.maximum(
            integrated_scores, _score_against_reference(regional[:, bands], rows, reference_rows, 0)
        )
    return scores


def _score_against_reference(
    colours: np.ndarray, rows: np.ndarray, reference_rows: np.ndarray, errors: np.ndarray | float
) -> np.ndarray:
    """Score `colours[rows]` by their whitened neighbour distance to `colours[reference_rows]`."""
    reference = colours[reference_rows]
    offsets = np.linalg.norm(reference - np.median(reference, axis=0), axis=1)
    inliers = np.argsort(offsets)[: -max(2, int(_TRIM_FRACTION * len(reference)))]
    covariance = np.cov(reference[inliers].T) + _MIN_STD**2 * np.eye(reference.shape[1])
    whitening = np.linalg.cholesky(np.linalg.inv(covariance))
    tree, rank = KDTree(reference @ whitening), min(_NEIGHBOR_RANK, len(reference) // 4) + 1
    limit = _PERCENTILE_FACTOR * np.percentile(tree.query(tree.data, [rank])[0], 90) + _MARGIN
    distance, nearest = (result[:, 0] for result in tree.query(colours[rows] @ whitening, [rank]))
    difference = np.linalg.norm(colours[rows] - reference[nearest], axis=1)
    distance *= 1 - _ERROR_FACTOR * errors / (difference + 1e-12)
    return 1 - np.maximum(distance / limit, 1) ** -0.5
