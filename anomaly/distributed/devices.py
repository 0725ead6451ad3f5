"""Selection of a job's devices and numerical precision."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, Self

import torch
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from pydantic import Field

from anomaly.distributed.launcher import run_on_ranks
from anomaly.errors import InputError
from anomaly.parallel import get_rank_info
from anomaly.validation import validate_value

log = logging.getLogger(__name__)

MAX_DEVICES = 256  # per node
# Lightning's other precisions change the weights' dtype, which the models and checkpoints fix.
_PRECISIONS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}


@dataclass(frozen=True)
class Devices:
    """The devices on which a job runs.

    Attributes:
        accelerator: "cpu" or "cuda".
        indices: The device indices on each node. On a CPU, there is one for each process.
        num_nodes: The number of nodes.
        precision: Lightning's name for the precision, such as "bf16-mixed".
    """

    accelerator: str = "cpu"
    indices: tuple[int, ...] = (0,)
    num_nodes: int = 1
    precision: str = "32-true"

    @classmethod
    def from_settings(
        cls, accelerator: str, devices: object, num_nodes: int, precision: object, *, mixed: bool
    ) -> Self:
        """Resolve the `trainer` settings of the same names against the available hardware.

        With `mixed`, `precision="auto"` selects bfloat16 on hardware that supports it natively.

        Args:
            accelerator: The device type. "auto" selects a usable GPU, or else the CPU.
            devices: A count per node, a list of device indices, or "auto" or -1 for all.
            num_nodes: The number of nodes. More than one requires a cluster launcher.
            precision: A Lightning precision, or "auto".
            mixed: Whether the model is faster in bfloat16.

        Raises:
            InputError: If a setting is invalid or the requested devices are unavailable.
        """
        gpu_count = 0 if accelerator == "cpu" else torch.cuda.device_count()
        indices, node_count = _match_external_launcher(
            _parse_device_indices(devices, gpu_count or 1), num_nodes
        )
        on_gpu = accelerator != "cpu" and (gpu_count > 0 or accelerator != "auto")
        if on_gpu and max(indices) >= gpu_count:
            raise InputError(
                f"trainer.devices={devices} asks for more GPUs than the {gpu_count} here. "
                "Lower it, or set trainer.accelerator=cpu. "
                "Under SLURM, ask for --gpus-per-node."
            )
        rank_info = get_rank_info()
        if on_gpu and (
            gpu_error := _find_gpu_error(indices[rank_info.rank % len(indices) if rank_info else 0])
        ):
            # A single rank of a distributed job cannot fall back to the CPU.
            if accelerator != "auto" or rank_info:
                raise InputError(
                    f"The GPU cannot be used ({gpu_error}). Set trainer.accelerator=cpu."
                )
            log.warning("The GPU cannot be used (%s), so this job runs on the CPU.", gpu_error)
            return cls.from_settings("cpu", devices, num_nodes, precision, mixed=mixed)
        resolved_precision = _resolve_precision(str(precision), on_gpu=on_gpu, mixed=mixed)
        return cls("cuda" if on_gpu else "cpu", indices, node_count, resolved_precision)

    @property
    def world_size(self) -> int:
        """The total number of ranks."""
        return len(self.indices) * self.num_nodes

    def to_single_device(self) -> Self:
        """Return a copy that has only this process's device."""
        local_rank = rank_info.rank % len(self.indices) if (rank_info := get_rank_info()) else 0
        return replace(self, indices=self.indices[local_rank : local_rank + 1], num_nodes=1)

    @property
    def torch_device(self) -> str:
        """The torch name of this process's device, such as "cuda:1"."""
        (index,) = self.to_single_device().indices
        return f"cuda:{index}" if self.accelerator == "cuda" and index else self.accelerator

    def needs_launcher(self) -> bool:
        """Return whether the job needs ranks that neither srun nor torchrun has started."""
        return self.world_size > 1 and get_rank_info() is None

    def run_on_ranks(self, task: Callable[[dict[str, Any]], Any], settings: dict[str, Any]) -> Any:
        """Call `task(settings)` in one new process per device, and return rank 0's result."""
        return run_on_ranks(task, settings, self.world_size, self.accelerator)

    def get_lightning_kwargs(self) -> dict[str, Any]:
        """Return the arguments that `Trainer` and `Fabric` share, except `strategy`."""
        return {
            "accelerator": self.accelerator,
            "devices": list(self.indices) if self.accelerator == "cuda" else len(self.indices),
            "num_nodes": self.num_nodes,
            "precision": self.precision,
            "plugins": [self._create_cluster_environment()],
        }

    def _create_cluster_environment(self) -> ClusterEnvironment:
        """Select explicitly: Lightning treats any process in a SLURM allocation as a task."""
        if self.world_size == 1 or (rank_info := get_rank_info()) is None:
            return LightningEnvironment()
        if rank_info.launcher == "torchrun":
            return TorchElasticEnvironment()
        os.environ["SLURM_NTASKS_PER_NODE"] = str(len(self.indices))  # Lightning requires it
        return SLURMEnvironment(auto_requeue=False)


