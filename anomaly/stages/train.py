"""The training stage: fit a model and write its checkpoints."""

import logging
import shlex
import tempfile
from pathlib import Path

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback

from anomaly.config.build import ModelFactory, build_data
from anomaly.config.nodes import ConfigNode
from anomaly.config.request import Request
from anomaly.config.resolve import resolve_training
from anomaly.config.settings import TrainSettings, validate_settings
from anomaly.config.trainer import (
    build_callbacks,
    build_logger_factory,
    build_stream,
    build_trainable_model,
    build_trainer,
    choose_devices,
    translate_lightning_errors,
    validate_trainable,
)
from anomaly.data import SampleData
from anomaly.distributed.devices import Devices
from anomaly.pipeline.assembly import load_weights
from anomaly.storage.checkpoint import (
    build_checkpoint_record,
    load_checkpoint,
    read_checkpoint_content,
)
from anomaly.storage.training_directory import TrainingDirectory
from anomaly.training.checkpoint_io import RecordingCheckpointIO
from anomaly.training.checkpointing import KeepLastAndBest
from anomaly.training.compilation import CompileModel
from anomaly.training.history import History
from anomaly.training.image_logging import ShowTraining
from anomaly.training.plateau import StepPlateauEarly
from anomaly.training.progress import ReportProgress, format_collapse_warning
from anomaly.training.signal_handling import KeepSigterm
from anomaly.training.step_seeding import SeedEachStep
from anomaly.training.tracking import Tracker

log = logging.getLogger(__name__)


def resolve_training_settings(request: Request) -> TrainSettings:
    """Return the settings of `request`, with those inherited from its `ckpt_path`.

    Raises:
        InputError: If a setting or the checkpoint is invalid, or the model is not trainable.
    """
    initial_checkpoint = load_checkpoint(request.config["ckpt_path"], "ckpt_path")
    settings = resolve_training(request, initial_checkpoint.stored if initial_checkpoint else None)
    validate_trainable(settings)
    return settings


def run_training(settings: TrainSettings, tracker: Tracker) -> dict[str, float]:
    """Train, or resume from the directory's last checkpoint. Return the best epoch's losses."""
    if settings.is_trial:
        tracker.disable()
        with tempfile.TemporaryDirectory() as temporary_directory:
            metrics = _train(settings.replace(output_dir=temporary_directory), tracker)
        log.info("The trial of fast_dev_run passed. It keeps no files.")
        return metrics
    metrics = _train(settings, tracker)
    if warning := format_collapse_warning(metrics.get("val_unexplained", 0)):
        log.warning("%s", warning)
    log.info("Trained. Next: python detect.py %s", shlex.quote(f"checkpoint={settings.output_dir}"))
    return metrics


def _train(settings: TrainSettings, tracker: Tracker) -> dict[str, float]:
    initial_checkpoint, devices = (
        load_checkpoint(settings.ckpt_path, "ckpt_path"),
        choose_devices(settings),
    )
    callbacks = build_callbacks(settings)
    data_state = initial_checkpoint.data_state if initial_checkpoint else None
    data = build_data(settings.data, settings.cache_dir, data_state, ModelFactory(settings.model))
    data.stream = build_stream(settings, devices)
    settings = settings.with_steps_per_epoch(data.stream.steps_per_epoch)
    model = build_trainable_model(settings, data.layout)
    if initial_checkpoint:
        load_weights(model, initial_checkpoint)

    directory = TrainingDirectory(settings, data, devices, initial_checkpoint)
    if directory.finished_metrics is not None:
        return directory.finished_metrics
    directory.validate_can_train()

    history = History(directory.manifest, tracker)
    trainer, checkpointer = _create_trainer(settings, devices, callbacks, data, directory, history)
    if devices.needs_launcher():
        tracker.disable()  # rank 0 logs the run
        return dict(devices.run_on_ranks(_train_on_rank, settings.for_ranks(devices.accelerator)))

    with directory.claim_directory() as metrics, translate_lightning_errors():
        tracker.start_run(directory.record.settings, directory.record.key)
        if not settings.is_trial:
            trainer.loggers = history.get_loggers()
        trainer.fit(model, datamodule=data, ckpt_path=directory.resume_path, weights_only=True)
        history.commit_rows(trainer.global_step)
        metrics |= checkpointer.best
        tracker.finish_run(metrics, "model", checkpointer.best_path)
    return metrics


def _create_trainer(
    settings: TrainSettings,
    devices: Devices,
    configured_callbacks: list[Callback],
    data: SampleData,
    directory: TrainingDirectory,
    history: History,
) -> tuple[Trainer, KeepLastAndBest]:
    """Return the trainer, with the callbacks for exact resumption, and its checkpoint callback."""
    manifest, tracker = directory.manifest, history.tracker
    checkpoint_io = RecordingCheckpointIO(
        manifest, read_checkpoint_content, background=settings.background_checkpoints
    )
    checkpointer = KeepLastAndBest(
        checkpoint_io, settings.checkpoint_minutes, history, directory.previous_best_path
    )
    callbacks: list[Callback] = [LambdaCallback(on_train_start=directory.begin_training)]
    callbacks += [
        KeepSigterm(),
        SeedEachStep(settings.seed),
        *configured_callbacks,
        StepPlateauEarly(),
    ]
    callbacks += [ShowTraining(tracker)] if tracker.uses_wandb else []
    callbacks += [CompileModel(settings.trainer.compile), ReportProgress(), checkpointer]
    trainer = build_trainer(settings, devices, callbacks, history.csv, checkpoint_io)
    # Last, as it prepares the data: once, before any other rank would wait for that.
    checkpoint_io.record = build_checkpoint_record(settings, data)
    return trainer, checkpointer


def _train_on_rank(config: ConfigNode) -> dict[str, float]:
    """Run the training of `config` in a launched process."""
    settings = validate_settings(TrainSettings, config)
    logger_factory = None if settings.is_trial else build_logger_factory(settings.logger)
    with Tracker(logger_factory, "train", Path(settings.output_dir), config) as tracker:
        return _train(settings, tracker)
