"""Settings take precedence in the order: default config, experiment, checkpoint, command line."""

import json

import pandas as pd
import pytest
import torch

from anomaly.errors import InputError
from tests.support.commands import run_command
from tests.support.settings import resolve_detection_overrides, resolve_training_overrides

PAPER_EXPERIMENT = "experiment=planck_paper"


def read_detector_settings(directory):
    return json.loads((directory / "run.json").read_text())["settings"]["detector"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("detector=dbscan", {"eps": None, "count": 210}),
        ("detector=dbscan detector.eps=2", {"eps": 2, "count": None, "exclude_overlaps": False}),
        ("detector=dbscan detector.eps=2 detector.count=null", {"eps": 2, "count": None}),
        ("detector=dbscan detector.exclude_overlaps=true", {"exclude_overlaps": True}),
        ("detector=statistical detector.q=0.99", {"q": 0.99, "count": None}),
        ("detector=reconstruction detector.error=e_max", {"error": "e_max", "M": 300}),
        ("detector.M=null", {"error": "e_r", "M": None}),
    ],
)
def test_command_line_overrides_experiment(model, tmp_path, overrides, expected):
    common_overrides = (
        f"checkpoint={model}",
        "data.random_patches=400",
        "top=3",
        f"output_dir={tmp_path}",
    )
    assert run_command("detect", PAPER_EXPERIMENT, *overrides.split(), *common_overrides) is None
    assert {key: read_detector_settings(tmp_path)[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("overrides", "job_count"),
    [
        (f"{PAPER_EXPERIMENT} detector=dbscan,statistical detector.eps=1,2 detector.q=0.9,0.99", 4),
        ("experiment=sweep_dbscan detector.eps=1,2 detector.m=3", 2),
    ],
)
def test_thresholds_are_swept_under_an_experiment(model, tmp_path, overrides, job_count):
    common_overrides = (
        f"checkpoint={model}",
        "data.random_patches=400",
        "top=3",
        f"output_dir={tmp_path}",
    )
    assert (
        run_command("detect", "-m", *overrides.split(), *common_overrides, "evaluate=false") is None
    )
    assert len(pd.read_csv(tmp_path / "sweep.csv")) == job_count
    assert [read_detector_settings(tmp_path / str(job))["count"] for job in range(job_count)] == [
        None
    ] * job_count


def test_checkpoint_overrides_experiment_except_search_region(model):
    settings = resolve_detection_overrides(PAPER_EXPERIMENT, f"checkpoint={model}")
    assert (settings.data.name, settings.model.name) == ("sky_demo", "compact")
    assert settings.data.arguments["patch_pixels"] == 16
    assert settings.data.arguments["random_patches"] == 10_240
    assert (
        resolve_detection_overrides(
            PAPER_EXPERIMENT, f"checkpoint={model}", "data=planck"
        ).data.name
        == "planck"
    )


def test_override_equal_to_default_counts_as_explicit(model, train, tmp_path):
    assert resolve_training_overrides("model=vgg19").find_lr
    assert not resolve_training_overrides("model=vgg19", "model.lr=2e-4").find_lr
    assert resolve_training_overrides("model=vgg19", "model.lr=2e-4", "find_lr=true").find_lr
    assert train("model.lr=1e-3") is None
    assert not (tmp_path / "model/lr_finder.csv").exists()
    with pytest.raises(InputError, match="latent_size=128 conflicts with the checkpoint"):
        resolve_detection_overrides(f"checkpoint={model}", "model=compact", "model.latent_size=128")
    assert (
        resolve_detection_overrides(f"checkpoint={model}", "model=compact").model.arguments[
            "latent_size"
        ]
        == 8
    )


@pytest.mark.parametrize("model_overrides", [(), ("model=multiscale",)])
def test_patch_setting_requires_a_patch_model(model_overrides):
    with pytest.raises(InputError, match=r"does not read data\.patch_deg.* add model=matched"):
        resolve_training_overrides(*model_overrides, "data.patch_deg=10")
    assert (
        resolve_training_overrides("model=matched", "data.patch_deg=10").data.arguments["patch_deg"]
        == 10
    )


def test_legacy_reader_is_inherited_from_a_checkpoint_but_is_not_a_setting(model, tmp_path):
    with pytest.raises(InputError, match=r"no setting data\.reader"):
        resolve_detection_overrides("data=hst_demo", "data.reader=1")
    content = torch.load(model / "checkpoints/best.ckpt")
    content["anomaly"]["settings"]["data"] = {"name": "hst_demo", "reader": 1}
    torch.save(content, tmp_path / "legacy.ckpt")
    assert (
        resolve_detection_overrides(f"checkpoint={tmp_path / 'legacy.ckpt'}").data.arguments[
            "reader"
        ]
        == 1
    )


@pytest.mark.parametrize("entry", [{"classes": ["a"]}, {"data_state": 3}, {"output_dir": None}])
def test_checkpoint_with_malformed_record_is_rejected(model, tmp_path, entry):
    content = torch.load(model / "checkpoints/best.ckpt")
    torch.save(content | {"anomaly": content["anomaly"] | entry}, tmp_path / "malformed.ckpt")
    with pytest.raises(InputError, match=r"malformed\.ckpt is .* not a checkpoint"):
        resolve_detection_overrides(f"checkpoint={tmp_path / 'malformed.ckpt'}")


def test_optimizer_lr_is_alias_of_model_lr():
    settings = resolve_training_overrides("model=compact", "model.optimizer.lr=0.03")
    assert (settings.model.arguments["lr"], settings.find_lr) == (0.03, False)
    with pytest.raises(InputError, match="one setting"):
        resolve_training_overrides("model=compact", "model.optimizer.lr=0.03", "model.lr=0.01")


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("+optimizer=adamw", "no setting optimizer"),
        ("+stream.shuffle=true", "no setting stream.shuffle"),
        ("+logger._target_=NoSuchLogger", "NoSuchLogger"),
        ("logger._target_=builtins.dict", "not a Lightning Logger"),
        ("logger=tensorbored", "tensorboard"),
        ("logger.colour=red", "no setting logger.colour"),
        ("model.optimizer.momentum=0.9", "no setting model.optimizer.momentum"),
        ("model.optimizer.eps=-1", "model.optimizer: Invalid epsilon"),
        ("model.scheduler._target_=torch.optim.lr_scheduler.StepLR", "step_size"),
        ("model.loss._target_=torch.nn.L1Loss model.kl_weight=2", "Nothing reads model.kl_weight"),
        ("model.network.latent_size=3", "Use model.latent_size"),
        ("callbacks.early_stoping.patience=3", "no setting callbacks.early_stoping"),
        ("callbacks.schedule.patience=5", "no setting callbacks.schedule"),
        ("detector=dbscan", "reads detector only if"),
        ("metric=best", "metric=best"),
        ("metric=labels_auroc", "metric=labels_auroc"),
        ("model.lr=1e-3 callbacks.lr_finder.stepz=5", "stepz"),
        ("metric=catalogue_f1 detector=peculiarity", "detector=peculiarity needs"),
        ("metric=catalogue_f1 catalogue=nowhere.csv", "nowhere.csv"),
    ],
)
def test_unused_setting_is_rejected(train, tmp_path, overrides, expected_message):
    message = train(*overrides.split())
    assert expected_message in message
    assert "\n" not in message
    assert not (tmp_path / "model").exists()
