"""Comparison of outliers with other samples, by feature and by a column such as redshift."""

import numpy as np
import pandas as pd

from anomaly.errors import InputError
from anomaly.evaluation.evaluation import Evaluation
from anomaly.evaluation.metrics.classification import compute_fisher_scores
from anomaly.evaluation.metrics.reference_metrics import get_non_artefact_rows
from anomaly.evaluation.schema import Section
from anomaly.evaluation.subsampling import subsample_rows
from anomaly.io.tables import column_names

_MAX_GROUP_SIZE, _MIN_GROUP_SIZE, _LISTED_FEATURE_COUNT = 4000, 3, 12
_BIN_COUNT = 8
_DEFAULT_COLUMNS = (r"(catalogue)?(z|redshift|z(phot|spec|best)|(photo?|spec)z)", "flux")


def rank_separating_features(evaluation: Evaluation) -> Section | None:
    """Rank the features by how well they separate outliers (the Hubble paper's Table 10).

    The outliers are the true ones if enough are known, and otherwise the flagged samples.
    """
    table, flagged = evaluation.run.search.features, evaluation.run.scores["flagged"].to_numpy()
    non_artefact_rows = get_non_artefact_rows(evaluation.run.scores)
    truth_by_group = {
        "labelled" if evaluation.labels else "catalogued": evaluation.outliers,
        "flagged": (non_artefact_rows, flagged[non_artefact_rows]),
    }
    for group, truth in truth_by_group.items():
        group_rows = [truth[0][truth[1]], truth[0][~truth[1]]] if truth else [np.zeros(0)]
        if min(map(len, group_rows)) < _MIN_GROUP_SIZE:
            continue
        outlier_values, inlier_values = (
            table.values[np.sort(rows[subsample_rows(len(rows), _MAX_GROUP_SIZE)])]
            for rows in group_rows
        )
        scores = compute_fisher_scores(outlier_values, inlier_values)
        features = [
            {"name": table.names[column], "column": column, "fisher": scores[column]}
            | {
                "outliers": _compute_mean_and_error(outlier_values[:, column]),
                "others": _compute_mean_and_error(inlier_values[:, column]),
            }
            for column in np.argsort(-scores, kind="stable")[:_LISTED_FEATURE_COUNT]
        ]
        return {
            "group": group,
            "outliers": len(outlier_values),
            "others": len(inlier_values),
            "features": features,
        }
    return None


def _compute_mean_and_error(values: np.ndarray) -> dict[str, float]:
    error = values.std(dtype=float, ddof=1) / np.sqrt(len(values))
    return {"mean": values.mean(dtype=float), "error": error}


def compute_column_histograms(evaluation: Evaluation, column: str | None) -> Section | None:
    """Bin all samples, candidates and accepted ones by a column (the Hubble paper's figure 16).

    The labels say which candidates are accepted, or else the catalogue does.
    """
    values = _find_column(evaluation, column)
    if values is None:
        return None
    selected = evaluation.run.candidates.index.to_numpy()
    non_artefact_rows = get_non_artefact_rows(evaluation.run.scores)
    groups = {"all": non_artefact_rows, "selected": selected[np.isin(selected, non_artefact_rows)]}
    if labels := evaluation.labels:
        outliers = labels.labels.rows[labels.labels.is_outlier]
        groups["accepted"] = np.intersect1d(selected, outliers)
    elif evaluation.catalogue:
        groups["accepted"] = selected[evaluation.catalogue.matches["status"] == "known"]
    return {"column": values.name, **compute_group_histograms(values.to_numpy(), groups)}


def compute_group_histograms(values: np.ndarray, groups: dict[str, np.ndarray]) -> Section:
    """Return each group's counts and fractions in quantile bins of the finite `values`."""
    edges = np.unique(np.quantile(values[np.isfinite(values)], np.linspace(0, 1, _BIN_COUNT + 1)))
    edges = np.resize(edges, max(2, len(edges)))
    counts = {name: np.histogram(values[rows], edges)[0] for name, rows in groups.items()}
    return {
        "edges": edges.tolist(),
        "counts": {name: count.tolist() for name, count in counts.items()},
        "shares": {name: (n / n.sum()).tolist() for name, n in counts.items() if n.any()},
    }


def _find_column(evaluation: Evaluation, name: str | None) -> pd.Series | None:
    """Return the per-sample values of column `name`, from the scores or else from the labels."""
    table = evaluation.run.scores.select_dtypes("number")
    labels = evaluation.labels and evaluation.labels.labels
    if labels:
        extra = labels.table.select_dtypes("number").set_axis(labels.rows)
        table = table.join(extra.drop(columns=table.columns, errors="ignore"))
    if name is None:
        matching_columns = [
            c for pattern in _DEFAULT_COLUMNS for c in column_names.find_columns(table, pattern)
        ]
    else:
        matching_columns = [name] if name in table else []
    for column in matching_columns:
        values = table[column].astype(float).replace([np.inf, -np.inf], np.nan)
        if values.notna().any():
            return values
    if name is not None:
        raise InputError(
            f"column={name} is not a numeric column of the run or of its labels. "
            f"Use one of: {', '.join(table.columns.drop(matching_columns))}."
        )
    return None
