"""The callback that steps plateau schedulers before the epoch's checkpoint is written."""

from lightning import Callback, LightningModule, Trainer

from anomaly.workarounds.lightning import disable_automatic_stepping


class StepPlateauEarly(Callback):
    """Steps plateau schedulers in `on_train_epoch_end`.

    Lightning steps them after saving the checkpoint, so a resumed run would lose one update.
    """

    def __init__(self) -> None:
        self._has_validated = False
        self._frequencies: dict[int, int] = {}  # in epochs, by scheduler index

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_validated = not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for index, config in enumerate(trainer.lr_scheduler_configs):
            if not config.reduce_on_plateau or config.interval != "epoch":
                continue
            frequency = self._frequencies.setdefault(index, config.frequency)
            disable_automatic_stepping(config)
            value = trainer.callback_metrics.get(str(config.monitor))
            is_current = self._has_validated or not str(config.monitor).startswith("val")
            if value is not None and is_current and (trainer.current_epoch + 1) % frequency == 0:
                pl_module.lr_scheduler_step(config.scheduler, value)
        self._has_validated = False