def _parse_device_indices(devices: object, available_count: int) -> tuple[int, ...]:
    """Parse a count or a list. `auto` and -1 mean all devices, or those of an external launcher."""
    if devices in ("auto", -1, "-1"):
        return (0,) if get_rank_info() else tuple(range(available_count))
    if isinstance(devices, str) and devices.replace(",", "").replace(" ", "").isdigit():
        devices = (
            [int(i) for i in devices.split(",") if i.strip()] if "," in devices else int(devices)
        )
    if not isinstance(devices, list) or not devices:
        validate_value("trainer.devices", devices, Annotated[int, Field(ge=1, le=MAX_DEVICES)])
        assert isinstance(devices, int)
        return tuple(range(devices))
    for index in devices:
        validate_value("trainer.devices", index, Annotated[int, Field(ge=0, le=MAX_DEVICES)])
    return tuple(dict.fromkeys(devices))


def _match_external_launcher(
    indices: tuple[int, ...], node_count: int
) -> tuple[tuple[int, ...], int]:
    """Under srun or torchrun, replace a device or node count of 1 with the launched count."""
    rank_info = get_rank_info()
    if rank_info is None:
        if node_count > 1:
            raise InputError(
                f"trainer.num_nodes={node_count} needs a cluster. "
                "Add hydra/launcher=slurm, or use srun."
            )
        return indices, node_count
    tasks_per_node, remainder = divmod(rank_info.world_size, rank_info.node_count)
    if (
        remainder
        or (indices != (0,) and len(indices) != tasks_per_node)
        or node_count not in (1, rank_info.node_count)
    ):
        raise InputError(
            f"{rank_info.launcher} started {rank_info.world_size} tasks on "
            f"{rank_info.node_count} nodes. Start the same number on each node, "
            "and remove trainer.devices and trainer.num_nodes."
        )
    return indices if len(indices) == tasks_per_node else tuple(
        range(tasks_per_node)
    ), rank_info.node_count


@cache
def _find_gpu_error(index: int) -> str | None:
    """Run one kernel and return any error: torch also lists GPUs that are too old to use."""
    try:
        torch.ones(1, device=f"cuda:{index}").add_(1).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None


def _resolve_precision(requested: str, *, on_gpu: bool, mixed: bool) -> str:
    if requested == "auto":
        return "bf16-mixed" if mixed and _has_fast_bf16(on_gpu) else "32-true"
    precision = _PRECISIONS.get(requested, requested)
    if precision not in _PRECISIONS.values():
        choices = ", ".join(_PRECISIONS.values())
        raise InputError(f"trainer.precision={requested}: choose one of auto, {choices}.")
    if precision == "16-mixed" and not on_gpu:
        log.warning("On a CPU, Lightning runs trainer.precision=16-mixed as bf16-mixed.")
        return "bf16-mixed"
    return precision


def _has_fast_bf16(on_gpu: bool) -> bool:
    """Return whether bfloat16 is native. Emulated bfloat16 is slower than float32."""
    if on_gpu:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_tile")))
