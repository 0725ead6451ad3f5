"""Workarounds that depend on Lightning's internals."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.types import LRSchedulerConfig


def get_start_method(strategy: DDPStrategy) -> str:
    """Return the `start_method` argument of `strategy`, which has no public accessor.

    Any method but "popen" starts new processes even within ranks that are already running.
    """
    return strategy._start_method


def redirect_logged_metrics(
    logger: Logger, receiver: Callable[[Mapping[str, Any], int | None], None]
) -> None:
    """Replace `logger.log_metrics` with `receiver`.

    Lightning has no hook between the trainer and its loggers, and a wrapper would hide the logger's
    class from callbacks that check it.
    """
    logger.log_metrics = receiver  # type: ignore[method-assign, assignment]


def disable_automatic_stepping(config: LRSchedulerConfig) -> None:
    """Stop the trainer from stepping the scheduler in `config`. It still saves its state.

    The trainer steps a plateau scheduler after the epoch's checkpoint is written, so a resumed run
    would lose one update.
    """
    config.frequency = sys.maxsize
