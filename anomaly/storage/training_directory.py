"""A training's output directory: decides whether the training is finished, resumes or restarts."""

import math
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anomaly.config.build import compute_plugin_code_digest
from anomaly.config.nodes import flatten_config
from anomaly.config.settings import DETECTION_SUBDIRECTORY, TrainSettings
from anomaly.data import SampleData
from anomaly.distributed.devices import Devices
from anomaly.distributed.launcher import is_rank_zero
from anomaly.errors import InputError
from anomaly.io.cache import compute_digest
from anomaly.storage.checkpoint import PREVIOUS_BEST_TEMPLATE, Checkpoint, load_checkpoint
from anomaly.storage.input_digests import compute_input_digest
from anomaly.storage.output_directory import OutputDirectory, OutputDirectoryConflictError
from anomaly.storage.run_record import LENGTH_KEYS, RunRecord, read_record
from anomaly.training.checkpoint_io import BEST_CHECKPOINT, LAST_CHECKPOINT
from anomaly.training.lr_finder import CURVE_FILE

# These are not inherited, so they may differ when `ckpt_path` is the directory's own checkpoint.
_UNINHERITED_PREFIXES = (
    "callbacks.",
    "find_lr",
    "the checkpoint",
    "the code",
    "the number of ranks",
)


class TrainingDirectory(OutputDirectory):
    """Compares a training with the one in its output directory, and records its progress.

    Every rank constructs it before rank 0 changes any file.

    Args:
        checkpoint: The checkpoint that `ckpt_path` names, if any.

    Raises:
        InputError: If the training cannot start from `checkpoint`.
    """

    def __init__(
        self,
        settings: TrainSettings,
        data: SampleData,
        devices: Devices,
        checkpoint: Checkpoint | None,
    ) -> None:
        super().__init__(Path(settings.output_dir))
        self.settings, self._initial_checkpoint, self._previous = (
            settings,
            checkpoint,
            read_record(self.path),
        )
        in_place = checkpoint is not None and checkpoint.path.resolve().is_relative_to(
            self.path.resolve()
        )
        self.record = RunRecord.from_settings(
            settings,
            devices.precision,
            data_content=compute_input_digest(data),
            checkpoint_identity=checkpoint.identity if checkpoint else None,
            plugin_code=compute_plugin_code_digest(settings.data, settings.model),
            ranks=devices.world_size,
        )
        self._differences = self.find_differences(self.record)
        if in_place and self._previous:
            self._differences = [
                k for k in self._differences if not k.startswith(_UNINHERITED_PREFIXES)
            ]
            self.record = self.record.replace(
                checkpoint_identity=self._previous.checkpoint_identity
            )
        can_resume = not self._differences and self._has_file(LAST_CHECKPOINT)
        self._last_checkpoint = load_checkpoint(self.path / LAST_CHECKPOINT) if can_resume else None
        if not self._differences:
            self._differences = (
                self._find_legacy_data_change(data) + self._find_invalid_training_limits()
            )
        if checkpoint:
            self._validate_initial_checkpoint(checkpoint, in_place=in_place)
        if self._previous:
            new_key = compute_digest(self.record.key, self._previous.key)
            self.record = self.record.replace(
                key=new_key if self._differences else self._previous.key
            )
        self._started_record: RunRecord | None = None

    @property
    def finished_metrics(self) -> dict[str, float] | None:
        """The best epoch's metrics, if the directory holds this same training, finished."""
        previous = self._previous
        if (
            not previous
            or self._differences
            or not previous.finished
            or not self._has_file(BEST_CHECKPOINT)
        ):
            return None
        return None if self._find_changed_limits() else previous.metrics

    @property
    def resume_path(self) -> Path | None:
        """The checkpoint from which Lightning restores the training state, if any."""
        if self._last_checkpoint and self._previous and not self._differences:
            return self._last_checkpoint.path
        return (
            self._initial_checkpoint.path
            if self._initial_checkpoint and self._initial_checkpoint.stored.resumable
            else None
        )

    @property
    def previous_best_path(self) -> Path | None:
        """The best.ckpt beside `ckpt_path`, if it holds the best weights up to that checkpoint."""
        best_path = self._initial_checkpoint and self._initial_checkpoint.path.with_name(
            Path(BEST_CHECKPOINT).name
        )
        best = load_checkpoint(best_path) if best_path and best_path.is_file() else None
        if best and self._initial_checkpoint and best.steps <= self._initial_checkpoint.steps:
            best_settings, initial_settings = (
                c.stored.sections["model"] for c in (best, self._initial_checkpoint)
            )
            return (
                best.path
                if best_settings == initial_settings
                and best.data_state == self._initial_checkpoint.data_state
                else None
            )
        return None

    def validate_can_train(self) -> None:
        """Raise `InputError` if training would replace another run or a user's file."""
        try:
            self.validate_available(self._differences, [], overwrite=self.settings.overwrite)
        except OutputDirectoryConflictError as error:
            if not self._has_file(LAST_CHECKPOINT):
                raise
            override = shlex.quote(f"ckpt_path={self.path / LAST_CHECKPOINT}")
            raise OutputDirectoryConflictError(
                f"{error} To resume it instead, give {override}."
            ) from error
        if not self._list_untracked_files():
            is_restart = self._differences or self.resume_path is None
            names = [BEST_CHECKPOINT, LAST_CHECKPOINT] + [CURVE_FILE] * bool(
                is_restart and self.settings.find_lr
            )
            self.manifest.validate_replaceable(names)

    @contextmanager
    def claim_directory(self) -> Iterator[dict[str, float]]:
        """Lock the directory on rank 0, and yield a dictionary for the metrics to record."""
        metrics: dict[str, float] = {}
        if not is_rank_zero():
            yield metrics
            return
        with self.acquire_lock():
            if read_record(self.path) != self._previous:
                raise InputError(f"Another job has just written {self.path}. Run this one again.")
            self.record = self.record.replace(first_log=self._get_next_log_version())
            yield metrics
            if not (self.path / BEST_CHECKPOINT).exists() and not self.settings.is_trial:
                raise InputError(
                    f"No step was left to train, and {self.path / BEST_CHECKPOINT} does not exist. "
                    "Check the trainer's limits, or choose another output_dir."
                )
            self.begin_training()
            assert self._started_record is not None
            self.mark_finished(self._started_record.replace(metrics=metrics))

    def begin_training(self, *_: object) -> None:
        """Mark the run as started. Call this only once Lightning has accepted every setting."""
        if self._started_record or not is_rank_zero():
            return
        restart = bool(self._differences) or self._last_checkpoint is None
        if (
            self._last_checkpoint
            and not restart
            and self._previous
            and self._previous.finished
            and self._has_file(BEST_CHECKPOINT)
        ):
            name = str(
                Path(BEST_CHECKPOINT).with_name(
                    PREVIOUS_BEST_TEMPLATE.format(self._last_checkpoint.steps)
                )
            )
            with self.manifest.write_file(name, "training") as copy_path:  # for old detections
                shutil.copyfile(self.path / BEST_CHECKPOINT, copy_path)
        detection_directory = OutputDirectory(self.path / DETECTION_SUBDIRECTORY)
        if (
            detection_record := read_record(detection_directory.path)
        ) and detection_record.settings.get("judges_training"):
            with detection_directory.acquire_lock():
                detection_directory.mark_started(
                    detection_record.replace(finished=False), restart=True
                )
        self._started_record = self.mark_started(self.record, restart=restart)

    def _validate_initial_checkpoint(self, checkpoint: Checkpoint, *, in_place: bool) -> None:
        if in_place and (
            self._differences
            or not self._last_checkpoint
            or not checkpoint.path.samefile(self._last_checkpoint.path)
        ):
            reason = (
                f", and differs in {', '.join(self._differences[:3])}" if self._differences else ""
            )
            raise InputError(f"{self.path} holds ckpt_path{reason}. Choose another output_dir.")
        reached = (
            self._find_exceeded_limits(checkpoint, inclusive=True)
            if checkpoint.stored.resumable
            else []
        )
        if reached and not in_place:
            raise InputError(
                f"{checkpoint.path} has {checkpoint.epochs} epochs and "
                f"{checkpoint.steps} steps already. Raise {reached[0]}."
            )

    def _has_file(self, name: str) -> bool:
        """Return whether a training wrote the file `name` in this directory."""
        return name in (
            *self.manifest.list_files(),
            *self._list_untracked_files().get("training", ()),
        )

    def _get_next_log_version(self) -> int:
        versions = [path.name.removeprefix("version_") for path in self.path.glob("logs/version_*")]
        return 1 + max(map(int, filter(str.isdigit, versions)), default=-1)

    def _find_changed_limits(self) -> list[str]:
        current = self.record.settings["trainer"]
        recorded = self._previous.settings["trainer"] if self._previous else current
        return [f"trainer.{key}" for key in LENGTH_KEYS if recorded.get(key) != current.get(key)]

    def _find_invalid_training_limits(self) -> list[str]:
        """Return the limits that `last.ckpt` exceeds, or without it all changed limits."""
        if self._last_checkpoint is None:
            return self._find_changed_limits()
        return self._find_exceeded_limits(self._last_checkpoint, inclusive=False)

    def _find_exceeded_limits(self, checkpoint: Checkpoint, *, inclusive: bool) -> list[str]:
        """Return the limits that `checkpoint` exceeds, or with `inclusive` has reached."""
        trainer = self.settings.trainer
        limits = {"max_epochs": trainer.max_epochs, "max_steps": trainer.arguments.get("max_steps")}
        progress = {
            "max_epochs": checkpoint.epochs + inclusive,
            "max_steps": checkpoint.steps + inclusive,
        }
        return [
            f"trainer.{k}" for k, n in limits.items() if isinstance(n, int) and 0 < n < progress[k]
        ]

    def _find_legacy_data_change(self, data: SampleData) -> list[str]:
        """Compare data statistics with those of a format 1 checkpoint, which lacks a digest."""
        if not self._last_checkpoint or not self._previous or self._previous.format != 1:
            return []
        recorded, current = (
            flatten_config(self._last_checkpoint.data_state),
            flatten_config(data.trained_state()),
        )
        float_keys = [
            k
            for k in recorded
            if isinstance(recorded[k], float) and isinstance(current.get(k), float)
        ]
        is_same = all(
            math.isclose(recorded[k], current[k], rel_tol=1e-3, abs_tol=1e-12) for k in float_keys
        )
        return [] if is_same else ["the data"]
