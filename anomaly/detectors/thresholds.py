"""Threshold selection, flagging, and the validation of detector settings against the data size."""

from collections.abc import Mapping

import numpy as np

from anomaly.detectors.base import Detection
from anomaly.errors import InputError
from anomaly.samples import FeatureTable

# The sky paper flags 2 to 3% of its patches, and the Hubble paper 0.6% of its galaxies.
DEFAULT_FLAG_FRACTION = 0.02


def resolve_flag_count(count: int | None, sample_count: int) -> int:
    """Return `count`, or the default fraction of `sample_count` if it is None."""
    return count or max(1, round(DEFAULT_FLAG_FRACTION * sample_count))


def compute_threshold(table: FeatureTable, score: np.ndarray, count: int | None) -> float:
    """Return the threshold that the top `count` non-artefact scores exceed; fewer if scores tie."""
    score = score[table.non_artefact_rows]
    unflagged_count = len(score) - resolve_flag_count(count, len(score))
    if unflagged_count <= 0:
        return float(np.nextafter(score.min(), -np.inf))
    return float(np.partition(score, unflagged_count - 1)[unflagged_count - 1])


def flag_above(
    score: np.ndarray,
    threshold: float,
    neighbors: np.ndarray | None = None,
    columns: Mapping[str, np.ndarray] | None = None,
) -> Detection:
    """Return a `Detection` that flags each sample whose `score` exceeds `threshold`."""
    score = np.array(score, np.float64)
    return Detection(score, score > threshold, float(threshold), neighbors, columns or {})


def validate_at_most(name: str, value: int | None, maximum: int, size_description: str) -> None:
    """Raise `InputError` if the setting `detector.<name>` exceeds `maximum`."""
    if value is not None and value > maximum:
        raise InputError(
            f"detector.{name}={value} is too large for {size_description}: "
            f"set it to at most {maximum:,}."
        )


def validate_single_threshold(name: str, value: float | None, count: int | None) -> None:
    """Raise `InputError` if both `detector.<name>` and `detector.count` are set."""
    if value is not None and count is not None:
        raise InputError(
            f"detector.{name}={value} and detector.count={count} both set the threshold: "
            "set one of them to null."
        )


def validate_sample_count(sample_count: int, count: int | None) -> None:
    """Raise `InputError` if there are fewer than two samples, or fewer than `count` to flag."""
    if sample_count < 2:
        raise InputError(
            "This detector compares samples, and the data has only one. "
            "Provide more samples, or add reference= with the directory of a larger run."
        )
    validate_at_most("count", count, sample_count, f"{sample_count:,} samples")
