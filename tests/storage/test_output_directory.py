"""A command removes or replaces only files that it wrote and that are unchanged."""

import json
import shutil
import threading

import pandas as pd
import pytest

import anomaly
from anomaly.io.manifest import Manifest
from anomaly.pipeline.run import Run
from anomaly.storage.output_directory import lock_directory
from tests.support.commands import assert_same_training, run_command
from tests.support.jobs import TINY_MODEL, write_file
from tests.support.sky_maps import make_random_sky, write_map


@pytest.fixture
def run(checkpoint, tmp_path):
    return anomaly.detect(f"checkpoint={checkpoint}", "top=5", f"output_dir={tmp_path / 'run'}")


@pytest.fixture
def rerun_detection(checkpoint, run):
    return lambda *overrides: run_command(
        "detect", f"checkpoint={checkpoint}", "top=5", f"output_dir={run}", *overrides
    )


@pytest.fixture
def catalogue_override(run, tmp_path):
    pd.read_csv(run / "candidates.csv")[["ra", "dec"]][:2].to_csv(tmp_path / "known.csv")
    return f"catalogue={tmp_path / 'known.csv'}"


def test_overwrite_and_evaluation_keep_user_files(run, rerun_detection):
    is_unchanged = write_file(
        run,
        *("logs/version_0/mine.ckpt", "logs/version_0/metrics.csv", "figures/scores.png"),
        *("checkpoints/best.ckpt", "matches.csv", "report.html", "completeness.csv", "labels.csv"),
    )
    before = (run / "candidates.csv").read_text()
    assert rerun_detection("detector=dbscan", "overwrite=true") is None
    assert run_command("evaluate", f"run={run}", "report=false") is None
    assert (run / "candidates.csv").read_text() != before
    assert is_unchanged()


def test_conflicting_file_is_named_and_nothing_changes(
    run, rerun_detection, catalogue_override, checkpoint, tmp_path
):
    is_unchanged = write_file(run, "matches.csv")
    assert "matches.csv was not written by anomaly" in run_command(
        "evaluate", f"run={run}", catalogue_override
    )
    assert "matches.csv was not written by anomaly" in rerun_detection(catalogue_override)
    assert is_unchanged()
    assert not (run / "metrics.json").exists()
    is_unchanged = write_file(tmp_path / "new", "candidates.csv")
    overrides = f"checkpoint={checkpoint}", "overwrite=true"
    assert "candidates.csv was not written by anomaly" in run_command(
        "detect", *overrides, f"output_dir={tmp_path}/new"
    )
    assert is_unchanged()
    inside_a_file = f"output_dir={tmp_path}/new/candidates.csv/run"
    assert "not a writable directory" in run_command("detect", *overrides, inside_a_file)
    (tmp_path / "run.json").write_text('{"format": 1}')
    assert "not this program's" in run_command("detect", *overrides, f"output_dir={tmp_path}")


def test_edited_candidates_survive_any_rerun(run, rerun_detection):
    path = run / "candidates.csv"
    pd.read_csv(path).assign(remark="look again").to_csv(path, index=False)
    edited, scores = path.read_bytes(), (run / "scores.fits").read_bytes()
    assert rerun_detection() is None
    assert "was changed after it was written" in rerun_detection(
        "detector=dbscan", "overwrite=true"
    )
    assert (path.read_bytes(), (run / "scores.fits").read_bytes()) == (edited, scores)


def test_sorting_and_trimming_candidates_does_not_affect_evaluation(run, catalogue_override):
    before = (
        anomaly.evaluate(f"run={run}", catalogue_override, "report=false") / "metrics.json"
    ).read_text()
    path = run / "candidates.csv"
    pd.read_csv(path)[:0:-1].drop(columns="flagged").to_csv(path, index=False)
    anomaly.evaluate(f"run={run}", catalogue_override, "report=false")
    assert (run / "metrics.json").read_text() == before


def test_copied_project_uses_its_own_files(maps, tmp_path):
    old = tmp_path / "old"
    shutil.copytree(maps, old / "maps")
    anomaly.train(f"data.maps={old}/maps", *TINY_MODEL, f"output_dir={old}/runs/model")
    copy = shutil.copytree(old, tmp_path / "copy")
    run = anomaly.detect(f"checkpoint={copy}/runs/model", f"output_dir={copy}/runs/sky")
    assert Run(run).settings.data.arguments["maps"] == str(copy / "maps")


def test_late_error_keeps_existing_checkpoints(checkpoint, maps, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "model")
    overrides = f"data.maps={maps}", *TINY_MODEL, "overwrite=true", f"output_dir={directory}"
    assert "val_check_interval" in run_command(
        "train", *overrides, "trainer.val_check_interval=100"
    )
    assert_same_training(directory, checkpoint)


