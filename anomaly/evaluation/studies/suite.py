"""Execution of all optional studies. They take seconds, so a sweep's jobs skip them."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from anomaly.evaluation.evaluation import Evaluation
from anomaly.evaluation.schema import Section
from anomaly.evaluation.studies import completeness
from anomaly.evaluation.studies.chi_square import fit_chi_square
from anomaly.evaluation.studies.detector_comparison import DetectorComparison
from anomaly.evaluation.studies.populations import (
    compute_column_histograms,
    rank_separating_features,
)


@dataclass(frozen=True)
class Studies:
    """The results of the studies that apply to a run."""

    comparison: DetectorComparison
    recoveries: pd.DataFrame | None  # from `completeness.measure_recoveries`
    summary: Section  # sections of metrics.json, by key

    @classmethod
    def from_evaluation(
        cls,
        evaluation: Evaluation,
        column: str | None = None,
        strengths: Sequence[float] = (),
        repeats: int | None = None,
    ) -> "Studies":
        """Run every study that applies.

        Args:
            evaluation: The run and its references.
            column: The column to bin samples by; by default a redshift or a flux.
            strengths: The strengths to inject. Completeness is measured only if there are any.
            repeats: The number of copies of the data to inject into.

        Raises:
            InputError: If `column` is not a numeric column of the run or its labels.
        """
        run = evaluation.run
        histograms = compute_column_histograms(evaluation, column)  # first: it validates `column`
        injected = completeness.measure_recoveries(run, strengths, repeats) if strengths else None
        comparison, stats = (
            DetectorComparison.from_evaluation(evaluation),
            run.search.features.stats,
        )
        summary = {
            "comparison": comparison.summary,
            "separating_features": rank_separating_features(evaluation),
            "shares": histograms,
            "chi_square": fit_chi_square(stats["e_r"].astype(float)) if "e_r" in stats else None,
        }
        if injected is not None:
            threshold = {"threshold": completeness.compute_recovery_threshold(run)}
            summary["completeness"] = threshold | completeness.summarise_recoveries(injected)
        return cls(
            comparison, injected, {name: section for name, section in summary.items() if section}
        )
