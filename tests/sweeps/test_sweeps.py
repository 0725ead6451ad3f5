"""Multiruns through the real entry points."""

import json
import os
import re
import subprocess

import pandas as pd
import pytest
from hydra import compose, initialize_config_dir
from hydra.types import RunMode
from omegaconf import OmegaConf
from PIL import Image

import anomaly
from anomaly.config.overrides import CONFIG_DIRECTORY
from anomaly.errors import InputError
from anomaly.sweeps.launchers import _partition_gpus
from tests.support.commands import ROOT, TINY_OVERRIDES, build_script_command, run_command

EXPERIMENTS = sorted(path.stem for path in (ROOT / "conf" / "experiment").glob("sweep_*.yaml"))


@pytest.fixture
def run_sweep(tiny_model, tmp_path):
    """Return a function that runs a detection sweep into tmp_path."""
    return lambda *overrides: run_command(
        "detect", f"checkpoint={tiny_model}", "-m", *overrides, f"output_dir={tmp_path}"
    )


def read_sweep_table(directory):
    return pd.read_csv(directory / "sweep.csv")


def test_each_detector_sweeps_its_own_settings(run_sweep, tmp_path):
    grids = "detector.eps=1,2", "detector.m=3", "detector.q=0.9,0.99", "detector.k=range(1,3)"
    assert run_sweep("detector=dbscan,statistical,reconstruction", *grids) is None
    rows = read_sweep_table(tmp_path)
    assert rows[["detector", "detector.eps", "detector.q", "detector.k"]].fillna(
        0
    ).values.tolist() == [
        *(["dbscan", eps, 0, 0] for eps in (1, 2)),
        *(["statistical", 0, q, k] for q in (0.9, 0.99) for k in (1, 2)),
        ["reconstruction", 0, 0, 0],
    ]
    assert len(rows) == 7
    for _, row in rows.iterrows():
        directory = tmp_path / str(row["folder"])
        metrics = json.loads((directory / "metrics.json").read_text())
        assert metrics["detector"] == row["detector"]
        assert metrics["headline"] == pytest.approx(dict(row[list(metrics["headline"])]))
        assert not (directory / "report.html").exists()
    assert json.loads((tmp_path / "0" / "run.json").read_text())["settings"]["detector"]["m"] == 3
    assert Image.open(tmp_path / "sweep.png").width > 1000


def test_sweep_job_matches_single_run(run_sweep, tiny_model, tmp_path):
    run_sweep("detector=neighbor", "detector.R=2,5")
    settings = f"checkpoint={tiny_model}", "detector=neighbor", "detector.R=5"
    single_run = anomaly.detect(*settings, f"output_dir={tmp_path / 'alone'}")
    assert (single_run / "candidates.csv").read_text() == (
        tmp_path / "1" / "candidates.csv"
    ).read_text()
    assert not (single_run / "metrics.json").exists()


@pytest.mark.slow
def test_sweep_writes_requested_report_and_matches_evaluate(run_sweep, tmp_path):
    assert run_sweep("detector.M=5", "top=8", "report=true") is None
    assert (tmp_path / "0" / "report.html").is_file()
    anomaly.evaluate(f"run={tmp_path / '0'}", "report=false")
    headline = json.loads((tmp_path / "0" / "metrics.json").read_text())["headline"]
    assert headline == pytest.approx(dict(read_sweep_table(tmp_path).iloc[0][list(headline)]))


def test_failed_job_does_not_stop_other_jobs(run_sweep, tmp_path):
    assert re.fullmatch(
        r"Error: 1 of 3 jobs failed .* Job 1: detector.M=0.*", run_sweep("detector.M=3,0,5")
    )
    assert read_sweep_table(tmp_path)["flagged"].fillna(-1).tolist() == [3, -1, 5]
    assert read_sweep_table(tmp_path)["error"].notna().tolist() == [False, True, False]


def test_results_are_replaced_only_with_overwrite(run_sweep, tmp_path):
    assert "2 of 2" in run_sweep("detector.MM=3,4")  # leaves no results
    assert run_sweep("detector.M=3,4,5") is None
    before = (tmp_path / "sweep.csv").read_text()
    assert run_sweep("detector.M=3,4,5") is None
    assert "overwrite=true" in run_sweep("detector.M=3,4")
    assert (tmp_path / "sweep.csv").read_text() == before
    assert run_sweep("detector.M=7,8", "overwrite=true") is None
    assert read_sweep_table(tmp_path)["flagged"].tolist() == [7, 8]


def test_retrained_checkpoint_conflicts_with_existing_sweep(tmp_path):
    model, output_directory = tmp_path / "model", tmp_path / "sweep"
    arguments = "-m", f"checkpoint={model}", "detector.M=3,4", f"output_dir={output_directory}"
    anomaly.train(*TINY_OVERRIDES, f"output_dir={model}")
    run_command("detect", *arguments)
    before = (
        read_sweep_table(output_directory),
        (output_directory / "0" / "candidates.csv").read_text(),
    )
    anomaly.train(*TINY_OVERRIDES, "seed=1", "overwrite=true", f"output_dir={model}")
    assert "overwrite=true" in run_command("detect", *arguments)
    pd.testing.assert_frame_equal(read_sweep_table(output_directory), before[0])
    assert run_command("detect", *arguments, "overwrite=true") is None
    assert (output_directory / "0" / "candidates.csv").read_text() != before[1]


