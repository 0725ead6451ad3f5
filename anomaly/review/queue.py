"""The order in which candidates are reviewed, and similarity search among them."""

import threading
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from anomaly.detectors.ranking.reranker import Reranker
from anomaly.geometry import SkyIndex, angle_to_chord, chord_to_deg
from anomaly.pipeline.candidates import get_artefact_mask
from anomaly.samples import Footprints

PREFETCH_COUNT = 100  # extra rows to rank, so that skipping needs no new ranking
# In a larger run, only a shortlist is ranked: the detector's top unanswered candidates, plus
# those most similar to the most recent interesting ones.
SHORTLIST_SIZE, MAX_EXAMPLES, SIMILAR_PER_EXAMPLE = 200_000, 32, 1000
SAME_SOURCE_RADIUS = angle_to_chord(0.3 / 3600)  # the offset of one source between two images


class ReviewQueue:
    """The run's distinct objects, ordered by a ranker fitted to the answers; artefacts last.

    Args:
        ranker: Orders rows given the answers.
        candidates: All distinct objects, best first, indexed by row.
        hits: The footprints of all samples.
        overlapping: Whether a sample that was merged into a candidate shows the same object.
            Otherwise it is a separate source, such as a star beside the candidate.
    """

    def __init__(
        self, ranker: Reranker, candidates: pd.DataFrame, hits: Footprints, *, overlapping: bool
    ) -> None:
        self._ranker, self._vectors, self._rows = ranker, hits.centres, candidates.index.to_numpy()
        self._radius = hits.radius if overlapping else min(hits.radius, SAME_SOURCE_RADIUS)
        self._is_candidate, self._is_artefact = np.zeros((2, len(self._vectors)), bool)
        self._is_candidate[self._rows] = True
        self._is_artefact[self._rows] = get_artefact_mask(candidates)
        self._get_similar_rows = lru_cache(4 * MAX_EXAMPLES)(
            lambda row: ranker.find_similar_rows(row, SIMILAR_PER_EXAMPLE, self._is_candidate)
        )
        self._lock = threading.Lock()
        self._ranked_answers: Mapping[int, bool] | None = None
        self._order, self._ranked_count = list[int](), 0

    def get_next_rows(
        self,
        get_answers: Callable[[], Mapping[int, bool]],
        count: int,
        skipped_rows: Collection[int] = (),
    ) -> list[int]:
        """Return the next `count` rows to review, excluding `skipped_rows`.

        `get_answers` returns whether each answered row is interesting. It is called under the lock,
        so that callers who waited for one ranking share the next.
        """
        with self._lock:
            answers, required_count = get_answers(), count + len(skipped_rows)
            if answers != self._ranked_answers or required_count > self._ranked_count:
                self._order = self._rank_pending_rows(answers, required_count + PREFETCH_COUNT)
                self._ranked_answers, self._ranked_count = answers, required_count + PREFETCH_COUNT
            return [row for row in self._order if row not in skipped_rows][:count]

    def find_similar_rows(self, row: int, count: int, answered: Collection[int]) -> list[int]:
        """Return the `count` other candidates most similar to `row`.

        A candidate whose answer is on another sample of its object is replaced by that sample.
        """
        answered_duplicates, same_object_row = (
            self._find_answered_duplicates(answered),
            self._match_to_candidates([row]).get(row),
        )
        similar_rows = [
            other
            for other in self._get_similar_rows(row)[: count + 1].tolist()
            if other != same_object_row
        ]
        return [answered_duplicates.get(other, other) for other in similar_rows[:count]]

    def _rank_pending_rows(self, answers: Mapping[int, bool], count: int) -> list[int]:
        rows, interesting = np.array(list(answers), int), np.array(list(answers.values()), bool)
        is_pending = self._is_candidate.copy()
        is_pending[[*answers, *self._find_answered_duplicates(answers)]] = False
        shortlist = np.zeros(len(is_pending), bool)
        shortlist[self._rows[is_pending[self._rows]][:SHORTLIST_SIZE]] = True
        if len(self._rows) > SHORTLIST_SIZE:
            for example in rows[interesting][-MAX_EXAMPLES:].tolist():
                shortlist[self._get_similar_rows(example)] = True
        is_pending &= shortlist
        order: list[int] = []
        for allowed in (is_pending & ~self._is_artefact, is_pending & self._is_artefact):
            if len(order) < count and allowed.any():
                order += self._ranker.select_next_rows(
                    rows, interesting, count - len(order), allowed
                ).tolist()
        return order

    def _find_answered_duplicates(self, answered: Collection[int]) -> dict[int, int]:
        """Map each candidate whose answer is on another sample of its object to that sample.

        That happens when the answers were given to an earlier detection.
        """
        candidate_by_row = self._match_to_candidates(answered)
        return {
            candidate: row
            for row, candidate in candidate_by_row.items()
            if candidate not in answered
        }

    def _match_to_candidates(self, rows: Collection[int]) -> dict[int, int]:
        """Map each non-candidate in `rows` to the candidate that is the same object, if any."""
        merged = np.array(list(rows), int)
        merged = merged[~self._is_candidate[merged]]
        if not len(merged):
            return {}
        radius_deg = float(chord_to_deg(self._radius))
        _, nearest = self._index.find_nearest(self._vectors[merged], radius_deg)
        is_matched = nearest >= 0
        return dict(
            zip(merged[is_matched].tolist(), self._rows[nearest[is_matched]].tolist(), strict=True)
        )

    @cached_property
    def _index(self) -> SkyIndex:
        return SkyIndex(self._vectors[self._rows])
