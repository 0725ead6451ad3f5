"""The default sky model, tested end to end through `train` and `run_detection`."""

import healpy as hp
import numpy as np
import pandas as pd
import pytest

import anomaly
from anomaly.errors import InputError
from anomaly.pipeline.run import Run
from anomaly.sky.simulator import simulate_sky
from tests.support.sky_maps import compute_separation_deg, make_blob, write_map

NSIDE, BEAM_ARCMIN = 64, 100
SIGMA_DEG = np.hypot(BEAM_ARCMIN, 0.68 * hp.nside2resol(NSIDE, True)) / 60 / 2.355
SHORT_TRAINING = "trainer.max_epochs=2", "stream.steps_per_epoch=6", "stream.validation_steps=1"
POINT_NOISE = 0.62  # the error on a point source's amplitude, in a map of unit noise
# Three smoothing widths of 2.5 pixels apart, and one on a cloud.
POINTS = [(100, 40), (100, 46.9), (200, -50), (30, 89), (300, 30)]


def make_noise(seed):
    return np.random.default_rng(seed).normal(size=12 * NSIDE**2)


def write_sky(path, values):
    return write_map(path, values, column_units="MJy/sr")


def make_point_sources(positions, height):
    return sum(height * make_blob(NSIDE, *position, SIGMA_DEG) for position in positions)


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    project_directory = tmp_path_factory.mktemp("objects")
    sky = (
        make_noise(0)
        + make_point_sources(POINTS, 20 * POINT_NOISE)
        - 2.5 * make_blob(NSIDE, 300, 30.5, 7)
    )
    maps = f"data.maps={write_sky(project_directory / 'sky.fits', sky)}"
    beam = f"data.beams_arcmin={BEAM_ARCMIN}"
    anomaly.train(
        "data=healpix", maps, beam, *SHORT_TRAINING, f"output_dir={project_directory}/model"
    )
    return project_directory


def run_detection(project_directory, name, *arguments, sky=None):
    if sky is not None:
        arguments += (f"data.maps={write_sky(project_directory / name / 'sky.fits', sky)}",)
    directory = anomaly.detect(
        f"checkpoint={project_directory}/model",
        f"output_dir={project_directory}/{name}/run",
        *arguments,
    )
    return pd.read_csv(directory / "candidates.csv")


@pytest.fixture(scope="module")
def candidates(project_directory):
    pd.DataFrame({"name": ["Mine"], "glon": [200], "glat": [-50]}).to_csv(
        project_directory / "known.csv"
    )
    return run_detection(project_directory, "plain", f"catalogue={project_directory}/known.csv")


def select_nearby(table, position, radius_deg):
    return table[compute_separation_deg(table["glon"], table["glat"], *position) < radius_deg]


def test_each_object_is_listed_once_with_correct_size(candidates):
    secure = candidates[candidates["false_alarms"] < 0.05]
    assert len(secure) == len(POINTS) + 1
    for position in POINTS:
        assert select_nearby(secure[secure["sign"] == "hot"], position, 0.4)["shape"].tolist() == [
            "point"
        ]
    [cloud] = secure[secure["sign"] == "cold"].itertuples()
    assert cloud.shape == "blob"
    assert cloud.scale_deg == pytest.approx(7 * 2.355, rel=0.3)
    assert compute_separation_deg(cloud.glon, cloud.glat, 300, 30.5) < 3
    assert (candidates["flagged"] == (candidates["false_alarms"] <= 1)).all()
    assert candidates["name"].is_unique
    [known_source] = candidates[
        (candidates["status"] == "known") & candidates["flagged"]
    ].itertuples()
    assert known_source.match == "Mine"
    assert known_source.name.startswith(("G199.", "G200."))


