"""A launcher that runs a job's ranks as local subprocesses.

Lightning starts ranks by re-executing the command line, which repeats a whole sweep and fails in a
notebook. Here each rank is a new process that receives resolved settings.
"""

import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from datetime import timedelta
from pathlib import Path
from typing import Any

from anomaly.distributed.failures import format_user_error
from anomaly.errors import InputError
from anomaly.io.files import write_text
from anomaly.parallel import get_rank_info

# The timeout of collective operations. A rank may wait for another job that computes its features.
TIMEOUT = timedelta(hours=24)
GRACE_PERIOD_S = 10  # for the other ranks to exit after one has failed


def is_rank_zero() -> bool:
    """Return whether this process logs and writes files for the job."""
    return not (rank_info := get_rank_info()) or rank_info.rank == 0


def configure_rank_logging() -> None:
    """Silence Lightning's warnings about deliberate choices, and all ranks except rank 0."""
    import lightning  # noqa: F401  (it sets its loggers' levels on import)

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (
        *("does not have many workers", "srun. command is available", "LeafSpec"),
        *("smaller than the logging interval", "checkpoint that ended before the epoch ended"),
    ):
        warnings.filterwarnings("ignore", f".*{message}")
    if not is_rank_zero():
        logging.getLogger("anomaly").setLevel(logging.ERROR)


def run_on_ranks(
    task: Callable[[dict[str, Any]], Any],
    settings: dict[str, Any],
    world_size: int,
    accelerator: str,
) -> Any:
    """Call `task(settings)` in `world_size` new processes that form a process group.

    Args:
        task: A module-level function with a JSON-serialisable result.
        settings: Its JSON-serialisable argument.
        world_size: The number of ranks.
        accelerator: "cuda" selects the NCCL backend, and any other value Gloo.

    Returns:
        The result of rank 0.

    Raises:
        InputError: If a rank raised a user error or was killed.
        RuntimeError: If a rank raised any other exception.
    """
    job = {
        "task": f"{task.__module__}:{task.__name__}",
        "settings": settings,
        "backend": "nccl" if accelerator == "cuda" else "gloo",
        "log_level": logging.getLogger("anomaly").getEffectiveLevel(),
    }
    with tempfile.TemporaryDirectory(prefix="anomaly-ranks-") as temporary_directory:
        directory = Path(temporary_directory)
        write_text(directory / "job.json", json.dumps(job))
        status = _wait_for_ranks(
            [_start_rank(directory, rank, world_size) for rank in range(world_size)]
        )
        if not (directory / "result.json").exists():  # gloo can abort at exit, after succeeding
            raise _read_root_cause(directory, status)
        return json.loads((directory / "result.json").read_text())


def _start_rank(directory: Path, rank: int, world_size: int) -> subprocess.Popen[bytes]:
    import joblib

    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    threads = {"OMP_NUM_THREADS": str(max(1, joblib.cpu_count() // world_size))}
    env = loopback | threads | os.environ
    env |= {"PYTHONPATH": os.pathsep.join(sys.path), "GROUP_RANK": "0"}
    env |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
    command = [sys.executable, "-m", __name__, str(directory)]
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE)


def _wait_for_ranks(processes: list[subprocess.Popen[bytes]]) -> int:
    """Return the exit status of the first process to fail, or 0."""
    with ThreadPoolExecutor(len(processes)) as pool:
        try:
            futures = [pool.submit(process.wait) for process in processes]
            status = next(filter(None, (future.result() for future in as_completed(futures))), 0)
            wait(futures, GRACE_PERIOD_S)
        finally:
            for process in processes:
                process.kill()
                process.communicate()
    return status


def _read_root_cause(directory: Path, status: int) -> Exception:
    """Return a user error, or else the earliest failure, which causes the other ranks to fail."""
    for message_path in sorted(directory.glob("*.message")):
        return InputError(message_path.read_text(encoding="utf-8"))
    traceback_paths = sorted(directory.glob("*.trace"), key=lambda path: path.stat().st_mtime_ns)
    if status < 0 or not traceback_paths:
        return InputError(
            f"A rank was killed (status {status}), possibly out of memory. "
            "Run the same command again to resume."
        )
    return RuntimeError(
        f"Rank {traceback_paths[0].stem} failed:\n{traceback_paths[0].read_text(encoding='utf-8')}"
    )


def _run_rank(directory: Path) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for signal_number in (
        signal.SIGINT,
        signal.SIGUSR1,
        signal.SIGUSR2,
    ):  # the parent handles these
        signal.signal(signal_number, signal.SIG_IGN)
    job, rank_info = json.loads((directory / "job.json").read_text()), get_rank_info()
    assert rank_info is not None
    logging.basicConfig(format="%(message)s")
    logging.getLogger("anomaly").setLevel(job["log_level"])
    try:
        from torch import distributed

        configure_rank_logging()
        # A file rendezvous needs no port, so concurrent jobs cannot collide.
        store = (directory / "store").as_uri()
        distributed.init_process_group(
            job["backend"], store, TIMEOUT, rank=rank_info.rank, world_size=rank_info.world_size
        )
        result = pkgutil.resolve_name(job["task"])(job["settings"])
        if rank_info.rank == 0:
            write_text(directory / "result.json", json.dumps(result))
    except Exception as error:
        message = format_user_error(error)
        path = directory / f"{rank_info.rank}.{'message' if message else 'trace'}"
        write_text(path, message or traceback.format_exc())
        sys.exit(1)


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the pipe closes, however the parent ended
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))
