"""Selection of the labels that a re-ranked run was not trained on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from anomaly.detectors.ranking.ranker import MAX_CENTRES, Ranker
from anomaly.evaluation.metrics.classification import has_both_classes
from anomaly.evaluation.references import Labels, load_labels
from anomaly.pipeline.run import Run
from anomaly.storage.ranker_file import read_rankers

_SAME_SAMPLE_DISTANCE = 1e-3  # in a ranker's embedding, whose rms radius is 1


def select_held_out_labels(run: Run, labels: Labels) -> tuple[np.ndarray, str, str | None]:
    """Select labels and a score column such that no label evaluates a ranker trained on it.

    Args:
        run: A finished run, possibly re-ranked by `learn=true`, `like=` or `ranker=`.
        labels: The labels to evaluate it with.

    Returns:
        A boolean mask over `labels.rows`, the name of the score column, and a note for the
        report. The note is None if every label evaluates `score`.
    """
    is_training = _match_answers(run, labels.rows) | _match_ranker_centres(run, labels.rows)
    all_labels = np.ones(len(labels.rows), bool)
    if not is_training.any():
        return all_labels, "score", None
    if has_both_classes(labels.is_outlier[~is_training]):
        note = (
            f"The run was re-ranked from {is_training.sum():,} of these labelled samples, "
            "so only the others are evaluated."
        )
        return ~is_training, "score", note
    note = (
        "The run was re-ranked from labels that may include these, which would bias the metrics. "
        "They are computed from detector_score, the score before re-ranking."
    )
    return all_labels, "detector_score", note


def _match_answers(run: Run, rows: np.ndarray) -> np.ndarray:
    """Return a mask of the `rows` that `learn=true` may have trained on."""
    if not run.settings.learn:
        return np.zeros(len(rows), bool)
    path = Path(str(run.settings.labels))
    if path.is_file() and _is_unchanged(path, run):
        return np.isin(rows, load_labels(run.search.data, path).rows)
    return np.ones(len(rows), bool)  # a modified file cannot identify the training labels


def _match_ranker_centres(run: Run, rows: np.ndarray) -> np.ndarray:
    """Return a mask of the `rows` that `like=` or `ranker=` may have trained on.

    A ranker stores its training samples only as points in its embedding, so match by features.
    """
    is_training = np.zeros(len(rows), bool)
    for ranker in read_rankers(run.directory).earlier if "detector_score" in run.scores else ():
        features = run.search.features
        points = ranker.embedding.points(replace(features, values=features.values[rows]))
        is_centre = KDTree(ranker.centres).query(points)[0] < _SAME_SAMPLE_DISTANCE
        is_truncated = isinstance(ranker, Ranker) and len(ranker.centres) >= MAX_CENTRES
        is_training |= is_centre.any() if is_truncated else is_centre
    return is_training


def _is_unchanged(labels_path: Path, run: Run) -> bool:
    if run.record.labels_content:
        return load_labels(run.search.data, labels_path).key == run.record.labels_content
    return (
        labels_path.stat().st_ctime <= (run.directory / "scores.fits").stat().st_mtime
    )  # format 1
