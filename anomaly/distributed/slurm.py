"""Requeueing and exit statuses of SLURM jobs."""

import atexit
import os
import signal
import subprocess
import sys
import time

from anomaly.distributed.launcher import GRACE_PERIOD_S, is_rank_zero
from anomaly.parallel import get_rank_info


def install_requeue_handler() -> None:
    """Requeue the job on SIGUSR1, which `#SBATCH --signal=USR1@120` sends before the time limit."""
    if "SLURM_JOB_ID" not in os.environ:
        return
    main_pid = os.getpid()  # loader workers inherit the handler

    def requeue_job(*_: object) -> None:
        if is_rank_zero() and os.getpid() == main_pid:
            subprocess.run(["scontrol", "requeue", _get_job_id()], check=False)

    signal.signal(signal.SIGUSR1, requeue_job)


def _get_job_id() -> str:
    """Return this task's id. An array's last task has the SLURM_JOB_ID of the whole array."""
    if array_id := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array_id}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def wait_for_failing_rank() -> None:
    """In a distributed job, sleep so that the rank with the root cause reports it first."""
    if get_rank_info():
        time.sleep(GRACE_PERIOD_S)


def set_failure_exit_status() -> None:
    """Make a submitit job exit with status 1.

    submitit exits with 0 even if the Hydra job failed, which leaves the other ranks waiting.
    """

    def exit_with_failure() -> None:
        sys.stderr.flush()
        wait_for_failing_rank()
        os._exit(1)

    if os.environ.get("SUBMITIT_EXECUTOR") == "slurm":
        atexit.register(exit_with_failure)
