"""Photometry, injection and null simulations."""

import healpy as hp
import numpy as np
import pandas as pd
import pytest

from anomaly.geometry import build_positions_from_galactic
from anomaly.pipeline.calibration import estimate_false_alarms, fit_false_alarms
from anomaly.sky.datamodule import SkyData
from anomaly.sky.simulator import simulate_sky
from tests.support.sky_maps import compute_latitudes, make_blob, make_random_sky, write_map

NSIDE = 128
RESOLUTION_DEG = 2.5 * np.degrees(hp.nside2resol(NSIDE))


@pytest.mark.parametrize("coord", ["G", "C"])
def test_amplitude_sign_and_size_are_measured_in_the_maps_units(tmp_path, cache, coord):
    positions = pd.DataFrame({"glon": [40.0, 200.0], "glat": [50.0, -30.0]}, index=[7, 3])
    lon, lat = hp.Rotator(coord=["G", coord])(positions["glon"], positions["glat"], lonlat=True)
    small, large = make_blob(NSIDE, lon[0], lat[0], 0.5), make_blob(NSIDE, lon[1], lat[1], 2.0)
    write_map(tmp_path / "a.fits", 1e-4 * (make_random_sky(NSIDE) + 100 * small + 500), coord=coord)
    write_map(tmp_path / "b.fits", make_random_sky(NSIDE, 1) + 30 * small - 80 * large, coord=coord)
    measured = SkyData(cache, maps=tmp_path).photometry.measure_candidates(positions)

    fwhm_deg = 2.355 * np.array([0.5, 2.0])
    observed_deg = np.hypot(fwhm_deg, RESOLUTION_DEG)
    dilution = (fwhm_deg / observed_deg) ** 2
    assert list(measured.index) == [7, 3]
    assert list(measured["sign"]) == ["hot", "cold"]
    assert list(measured["band"]) == ["a", "b"]
    np.testing.assert_allclose(measured["scale_deg"], observed_deg, rtol=0.3)
    np.testing.assert_allclose(measured["amplitude_b"], dilution * [30, -80], rtol=0.25)
    np.testing.assert_allclose(measured["amplitude_a"], dilution * [1e-2, 0], rtol=0.25, atol=3e-4)


@pytest.mark.parametrize(("shape", "size_fwhms"), [("ring", 7), ("line", 10)])
def test_cold_ring_or_line_is_classified_and_measured(tmp_path, cache, shape, size_fwhms):
    lon, lat = hp.pix2ang(NSIDE, np.arange(12 * NSIDE**2), lonlat=True)
    x, y = (lon - 100) * np.cos(np.radians(lat)) / RESOLUTION_DEG, (lat - 30) / RESOLUTION_DEG
    radius = np.hypot(x, y)
    across = radius - size_fwhms / 2 if shape == "ring" else 0.6 * x + 0.8 * y
    is_inside = radius < size_fwhms / (1 if shape == "ring" else 2)
    profile = np.exp2(-((2 * across) ** 2)) * is_inside  # one resolution thick
    write_map(tmp_path / "a.fits", make_random_sky(NSIDE))
    write_map(
        tmp_path / "b.fits", make_random_sky(NSIDE) + 0.1 * make_random_sky(NSIDE, 1) - 10 * profile
    )
    measured = (
        SkyData(cache, maps=tmp_path)
        .photometry.measure_candidates(build_positions_from_galactic([100], [30]))
        .iloc[0]
    )

    assert measured[["shape", "band", "sign"]].tolist() == [shape, "b", "cold"]
    assert measured["scale_deg"] == pytest.approx(size_fwhms * RESOLUTION_DEG, rel=0.15)
    assert measured["amplitude_b"] - measured["amplitude_a"] == pytest.approx(
        -10 / 2**0.5, rel=0.15
    )


@pytest.mark.parametrize("coord", ["G", "C"])
def test_injections_match_truth_table_and_do_not_modify_files(tmp_path, cache, coord):
    paths = [
        write_map(tmp_path / f"{ghz}.fits", make_random_sky(NSIDE, ghz), coord=coord, freq=ghz)
        for ghz in (61, 94)
    ]
    before = [path.read_bytes() for path in paths]
    data = SkyData(cache, maps=paths, scaling="linear")
    injected, truth = data.injector.inject_sources([5, 40], seed=0)

    assert [path.read_bytes() for path in paths] == before
    assert truth["strength"].value_counts().nunique() == 1
    assert data.coverage.contains(truth["ra"], truth["dec"]).all()
    assert injected.key != data.key
    assert injected.key == data.injector.inject_sources([5, 40], seed=0)[0].key
    centres = hp.ang2vec(truth["glon"].to_numpy(), truth["glat"].to_numpy(), lonlat=True)
    added = (
        (injected.cut_patches(centres).image - data.cut_patches(centres).image)
        .abs()
        .amax((1, 2, 3))
        .numpy()
    )
    assert added.min() > 0.1
    is_strong = truth["strength"] == 40
    assert np.median(added[is_strong]) / np.median(added[~is_strong]) == pytest.approx(8, rel=0.4)


