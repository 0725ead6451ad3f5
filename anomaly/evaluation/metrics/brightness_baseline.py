"""The brightness baseline, which uses a sample's mean pixel value as its anomaly score."""

import hashlib
import logging
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.data import SampleData
from anomaly.geometry import POSITION_COLUMNS
from anomaly.io.cache import compute_digest
from anomaly.pipeline.candidates import select_candidates
from anomaly.progress import track_progress

log = logging.getLogger(__name__)

_VALUES_PER_BATCH = 1 << 22


def compute_brightness_scores(data: SampleData, rows: np.ndarray | None = None) -> pd.DataFrame:
    """Score samples by their mean over the data's `brightness_bands`.

    Args:
        data: The samples.
        rows: The rows to read; all by default. A few labels then need no pass over a survey.

    Returns:
        A table with `score`, and the brightest pixel as `peak_x` and `peak_y` where measured.
    """
    samples = data.samples.filter(["id", *POSITION_COLUMNS, "artefact", "scale_deg"])
    rows = np.arange(len(samples)) if rows is None else rows
    if (precomputed := data.photometry.compute_brightness(rows)) is not None:
        return samples.iloc[rows].assign(score=precomputed)
    unique_rows = np.unique(rows)

    def write_brightness(directory: Path) -> None:
        log.info("Measuring the brightness of %s samples.", f"{len(unique_rows):,}")
        np.save(directory / "brightness.npy", _measure_brightness(data, unique_rows))

    key = compute_digest(
        data.key, data.photometry.brightness_bands, hashlib.sha256(unique_rows.data).hexdigest()
    )
    measured = np.load(
        data.cache.get_or_build("brightness", key, write_brightness) / "brightness.npy"
    )
    score, x, y = measured[:, np.searchsorted(unique_rows, rows)]
    return samples.iloc[rows].assign(score=score, peak_x=x, peak_y=y)


@lru_cache(maxsize=1)  # the jobs of a sweep share their data
def select_brightest_candidates(data: SampleData, count: int, *, at_peaks: bool) -> pd.DataFrame:
    """Select the `count` brightest objects, merged in the same way as a run's candidates.

    With `at_peaks`, each is located at its brightest pixel instead of its centre.
    """
    scores = compute_brightness_scores(data)
    return select_candidates(
        data, scores if at_peaks else scores.drop(columns="peak_x", errors="ignore"), count
    )


def _measure_brightness(data: SampleData, rows: np.ndarray) -> np.ndarray:
    """Return (3, N): each sample's mean valid pixel, and x and y of its core's maximum."""
    layout = data.layout
    bands = [layout.bands.index(band) for band in data.photometry.brightness_bands]
    core = np.hypot(*np.indices((layout.side,) * 2) - (layout.side - 1) / 2) <= layout.core_px + 1
    batch_size = max(1, _VALUES_PER_BATCH // (len(layout.bands) * layout.side**2))
    batches = []
    for start in track_progress(range(0, len(rows), batch_size), "Brightness"):
        batch = data.read(rows[start : start + batch_size])
        flux, valid = batch.image.numpy()[:, bands].mean(1), batch.valid.numpy()[:, 0]
        peak = np.where(valid & core, flux, -np.inf).reshape(len(flux), -1).argmax(1)
        mean = flux.sum((1, 2)) / valid.sum((1, 2)).clip(1)
        batches.append([mean, peak % layout.side, peak // layout.side])
    return np.concatenate(batches, axis=1)
