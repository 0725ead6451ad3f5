"""Calibration of scores against null simulations: expected false alarms and p-values."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from anomaly.errors import InputError
from anomaly.io.files import expand_glob

_TAIL_COUNT = 10  # the best null scores, which are too sparse to count among
_GAUSSIAN_TAIL_COUNT = 150  # where the form of the tail is known, more of it can be fitted
_FITTED_COUNT = 200  # the fit covers the scores of this many peaks per null simulation
_PRIOR_WEIGHT = 4  # the weight of the simulations' count, in objects of the data
# The e-folding widths in σ of the counts of real objects, of peaks of skewed noise, and of a
# foreground's knots.
_OBJECT_WIDTHS, _NOISE_WIDTHS, _KNOT_WIDTHS = (2.5, 20.0), (0.3, 0.5), (0.8,)
_MIN_LOG_LIKELIHOOD_GAIN = 3.0  # the gain in log likelihood at which noise is taken to be skewed
_BIN_COUNT, _EM_ITERATIONS = 40, 500


def estimate_false_alarms(
    scores: np.ndarray, null_scores: Sequence[np.ndarray], tail_count: int = _TAIL_COUNT
) -> np.ndarray:
    """Return the mean number of null candidates at or above each of `scores`.

    Args:
        scores: The scores to calibrate.
        null_scores: The scores of the distinct candidates in each null simulation.
        tail_count: The number of highest null scores to which an exponential is fitted. Among
            and beyond these, the count follows the fit.
    """
    pooled = np.sort(np.concatenate(null_scores))
    if not len(pooled):
        return np.zeros(len(scores))
    counts = (len(pooled) - np.searchsorted(pooled, scores)).astype(float)
    tail_start = pooled[max(len(pooled) - tail_count - 1, 0)]
    excess = pooled[pooled > tail_start] - tail_start
    if len(excess):
        is_in_tail = scores > tail_start
        counts[is_in_tail] = len(excess) * np.exp((tail_start - scores[is_in_tail]) / excess.mean())
    return counts / len(null_scores)


def estimate_gaussian_false_alarms(
    scores: np.ndarray, null_scores: Sequence[np.ndarray]
) -> np.ndarray:
    """Estimate false alarms for Gaussian peaks in σ, whose counts fall exponentially with σ²."""
    tail_count = min(_GAUSSIAN_TAIL_COUNT, max(_TAIL_COUNT, sum(map(len, null_scores)) // 8))
    squares = [np.square(null, dtype=float) for null in null_scores]
    return estimate_false_alarms(np.square(scores), squares, tail_count)


def fit_false_alarms(
    scores: np.ndarray,
    observed_scores: np.ndarray,
    null_scores: Sequence[np.ndarray],
    *,
    knots: bool,
) -> np.ndarray:
    """Return the expected false alarms at or above each of `scores`, from an empirical null.

    The highest observed scores are fitted as a mixture of the simulations' peaks, a background
    with exponential tails, and real objects, whose counts fall far more slowly. All components
    but the last are false alarms.

    Args:
        scores: The scores to calibrate, in σ.
        observed_scores: The scores of the objects in the data.
        null_scores: The scores of the objects in each Gaussian null simulation.
        knots: Whether to allow for the wide tails of cirrus.
    """
    pooled = np.sort(np.concatenate(null_scores))[::-1]
    if len(pooled) < 2 * _TAIL_COUNT:
        return estimate_gaussian_false_alarms(scores, null_scores)
    tail_start = float(pooled[min(_FITTED_COUNT * len(null_scores), len(pooled) // 2)])
    expected = estimate_gaussian_false_alarms(np.array([tail_start]), null_scores)[0]
    edges = tail_start + np.append(np.geomspace(0.5, 50, _BIN_COUNT) - 0.5, np.inf)
    counts = np.histogram(observed_scores, edges)[0]

    def compute_survival(values: np.ndarray, widths: Sequence[float]) -> np.ndarray:
        exponentials = np.exp(-(values - tail_start).clip(0) / np.array(widths)[:, None])
        return np.vstack(
            [estimate_gaussian_false_alarms(values, null_scores) / expected, exponentials]
        )

    def fit_background(background: Sequence[float]) -> tuple[np.ndarray, float]:
        widths = *background, *_OBJECT_WIDTHS
        totals, likelihood = _fit_mixture(
            counts, -np.diff(compute_survival(edges, widths)), expected
        )
        background_rows = slice(1 + len(background))
        return totals[background_rows] @ compute_survival(scores, widths)[
            background_rows
        ], likelihood

    if knots:
        return fit_background(_NOISE_WIDTHS + _KNOT_WIDTHS)[0]
    (gaussian, gaussian_likelihood), (skewed, skewed_likelihood) = (
        fit_background(()),
        fit_background(_NOISE_WIDTHS),
    )
    return (
        skewed if skewed_likelihood > gaussian_likelihood + _MIN_LOG_LIKELIHOOD_GAIN else gaussian
    )


def _fit_mixture(
    counts: np.ndarray, bin_fractions: np.ndarray, expected: float
) -> tuple[np.ndarray, float]:
    """Fit the component totals to the histogram `counts` by expectation maximisation.

    `bin_fractions` is (components, bins). A prior pulls the first total towards `expected`.

    Returns:
        The totals and their Poisson log likelihood.
    """
    totals = np.full(len(bin_fractions), expected)
    for _ in range(_EM_ITERATIONS):
        means = totals @ bin_fractions + 1e-300
        totals *= bin_fractions @ (counts / means)
        totals[0] = (totals[0] + _PRIOR_WEIGHT) / (1 + _PRIOR_WEIGHT / expected)
    return totals, float(counts @ np.log(means) - means.sum())


def compute_p_values(scores: np.ndarray, null_scores: Sequence[np.ndarray]) -> np.ndarray:
    """Return the probability that a null sky has any candidate as high as each of `scores`.

    The data counts as one more sky, so the minimum is 1 / (skies + 1).
    """
    null_maxima = np.sort([null.max() for null in null_scores])
    return (1 + len(null_maxima) - np.searchsorted(null_maxima, scores)) / (1 + len(null_maxima))


def find_null_maps(pattern: str | None) -> list[Path]:
    """Return the file or directory of each simulated sky that the glob `null_maps` matches."""
    paths = sorted(expand_glob(Path(pattern))) if pattern else []
    if pattern and not paths:
        raise InputError(f"null_maps={pattern} matches nothing. Give a glob, such as 'sims/*'.")
    return paths
