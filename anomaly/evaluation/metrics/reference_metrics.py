"""A run's metrics against a mask, a catalogue or labels, with brightness and chance baselines."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.evaluation.crossmatch.extents import ExtendedObjects
from anomaly.evaluation.crossmatch.positions import (
    MatchedPairs,
    compute_expected_recovered,
    compute_list_average_precision,
    count_recovered_by_rank,
)
from anomaly.evaluation.labels.held_out import select_held_out_labels
from anomaly.evaluation.metrics import bootstrap
from anomaly.evaluation.metrics.brightness_baseline import (
    compute_brightness_scores,
    select_brightest_candidates,
)
from anomaly.evaluation.metrics.classification import (
    MethodResult,
    compute_method_metrics,
    flag_top_scores,
    has_both_classes,
)
from anomaly.evaluation.references import Catalogue, Labels
from anomaly.evaluation.schema import Section
from anomaly.pipeline.candidates import get_artefact_mask
from anomaly.pipeline.run import Run

# The metrics in a sweep's table for each reference, in order of priority.
HEADLINE_METRICS = {
    "mask": ("matthews", "precision", "recall", "auroc", "average_precision"),
    "catalogue": ("average_precision", "f1", "found_in_head", "found"),
    "labels": ("average_precision", "auroc", "matthews"),
}
PRECISION_RANKS = (10, 20, 50, 100, 200)
DEPTH_PER_OBJECT = 1.25  # the length of the list's head, per catalogued object


def compute_ranking_score(scores: pd.DataFrame, column: str = "score") -> np.ndarray:
    """Return the scores with likely artefacts below all others, as in the list of candidates."""
    score = scores[column].to_numpy(float)
    return score - get_artefact_mask(scores) * (2 * np.ptp(score) or 1)


def get_non_artefact_rows(scores: pd.DataFrame) -> np.ndarray:
    """Return the rows that are not likely artefacts, or all rows if every one is."""
    is_artefact = get_artefact_mask(scores)
    return np.flatnonzero(~is_artefact | is_artefact.all())


def get_unsupervised_column(run: Run) -> str:
    """Return the name of the score column that was not fitted to labels."""
    return "detector_score" if run.settings.learn else "score"


def build_method_results(
    run: Run, rows: np.ndarray, column: str = "score"
) -> dict[str, MethodResult]:
    """Return the methods to compare on these rows: the run, and brightness with as many flags."""
    run_result = MethodResult(
        compute_ranking_score(run.scores, column), run.scores["flagged"].to_numpy()
    ).select_rows(rows)
    brightness = compute_ranking_score(compute_brightness_scores(run.search.data, rows))
    return {
        "run": run_result,
        "brightness": MethodResult(
            brightness, flag_top_scores(brightness, run_result.flagged.sum())
        ),
    }


@dataclass(frozen=True)
class MaskMetrics:
    """Metrics against a foreground mask: a sample is positive if its fraction exceeds `p`."""

    path: Path
    fractions: np.ndarray  # (N,) masked fraction of each sample
    p: float
    summary: Section

    @classmethod
    def from_run(cls, run: Run, path: Path, p: float) -> "MaskMetrics":
        fractions = run.search.data.coverage.compute_masked_fractions(path)
        masked = fractions > p
        summary = {"file": str(path), "p": p, "masked": int(masked.sum())}
        methods = build_method_results(run, np.arange(len(masked)))
        return cls(
            path, fractions, p, summary | {"methods": compute_method_metrics(methods, masked)}
        )

    @property
    def headline_keys(self) -> tuple[str, ...]:
        return () if self.unusable_reason else HEADLINE_METRICS["mask"]

    @property
    def unusable_reason(self) -> str | None:
        """Why the mask defines no metric, or None if it defines them."""
        masked = self.fractions > self.p
        if has_both_classes(masked):
            return None
        return f"{'every' if masked.any() else 'no'} sample is masked by more than p={self.p}."


@dataclass(frozen=True)
class CatalogueMetrics:
    """Retrieval metrics of the candidate list against a catalogue."""

    catalogue: Catalogue
    matches: pd.DataFrame  # a row per candidate, on the candidates' index
    recovered_by_rank: dict[str, np.ndarray]  # by method, the cumulative object count
    summary: Section

    @classmethod
    def from_run(cls, run: Run, catalogue: Catalogue) -> "CatalogueMetrics":
        candidates, objects = run.candidates, catalogue.objects
        candidate_count, flagged = len(candidates), candidates["flagged"].to_numpy()
        brightest = select_brightest_candidates(
            run.search.data, candidate_count, at_peaks="peak_x" in run.scores
        )
        run_pairs, brightness_pairs = (
            objects.find_pairs(table).select_nearest() for table in (candidates, brightest)
        )
        chance_recovered, chance_matched_count = _compute_chance_recovery(
            run, catalogue.sample_pairs.select_nearest()
        )
        recovered = {
            "run": count_recovered_by_rank(run_pairs, candidate_count),
            "brightness": count_recovered_by_rank(brightness_pairs, candidate_count),
            "chance": chance_recovered,
        }
        matched_counts = {
            "run": len(np.unique(run_pairs.query_indices)),
            "brightness": len(np.unique(brightness_pairs.query_indices)),
            "chance": chance_matched_count,
        }
        depth = int(
            np.clip(
                round(DEPTH_PER_OBJECT * len(objects)), min(10, candidate_count), candidate_count
            )
        )
        flag_count = int(flagged.sum())
        flagged_recovered = {
            name: curve[flag_count - 1] if flag_count else 0 for name, curve in recovered.items()
        }
        flagged_recovered["run"] = len(
            np.unique(run_pairs.object_indices[flagged[run_pairs.query_indices]])
        )
        methods = {
            name: {
                "average_precision": compute_list_average_precision(curve, len(objects)),
                "f1": 2 * flagged_recovered[name] / max(flag_count + len(objects), 1),
                "found_in_head": curve[depth - 1],
                "found": curve[-1],
                "known_candidates": matched_counts[name],
            }
            for name, curve in recovered.items()
        }
        summary = {
            "file": str(catalogue.path),
            "listed": catalogue.positioned_count,
            "in_footprint": len(objects),
            "radius_deg": objects.radius_deg,
            "by_size": isinstance(objects, ExtendedObjects),
            "head": depth,
            "methods": methods,
        }
        return cls(catalogue, catalogue.match_candidates(candidates), recovered, summary)

    @property
    def headline_keys(self) -> tuple[str, ...]:
        return () if self.unusable_reason else HEADLINE_METRICS["catalogue"]

    @property
    def unusable_reason(self) -> str | None:
        """Why the catalogue defines no metric, or None if it defines them."""
        if len(self.catalogue.objects):
            return None
        return "none of its objects lies on the data. Is its RA in hours?"


@dataclass(frozen=True)
class LabelMetrics:
    """Classification metrics on the labelled samples that the run was not fitted to."""

    labels: Labels
    rows: np.ndarray  # the labelled samples that are evaluated
    truth: np.ndarray
    methods: dict[str, MethodResult]  # on those rows
    summary: Section

    @classmethod
    def from_run(cls, run: Run, labels: Labels) -> "LabelMetrics":
        is_held_out, column, note = select_held_out_labels(run, labels)
        rows, truth = labels.rows[is_held_out], labels.is_outlier[is_held_out]
        methods = build_method_results(run, rows, column)
        table: Section = compute_method_metrics(methods, truth)
        if has_both_classes(truth):
            ks = [k for k in PRECISION_RANKS if k <= len(rows)]
            for name, (score, _) in methods.items():
                table[name] |= bootstrap.compute_precision_at_k(score, truth, ks)
                table[name]["intervals"] = bootstrap.compute_bootstrap_intervals(score, truth, ks)
            table["chance"] |= {f"precision_at_{k}": float(truth.mean()) for k in ks}
        summary = {
            "file": str(labels.path),
            "labelled": len(rows),
            "outliers": int(truth.sum()),
            "judged_column": column,
            "note": note,
            "methods": table,
        }
        return cls(labels, rows, truth, methods, summary)

    @property
    def headline_keys(self) -> tuple[str, ...]:
        return () if self.unusable_reason else HEADLINE_METRICS["labels"]

    @property
    def unusable_reason(self) -> str | None:
        """Why the labels define no metric, or None if they define them."""
        if has_both_classes(self.truth):
            return None
        if self.truth.any():
            return "every labelled sample is an outlier. Label some ordinary samples too."
        return "no labelled sample is an outlier. Label some outliers too."


def _compute_chance_recovery(run: Run, pairs: MatchedPairs) -> tuple[np.ndarray, float]:
    """Return a random list's expected recovered objects by rank, and its matched candidates.

    Likely artefacts are excluded, or any method would beat chance in a field full of stars.
    """
    eligible_rows, candidate_count = get_non_artefact_rows(run.scores), len(run.candidates)
    is_eligible = np.isin(pairs.query_indices, eligible_rows)
    pairs, depth = (
        MatchedPairs(*(column[is_eligible] for column in pairs)),
        min(candidate_count, len(eligible_rows)),
    )
    recovered = np.pad(
        compute_expected_recovered(pairs, len(eligible_rows), depth),
        (0, candidate_count - depth),
        "edge",
    )
    return recovered, depth * len(np.unique(pairs.query_indices)) / len(eligible_rows)
