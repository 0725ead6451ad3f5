"""The callback that saves the last and the best checkpoint."""

import math
import shutil
import time
from pathlib import Path

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, Timer

from anomaly.errors import InputError
from anomaly.training.checkpoint_io import (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    CheckpointContent,
    RecordingCheckpointIO,
)
from anomaly.training.history import History


class KeepLastAndBest(Checkpoint):
    """Saves `last.ckpt` periodically and `best.ckpt` at each new minimum of `val/loss`.

    Until the first validation, the best checkpoint is the latest. A non-finite loss or weight
    raises `InputError` instead of being saved.

    Args:
        checkpoint_io: The trainer's checkpoint plugin.
        interval_minutes: The interval between saves within an epoch. Each epoch's end is saved too.
        history: The buffer of logged metrics, which is committed after each save.
        previous_best_path: The best checkpoint of the run that this one continues in a new
            directory.
    """

    def __init__(
        self,
        checkpoint_io: RecordingCheckpointIO,
        interval_minutes: float,
        history: History,
        previous_best_path: Path | None = None,
    ) -> None:
        self.checkpoint_io, self.history, self.previous_best_path = (
            checkpoint_io,
            history,
            previous_best_path,
        )
        self.manifest = manifest = checkpoint_io.manifest
        self._uncommitted_step: int | None = None  # of a last checkpoint that is being written
        self.last_path, self.best_path = (
            manifest.directory / LAST_CHECKPOINT,
            manifest.directory / BEST_CHECKPOINT,
        )
        self.interval_s = 60 * interval_minutes
        self.best: dict[str, float] = {}  # the validation metrics of the best weights

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Copy the previous best checkpoint if it is missing here, or else reset `best`."""
        self._last_save_time_s = time.monotonic()
        if self.best and trainer.is_global_zero and not self.best_path.exists():
            if self.previous_best_path:
                with self.manifest.write_file(BEST_CHECKPOINT, "training") as path:
                    shutil.copyfile(self.previous_best_path, path)
            else:
                self.best = {}
        self.best = trainer.strategy.broadcast(self.best)

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
    ) -> None:
        self._commit_history(trainer)
        if trainer.is_last_batch or (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        if trainer.strategy.broadcast(time.monotonic() - self._last_save_time_s >= self.interval_s):
            self._validate_finite_weights(trainer, pl_module)
            self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        loss = float(trainer.callback_metrics["val/loss"])
        if not math.isfinite(loss):
            raise self._create_divergence_error(trainer, loss)
        if loss < self.best.get("val_loss", math.inf):
            metrics = sorted(trainer.callback_metrics.items())
            validation_metrics = {
                f"val_{k[4:]}": float(v) for k, v in metrics if k.startswith("val/")
            }
            self.best = {"val_loss": loss} | validation_metrics
            self._save(trainer, self.best_path, weights_only=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validate_finite_weights(trainer, pl_module)
        if not self.best:
            self._save(trainer, self.best_path, weights_only=True)
        self._save_last(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._commit_history(trainer, wait=True)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._commit_history(trainer, wait=True)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: CheckpointContent
    ) -> None:
        timers = [timer for timer in trainer.callbacks if isinstance(timer, Timer)]  # type: ignore[attr-defined]
        out_of_time = any((timer.time_remaining() or 0) < 0 for timer in timers)
        checkpoint["stopped_early"] = trainer.should_stop and not out_of_time

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: CheckpointContent
    ) -> None:
        is_same_run = (
            Path(str(trainer.ckpt_path)) == self.last_path
        )  # any other checkpoint is trained further
        trainer.should_stop = checkpoint["stopped_early"] and is_same_run

    def state_dict(self) -> CheckpointContent:
        return {"best": self.best}

    def load_state_dict(self, state_dict: CheckpointContent) -> None:
        self.best = {k: v for k, v in state_dict["best"].items() if math.isfinite(v)}

    def _save(self, trainer: Trainer, path: Path, *, weights_only: bool) -> None:
        if self._uncommitted_step is not None:
            self._commit_history(trainer, wait=True)
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(path, weights_only=weights_only)

    def _save_last(self, trainer: Trainer) -> None:
        self._save(trainer, self.last_path, weights_only=False)
        self._last_save_time_s = time.monotonic()
        self._uncommitted_step = trainer.global_step
        self._commit_history(trainer)

    def _commit_history(self, trainer: Trainer, *, wait: bool = False) -> None:
        """Log the rows that the last checkpoint covers, once it is on disk."""
        if (
            self.checkpoint_io.poll_writes(wait=wait)
            and (step := self._uncommitted_step) is not None
        ):
            self.history.commit_rows(step, hold_later_rows=step < trainer.global_step)
            self._uncommitted_step = None

    def _validate_finite_weights(self, trainer: Trainer, model: LightningModule) -> None:
        if not torch.stack([weights.isfinite().all() for weights in model.parameters()]).all():
            raise self._create_divergence_error(trainer, math.nan)

    def _create_divergence_error(self, trainer: Trainer, loss: float) -> InputError:
        self._commit_history(trainer, wait=True)
        self.history.commit_rows(trainer.global_step)
        checkpoint_hint = (
            f"{self.best_path} is the last good model. " if self.best_path.exists() else ""
        )
        return InputError(
            f"The loss turned {loss} by step {trainer.global_step}. {checkpoint_hint}"
            "Train again with a lower model.lr."
        )