def test_injected_colours_follow_the_maps_units(tmp_path, cache):
    added = []
    for name, unit, factor in (("kelvin", "K_CMB", 1), ("micro", "uK_CMB", 1e6)):
        write_map(tmp_path / name / "100.fits", make_random_sky(64), column_units="K_CMB")
        write_map(tmp_path / name / "143.fits", factor * make_random_sky(64, 1), column_units=unit)
        data = SkyData(cache, maps=tmp_path / name, scaling="linear")
        added.append(
            data.injector.inject_sources([10, 20, 30, 40], 0)[0].sky.values - data.sky.values
        )
    assert np.abs(added[0]).max(axis=0).min() > 1
    np.testing.assert_allclose(*added, atol=1e-2)


def apply_band_pass(values):
    filled = np.nan_to_num(values)
    return filled - hp.smoothing(filled, np.radians(2 * RESOLUTION_DEG), iter=0)


def test_null_simulation_preserves_covariance_and_cirrus_but_not_anomalies(tmp_path, cache):
    simulate_sky(tmp_path, NSIDE, 0, 0, [100, 143, 857])
    clean = SkyData(cache, maps=tmp_path / "band_*").preparation.smooth_bands()
    for ghz in (100, 143, 857):
        values = hp.read_map(tmp_path / f"band_{ghz}.fits")
        values += (ghz == 100) * 0.01 * make_blob(NSIDE, 10, 60, 0.5)
        write_map(tmp_path / "odd" / f"{ghz}.fits", values)
    data = SkyData(cache, maps=tmp_path / "odd")
    null = data.injector.create_null_simulation(0)
    assert np.array_equal(null.sky.valid, data.sky.valid)
    assert null.key not in (data.key, data.injector.create_null_simulation(1).key)

    real, simulated = (
        np.array([apply_band_pass(values) for values in bands.values()])
        for bands in (clean, null.preparation.smooth_bands())
    )
    abs_latitude = np.abs(compute_latitudes(NSIDE))
    for zone in (abs_latitude > 50, (abs_latitude > 12) & (abs_latitude < 20)):
        for mix in ([1, 0, 0], [0, 0, 1], [1, -1, 0]):  # the last cancels the CMB
            actual, expected = (
                np.median(np.abs(mix @ maps[:, zone])) for maps in (simulated, real)
            )
            assert actual == pytest.approx(expected, rel=0.4)
    assert np.abs(simulated[0, abs_latitude > 50]).max() < 6 * real[0, abs_latitude > 50].std()
    assert abs(np.corrcoef(real[1, abs_latitude > 50], simulated[1, abs_latitude > 50])[0, 1]) < 0.1


def test_simulated_dust_cancels_between_bands_with_different_beams(tmp_path, cache):
    rng, pixels = np.random.default_rng(0), hp.nside2npix(NSIDE)

    def smooth_map(values, beams):
        return hp.smoothing(values, np.radians(beams * RESOLUTION_DEG), iter=0)

    clouds = smooth_map(rng.normal(size=pixels), 6)
    dust = np.exp(clouds / clouds.std()) * (1 + 0.3 * rng.normal(size=pixels))
    for ghz, beams in ((100, 1.5), (857, 0)):
        write_map(
            tmp_path / f"{ghz}.fits", smooth_map(dust, beams) + 1e-4 * rng.normal(size=pixels)
        )
    null = SkyData(cache, maps=tmp_path, galactic_cut_deg=0).injector.create_null_simulation(0)
    wide, narrow = null.preparation.smooth_bands().values()
    assert apply_band_pass(wide - smooth_map(narrow, 1.5)).std() < 0.1 * apply_band_pass(wide).std()


def test_false_alarms_count_null_scores_and_extrapolate_tail():
    nulls = np.random.default_rng(0).exponential(size=(20, 1000))
    scores = np.array([1.0, 4.0, 9.0, 1e3])
    expected = estimate_false_alarms(scores, list(nulls))
    np.testing.assert_allclose(expected[:2], 1000 * np.exp(-scores[:2]), rtol=0.1)
    assert expected[2] == pytest.approx(1000 * np.exp(-9), rel=0.7)
    assert (np.diff(expected) < 0).all()
    assert list(estimate_false_alarms(np.array([0.0, 1.0]), [np.zeros(3)])) == [3, 0]


@pytest.mark.parametrize("knots", [0, 150])
def test_false_alarm_fit_follows_background_tail_and_ignores_sources(knots):
    rng, counts = np.random.default_rng(0), []
    for _ in range(30):
        null, background = (np.sqrt(9 + rng.exponential(2, size)) for size in (1000, 600))
        background = np.append(background, 3.5 + rng.exponential(0.6, knots))
        scores = np.append(background, rng.uniform(12, 40, 20))
        expected = fit_false_alarms(scores, scores, [null], knots=bool(knots))
        assert (expected[len(background) :] < 0.3).all()
        counts.append(
            [(expected[: len(background)] <= max_count).sum() for max_count in (1, 10, 100)]
        )
    np.testing.assert_allclose(np.mean(counts, axis=0) / [1, 10, 100], 1, rtol=0.4)
