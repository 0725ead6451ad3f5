"""Metrics of flags and scores against a binary truth. An undefined metric is NaN."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torchmetrics.functional.classification import binary_stat_scores

MetricValues = dict[str, float]


class MethodResult(NamedTuple):
    """The scores and flags that one method gives the samples."""

    score: np.ndarray  # (N,) higher is more anomalous
    flagged: np.ndarray  # (N,) bool

    def select_rows(self, rows: np.ndarray) -> "MethodResult":
        return MethodResult(self.score[rows], self.flagged[rows])


def flag_top_scores(score: np.ndarray, count: int) -> np.ndarray:
    """Flag the `count` highest scores.

    Args:
        score: (N,) anomaly scores. Among equal scores, earlier rows are flagged first.
        count: The number of rows to flag.

    Returns:
        An (N,) boolean array.
    """
    flagged = np.zeros(len(score), bool)
    flagged[np.argsort(-score, kind="stable")[:count]] = True
    return flagged


def compute_flag_metrics(flagged: np.ndarray, truth: np.ndarray) -> MetricValues:
    """Compute precision, recall (the sky paper's eq. 13 and 14) and the Matthews correlation.

    The correlation is 0 if `flagged` or `truth` is constant.
    """
    counts = binary_stat_scores(torch.tensor(flagged), torch.tensor(truth), validate_args=False)
    tp, fp, tn, fn, _ = counts.tolist()
    margins = (tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)
    return {
        "flagged": tp + fp,
        "precision": tp / (tp + fp) if tp + fp else np.nan,
        "recall": tp / (tp + fn) if tp + fn else np.nan,
        "matthews": (tp * tn - fp * fn) / margins**0.5 if margins else 0.0,
    }


def has_both_classes(truth: np.ndarray) -> bool:
    """Return whether the (N,) boolean array `truth` holds both positives and negatives."""
    return 0 < truth.sum() < len(truth)


def compute_ranking_metrics(score: np.ndarray, truth: np.ndarray) -> MetricValues:
    """Compute the AUROC and average precision of `score`."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    if not has_both_classes(truth):
        return {"auroc": np.nan, "average_precision": np.nan}
    return {
        "auroc": float(roc_auc_score(truth, score)),
        "average_precision": float(average_precision_score(truth, score)),
    }


def compute_chance_metrics(flag_count: int, truth: np.ndarray) -> MetricValues:
    """Return the expected metrics of a random ranking with `flag_count` random flags."""
    prevalence = float(truth.mean())
    flag_metrics = {
        "flagged": flag_count,
        "precision": prevalence,
        "recall": flag_count / len(truth),
        "matthews": 0.0,
    }
    return flag_metrics | {"auroc": 0.5, "average_precision": prevalence}


def compute_method_metrics(
    methods: Mapping[str, MethodResult], truth: np.ndarray
) -> dict[str, MetricValues]:
    """Compute each method's metrics, and those of chance with as many flags as the first."""
    table = {
        name: compute_flag_metrics(method.flagged, truth)
        | compute_ranking_metrics(method.score, truth)
        for name, method in methods.items()
    }
    return table | {
        "chance": compute_chance_metrics(int(next(iter(table.values()))["flagged"]), truth)
    }


def compute_matthews_matrix(methods: Mapping[str, MethodResult]) -> dict[str, MetricValues]:
    """Compute the Matthews correlation of each pair of methods' flags (the sky paper's Table 1)."""
    return {
        name: {
            other: compute_flag_metrics(a.flagged, b.flagged)["matthews"]
            for other, b in methods.items()
        }
        for name, a in methods.items()
    }


def compute_fisher_scores(outliers: np.ndarray, inliers: np.ndarray) -> np.ndarray:
    """Return (D,) Fisher scores, (μ₁ − μ₂)² / (σ₁² + σ₂²), of two (N, D) groups."""
    a, b = np.asarray(outliers, float), np.asarray(inliers, float)
    squared_difference = (a.mean(0) - b.mean(0)) ** 2
    # The floor gives a feature that is constant in each group a finite, maximal score.
    variance = np.maximum(a.var(0) + b.var(0), 1e-6 * squared_difference)
    return np.divide(
        squared_difference,
        variance,
        out=np.zeros_like(squared_difference),
        where=squared_difference > 0,
    )
