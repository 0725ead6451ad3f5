"""Setup and teardown of a Hydra multirun."""

import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra import compose
from omegaconf import DictConfig

from anomaly.config.overrides import quote_value
from anomaly.config.request import (
    Request,
    get_config_dirs,
    get_default_output_dir,
    to_unresolved_container,
)
from anomaly.config.settings import is_loss_metric
from anomaly.errors import InputError
from anomaly.io.cache import compute_digest
from anomaly.io.files import to_absolute_path
from anomaly.parallel import get_rank_info
from anomaly.sweeps import grid
from anomaly.sweeps.launchers import (
    get_launcher_kind,
    reconcile_launcher_settings,
    validate_batch_script_settings,
)
from anomaly.sweeps.sweep_directory import TABLE_FILE, SweepRecord, claim_sweep, read_jobs
from anomaly.validation import validate_value
from anomaly.workarounds.hydra import validate_each_override_once

log = logging.getLogger(__name__)

# These settings do not change a sweep's identity, so they are excluded from its key.
_NON_IDENTITY_KEYS = (
    "output_dir",
    "overwrite",
    "cache_dir",
    "workers",
    "background_checkpoints",
    "logger",
    "report",
    "metric",
    "trainer.max_epochs",
)


@contextmanager
def manage_sweep(config: DictConfig) -> Iterator[None]:
    """Prepare `config` for Hydra's sweeper, and lock the sweep's directory within the context.

    On exit, write the results table and its plot.

    Args:
        config: The multirun's config. Its `hydra` node is modified in place.

    Raises:
        InputError: On entry if the sweep is invalid, and on exit if any job failed.
    """
    if get_rank_info():
        raise InputError("Every rank would run the whole sweep. Use hydra/launcher=slurm, no srun.")
    hydra, stage = config.hydra, config.hydra.job.name
    optimised = "direction" in hydra.sweeper
    config_dirs = get_config_dirs(hydra)
    experiment_params = (
        to_unresolved_container(hydra.sweeper.params) if hydra.sweeper.get("params") else {}
    )
    parameters = grid.merge_parameters(
        experiment_params, to_unresolved_container(hydra.overrides.task), config_dirs
    )
    if "output_dir" in grid.get_swept_keys(parameters):
        raise InputError("output_dir cannot be swept: it holds the whole sweep. Give one path.")
    arguments = grid.build_sweeper_arguments(parameters, config_dirs, exhaustive=not optimised)
    grid.validate_job_count(hydra.sweeper.n_trials if optimised else grid.count_jobs(arguments))
    hydra.overrides.task, hydra.sweeper.params = arguments, None
    reconcile_launcher_settings(config, grid.get_swept_keys(parameters))

    minimise = stage == "train" and is_loss_metric(config.get("metric"))
    if optimised:
        if not isinstance(hydra.sweeper.direction, str):  # the plugin's default is an enum
            hydra.sweeper.direction = "minimize" if minimise else "maximize"
        minimise = hydra.sweeper.direction == "minimize"
    ignored_keys = tuple(
        key for key in _NON_IDENTITY_KEYS if key not in grid.get_swept_keys(parameters)
    )
    identity_overrides = [
        line for line in arguments if not line.lstrip("+").startswith(ignored_keys)
    ]
    unique_id = uuid.uuid4().hex[:8]
    # An optimiser samples new jobs each time, so its sweep is never resumed.
    key = unique_id if optimised else compute_digest(stage, sorted(identity_overrides))
    # Jobs on other machines must resolve the same directory.
    requested_directory = config.get("output_dir") if hydra.sweep.dir == "." else hydra.sweep.dir
    directory = to_absolute_path(requested_directory or get_default_output_dir(stage, [key]))
    hydra.sweep.dir = str(directory)
    hydra.overrides.hydra.append(f"hydra.sweep.dir={quote_value(str(directory))}")
    if get_launcher_kind(hydra) == "slurm":
        validate_batch_script_settings(hydra)
        _validate_first_job(stage, arguments)
    sweep = SweepRecord(
        key=key,
        swept=grid.get_swept_keys(parameters),
        metric=validate_value("metric", config.get("metric"), str | None),
        minimise=minimise,
        optimised=optimised,
        group=f"{directory.name}-{unique_id}",
    )
    with (
        claim_sweep(directory, sweep, overwrite=config.get("overwrite", False)),
        validate_each_override_once(),
    ):
        try:
            yield
        except Exception as error:
            _translate_launcher_error(error, directory)
            raise
        finally:
            jobs = read_jobs(directory)
            if jobs:
                _summarise_results(directory, minimise)
    if failed_jobs := [job for job in jobs if job["error"]]:
        raise InputError(
            f"{len(failed_jobs)} of {len(jobs)} jobs failed (see {directory / TABLE_FILE}). "
            f"Job {failed_jobs[0]['job']}: {failed_jobs[0]['error']}"
        )


def _validate_first_job(stage: str, arguments: list[str]) -> None:
    """Detect an invalid setting or checkpoint before the jobs wait in the SLURM queue."""
    from anomaly.stages.job import validate_job

    config = compose(stage, grid.get_first_job_overrides(arguments), return_hydra_config=True)
    validate_job(Request.from_hydra(config, config.hydra))


def _summarise_results(directory: Path, minimise: bool) -> None:
    from anomaly.sweeps.results_table import write_results_table

    table, metric = write_results_table(directory)
    if metric is None:
        return
    log.info("Results table: %s", directory / TABLE_FILE)
    if metric != "flagged":
        best_row = table.loc[table[metric].idxmin() if minimise else table[metric].idxmax()]
        best_directory = os.path.normpath(directory / best_row["folder"])
        log.info("The best %s is %.4g, in %s", metric, best_row[metric], best_directory)


def _translate_launcher_error(error: Exception, directory: Path) -> None:
    from joblib.externals.loky.process_executor import TerminatedWorkerError
    from submitit.core.utils import FailedJobError, UncompletedJobError

    if isinstance(error, TerminatedWorkerError):
        raise InputError(
            "A job was killed, possibly out of memory. Lower hydra.launcher.n_jobs."
        ) from error
    if isinstance(error, FailedJobError) and "sbatch: " in str(error):
        reason = str(error).strip().splitlines()[-1]
        raise InputError(f"{reason}. Check the hydra.launcher settings.") from error
    if isinstance(error, UncompletedJobError):
        raise InputError(
            f"A job was cancelled or killed: see the logs in {directory / '.submitit'}. "
            f"The other jobs continue, and add their rows to {TABLE_FILE}."
        ) from error
