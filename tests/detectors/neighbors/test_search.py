"""The neighbour search, with overlaps and with pruning, against full distance matrices."""

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from anomaly.detectors.base import Workspace
from anomaly.detectors.neighbor import Neighbor
from anomaly.detectors.neighbors import approximate, exact
from anomaly.detectors.neighbors.exact import (
    SearchSpace,
    find_nearest_neighbors,
    search_with_numba,
    search_with_torch,
)
from anomaly.samples import FeatureTable, Footprints
from tests.detectors.builders import make_clusters, make_table, run_detector

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_space(points, power, radius):
    return SearchSpace(
        points, power, np.random.default_rng(1).uniform(size=(len(points), 3)), radius
    )


def compute_masked_distances(space):
    distances = cdist(space.points, space.points, "minkowski", p=space.power)
    distances[cdist(space.centres, space.centres) < space.radius] = np.inf
    np.fill_diagonal(distances, np.inf)
    return distances


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("radius", [0.0, 0.4])
def test_neighbor_lists_match_full_distance_matrix(device, power, radius, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    points = make_clusters(603, 37)
    # These values cause cancellation in |x|² + |y|² − 2x·y about zero or the mean.
    points[:, 0], points[5, 1] = 1e12, 1e15
    space = make_space(points, power, radius)
    matrix = compute_masked_distances(space)
    for queries in (None, np.arange(602, 0, -2)):
        result = find_nearest_neighbors(space, 9, device, queries)
        expected = matrix if queries is None else matrix[queries]
        np.testing.assert_allclose(result.distances, np.sort(expected)[:, :9], rtol=1e-6)
        listed = np.take_along_axis(expected, result.rows, 1)
        np.testing.assert_allclose(result.distances, listed, rtol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("radius", [0.0, 0.4, 1.1])
def test_torch_search_matches_numba_including_ties(device, power, radius, monkeypatch):
    monkeypatch.setattr(exact, "TORCH_BLOCK_VALUES", 50_000)
    space, all_rows = make_space(make_clusters(530, 5).round(), power, radius), np.arange(530)
    expected = search_with_numba(space, 12, all_rows, mirror=True)
    result = search_with_torch(space, 12, all_rows, device)
    assert np.array_equal(result.rows, expected.rows)
    assert np.array_equal(result.distances, expected.distances)


@pytest.mark.parametrize("name", ["neighbor", "dbscan", "lof"])
def test_overlapping_samples_do_not_mask_outlier(name):
    rng = np.random.default_rng(0)
    values, centres = rng.normal(size=(300, 4)), rng.uniform(0, 100, (300, 3))
    values[:25], centres[:25] = rng.normal(10, 0.1, (25, 4)), rng.normal(50, 0.1, (25, 3))
    table = make_table(values, footprints=Footprints(centres, 2))
    result = run_detector(name, table)
    assert result.score[:25].min() > result.score[25:].max()
    assert result.neighbors[:25].min() >= 25
    assert not run_detector(name, table, exclude_overlaps=False).flagged[:25].any()


def test_small_field_falls_back_to_available_neighbors():
    centres = np.outer([0, 1, 2, 3, 4], [1.0, 0, 0])
    table = make_table([[0], [1], [3], [7], [15]], footprints=Footprints(centres, 2.5))
    result = run_detector("neighbor", table, R=3)
    # The middle sample overlaps all others, so overlaps are not excluded for it.
    assert result.score.tolist() == [15, 14, 4, 7, 15]
    assert result.neighbors[[0, 2]].tolist() == [[3, 4, -1, -1], [1, 0, 3, 4]]
    for name in ("dbscan", "lof"):
        assert np.isfinite(run_detector(name, table).score).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("radius", [0.0, 0.3, 1.0])
def test_pruning_gives_exact_top_scores_and_upper_bounds(device, radius, cache):
    centres = np.random.default_rng(0).uniform(size=(1500, 3))
    table = make_table(make_clusters(1500, 240), np.arange(240) // 3, Footprints(centres, radius))
    exact = run_detector("neighbor", table, count=30)
    for top in (5, 300):
        workspace = Workspace(device, top, cache)
        result = run_detector("neighbor", table, workspace, count=30, exact_up_to=0)
        is_bound, top_rows = (
            result.columns["score_is_bound"],
            np.argsort(-exact.score)[: max(top, 31)],
        )
        assert is_bound.any()
        assert not is_bound[top_rows].any()
        assert np.array_equal(result.flagged, exact.flagged)
        assert np.array_equal(result.neighbors[top_rows], exact.neighbors[top_rows])
        assert result.score[is_bound].max() < result.score[top_rows].min()
        np.testing.assert_allclose(result.score[~is_bound], exact.score[~is_bound], rtol=1e-6)
        assert (result.score >= exact.score * (1 - 1e-6)).all()


def test_pruned_scores_are_invariant_to_row_order():
    values, order = make_clusters(900, 240), np.random.default_rng(0).permutation(900)
    original, shuffled = (
        run_detector(
            "neighbor", make_table(rows, np.arange(240) // 3), Workspace(top=20), exact_up_to=0
        )
        for rows in (values, values[order])
    )
    assert np.array_equal(shuffled.score, original.score[order])


def test_approximate_search_has_exact_top_and_is_invariant_to_row_order(monkeypatch):
    monkeypatch.setattr(approximate, "EXACT_QUERY_COUNT", 100)
    rng = np.random.default_rng(0)
    values = (rng.standard_t(5, (5000, 6)) @ rng.normal(size=(6, 20))).astype(np.float32)
    paired_footprints = Footprints(np.arange(5000)[:, None] // 2 * np.ones(3), 0.5)
    values[1::2] = values[::2] + 0.001  # overlapping near-duplicates must be excluded

    def compute_scores(order):
        footprints = Footprints(paired_footprints.centres[order], paired_footprints.radius)
        table = FeatureTable(values[order], list("abcdefghijklmnopqrst"), footprints=footprints)
        return Neighbor(approximate=True, exact_up_to=0).detect(table, Workspace()).score

    exact, result = KDTree(values).query(values, [12])[0][:, 0], compute_scores(np.arange(5000))
    assert (result > exact - 1e-5).all()
    assert 0 < np.mean(result / exact - 1) < 0.02
    np.testing.assert_allclose(np.sort(result)[-50:], np.sort(exact)[-50:], rtol=1e-6)
    order = rng.permutation(5000)
    np.testing.assert_array_equal(compute_scores(order), result[order])
