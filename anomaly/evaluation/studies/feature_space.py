"""PCA and 2-D embeddings of a subsample of the features (the sky paper's figures 6 to 8)."""

import warnings

import numpy as np
from sklearn.decomposition import PCA, SparsePCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.manifold import TSNE

from anomaly.evaluation.subsampling import subsample_rows
from anomaly.samples import FeatureTable

_VARIANCE_ROWS, _MAX_COMPONENTS = 4000, 128
_EMBEDDED_ROWS, _EMBEDDED_FLAGS, _SPARSE_COLUMNS = 1000, 200, 256


def compute_explained_variance(table: FeatureTable) -> np.ndarray:
    """Return Λ, the cumulative fraction of variance in the first 1, 2, … principal components."""
    values = _standardise_features(table, subsample_rows(len(table), _VARIANCE_ROWS))
    pca = PCA(min(_MAX_COMPONENTS, *values.shape), random_state=0).fit(values)
    return np.cumsum(pca.explained_variance_ratio_)


def compute_embeddings(
    table: FeatureTable, flagged: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Embed a subsample of the non-artefact rows, with `flagged` rows oversampled.

    Returns:
        The (M,) rows, and their (M, 2) coordinates by method name.
    """
    eligible = table.non_artefact_rows
    groups = (
        (eligible[flagged[eligible]], _EMBEDDED_FLAGS),
        (eligible[~flagged[eligible]], _EMBEDDED_ROWS),
    )
    rows = np.sort(
        np.concatenate(
            [group[subsample_rows(len(group), max_count)] for group, max_count in groups]
        )
    )
    values = _standardise_features(table, rows)
    values /= values.std() or 1
    reduced = PCA(min(30, *values.shape), random_state=0).fit_transform(values)
    tsne = TSNE(perplexity=min(30, len(rows) / 4), max_iter=400, angle=0.7, random_state=0)
    sparse = SparsePCA(2, max_iter=20, tol=1e-3, method="cd", random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        columns = subsample_rows(values.shape[1], _SPARSE_COLUMNS)
        embeddings = tsne.fit_transform(reduced), sparse.fit_transform(values[:, columns])
    return rows, dict(zip(("t-SNE", "Sparse PCA"), embeddings, strict=True))


def _standardise_features(table: FeatureTable, rows: np.ndarray) -> np.ndarray:
    """Centre the features, and standardise grouped descriptors, which come in unlike units."""
    values = table.values[rows].astype(float)
    values -= values.mean(0)
    if table.groups is not None:
        std = values.std(0)
        values /= np.where(std > 0, std, 1)
    return values
