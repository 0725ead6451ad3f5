"""W&B tracking, tested through the real client in offline mode."""

import subprocess
import sys

import pandas as pd
import wandb
from PIL import Image

import anomaly
from tests.support.commands import TINY_OVERRIDES, run_command
from tests.support.wandb_offline import read_offline_runs


def test_training_is_tracked(tmp_path):
    anomaly.train(*TINY_OVERRIDES, "logger=wandb", "logger.offline=true", f"output_dir={tmp_path}")
    (run,) = read_offline_runs(tmp_path)
    assert (run.job_type, run.exit_code) == ("train", 0)
    assert run.config["model"]["latent_size"] == 8
    assert run.config["find_lr"] is True  # resolved from null
    assert [row["_step"] for row in run.history] == list(range(24))
    assert all({"train/l2", "train/kl", "lr"} <= row.keys() for row in run.history)
    assert run.summary["val_loss"] == min(row.get("val/loss", 1e30) for row in run.history)
    assert len(run.table("lr_finder_table")["data"]) == 5
    image_paths = [row["reconstructions.path"] for row in run.history if "val/loss" in row]
    assert [Image.open(run.files / path).size for path in image_paths] == [(4 * 18, 4 * 18)] * 4
    assert run.artifacts["model"] == ["best.ckpt"]


def test_detection_and_evaluation_are_tracked(tiny_model, tmp_path):
    anomaly.detect(f"checkpoint={tiny_model}", "top=5", "logger=wandb", f"output_dir={tmp_path}")
    metrics_only = f"run={tmp_path}", "logger=wandb", "report=false"
    assert run_command("evaluate", *metrics_only) is None
    runs = {run.job_type: run for run in read_offline_runs(tmp_path)}
    assert runs["detect"].id != runs["evaluate"].id
    assert runs["detect"].summary["flagged"] > 0
    assert 0 < runs["evaluate"].summary["catalogue_average_precision"] <= 1
    assert sorted(runs["evaluate"].artifacts["catalogue"]) == ["candidates.csv", "metrics.json"]
    for run in runs.values():
        assert run.config["detector"]["name"] == "reconstruction"
        table = run.table("candidates")
        table = pd.DataFrame(table["data"], columns=table["columns"])
        assert (
            table["id"].tolist()
            == pd.read_csv(tmp_path / "candidates.csv", dtype=str)["id"].tolist()
        )
        assert "thumbnail" in table
        assert sum(name.endswith(".png") for name in run.artifacts["run_table"]) == 5


def test_failed_sweep_job_is_tracked_as_failed(tiny_model, tmp_path):
    arguments = f"checkpoint={tiny_model}", "top=2", "logger=wandb", f"output_dir={tmp_path}"
    assert "1 of 3 jobs failed" in run_command("detect", "-m", "detector.M=3,4,-1", *arguments)
    runs = read_offline_runs(tmp_path)
    assert [run.config["detector"]["M"] for run in runs] == [3, 4, -1]
    assert [run.exit_code for run in runs] == [0, 0, 1]
    assert len({run.id for run in runs}) == 3
    assert len({run.group for run in runs}) == 1
    assert runs[0].group.startswith(tmp_path.name)
    assert "detector.M=-1" in runs[2].summary["error"]


def test_offline_attempts_share_run_id_and_project(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "survey")
    for epochs in (1, 2):
        anomaly.train(
            *TINY_OVERRIDES,
            "logger=wandb",
            f"trainer.max_epochs={epochs}",
            f"output_dir={tmp_path}",
        )
    first, second = read_offline_runs(tmp_path)
    assert (first.id, first.project, first.resume, second.resume) == (
        second.id,
        "survey",
        True,
        True,
    )
    assert [row["trainer/global_step"] for row in first.history + second.history] == list(range(12))


def test_deleted_wandb_run_is_replaced_by_new_run(tmp_path, monkeypatch, caplog):
    overrides = *TINY_OVERRIDES, "logger=wandb", f"output_dir={tmp_path}"
    anomaly.train(*overrides, "trainer.max_epochs=1")
    deleted_id, original_init = read_offline_runs(tmp_path)[0].id, wandb.init

    def reject_deleted_id(**options):
        if options["id"] == deleted_id:
            raise wandb.errors.CommError(f"run {deleted_id} was previously created and deleted")
        return original_init(**options)

    monkeypatch.setattr(wandb, "init", reject_deleted_id)
    for epochs in (2, 3):
        anomaly.train(*overrides, f"trainer.max_epochs={epochs}")
    assert sorted(run.id == deleted_id for run in read_offline_runs(tmp_path)) == [
        False,
        False,
        True,
    ]
    assert len({run.id for run in read_offline_runs(tmp_path)}) == 2
    assert caplog.text.count(f"could not resume run {deleted_id}") == 1


def test_default_logger_writes_only_csv(tiny_model):
    assert not (tiny_model / "wandb").exists()
    assert (tiny_model / "logs" / "version_0" / "metrics.csv").is_file()


def test_help_imports_no_heavy_library():
    code = (
        "import atexit, sys; from anomaly import cli; sys.argv[1:] = ['--help'];"
        "atexit.register(lambda: print(*sys.modules)); cli.detect()"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "checkpoint=runs/model" in output
    assert not {"torch", "numba", "pandas", "lightning", "wandb"} & set(output.split())
