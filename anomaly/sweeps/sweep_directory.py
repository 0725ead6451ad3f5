"""A sweep's directory: `sweep.json` identifies the sweep, and `.jobs/` has one record per job.

The results table is built from these files, so it works with any launcher and survives its exit.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from anomaly.errors import InputError
from anomaly.io.files import RUN_RECORD_FILE, write_text
from anomaly.io.manifest import Manifest
from anomaly.storage.output_directory import lock_directory
from anomaly.sweeps.grid import THRESHOLD_KEYS

FORMAT = 2
SWEEP_FILE, JOBS_DIRECTORY, TABLE_FILE, PLOT_FILE = "sweep.json", ".jobs", "sweep.csv", "sweep.png"
_HYDRA_FILES = ("multirun.yaml", "optimization_results.yaml")  # Hydra overwrites these
JobRecord = dict[str, Any]


class SweepRecord(BaseModel):
    """The schema of `sweep.json`.

    Attributes:
        format: The version of the file's format.
        key: A digest of the overrides that identify the sweep.
        swept: The names of the settings that vary.
        metric: The metric that the user selected, if any.
        minimise: Whether a lower value of the metric is better.
        optimised: Whether an optimiser chooses the jobs, instead of a grid.
        group: The jobs' group name in W&B.
    """

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)

    format: int = FORMAT
    key: str
    swept: list[str]
    metric: str | None
    minimise: bool
    optimised: bool
    group: str


def read_sweep(directory: Path) -> SweepRecord:
    """Read the `sweep.json` in `directory`.

    Raises:
        InputError: If the file is not valid JSON or does not match the schema.
    """
    try:
        return SweepRecord.model_validate(_read_json(directory / SWEEP_FILE))
    except ValidationError as error:
        raise InputError(
            f"{directory / SWEEP_FILE} is not a valid sweep record. Choose another output_dir."
        ) from error


def select_metric(sweep: SweepRecord, names: Iterable[str]) -> str | None:
    """Return the sweep's `metric`, or else the most suitable of the metric `names`.

    That is the first, except that thresholds do not change the ranking and are compared by F1 or
    the Matthews correlation, and loss weights are compared by the unweighted `val_l2`.
    """
    names = list(names)
    if set(THRESHOLD_KEYS).intersection(sweep.swept):
        names.sort(key=lambda name: not name.endswith(("_f1", "_matthews")))
    if any(key.startswith("model.") and key.endswith("_weight") for key in sweep.swept):
        names.sort(key=lambda name: name != "val_l2")  # the weights rescale val_loss
    return sweep.metric or next(iter(names), None)


def read_jobs(directory: Path) -> list[JobRecord]:
    """Return the record of each started job, sorted by job number.

    Its keys are `job` (the number), `folder`, `parameters`, `metrics` and `error`.
    """
    return sorted(
        map(_read_json, (directory / JOBS_DIRECTORY).glob("[0-9]*.json")),
        key=lambda job: job["job"],
    )


def write_job(directory: Path, job: JobRecord, *, replace: bool = True) -> None:
    """Write the record `job`. Without `replace`, an existing record is kept."""
    path = directory / JOBS_DIRECTORY / f"{job['job']}.json"
    if replace or not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_text(path, json.dumps(job, indent=2) + "\n")


@contextmanager
def claim_sweep(directory: Path, sweep: SweepRecord, *, overwrite: bool) -> Iterator[None]:
    """Lock `directory` and write `sweep.json`. The same sweep may reuse it to finish its jobs.

    Raises:
        InputError: If it holds the results of another sweep and `overwrite` is false.
    """
    with lock_directory(directory):
        manifest = Manifest(directory)
        previous = read_sweep(directory) if (directory / SWEEP_FILE).exists() else None
        is_different_sweep = previous is None or previous.key != sweep.key
        if previous and previous.format == 1:
            # Its key cannot be recomputed, but each job still guards its own directory.
            is_different_sweep = previous.swept != sweep.swept
            if not manifest.path.exists():
                names = [name for name in (TABLE_FILE, PLOT_FILE) if (directory / name).is_file()]
                manifest.record_files(names, "sweep", verified=False)
        if is_different_sweep and not overwrite and _has_results(directory):
            raise InputError(
                f"{directory} holds the results of another run or sweep. "
                "Choose another output_dir, or add overwrite=true."
            )
        manifest.validate_replaceable([TABLE_FILE, PLOT_FILE])
        if is_different_sweep:
            manifest.remove_files(manifest.list_files("sweep"))
            for job in read_jobs(directory):
                (directory / JOBS_DIRECTORY / f"{job['job']}.json").unlink()
        elif previous:
            sweep = sweep.model_copy(update={"group": previous.group})
        write_text(directory / SWEEP_FILE, json.dumps(sweep.model_dump(), indent=2) + "\n")
        manifest.remove_or_back_up(_HYDRA_FILES)
        try:
            yield
        finally:
            manifest.record_files(
                [name for name in _HYDRA_FILES if (directory / name).is_file()], "hydra"
            )


def _has_results(directory: Path) -> bool:
    """Return whether any job has left a run or metrics. Rejected jobs leave neither."""
    return any(directory.rglob(RUN_RECORD_FILE)) or any(
        job["metrics"] for job in read_jobs(directory)
    )


def _read_json(path: Path) -> JobRecord:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{path} is damaged or is not a sweep record. Choose another output_dir."
        ) from error
