"""The callback that runs Smith's learning-rate range test."""

import copy
import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from lightning import Callback, LightningModule, Trainer
from pydantic import Field

from anomaly.data import SampleData
from anomaly.errors import InputError
from anomaly.io.manifest import Manifest
from anomaly.io.tables import write_csv
from anomaly.models.base import TrainableModel
from anomaly.progress import track_progress
from anomaly.validation import PositiveFloat, validate_arguments

log = logging.getLogger(__name__)

CURVE_FILE = "lr_finder.csv"


class RateFinder(Callback):
    """Sets `model.lr` to a fifth of the rate with the lowest loss in a range test.

    A copy of the model is trained at geometrically increasing rates. Unlike Lightning's finder,
    this leaves the trainer's counters and weights unchanged, and evaluates every rate on one fixed
    batch: on sky maps, the loss varies more between batches than between rates.

    Args:
        min_lr: The lowest rate.
        max_lr: The highest rate.
        steps: The number of rates, with one optimiser step for each.

    Raises:
        InputError: If an argument is out of range.
    """

    @validate_arguments("callbacks.lr_finder")
    def __init__(
        self,
        min_lr: PositiveFloat = 1e-6,
        max_lr: PositiveFloat = 5e-3,
        steps: Annotated[int, Field(ge=3, le=10_000)] = 60,
    ) -> None:
        if max_lr <= min_lr:
            raise InputError(
                f"callbacks.lr_finder.max_lr={max_lr}: must be greater than min_lr={min_lr}."
            )
        self.rates = np.geomspace(min_lr, max_lr, steps)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        assert isinstance(pl_module, TrainableModel)
        rate = 0.0
        if trainer.is_global_zero:
            curve = self._run_range_test(trainer, pl_module, trainer.datamodule)  # type: ignore[attr-defined]
            output_directory = Path(trainer.default_root_dir)
            output_directory.mkdir(parents=True, exist_ok=True)
            with Manifest(output_directory).write_file(CURVE_FILE, "logs") as path:
                write_csv(curve, path)
            best_rate = curve["lr"].iloc[curve["loss"].fillna(np.inf).argmin()]
            rate = float(max(best_rate / 5, self.rates[0]))
            log.info("The range test chose a learning rate of %.2g.", rate)
        pl_module.lr = trainer.strategy.broadcast(rate)
        trainer.strategy.setup_optimizers(trainer)  # so that the scheduler starts at the new rate

    def _run_range_test(
        self, trainer: Trainer, model: TrainableModel, data: SampleData
    ) -> pd.DataFrame:
        model_copy, optimizer = copy.deepcopy(
            (model, trainer.optimizers[0]), {id(trainer): trainer}
        )
        model_copy.train()
        rng = np.random.default_rng(data.stream.seed)
        evaluation_batch = data.draw(rng, data.stream.batch_size, held_out=False)
        # float16 needs a loss scale, which would take many of the test's steps to converge.
        is_float16 = trainer.precision == "16-mixed"
        precision = nullcontext if is_float16 else trainer.precision_plugin.forward_context

        def compute_loss(batch: object, seed: int) -> torch.Tensor:
            torch.manual_seed(seed)
            with precision():
                return model_copy.losses(trainer.strategy.batch_to_device(batch))["loss"]

        def step_optimizer(batch: object, seed: int) -> None:
            def closure() -> torch.Tensor:
                optimizer.zero_grad()
                (value := compute_loss(batch, seed)).backward()
                return value

            optimizer.step(closure)  # type: ignore[arg-type]

        losses = []
        for step, rate in enumerate(track_progress(self.rates, "Range test", leave=False)):
            for group in optimizer.param_groups:
                group["lr"] = float(rate)
            step_optimizer(data.draw(rng, data.stream.batch_size, held_out=False), step + 1)
            with torch.no_grad():
                losses.append(float(compute_loss(evaluation_batch, 0)))
        return pd.DataFrame({"lr": self.rates, "loss": losses})
