"""The report's verdict on a ranking, from a binomial test against chance."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from anomaly.evaluation.evaluation import Evaluation
from anomaly.evaluation.metrics.classification import flag_top_scores
from anomaly.evaluation.metrics.reference_metrics import CatalogueMetrics, LabelMetrics
from anomaly.pipeline.run import Run
from anomaly.report.formatting import format_count, format_count_with_verb, format_number, pluralise
from anomaly.report.training_log import get_training_warning

_MIN_KNOWN_COUNT = 5  # known objects that the test needs
_SIGNIFICANCE_LEVEL = 0.01
_MIN_HEAD_LENGTH, _TOP_FRACTION = 10, 0.3


class Reliability(NamedTuple):
    """A one-sentence verdict, and the evidence for it."""

    verdict: str
    evidence: str
    is_warning: bool = False


class _Recovery(NamedTuple):
    """The number of known objects among each method's top `head` candidates."""

    recovered: dict[str, float]
    head: int
    known_count: int
    head_title: str
    known_title: str


def assess_reliability(evaluation: Evaluation) -> Reliability:
    """Assess the run by its first usable reference. A mask marks foregrounds, so is never used."""
    run, labels = evaluation.run, evaluation.labels
    if warning := get_training_warning(run):
        return Reliability("Do not trust this list.", warning, is_warning=True)
    causes = []
    for name in (name for name in evaluation.reference_order if name != "mask"):
        if name == "labels" and labels and labels.headline_keys and _is_biased_to_top(labels, run):
            return _describe_purity(labels, run)
        metrics = getattr(evaluation, name)
        reason = metrics.unusable_reason
        if recovery := _count_recovery(evaluation, name):
            if recovery.known_count >= _MIN_KNOWN_COUNT:
                return _test_recovery(recovery)
            known = format_count(recovery.known_count, "outlier" if name == "labels" else "object")
            reason = f"it has only {known} in this data, and the test needs {_MIN_KNOWN_COUNT}."
        causes.append(f"{Path(metrics.summary['file']).name} cannot be used to check it: {reason}")
    cause = " ".join(causes) or "No catalogue or labels were given to check it against."
    return Reliability(
        "The ranking is unchecked.", f"{cause} Inspect each image before you rely on it."
    )


def _is_biased_to_top(labels: LabelMetrics, run: Run) -> bool:
    """Return whether even the labelled inliers rank high, as they do after a review."""
    score = run.scores[labels.summary["judged_column"]].to_numpy()
    return bool(
        np.median(score[labels.rows[~labels.truth]]) > np.quantile(score, 1 - _TOP_FRACTION)
    )


def _describe_purity(labels: LabelMetrics, run: Run) -> Reliability:
    labelled = format_count(len(labels.rows), f"labelled {run.search.data.presentation.noun}")
    outliers = format_count_with_verb(int(labels.truth.sum()))
    return Reliability(
        f"Of {labelled} near the top, {outliers} marked as outliers.",
        "Only top-ranked samples are labelled, so the number that the list misses is unknown.",
    )


def _count_recovery(evaluation: Evaluation, name: str) -> _Recovery | None:
    labels, catalogue, run = evaluation.labels, evaluation.catalogue, evaluation.run
    if name == "labels" and labels and labels.headline_keys:
        return _count_label_recovery(labels, pluralise(run.search.data.presentation.noun))
    if name == "catalogue" and catalogue and catalogue.headline_keys:
        return _count_catalogue_recovery(catalogue, is_reranked="detector_score" in run.scores)
    return None


def _count_label_recovery(labels: LabelMetrics, nouns: str) -> _Recovery:
    truth, known = labels.truth, int(labels.truth.sum())
    head = min(max(known, _MIN_HEAD_LENGTH), len(truth) // 2)
    recovered = {
        name: truth[flag_top_scores(score, head)].sum()
        for name, (score, _) in labels.methods.items()
    }
    qualifier = (
        "" if labels.summary["judged_column"] == "score" else ", before it learnt from labels,"
    )
    titles = f"labelled {nouns}{qualifier}", f"outliers in {labels.labels.path.name}"
    return _Recovery(recovered | {"chance": head * truth.mean()}, head, known, *titles)


def _count_catalogue_recovery(metrics: CatalogueMetrics, *, is_reranked: bool) -> _Recovery:
    summary, title = metrics.summary, f"objects that {metrics.catalogue.path.name} lists here"
    title += ", including any that it learnt from" if is_reranked else ""
    recovered = {name: values["found_in_head"] for name, values in summary["methods"].items()}
    return _Recovery(recovered, summary["head"], summary["in_footprint"], "candidates", title)


def _test_recovery(recovery: _Recovery) -> Reliability:
    run_count, brightness_count, chance = (
        recovery.recovered[name] for name in ("run", "brightness", "chance")
    )
    evidence = (
        f"Its first {recovery.head:,} {recovery.head_title} include {run_count:,.0f} of the "
        f"{recovery.known_count:,} {recovery.known_title}. Ranking by brightness gives "
        f"{brightness_count:,.0f}, and a random order about {format_number(chance, 2)}."
    )
    if (
        binom.sf(run_count - 1, recovery.known_count, min(chance / recovery.known_count, 1))
        > _SIGNIFICANCE_LEVEL
    ):
        return Reliability(
            "The ranking is not clearly better than chance.", evidence, is_warning=True
        )
    if run_count <= brightness_count:
        return Reliability("The ranking beats chance, but not plain brightness.", evidence)
    return Reliability("The ranking beats both chance and plain brightness.", evidence)
