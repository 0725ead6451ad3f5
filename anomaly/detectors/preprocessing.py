"""Feature preprocessing for detectors: validation, deterministic row order and PCA."""

from collections.abc import Iterator

import numpy as np

from anomaly.detectors.base import Arrays, Workspace
from anomaly.errors import InputError
from anomaly.samples import FeatureTable

MAX_CHUNK_VALUES = 2**22


def split_into_chunks(length: int, width: int) -> Iterator[slice]:
    """Yield slices of `length` rows of `width` values, each small enough to copy."""
    step = max(1, MAX_CHUNK_VALUES // width)
    return (slice(start, start + step) for start in range(0, length, step))


def validate_finite(values: np.ndarray, description: str) -> None:
    """Raise `InputError`, naming `description`, if `values` contains NaN or infinity."""
    for rows in split_into_chunks(len(values), values.size // len(values)):
        if not np.isfinite(values[rows]).all():
            raise InputError(
                f"The model's {description} contain NaN or infinity. Check or retrain the model."
            )


def argsort_by_content(values: np.ndarray, centres: np.ndarray | None = None) -> np.ndarray:
    """Return the indices that sort the rows by `values`, then by `centres`.

    In this order, rounding, tie-breaking and random sampling do not depend on the input order.
    """
    rows = np.ascontiguousarray(values)
    contents = rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel()
    return np.lexsort([contents] if centres is None else [*centres.T, contents])


def get_feature_values(table: FeatureTable, workspace: Workspace, pca: float | None) -> np.ndarray:
    """Return `table.values`, or the principal components that retain `pca` of the variance."""
    if pca is None:
        validate_finite(table.values, "features")
        return np.asarray(table.values)

    def compute_components() -> Arrays:
        values = get_feature_values(table, workspace, None)
        mean, variances, axes = fit_pca(values, argsort_by_content(values))
        component_count = (
            np.searchsorted(np.cumsum(variances), pca * variances.sum() * (1 - 1e-12)) + 1
        )
        return {"values": project_onto_axes(values, mean, axes[:, :component_count])}

    return np.asarray(workspace.get_or_compute("pca", pca, compute_components)["values"])


def fit_pca(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the mean (D,), descending variances (n,) and axes (D, n) of `values[rows]`."""
    row_chunks = [rows[chunk] for chunk in split_into_chunks(len(rows), values.shape[1])]
    mean = np.sum([values[row_chunk].sum(0, np.float64) for row_chunk in row_chunks], axis=0) / len(
        rows
    )
    if len(rows) < values.shape[1]:
        _, singular_values, axes = np.linalg.svd(values[rows] - mean, full_matrices=False)
        return mean, singular_values**2 / len(rows), axes.T
    scatter = np.zeros((values.shape[1],) * 2)
    for row_chunk in row_chunks:
        centred = values[row_chunk] - mean
        scatter += centred.T @ centred
    variances, axes = np.linalg.eigh(scatter / len(rows))
    return mean, variances[::-1].clip(0), axes[:, ::-1]


def project_onto_axes(values: np.ndarray, mean: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Compute `(values - mean) @ axes` in chunks, as float32."""
    chunks = [(values[rows] - mean) @ axes for rows in split_into_chunks(*values.shape)]
    return np.concatenate(chunks, dtype=np.float32)
