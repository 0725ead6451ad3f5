"""User-defined classes are used, invalidate the cache, and are never imported by a stored file."""

import importlib
import shlex
import sys
from functools import partial

import numpy as np
import pytest
import torch

import anomaly
from anomaly.errors import InputError
from anomaly.models.autoencoder import Autoencoder
from anomaly.pipeline.run import Run
from tests.config import custom_components
from tests.support.commands import TINY_OVERRIDES, read_logged_metrics, run_command

SKY_OVERRIDES = "data=sky_demo", "data.nside=32", "data.patch_pixels=16"
SHORT_TRAINING = (
    *SKY_OVERRIDES,
    "stream.steps_per_epoch=3",
    "stream.validation_steps=1",
    "trainer.max_epochs=2",
)
MODEL_SOURCE = """
from anomaly.models.base import FeatureModel
from anomaly.samples import Features

class Mean(FeatureModel):
    feature_names = ["mean"]
    def predict_step(self, batch, batch_idx=0):
        import my_constants
        return Features(my_constants.GAIN * batch.image.mean((1, 2, 3))[:, None], {})

class Other(Mean):
    def predict_step(self, batch, batch_idx=0):
        return Features(-super().predict_step(batch).values, {})
"""


@pytest.fixture
def config_dir_flag(tmp_path, monkeypatch):
    """Write user-defined modules and configs, and yield the `--config-dir` flag for them."""
    files = {
        "my_model.py": MODEL_SOURCE,
        "my_constants.py": "GAIN = 1",
        "model/mean.yaml": "{name: mean, _target_: my_model.Mean, default_detector: iforest}",
        "model/own.yaml": "{name: own, _target_: tests.config.custom_components.OwnSchedule, lr: "
        "0.1,"
        "default_detector: neighbor, training: {find_lr: true}}",
    }
    for name, text in files.items():
        (tmp_path / "plugins" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "plugins" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "plugins")
    yield f"--config-dir={tmp_path / 'plugins'}"
    unload_plugin_modules()


