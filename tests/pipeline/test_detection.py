"""End-to-end detections with the default models, detectors and experiments."""

import shutil

import healpy as hp
import numpy as np
import pandas as pd
import pytest
from astropy.table import Table

import anomaly
from anomaly.pipeline.run import Run
from tests.support.jobs import DETECTORS, TINY_MODEL
from tests.support.settings import resolve_detection_overrides
from tests.support.sky_maps import compute_separation_deg, write_map


def detect_candidates(tmp_path, *overrides, name="run"):
    directory = anomaly.detect(*map(str, overrides), f"output_dir={tmp_path / name}")
    return pd.read_csv(directory / "candidates.csv")


def test_spot_gives_one_candidate_at_its_position(checkpoint, tmp_path):
    candidates = detect_candidates(tmp_path, f"checkpoint={checkpoint}", "top=10")
    leading = ["rank", "id", "ra", "dec", "glon", "glat", "score", "flagged"]
    assert list(candidates)[:8] == leading
    assert candidates["rank"].tolist() == list(range(1, 11))
    assert candidates["score"].is_monotonic_decreasing
    distance = compute_separation_deg(359.9, 50, candidates["glon"], candidates["glat"])
    assert distance[0] < 1.5
    assert distance[1:].min() > 10
    ra, dec = hp.Rotator(coord=["G", "C"])(359.9, 50, lonlat=True)
    assert compute_separation_deg(ra, dec, candidates["ra"][0], candidates["dec"][0]) < 1.5
    scores = Table.read(tmp_path / "run/scores.fits")
    score_map = hp.read_map(tmp_path / "run/score_map.fits")
    assert score_map.max() == pytest.approx(scores["score"].max())


def test_same_sky_in_other_files_gives_same_candidates(checkpoint, maps, tmp_path):
    directory = tmp_path / "día [2] o'clock"
    for name, ghz in (("b.FITS", 100), ("a.fits", 143)):
        sky = hp.read_map(maps / f"map_{ghz}.fits")
        write_map(directory / name, sky, nest=True, dtype=np.float64, freq=ghz)
    expected = detect_candidates(tmp_path, f"checkpoint={checkpoint}")
    file_list = f"[{directory / 'a.fits'},{directory / 'b.FITS'}]"
    for index, spec in enumerate((directory, directory / "*", file_list)):
        file = checkpoint / "checkpoints/best.ckpt"
        actual = detect_candidates(
            tmp_path, f"checkpoint={file}", f"data.maps={spec}", name=f"ü {index}"
        )
        pd.testing.assert_frame_equal(actual, expected)


def test_run_reopens_after_cache_is_deleted(checkpoint, tmp_path):
    candidates = detect_candidates(
        tmp_path, f"checkpoint={checkpoint}", f"cache_dir={tmp_path / 'cache'}"
    )
    shutil.rmtree(tmp_path / "cache")
    recomputed = Run(tmp_path / "run").search.rank().candidates
    np.testing.assert_allclose(recomputed["score"], candidates["score"], rtol=1e-6)


def test_labels_rerank_without_review(checkpoint, tmp_path):
    before = detect_candidates(tmp_path, f"checkpoint={checkpoint}", "detector=neighbor")
    answers = pd.DataFrame({"id": before["id"].iloc[[0, 1, 2, -1]], "is_outlier": [0, 0, 0, 1]})
    answers.to_csv(tmp_path / "labels.csv", index=False)
    labels = f"labels={tmp_path / 'labels.csv'}"
    detect_candidates(
        tmp_path,
        f"checkpoint={checkpoint}",
        "detector=neighbor",
        labels,
        "learn=true",
        name="again",
    )
    scores = Run(tmp_path / "again").scores.set_index("id")
    rank_changes = (scores["score"].rank() - scores["detector_score"].rank())[answers["id"]]
    assert (rank_changes > 0).tolist() == [False, False, False, True]


def test_descriptors_rank_sky_patches_per_band(maps, tmp_path):
    candidates = detect_candidates(tmp_path, "data=healpix", f"data.maps={maps}", "model=charm")
    features = Run(tmp_path / "run").search.features
    assert features.values.shape[1] == 2 * 2895
    assert len(set(features.groups)) == 2 * 124
    assert compute_separation_deg(359.9, 50, candidates["glon"][0], candidates["glat"][0]) < 22


def test_galaxy_autoencoder_works_with_every_detector(tmp_path):
    model = anomaly.train(
        *("data=hst_demo", "data.side_px=1200", *TINY_MODEL, f"output_dir={tmp_path / 'model'}")
    )
    for name in DETECTORS:
        candidates = detect_candidates(
            tmp_path, f"checkpoint={model}", f"detector={name}", name=name
        )
        assert candidates["score"].nunique() > 10
        assert candidates["ra"].notna().all()
    assert Run(tmp_path / name).search.data.layout.side == 122


def test_paper_experiment_flags_counts_of_table_2():
    for name, count in (("statistical", 200), ("dbscan", 210), ("reconstruction", 300)):
        settings = resolve_detection_overrides("experiment=planck_paper", f"detector={name}")
        assert count in (settings.detector.arguments.get(key) for key in ("count", "M"))
    assert settings.data.arguments["random_patches"] == 10_240
    assert settings.detector.arguments["error"] == "e_r"


@pytest.mark.parametrize("region", [1, 2])
def test_paper_region_limits_scan(checkpoint, tmp_path, region):
    detect_candidates(tmp_path, f"checkpoint={checkpoint}", f"experiment=planck_region{region}")
    scores = Run(tmp_path / "run").scores
    assert scores["ra"].between(*[(0, 30), (185, 205)][region - 1]).all()
    assert scores["dec"].between(-70, -40).all()


def test_hubble_experiment_accepts_any_galaxy_data():
    for data, expected_join_px in (("mosaic", 0), ("cutouts", None), ("hst_demo", None)):
        settings = resolve_detection_overrides("experiment=hst_paper", f"data={data}")
        assert settings.data.arguments.get("join_px") == expected_join_px
        assert (settings.model.name, settings.detector.arguments["R"]) == ("charm", 10)
