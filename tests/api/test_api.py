"""The Python interface: arrays, keywords, and what a notebook shows."""

import logging
import shutil
import tempfile

import healpy as hp
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from astropy import units
from nbclient import NotebookClient

import anomaly
from anomaly.errors import InputError
from tests.conftest import ROOT
from tests.support.galaxy_images import (
    compute_nearest_distances,
    make_field,
    make_galaxies,
    make_position_grid,
)
from tests.support.sky_maps import compute_separation_deg, make_blob, make_random_sky


@pytest.fixture(scope="module")
def scores():
    return anomaly.score(make_galaxies())


def test_stamps_are_scored_in_order_without_leaving_files(scores, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert scores["score"].idxmax() == 5 and scores["rank"][5] == 1
    reversed_scores = anomaly.score(torch.from_numpy(make_galaxies()[::-1].copy())[:, None])
    np.testing.assert_allclose(reversed_scores["score"][::-1], scores["score"], rtol=1e-5)
    assert not list(tmp_path.iterdir())


def test_stamps_of_several_sizes_keep_their_rows():
    stamps = [stamp[2:-2, 2:-2] if n % 2 else stamp for n, stamp in enumerate(make_galaxies())]
    stamps[11] = np.ma.array(stamps[10] * units.Jy, mask=np.ones((48, 48), bool))
    table = anomaly.score(stamps)
    assert (table["rank"][5], table["rank"][11], table["artefact"][11]) == (1, 24, "blank")


def test_large_image_gives_its_sources():
    table = anomaly.score(make_field(make_position_grid(520), (520, 520)), top=10)
    assert table["rank"].tolist() == list(range(1, 11))
    assert compute_nearest_distances(table[["x", "y"]], make_position_grid(520)).max() < 1


def test_healpix_array_gives_its_objects():
    sky = hp.reorder(make_random_sky(32) + 30 * make_blob(32, 40, 50, 2), r2n=True)
    short_training = {
        "trainer.max_epochs": 1,
        "stream": {"steps_per_epoch": 3, "validation_steps": 1},
    }
    best = anomaly.score(sky, short_training, nest=True, detector={"null_skies": 0}).iloc[0]
    assert compute_separation_deg(best["glon"], best["glat"], 40, 50) < 2


@pytest.mark.parametrize(
    ("images", "settings", "message"),
    [
        (np.zeros(100), {}, "has the shape"),
        ("stamps/", {}, "no numbers"),
        ([], {}, "no numbers"),
        (make_galaxies(), {"output_dir": "kept"}, "takes no output_dir"),
        (make_galaxies(), {"topp": 3}, "no setting topp"),
        (make_galaxies(), {"seed": 3}, "no setting seed"),
        (make_galaxies(), {"labels": pd.DataFrame({"id": [1]})}, "labels cannot be a DataFrame"),
    ],
)
def test_invalid_input_is_rejected(images, settings, message):
    with pytest.raises(InputError, match=message):
        anomaly.score(images, **settings)


def test_keywords_dictionaries_and_overrides_are_equivalent(scores, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    stack = tmp_path / "it's <b>, a=1.npy"
    np.save(stack, make_galaxies())
    data = {"name": "cutouts", "images": [stack], "clean": np.True_}
    directory = anomaly.detect(data=data, top=np.int64(5), output_dir=tmp_path / "a b")
    assert directory == tmp_path / "a b" and "candidates.csv" in capsys.readouterr().err
    dotted_settings = {"data.images": stack, "data.clean": True, "logger": None}
    other_directory = anomaly.detect(
        "data=cutouts", "top=5", dotted_settings, output_dir=tmp_path / "other"
    )
    run = anomaly.Run(other_directory)
    assert run.candidates.equals(anomaly.Run(directory).candidates)
    np.testing.assert_allclose(run.scores["score"], scores["score"])
    assert len(list(anomaly.export(run=run, top=2).glob("export/cutouts/*"))) == 2

    html = directory._repr_html_()
    assert html.count("<img") == 5 and "&lt;b&gt;" in html and "<b>" not in html
    assert (directory / "candidates.csv")._repr_html_() is None


@pytest.mark.science
def test_example_notebook_shows_images_and_progress(tmp_path):
    notebook = nbformat.read(shutil.copy(ROOT / "examples/tour.ipynb", tmp_path), as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [output["data"].get("text/html", "") for output in outputs if "data" in output]
    assert sum("data:image/png" in page or "data:image/webp" in page for page in pages) == 2
    assert any("distinct candidates" in output.get("text", "") for output in outputs)
