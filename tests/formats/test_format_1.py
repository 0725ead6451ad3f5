"""The project that release 0.1.0 wrote opens completely. Each released format has such tests."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import anomaly
from anomaly.evaluation.references import load_labels
from anomaly.models.autoencoder import Autoencoder
from anomaly.pipeline.run import Run
from anomaly.review.session import ReviewSession
from anomaly.storage.migrations import format1
from tests.support.commands import run_command
from tests.support.sky_maps import make_random_sky, write_map

COMPACT = (
    *("data=healpix", "data.maps=maps", "data.patch_pixels=16", "model=compact"),
    *("model.widths=[4,8]", "model.depths=[1,1]", "model.latent_size=8", "trainer.max_epochs=5"),
    *("stream.batch_size=4", "stream.steps_per_epoch=6", "stream.validation_steps=2"),
    *("callbacks.lr_finder.steps=5", "trainer.accelerator=cpu"),
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """See write_format_1.py."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_same_candidates(actual, stored):
    assert actual["id"].tolist() == stored["id"].tolist()
    for column in ("score", "ra", "dec"):
        np.testing.assert_allclose(actual[column], stored[column], rtol=1e-3)


def load_weights(run, name="last"):
    return torch.load(f"runs/{run}/checkpoints/{name}.ckpt", weights_only=True)["state_dict"]


@pytest.mark.parametrize("name", ["dbscan", "sky", "field", "stamps"])
def test_run_reproduces_its_candidates_and_is_evaluated(name):
    files_before, run = read_files(f"runs/{name}"), Run(f"runs/{name}")
    assert_same_candidates(run.candidates, pd.read_csv(f"runs/{name}/candidates.csv"))
    recomputed = run.search.rank().candidates
    if name == "field":  # the current shape measures give other scores to the same galaxies
        assert set(recomputed["id"]) == set(run.candidates["id"])
        assert recomputed["id"].iloc[0] == run.candidates["id"].iloc[0]
    else:
        assert_same_candidates(recomputed, run.candidates)
    report = "true" if name in ("sky", "field") else "false"
    assert run_command("evaluate", f"run=runs/{name}", f"report={report}") is None
    assert json.loads((run.directory / "metrics.json").read_text())["candidates"] == len(
        run.candidates
    )
    assert set(files_before.values()) <= set(read_files(f"runs/{name}").values())


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("dbscan", "checkpoint=runs/compact detector=dbscan top=20"),
        ("sky", "checkpoint=runs/matched top=20"),
        ("stamps", "checkpoint=runs/galaxy_model"),
    ],
)
def test_checkpoint_reproduces_candidates_in_existing_directory(name, overrides):
    stored = Run(f"runs/{name}").candidates
    assert run_command("detect", *overrides.split(), f"output_dir=runs/{name}") is None
    assert_same_candidates(Run(f"runs/{name}").candidates, stored)


def test_checkpoint_finds_its_data_after_project_is_moved():
    run = anomaly.detect("checkpoint=runs/compact", "detector=dbscan", "top=20", "output_dir=new")
    assert_same_candidates(Run(run).candidates, Run("runs/dbscan").candidates)
    layout = Run(run).search.data.layout
    model = Autoencoder.load_from_checkpoint("runs/compact/checkpoints/best.ckpt", layout=layout)
    torch.testing.assert_close(model.state_dict(), load_weights("compact", "best"))


@pytest.mark.parametrize("name", ["field", "sky"])
def test_labels_keep_their_objects_classes_and_notes(name):
    run = Run(f"runs/{name}")
    rows = run.candidates.index.tolist()
    labels = load_labels(run.search.data, run.directory / "labels.csv")
    answers = dict(zip(labels.rows.tolist(), labels.is_outlier.tolist(), strict=True))
    assert answers == {row: index in (1, 2) for index, row in enumerate(rows[:6])}
    accepted = ReviewSession(run, []).build_accepted_table()
    assert accepted["id"].tolist() == run.candidates["id"].tolist()[1:3]
    assert accepted[["class", "note"]].values.tolist() == [["ring", "½ sure, é"]] * 2


def test_learn_setting_is_migrated():
    assert Run("runs/taught").settings.learn
    assert not Run("runs/field").settings.learn
    anomaly.evaluate("run=runs/taught", "report=false")
    metrics = json.loads(Path("runs/taught/metrics.json").read_text())
    assert metrics["labels"]["judged_column"] == "detector_score"


@pytest.mark.parametrize("name", ["taught", "field"])
def test_fitted_or_reviewed_run_serves_as_ranker(name):
    run = Run(anomaly.detect(f"ranker=runs/{name}", "output_dir=runs/again"))
    answers = pd.read_csv("runs/field/labels.csv", index_col="id")["is_outlier"]
    ranks = run.scores.set_index("id")[["score", "detector_score"]].rank().loc[answers.index]
    gains = (ranks["score"] - ranks["detector_score"]).groupby(answers).mean()
    assert gains[1] > gains[0]


@pytest.mark.slow
def test_finished_training_is_kept_and_stopped_training_resumes():
    files_before = read_files("runs/compact")
    assert run_command("train", *COMPACT, "output_dir=runs/compact") is None
    assert read_files("runs/compact") == files_before
    resume_overrides = "ckpt_path=runs/stopped/checkpoints/last.ckpt", "output_dir=runs/resumed"
    assert run_command("train", *resume_overrides) is None
    assert run_command("train", *COMPACT, "output_dir=runs/stopped") is None
    assert run_command("train", *COMPACT, "output_dir=runs/afresh") is None
    for run in ("stopped", "resumed", "afresh"):
        torch.testing.assert_close(load_weights(run), load_weights("compact"), rtol=1e-3, atol=1e-3)
    Path("maps/map_100.fits").unlink()
    write_map(Path("maps/map_100.fits"), make_random_sky(32, 1), freq=100)
    assert "differs in the data" in run_command("train", *COMPACT, "output_dir=runs/compact")


def test_possibly_edited_files_are_backed_up():
    path = Path("runs/field/candidates.csv")
    pd.read_csv(path).assign(remark="mine").to_csv(path, index=False)
    files_before = read_files("runs/field")
    overrides = "data=mosaic", "data.images=field.fits", "top=3", "output_dir=runs/field"
    assert "overwrite=true" in run_command("detect", *overrides)
    assert run_command("detect", *overrides, "overwrite=true") is None
    del files_before[Path("runs/field/run.json")]
    assert set(files_before.values()) <= set(read_files("runs/field").values())
    assert len(Run("runs/field").candidates) == 3


def test_weights_identity_matches_for_any_thread_count():
    generator, threads = torch.Generator().manual_seed(0), torch.get_num_threads()
    tensors = {str(n): torch.randn(400_000, generator=generator) ** 9 for n in range(8)}
    identities = set()
    for count in (1, 2, 4, threads):
        torch.set_num_threads(count)
        sums = [float(tensor.double().sum()) for tensor in tensors.values()]
        identities.add(hashlib.sha256(json.dumps([1, [sums]]).encode()).hexdigest()[:20])
    assert len(identities) > 1
    assert all(format1.matches_identity(tensors, identity) for identity in identities)
    assert not format1.matches_identity({"0": tensors["0"][:9]}, identities.pop())
