"""Trainer arguments, optimisers, schedulers and loggers, set through train.py."""

import json
import logging
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import anomaly
from anomaly.models.autoencoder import Autoencoder
from anomaly.pipeline.run import Run
from tests.support.commands import (
    TINY_OVERRIDES,
    assert_same_training,
    read_logged_metrics,
    run_command,
)
from tests.support.training_probe import PROBE_OVERRIDE, read_probe

SCHEDULERS = "torch.optim.lr_scheduler"


def load_last_checkpoint(directory):
    return torch.load(directory / "checkpoints/last.ckpt", weights_only=True)


@pytest.mark.parametrize(
    ("overrides", "steps", "validations"),
    [
        ("+trainer.strategy=ddp trainer.devices=auto", 12, 2),
        ("+trainer.check_val_every_n_epoch=2 trainer.max_epochs=3", 18, 1),
        ("trainer.check_val_every_n_epoch=5", 12, 0),
        ("trainer.limit_val_batches=0 trainer.limit_train_batches=2", 4, 0),
        ("trainer.val_check_interval=3 trainer.num_sanity_val_steps=1", 12, 4),
        ("trainer.max_steps=8 trainer.precision=32 trainer.enable_progress_bar=true", 8, 1),
        ("trainer.precision=16-mixed", 12, 2),
        ("trainer.precision=bf16-mixed +trainer.gradient_clip_val=1", 12, 2),
    ],
)
def test_supported_trainer_argument_takes_effect(train, tmp_path, overrides, steps, validations):
    assert train(*overrides.split()) is None
    directory = tmp_path / "model"
    assert load_last_checkpoint(directory)["global_step"] == steps
    assert len(read_logged_metrics(directory).filter(["val/loss"]).dropna(how="all")) == validations
    assert read_logged_metrics(directory)["train/loss"].notna().sum() == steps
    assert (
        run_command("detect", f"checkpoint={directory}", "top=1", f"output_dir={tmp_path}/run")
        is None
    )


@pytest.mark.parametrize(
    "override",
    [
        *("trainer.strategy=fsdp", "trainer.strategy=ddp_spawn", "trainer.precision=64-true"),
        *("trainer.accelerator=tpu", "trainer.logger=false", "trainer.enable_checkpointing=false"),
        *("trainer.max_epoch=3", "trainer.gradient_clip_algorithm=x", "trainer.devices=many"),
    ],
)
def test_unsupported_trainer_argument_gives_one_line_error(train, tmp_path, override):
    message = train(override)
    assert override.partition("=")[0].removeprefix("trainer.") in message
    assert "\n" not in message
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("callbacks.early_stopping.monitor=val_loss", "val/loss"),
        ("trainer.limit_train_batches=0", "No step"),
        (f"model.scheduler={{_target_:{SCHEDULERS}.OneCycleLR,max_lr:0.1,total_steps:5}}", "step"),
        (f"model.scheduler={{_target_:{SCHEDULERS}.CosineAnnealingLR,T_max:null}}", "is null"),
    ],
)
def test_setting_rejected_during_fit_gives_error_message(train, override, expected_message):
    assert expected_message in train(override)


def test_output_dir_interpolates_per_sweep_job(train, tmp_path):
    checkpoint_callback = "callbacks.own._target_=lightning.pytorch.callbacks.ModelCheckpoint"
    overrides = checkpoint_callback, "callbacks.own.dirpath=${output_dir}/own", "logger=null"
    assert (
        train("-m", "seed=0,1", *overrides)
        is train("-m", *overrides, "seed=0,1", "metric=val_l2")
        is None
    )
    assert len(list(tmp_path.glob("model/[01]/own/*.ckpt"))) == 2


def test_training_replaces_only_its_own_detection(train, tmp_path):
    metric_override, directory = "metric=catalogue_f1", tmp_path / "model/detection"
    assert train(metric_override) is train(metric_override, "trainer.max_epochs=3") is None
    assert train("seed=1", "overwrite=true") is None
    assert not (directory / "candidates.csv").exists()
    anomaly.detect(f"checkpoint={directory.parent}", "detector=lof", f"output_dir={directory}")
    assert "differs in detector" in train("seed=1", metric_override)
    assert train("seed=2", "overwrite=true") is None
    assert Run(directory).settings.detector.name == "lof"


