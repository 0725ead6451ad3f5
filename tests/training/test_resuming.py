"""Interruption and resumption of a single-rank training."""

import json
import os
import signal
import subprocess

import pandas as pd
import pytest

import anomaly
from anomaly.errors import InputError
from tests.support.commands import (
    TINY_OVERRIDES,
    assert_same_training,
    build_script_command,
    read_logged_metrics,
)
from tests.support.training_probe import PROBE_OVERRIDE, read_probe


def train(directory, *overrides):
    return anomaly.train(*TINY_OVERRIDES, PROBE_OVERRIDE, f"output_dir={directory}", *overrides)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train(tmp_path_factory.mktemp("uninterrupted"))


@pytest.mark.parametrize(
    ("minutes", "stops", "steps_repeated"),
    [(0, [3, 6, 11, 13], 0), (2, [8, 12, 23], 2 + 0 + 5), (2, [4], 4)],
)
def test_resumed_run_matches_uninterrupted_run(
    uninterrupted, tmp_path, monkeypatch, minutes, stops, steps_repeated
):
    monkeypatch.setenv("PROBE_STOP", ",".join(f"raise:{step}" for step in stops))
    for _ in stops:
        with pytest.raises(RuntimeError, match="probe"):
            train(tmp_path, f"checkpoint_minutes={minutes}")
    train(tmp_path, f"checkpoint_minutes={minutes}")
    assert_same_training(tmp_path, uninterrupted)
    assert len(read_probe(tmp_path, "train")) == 24 + len(stops) + steps_repeated
    actual, expected = (
        read_logged_metrics(run).reset_index(drop=True) for run in (tmp_path, uninterrupted)
    )
    pd.testing.assert_frame_equal(actual, expected, check_like=True)


@pytest.mark.parametrize(
    "extra",
    [
        "callbacks=cyclic",
        "+trainer.accumulate_grad_batches=4",
        "trainer.check_val_every_n_epoch=2",
        "model.scheduler={_target_:torch.optim.lr_scheduler.ExponentialLR,gamma:0.5}",
    ],
)
def test_resume_is_exact_with_other_schedules(tmp_path, monkeypatch, extra):
    def run_training(name):
        arguments = [override for override in TINY_OVERRIDES if "model.scheduler" not in override]
        directory = f"output_dir={tmp_path / name}"
        return anomaly.train(*arguments, PROBE_OVERRIDE, extra, "checkpoint_minutes=0", directory)

    uninterrupted = run_training("uninterrupted")
    monkeypatch.setenv("PROBE_STOP", "raise:3,raise:6")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="probe"):
            run_training("stopped")
    assert_same_training(run_training("stopped"), uninterrupted)


@pytest.mark.slow
def test_sigterm_exits_with_failure_and_run_resumes(uninterrupted, tmp_path):
    arguments = build_script_command(
        "train", *TINY_OVERRIDES, PROBE_OVERRIDE, f"output_dir={tmp_path}"
    )
    process = subprocess.run(arguments, env=os.environ | {"PROBE_STOP": "term:9"})
    assert process.returncode == -signal.SIGTERM
    assert_same_training(train(tmp_path), uninterrupted)


def test_first_step_uses_range_test_rate_and_initial_weights(uninterrupted):
    curve, first_step = (
        pd.read_csv(uninterrupted / "lr_finder.csv"),
        read_probe(uninterrupted, "train")[0],
    )
    assert first_step["lr"] == pytest.approx(max(curve["lr"][curve["loss"].idxmin()] / 5, 1e-6))
    assert first_step["weights"] == read_probe(uninterrupted, "start")[0]["weights"]


def test_early_stopped_run_does_not_train_further(tmp_path):
    early_stopping = (
        "callbacks.early_stopping.patience=1",
        "+callbacks.early_stopping.min_delta=1e9",
    )
    train(tmp_path, *early_stopping)
    assert len(read_probe(tmp_path, "train")) == 12
    train(tmp_path, *early_stopping)
    assert len(read_probe(tmp_path, "start")) == 1

    # As if killed between the last checkpoint and the end.
    record = json.loads((tmp_path / "run.json").read_text())
    metrics = record.pop("metrics")
    (tmp_path / "run.json").write_text(json.dumps(record | {"finished": False}))
    train(tmp_path, *early_stopping)
    assert len(read_probe(tmp_path, "train")) == 12
    assert json.loads((tmp_path / "run.json").read_text())["metrics"] == metrics


def test_metrics_of_diverged_run_are_discarded_on_retry(tmp_path):
    with pytest.raises(InputError, match="The loss turned"):
        train(tmp_path, "model.lr=1e30")
    assert read_logged_metrics(train(tmp_path, "model.lr=1e-4"))["lr"].max() == pytest.approx(1e-4)


def test_overwrite_restarts_training(uninterrupted, tmp_path):
    train(tmp_path, "seed=1")
    assert_same_training(train(tmp_path, "overwrite=true"), uninterrupted)
