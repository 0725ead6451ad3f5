"""Invalid input gives a one-line error that names the cause, a non-zero exit and no files."""

import json
import shutil
import subprocess

import pytest
import torch

import anomaly
from anomaly.errors import InputError
from tests.support.commands import build_script_command, run_command
from tests.support.jobs import TINY_MODEL


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("detector=statistical detector.q=1.5", "detector.q"),
        ("detector=neighbor detector.R=100000", "detector.R"),
        ("detector=reconstruction detector.M=100000", "detector.M"),
        ("detector.epsilon=2", "no setting detector.epsilon"),
        ("detector=dbsan", "dbscan"),
        ("detector=peculiarity", "detector=reconstruction"),
        ("data.patch_pixels=64", "conflicts with the checkpoint"),
        ("model=vgg19", "conflicts with the checkpoint"),
        ("model.latent_size=3", "conflicts with the checkpoint"),
        ("data.maps=nowhere/*.fits", "nowhere"),
        ("data=hst_demo", "checkpoint"),
        ("data.box_galactic=[0,10,-1,1]", "box"),
        ("top=0", "top=0"),
        ("workers=100000", "workers=100000"),
        ("trainer.devices=100000", "trainer.devices=100000"),
        ("detector=iforest detector.trees=100000000", "detector.trees"),
        ("model.optimizer.eps=1", "only in training"),
        ("+optimizer=adamw", "no setting optimizer"),
        ("trainer.max_epochs=3", "no setting trainer.max_epochs"),
        ("+logger._target_=NoSuchLogger", "NoSuchLogger cannot be imported"),
        ("model._target_=builtins.dict", "conflicts with"),
        ("overwrite=no", "choose one of true, false"),
        ("workers=many", "workers=many"),
        ("data.maps=map_70.fits data.maps=map_100.fits", "data.maps is given 2 times"),
        ("tpo=3", "no setting tpo"),
        ("runs/sky", "Write name=value"),
        ("mask=nowhere.fits", "nowhere.fits"),
    ],
)
def test_invalid_setting_is_named(checkpoint, tmp_path, arguments, named):
    output = tmp_path / "run"
    message = run_command(
        "detect", f"checkpoint={checkpoint}", *arguments.split(), f"output_dir={output}"
    )
    assert named in message
    assert "\n" not in message
    assert not output.exists()


def test_untrained_model_error_gives_training_command(maps, tmp_path):
    arguments = build_script_command(
        "detect", "data=healpix", f"data.maps={maps}/*.fits", "model=compact"
    )
    process = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    (message,) = process.stderr.splitlines()
    assert f"train.py data=healpix 'data.maps={maps}/*.fits' model=compact" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("setting", ["trainer.max_epochs=0", "trainer.log_every_n_steps=often"])
def test_invalid_trainer_limit_is_named(setting):
    assert setting in run_command("train", setting)


def test_excessive_simulation_or_job_count_is_rejected(tmp_path):
    output_override = f"output_dir={tmp_path / 'run'}"
    assert "null_skies=1000000" in run_command(
        "detect", "model=rx", "detector.null_skies=1000000", output_override
    )
    for grid in (
        ["top=range(1,1000000000)"],
        ["top=range(1,1001)", "detector=dbscan", "detector.m=range(1,1001)"],
        ["detector=dbscan,lof", "detector.m=range(1,1001)", "detector.eps=range(1,1001)"],
        ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=1000000", "top=1,2"],
    ):
        assert "over 10,000 jobs" in run_command("detect", "-m", *grid, output_override)
    assert not (tmp_path / "run").exists()


def test_images_without_data_config_list_the_choices():
    assert "data=mosaic or data=cutouts" in run_command("detect", "data.images=field.fits")


def test_checkpoint_cannot_run_code(checkpoint, tmp_path):
    marker_path = tmp_path / "witness"

    class FileCreatingPickle:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    content = torch.load(checkpoint / "checkpoints/best.ckpt", weights_only=True)
    torch.save(content | {"extra": FileCreatingPickle()}, tmp_path / "pickled.ckpt")
    with pytest.raises(InputError, match="could run code"):
        anomaly.detect(f"checkpoint={tmp_path / 'pickled.ckpt'}", f"output_dir={tmp_path / 'a'}")
    for section in content["anomaly"]["settings"].values():
        section["_target_"] = "os.system"
    torch.save(content, tmp_path / "named.ckpt")
    run = anomaly.detect(f"checkpoint={tmp_path / 'named.ckpt'}", f"output_dir={tmp_path / 'b'}")
    assert "os.system" not in (run / "run.json").read_text()
    assert not marker_path.exists()


def test_damaged_and_newer_files_are_rejected(checkpoint, tmp_path):
    best = checkpoint / "checkpoints/best.ckpt"
    (tmp_path / "short.ckpt").write_bytes(best.read_bytes()[:5000])
    (tmp_path / "empty.ckpt").touch()
    content = torch.load(best, weights_only=True)
    content["anomaly"]["format"] += 1
    torch.save(content, tmp_path / "newer.ckpt")
    for name, problem in (("short", "truncated"), ("empty", "truncated"), ("newer", "Upgrade")):
        assert problem in run_command("detect", f"checkpoint={tmp_path / name}.ckpt")
    run = anomaly.detect(f"checkpoint={checkpoint}", f"output_dir={tmp_path / 'run'}")
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"format": record["format"] + 1}))
    assert "Upgrade" in run_command("evaluate", f"run={run}")


def test_finished_run_is_replaced_only_with_overwrite_and_keeps_labels(checkpoint, tmp_path):
    overrides = f"checkpoint={checkpoint}", f"output_dir={tmp_path}"
    assert run_command("detect", *overrides) is None
    (tmp_path / "labels.csv").write_text("id,is_outlier\n")
    original_candidates = (tmp_path / "candidates.csv").read_text()
    assert run_command("detect", *overrides) is None
    assert "overwrite=true" in run_command("detect", *overrides, "detector=dbscan")
    assert (tmp_path / "candidates.csv").read_text() == original_candidates
    assert run_command("detect", *overrides, "detector=dbscan", "overwrite=true") is None
    assert (tmp_path / "candidates.csv").read_text() != original_candidates
    assert (tmp_path / "labels.csv").exists()


def test_detection_keeps_the_checkpoint_in_use(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    message = run_command("detect", f"checkpoint={model}", f"output_dir={model}", "overwrite=true")
    assert "another output_dir" in message
    assert (model / "checkpoints/best.ckpt").exists()


def test_nan_loss_stops_training_and_keeps_last_finite_checkpoint(maps, tmp_path):
    corrupting_callback = "+callbacks.corrupt._target_=tests.support.jobs.CorruptWeights"
    message = run_command(
        "train", f"data.maps={maps}", *TINY_MODEL, corrupting_callback, f"output_dir={tmp_path}"
    )
    assert "nan" in message
    last = torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)
    assert last["global_step"] == 10
    assert all(tensor.isfinite().all() for tensor in last["state_dict"].values())
