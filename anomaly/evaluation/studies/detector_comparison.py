"""Comparison of a run with other detectors and settings, on the same features."""

from dataclasses import dataclass, replace

import numpy as np

from anomaly.config.build import build_default_detector
from anomaly.detectors.base import Detector, Workspace
from anomaly.evaluation.evaluation import Evaluation
from anomaly.evaluation.metrics.classification import (
    MethodResult,
    compute_chance_metrics,
    compute_matthews_matrix,
    compute_method_metrics,
    compute_ranking_metrics,
    flag_top_scores,
    has_both_classes,
)
from anomaly.evaluation.metrics.reference_metrics import (
    build_method_results,
    compute_ranking_score,
    get_unsupervised_column,
)
from anomaly.evaluation.schema import Section
from anomaly.evaluation.subsampling import subsample_rows
from anomaly.io.cache import compute_digest
from anomaly.pipeline.search import Search
from anomaly.samples import FeatureTable, Footprints

# Flag counts per 10,240 patches, from the sky paper's Table 2, which gives none for E_max.
PAPER_SAMPLES = 10_240
PAPER_DETECTORS: dict[str, tuple[str, str, int, dict[str, object]]] = {
    "statistical": ("statistical", "count", 200, {}),
    "dbscan": ("dbscan", "count", 210, {}),
    "e_r": ("reconstruction", "M", 300, {"error": "e_r"}),
    "e_max": ("reconstruction", "M", 300, {"error": "e_max"}),
}
NEIGHBOR_RANKS = (1, 2, 3, 5, 10, 20, 50)
# A neighbour search costs samples² × features operations, so larger runs are subsampled.
_MAX_SAMPLES, _MAX_OPERATIONS = 20_480, 1e11


@dataclass(frozen=True)
class DetectorComparison:
    """The results of the run, the sky paper's detectors and brightness on the same rows."""

    rows: np.ndarray  # of the samples compared
    methods: dict[str, MethodResult]  # on those rows
    summary: Section

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> "DetectorComparison":
        """Run each of `PAPER_DETECTORS` that supports the run's features."""
        run, search = evaluation.run, evaluation.run.search
        sample_count, feature_count = search.features.values.shape
        rows = subsample_rows(
            sample_count, min(_MAX_SAMPLES, int(np.sqrt(_MAX_OPERATIONS / feature_count)))
        )
        feature_subset = _FeatureSubset(evaluation, rows)
        run_result, brightness = build_method_results(
            run, rows, feature_subset.score_column
        ).values()
        detectors = {"run": run_result}
        for title, (name, key, count, settings) in PAPER_DETECTORS.items():
            flag_count = max(1, round(count * len(rows) / PAPER_SAMPLES))
            # The paper's patches are random. On a grid, those of one object would hide it.
            if name == "dbscan" and run.settings.data.arguments.get("random_patches"):
                settings = {"exclude_overlaps": False}
            if search.supports_detector(
                detector := build_default_detector(name, **settings, **{key: flag_count})
            ):
                detectors[title] = feature_subset.run_detector(detector)
        methods = detectors | {"brightness": brightness}
        summary: Section = {"samples": len(rows), "matthews": compute_matthews_matrix(detectors)}
        if mask := evaluation.mask:
            summary["mask"] = feature_subset.evaluate_methods(
                methods, np.arange(sample_count), mask.fractions > mask.p
            )
        if evaluation.outliers and feature_subset.truth is not None:
            summary["outliers"] = feature_subset.evaluate_methods(methods, *evaluation.outliers)
        if "neighbors" in run.candidates:
            summary["effect_of_r"] = feature_subset.evaluate_neighbor_ranks(run_result, brightness)
        return cls(rows, methods, summary)