def test_default_output_dir_contains_all_jobs(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_command("detect", "-m", f"checkpoint={tiny_model}", "detector.M=3,4") is None
    (directory,) = (tmp_path / "runs").iterdir()
    assert len(read_sweep_table(directory)) == len(list(directory.glob("*/scores.fits"))) == 2


@pytest.mark.slow
def test_optuna_maximises_f1_despite_failed_jobs(run_sweep, tmp_path):
    optuna = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=8", "hydra.sweeper.sampler.seed=1"
    assert "jobs failed" in run_sweep(*optuna, "detector.M=range(-20,40)")
    best = OmegaConf.load(tmp_path / "optimization_results.yaml").best_value
    assert len(read_sweep_table(tmp_path)) == 8
    assert read_sweep_table(tmp_path)["catalogue_f1"].nunique() > 1
    assert best == pytest.approx(read_sweep_table(tmp_path)["catalogue_f1"].max())


def test_optuna_minimises_the_loss(tmp_path):
    optuna = "-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "metric=val_l2"
    rates = "model.lr=tag(log,interval(1e-5,1e-2))"
    assert run_command("train", *TINY_OVERRIDES, *optuna, rates, f"output_dir={tmp_path}") is None
    best = OmegaConf.load(tmp_path / "optimization_results.yaml").best_value
    assert best == pytest.approx(read_sweep_table(tmp_path)["val_l2"].min())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["detector.M=3,4", "metric=best"], "metric=best: choose one of catalogue_"),
        (["detector=dbscan,lof", "detector.q=0.9,0.99"], "None of detector=dbscan,lof"),
        (["top=1,2", "logger=csv,tensorbored"], "no config logger=tensorbored"),
        (["hydra/launcher=slurm", "trainer.devices=1,2"], "cannot be swept"),
        (["hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "evaluate=false"], "nothing to opt"),
    ],
)
def test_invalid_sweep_is_rejected(run_sweep, overrides, message):
    assert message in run_sweep(*overrides)


@pytest.mark.parametrize("name", EXPERIMENTS)
@pytest.mark.slow
def test_sweep_experiment_runs_documented_job_count(name, tiny_model, tmp_path):
    """Each experiment sweeps without -m, and its comment states the number of jobs."""
    text = (ROOT / "conf" / "experiment" / f"{name}.yaml").read_text()
    stage, job_count = re.search(r"For (\w+).py:.*?(\d+) jobs", text).groups()
    with initialize_config_dir(CONFIG_DIRECTORY, version_base="1.3"):
        hydra = compose(stage, [f"experiment={name}"], return_hydra_config=True).hydra
    assert hydra.mode == RunMode.MULTIRUN
    if stage == "train":
        overrides = [
            override
            for override in TINY_OVERRIDES
            if override.partition("=")[0] not in hydra.sweeper.params
        ]
        overrides += ["trainer.max_epochs=1"]
    else:
        overrides = [
            f"checkpoint={tiny_model}",
            "data.random_patches=500",
            "evaluate=false",
            "top=1",
        ]
    assert run_command(stage, f"experiment={name}", *overrides, f"output_dir={tmp_path}") is None
    assert len(read_sweep_table(tmp_path)) == int(job_count)


def test_command_line_restricts_experiment_grid(run_sweep, tmp_path):
    assert run_sweep("experiment=sweep_detectors", "detector=neighbor", "detector.R=2,3") is None
    assert read_sweep_table(tmp_path)["detector.R"].tolist() == [2, 3]


def test_launcher_without_multirun_is_rejected(tmp_path):
    directory = f"output_dir={tmp_path / 'run'}"
    (tmp_path / "experiment").mkdir()
    experiment_yaml = "# @package _global_\ndefaults:\n  - override /hydra/launcher: slurm\n"
    (tmp_path / "experiment" / "mine.yaml").write_text(experiment_yaml)
    assert "Add -m" in run_command(
        "train", *TINY_OVERRIDES, "--config-dir", tmp_path, "experiment=mine", directory
    )
    assert "seed=1,2 has several values. Add -m" in run_command("train", "seed=1,2", directory)
    for sweep_override in ("hydra/launcher=slurm", "experiment=sweep_rate"):
        with pytest.raises(InputError, match="command line"):
            anomaly.train(*TINY_OVERRIDES, sweep_override, directory)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_parallel_jobs_use_separate_gpus_and_share_cache(tiny_model, tmp_path):
    overrides = f"checkpoint={tiny_model}", "data.random_patches=333", f"output_dir={tmp_path}"
    overrides += "hydra/launcher=parallel", "detector=neighbor", "detector.R=1,2,3,4"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "93,95"}
    process = subprocess.run(
        build_script_command("detect", *overrides), env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert sorted(re.findall(r"uses GPU (\d+)", process.stderr)) == ["93", "95"]
    assert process.stderr.count("Computing the features") == 1
    assert process.stderr.count("Finding the neighbours") == 1
    assert read_sweep_table(tmp_path)["detector.R"].tolist() == [1, 2, 3, 4]


def test_gpus_are_partitioned_into_complete_groups(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2,4,6,7")
    assert _partition_gpus(2) == ["0,2", "4,6"]
    assert _partition_gpus(8) == []
