import numpy as np
import pytest
from astropy.coordinates import angular_separation

from anomaly.geometry import SkyIndex, to_unit_vectors


def draw_positions(rng, count):
    positions = np.stack([rng.uniform(0, 360, count), rng.uniform(-90, 90, count)])
    positions[:, ::7] = np.nan
    return positions


@pytest.mark.parametrize("radius_deg", [3, 20, 180])
def test_queries_match_brute_force_separations(radius_deg):
    rng = np.random.default_rng(0)
    positions, queries = draw_positions(rng, 200), draw_positions(rng, 60)
    separations = np.degrees(
        angular_separation(*np.radians(queries)[:, :, None], *np.radians(positions))
    )
    separations[~(separations <= radius_deg)] = np.inf
    is_match = np.isfinite(separations)
    index, vectors = SkyIndex.from_lon_lat(*positions), to_unit_vectors(*queries)

    nearest_deg, nearest = index.find_nearest(vectors.reshape(6, 10, 3), radius_deg)
    np.testing.assert_allclose(nearest_deg.ravel(), separations.min(axis=1))
    expected = np.where(is_match.any(axis=1), separations.argmin(axis=1), -1)
    np.testing.assert_array_equal(nearest, expected.reshape(6, 10))

    pairs = index.find_pairs(vectors, radius_deg)
    np.testing.assert_array_equal(pairs[:2], np.nonzero(is_match))
    np.testing.assert_allclose(pairs.separations_deg, separations[is_match])

    radii_deg = rng.uniform(0, radius_deg, 60)
    expected_pairs = np.nonzero(separations <= radii_deg[:, None])
    np.testing.assert_array_equal(index.find_pairs(vectors, radii_deg)[:2], expected_pairs)

    within = [index.find_within(vector, radius_deg).tolist() for vector in vectors]
    assert within == [np.flatnonzero(row).tolist() for row in is_match]


def test_zero_radius_matches_identical_position():
    assert SkyIndex([[0, 0, 1], [1, 0, 0]]).find_nearest([1, 0, 0], 0) == (0, 1)


def test_empty_index_or_query_matches_nothing():
    empty, vectors = np.zeros((0, 3)), np.eye(3)
    assert SkyIndex(empty).find_nearest(vectors)[1].tolist() == [-1] * 3
    assert not len(SkyIndex(empty).find_within(vectors[0], 180))
    assert not len(SkyIndex(empty).find_pairs(vectors, 180).indices)
    assert not len(SkyIndex(vectors).find_pairs(empty, 180).indices)
    assert not len(SkyIndex(vectors).find_nearest(empty)[1])
