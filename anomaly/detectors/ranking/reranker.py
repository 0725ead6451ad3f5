"""Active learning: a ranking that starts as the detector's and adapts to a reviewer's labels."""

import numpy as np

from anomaly.detectors.ranking.ranker import (
    FIT_ROWS,
    Columns,
    Embedding,
    Ranker,
    compute_prior_terms,
    compute_squared_distances,
    subsample_evenly,
)
from anomaly.samples import FeatureTable

POOL_ROWS = 2**15  # the maximum number of samples that are scored exactly after each label
# The exploration period is interpolated from the fraction of positive labels. Positive labels would
# fill the queue with one kind, whereas negative labels already diversify it.
EXPLORE_POSITIVE_FRACTIONS, EXPLORE_PERIODS = (0.25, 0.75), (20, 5)
EXPLORE_POOL_FRACTION = 0.05  # exploration draws from this top fraction of the detector's ranking


class Reranker:
    """Ranks the samples of one run with a `Ranker` fitted to the current labels.

    The methods are deterministic and keep no state between calls. In each, `rows` holds the indices
    of all labelled samples, and `interesting` their boolean labels.

    Args:
        table: The features of all samples, as a table or an (N, D) array.
        prior_score: The detector's (N,) scores.
        columns: The detector's output columns, of which the `score_<kind>` columns are used.
    """

    def __init__(
        self,
        table: FeatureTable | np.ndarray,
        prior_score: np.ndarray,
        columns: Columns | None = None,
    ) -> None:
        if isinstance(table, np.ndarray):
            table = FeatureTable(table, [str(column) for column in range(table.shape[1])])
        self._embedding = Embedding.fit(table)
        self._points = self._embedding.points(table)
        self._squared_norms = np.einsum("ij,ij->i", self._points, self._points)
        self._prior = compute_prior_terms(prior_score, {} if columns is None else columns)
        self._prior_order = np.argsort(-prior_score, kind="stable")

    def fit_ranker(self, rows: np.ndarray, interesting: np.ndarray) -> Ranker:
        """Fit a `Ranker` to the labels. The result does not depend on the order of `rows`."""
        order = np.argsort(rows)
        rows, is_positive = np.asarray(rows)[order], np.asarray(interesting, bool)[order]
        return Ranker.from_labels(
            self._embedding, self._points[rows], self._prior[rows], is_positive
        )

    def compute_scores(self, rows: np.ndarray, interesting: np.ndarray) -> np.ndarray:
        """Return the (N,) log odds of a positive label; in the detector's order without labels."""
        if len(rows) == 0:
            return self._prior[:, 0]
        return self.fit_ranker(rows, interesting).compute_log_odds(self._points, self._prior)

    def select_next_rows(
        self,
        rows: np.ndarray,
        interesting: np.ndarray,
        count: int,
        allowed: np.ndarray | None = None,
    ) -> np.ndarray:
        """Select the unlabelled rows to show next.

        They are the highest by `compute_scores`, except that one in 5 to 20 explores: among the
        detector's top samples, it is the farthest from all that were shown.

        Args:
            rows: The indices of the labelled samples.
            interesting: Their labels.
            count: The maximum number of rows to select.
            allowed: An (N,) mask of the rows that may be selected. The default is all rows.

        Returns:
            The row indices, in display order.
        """
        rows = np.asarray(rows, np.int64)
        is_pending = np.ones(len(self._prior), bool) if allowed is None else np.array(allowed, bool)
        is_pending[rows] = False
        count = min(count, int(is_pending.sum()))
        order = self._rank_unlabelled_rows(rows, interesting, is_pending, max(count, POOL_ROWS))
        ranked_rows = (row for row in order if is_pending[row])
        pool = self._prior_order[is_pending[self._prior_order]]
        pool = pool[: max(count, min(int(EXPLORE_POOL_FRACTION * len(is_pending)), 1000))]
        distances, shown, compared_count = np.full(len(pool), np.inf), list(rows), 0
        positive_fraction = np.count_nonzero(interesting) / max(len(rows), 1)
        period = round(np.interp(positive_fraction, EXPLORE_POSITIVE_FRACTIONS, EXPLORE_PERIODS))
        for position in range(len(rows) + 1, len(rows) + count + 1):
            if position % period:
                row = next(ranked_rows)
            else:
                new_points = self._points[shown[compared_count:]]
                distances = np.minimum(
                    distances, compute_squared_distances(self._points[pool], new_points).min(1)
                )
                row, compared_count = (
                    pool[np.where(is_pending[pool], distances, -1).argmax()],
                    len(shown),
                )
            is_pending[row] = False
            shown.append(row)
        return np.array(shown[len(rows) :], np.int64)

    def find_similar_rows(
        self, row: int, count: int, allowed: np.ndarray | None = None
    ) -> np.ndarray:
        """Return up to `count` `allowed` rows nearest to `row`, nearest first, excluding it."""
        distances = self._squared_norms - self._points @ (2 * self._points[row])
        distances[row] = np.inf
        if allowed is not None:
            distances[~allowed] = np.inf
        nearest = np.sort(np.argpartition(distances, min(count, len(distances) - 1))[:count])
        nearest = nearest[np.argsort(distances[nearest], kind="stable")]
        return nearest[np.isfinite(distances[nearest])]

    def _rank_unlabelled_rows(
        self, rows: np.ndarray, interesting: np.ndarray, is_pending: np.ndarray, max_count: int
    ) -> np.ndarray:
        """Return the pending rows by descending score, at most `max_count` if there are labels."""
        if len(rows) == 0:
            return self._prior_order[is_pending[self._prior_order]]
        ranker, candidates = self.fit_ranker(rows, interesting), np.flatnonzero(is_pending)
        if len(candidates) > max_count:
            approximate_scores = self._approximate_scores(ranker, rows)[candidates]
            candidates = np.sort(
                candidates[np.argpartition(-approximate_scores, max_count)[:max_count]]
            )
        score = ranker.compute_log_odds(self._points[candidates], self._prior[candidates])
        return candidates[np.argsort(-score, kind="stable")]

    def _approximate_scores(self, ranker: Ranker, labelled_rows: np.ndarray) -> np.ndarray:
        """Approximate the ranker's scores linearly, at a tenth of the cost per sample."""
        rows = np.append(labelled_rows, subsample_evenly(self._prior_order, FIT_ROWS))
        points, prior = self._points[rows], self._prior[rows]
        terms = np.column_stack([points, prior, self._squared_norms[rows], np.ones(len(rows))])
        coefficients = np.linalg.lstsq(terms, ranker.compute_log_odds(points, prior))[0].astype(
            np.float32
        )
        trend, slopes = np.split(coefficients[:-2], [points.shape[1]])
        return self._points @ trend + self._prior @ slopes + coefficients[-2] * self._squared_norms
