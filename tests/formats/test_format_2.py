"""The project that release 0.2.0 wrote opens with the same results. See write_format_2.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import anomaly
from anomaly.pipeline.run import Run
from anomaly.review.session import ReviewSession
from tests.formats.test_format_1 import assert_same_candidates, load_weights, read_files
from tests.support.commands import run_command

MAPS = "data=healpix data.maps=maps"
STAMPS = "data=cutouts data.images=stamps data.size=40"
NETWORK = "model.widths=[4,8] model.depths=[1,1] model.latent_size=8"
SCHEDULE = (
    "trainer.max_epochs=3 trainer.accelerator=cpu stream.steps_per_epoch=3 "
    "stream.batch_size=2 stream.validation_steps=1"
)
TRAININGS = {
    "multiscale": MAPS,
    "matched": f"{MAPS} model=matched",
    "matched_implicit": f"{MAPS} model=matched data.patch_pixels=36 data.patch_beams=18",
    "compact": f"{MAPS} model=compact {NETWORK} data.patch_pixels=16",
    "cyclic": f"{MAPS} model=compact {NETWORK} data.patch_pixels=16 callbacks=cyclic "
    "model.optimizer._target_=torch.optim.AdamW",
    "vgg19": f"{MAPS} model=vgg19 {NETWORK} data.patch_pixels=16 callbacks.lr_finder.steps=5",
    "encoder": f"{STAMPS} model=encoder model.width=4 model.latent_size=8",
    "combined": f"{STAMPS} model.encoder.width=4 model.encoder.latent_size=8",
    "galaxy_compact": f"{STAMPS} model=compact {NETWORK} data.size=16",
}
DETECTIONS = [
    *(f"{name}_run" for name in TRAININGS),
    *("dbscan", "residual", "rx", "field", "field_reader_1", "stamps", "charm"),
    *("sweep/0", "sweep/1"),
]


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-2")
    shutil.unpack_archive(Path(__file__).with_name("format-2.tar.xz"), directory, filter="data")
    return directory


@pytest.fixture(autouse=True)
def enter_project(project_directory, monkeypatch):
    monkeypatch.chdir(project_directory)


def read_stored_candidates(name):
    return pd.read_csv(f"runs/{name}/candidates.csv")


@pytest.mark.parametrize("name", DETECTIONS)
def test_run_opens_and_recomputes_the_same_candidates(name):
    run, expected = Run(f"runs/{name}"), read_stored_candidates(name)
    assert_same_candidates(run.candidates, expected)
    assert_same_candidates(run.search.rank().candidates, expected)


@pytest.mark.parametrize("name", TRAININGS)
@pytest.mark.slow
def test_checkpoint_finds_the_same_candidates(name, tmp_path):
    directory = anomaly.detect(checkpoint=f"runs/{name}", top=20, output_dir=tmp_path)
    assert_same_candidates(Run(directory).candidates, read_stored_candidates(f"{name}_run"))


@pytest.mark.parametrize("name", TRAININGS)
@pytest.mark.slow
def test_finished_training_is_kept_and_stopped_training_resumes(name):
    overrides = f"{TRAININGS[name]} {SCHEDULE}".split()
    files_before = read_files(f"runs/{name}")
    assert run_command("train", *overrides, f"output_dir=runs/{name}") is None
    assert read_files(f"runs/{name}") == files_before
    stopped_weights = load_weights(f"{name}_stopped")
    assert run_command("train", *overrides, f"output_dir=runs/{name}_stopped") is None
    torch.testing.assert_close(
        load_weights(f"{name}_stopped"), load_weights(name), rtol=1e-3, atol=1e-3
    )
    with pytest.raises(AssertionError):
        torch.testing.assert_close(stopped_weights, load_weights(name), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["field", "multiscale_run"])
def test_reviewed_run_keeps_its_labels_and_is_evaluated_and_exported(name):
    run = Run(f"runs/{name}")
    accepted = ReviewSession(run, []).build_accepted_table()
    assert accepted["id"].tolist() == run.candidates["id"].tolist()[1:3]
    assert accepted[["class", "note"]].values.tolist() == [["ring", "½ sure, é"]] * 2
    assert run_command("evaluate", f"run=runs/{name}", "report=false") is None
    metrics = json.loads(Path(f"runs/{name}/metrics.json").read_text())
    assert metrics["candidates"] == len(run.candidates)
    assert run_command("export", f"run=runs/{name}", "top=2") is None


def test_ranker_gives_the_same_candidates(tmp_path):
    directory = anomaly.detect(ranker="runs/ranker", output_dir=tmp_path)
    assert_same_candidates(Run(directory).candidates, read_stored_candidates("ranked"))


def test_repeated_sweep_gives_the_same_table():
    expected = pd.read_csv("runs/sweep/sweep.csv")
    overrides = "checkpoint=runs/compact", "detector=statistical,reconstruction", "top=20"
    assert run_command("detect", "-m", *overrides, "output_dir=runs/sweep") is None
    table = pd.read_csv("runs/sweep/sweep.csv")
    assert table["detector"].tolist() == ["statistical", "reconstruction"]
    np.testing.assert_array_equal(table["flagged"], expected["flagged"])
