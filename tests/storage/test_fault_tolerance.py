"""Kills and full disks: nothing half-written is trusted, and a rerun gives the same result."""

import itertools
import os
import resource
import signal
import sys

import pytest
import torch

from tests.support.commands import assert_same_training, run_command
from tests.support.jobs import TINY_MODEL
from tests.support.sky_maps import compute_latitudes, write_map


def run_in_fork(prepare, stage, arguments):
    """Return the exit status of the command in a fork of this process, which skips the imports."""
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
            prepare()
            error = run_command(stage, *arguments)
            os._exit(0 if error is None else 1 if "\n" not in error else 2)
        finally:
            os._exit(3)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def create_kill_fault(rename_index):
    """Return a setup that sends SIGKILL just before a rename, which is how files are published."""
    renames = itertools.count()

    def count_renames(event, _):
        if event == "os.rename" and next(renames) == rename_index:
            os.kill(os.getpid(), signal.SIGKILL)

    return lambda: sys.addaudithook(count_renames)


def create_full_disk_fault(size):
    """Return a setup after which writes fail beyond `size` bytes, as on a full disk."""

    def prepare():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return prepare


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("fault", ["kill", "full disk"])
@pytest.mark.parametrize("job", ["train", "sky", "galaxies"])
@pytest.mark.slow
def test_rerun_after_faults_matches_uninterrupted_run(maps, checkpoint, tmp_path, job, fault):
    stage, arguments = {
        "train": ("train", [f"data.maps={maps}", *TINY_MODEL]),
        "sky": (
            "detect",
            [f"checkpoint={checkpoint}", "detector=dbscan", f"mask={tmp_path}/m.fits"],
        ),
        "galaxies": ("detect", ["data=hst_demo", "data.side_px=900", "evaluate=true"]),
    }[job]
    write_map(tmp_path / "m.fits", 1.0 * (compute_latitudes(16) < 30))
    expected_directory, faulty_directory = tmp_path / "calm", tmp_path / "rough"
    # This run also compiles the kernels.
    assert run_command(stage, *arguments, f"output_dir={expected_directory}") is None
    arguments += [f"output_dir={faulty_directory}", f"cache_dir={tmp_path / 'cache'}"]
    if fault == "kill":
        # Each attempt gets one file further than the last.
        faults, expected = map(create_kill_fault, range(1, 60)), -signal.SIGKILL
    else:
        faults, expected = (create_full_disk_fault(300 * 4**power) for power in range(12)), 1
    statuses = []
    for prepare in faults:
        statuses.append(run_in_fork(prepare, stage, arguments))
        if statuses[-1] == 0:
            break
    assert len(statuses) > 3
    assert statuses == [expected] * (len(statuses) - 1) + [0]
    if stage == "train":
        assert_same_training(faulty_directory, expected_directory)
    else:
        for name in ("candidates.csv", "scores.fits"):
            assert (faulty_directory / name).read_bytes() == (
                expected_directory / name
            ).read_bytes()