def test_edited_sweep_table_is_kept(checkpoint, tmp_path):
    overrides = "-m", f"checkpoint={checkpoint}", "detector.M=3,4", f"output_dir={tmp_path}"
    assert run_command("detect", *overrides) is None
    is_unchanged = write_file(tmp_path, "sweep.csv")
    assert "sweep.csv was changed" in run_command("detect", *overrides, "overwrite=true")
    assert is_unchanged()


def test_stale_report_and_metrics_are_removed(run, rerun_detection, catalogue_override):
    assert run_command("evaluate", f"run={run}", catalogue_override) is None
    assert rerun_detection() is None  # the same results, which the report still describes
    assert all((run / name).exists() for name in ("report.html", "figures", "matches.csv"))
    assert run_command("evaluate", f"run={run}", "report=false") is None
    assert not any((run / name).exists() for name in ("report.html", "figures", "matches.csv"))
    assert rerun_detection("detector=dbscan", "overwrite=true") is None
    assert not (run / "metrics.json").exists()


def test_evaluation_waits_for_lock_and_reads_final_run(run, rerun_detection, checkpoint, tmp_path):
    other = anomaly.detect(f"checkpoint={checkpoint}", "top=3", f"output_dir={tmp_path / 'other'}")
    evaluation = threading.Thread(target=anomaly.evaluate, args=(f"run={run}", "report=false"))
    with lock_directory(run):
        assert "Another job is writing" in rerun_detection("detector=dbscan", "overwrite=true")
        evaluation.start()
        evaluation.join(2)
        assert not (run / "metrics.json").exists()
        shutil.copytree(other, run, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".lock"))
    evaluation.join()
    assert json.loads((run / "metrics.json").read_text())["candidates"] == 3


def test_run_is_identified_by_data_content(maps, tmp_path, monkeypatch):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(maps, old / "maps")
    training = "data.maps=maps", *TINY_MODEL, "output_dir=model"
    detection = "checkpoint=model", "top=5", "output_dir=run"
    monkeypatch.chdir(old)
    assert run_command("train", *training) is run_command("detect", *detection) is None
    written_ns = (old / "model/checkpoints/last.ckpt").stat().st_mtime_ns
    (old / "maps/map_100.fits").chmod(0o444)
    monkeypatch.chdir(old.rename(new))
    assert run_command("train", *training) is run_command("detect", *detection) is None
    assert run_command("train", *training, "overwrite=true") is None
    assert (new / "model/checkpoints/last.ckpt").stat().st_mtime_ns == written_ns

    (new / "maps/map_100.fits").unlink()
    write_map(new / "maps/map_100.fits", make_random_sky(64, 1), freq=100)
    assert "differs in the data" in run_command("train", *training)
    assert "differs in the data" in run_command("detect", *detection)


def test_finished_training_without_last_checkpoint_is_not_restarted(checkpoint, maps, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "logs")
    (directory / "checkpoints/last.ckpt").unlink()
    overrides = "data=healpix", f"data.maps={maps}", *TINY_MODEL, f"output_dir={directory}"
    assert run_command("train", *overrides) is None
    assert "differs in trainer.max_epochs" in run_command(
        "train", *overrides, "trainer.max_epochs=3"
    )
    assert (directory / "checkpoints/best.ckpt").exists()


def test_manifest_cannot_remove_files_outside_its_directory(tmp_path):
    is_unchanged = write_file(tmp_path, "thesis.tex")
    (tmp_path / "run").mkdir()
    manifest = Manifest(tmp_path / "run")
    manifest.record_files(["../thesis.tex", str(tmp_path / "thesis.tex")])
    manifest.remove_files(["../thesis.tex", *manifest.list_files()])
    assert is_unchanged()


def test_labels_rerank_only_with_learn(run, rerun_detection, tmp_path, capfd):
    original_scores = Run(run).scores
    answers = (
        original_scores.sort_values("score").iloc[[0, 1, -1, -2]].assign(is_outlier=[1, 1, 0, 0])
    )
    answers[["id", "is_outlier"]].to_csv(tmp_path / "answers.csv", index=False)
    labels = f"labels={tmp_path / 'answers.csv'}"
    assert rerun_detection(labels) is None
    pd.testing.assert_frame_equal(Run(run).scores, original_scores)
    assert json.loads((run / "metrics.json").read_text())["headline"]["labels_auroc"] == 0
    assert "Re-ranked" not in capfd.readouterr().err
    assert rerun_detection(labels, "learn=true", "overwrite=true") is None
    assert "Re-ranked from the 4 labels" in capfd.readouterr().err
    assert not Run(run).scores["score"].equals(original_scores["score"])
    assert "nothing to learn from" in rerun_detection("learn=true")
