"""The callback that logs training progress, and the warning about a collapsed model."""

import logging
import time

import torch
from lightning import Callback, LightningModule, Trainer

log = logging.getLogger(__name__)

_COLLAPSE_THRESHOLD = 0.9  # of the mean image's error


class ReportProgress(Callback):
    """Logs the learning rate at each step, and one line per epoch if there is no progress bar."""

    _validated_epoch: int | None = None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        # Lightning would copy a plain number to the GPU, which waits for all queued work.
        pl_module.log("lr", torch.full((), _get_learning_rate(trainer), device=pl_module.device))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch_start_s = time.monotonic()
        if trainer.global_step:
            log.info("Resuming from step %d.", trainer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and trainer.progress_bar_callback is None:
            max_epochs = trainer.max_epochs or 0
            log.info(
                "Epoch %d%s: %s loss %.4g at rate %.2g (%.1f s).",
                *(trainer.current_epoch + 1, f" of {max_epochs}" if max_epochs > 0 else ""),
                *self._get_latest_loss(trainer),
                _get_learning_rate(trainer),
                time.monotonic() - self._epoch_start_s,
            )
        self._epoch_start_s = time.monotonic()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated_epoch = None if trainer.sanity_checking else trainer.current_epoch

    def _get_latest_loss(self, trainer: Trainer) -> tuple[str, float]:
        if self._validated_epoch == trainer.current_epoch:
            return "validation", float(trainer.callback_metrics["val/loss"])
        return "training", float(trainer.callback_metrics.get("train/loss", "nan"))


def format_collapse_warning(error_ratio: float) -> str | None:
    """Return a warning if the model is barely better than the mean image, else None.

    Args:
        error_ratio: The validation error, divided by that of always predicting the mean image.
    """
    if not error_ratio > _COLLAPSE_THRESHOLD:
        return None
    verdict, comparison = "next to nothing", f"only {1 - error_ratio:.0%} smaller than"
    if error_ratio > 0.99:
        verdict = "nothing"
        comparison = f"{error_ratio:,.1f} times" if error_ratio > 1.05 else "about the same as"
    return (
        f"The model has learnt {verdict}: its error is {comparison} that of always answering with "
        "the mean image. Train it for longer, or with a lower model.lr."
    )


def _get_learning_rate(trainer: Trainer) -> float:
    return float(trainer.optimizers[0].param_groups[0]["lr"])
