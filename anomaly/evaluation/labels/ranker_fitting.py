"""Fitting of a ranker to a labels file, and updating of a finished run's rankers."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from anomaly.detectors.ranking.ranker import Columns, Ranker, SimilarityRanker
from anomaly.detectors.ranking.reranker import Reranker
from anomaly.evaluation.references import load_labels
from anomaly.io.manifest import compute_content_hash
from anomaly.io.tables.labels import read_label_cells
from anomaly.pipeline.run import Run
from anomaly.pipeline.search import Search
from anomaly.storage.output_directory import OutputDirectory
from anomaly.storage.ranker_file import RANKER_FILE, RankerChain, read_rankers


def fit_label_ranker(
    chain: RankerChain, search: Search, score: np.ndarray, columns: Columns, path: Path
) -> RankerChain:
    """Fit a ranker to the labels in `path`.

    Args:
        chain: The rankers that were applied before.
        search: The search whose samples are labelled.
        score: (N,) scores that do not depend on these labels.
        columns: The run's per-sample columns.
        path: The labels file.

    Returns:
        `chain` with the fitted ranker.

    Raises:
        InputError: If the file is invalid or matches no sample.
    """
    labels, table = load_labels(search.data, path), search.features
    ranker: Ranker | SimilarityRanker
    if labels.is_outlier.all():  # without negative labels, rank by similarity
        ranker = SimilarityRanker.from_examples(table.values[np.sort(labels.rows)], table)
    else:
        ranker = Reranker(table, score, columns).fit_ranker(labels.rows, labels.is_outlier)
    return replace(
        chain, own=ranker, answers_hash=compute_content_hash(path), domains=search.data.domains
    )


def load_current_rankers(run: Run) -> RankerChain:
    """Return the run's rankers. Refit, which reads the data, only if the labels have changed."""
    chain, labels_path = read_rankers(run.directory), run.directory / "labels.csv"
    if not (labels_path.is_file() and any(read_label_cells(labels_path)["is_outlier"])):
        if chain.own or not run.settings.learn:
            return chain
        labels_path = Path(str(run.settings.labels))  # release 0.1 stored no ranker
    if chain.own and chain.answers_hash == compute_content_hash(labels_path):
        return chain
    score = run.score_before_answers.to_numpy()
    return fit_label_ranker(chain, run.search, score, run.scores, labels_path)


def save_rankers(run: Run) -> None:
    """Write the run's current rankers, so that they can be reused without its data."""
    if (chain := load_current_rankers(run)).own:
        directory = OutputDirectory(run.directory)
        with (
            directory.acquire_lock(wait=True),
            directory.manifest.write_file(RANKER_FILE, "detection") as path,
        ):
            path.write_text(chain.to_json())
