"""Ranking functions fitted to labels or examples, applicable to any table of the same features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, special, stats

from anomaly.errors import InputError
from anomaly.samples import COLOUR_PREFIXES, KINDS, MEMBER_SEPARATOR, FeatureTable

MAX_DIMENSIONS = 32  # for each member of a combined model
FIT_ROWS = 4096  # the number of samples from which the scaling and principal axes are fitted
CHUNK_ROWS = 4096
MAX_CENTRES = 256  # the maximum number of kernel centres, which bounds the ranking time
RARITY_WEIGHT = 0.8  # below 1, so that an example outranks a more extreme version of itself
KIND_COLUMNS = tuple(f"score_{kind}" for kind in KINDS if kind != "other")

Columns = Mapping[str, Any]  # `Detection.columns`, or a table of scores

# Standard deviations of the Gaussian priors, in log odds.
OFFSET_SD, SLOPE_SD, KIND_SD, TREND_SD, LOCAL_SD = 1.0, 0.7, 1.5, 1.0, 3.0
PRIOR_SLOPE = 1.0  # log odds per standard deviation of the detector's score
PRIOR_INTERCEPT = -1.0  # log odds at the mean detector score of the labelled samples
KERNEL_LENGTH_SCALE = 1.0  # in units of the run's rms radius in feature space


@dataclass(frozen=True)
class Embedding:
    """A projection of D named features onto d principal components with rms radius 1."""

    names: Sequence[str]
    mean: np.ndarray  # (D,)
    spread: np.ndarray  # (D,)
    axes: np.ndarray  # (D, d)
    origin: np.ndarray  # (d,)

    @classmethod
    def fit(cls, table: FeatureTable, examples: np.ndarray | None = None) -> "Embedding":
        """Fit an embedding in which each member of a combined model has equal weight.

        Colour features are excluded, because reviews found fewer mergers with them.

        Args:
            table: The features that set the scaling and the principal axes.
            examples: Optional rows of the same features. Each feature is then weighted by the mean
                squared deviation of the examples from `table`.
        """
        selected = [n for n, name in enumerate(table.names) if not name.startswith(COLOUR_PREFIXES)]
        names = [table.names[n] for n in selected]
        sample = np.array(
            table.values[subsample_evenly(np.arange(len(table)), FIT_ROWS)][:, selected], float
        )
        mean, spread = sample.mean(0), sample.std(0)
        spread[spread == 0] = 1
        sample = _standardise(sample, mean, spread)
        weights = np.ones(len(names))
        if examples is not None:
            deviations = _standardise(examples[:, selected], mean, spread) - sample.mean(0)
            weights = np.square(deviations).mean(0)
        members = [
            name.partition(MEMBER_SEPARATOR)[0] * (MEMBER_SEPARATOR in name) for name in names
        ]
        starts = [n for n in range(1, len(names)) if members[n] != members[n - 1]]
        blocks = [
            _fit_principal_axes(block) for block in np.split(sample * weights, starts, axis=1)
        ]
        axes = weights[:, None] * linalg.block_diag(*blocks) / np.sqrt(len(blocks))
        arrays = mean, spread, axes, sample.mean(0) @ axes
        return cls(names, *(array.astype(np.float32) for array in arrays))

    def points(self, table: FeatureTable, rows: slice = slice(None)) -> np.ndarray:
        """Return the (n, d) embedded coordinates of `rows` of `table`.

        Raises:
            InputError: If `table` lacks a feature in `names`.
        """
        column_indices = {name: index for index, name in enumerate(table.names)}
        for name in self.names:
            if name not in column_indices:
                raise InputError(
                    f"The ranker needs the feature {name!r}, which this model lacks. "
                    "Use the model that the ranker was fitted with."
                )
        columns, values = [column_indices[name] for name in self.names], table.values[rows]
        points = np.empty((len(values), len(self.origin)), np.float32)
        for chunk in _split_rows(len(values)):
            standardised = _standardise(values[chunk][:, columns], self.mean, self.spread)
            points[chunk] = standardised @ self.axes - self.origin
        return points


@dataclass(frozen=True)
class Ranker:
    """The log odds of a positive label: prior terms, a linear term and a kernel at each centre."""

    embedding: Embedding
    centres: np.ndarray  # (n, d)
    weights: np.ndarray  # of the intercept, the prior terms, the d components and the n kernels

    @classmethod
    def from_labels(
        cls, embedding: Embedding, points: np.ndarray, prior: np.ndarray, is_positive: np.ndarray
    ) -> "Ranker":
        """Fit a kernel logistic regression whose prior mean reproduces the detector's ranking.

        Args:
            embedding: The embedding that produced `points`.
            points: The (n, d) coordinates of the labelled samples.
            prior: Their rows of `compute_prior_terms`.
            is_positive: Their (n,) boolean labels.
        """
        centres = points[_select_centres(is_positive)]
        prior_offset = np.eye(prior.shape[1])[0] * prior[:, 0].mean()
        basis = _build_design_matrix(points, prior - prior_offset, centres).astype(float)
        prior_mean = np.zeros(basis.shape[1])
        prior_mean[:2] = PRIOR_INTERCEPT, PRIOR_SLOPE
        weights = _fit_map_weights(basis, prior_mean, _build_prior_precision(centres), is_positive)
        weights[0] -= weights[1] * prior_offset[0]
        return cls(embedding, centres, weights.astype(np.float32))

    def compute_log_odds(self, points: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """Return the (n,) log odds for embedded `points` and their `prior` terms."""
        score = np.empty(len(points))
        for chunk in _split_rows(len(points)):
            score[chunk] = (
                _build_design_matrix(points[chunk], prior[chunk], self.centres) @ self.weights
            )
        return score

    def rerank(self, table: FeatureTable, score: np.ndarray, columns: Columns) -> np.ndarray:
        """Return (N,) new scores for `table`, from the detector's `score` and `columns`.

        The table is read in chunks, so it may have any length.
        """
        prior = compute_prior_terms(score, columns)
        return np.concatenate(
            [
                self.compute_log_odds(self.embedding.points(table, c), prior[c])
                for c in _split_rows(len(table))
            ]
        )


@dataclass(frozen=True)
class SimilarityRanker:
    """Scores a sample by its distance to the mean minus its distance to the nearest example.

    The distance to the examples alone would favour typical samples, which are close to all others.
    """

    embedding: Embedding
    centres: np.ndarray  # (n, d): the examples

    @classmethod
    def from_examples(cls, examples: np.ndarray, table: FeatureTable) -> "SimilarityRanker":
        """Fit a ranker to example rows.

        Args:
            examples: The (n, D) features of the examples, in the column order of `table`.
            table: The population that defines a typical sample.
        """
        examples = subsample_evenly(examples, MAX_CENTRES)
        embedding = Embedding.fit(table, examples)
        return cls(embedding, embedding.points(FeatureTable(examples, table.names)))

    def rerank(self, table: FeatureTable, score: np.ndarray, columns: Columns) -> np.ndarray:
        """Return (N,) new scores for `table`. The detector's `score` and `columns` are ignored."""
        similarity = np.empty(len(table))
        for chunk in _split_rows(len(table)):
            points = self.embedding.points(table, chunk)
            nearest = np.sqrt(compute_squared_distances(points, self.centres).min(1).clip(0))
            similarity[chunk] = RARITY_WEIGHT * np.linalg.norm(points, axis=1) - nearest
        return similarity


