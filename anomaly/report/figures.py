"""Selection of the figures that apply to a run."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from anomaly.evaluation.evaluation import Evaluation
from anomaly.evaluation.metrics.classification import has_both_classes
from anomaly.evaluation.metrics.reference_metrics import get_non_artefact_rows
from anomaly.evaluation.studies import feature_space
from anomaly.evaluation.studies.suite import Studies
from anomaly.evaluation.subsampling import subsample_rows
from anomaly.pipeline.run import Run
from anomaly.report.formatting import METHOD_TITLES, pluralise
from anomaly.report.plots import distributions, quality
from anomaly.report.plots.sky_maps import SkyMapPlotter
from anomaly.report.training_log import read_training_log

NamedFigures = Iterator[tuple[str, list[Axes]]]
_HISTOGRAM_VALUES, _HISTOGRAM_FEATURES = 50_000, 8
_MIN_EMBEDDED_ROWS = 10
_PAPER_Q = 0.95


def iter_figures(evaluation: Evaluation, studies: Studies) -> NamedFigures:
    """Yield the name and panels of each figure that applies, under the caller's plot style."""
    if evaluation.run.scores["ra"].notna().any():
        yield from _iter_map_figures(evaluation, studies)
    yield from _iter_quality_figures(evaluation, studies)
    yield from _iter_model_figures(evaluation.run, studies)
    yield from _iter_feature_figures(evaluation, studies)


def _iter_map_figures(evaluation: Evaluation, studies: Studies) -> NamedFigures:
    run, catalogue = evaluation.run, evaluation.catalogue
    plotter, mask = SkyMapPlotter(run), evaluation.mask.path if evaluation.mask else None
    is_known = (catalogue.matches["status"] == "known").to_numpy() if catalogue else None
    yield "candidate_map", plotter.plot_candidates(is_known)
    yield "score_map", plotter.plot_columns({"Score": "score"})
    if plotter.is_tiled and "e_r" in run.scores:
        titles = {"E_r (scaled units²)": "e_r", "E_max (scaled units²)": "e_max"}
        yield "error_maps", plotter.plot_columns(titles)
    if mask:
        compared = run.scores.iloc[studies.comparison.rows]
        flagged = {
            METHOD_TITLES[name]: compared[method.flagged]
            for name, method in studies.comparison.methods.items()
            if name not in ("run", "e_max")
        }
        yield "detector_maps", plotter.plot_flags(flagged, mask)


def _iter_quality_figures(evaluation: Evaluation, studies: Studies) -> NamedFigures:
    run, summary, noun = evaluation.run, studies.summary, _get_noun(evaluation.run)
    if (catalogue := evaluation.catalogue) and catalogue.headline_keys:
        yield (
            "catalogue_yield",
            quality.plot_yield_by_rank(catalogue.recovered_by_rank, "Objects", "the candidates"),
        )
    if (labels := evaluation.labels) and labels.headline_keys:
        depth = max(len(run.candidates), int(labels.truth.sum()))
        recovered = {
            name: labels.truth[np.argsort(-score, kind="stable")[:depth]].cumsum()
            for name, (score, _) in labels.methods.items()
        }
        recovered["chance"] = labels.truth.mean() * np.arange(1, len(recovered["run"]) + 1)
        yield (
            "label_yield",
            quality.plot_yield_by_rank(recovered, "Outliers", f"labelled {pluralise(noun)}"),
        )
        yield "label_curves", quality.plot_roc_and_pr_curves(labels.methods, labels.truth)
    if mask := evaluation.mask:
        methods, fractions = studies.comparison.methods, mask.fractions[studies.comparison.rows]
        yield "mask_over_p", quality.plot_metrics_by_mask_threshold(methods, fractions, mask.p)
        if has_both_classes(fractions > mask.p):
            yield "mask_curves", quality.plot_roc_and_pr_curves(methods, fractions > mask.p)
            yield "swapped_roc", quality.plot_swapped_roc(methods, fractions)
    if "effect_of_r" in summary["comparison"]:
        yield "effect_of_r", quality.plot_effect_of_r(summary["comparison"]["effect_of_r"], noun)
    if "shares" in summary:
        accepted = "Outliers among them" if labels else "Known among them"
        yield "shares", quality.plot_group_fractions(summary["shares"], accepted)
    if "completeness" in summary:
        yield "completeness", quality.plot_completeness(summary["completeness"])


def _iter_model_figures(run: Run, studies: Studies) -> NamedFigures:
    table, nouns = run.search.features, pluralise(_get_noun(run))
    rows = get_non_artefact_rows(run.scores)
    score, flagged = (run.scores[name].to_numpy()[rows] for name in ("score", "flagged"))
    yield "scores", distributions.plot_scores(score, flagged, nouns)
    if "e_r" in table.stats:
        yield "errors", distributions.plot_errors(table, studies.summary.get("chi_square"), nouns)
    if bands := run.search.data.photometry.sample_band_pixels(_HISTOGRAM_VALUES):
        yield (
            "bands",
            distributions.plot_band_histograms(bands, run.search.data.photometry.band_units),
        )
    if run.training_directory and "train/loss" in (log := read_training_log(run)):
        lr_finder_path = run.training_directory / "lr_finder.csv"
        yield (
            "training",
            distributions.plot_training(
                log, pd.read_csv(lr_finder_path) if lr_finder_path.exists() else None
            ),
        )


def _iter_feature_figures(evaluation: Evaluation, studies: Studies) -> NamedFigures:
    run, table = evaluation.run, evaluation.run.search.features
    non_artefact_rows = table.non_artefact_rows
    values = table.values[
        non_artefact_rows[subsample_rows(len(non_artefact_rows), _MIN_EMBEDDED_ROWS * 100)]
    ]
    if len(non_artefact_rows) < _MIN_EMBEDDED_ROWS or np.count_nonzero(np.ptp(values, axis=0)) < 2:
        return
    separating = studies.summary.get("separating_features", {}).get("features", [])
    columns = [feature["column"] for feature in separating] or list(range(len(table.names)))
    columns = columns[:_HISTOGRAM_FEATURES]
    values = table.values[
        np.ix_(
            non_artefact_rows[subsample_rows(len(non_artefact_rows), _HISTOGRAM_VALUES)], columns
        )
    ]
    names = [table.names[n] for n in columns]
    yield "intervals", distributions.plot_intervals(values, names, get_central_fraction(run))
    yield (
        "variance",
        distributions.plot_explained_variance(feature_space.compute_explained_variance(table)),
    )
    flagged = run.scores["flagged"].to_numpy()
    rows, embeddings = feature_space.compute_embeddings(table, flagged)
    truth_rows, truth = evaluation.outliers or (rows, np.zeros(len(rows), bool))
    yield (
        "embeddings",
        distributions.plot_embeddings(embeddings, flagged[rows], np.isin(rows, truth_rows[truth])),
    )


def get_central_fraction(run: Run) -> float:
    """Return the central fraction q of each feature that the statistical detector accepts."""
    return run.settings.detector.arguments.get("q") or _PAPER_Q


def _get_noun(run: Run) -> str:
    return run.search.data.presentation.noun