def test_fluxes_are_in_jansky(candidates):
    rows = pd.concat(
        [
            select_nearby(candidates[candidates["shape"] == "point"], position, 0.4)
            for position in POINTS
        ]
    )
    true_jy = 1e6 * 20 * POINT_NOISE * 2 * np.pi * np.radians(SIGMA_DEG) ** 2
    assert rows["flux_sky"].mean() == pytest.approx(true_jy, rel=0.1)
    assert rows["flux_err_sky"].median() == pytest.approx(true_jy / 20, rel=0.3)


def test_bright_source_adds_no_side_lobes_or_false_alarms(project_directory):
    faint = make_noise(1) + make_point_sources(POINTS, 9 * POINT_NOISE)
    before = run_detection(project_directory, "faint", sky=faint)
    after = run_detection(
        project_directory, "bright", sky=faint + make_point_sources([(20, -40)], 1000)
    )
    assert len(select_nearby(after[after["flagged"]], (20, -40), 30)) == 1
    ratios = [
        select_nearby(after, position, 1)["score"].max()
        / select_nearby(before, position, 1)["score"].max()
        for position in POINTS
    ]
    np.testing.assert_allclose(ratios, 1, atol=0.03)
    counts = [np.interp(-4.5, -table["score"], table["false_alarms"]) for table in (before, after)]
    assert counts[1] == pytest.approx(counts[0], rel=0.3)
    assert 70 < (before["false_alarms"] <= 100).sum() < 135


def test_bright_streak_is_one_line_with_correct_sign_and_amplitude(project_directory):
    lon, lat = hp.pix2ang(NSIDE, np.arange(12 * NSIDE**2), lonlat=True)
    across, along = lat - 25, (lon - 150) * np.cos(np.radians(lat))
    streak = np.exp(-((across / 1.5) ** 2) / 2) * (np.abs(along) < 10)
    table = run_detection(project_directory, "streak", sky=make_noise(3) - 60 * streak)
    [line] = select_nearby(table, (150, 25), 30).query("false_alarms < 0.05").itertuples()
    assert (line.shape, line.sign) == ("line", "cold")
    assert line.scale_deg == pytest.approx(20, rel=0.3)
    assert line.amplitude_sky == pytest.approx(-60, rel=0.35)


def train_and_detect(directory, values, *settings):
    maps = f"data.maps={write_sky(directory / 'sky.fits', values)}"
    model = anomaly.train(
        "data=healpix", maps, *settings, *SHORT_TRAINING, f"output_dir={directory}/model"
    )
    run = anomaly.detect(f"checkpoint={model}", f"output_dir={directory}/run")
    return pd.read_csv(run / "candidates.csv")


@pytest.mark.science
def test_single_pixel_sources_are_points_with_total_flux(tmp_path):
    sky = np.random.default_rng(0).normal(size=12 * 32**2)
    sky[hp.ang2pix(32, np.arange(24) * 15.0, np.tile([20, -40, 55], 8), lonlat=True)] += 50
    best = train_and_detect(tmp_path, sky, "data.beams_arcmin=0").head(24)
    assert set(best["shape"]) == {"point"}
    assert best["flux_sky"].mean() == pytest.approx(50e6 * hp.nside2pixarea(32), rel=0.1)


@pytest.mark.science
@pytest.mark.parametrize("rate", [0.02, 0.5])
def test_sparse_count_map_has_few_false_positives(tmp_path, rate):
    counts = np.random.default_rng(0).poisson(rate + 8 * make_blob(NSIDE, 50, 40, 1.5))
    table = train_and_detect(tmp_path, 1.0 * counts, "data.zeros=data")
    assert len(select_nearby(table, (50, 40), 3).query("flagged and rank == 1")) == 1
    assert table["flagged"].sum() < 8


