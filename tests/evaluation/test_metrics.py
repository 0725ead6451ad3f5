"""Metrics against hand-computed cases, brute force and other libraries."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.feature_selection import f_classif
from sklearn.metrics import average_precision_score, matthews_corrcoef, roc_auc_score

from anomaly.evaluation.crossmatch import positions
from anomaly.evaluation.crossmatch.extents import ExtendedObjects
from anomaly.evaluation.metrics import bootstrap
from anomaly.evaluation.metrics.classification import (
    MethodResult,
    compute_fisher_scores,
    compute_matthews_matrix,
    compute_method_metrics,
)
from anomaly.evaluation.metrics.reference_metrics import compute_ranking_score
from anomaly.evaluation.studies import feature_space
from anomaly.evaluation.studies.chi_square import fit_chi_square
from anomaly.evaluation.studies.completeness import summarise_recoveries
from anomaly.evaluation.studies.populations import compute_group_histograms
from anomaly.samples import FeatureTable

SCORE = np.array([9.0, 8, 7, 6, 5, 4, 3, 2])
TRUTH = np.array([1, 0, 1, 0, 0, 1, 0, 0], bool)


def test_metrics_match_hand_computed_values():
    table = compute_method_metrics({"run": MethodResult(SCORE, SCORE > 5)}, TRUTH)
    assert table["run"] == pytest.approx(
        {"flagged": 4, "precision": 2 / 4, "recall": 2 / 3, "matthews": 4 / np.sqrt(4 * 3 * 5 * 4)}
        | {"auroc": (5 + 4 + 2) / 15, "average_precision": (1 + 2 / 3 + 3 / 6) / 3}
    )
    assert table["chance"] == pytest.approx(
        {"flagged": 4, "precision": 3 / 8, "recall": 4 / 8, "matthews": 0}
        | {"auroc": 0.5, "average_precision": 3 / 8}
    )


def test_undefined_metrics_are_nan():
    all_false = np.zeros(8, bool)
    metrics = compute_method_metrics({"run": MethodResult(SCORE, all_false)}, all_false)["run"]
    undefined = {name for name, value in metrics.items() if np.isnan(value)}
    assert undefined == {"precision", "recall", "auroc", "average_precision"}


def test_matthews_matrix_matches_sklearn():
    level = np.random.default_rng(0).normal(size=(3, 400_000)).cumsum(0)
    methods = {name: MethodResult(row, row > 1) for name, row in zip("abc", level, strict=True)}
    for name, row in compute_matthews_matrix(methods).items():
        for other, value in row.items():
            expected = matthews_corrcoef(methods[name].flagged, methods[other].flagged)
            assert value == pytest.approx(expected)


def test_precision_at_k_averages_ties():
    untied = bootstrap.compute_precision_at_k(SCORE, TRUTH, [1, 2, 3, 8])
    assert list(untied.values()) == pytest.approx([1, 1 / 2, 2 / 3, 3 / 8])
    tied = bootstrap.compute_precision_at_k(np.array([9.0, 5, 5, 5, 5, 1, 1, 1]), TRUTH, [3])
    assert tied == pytest.approx({"precision_at_3": (1 + 2 / 4) / 3})


def test_intervals_match_naive_bootstrap():
    rng = np.random.default_rng(1)
    truth = np.arange(400) < 40
    score = (rng.normal(size=400) + 1.5 * truth).round(1)
    resamples = [np.r_[rng.choice(score[:40], 40), rng.choice(score[40:], 360)] for _ in range(600)]
    references = {
        "auroc": lambda s: roc_auc_score(truth, s),
        "average_precision": lambda s: average_precision_score(truth, s),
    }
    actual = bootstrap.compute_bootstrap_intervals(score, truth, [])
    for name, compute_metric in references.items():
        expected = np.quantile([compute_metric(sample) for sample in resamples], [0.025, 0.975])
        assert actual[name] == pytest.approx(expected, abs=0.15 * np.ptp(expected))


def test_perfect_ranking_has_no_zero_width_interval():
    intervals = bootstrap.compute_bootstrap_intervals(-np.arange(40.0), np.arange(40) < 5, [20, 40])
    assert intervals["auroc"] is intervals["average_precision"] is None
    # Wilson bounds for 5 of 20: (5 + z²/2 ± z √(3.75 + z²/4)) / (20 + z²), with z = 1.96.
    assert intervals["precision_at_20"] == pytest.approx([0.1119, 0.4687], abs=1e-4)
    assert intervals["precision_at_40"][0] < 5 / 40 < intervals["precision_at_40"][1]


def test_small_class_has_no_bootstrap_interval():
    assert bootstrap.compute_bootstrap_intervals(SCORE, TRUTH, []) == {
        "auroc": None,
        "average_precision": None,
    }


def test_precision_interval_covers_the_expected_precision():
    rng, score = np.random.default_rng(0), -np.arange(100.0)
    probability = np.linspace(0.6, 0.1, 100)
    expected, covered_count = probability[:20].mean(), 0
    for _ in range(60):
        low, high = bootstrap.compute_bootstrap_intervals(
            score, rng.random(100) < probability, [20]
        )["precision_at_20"]
        covered_count += low <= expected <= high
    assert covered_count >= 54


def test_artefacts_rank_last_in_score_order():
    scores = pd.DataFrame({"score": [9.0, 1, 8, 5], "artefact": ["star", "", "border", ""]})
    assert np.argsort(-compute_ranking_score(scores)).tolist() == [3, 1, 0, 2]


def make_positions(ra, dec):
    return pd.DataFrame({"ra": ra, "dec": dec}, dtype=float)


def test_matching_wraps_at_meridian_and_pole_and_counts_objects_once():
    objects = positions.KnownObjects.from_table(
        make_positions([359.8, 0, 100], [0, 89.8, 0]), radius_deg=0.5
    )
    pairs = objects.find_pairs(
        make_positions([0.1, np.nan, 359.9, 180, 100.6], [0, np.nan, 0, 89.8, 0])
    )
    nearest, separation = positions.select_nearest_objects(pairs, 5)
    assert nearest.tolist() == [0, -1, 0, 1, -1]
    np.testing.assert_allclose(separation, [0.3, np.nan, 0.1, 0.4, np.nan])
    recovered = positions.count_recovered_by_rank(pairs, 5)
    assert recovered.tolist() == [1, 1, 1, 2, 2]
    assert positions.compute_list_average_precision(recovered, 3) == pytest.approx(
        (1 + 2 / 4 + 0) / 3
    )


def test_extended_objects_match_only_overlapping_positions():
    point_and_streak = positions.KnownObjects.from_table(
        make_positions([10, 50], [0, 0]), radius_deg=4
    )
    objects = ExtendedObjects(point_and_streak.vectors, 4, np.array([0, 5]), tolerance_deg=0.3)
    candidates = make_positions([10.3, 12, 12, 52.5, 53.5, 15], [0] * 6)
    pairs = objects.find_pairs(candidates.assign(scale_deg=[0.2, 0.2, 4, 0.2, 0.2, 20]))
    assert positions.select_nearest_objects(pairs, 6)[0].tolist() == [0, -1, 0, 1, -1, -1]


def test_expected_recovery_equals_mean_over_permutations():
    hits = [{0}, {0, 1}, set(), {2}, set(), {0}]
    query_indices, object_indices = np.transpose(
        [(n, object_index) for n, recovered in enumerate(hits) for object_index in recovered]
    )
    curves = [[len(set().union(*order[:n])) for n in range(1, 7)] for order in permutations(hits)]
    actual = positions.compute_expected_recovered(
        positions.MatchedPairs(query_indices, object_indices, 0 * query_indices), 6, 6
    )
    np.testing.assert_allclose(actual, np.mean(curves, axis=0))


def test_chance_precision_matches_shuffled_lists():
    rng, truth = np.random.default_rng(0), np.arange(1000) < 50
    lists = [rng.permutation(truth)[:200] for _ in range(5000)]
    expected = np.mean([(hit * hit.cumsum() / np.arange(1, 201)).sum() / 50 for hit in lists])
    curve = positions.compute_expected_recovered(
        positions.MatchedPairs(*[np.arange(50)] * 3), 1000, 200
    )
    assert positions.compute_list_average_precision(curve, 50) == pytest.approx(expected, rel=0.05)


def test_fisher_scores_match_formula_and_f_statistic():
    scores = compute_fisher_scores(
        np.array([[1, 7, 1], [3, 7, 1]]), np.array([[6, 7, 0], [10, 7, 0]])
    )
    assert scores[:2] == pytest.approx([36 / (1 + 4), 0])
    assert 1e3 < scores[2] < np.inf
    # For two groups of n, the F statistic is n − 1 times the score.
    values, is_outlier = np.random.default_rng(0).normal(size=(60, 5)), np.arange(60) < 30
    expected = f_classif(values, is_outlier)[0] / 29
    np.testing.assert_allclose(
        compute_fisher_scores(values[is_outlier], values[~is_outlier]), expected
    )


def test_chi_square_fit_is_robust_to_outliers():
    errors = stats.chi2.rvs(12, scale=0.3, size=50_000, random_state=0)
    errors[:200] += 100
    fit = fit_chi_square(errors)
    assert [fit["degrees_of_freedom"], fit["scale"]] == pytest.approx([12, 0.3], rel=0.05)
    assert fit["above_limit"] - fit["expected_above_limit"] == pytest.approx(200, abs=25)
    assert fit_chi_square(np.ones(10)) is None


def test_group_histograms_skip_nan():
    values = np.r_[np.arange(16.0), np.nan]
    study = compute_group_histograms(
        values, {"all": np.arange(17), "selected": np.array([0, 1, 15, 16])}
    )
    assert study["counts"]["all"] == [2] * 8
    assert study["shares"]["selected"] == pytest.approx([2 / 3, 0, 0, 0, 0, 0, 0, 1 / 3])


def test_explained_variance_of_known_axes():
    values = np.random.default_rng(0).normal(size=(4000, 3)) * [1, 3, 2] + 50
    fractions = feature_space.compute_explained_variance(FeatureTable(values, ["a", "b", "c"]))
    np.testing.assert_allclose(fractions, [9 / 14, 13 / 14, 1], atol=0.02)


def test_completeness_fractions_and_wilson_interval():
    injected = pd.DataFrame({"kind": list("aabb"), "strength": 4.0, "run": [True] * 3 + [False]})
    summary = summarise_recoveries(injected.assign(brightness=[True] + [False] * 3, chance=False))
    [step] = summary["by_strength"]
    assert [step["run"], step["brightness"], step["chance"]] == [0.75, 0.25, 0]
    assert step["interval"] == pytest.approx([0.5, 0.9], abs=0.003)  # (3.5 ± 1) / 5 for z = 1
    assert summary["by_kind"] == {"a": {"4.0": 1}, "b": {"4.0": 0.5}}
