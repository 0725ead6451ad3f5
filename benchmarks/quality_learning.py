"""Gains from training and from labels: python -m benchmarks.quality_learning

It trains the default model on each set, without labels, which takes about two CPU minutes a set.
Settings were chosen on the development halves. Brackets hold 95% bootstrap intervals.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score

import anomaly
from anomaly.detectors.ranking.ranker import SimilarityRanker
from anomaly.detectors.ranking.reranker import Reranker
from benchmarks.quality_galaxies import (
    SETS,
    TARGETS,
    VIEW_COUNT,
    get_search,
    get_splits,
    load_outlier_mask,
)
from benchmarks.timing import REAL_DATA_DIRECTORY

RESAMPLES, EXAMPLES, LIKE_DEPTH = 200, 15, 20
REAL_TARGETS = [target for target in TARGETS if target.set != "simulated"]
MAIN_TARGETS = [target for target in REAL_TARGETS if target.condition == "is_outlier == 1"]


def bootstrap_ap(truth, score):
    """Return AP, then its bootstrap samples. Equal `truth` gives equal draws, so ratios pair."""
    rng, groups = np.random.default_rng(0), (np.flatnonzero(truth), np.flatnonzero(~truth))
    draws = [np.concatenate([rng.choice(g, len(g)) for g in groups]) for _ in range(RESAMPLES)]
    return np.array([average_precision_score(truth[r], score[r]) for r in [slice(None), *draws]])


def bootstrap_mean(values):
    draws = np.random.default_rng(0).choice(values, (RESAMPLES, len(values)))
    return np.append(np.mean(values), draws.mean(1))


def format_interval(values, digits=2):
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return f"{values[0]:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(title, *columns):
    print(f"\n{title}\n")
    print_row("Set", "Sought", *columns)
    print("|---" * (2 + len(columns)) + "|")


def print_unsupervised_table(results):
    print_heading("AP without labels", "Score", "Part", "Untrained", "Trained", "Ratio")
    ratios = {"whole": [], "held out": []}
    for target in REAL_TARGETS:
        truth, detections = load_labels(target), [result for _, result in results[target.set]]
        scores = {f"kind={target.kind}": [d.columns[f"score_{target.kind}"] for d in detections]}
        scores |= {"default": [d.score for d in detections]} if target in MAIN_TARGETS else {}
        for title, score_pair in scores.items():
            for split, ratio_samples in ratios.items():
                rows = get_splits(target.set)[split]
                before, after = (bootstrap_ap(truth[rows], score[rows]) for score in score_pair)
                print_row(
                    *target[:2],
                    title,
                    split,
                    *map(format_interval, (before, after, after / before)),
                )
                ratio_samples += [after / before] if title == "default" else []
    for split, ratio_samples in ratios.items():
        print_row(
            "Geometric mean",
            "",
            "default",
            split,
            "",
            "",
            format_interval(np.exp(np.log(ratio_samples).mean(0))),
        )


def print_review_table(results):
    print_heading(
        f"Found in {VIEW_COUNT} views", "Of", "The untrained list", "Its review", "Trained review"
    )
    for target in REAL_TARGETS:
        truth, viewed_rows = (
            load_labels(target),
            [np.argsort(-results[target.set][0][1].score)[:VIEW_COUNT]],
        )
        for table, detection in results[target.set]:
            ranker, rows = Reranker(table, detection.score, detection.columns), np.empty(0, int)
            while len(rows) < VIEW_COUNT:
                rows = np.append(rows, ranker.select_next_rows(rows, truth[rows], 1))
            viewed_rows.append(rows)
        result = [bootstrap_mean(np.isin(np.flatnonzero(truth), rows)) for rows in viewed_rows]
        print_row(
            *target[:2],
            str(truth.sum()),
            *(format_interval(truth.sum() * fraction, 0) for fraction in result),
        )


def print_ranker_table(results):
    columns = "Untrained default", "Ranker", "Ratio", "Trained ranker", "Ratio"
    print_heading("AP on the held-out half, of a ranker fitted on the other", *columns)
    for target in REAL_TARGETS:
        truth, splits = load_labels(target), get_splits(target.set)
        training_rows, held_out = np.flatnonzero(splits["development"]), splits["held out"]
        default = bootstrap_ap(truth[held_out], results[target.set][0][1].score[held_out])
        cells = []
        for table, detection in results[target.set]:
            ranker = Reranker(table, detection.score, detection.columns).fit_ranker(
                training_rows, truth[training_rows]
            )
            score = ranker.rerank(table, detection.score, detection.columns)
            precision = bootstrap_ap(truth[held_out], score[held_out])
            cells += [format_interval(precision), format_interval(precision / default)]
        print_row(*target[:2], format_interval(default), *cells)


def print_similarity_table(results):
    title = f"Share of the first {LIKE_DEPTH} that are of the kind of one example, for each in turn"
    print_heading(title, "Chance", "Untrained", "Trained")
    for target in REAL_TARGETS:
        truth, cells = load_labels(target), []
        for table, detection in results[target.set]:
            fractions = []
            for example in np.flatnonzero(truth & get_splits(target.set)["held out"])[:EXAMPLES]:
                similarity_ranker = SimilarityRanker.from_examples(table.values[[example]], table)
                score = similarity_ranker.rerank(table, detection.score, {})
                score[example] = -np.inf
                fractions.append(truth[np.argsort(-score)[:LIKE_DEPTH]].mean())
            cells.append(format_interval(bootstrap_mean(fractions)))
        print_row(*target[:2], f"{truth.mean():.2f}", *cells)


def load_labels(target):
    return load_outlier_mask(target.set, target.condition)


def detect_untrained_and_trained(name, directory):
    """Return the features and the detection of the untrained and of the trained model."""
    model = anomaly.train(*SETS[name], f"output_dir={directory / name}")
    return [
        (s.features, s.detect())
        for s in (get_search(name), get_search(name, f"checkpoint={model}"))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, help="keeps the trained models for reuse")
    arguments = parser.parse_args()
    if missing := [
        s.set for s in MAIN_TARGETS if not (REAL_DATA_DIRECTORY / "galaxies" / s.set).is_dir()
    ]:
        print(f"Skipped: {missing[0]} is not under {REAL_DATA_DIRECTORY}. Set ANOMALY_TEST_DATA.")
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.directory or Path(temporary_directory)
        results = {
            target.set: detect_untrained_and_trained(target.set, directory)
            for target in MAIN_TARGETS
        }
    for table in (
        print_unsupervised_table,
        print_review_table,
        print_ranker_table,
        print_similarity_table,
    ):
        table(results)


if __name__ == "__main__":
    main()
