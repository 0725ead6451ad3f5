"""Launcher settings that assign cluster resources or local GPUs to the jobs of a sweep."""

import itertools
import logging
import os
import re
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import cast

from filelock import BaseFileLock, FileLock, Timeout
from hydra.conf import HydraConf
from omegaconf import DictConfig, OmegaConf

from anomaly.config.nodes import ConfigNode, flatten_config
from anomaly.errors import InputError
from anomaly.io.files import to_absolute_path
from anomaly.validation import PositiveInt, validate_value

log = logging.getLogger(__name__)

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_DEVICE_KEYS = ("trainer", "trainer.accelerator", "trainer.devices", "trainer.num_nodes")


def get_launcher_kind(hydra: HydraConf) -> str:
    """Return the launcher's short name, such as "basic", "joblib" or "slurm"."""
    return hydra.launcher._target_.rpartition(".")[2].removesuffix("Launcher").lower()


def reconcile_launcher_settings(config: DictConfig, swept_keys: list[str]) -> None:
    """Update `config` in place so that the launcher's and the trainer's device counts agree.

    Raises:
        InputError: If `swept_keys` has a device setting, or the launcher cannot be used.
    """
    kind, launcher = get_launcher_kind(config.hydra), config.hydra.launcher
    if kind not in ("slurm", "joblib") or "devices" not in config.trainer:
        return
    for key in set(swept_keys) & set(_DEVICE_KEYS):
        raise InputError(
            f"This launcher gives all jobs the same devices, so {key} cannot be swept."
        )
    if config.trainer.devices in ("auto", -1):  # whatever the launcher gives each job
        config.trainer.devices = 1
    validate_value("trainer.devices", config.trainer.devices, PositiveInt)
    on_cpu = config.trainer.accelerator == "cpu"
    if kind == "joblib":
        if (
            launcher.n_jobs == -1
            and not on_cpu
            and (gpu_groups := _partition_gpus(config.trainer.devices))
        ):
            launcher.n_jobs = len(gpu_groups)
        return
    if not shutil.which("sbatch"):
        raise InputError("sbatch was not found. Submit from a login node of a SLURM cluster.")
    if launcher.gpus_per_task and max(launcher.tasks_per_node, launcher.gpus_per_task) > 1:
        raise InputError(
            "hydra.launcher.gpus_per_task hides a node's GPUs from its other ranks. "
            "Remove it, and give the GPUs of each node as trainer.devices."
        )
    if launcher.gpus_per_node and launcher.tasks_per_node == 1:
        launcher.tasks_per_node = launcher.gpus_per_node
    has_gpu_request = launcher.gpus_per_node is not None or launcher.gres or launcher.gpus_per_task
    if not (has_gpu_request or on_cpu) and (
        config.trainer.accelerator != "auto" or _partition_has_gpus(launcher)
    ):
        launcher.gpus_per_node = launcher.tasks_per_node


def validate_batch_script_settings(hydra: DictConfig) -> None:
    """Reject settings that submitit cannot write as text into a `#SBATCH` line.

    Raises:
        InputError: If a value holds a line break, which would start a shell command, or another
            control character; or if SLURM would expand a pattern in the path of the logs.
    """
    settings = cast("ConfigNode", OmegaConf.to_container(hydra.launcher, resolve=True))
    del settings["setup"]  # shell commands by design
    directory = str(settings.pop("submitit_folder"))
    directory = str(to_absolute_path(directory).resolve())  # as submitit does
    prefix = str(Path(hydra.sweep.dir).resolve())
    if _CONTROL_CHARACTER.search(directory) or (
        directory.startswith(prefix) and re.search(r"[%\\]", prefix)
    ):
        raise InputError(
            f"SLURM cannot write its logs to {directory!r}, which holds a control character, % or "
            "a backslash. Choose another output_dir, or set hydra.launcher.submitit_folder."
        )
    for key, value in flatten_config(settings).items():
        if _CONTROL_CHARACTER.search(f"{key}{value}"):
            raise InputError(
                f"{f'hydra.launcher.{key}={value}'!r} holds a control character, which a #SBATCH "
                "line cannot. Remove it; shell commands belong in hydra.launcher.setup."
            )


@cache  # a worker keeps its GPUs, and their lock, for all its jobs
def acquire_gpus(sweep_directory: Path, devices: int | str) -> BaseFileLock | None:
    """Set CUDA_VISIBLE_DEVICES to a free group of `devices` GPUs, before CUDA is initialised.

    Returns:
        The lock in `sweep_directory` that reserves the group, or None if there are too few GPUs.
    """
    gpu_groups = _partition_gpus(devices if isinstance(devices, int) and devices > 0 else 1)
    for slot in itertools.count() if gpu_groups else ():
        with suppress(Timeout):
            lock = FileLock(sweep_directory / f".gpu-{slot}.lock")
            lock.acquire(timeout=0)
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu_groups[slot % len(gpu_groups)]
            log.info("This worker uses GPU %s.", os.environ["CUDA_VISIBLE_DEVICES"])
            return lock
    return None


def _partition_gpus(devices: int) -> list[str]:
    """Split the visible GPUs into groups of `devices`, as values of CUDA_VISIBLE_DEVICES."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = [
            gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu not in ("", "-1")
        ]
    else:
        import torch

        gpus = [str(index) for index in range(torch.cuda.device_count())]  # via NVML, not CUDA
    return [
        ",".join(gpus[start : start + devices])
        for start in range(0, len(gpus) - devices + 1, devices)
    ]


def _partition_has_gpus(launcher: DictConfig) -> bool:
    """Return whether the requested SLURM partition, or else the default one, has GPUs."""
    listing = subprocess.run(["sinfo", "-h", "-o", "%P %G"], capture_output=True, text=True).stdout
    for name, _, resources in (line.partition(" ") for line in listing.splitlines()):
        requested = launcher.partition
        if "gpu" in resources and (
            name.rstrip("*") in requested.split(",") if requested else "*" in name
        ):
            return True
    return False
