"""Properties that every detector must satisfy."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anomaly.detectors.base import Workspace
from anomaly.errors import InputError
from anomaly.samples import Footprints
from tests.conftest import ROOT
from tests.detectors.builders import (
    DETECTOR_NAMES,
    build_detector,
    make_clusters,
    make_table,
    run_detector,
)

few_examples = settings(max_examples=6, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)
FEATURE_DETECTORS = ["statistical", "dbscan", "neighbor", "iforest", "lof"]


def get_fast_settings(name):
    return {"trees": 20} if name == "iforest" else {}


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_default_settings_flag_outlier_among_39_samples(name):
    values = np.random.default_rng(0).normal(size=(39, 128))
    values[7] *= 5
    detection = run_detector(name, make_table(values))
    assert detection.score.argmax() == 7
    assert detection.flagged[7]
    assert np.array_equal(detection.flagged, detection.score > detection.threshold)


@pytest.mark.parametrize("name", DETECTOR_NAMES)
@pytest.mark.parametrize("samples", [2, 3, 30])
def test_tiny_and_constant_tables_give_finite_scores(name, samples):
    for values in (make_clusters(samples, 4), np.ones((samples, 4))):
        detection = run_detector(
            name, make_table(values, groups=np.array([0, 0, 0, 1])), **get_fast_settings(name)
        )
        assert detection.score.dtype == np.float64
        assert np.isfinite(detection.score).all()
    assert not detection.flagged.any()


@pytest.mark.parametrize("name", FEATURE_DETECTORS)
@few_examples
@given(seed=seeds, tied=st.booleans(), grouped=st.booleans(), pca=st.sampled_from([None, 0.9]))
def test_scores_are_invariant_to_row_order(name, seed, tied, grouped, pca):
    rng = np.random.default_rng(seed)
    values = make_clusters(300, 12, seed).round(0 if tied else 6)
    centres, order = rng.uniform(size=(300, 3)), rng.permutation(300)
    groups = np.arange(12) // 4 if grouped else None
    original, shuffled = (
        run_detector(
            name,
            make_table(values[rows], groups, Footprints(centres[rows], 0.2)),
            pca=pca,
            **get_fast_settings(name),
        )
        for rows in (np.arange(300), order)
    )
    assert np.array_equal(shuffled.score, original.score[order])


@pytest.mark.parametrize(
    ("name", "key", "loose_to_tight", "fixed"),
    [
        ("statistical", "q", [0.5, 0.8, 0.9, 0.99, 1], {"k": 2}),
        ("statistical", "k", [1, 2, 4, 8], {"q": 0.8}),
        ("dbscan", "eps", [0.5, 1.5, 3, 9], {}),
        ("dbscan", "m", [90, 20, 5, 1], {"eps": 2}),
        ("reconstruction", "M", [150, 20, 1], {}),
        ("neighbor", "count", [150, 20, 1], {}),
        ("significance", "threshold", [0, 50, 500], {}),
    ],
)
@few_examples
@given(seed=seeds)
def test_flags_shrink_as_thresholds_tighten(name, key, loose_to_tight, fixed, seed):
    table = make_table(make_clusters(150, 8, seed))
    flags = np.array(
        [run_detector(name, table, **{key: v}, **fixed).flagged for v in loose_to_tight]
    )
    assert (flags[1:] <= flags[:-1]).all()
    assert flags[0].sum() > flags[-1].sum()


@pytest.mark.parametrize("name", [*FEATURE_DETECTORS, "reconstruction"])
def test_count_sets_number_of_flags(name):
    table = make_table(make_clusters(500, 16))
    key = "M" if name == "reconstruction" else "count"
    for count in (1, 21, 500):
        assert (
            run_detector(name, table, **{key: count}, **get_fast_settings(name)).flagged.sum()
            == count
        )


def test_reconstruction_uses_selected_error():
    table = make_table([[3, 0, 0], [2, 2, 2], [0, 0, 1]])
    assert run_detector("reconstruction", table, error="e_max").flagged.tolist() == [
        True,
        False,
        False,
    ]
    assert run_detector("reconstruction", table, error="e_r").flagged.tolist() == [
        False,
        True,
        False,
    ]
    assert build_detector("reconstruction", error="e_r").required_stats == ("e_r",)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("statistical", {"q": 0.4}),
        ("statistical", {"q": 95}),
        ("statistical", {"k": 1.5}),
        ("statistical", {"q": 0.9, "count": 3}),
        ("dbscan", {"eps": 0}),
        ("dbscan", {"pca": 2}),
        ("neighbor", {"R": 0}),
        ("neighbor", {"weights": "flat"}),
        ("reconstruction", {"error": "l1"}),
        ("significance", {"threshold": "high"}),
    ],
)
def test_out_of_range_settings_are_rejected(name, setting):
    with pytest.raises(InputError, match=f"detector.{next(iter(setting))}="):
        build_detector(name, **setting)


@pytest.mark.parametrize(
    ("name", "key", "maximum"),
    [
        ("neighbor", "R", 38),
        ("dbscan", "m", 39),
        ("reconstruction", "M", 39),
        ("statistical", "k", 128),
        ("lof", "n_neighbors", 38),
        ("dbscan", "count", 39),
    ],
)
def test_settings_too_large_for_table_are_rejected(name, key, maximum):
    assert np.isfinite(
        run_detector(name, make_table(make_clusters(39, 128)), **{key: maximum}).score
    ).all()
    with pytest.raises(InputError, match=f"detector.{key}={maximum + 1} .* at most {maximum}"):
        build_detector(name, **{key: maximum + 1}).check_size(39, 128)


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_nan_features_are_rejected(name):
    values = make_clusters(20, 4)
    values[3, 1] = np.nan
    with pytest.raises(InputError, match="NaN"):
        run_detector(name, make_table(values))


def test_sweep_reuses_cache_entries_without_stale_results(cache):
    centres = np.random.default_rng(0).uniform(size=(200, 3))
    table = make_table(make_clusters(200, 8), np.arange(8) // 4, Footprints(centres, 0.3))
    workspace = Workspace(cache=cache, table_key="table")

    def run_and_count_cache_entries(*jobs):
        for name, setting in jobs:
            cached, uncached = (
                run_detector(name, table, workspace, **setting),
                run_detector(name, table, **setting),
            )
            assert np.array_equal(cached.score, uncached.score)
        return sum(path.is_dir() for path in cache.root.glob("*/*"))

    assert (
        run_and_count_cache_entries(
            *[("dbscan", {"eps": e, "m": m}) for e in (1, 2) for m in (3, 50)]
        )
        == 1
    )
    assert run_and_count_cache_entries(("neighbor", {"R": 1}), ("neighbor", {"R": 40})) == 2
    assert (
        run_and_count_cache_entries(("statistical", {"q": 0.9, "k": 1}), ("statistical", {"k": 5}))
        == 3
    )
    run_and_count_cache_entries(
        ("dbscan", {"m": 100}),
        ("dbscan", {"exclude_overlaps": False}),
        ("neighbor", {"weights": "inverse"}),
        ("lof", {"n_neighbors": 5}),
        ("iforest", {"trees": 20, "seed": 1}),
        *[
            (name, {"pca": p} | get_fast_settings(name))
            for name in FEATURE_DETECTORS
            for p in (None, 0.6, 0.9)
        ],
    )


@pytest.mark.slow
def test_cached_runs_do_not_import_scikit_learn(cache):
    for name in DETECTOR_NAMES:
        run_detector(name, make_table(make_clusters(50, 4)), Workspace(cache=cache))
    script = f"""
import sys
from anomaly.io.cache import Cache
from tests.detectors.builders import *
workspace = Workspace(cache=Cache({str(cache.root)!r}))
for name in DETECTOR_NAMES:
    run_detector(name, make_table(make_clusters(50, 4)), workspace)
assert "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
