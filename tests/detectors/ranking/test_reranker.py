"""Reranking from a reviewer's labels, on synthetic features."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from anomaly.detectors.ranking.ranker import Embedding
from anomaly.detectors.ranking.reranker import Reranker
from anomaly.samples import FeatureTable

NO_ROWS, NO_LABELS = np.empty(0, int), np.empty(0, bool)


def make_survey(width=8):
    """Return inliers (kind 0) and three outlier kinds of 100. The prior ranks kind 1 highest."""
    rng = np.random.default_rng(0)
    kind = rng.permutation(np.repeat([0, 1, 2, 3], [5700, 100, 100, 100]))
    latent = rng.normal(size=(len(kind), 8)) + 6 * np.eye(4, 8, -1)[kind]
    values = latent if width == 8 else latent @ rng.normal(size=(8, width))
    prior = np.array([0, 9, 6, 5])[kind] + rng.normal(0, 0.3, len(kind))
    return values.astype(np.float32), prior, kind


def simulate_review(reranker, is_positive, label_count, batch_size=1):
    shown = NO_ROWS
    while len(shown) < label_count:
        shown = np.append(shown, reranker.select_next_rows(shown, is_positive[shown], batch_size))
    return shown


def test_order_without_labels_matches_detector():
    values, prior, _ = make_survey()
    reranker = Reranker(values, prior)
    assert np.array_equal(
        np.argsort(reranker.compute_scores(NO_ROWS, NO_LABELS)), np.argsort(prior)
    )
    assert np.array_equal(
        reranker.select_next_rows(NO_ROWS, NO_LABELS, 10), np.argsort(-prior)[:10]
    )


@pytest.mark.parametrize("width", [8, 300])
def test_labels_promote_low_ranked_kind(width):
    values, prior, kind = make_survey(width)
    assert not (kind[np.argsort(-prior)[:100]] == 3).any()
    assert (kind[simulate_review(Reranker(values, prior), kind == 3, 100)] == 3).sum() > 50


@pytest.mark.parametrize("batch_size", [1, 20])
def test_exploration_shows_other_kinds(batch_size):
    values, prior, kind = make_survey()
    shown = kind[simulate_review(Reranker(values, prior), kind == 1, 60, batch_size)]
    assert {2, 3} <= set(shown)
    assert (shown == 1).mean() > 0.7


@pytest.mark.parametrize("label", [True, False])
def test_single_class_labels_shift_similar_samples_and_preserve_others(label):
    values, prior, kind = make_survey()
    rows = np.flatnonzero(kind == 2)[:10]
    reranker = Reranker(values, prior)
    before, after = (
        reranker.compute_scores(NO_ROWS, NO_LABELS),
        reranker.compute_scores(rows, np.full(10, label)),
    )
    shift = after - before
    assert (shift[kind == 2].mean() > shift[kind == 3].mean()) == label
    others = kind != 2
    assert roc_auc_score(kind[others] > 0, after[others]) > 0.9


def test_scores_are_invariant_to_label_order_and_feature_scale():
    values, prior, kind = make_survey()
    rows = np.random.default_rng(1).permutation(len(kind))[:2000]
    scores = Reranker(values, prior).compute_scores(rows, kind[rows] == 3)
    assert np.array_equal(
        Reranker(values, prior).compute_scores(rows[::-1], kind[rows[::-1]] == 3), scores
    )
    rescaled = Reranker(values * np.logspace(-6, 6, 8), np.exp(prior))
    assert rescaled.compute_scores(rows, kind[rows] == 3) == pytest.approx(scores, abs=0.02)
    assert roc_auc_score(kind == 3, scores) > 0.99


def test_queue_contains_each_allowed_unlabelled_row_once():
    values, prior, kind = make_survey()
    allowed, rows = kind >= 2, np.flatnonzero(kind == 2)[:19]
    queue = Reranker(values, prior).select_next_rows(rows, np.ones(19, bool), 500, allowed)
    assert sorted(queue) == sorted(set(np.flatnonzero(allowed)) - set(rows))
    assert allowed.sum() == 200


def test_similar_samples_are_near_and_of_the_same_kind():
    values, prior, kind = make_survey(300)
    row = np.flatnonzero(kind == 2)[0]
    similar = Reranker(values, prior).find_similar_rows(row, 10)
    assert len(similar) == 10 and row not in similar and (kind[similar] == 2).sum() >= 8
    assert set(similar) <= set(cdist(values[[row]], values)[0].argsort()[:40])
    assert (kind[Reranker(values, prior).find_similar_rows(row, 10, kind != 2)] != 2).sum() == 10


@pytest.mark.parametrize("shape", [(1, 3), (3, 1), (3, 100), (50, 40)])
@pytest.mark.parametrize("scale", [0, 1])
def test_tiny_and_constant_tables_are_ranked(shape, scale):
    count = shape[0]
    reranker = Reranker(scale * np.random.default_rng(0).normal(size=shape), np.ones(count))
    assert np.isfinite(reranker.compute_scores(np.array([0]), np.array([True]))).all()
    assert sorted(reranker.select_next_rows(np.array([0]), np.array([False]), 99)) == list(
        range(1, count)
    )
    assert len(reranker.select_next_rows(np.arange(count), np.ones(count, bool), 5)) == 0
    assert len(reranker.find_similar_rows(0, 99)) == count - 1


def test_limited_pool_selects_same_rows_as_full_ranking(monkeypatch):
    values, prior, kind = make_survey(40)
    rows = simulate_review(Reranker(values, prior), kind == 3, 100, 10)
    expected = Reranker(values, prior).select_next_rows(rows, kind[rows] == 3, 30)
    monkeypatch.setattr("anomaly.detectors.ranking.reranker.POOL_ROWS", 200)
    assert np.array_equal(
        Reranker(values, prior).select_next_rows(rows, kind[rows] == 3, 30), expected
    )


def test_members_have_equal_weight_regardless_of_feature_count():
    values, prior, kind = make_survey()
    noise = np.random.default_rng(1).normal(size=(len(kind), 4)) @ np.ones((4, 400))
    names = [*"abcdefgh", *(f"wide: {n}" for n in range(400))]
    table = FeatureTable(np.hstack([values, noise]), names)
    points = Embedding.fit(table).points(table)
    assert points[:, :8].var(0).sum() == pytest.approx(points[:, 8:].var(0).sum(), rel=0.1)
    assert (kind[simulate_review(Reranker(table, prior), kind == 3, 100, 5)] == 3).sum() > 30


def test_few_labels_select_kind_from_score_columns():
    rng = np.random.default_rng(0)
    values, prior, lens = rng.normal(size=(3000, 8)), rng.normal(size=3000), rng.random(3000)
    columns, is_positive = {"score_lens": -np.log10(lens)}, lens < 0.05
    assert (
        is_positive[simulate_review(Reranker(values, prior, columns), is_positive, 100, 5)].sum()
        > 40
    )
    assert is_positive[simulate_review(Reranker(values, prior), is_positive, 100, 5)].sum() < 15
