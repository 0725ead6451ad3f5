"""`reference=` scores a few samples as if they were part of a larger search."""

import shutil

import numpy as np
import pytest
from astropy.io import fits

import anomaly
from anomaly.errors import InputError
from anomaly.pipeline.run import Run
from tests.support.galaxy_images import make_galaxies
from tests.support.jobs import TINY_MODEL


@pytest.fixture
def project(tmp_path, monkeypatch):
    """`few` holds a ringed galaxy and a plain one, `many` 22 plain ones, and `all` both sets."""
    monkeypatch.chdir(tmp_path)
    for name in ("few", "many", "all"):
        (tmp_path / name).mkdir()
    for index, image in enumerate(make_galaxies(ringed=0)):
        for directory in ("few" if index < 2 else "many", "all"):
            fits.writeto(f"{directory}/{index:02}.fits", image)
    return tmp_path


def detect_cutouts(images, *overrides):
    return Run(anomaly.detect("data=cutouts", f"data.images={images}", *overrides))


def test_few_stamps_score_as_within_reference(project):
    expected = detect_cutouts("all", "data.size=48", "output_dir=whole").scores
    detect_cutouts("many", "data.size=48", "output_dir=run")
    scores = detect_cutouts("few", "reference=run", "output_dir=two").scores
    np.testing.assert_allclose(scores["score"], expected["score"][:2], rtol=1e-5)
    assert scores["flagged"].tolist() == [True, False]
    assert scores["reference_rank"].tolist() == [
        1,
        1 + (expected["score"][2:] > expected["score"][1]).sum(),
    ]

    with pytest.raises(InputError, match="add reference="):
        detect_cutouts("few/00.fits", "output_dir=one")
    detect_cutouts("few/00.fits", "reference=run", "output_dir=one")
    anomaly.evaluate("run=one")
    assert "00.fits" in (project / "one/report.html").read_text()

    with pytest.raises(InputError, match="is the reference"):
        detect_cutouts("few", "reference=run", "output_dir=run", "overwrite=true")
    with pytest.raises(InputError, match="differs in the reference"):
        detect_cutouts("few", "reference=whole", "output_dir=two")
    shutil.rmtree("run")
    with pytest.raises(InputError, match="run does not exist"):
        anomaly.evaluate("run=two")


def test_duplicates_exclude_only_their_own_copies_as_neighbors(project):
    for directory in ("few", "many"):
        original = max((project / directory).iterdir())
        for destination in (directory, "all"):
            shutil.copyfile(original, f"{destination}/{original.stem}_copy.fits")
    overrides = "detector=neighbor", "detector.R=21"
    expected = detect_cutouts(
        "all", "data.size=48", *overrides, "output_dir=whole"
    ).scores.set_index("id")
    detect_cutouts("many", "data.size=48", *overrides, "output_dir=run")
    scores = detect_cutouts("few", "reference=run", *overrides, "output_dir=two").scores
    np.testing.assert_allclose(scores["score"], expected["score"][scores["id"]], rtol=1e-5)


def test_single_stamp_is_scored_against_training(project):
    anomaly.train(
        "data=cutouts", "data.images=many", "data.size=16", *TINY_MODEL, "output_dir=model"
    )
    expected = detect_cutouts(
        "all", "checkpoint=model", "detector=neighbor", "output_dir=whole"
    ).scores
    with_reference = detect_cutouts(
        "few", "reference=model", "detector=neighbor", "output_dir=two"
    ).scores
    np.testing.assert_allclose(with_reference["score"], expected["score"][:2], rtol=1e-4)
    without_reference = detect_cutouts("few/00.fits", "checkpoint=model", "output_dir=one").scores
    np.testing.assert_allclose(without_reference["e_r"], expected["e_r"][:1], rtol=1e-4)