def unload_plugin_modules():
    for name in ("my_model", "my_constants"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def test_changed_class_or_source_invalidates_cached_features(config_dir_flag, tmp_path):
    def compute_features(name, **classes):
        overrides = [f"{key}={value}" for key, value in classes.items()]
        directory = anomaly.detect(
            config_dir_flag,
            *SKY_OVERRIDES,
            "model=mean",
            *overrides,
            f"output_dir={tmp_path / name}",
        )
        return Run(
            directory, config_dirs=[tmp_path / "plugins"], classes=classes
        ).search.features.values

    first = compute_features("first")
    np.testing.assert_array_equal(
        compute_features("other", **{"model._target_": "my_model.Other"}), -first
    )
    (tmp_path / "plugins/my_constants.py").write_text("GAIN = 2.0")
    unload_plugin_modules()
    np.testing.assert_array_equal(compute_features("first"), 2 * first)


def test_missing_config_dir_is_named_in_error(config_dir_flag, tmp_path):
    flag, directory = config_dir_flag.split("=")
    overrides = *SKY_OVERRIDES, "model=mean", f"output_dir={tmp_path / 'run'}"
    assert run_command("detect", flag, directory, *overrides) is None
    evaluation = f"run={tmp_path / 'run'}", "report=false"
    assert f"Add --config-dir {directory}" in run_command("evaluate", *evaluation)
    assert run_command("evaluate", flag, directory, *evaluation) is None
    assert len(Run(tmp_path / "run").candidates)


def test_custom_scheduler_starts_from_range_test_rate(config_dir_flag, tmp_path):
    overrides = (
        config_dir_flag,
        *SHORT_TRAINING,
        "model=own",
        "callbacks.lr_finder.steps=4",
        "trainer.log_every_n_steps=1",
    )
    directory = anomaly.train(*overrides, f"output_dir={tmp_path / 'model'}")
    rates = read_logged_metrics(directory)["lr"].dropna()
    np.testing.assert_allclose(rates, np.repeat([1e-3, 1e-4], 3), rtol=1e-6)
    with pytest.raises(InputError, match="Add --config-dir"):
        anomaly.detect(f"checkpoint={directory}", f"output_dir={tmp_path / 'run'}")
    with pytest.raises(InputError, match=r"Nothing reads model\.optimizer"):
        anomaly.train(*overrides, "model.optimizer.eps=1", f"output_dir={tmp_path / 'other'}")


def test_nested_network_must_be_named_again_after_training(tmp_path):
    classes = [
        "model.network._target_=tests.config.custom_components.Linear",
        "model.network.activation._target_=torch.nn.LeakyReLU",
    ]
    arguments = "model.network.rank=5", "model.network.activation.negative_slope=0.3"
    loss = "model.loss._target_=torch.nn.functional.l1_loss"
    overrides = *SHORT_TRAINING, "model=compact", "find_lr=false", *classes, *arguments, loss
    assert "Nothing reads model.widths" in run_command("train", *overrides, "model.widths=[4,8,9]")
    assert run_command("train", *overrides, f"output_dir={tmp_path / 'model'}") is None
    assert "train/kl" not in read_logged_metrics(tmp_path / "model")

    detection = f"checkpoint={tmp_path / 'model'}", "top=2", f"output_dir={tmp_path / 'run'}"
    assert sorted(shlex.split(run_command("detect", *detection).split("add: ")[1])) == sorted(
        classes
    )
    assert run_command("detect", *detection, *classes) is None
    evaluation = f"run={tmp_path / 'run'}", "report=false"
    assert classes[0] in run_command("evaluate", *evaluation)
    assert run_command("evaluate", *evaluation, *classes) is None
    search = Run(tmp_path / "run", classes=dict(override.split("=") for override in classes)).search
    assert search.features.values.shape[1] == 5
    assert search.model.network.activation.negative_slope == 0.3

    best_path = tmp_path / "model/checkpoints/best.ckpt"
    with pytest.raises(InputError, match="Pass network="):
        Autoencoder.load_from_checkpoint(best_path)
    network = partial(custom_components.Linear, activation=torch.nn.LeakyReLU(0.3), rank=5)
    loaded = Autoencoder.load_from_checkpoint(best_path, network=network)
    torch.testing.assert_close(loaded.state_dict(), search.model.state_dict())


def test_subclass_is_compared_with_checkpoint_and_not_imported_from_it(model, tmp_path):
    negated = "model._target_=tests.config.custom_components.Negated"
    assert "conflicts with" in run_command("detect", f"checkpoint={model}", negated)
    subclass_model = anomaly.train(*TINY_OVERRIDES, negated, f"output_dir={tmp_path / 'model'}")
    assert negated in run_command("detect", f"checkpoint={subclass_model}")
    values = [
        Run(
            anomaly.detect(
                f"checkpoint={directory}",
                *class_overrides,
                f"output_dir={tmp_path / str(len(class_overrides))}",
            ),
            classes=dict(override.split("=") for override in class_overrides),
        ).search.features.values
        for directory, class_overrides in ((model, []), (subclass_model, [negated]))
    ]
    np.testing.assert_array_equal(values[0], -values[1])


def test_checkpoint_cannot_inject_class_interpolation_or_output_dir(model, tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    content, marker_path = torch.load(model / "checkpoints/last.ckpt"), tmp_path / "witness"
    injected_config = {"_target_": "builtins.open", "_args_": [str(marker_path), "w"]}
    settings = content["anomaly"]["settings"]
    settings["training"] |= {"callbacks": {"trap": injected_config}, "output_dir": str(marker_path)}
    for index, change in enumerate(
        [
            {},
            {"network": injected_config},
            {"optimizer": injected_config},
            {"widths": [injected_config]},
            {"lr": "${oc.env:SECRET}"},
        ]
    ):
        changed = settings | {"model": settings["model"] | change}
        torch.save(
            content | {"anomaly": content["anomaly"] | {"settings": changed}}, tmp_path / "a.ckpt"
        )
        for stage, key in (("detect", "checkpoint"), ("train", "ckpt_path")):
            overrides = (
                f"{key}={tmp_path / 'a.ckpt'}",
                f"output_dir={tmp_path / stage / str(index)}",
            )
            assert "hunter2" not in (run_command(stage, *overrides) or "")
            assert not marker_path.exists()
