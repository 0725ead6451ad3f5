"""Buffering of logged metrics, so that the loggers stay consistent with the checkpoints."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger

from anomaly.distributed.launcher import is_rank_zero
from anomaly.io.manifest import Manifest
from anomaly.training.tracking import Tracker
from anomaly.workarounds.lightning import redirect_logged_metrics

MetricsRow = tuple[Mapping[str, Any], int]


class History:
    """Buffers metrics until a checkpoint covers their step, so a resumed run logs no step twice.

    The trainer receives ordinary Lightning loggers, whose `log_metrics` is redirected here.

    Args:
        manifest: The manifest of the training's output directory.
        tracker: The owner of the user's logger.
    """

    def __init__(self, manifest: Manifest, tracker: Tracker) -> None:
        self.manifest, self.tracker = manifest, tracker
        self.csv = CSVLogger(manifest.directory, name="logs")
        self._write_csv = self.csv.log_metrics
        self._csv_rows: list[MetricsRow] = []
        self._tracked_rows: list[MetricsRow] = []
        self._saved_steps = self._step = 0
        self._redirect_logger(self.csv, self._csv_rows)

    def get_loggers(self) -> list[Logger]:
        """Return the tracker's logger, if it has started, and the run's CSV logger."""
        if self.tracker.logger is None:
            return [self.csv]
        self._redirect_logger(self.tracker.logger, self._tracked_rows)
        return [self.tracker.logger, self.csv]

    def commit_rows(self, saved_steps: int, *, hold_later_rows: bool = False) -> None:
        """Pass the held rows to the loggers; with `hold_later_rows`, those before `saved_steps`."""
        self._saved_steps = saved_steps
        end_step = saved_steps if hold_later_rows else math.inf
        if rows := _pop_rows_before(self._csv_rows, end_step):
            for row in rows:
                self._write_csv(*row)  # type: ignore[arg-type]
            self.csv.save()
            self.record_log_files()
        if rows := _pop_rows_before(self._tracked_rows, end_step):
            for row in rows:
                self.tracker.log(*row)
            self.tracker.flush()  # also sends the images logged for these steps

    def record_log_files(self) -> None:
        """Add the CSV logger's files to the manifest."""
        names = self.csv.experiment.NAME_METRICS_FILE, self.csv.experiment.NAME_HPARAMS_FILE
        paths = [Path(self.csv.log_dir, name) for name in names]
        self.manifest.record_files(
            [str(p.relative_to(self.manifest.directory)) for p in paths if p.exists()], "logs"
        )

    def _redirect_logger(self, logger: Logger, rows: list[MetricsRow]) -> None:
        def buffer_row(metrics: Mapping[str, Any], step: int | None = None) -> None:
            if not is_rank_zero():
                return
            self._step = self._step if step is None else step
            rows.append((dict(metrics), self._step))
            # An epoch's row is logged after its checkpoint, and the CSV logger is called last.
            if logger is self.csv and self._step < self._saved_steps:
                self.commit_rows(self._saved_steps)

        redirect_logged_metrics(logger, buffer_row)


def _pop_rows_before(rows: list[MetricsRow], end_step: float) -> list[MetricsRow]:
    popped = [row for row in rows if row[1] < end_step]
    rows[:] = [row for row in rows if row[1] >= end_step]
    return popped