class _FeatureSubset:
    """A subset of the run's features, with its true classes where they are known."""

    def __init__(self, evaluation: Evaluation, rows: np.ndarray) -> None:
        self.run, self.rows = evaluation.run, rows
        label_column = evaluation.labels.summary["judged_column"] if evaluation.labels else "score"
        self.score_column = (
            get_unsupervised_column(self.run) if label_column == "score" else label_column
        )
        self.table, self.workspace = _select_feature_rows(self.run.search, rows)
        truth_rows, truth = evaluation.outliers or (np.zeros(0, int), np.zeros(0, bool))
        _, self.evaluated_indices, truth_indices = np.intersect1d(
            rows, truth_rows, return_indices=True
        )
        self.truth = truth[truth_indices] if has_both_classes(truth[truth_indices]) else None

    def run_detector(self, detector: Detector) -> MethodResult:
        detection = detector.detect_excluding_artefacts(self.table, self.workspace)
        artefacts = self.run.scores.filter(["artefact"]).iloc[self.rows]
        return MethodResult(
            compute_ranking_score(artefacts.assign(score=detection.score)), detection.flagged
        )

    def evaluate_methods(
        self, methods: dict[str, MethodResult], truth_rows: np.ndarray, truth: np.ndarray
    ) -> Section:
        """Compute each method's metrics over all `truth_rows`, whose classes are `truth`.

        The run, brightness and chance are exact. The other `methods` cover only `self.rows`, so
        their metrics are estimates from that random subset, with the flag count scaled up.
        """
        _, subset, indices = np.intersect1d(self.rows, truth_rows, return_indices=True)
        table = compute_method_metrics(
            {name: method.select_rows(subset) for name, method in methods.items()}, truth[indices]
        )
        if len(subset) == len(truth_rows):
            return table
        for metrics in table.values():
            metrics["flagged"] = round(metrics["flagged"] * len(truth_rows) / len(subset))
        return table | compute_method_metrics(
            build_method_results(self.run, truth_rows, self.score_column), truth
        )

    def evaluate_neighbor_ranks(
        self, run_result: MethodResult, brightness: MethodResult
    ) -> Section:
        """Return the metrics of `detector=neighbor` at each R, and its overlap with the run."""
        run_arguments = self.run.settings.detector.arguments
        inherited_arguments = {
            k: run_arguments[k]
            for k in ("weights", "pca", "exclude_overlaps")
            if k in run_arguments
        }
        count = min(max(10, int(run_result.flagged.sum())), len(self.rows))
        by_rank = {}
        for rank in NEIGHBOR_RANKS:
            detector = build_default_detector("neighbor", R=rank, **inherited_arguments)
            if self.run.search.supports_detector(detector) and rank < len(self.rows):
                score = self.run_detector(detector).score
                overlap = (
                    flag_top_scores(score, count) & flag_top_scores(run_result.score, count)
                ).sum() / count
                by_rank[rank] = {"shared": overlap} | self._evaluate_ranking(score)
        chance = {} if self.truth is None else compute_chance_metrics(0, self.truth)
        return {
            "best": count,
            "R": by_rank,
            "run": self._evaluate_ranking(run_result.score),
            "brightness": self._evaluate_ranking(brightness.score),
            "chance": {name: chance[name] for name in self._evaluate_ranking(run_result.score)},
        }

    def _evaluate_ranking(self, score: np.ndarray) -> dict[str, float]:
        return (
            {}
            if self.truth is None
            else compute_ranking_metrics(score[self.evaluated_indices], self.truth)
        )


def _select_feature_rows(search: Search, rows: np.ndarray) -> tuple[FeatureTable, Workspace]:
    table, key = search.features, search.features_key
    if len(rows) < len(table):
        footprints = table.footprints
        key = compute_digest(key, "random rows", len(rows))
        table = replace(
            table,
            values=table.values[rows],
            stats={name: stat[rows] for name, stat in table.stats.items()},
            footprints=footprints and Footprints(footprints.centres[rows], footprints.radius),
            is_artefact=None if table.is_artefact is None else table.is_artefact[rows],
        )
    return table, Workspace(search.devices.torch_device, None, search.data.cache, key)
