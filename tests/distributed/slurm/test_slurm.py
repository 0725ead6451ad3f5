"""The commands on a real SLURM cluster."""

import re
import shlex
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

import anomaly
from anomaly.io.tables import read_fits
from tests.distributed.slurm.cluster import start_cluster, wait_until
from tests.support.commands import (
    ROOT,
    TINY_OVERRIDES,
    assert_same_training,
    build_script_command,
    isolate_wandb,
    read_logged_metrics,
)
from tests.support.galaxy_images import make_field, make_position_grid, make_tan_header, save_fits
from tests.support.training_probe import PROBE_OVERRIDE, read_probe
from tests.support.wandb_offline import read_offline_runs

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Use one thread: weights are bit-identical only between equal thread counts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    isolate_wandb(tmp_path_factory.mktemp("wandb"))
    with start_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(slurm):
    yield slurm
    slurm.cancel_all_jobs()


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """Train on two local ranks, without interruption."""
    directory = tmp_path_factory.mktemp("whole")
    return anomaly.train(*TINY_OVERRIDES, "trainer.devices=2", f"output_dir={directory}")


def are_both_ranks_paused(directory, step):
    return len(list(directory.glob(f"**/stopped-{step}-*"))) == 2


def wait_for_exit(process):
    output = process.communicate(timeout=400)[0]
    return process.returncode, output