def test_fast_dev_run_writes_no_output(train, tmp_path, caplog, monkeypatch):
    profiler_logger = logging.getLogger("lightning.pytorch.profilers")
    monkeypatch.setattr(profiler_logger, "handlers", [caplog.handler])
    assert train("+trainer.fast_dev_run=true", "trainer.profiler=simple") is None
    assert "run_training_batch" in caplog.text
    assert not (tmp_path / "model").exists()


def test_overfitting_repeats_its_batches(train, tmp_path):
    assert train("trainer.overfit_batches=1", PROBE_OVERRIDE) is None
    first, second = (event["patches"] for event in read_probe(tmp_path / "model", "train"))
    assert first == second


def test_adam_is_fused_by_default(model):
    assert load_last_checkpoint(model)["optimizer_states"][0]["param_groups"][0]["fused"]


def test_custom_optimizer_and_scheduler_start_from_range_test_rate(train, tmp_path):
    sgd = "model.optimizer._target_=torch.optim.SGD", "+model.optimizer.momentum=0.9"
    step_scheduler = (
        "model.scheduler._target_=torch.optim.lr_scheduler.StepLR",
        "model.scheduler.step_size=1",
    )
    assert train(*sgd, *step_scheduler, "callbacks.lr_finder.max_lr=1e-4") is None
    directory = tmp_path / "model"
    curve = pd.read_csv(directory / "lr_finder.csv")
    rate = max(curve["lr"][curve["loss"].idxmin()] / 5, 1e-6)
    np.testing.assert_allclose(
        read_logged_metrics(directory)["lr"].dropna(), np.repeat([rate, rate / 10], 6), 1e-6
    )
    assert (
        load_last_checkpoint(directory)["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.9
    )
    assert (
        run_command("detect", f"checkpoint={directory}", "top=1", f"output_dir={tmp_path}/run")
        is None
    )
    message = run_command("train", f"ckpt_path={directory}", f"output_dir={tmp_path}/more")
    assert all(override in message for override in (sgd[0], step_scheduler[0]))


@pytest.mark.parametrize(
    ("overrides", "rate_factors"),
    [
        ("callbacks=cyclic model.scheduler.period_steps=4", [1, 0.55, 0.1, 0.55] * 3),
        ("model.scheduler=null", [1] * 12),
    ],
)
def test_scheduler_determines_learning_rate(train, tmp_path, overrides, rate_factors):
    assert train("model.lr=1e-3", *overrides.split()) is None
    np.testing.assert_allclose(
        read_logged_metrics(tmp_path / "model")["lr"].dropna() / 1e-3, rate_factors, 1e-6
    )


def test_tensorboard_logs_each_step_once_across_resume(train, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBE_STOP", "raise:9")
    with pytest.raises(RuntimeError, match="probe"):
        train("logger=tensorboard", PROBE_OVERRIDE)
    assert train("logger=tensorboard", PROBE_OVERRIDE) is None
    (directory,) = (tmp_path / "model/tensorboard").iterdir()
    events = EventAccumulator(str(directory)).Reload().Scalars("train/loss")
    assert [event.step for event in events] == list(range(12))
    expected = read_logged_metrics(tmp_path / "model")["train/loss"].dropna()
    np.testing.assert_allclose([event.value for event in events], expected, rtol=1e-6)


def test_training_extends_in_place_or_from_checkpoint(model, tmp_path):
    short_run = anomaly.train(
        *TINY_OVERRIDES, "trainer.max_epochs=2", f"output_dir={tmp_path / 'short'}"
    )
    before, copied_run = (
        load_last_checkpoint(short_run),
        shutil.copytree(short_run, tmp_path / "own"),
    )
    overrides = f"ckpt_path={short_run}/checkpoints/last.ckpt", "trainer.max_epochs=4"
    assert run_command("train", *overrides, f"output_dir={tmp_path / 'more'}") is None
    assert_same_training(tmp_path / "more", model)
    assert load_last_checkpoint(short_run)["global_step"] == before["global_step"]
    overrides = f"ckpt_path={copied_run}/checkpoints/last.ckpt", "trainer.max_epochs=4"
    assert run_command("train", *overrides, f"output_dir={copied_run}") is None
    assert_same_training(copied_run, model)
    assert "2 epochs" in run_command(
        "train", f"ckpt_path={short_run}", f"output_dir={tmp_path / 'none'}"
    )
    message = run_command(
        "train", *overrides, "seed=7", "overwrite=true", f"output_dir={copied_run}"
    )
    assert "differs in seed" in message
    previous_detection = Run(
        anomaly.detect(f"checkpoint={short_run}", f"output_dir={tmp_path / 'earlier'}")
    )
    assert run_command("train", *TINY_OVERRIDES, f"output_dir={short_run}") is None
    np.testing.assert_allclose(
        previous_detection.search.detect().score, previous_detection.scores["score"]
    )
    assert_same_training(short_run, model)
    assert (
        read_logged_metrics(short_run)["step"].tolist()
        == read_logged_metrics(model)["step"].tolist()
    )
    message = run_command(
        "train", *TINY_OVERRIDES, "trainer.max_epochs=3", f"output_dir={short_run}"
    )
    assert "differs in trainer.max_epochs" in message


def test_best_checkpoint_initializes_new_training(model, tmp_path):
    checkpoint_override = f"ckpt_path={model}/checkpoints/best.ckpt"
    overrides = (
        checkpoint_override,
        "model.lr=1e-12",
        "trainer.max_epochs=1",
        f"output_dir={tmp_path}",
    )
    assert run_command("train", *overrides) is None
    initial_weights = torch.load(model / "checkpoints/best.ckpt", weights_only=True)["state_dict"]
    name = "network.to_latent.weight"
    torch.testing.assert_close(
        load_last_checkpoint(tmp_path)["state_dict"][name], initial_weights[name]
    )
    assert load_last_checkpoint(tmp_path)["global_step"] == 6
    message = run_command("train", checkpoint_override, f"output_dir={model}", "overwrite=true")
    assert "another output_dir" in message


def test_checkpoint_loads_and_predicts_with_plain_trainer(model, tmp_path):
    search = Run(anomaly.detect(f"checkpoint={model}", f"output_dir={tmp_path}")).search
    loaded = Autoencoder.load_from_checkpoint(model / "checkpoints/best.ckpt")
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    batches = trainer.predict(loaded, datamodule=search.data)
    values = torch.cat([features.values for features in batches])
    np.testing.assert_allclose(values, search.features.values, atol=1e-6)


@pytest.mark.slow
def test_training_sweep_is_evaluated_by_detection_and_compared(train, tmp_path, capsys):
    metric = "catalogue_average_precision"
    assert train("-m", "model.latent_size=4,16", f"metric={metric}", "detector=neighbor") is None
    sweep = tmp_path / "model"
    table = pd.read_csv(sweep / "sweep.csv")
    for job in (0, 1):
        detection_metrics = json.loads((sweep / f"{job}/detection/metrics.json").read_text())
        assert detection_metrics["detector"] == "neighbor"
        assert table[metric][job] == pytest.approx(detection_metrics["headline"][metric])
    assert table["val_loss"].notna().all()
    best_job = table[metric].idxmax()
    assert f"The best {metric} is {table[metric][best_job]:.4g}" in "".join(capsys.readouterr())

    assert run_command("compare", sweep / "0", sweep / "1", "--csv", tmp_path / "runs.csv") is None
    assert "model.latent_size" in capsys.readouterr().out
    runs = pd.read_csv(tmp_path / "runs.csv")
    assert runs["model.latent_size"].tolist() == [4, 16]
    assert runs[metric].tolist() == pytest.approx(table[metric].tolist())
    assert runs["val_loss"].tolist() == pytest.approx(table["val_loss"].tolist())
    assert "model.dropout" not in runs
    assert "exists already" in run_command("compare", sweep, "--csv", tmp_path / "runs.csv")
    assert "no finished run" in run_command("compare", tmp_path / "nowhere")
