"""Experiment tracking: a job's run in the configured logger, on rank 0 only."""

import inspect
import logging
import uuid
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger

from anomaly.distributed.launcher import is_rank_zero
from anomaly.errors import InputError
from anomaly.io.files import escape_undecodable, escape_undecodable_nested
from anomaly.io.manifest import Manifest

if TYPE_CHECKING:
    from PIL.Image import Image
    from wandb import Run

log = logging.getLogger(__name__)

_STEP_KEY = "trainer/global_step"  # WandbLogger's name for it
# WandbLogger's own arguments, which `wandb.init` does not take.
_LOGGER_ONLY_ARGUMENTS = ("log_model", "prefix", "checkpoint_name", "add_file_policy")


class Tracker:
    """A context manager around a job, so that a failure at any point is logged as a failed run.

    Every logger receives the settings and metrics. W&B also receives images, tables and artifacts.

    Args:
        logger_factory: The logger class with its arguments bound, or None to track nothing.
        stage: The command's name, used as W&B's job type.
        output_directory: The job's output directory.
        config: The values to log if the job fails before its settings are resolved.
    """

    def __init__(
        self,
        logger_factory: partial[Logger] | None,
        stage: str,
        output_directory: Path,
        config: Mapping[str, object],
    ) -> None:
        is_default_csv = (
            logger_factory is not None
            and logger_factory.func is CSVLogger
            and not logger_factory.keywords
        )
        self._logger_factory = logger_factory if is_rank_zero() and not is_default_csv else None
        self.stage, self.output_directory, self._config = stage, output_directory, config
        self.logger: Logger | None = None
        self._run: Run | None = None
        self._pending: dict[int, dict[str, Any]] = defaultdict(dict)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self.uses_wandb and self._run is None and isinstance(error, Exception):
            try:
                self.start_run(self._config)
            except (InputError, OSError):
                return  # do not mask the job's error
        if self._run is not None:
            if isinstance(error, Exception):
                self._run.summary["error"] = str(error)
            self._run.finish(exit_code=int(error is not None))
        elif self.logger is not None:
            self.logger.finalize("failed" if error else "success")

    @property
    def uses_wandb(self) -> bool:
        """Whether the logger is a `WandbLogger`."""
        return self._is_logger_subclass(WandbLogger)

    def disable(self) -> None:
        """Track nothing in this process, for example because other ranks run the job."""
        self._logger_factory = None

    def start_run(self, settings: Mapping[str, object], key: str | None = None) -> None:
        """Start the run and log `settings`.

        Args:
            settings: The job's resolved settings.
            key: The job's identity. A previous run with this key in the same directory is resumed.

        Raises:
            InputError: If the logger cannot start.
        """
        if self._logger_factory is None:
            return
        settings = escape_undecodable_nested(settings)
        if escape_undecodable(str(self.output_directory)) != str(self.output_directory):
            self.disable()
            raise InputError(f"output_dir={self.output_directory}: loggers need a UTF-8 path.")
        self.output_directory.mkdir(parents=True, exist_ok=True)
        id_file = f"logs/wandb/{key}.id" if self.uses_wandb else f"logs/{key}.id"
        has_previous_attempt = key is not None and (self.output_directory / id_file).is_file()
        previous_id = (
            (self.output_directory / id_file).read_text() if has_previous_attempt else None
        )
        if self.uses_wandb:
            self._run = self._start_wandb(self._logger_factory.keywords, settings, previous_id)
            logger_arguments = {
                k: v
                for k, v in self._logger_factory.keywords.items()
                if k in _LOGGER_ONLY_ARGUMENTS
            }
            self.logger = self._logger_factory.func(
                experiment=self._run, save_dir=self.output_directory, **logger_arguments
            )
            run_id = self._run.id
        else:
            run_id = previous_id or _generate_run_id()
            self.logger = self._start_generic_logger(self._logger_factory, settings, run_id)
        self._log_metrics = self.logger.log_metrics
        if key is not None and run_id != previous_id:
            (self.output_directory / id_file).unlink(missing_ok=True)
            with Manifest(self.output_directory).write_file(id_file, f"id {key}") as path:
                path.write_text(run_id)

    def log(self, values: Mapping[str, Any], step: int = 0) -> None:
        """Buffer `values` until `flush`, so that steps that a resumed job repeats are sent once."""
        if self.logger is not None:
            self._pending[step].update(values)

    def log_picture(self, name: str, pixels: np.ndarray, caption: str, step: int) -> None:
        """Buffer a W&B image. `pixels` is a (height, width) uint8 array."""
        import wandb

        self.log({name: wandb.Image(pixels, caption=caption)}, step)

    def log_table(self, name: str, frame: pd.DataFrame, images: list["Image"]) -> None:
        """Buffer a W&B table, with one of `images` as the thumbnail of each row."""
        import wandb

        table = wandb.Table(dataframe=frame.reset_index(drop=True))
        table.add_column("thumbnail", [wandb.Image(image) for image in images])
        self.log({name: table})

    def log_curve(self, name: str, frame: pd.DataFrame, x: str, y: str) -> None:
        """Buffer a W&B line plot of column `y` of `frame` against column `x`."""
        import wandb

        self.log({name: wandb.plot.line(wandb.Table(dataframe=frame), x, y, title=name)})

    def flush(self) -> None:
        """Send the buffered values to the logger, in step order."""
        if self.logger is None or not self._pending:
            return
        for step in sorted(self._pending):
            if self._run is not None:  # else each offline attempt would count W&B's steps from 0
                self._run.log({}, step=max(step, self._run.step), commit=False)
            self._log_metrics(self._pending.pop(step), step)
        self.logger.save()

    def finish_run(self, metrics: Mapping[str, float], artifact_type: str, *files: Path) -> None:
        """Flush; in W&B, also log `metrics` as the summary and existing `files` as an artifact."""
        self.flush()
        if self._run is None:
            return
        import wandb

        self._run.summary.update(dict(metrics))
        artifact = wandb.Artifact(f"{artifact_type}-{self._run.id}", type=artifact_type)
        for file in filter(Path.is_file, files):
            artifact.add_file(str(file))
        self._run.log_artifact(artifact)

    def _is_logger_subclass(self, base_class: type) -> bool:
        logger_class = self._logger_factory and self._logger_factory.func
        return inspect.isclass(logger_class) and issubclass(logger_class, base_class)

    def _start_generic_logger(
        self, logger_factory: partial[Logger], settings: Mapping[str, object], run_id: str
    ) -> Logger:
        defaults = {"save_dir": str(self.output_directory)}
        if not self._is_logger_subclass(
            CSVLogger
        ):  # which would truncate a previous attempt's files
            defaults["version"] = run_id
        accepted_names = (
            inspect.signature(logger_factory.func).parameters.keys()
            - logger_factory.keywords.keys()
        )
        try:
            logger = logger_factory(
                **{name: value for name, value in defaults.items() if name in accepted_names}
            )
            logger.log_hyperparams(dict(settings))
        except (ImportError, TypeError, ValueError) as error:
            raise InputError(
                f"The logger cannot start in {self.output_directory}: {error}"
            ) from error
        return logger

    def _start_wandb(
        self, arguments: Mapping[str, Any], settings: Mapping[str, object], previous_id: str | None
    ) -> "Run":
        """Start a separate run: WandbLogger would share one among the jobs of a sweep."""
        import wandb

        options = {
            k: v for k, v in arguments.items() if k not in _LOGGER_ONLY_ARGUMENTS and v is not None
        }
        defaults = {
            "name": options.pop("run_name", "/".join(self.output_directory.parts[-2:])),
            "id": options.pop("version", previous_id or _generate_run_id()),
            "dir": options.pop("save_dir", self.output_directory),
            "mode": "offline" if options.pop("offline", False) else None,
            "resume": "allow",  # offline too, so that `wandb sync` joins the attempts
            "job_type": self.stage,
            "config": dict(settings),
            "reinit": "create_new",
            "settings": wandb.Settings(quiet=True),
        }
        try:
            run = wandb.init(**defaults | options)
        except (wandb.Error, TypeError) as error:
            if previous_id is None or isinstance(error, TypeError | wandb.errors.UsageError):
                self.disable()
                remedy = "Run `wandb login`, or add logger.offline=true."
                remedy = "Check the logger's settings." if isinstance(error, TypeError) else remedy
                raise InputError(f"W&B did not start: {error} {remedy}") from error
            # W&B permanently rejects the id of a deleted run, sometimes with a timeout.
            run = self._start_wandb(arguments, settings, None)
            log.warning(
                "W&B could not resume run %s (%s). The new run is %s.", previous_id, error, run.id
            )
        run.define_metric("*", step_metric=_STEP_KEY, step_sync=True)
        return run


def _generate_run_id() -> str:
    return uuid.uuid4().hex[:12]
