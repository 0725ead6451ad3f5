"""Comparisons of each detector with its paper's algorithm or an independent implementation."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import cdist
from scipy.stats import entropy, wasserstein_distance
from sklearn.cluster import DBSCAN
from sklearn.decomposition import PCA
from sklearn.neighbors import LocalOutlierFactor

from anomaly.detectors import preprocessing
from anomaly.detectors.base import Workspace
from anomaly.detectors.neighbors.emd import compute_emd_points
from anomaly.errors import InputError
from tests.detectors.builders import make_clusters, make_table, run_detector


@pytest.mark.parametrize("m", [1, 2, 5, 20, 100])
@pytest.mark.parametrize("decimals", [0, 6])
def test_dbscan_flags_match_sklearn_noise(m, decimals):
    # Integers produce ties, including exactly at eps.
    values = make_clusters(600, 3).round(decimals)
    for eps in (0.3, 1, 2, 4):
        noise = DBSCAN(eps, min_samples=m).fit_predict(values.astype(float)) == -1
        assert np.array_equal(
            run_detector("dbscan", make_table(values), eps=eps, m=m).flagged, noise
        )


def test_dbscan_memory_is_bounded_on_dense_cluster():
    rng = np.random.default_rng(0)
    table = make_table(np.vstack([rng.uniform(0, 0.1, (30_000, 4)), rng.normal(0, 100, (10, 4))]))
    run_detector("dbscan", make_table(make_clusters(300, 4)))  # compile
    tracemalloc.start()
    detection = run_detector("dbscan", table, eps=1, m=20)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.flatnonzero(detection.flagged).tolist() == list(range(30_000, 30_010))
    assert peak_bytes < 200e6  # the pairs within eps would take 7 GB


@pytest.mark.parametrize("samples", [39, 400])
@pytest.mark.parametrize("saturated", [False, True])
def test_statistical_matches_paper_algorithm(samples, saturated):
    values = make_clusters(samples, 100)
    values = np.tanh(2 * values).round(2) if saturated else values
    for q in (0.5, 0.8, 0.95, 0.99, 1):
        low, high = np.quantile(values.astype(float), [(1 - q) / 2, (1 + q) / 2], axis=0)
        outside = ((values < low) | (values > high)).sum(1)
        for k in (1, 3, 10, 70):
            assert np.array_equal(
                run_detector("statistical", make_table(values), q=q, k=k).flagged, outside >= k
            )


def test_statistical_orders_equal_levels_by_distance():
    values = np.random.default_rng(0).uniform(size=(50, 3))
    values[[4, 5, 6], [0, 1, 2]] = 10, -30, 20
    assert np.argsort(-run_detector("statistical", make_table(values), k=1).score)[:3].tolist() == [
        5,
        6,
        4,
    ]


@pytest.mark.parametrize("weights", ["entropy", "inverse"])
def test_neighbor_distance_is_the_summed_transport_cost(weights):
    values = np.random.default_rng(0).lognormal(size=(16, 14)).astype(np.float32)
    groups = np.repeat([5, 2, 7, 5], [6, 1, 3, 4])
    values[:, 2] = 4  # a constant descriptor
    values[0, 7:10] = 0  # an empty histogram
    masses = np.zeros(values.shape)
    for j, column in enumerate(values.T.astype(float)):
        if np.ptp(column):
            bits = entropy(np.histogram(column, 10)[0], base=2)
            weight = bits if weights == "entropy" else 1 / bits
            masses[:, j] = weight * (column - column.min()) / np.ptp(column)

    def compute_transport_cost(first, second):
        cost = 0
        for pair in np.split(np.array([first, second]), [6, 7, 10], axis=1):
            bins = np.arange(pair.shape[1])
            cost += wasserstein_distance(bins, bins, *(h if h.any() else None for h in pair))
        return cost

    costs = cdist(masses, masses, compute_transport_cost)
    for rank in (1, 4, 15):
        detection = run_detector("neighbor", make_table(values, groups), R=rank, weights=weights)
        np.testing.assert_allclose(detection.score, np.sort(costs)[:, rank], rtol=1e-5)
        assert np.array_equal(detection.neighbors, np.argsort(costs)[:, 1:6])


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(arrays(np.float32, (3, 9), elements=st.floats(-1e3, 1e3, width=32)))
def test_emd_is_a_metric(rows):
    values, groups = np.vstack([rows, rows[:1]]), np.arange(9) // 4
    table = make_table(values, groups)
    distance = np.zeros((4, 4))
    for rank in (1, 2, 3):
        detection = run_detector("neighbor", table, R=rank)
        distance[np.arange(4), detection.neighbors[:, rank - 1]] = detection.score
    assert distance[0, 3] == 0
    assert np.array_equal(distance, distance.T)
    assert (distance[:, None, :] <= distance[:, :, None] + distance[None] + 1e-5).all()
    points = compute_emd_points(values, groups, np.arange(4))
    assert np.array_equal(distance == 0, (points[:, None] == points).all(2))


@pytest.mark.parametrize("groups", [None, np.arange(24) // 8])
def test_clustered_outliers_are_flagged_once_r_reaches_their_count(groups):
    """Section 4.2 of the Hubble paper: five of one kind among 44 of another."""
    rng = np.random.default_rng(0)
    descending = np.tile(np.linspace(2, 1, 8), 3)
    inliers, outliers = (
        rng.normal(descending, 0.1, (44, 24)),
        rng.normal(3 - descending, 0.03, (5, 24)),
    )
    table = make_table(np.vstack([inliers, outliers]), groups)
    flag_counts = {
        R: run_detector("neighbor", table, R=R, count=5).flagged[44:].sum() for R in (1, 4, 5, 10)
    }
    assert flag_counts == {1: 0, 4: 0, 5: 5, 10: 5}


def test_lof_matches_sklearn():
    values = make_clusters(400, 6)
    expected = -LocalOutlierFactor(20).fit(values.astype(float)).negative_outlier_factor_
    np.testing.assert_allclose(run_detector("lof", make_table(values)).score, expected, rtol=1e-9)


def test_lof_is_robust_to_duplicate_samples():
    values = np.random.default_rng(0).normal(size=(300, 3))
    values[:40], values[-1] = 0, 12
    assert run_detector("lof", make_table(values)).score.argmax() == 299


@pytest.mark.parametrize("samples", [15, 300])
def test_pca_matches_sklearn(samples):
    table = make_table(make_clusters(samples, 20))
    reduced = preprocessing.get_feature_values(table, Workspace(), 0.97)
    expected = PCA(0.97).fit_transform(table.values.astype(float))
    np.testing.assert_allclose(np.abs(reduced), np.abs(expected), atol=1e-5)
    with pytest.raises(InputError, match="principal components"):
        run_detector("statistical", table, pca=0.5, k=10)