def compute_prior_terms(score: np.ndarray, columns: Columns) -> np.ndarray:
    """Return the detector's `score` as a normal quantile, then its score for each kind.

    With these terms a few labels can select a kind, long before they could identify its features.
    """
    prior = np.zeros((len(score), 1 + len(KIND_COLUMNS)), np.float32)
    prior[:, 0] = special.ndtri(stats.rankdata(score) / (len(score) + 1))
    for index, name in enumerate(KIND_COLUMNS, 1):
        if name in columns:
            prior[:, index] = columns[name] - 1  # 0 at the 90th percentile
    return prior


def subsample_evenly(rows: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` evenly spaced elements of `rows`."""
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).round().astype(int)]


def compute_squared_distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    squared_distances = points @ (-2 * others.T)
    squared_distances += np.square(points).sum(1)[:, None]
    squared_distances += np.square(others).sum(1)
    return squared_distances


def _split_rows(length: int) -> list[slice]:
    return [slice(start, start + CHUNK_ROWS) for start in range(0, length, CHUNK_ROWS)]


def _standardise(values: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Standardise `values` and compress outliers with asinh, so that their labels generalise."""
    return np.arcsinh((values - mean) / (2 * spread))


def _fit_principal_axes(sample: np.ndarray) -> np.ndarray:
    """Return the principal axes of `sample`, scaled so that its rms radius is 1."""
    sample, axes = sample - sample.mean(0), np.eye(sample.shape[1])
    if sample.shape[1] > MAX_DIMENSIONS:
        from sklearn.utils.extmath import randomized_svd

        axes = randomized_svd(sample, MAX_DIMENSIONS, random_state=0)[2].T
    return axes / (np.sqrt((sample @ axes).var(0).sum()) or 1)


def _select_centres(is_positive: np.ndarray) -> np.ndarray:
    """Select at most `MAX_CENTRES` labels, of which up to half are from the minority class."""
    minority, majority = sorted(
        (np.flatnonzero(is_positive), np.flatnonzero(~is_positive)), key=len
    )
    minority = subsample_evenly(minority, MAX_CENTRES // 2)
    return np.concatenate([minority, subsample_evenly(majority, MAX_CENTRES - len(minority))])


def _evaluate_kernel(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Evaluate an exponential kernel, whose long tail lets a label affect distant samples."""
    # The offset stops the square root from amplifying rounding errors near zero.
    return np.exp(np.sqrt(compute_squared_distances(points, centres) + 1e-3) / -KERNEL_LENGTH_SCALE)


def _build_design_matrix(points: np.ndarray, prior: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the regression's design matrix, with columns in the order of `Ranker.weights`."""
    columns = np.ones((len(points), 1)), prior, points, _evaluate_kernel(points, centres)
    return np.concatenate(columns, axis=1, dtype=np.float32)


def _build_prior_precision(centres: np.ndarray) -> np.ndarray:
    """Return the precision matrix of the Gaussian prior on `Ranker.weights`."""
    count, dimensions = centres.shape
    stds = [OFFSET_SD, SLOPE_SD] + [KIND_SD] * len(KIND_COLUMNS) + [TREND_SD] * dimensions
    precision = np.diag([std**-2 for std in stds] + [1e-3] * count)
    precision[-count:, -count:] += _evaluate_kernel(centres, centres) / LOCAL_SD**2
    return precision


def _fit_map_weights(
    basis: np.ndarray, prior_mean: np.ndarray, precision: np.ndarray, is_positive: np.ndarray
) -> np.ndarray:
    """Return the maximum a posteriori weights. Böhning's curvature bound makes each step ascend."""
    inverse_curvature = np.linalg.inv(basis.T @ basis / 4 + precision)
    weights = prior_mean.copy()
    for _ in range(50):
        residual = is_positive - special.expit(basis @ weights)
        weights += inverse_curvature @ (basis.T @ residual - precision @ (weights - prior_mean))
    return weights
