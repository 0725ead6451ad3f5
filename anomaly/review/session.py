"""The state of one run under review: its answers, queue and cards."""

import logging
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from anomaly.detectors.ranking.reranker import Reranker
from anomaly.errors import InputError
from anomaly.evaluation.labels.matching import LabelMatcher
from anomaly.geometry import POSITION_COLUMNS
from anomaly.io.cache import compute_digest
from anomaly.io.tables import take_rows
from anomaly.pipeline.candidates import locate_hits, select_candidates
from anomaly.pipeline.run import Run
from anomaly.review.answers import AnswerFile
from anomaly.review.cards import CardRenderer
from anomaly.review.neighbors import parse_neighbor_rows
from anomaly.review.queue import ReviewQueue

log = logging.getLogger(__name__)


class ReviewSession:
    """Connects a run's labels file, review queue and card renderer.

    Args:
        run: A finished detection. Answers are saved in its `labels.csv`.
        classes: The class names to suggest.
        previous_labels: A labels file whose answers are copied into the run's.

    Raises:
        InputError: If a labels file is invalid, or `previous_labels` matches no sample.
    """

    def __init__(self, run: Run, classes: list[str], previous_labels: Path | None = None) -> None:
        self._run, self.name, self.classes = run, run.directory.name, classes
        self.key = compute_digest(str(run.directory), run.record.key)  # for browser storage
        scores, data = run.scores, run.search.data
        self.ids: list[str] = scores["id"].tolist()
        positions, hits = locate_hits(data, scores)
        self._table = scores.assign(**positions)
        self.answers = AnswerFile(
            run.directory / "labels.csv", LabelMatcher.from_data(data, positions, hits)
        )
        if previous_labels := previous_labels or self._get_training_labels_path():
            log.info(
                "Copied %d answers from %s.",
                self.answers.import_answers(previous_labels),
                previous_labels,
            )

        log.info("Preparing the queue of %s samples.", f"{len(scores):,}")
        prior = run.score_before_answers
        candidates = select_candidates(data, scores.assign(score=prior), None)
        self.object_count = len(candidates)
        ranker = Reranker(run.search.features, prior.to_numpy(), scores)
        self._queue = ReviewQueue(
            ranker, candidates, hits, overlapping=data.coverage.footprints is not None
        )
        self.neighbor_rows = parse_neighbor_rows(run.candidates, pd.Index(self.ids))
        self.cards = CardRenderer(run, positions, candidates["rank"])
        self.cards.build_card(int(candidates.index[0]))  # load the model before the first request

    def get_next_rows(self, count: int, skipped_rows: Collection[int] = ()) -> list[int]:
        return self._queue.get_next_rows(self._get_binary_labels, count, skipped_rows)

    def find_similar_rows(self, row: int, count: int) -> list[int]:
        return self._queue.find_similar_rows(row, count, self._get_binary_labels())

    def get_answered_rows(self, answer: str | None = None) -> list[int]:
        """Return the rows with `answer`, or if None with any user input; newest first."""
        answers = self.answers.get_answers_by_row()
        rows = [
            row
            for row, stored_answer in answers.items()
            if (stored_answer.answer == answer if answer else any(stored_answer.content))
        ]
        return sorted(rows, key=lambda row: answers[row].time)[::-1]

    def build_accepted_table(self) -> pd.DataFrame:
        """Return the objects labelled interesting, joined with this run's columns for them.

        Raises:
            InputError: If there are none.
        """
        labels, rows = self.answers.get_interesting_table()
        if labels.empty:
            raise InputError("There is nothing to export yet. Mark something as interesting.")
        measured = self._table.iloc[rows[rows >= 0]]
        if len(measured):
            measured = measured.assign(
                **self._run.search.data.photometry.measure_candidates(measured)
            )
        candidates = self._run.candidates
        candidates = candidates[candidates.columns.difference(measured.columns, sort=False)]
        run_columns = pd.concat(
            [take_rows(t, t.index.get_indexer(rows)) for t in (measured, candidates)], axis=1
        )
        positions = run_columns[POSITION_COLUMNS].fillna(labels[POSITION_COLUMNS]).astype(float)
        label_columns, run_columns = (
            table.drop(columns=["id", *POSITION_COLUMNS]) for table in (labels, run_columns)
        )
        label_columns = label_columns.rename(
            columns={name: f"{name}_labels" for name in run_columns}
        )
        return pd.concat([labels["id"], positions, label_columns, run_columns], axis=1)

    def _get_binary_labels(self) -> dict[int, bool]:
        """Return whether each answered row is interesting."""
        answers = self.answers.get_answers_by_row().items()
        return {
            row: stored_answer.answer == "interesting"
            for row, stored_answer in answers
            if stored_answer.answer
        }

    def _get_training_labels_path(self) -> Path | None:
        """Return the labels that the run was fitted to, unless it has its own labels.csv."""
        source = self._run.settings.labels if self._run.settings.learn else None
        is_first_review = source and Path(source).is_file() and not self.answers.path.exists()
        return Path(source) if source and is_first_review else None
