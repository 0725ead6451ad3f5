"""Construction of the Lightning trainer and of its devices, callbacks, logger and model."""

import logging
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from anomaly.config.build import ModelFactory, build_model, create_factory, instantiate_component
from anomaly.config.nodes import TARGET, ConfigNode
from anomaly.config.settings import JobSettings, TrainSettings
from anomaly.data.stream import TrainingStream
from anomaly.distributed.devices import Devices
from anomaly.distributed.launcher import TIMEOUT
from anomaly.errors import InputError
from anomaly.models.base import TrainableModel
from anomaly.samples import ImageLayout
from anomaly.training.checkpoint_io import LAST_CHECKPOINT
from anomaly.validation import PositiveInt, validate_value
from anomaly.workarounds.lightning import get_start_method

_DDP_OPTIONS: dict[str, dict[str, Any]] = {
    "auto": {},
    "ddp": {},
    "ddp_find_unused_parameters_false": {"find_unused_parameters": False},
    "ddp_find_unused_parameters_true": {"find_unused_parameters": True},
}
_RESERVED_ARGUMENTS = {
    "logger": "choose one with logger=",
    "callbacks": "add one with callbacks.NAME._target_=",
    "default_root_dir": "use output_dir=",
    "plugins": "the checkpoint and cluster plugins are fixed",
    "use_distributed_sampler": "the stream already shards its batches among the ranks",
}
_VALUES_WITHOUT_CHECKPOINTS = {"enable_checkpointing": False, "barebones": True}


def choose_devices(settings: JobSettings) -> Devices:
    """Return the devices and precision that `settings.trainer` selects on this machine."""
    requested, mixed = settings.trainer, settings.model.mixed_precision
    return Devices.from_settings(
        requested.accelerator,
        requested.devices,
        requested.num_nodes,
        requested.precision,
        mixed=mixed,
    )


def build_logger_factory(config: ConfigNode | None) -> partial[Logger] | None:
    """Return the logger class in `config` with its arguments bound, or None without a logger.

    Raises:
        InputError: If a logger setting is invalid, or the class is not a Lightning `Logger`.
    """
    if config is None:
        return None
    factory = create_factory("logger", config)
    if isinstance(factory.func, type) and not issubclass(factory.func, Logger):
        raise InputError(f"logger.{TARGET}={config[TARGET]} is not a Lightning Logger.")
    return factory


def validate_trainable(settings: TrainSettings) -> None:
    """Raise `InputError` if the model in `settings` has nothing to train."""
    if not ModelFactory(settings.model).needs_training:
        raise InputError(f"model={settings.model.name} needs no training. Run detect.py with it.")


def build_stream(settings: TrainSettings, devices: Devices) -> TrainingStream:
    """Create the training stream.

    By default the epoch length scales with `devices.world_size`, so that the number of optimiser
    steps is independent of the number of ranks.

    Args:
        settings: The training's resolved settings, which give the seed, batch size and step counts.
        devices: The devices that will train.
    """
    requested = settings.stream
    steps = (
        requested.steps_per_epoch or settings.model.training.steps_per_epoch * devices.world_size
    )
    return TrainingStream(
        settings.seed, requested.batch_size, steps, requested.validation_steps, settings.workers
    )


def build_trainable_model(settings: TrainSettings, layout: ImageLayout) -> TrainableModel:
    """Instantiate the model for `layout`, with its optimiser and scheduler factories.

    Args:
        settings: The training's resolved settings.
        layout: The bands and size of the data's images.

    Raises:
        InputError: If a setting is invalid, or the command line sets one that the model ignores.
    """
    model_config = settings.model
    model = build_model(model_config, layout, settings.seed)
    assert isinstance(model, TrainableModel)
    unused_keys = list(model.unused_settings)
    if type(model).configure_optimizers is not TrainableModel.configure_optimizers:
        unused_keys += ["optimizer", "scheduler", "scheduler_interval"]
    unused_keys += ["scheduler_interval"] if model_config.scheduler is None else []
    for key in settings.typed:
        if key.startswith("model.") and key.split(".")[1] in unused_keys:
            raise InputError(f"Nothing reads {key}: another setting or a custom class replaces it.")
    optimizer = create_factory("model.optimizer", model_config.optimizer)
    scheduler = (
        None
        if model_config.scheduler is None
        else create_factory("model.scheduler", model_config.scheduler)
    )
    _validate_optimization(optimizer, scheduler, model.lr)
    model.set_optimizer_factories(optimizer, scheduler, model_config.scheduler_interval)
    return model


def build_callbacks(settings: TrainSettings) -> list[Callback]:
    """Instantiate `settings.callbacks`. The `lr_finder` is included only with `find_lr`.

    Raises:
        InputError: If a callback is invalid or would overwrite the run's last checkpoint.
    """
    configs = {name: config for name, config in (settings.callbacks or {}).items() if config}
    callbacks = {
        name: instantiate_component(f"callbacks.{name}", config, Callback)
        for name, config in configs.items()
    }
    for name, callback in callbacks.items():
        if (
            isinstance(callback, ModelCheckpoint)
            and callback.save_last
            and callback.dirpath
            and Path(callback.dirpath)
            == Path(settings.output_dir, LAST_CHECKPOINT).parent.resolve()
        ):
            raise InputError(
                f"callbacks.{name} would overwrite the run's {LAST_CHECKPOINT}. Change dirpath."
            )
    return [
        callback for name, callback in callbacks.items() if name != "lr_finder" or settings.find_lr
    ]


