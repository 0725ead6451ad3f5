"""Precision at k, and bootstrap confidence intervals of ranking metrics.

The metrics depend only on how many inliers score above, equal to and between the outliers. A
resample is therefore a multinomial draw over those bins, whose cost does not grow with the number
of inliers.
"""

from collections.abc import Sequence

import numpy as np
from scipy.stats import binomtest

RESAMPLE_COUNT = 1000
MIN_CLASS_SIZE = 5  # resampling a smaller class underestimates its variance
_COUNTS_PER_BATCH = 1 << 20


def compute_precision_at_k(
    score: np.ndarray, truth: np.ndarray, ks: Sequence[int]
) -> dict[str, float]:
    """Return the outlier fraction in the top k, for each of `ks`. Ties count by their mean."""
    outliers, inliers = _count_by_score_bin(score, truth)
    metrics = _compute_metrics(outliers[None], inliers[None], ks)
    return {f"precision_at_{k}": float(metrics[f"precision_at_{k}"][0]) for k in ks}


def compute_bootstrap_intervals(
    score: np.ndarray, truth: np.ndarray, ks: Sequence[int]
) -> dict[str, list[float] | None]:
    """Compute 95% intervals of AUROC, average precision and the precision at each k.

    The first two are bootstrap percentiles, stratified by class. The precision at k has a Wilson
    interval: a stratified resample fixes the outlier count, which often fixes that precision too.

    Args:
        score: (N,) scores, higher for outliers.
        truth: (N,) booleans, true for outliers.
        ks: The ranks at which the precision is measured.

    Returns:
        The lower and upper bound by metric name. A bootstrap interval is None if it has zero
        width, or if either class has fewer than `MIN_CLASS_SIZE` samples.
    """
    rng, bin_counts = np.random.default_rng(0), _count_by_score_bin(score, truth)
    batch_count = -(-RESAMPLE_COUNT * len(bin_counts[0]) // _COUNTS_PER_BATCH)
    batch_size = -(-RESAMPLE_COUNT // batch_count)
    batches = []
    for _ in range(batch_count):
        outliers, inliers = (rng.multinomial(n.sum(), n / n.sum(), batch_size) for n in bin_counts)
        batches.append(_compute_metrics(outliers, inliers, ()))
    has_enough_samples = min(counts.sum() for counts in bin_counts) >= MIN_CLASS_SIZE
    result: dict[str, list[float] | None] = {}
    for name in batches[0]:
        low, high = np.quantile(np.concatenate([batch[name] for batch in batches]), [0.025, 0.975])
        is_informative = has_enough_samples and high - low > 1e-9
        result[name] = [float(low), float(high)] if is_informative else None
    for k, (name, precision) in zip(
        ks, compute_precision_at_k(score, truth, ks).items(), strict=True
    ):
        result[name] = list(binomtest(round(k * precision), k).proportion_ci(0.95, "wilson"))
    return result


def _count_by_score_bin(score: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the outliers and inliers above and equal to each outlier score, highest first."""
    levels = np.unique(-score[truth])
    bin_indices = np.searchsorted(levels, -score, "left") + np.searchsorted(levels, -score, "right")
    bin_count = 2 * len(levels) + 1
    return np.bincount(bin_indices[truth], minlength=bin_count), np.bincount(
        bin_indices[~truth], minlength=bin_count
    )


def _compute_metrics(
    outliers: np.ndarray, inliers: np.ndarray, ks: Sequence[int]
) -> dict[str, np.ndarray]:
    """Compute AUROC, average precision and precision at k from (resamples, bins) counts."""
    sizes = outliers + inliers
    cumulative_outliers, cumulative_samples = outliers.cumsum(1), sizes.cumsum(1)
    pair_counts = cumulative_outliers[:, -1] * inliers.sum(1)
    metrics = {
        "auroc": (inliers * (cumulative_outliers - outliers / 2)).sum(1) / pair_counts,
        "average_precision": (outliers * cumulative_outliers / cumulative_samples.clip(1)).sum(1)
        / cumulative_outliers[:, -1],
    }
    for k in ks:
        top_k_counts = (k - cumulative_samples + sizes).clip(0, sizes)
        metrics[f"precision_at_{k}"] = (top_k_counts * outliers / sizes.clip(1)).sum(1) / k
    return metrics
