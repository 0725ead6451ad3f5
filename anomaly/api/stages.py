"""Running a stage from Python."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PosixPath

from anomaly.config.keywords import to_overrides
from anomaly.config.request import compose_request
from anomaly.io.files import to_absolute_path
from anomaly.pipeline.run import Run
from anomaly.stages.job import run_job
from anomaly.storage.run_record import read_record


class RunPath(PosixPath):
    """A path that a notebook displays as the best candidates, if it holds a detection."""

    def _repr_html_(self) -> str | None:
        record = read_record(self) if self.is_dir() else None
        if record is None or record.stage != "detect" or record.settings.get("config_dirs"):
            return None  # a run directory never causes an import of custom classes
        from anomaly.report.notebook import render_run_html  # slow to import

        return render_run_html(Run(self))


def run_stage(stage: str, settings: Iterable[str | Mapping[str, object]]) -> RunPath:
    """Run `stage` with the overrides and dictionaries `settings`, and return its directory."""
    request = compose_request(stage, to_overrides(settings))
    with _log_to_stderr():
        run_job(request)
    return RunPath(to_absolute_path(request.config.get("output_dir") or request.config["run"]))


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Print the log messages that a command would, unless the program has configured logging."""
    logger, handler = logging.getLogger("anomaly"), logging.StreamHandler()
    level = logger.level
    if not logger.hasHandlers():
        logger.addHandler(handler)
        logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
