"""Compilation of the training step with `torch.compile`."""

import logging
from collections.abc import Callable
from typing import Literal

import torch
from lightning import Callback, LightningModule, Trainer

from anomaly.models.base import TrainableModel

log = logging.getLogger(__name__)

# Compiling the paper's network takes about 30 s on a Hopper GPU, and saves 20 ms a step.
MIN_AUTO_COMPILE_STEPS = 5000


class CompileModel(Callback):
    """Compiles the model when training starts, with CUDA graphs on a GPU.

    It must follow the learning-rate finder, which trains a deep copy of the model.

    Args:
        enabled: `auto` compiles a model that sets `benefits_from_compilation`, on a single GPU,
            for at least `MIN_AUTO_COMPILE_STEPS` steps. The planned length decides, not the
            remaining one, so a resumed training makes the same choice.
    """

    def __init__(self, enabled: bool | Literal["auto"] = "auto") -> None:
        self.enabled = enabled

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, TrainableModel)
        if not self._should_compile(trainer, pl_module):
            return
        # A graph replay overwrites its gradients, so they cannot be accumulated.
        mode = "reduce-overhead" if trainer.accumulate_grad_batches == 1 else "default"
        log.info("Compiling the model. trainer.compile=false skips this step.")
        for module in pl_module.get_compilable_modules():
            module.forward = compile_with_fallback(module.forward, mode)

    def _should_compile(self, trainer: Trainer, model: TrainableModel) -> bool:
        if self.enabled != "auto":
            return self.enabled
        if not (model.on_gpu and trainer.world_size == 1 and model.benefits_from_compilation):
            return False
        planned_steps = trainer.estimated_stepping_batches
        return planned_steps >= MIN_AUTO_COMPILE_STEPS or planned_steps == -1


def compile_with_fallback[Result](
    function: Callable[..., Result], mode: str
) -> Callable[..., Result]:
    """Return `function` compiled. If compilation fails, log one line and call it uncompiled."""
    selected = torch.compile(function, mode=mode)

    def call(*args: object, **kwargs: object) -> Result:
        nonlocal selected
        try:
            return selected(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = str(error).strip().partition("\n")[0]
            log.warning("torch.compile failed (%s), so the model trains uncompiled.", reason)
            selected = function
            return function(*args, **kwargs)

    return call
