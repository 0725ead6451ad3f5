"""Completeness: the recovered fraction of anomalies injected into copies of the data."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from anomaly.data import SampleData
from anomaly.evaluation.crossmatch.extents import build_known_objects
from anomaly.evaluation.metrics.brightness_baseline import select_brightest_candidates
from anomaly.evaluation.metrics.reference_metrics import get_unsupervised_column
from anomaly.evaluation.schema import Section
from anomaly.pipeline.candidates import get_artefact_mask
from anomaly.pipeline.run import Run
from anomaly.pipeline.search import Search

log = logging.getLogger(__name__)

METHODS = ("run", "brightness", "chance")
_TARGET_COUNT, _MAX_COPIES = 20, 5  # anomalies per strength; copies of the data


def compute_recovery_threshold(run: Run) -> float:
    """Return the score at which one false alarm is expected, or else the flags' threshold."""
    if "false_alarms" in run.candidates:
        insignificant = run.candidates[run.candidates["false_alarms"] >= 1]
        if len(insignificant):
            return float(insignificant[get_unsupervised_column(run)].max())
    return run.search.detect().threshold


def measure_recoveries(run: Run, strengths: Sequence[float], repeats: int | None) -> pd.DataFrame:
    """Inject anomalies into copies of the run's data, and search each copy.

    The run recovers an anomaly that scores above `compute_recovery_threshold`. Brightness gets as
    many candidates, and chance is the run's list from before the injection.

    Args:
        run: A finished detection.
        strengths: Peak amplitudes, in units of the local noise.
        repeats: The number of copies. If None, enough for `_TARGET_COUNT` anomalies per strength,
            up to `_MAX_COPIES`.

    Returns:
        A row per injected anomaly, with a boolean column for each of `METHODS`.
    """
    search, threshold = run.search, compute_recovery_threshold(run)
    original_candidates = _select_above_threshold(search, threshold)
    tables: list[pd.DataFrame] = []
    for seed in range(repeats or _MAX_COPIES):
        if not repeats and sum(map(len, tables)) >= _TARGET_COUNT * len(strengths):
            break
        log.info("Injecting anomalies in copy %d of the data, and searching it.", seed + 1)
        data, truth = search.data.injector.inject_sources(strengths, seed)
        injected_search = search.with_data(data)
        data, candidates = injected_search.data, _select_above_threshold(injected_search, threshold)
        brightest = select_brightest_candidates(
            data, len(candidates), at_peaks="peak_x" in candidates
        )
        by_method = zip(METHODS, (candidates, brightest, original_candidates), strict=True)
        tables.append(
            truth.assign(
                copy=seed + 1, **{n: _find_recovered(data, truth, c) for n, c in by_method}
            )
        )
    return pd.concat(tables, ignore_index=True)


def summarise_recoveries(injected: pd.DataFrame) -> Section:
    """Return the recovered fraction by strength, with its 68% Wilson interval, and by kind."""
    by_strength = []
    for strength, group in injected.groupby("strength"):
        interval = binomtest(int(group["run"].sum()), len(group)).proportion_ci(0.68, "wilson")
        fractions = {name: group[name].mean() for name in METHODS}
        by_strength.append(
            {"strength": strength, "planted": len(group), **fractions, "interval": list(interval)}
        )
    by_kind = {
        kind: {
            str(strength): fraction
            for strength, fraction in kind_group.groupby("strength")["run"].mean().items()
        }
        for kind, kind_group in injected.groupby("kind")
    }
    return {"planted": len(injected), "by_strength": by_strength, "by_kind": by_kind}


def _select_above_threshold(search: Search, threshold: float) -> pd.DataFrame:
    """Return the distinct candidates above `threshold`, excluding likely artefacts."""
    detection = search.detect()
    candidates = search.rank(detection, max(1, int((detection.score > threshold).sum()))).candidates
    return candidates[(candidates["score"] > threshold) & ~get_artefact_mask(candidates)]


def _find_recovered(data: SampleData, truth: pd.DataFrame, candidates: pd.DataFrame) -> np.ndarray:
    if "id" in truth:
        return truth["id"].isin(candidates["id"]).to_numpy()
    pairs = build_known_objects(data, truth, data.coverage.match_radius_deg).find_pairs(candidates)
    return np.isin(np.arange(len(truth)), pairs.object_indices)