def test_detection_reaches_mask_edge_without_false_positives(project_directory):
    lon, lat = hp.pix2ang(NSIDE, np.arange(12 * NSIDE**2), lonlat=True)
    holes = (np.cos(np.radians(18 * lon)) > 0.85) & (np.cos(np.radians(18 * lat)) > 0.85)
    is_unmasked = (lat < 50) & ~holes
    mask = write_map(project_directory / "mask.fits", 1.0 * is_unmasked)
    sky = (
        make_noise(2)
        + 0.1 * lat
        + 1e4 * ~is_unmasked
        + make_point_sources([(90, 48.7), (10, -30)], 20 * POINT_NOISE)
    )
    table = run_detection(
        project_directory, "masked", f"data.mask={mask}", "data.shapes=[point,blob]", sky=sky
    )
    secure = table[table["false_alarms"] < 0.05]
    assert (
        len(secure)
        == len(select_nearby(secure, (90, 48.7), 0.7)) + len(select_nearby(secure, (10, -30), 0.7))
        == 2
    )
    assert is_unmasked[hp.ang2pix(NSIDE, table["glon"], table["glat"], lonlat=True)].all()
    assert set(table["shape"]) == {"point", "blob"}


def test_null_maps_give_p_values(project_directory):
    for seed in range(4):
        write_sky(project_directory / "sims" / f"sim_{seed}.fits", make_noise(10 + seed))
    table = run_detection(project_directory, "nulls", f"null_maps='{project_directory}/sims/*'")
    assert (table["p_value"][:6] == 1 / 5).all()
    assert table["p_value"].is_monotonic_increasing
    assert (table["p_value"][30:] == 1).all()
    assert table["false_alarms"][105] == pytest.approx(100, rel=0.35)
    with pytest.raises(InputError, match="matches nothing"):
        run_detection(project_directory, "none", f"null_maps='{project_directory}/nowhere/*'")


def test_evaluation_uses_stored_objects(project_directory, candidates):
    run = project_directory / "plain" / "run"
    anomaly.evaluate(f"run={run}", "completeness=true", "strengths=[30]", "repeats=1", "gallery=8")
    assert "A hot point source" in (run / "report.html").read_text()
    assert pd.read_csv(run / "completeness.csv")["run"].mean() > 0.7
    reopened = Run(run, cache_dir=str(project_directory / "empty"))
    assert reopened.search.data.samples["id"].tolist()[:6] == candidates["id"].tolist()[:6]
    assert not reopened.search.has_features()
    scores = hp.read_map(run / "score_map.fits")
    assert scores[hp.ang2pix(NSIDE, 200, -50, lonlat=True)] > 10


def test_wmap_polarisation_is_searched(real_data, tmp_path):
    maps = f"data.maps='{real_data}/sky/wmap/wmap_band*32.fits'", "data.bands=[61,94]"
    settings = "data.stokes=IQU", "data.units=mK_CMB", "data.beams_arcmin=[21,13]"
    model = anomaly.train(
        "data=healpix", *maps, *settings, *SHORT_TRAINING, f"output_dir={tmp_path}/m"
    )
    run = anomaly.detect(f"checkpoint={model}", "detector.null_skies=0", f"output_dir={tmp_path}/r")
    table = pd.read_csv(run / "candidates.csv")
    assert {"flux_61_Q", "flux_err_94_U"} < set(table)
    assert "polarised" in set(table["sign"])
    assert len(select_nearby(table.head(10), (209, -19), 3))  # Orion


@pytest.mark.slow
def test_simulated_polarised_anomaly_is_detected(tmp_path):
    simulate_sky(tmp_path, 64, 0, 15, [100, 353], polarised=True)
    maps = f"data.maps='{tmp_path}/band_*'", "data.stokes=IQU"
    model = anomaly.train("data=healpix", *maps, *SHORT_TRAINING, f"output_dir={tmp_path}/m")
    run = anomaly.detect(f"checkpoint={model}", "detector.null_skies=0", f"output_dir={tmp_path}/r")
    table, truth = pd.read_csv(run / "candidates.csv"), pd.read_csv(tmp_path / "truth.csv")
    [source] = truth[truth["kind"] == "polarised_spot"].itertuples()
    assert set(select_nearby(table.head(40), (source.glon, source.glat), 3)["sign"]) == {
        "polarised"
    }