def build_trainer(
    settings: TrainSettings,
    devices: Devices,
    callbacks: Sequence[Callback],
    logger: Logger,
    checkpoint_io: CheckpointIO,
) -> Trainer:
    """Instantiate `settings.trainer` with the given devices, callbacks, logger and plugin.

    Args:
        settings: The training's resolved settings.
        devices: The accelerator, device indices, node count and precision.
        callbacks: All callbacks of the training.
        logger: The logger that receives the metrics.
        checkpoint_io: The plugin that reads and writes checkpoints.

    Raises:
        InputError: If a trainer setting is invalid or reserved.
    """
    requested = settings.trainer
    _validate_trainer_arguments(requested.arguments)
    _enable_requested_reports(requested.arguments, callbacks)
    has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    config = {
        TARGET: requested.target,
        "max_epochs": requested.max_epochs,
        "log_every_n_steps": requested.log_every_n_steps,
        "benchmark": devices.accelerator == "cuda" and not requested.arguments.get("deterministic"),
        "enable_progress_bar": has_progress_bar or sys.stderr.isatty(),
    }
    options = devices.get_lightning_kwargs()
    options["plugins"].append(checkpoint_io)
    return instantiate_component(
        "trainer",
        config | requested.arguments,
        Trainer,
        **options,
        strategy=_build_strategy(requested.strategy, devices),
        callbacks=list(callbacks),
        logger=logger,
        default_root_dir=settings.output_dir,
        use_distributed_sampler=False,
    )


@contextmanager
def translate_lightning_errors() -> Iterator[None]:
    """Re-raise as `InputError` the configuration errors that Lightning detects only in `fit`.

    Raises:
        InputError: If Lightning, one of its callbacks or a torch scheduler rejects a setting.
    """
    try:
        yield
    except (MisconfigurationException, ValueError, RuntimeError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        module = frame.f_globals["__name__"]
        if module.startswith("torch.optim.lr_scheduler"):
            raise InputError(f"model.scheduler: {error}") from error
        module_prefix = (
            "lightning.pytorch.callbacks" if isinstance(error, RuntimeError) else "lightning."
        )
        if not module.startswith(module_prefix):
            raise
        raise InputError(f"Lightning stopped: {error}") from error


def _build_strategy(requested: str | ConfigNode, devices: Devices) -> str | Strategy:
    """Accept only plain DDP: checkpoints and the stream need the full model on each rank."""
    if isinstance(requested, dict):
        factory = create_factory("trainer.strategy", requested)
        strategy = (
            factory(**{"timeout": TIMEOUT} | factory.keywords)
            if factory.func is DDPStrategy
            else None
        )
    else:
        strategy = (
            DDPStrategy(timeout=TIMEOUT, **_DDP_OPTIONS[requested])
            if requested in _DDP_OPTIONS
            else None
        )
    if strategy is None or get_start_method(strategy) != "popen":
        raise InputError(
            f"trainer.strategy={requested}: choose one of {', '.join(_DDP_OPTIONS)}, "
            "or a DDPStrategy. They also work in sweeps and notebooks."
        )
    return strategy if devices.world_size > 1 else "auto"


def _validate_trainer_arguments(arguments: ConfigNode) -> None:
    for name, remedy in _RESERVED_ARGUMENTS.items():
        if name in arguments:
            raise InputError(f"trainer.{name} cannot be set: {remedy}.")
    accumulation_steps = arguments.get("accumulate_grad_batches", 1)
    validate_value("trainer.accumulate_grad_batches", accumulation_steps, PositiveInt)
    if not isinstance(arguments.get("max_time", ""), str | dict):
        raise InputError("trainer.max_time: give days:hours:minutes:seconds, such as 00:12:00:00.")
    for name, value in _VALUES_WITHOUT_CHECKPOINTS.items():
        if arguments.get(name) == value:
            raise InputError(f"trainer.{name}={str(value).lower()} would save no model. Remove it.")


def _enable_requested_reports(arguments: ConfigNode, callbacks: Sequence[Callback]) -> None:
    """Enable the Python loggers that print a requested profile or model summary."""
    has_summary = arguments.get("enable_model_summary")
    if (
        has_summary
        or arguments.get("profiler")
        or any(isinstance(c, ModelSummary) for c in callbacks)
    ):
        for name in ("profilers", "callbacks.model_summary"):
            logging.getLogger(f"lightning.pytorch.{name}").setLevel(logging.INFO)


def _validate_optimization(
    optimizer: partial[object], scheduler: partial[object] | None, lr: float
) -> None:
    """Instantiate both on a dummy parameter, to detect invalid arguments before training."""
    key = "model.optimizer"
    try:
        trial_optimizer = optimizer([torch.zeros(2, 2, requires_grad=True)], lr=lr)
        if not isinstance(trial_optimizer, torch.optim.Optimizer):
            raise TypeError("the target does not return an Optimizer")
        key = "model.scheduler"
        if scheduler is not None:
            trial_scheduler = scheduler(trial_optimizer)
            if not isinstance(trial_scheduler, LRScheduler):
                raise TypeError("the target does not return an LRScheduler")
            with warnings.catch_warnings(action="ignore"):  # about the order of the steps
                trial_scheduler.step(*[0] * isinstance(trial_scheduler, ReduceLROnPlateau))
    except (TypeError, ValueError, KeyError, RuntimeError) as error:
        has_null = scheduler is not None and None in scheduler.keywords.values()
        hint = " One of its arguments is null: if it refers to a setting, give that too."
        raise InputError(f"{key}: {error}.{hint * has_null}") from error
