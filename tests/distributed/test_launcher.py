"""Jobs on two CPU ranks."""

import json

import numpy as np
import pandas as pd
import pytest

import anomaly
from anomaly.config.trainer import choose_devices
from anomaly.errors import InputError
from anomaly.io.tables import read_fits
from tests.support.commands import (
    TINY_OVERRIDES,
    assert_same_training,
    read_logged_metrics,
    run_command,
)
from tests.support.settings import resolve_training_overrides
from tests.support.training_probe import PROBE_OVERRIDE, read_probe
from tests.support.wandb_offline import read_offline_runs

pytestmark = pytest.mark.ranks

# No epoch counts as an improvement, so the training stops after three.
EARLY_STOPPING = "callbacks.early_stopping.patience=2", "+callbacks.early_stopping.min_delta=1e9"
TRAINING_OVERRIDES = *TINY_OVERRIDES, *EARLY_STOPPING, PROBE_OVERRIDE, "logger=wandb"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Jobs 0 and 2 have two ranks; jobs 0 and 1 have seed 0."""
    directory = tmp_path_factory.mktemp("sweep")
    swept = "seed=0,1", "trainer.devices=2,1"
    assert (
        run_command(
            "train", "-m", *TRAINING_OVERRIDES, *swept, "workers=2", f"output_dir={directory}"
        )
        is None
    )
    return directory


def read_patch_checksums(directory, kind, ranks=(0, 1)):
    events = [event for rank in ranks for event in read_probe(directory, kind, rank)]
    return [patch for event in events for patch in event["patches"]]


def test_sweep_creates_one_run_per_job(sweep):
    table = pd.read_csv(sweep / "sweep.csv")
    assert table[["seed", "trainer.devices"]].values.tolist() == [[0, 2], [0, 1], [1, 2], [1, 1]]
    assert table["val_loss"].nunique() == 4
    assert len(list(sweep.rglob("run.json"))) == len(read_offline_runs(sweep)) == 4
    for job, ranks in enumerate([2, 1, 2, 1]):
        directory = sweep / str(job)
        starts = [read_probe(directory, "start", rank) for rank in range(ranks)]
        assert len(list(directory.glob("probe-*"))) == starts[0][0]["ranks"] == ranks
        assert starts == [starts[0][:1]] * ranks


def test_process_group_timeout_is_24_hours(sweep):
    assert read_probe(sweep / "0", "group", 1)[0]["timeout_h"] == 24


def test_training_patches_are_unique_and_validation_patches_are_fixed(sweep):
    training_patches = read_patch_checksums(sweep / "0", "train")
    assert len(training_patches) == len(set(training_patches)) == 3 * 6 * 4
    assert set(training_patches) == set(read_patch_checksums(sweep / "1", "train", [0]))
    assert not set(training_patches) & set(read_patch_checksums(sweep / "2", "train"))
    held_out = [read_patch_checksums(sweep / "0", "validation", [rank]) for rank in (0, 1)]
    assert all(rank_patches == rank_patches[:4] * 3 for rank_patches in held_out)
    assert len({*held_out[0], *held_out[1]} - set(training_patches)) == 8


def test_ranks_agree_on_learning_rate_and_early_stop(sweep):
    directory = sweep / "0"
    first, second = (
        [(event["lr"], event["weights"]) for event in read_probe(directory, "train", rank)]
        for rank in (0, 1)
    )
    assert first == second
    assert len(first) == 3 * 3
    curve = pd.read_csv(directory / "lr_finder.csv")
    rate = max(curve["lr"][curve["loss"].idxmin()] / 5, 1e-6)
    assert first[0] == (pytest.approx(rate), read_probe(directory, "start")[0]["weights"])
    losses = read_logged_metrics(directory)["val/loss"].dropna().tolist()
    assert first[-1][0] == pytest.approx(rate if losses[1] < losses[0] else rate / 2)


def test_killed_training_resumes_exactly(sweep, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBE_STOP", "kill:4")
    arguments = (
        *TRAINING_OVERRIDES,
        "trainer.devices=2",
        "checkpoint_minutes=0",
        f"output_dir={tmp_path}",
    )
    with pytest.raises(InputError, match="killed"):
        anomaly.train(*arguments)
    range_test_time_ns = (tmp_path / "lr_finder.csv").stat().st_mtime_ns
    anomaly.train(*arguments)

    assert_same_training(tmp_path, sweep / "0")
    assert (tmp_path / "lr_finder.csv").stat().st_mtime_ns == range_test_time_ns
    assert set(read_patch_checksums(tmp_path, "train")) == set(
        read_patch_checksums(sweep / "0", "train")
    )
    before, after = read_offline_runs(tmp_path)
    assert (before.id, before.exit_code, after.exit_code) == (after.id, 1, 0)
    assert [row["_step"] for row in before.history + after.history] == list(range(9))


def test_default_sky_model_trains_on_two_ranks(tmp_path):
    overrides = "trainer.max_epochs=1", "stream.steps_per_epoch=4", "stream.validation_steps=2"
    overrides += "data.nside=32", "trainer.accelerator=cpu", "trainer.devices=2", "logger=wandb"
    anomaly.train(*overrides, PROBE_OVERRIDE, f"output_dir={tmp_path}")
    first, second = ([e["weights"] for e in read_probe(tmp_path, "train", rank)] for rank in (0, 1))
    assert first == second
    assert len(set(first)) == 2


def test_failure_on_both_ranks_is_reported_once(tmp_path, capfd):
    arguments = "trainer.devices=2", "model.lr=1e30", f"output_dir={tmp_path}"
    assert run_command("train", *TINY_OVERRIDES, *arguments).startswith("Error: The loss turned")
    assert "loss turned" not in (output := capfd.readouterr().err)
    assert "Traceback" not in output


@pytest.mark.parametrize("samples", [1, 7, 600])
def test_scores_are_independent_of_world_size(tiny_model, tmp_path, samples, shared_cache):
    def run_detection(ranks):
        features = set(shared_cache.root.glob("features/*/"))
        directory = anomaly.detect(
            *(f"checkpoint={tiny_model}", f"data.random_patches={samples}", "evaluate=true"),
            *("trainer.accelerator=cpu", f"trainer.devices={ranks}"),
            f"output_dir={tmp_path / str(ranks)}",
        )
        (computed,) = set(shared_cache.root.glob("features/*/")) - features
        computed.rename(tmp_path / f"features-{ranks}")
        return read_fits(directory / "scores.fits"), json.loads(
            (directory / "metrics.json").read_text()
        )

    (single_rank, metrics), (two_ranks, two_rank_metrics) = run_detection(1), run_detection(2)
    assert len(two_ranks) == two_ranks["id"].nunique() == samples
    assert two_ranks["id"].tolist() == single_rank["id"].tolist()
    np.testing.assert_allclose(two_ranks["score"], single_rank["score"], rtol=1e-5)
    assert two_rank_metrics["headline"] == pytest.approx(metrics["headline"])


def test_paper_patch_count_is_independent_of_world_size():
    settings = resolve_training_overrides("experiment=planck_paper")
    stream = settings.stream
    assert settings.trainer.max_epochs * stream.steps_per_epoch * stream.batch_size == 1_536_000
    assert not any(stream.steps_per_epoch % ranks for ranks in (2, 3, 4, 6, 8, 16, 32))


def test_device_counts_follow_srun(monkeypatch):
    def get_device_counts(*overrides):
        selected = choose_devices(resolve_training_overrides(*TINY_OVERRIDES, *overrides))
        return selected.num_nodes, len(selected.indices)

    monkeypatch.setenv("SLURM_NTASKS", "8")  # as in the batch script itself, which is not a task
    assert get_device_counts() == (1, 1)
    with pytest.raises(InputError, match="needs a cluster"):
        get_device_counts("trainer.num_nodes=2")
    for name, value in {"STEP_NUM_TASKS": "8", "STEP_NUM_NODES": "2", "PROCID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (
        get_device_counts()
        == get_device_counts("trainer.devices=4")
        == get_device_counts("trainer.devices=auto")
        == (2, 4)
    )
    with pytest.raises(InputError, match="8 tasks on 2 nodes"):
        get_device_counts("trainer.devices=2")
    assert "whole sweep" in run_command("train", "-m", "seed=0,1")
