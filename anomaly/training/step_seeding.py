"""The callback that seeds each step, so that a resumed run matches an uninterrupted run."""

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer


class SeedEachStep(Callback):
    """Seeds torch from `seed`, the rank, the epoch and the batch index before each step.

    Validation is seeded from `seed` and the rank only, so its noise is the same in every epoch.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        self._seed_generator(
            pl_module.device, 0, trainer.global_rank, trainer.current_epoch, batch_idx
        )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed_generator(pl_module.device, 1, trainer.global_rank)

    def _seed_generator(self, device: torch.device, *entropy: int) -> None:
        seed = int(np.random.SeedSequence([self.seed, *entropy]).generate_state(1)[0])
        # torch.manual_seed would record a traceback at each step for every unavailable backend.
        if device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.get_device_module(device).manual_seed(seed)