def test_two_nodes_resume_after_preemption_and_after_the_time_limit(
    cluster, uninterrupted, tmp_path
):
    overrides = "hydra/launcher=slurm", "trainer.num_nodes=2", "hydra.launcher.timeout_min=9"
    overrides += PROBE_OVERRIDE, "logger=wandb", "checkpoint_minutes=0", f"output_dir={tmp_path}"
    command = cluster.start(
        *build_script_command("train", "-m", *TINY_OVERRIDES, *overrides),
        PROBE_STOP="wait:4,wait:8",
    )
    directory = tmp_path / "0"

    wait_until(lambda: are_both_ranks_paused(directory, 4))
    (job,) = cluster.list_jobs()
    assert "gpu" not in cluster.run("scontrol", "show", "job", job).replace(str(tmp_path), "")
    cluster.run("sbatch", "-p", "high", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    wait_until(lambda: are_both_ranks_paused(directory, 8))
    cluster.run("scancel", "--signal=USR2", job)  # SLURM's warning of the time limit
    status, output = wait_for_exit(command)

    assert status == 0, output
    assert "Restarts=2" in cluster.run("scontrol", "show", "job", job)
    assert_same_training(directory, uninterrupted)
    assert [read_probe(directory, "train", rank)[0]["node"] for rank in (0, 1)] == ["n1", "n2"]
    steps = [event["step"] for event in read_probe(directory, "train", 1)]
    assert steps == [0, 1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 10, 11]
    assert (
        read_logged_metrics(directory)["step"].tolist()
        == read_logged_metrics(uninterrupted)["step"].tolist()
    )
    attempts = read_offline_runs(directory)
    assert len(attempts) == len(list(directory.glob(f"wandb/offline-run-*-{attempts[-1].id}"))) == 3
    steps = [row["_step"] for attempt in attempts for row in attempt.history]
    assert steps == list(range(12))
    assert attempts[-1].exit_code == 0
    assert pd.read_csv(tmp_path / "sweep.csv")["error"].isna().tolist() == [True]


def test_two_nodes_search_many_mosaics_and_resume_after_kills(cluster, tmp_path):
    (tmp_path / "tiles").mkdir()
    for index in range(24):  # each overlaps the next
        image = make_field(
            make_position_grid(600),
            (600, 600),
            peak=30 + index,
            width=2 + index / 12,
            seed=index,
        )
        save_fits(tmp_path / f"tiles/{index:02}.fits", image, make_tan_header(left=500 * index))
    (tmp_path / "tiles/corrupt.fits").write_bytes(b"SIMPLE  = lost")
    overrides = "data=mosaic", f"data.images={tmp_path}/tiles", "trainer.accelerator=cpu"
    overrides += ("model._target_=tests.distributed.slurm.traced_model.TracedMorphology",)
    single_process = anomaly.detect(
        *overrides, f"cache_dir={tmp_path}/own", f"output_dir={tmp_path}/alone"
    )

    # Holding the locks of three entries blocks the job just before the end of each stage.
    cache, trace, locks = tmp_path / "cache", tmp_path / "trace", {}
    for kind in ("strips", "features"):
        (cache / kind).mkdir(parents=True)
        names = sorted(path.name for path in tmp_path.glob(f"own/{kind}/*.lock"))[:3]
        locks[kind] = [FileLock(cache / kind / name) for name in names]
        for lock in locks[kind]:
            lock.acquire()

    def interrupt_before_end(kind, *command):
        wait_until(lambda: len(list(cache.glob(f"{kind}/{'?' * 20}"))) == 21, 600)
        cluster.run(*command, *cluster.list_jobs())
        # Tasks run for some seconds while a job is completing, and would take the locks.
        wait_until(lambda: not cluster.run("squeue", "-h", "-t", "running,completing"))
        for lock in locks[kind]:
            lock.release()

    overrides += "hydra/launcher=slurm", "trainer.num_nodes=2", f"cache_dir={cache}"
    submit = build_script_command("detect", "-m", *overrides, f"output_dir={tmp_path}/together")
    first = cluster.start(*submit, TRACE_FILE=str(trace))
    interrupt_before_end("strips", "scancel", "--signal=KILL")
    first.terminate()
    wait_until(lambda: not cluster.list_jobs())
    second = cluster.start(*submit, TRACE_FILE=str(trace))
    interrupt_before_end("features", "scontrol", "requeue")
    status, output = wait_for_exit(second)

    assert status == 0, output
    for name in ("scores.fits", "candidates.csv", "skipped.txt"):
        assert (tmp_path / "together/0" / name).read_bytes() == (single_process / name).read_bytes()
    assert "corrupt.fits" in (single_process / "skipped.txt").read_text()
    work_counts = Counter(trace.read_text().splitlines())
    for work in ("sources", "features"):  # both nodes worked, with no duplicates
        assert 0 < work_counts[f"{work} n1"] == 24 - work_counts[f"{work} n2"] < 24


def test_documented_batch_script_resumes_and_detects(cluster, uninterrupted, tmp_path):
    """Train into the default output_dir, then detect on the same two nodes."""
    page = (ROOT / "docs" / "sweeps.md").read_text()
    header, srun = re.search(r"```sh\n(#!/bin/bash\n.*?)(srun .*?) python", page, re.S).groups()
    training = shlex.join(
        build_script_command("train", *TINY_OVERRIDES, PROBE_OVERRIDE, "checkpoint_minutes=0")
    )
    detection = shlex.join(
        build_script_command("detect", "data.random_patches=600", "trainer.accelerator=cpu")
    )
    (tmp_path / "job.sh").write_text(
        f"{header}{srun} {training} &&\n{srun} {detection} checkpoint=$(echo runs/train-*) &&\n"
        f"{srun} {detection} checkpoint=nowhere\n"
    )
    resource_flags = "--ntasks-per-node=1", "--gpus-per-node=1", "--cpus-per-task=1"
    job = cluster.run(
        "sbatch", "--parsable", *resource_flags, "job.sh", cwd=tmp_path, PROBE_STOP="wait:4"
    )
    wait_until(lambda: are_both_ranks_paused(tmp_path, 4))
    cluster.run("scancel", "--signal=USR1", job)  # SLURM's warning of the time limit
    wait_until(lambda: not cluster.list_jobs())

    output = (tmp_path / f"slurm-{job}.out").read_text()
    assert len(list(tmp_path.glob("runs/*"))) == 2, output
    detected, trained = sorted(tmp_path.glob("runs/*"))
    assert output.count("Resuming from step 4.") == 1
    assert output.count("Error: checkpoint=nowhere") == 1
    assert_same_training(trained, uninterrupted)
    single_process = anomaly.detect(
        f"checkpoint={uninterrupted}", "data.random_patches=600", f"output_dir={tmp_path / 'alone'}"
    )
    distributed, single_process = (
        read_fits(run / "scores.fits")["score"] for run in (detected, single_process)
    )
    np.testing.assert_allclose(distributed, single_process, rtol=1e-5)


def test_last_array_task_requeues_only_itself(cluster, tmp_path):
    code = (
        "import os, time; from anomaly.distributed import slurm; slurm.install_requeue_handler();"
        "open('ready-' + os.environ['SLURM_ARRAY_TASK_ID'], 'w'); time.sleep(100)"
    )
    wrapped = f"srun {shlex.join([sys.executable, '-c', code])}"
    overrides = "--parsable", "--array=0-1", "--requeue", "--mem=100", "--wrap", wrapped
    job = cluster.run("sbatch", *overrides, cwd=tmp_path, PYTHONPATH=str(ROOT))
    wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
    cluster.run("scancel", "--signal=USR1", f"{job}_1")
    wait_until(lambda: "Restarts=1" in cluster.run("scontrol", "show", "job", f"{job}_1"))
    assert "Restarts=0" in cluster.run("scontrol", "show", "job", f"{job}_0")


def test_slurm_launcher_submits_array_without_multirun_flag(cluster, uninterrupted, tmp_path):
    overrides = "hydra/launcher=slurm", "detector=dbscan", "detector.m=3,-1,5", "output_dir=a b"
    command = cluster.start(
        *build_script_command("detect", f"checkpoint={uninterrupted}", *overrides), cwd=tmp_path
    )
    status, output = wait_for_exit(command)
    assert status == 1
    assert output.count("Error") == 1
    assert "1 of 3 jobs failed" in output, output

    directory = tmp_path / "a b"
    table = pd.read_csv(directory / "sweep.csv")
    assert table["detector.m"].tolist() == [3, -1, 5]
    assert table["catalogue_average_precision"].notna().tolist() == [True, False, True]
    assert (directory / "sweep.png").is_file()
    logs = "".join(path.read_text() for path in directory.glob(".submitit/*/*_log.err"))
    assert logs.count("Computing the features") == logs.count("Finding the neighbours") == 1
    array = next(directory.glob(".submitit/*_0")).name.partition("_")[0]
    wait_until(lambda: not cluster.list_jobs())
    listing = cluster.run("squeue", "-h", "-r", "-t", "all", "-j", array, "-o", "%K %T %b")
    states = "0 COMPLETED", "1 FAILED", "2 COMPLETED"
    assert sorted(listing.splitlines()) == [f"{state} gres:gpu:1" for state in states]


@pytest.mark.parametrize("gpus", ["trainer.devices=2", "hydra.launcher.gpus_per_node=2"])
def test_either_gpu_setting_determines_allocation(cluster, tmp_path, gpus):
    hold_overrides = "+hydra.launcher.additional_parameters.hold=true", f"output_dir={tmp_path}"
    overrides = "hydra/launcher=slurm", "trainer.num_nodes=2", gpus, *hold_overrides
    command = cluster.start(*build_script_command("train", *overrides))
    (job,) = wait_until(cluster.list_jobs)
    job_description = cluster.run("scontrol", "show", "job", job)
    for expected in ("NumNodes=2", "NumTasks=4", "TresPerNode=gres:gpu:2"):
        assert expected in job_description
    command.terminate()


@pytest.mark.parametrize(
    ("invalid_overrides", "message"),
    [
        ("hydra.launcher.partition=none", "Invalid partition"),
        ("model.rate=1,2", "no setting"),
        ("trainer.devices=2 hydra.launcher.gpus_per_task=1", "gpus_per_task"),
    ],
)
def test_invalid_setting_gives_one_line_error_and_submits_nothing(
    cluster, tmp_path, invalid_overrides, message
):
    overrides = "hydra/launcher=slurm", *invalid_overrides.split(), f"output_dir={tmp_path}"
    status, output = wait_for_exit(cluster.start(*build_script_command("train", *overrides)))
    assert status == 1
    assert "Traceback" not in output
    assert re.match(f"Error: .*{message}", output.splitlines()[-1])
    assert not list(tmp_path.glob(".submitit/*/*_log.*"))
