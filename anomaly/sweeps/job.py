"""Execution of one job of a sweep, and recording of its result."""

import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf

from anomaly.config.nodes import ConfigNode, merge_configs
from anomaly.config.request import Request
from anomaly.distributed import slurm
from anomaly.distributed.failures import format_user_error
from anomaly.distributed.launcher import is_rank_zero
from anomaly.errors import InputError
from anomaly.io.files import to_absolute_path
from anomaly.storage.output_directory import OutputDirectoryConflictError
from anomaly.sweeps.launchers import acquire_gpus, get_launcher_kind
from anomaly.sweeps.sweep_directory import (
    JobRecord,
    SweepRecord,
    read_sweep,
    select_metric,
    write_job,
)

log = logging.getLogger(__name__)


def run_sweep_job(hydra: HydraConf, request: Request) -> float:
    """Run one job, and write its record to the sweep's directory.

    Args:
        hydra: The job's `hydra` config.
        request: The job's composed config.

    Returns:
        The value of the sweep's metric. A failed job returns the worst value, so the sweep
        continues.
    """
    sweep_directory, config = Path(hydra.sweep.dir), request.config
    sweep, launcher = read_sweep(sweep_directory), get_launcher_kind(hydra)
    parameters = {key: _get_parameter_value(key, config, hydra) for key in sweep.swept}
    job: JobRecord = {"job": hydra.job.num, "parameters": parameters, "metrics": {}}
    output_directory = to_absolute_path(
        config.get("run") or config.get("output_dir") or sweep_directory
    )
    job |= {
        "folder": os.path.relpath(output_directory, sweep_directory),
        "error": "The job has not finished.",
    }
    if is_rank_zero():
        write_job(sweep_directory, job, replace=False)
    if launcher == "joblib":
        acquire_gpus(sweep_directory, config["trainer"].get("devices", 1))
    from anomaly.stages.job import run_job  # imports torch, so it must follow `acquire_gpus`

    objective = math.inf if sweep.minimise else -math.inf
    try:
        job["metrics"] = run_job(_apply_sweep_defaults(sweep, request))
        if not is_rank_zero():
            return objective
        objective, job["error"] = _get_objective_value(job["metrics"], sweep, objective), None
    except OutputDirectoryConflictError:
        raise  # keep the record of the existing run
    except Exception as error:
        job["error"] = _log_failure(error, hydra.job.num, has_separate_log=launcher == "slurm")
        slurm.set_failure_exit_status()
    write_job(sweep_directory, job)
    if launcher == "slurm":  # the submitting process may have exited
        from anomaly.sweeps.results_table import write_results_table

        write_results_table(sweep_directory)
    return objective


def _apply_sweep_defaults(sweep: SweepRecord, request: Request) -> Request:
    """Enable evaluation and set the sweep's W&B group, where those settings are null."""
    config = merge_configs(request.config)
    if config.get("evaluate", False) is None:
        config["evaluate"] = True
    if (config.get("logger") or {}).get("group", "") is None:
        config["logger"]["group"] = sweep.group
    return replace(request, config=config)


def _log_failure(error: Exception, job_number: int, *, has_separate_log: bool) -> str:
    """Log `error`, and return the text for the table's `error` column."""
    if message := format_user_error(error):
        log.warning("Job %d failed%s", job_number, f": {message}" if has_separate_log else ".")
        return message
    slurm.wait_for_failing_rank()  # another rank may have exited to be requeued
    log.error("Job %d crashed.", job_number, exc_info=error)
    return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"


def _get_objective_value(
    metrics: dict[str, float], sweep: SweepRecord, worst_value: float
) -> float:
    if (name := select_metric(sweep, metrics)) is None:
        return worst_value
    if name not in metrics:
        remedy = f"choose one of {', '.join(metrics)}" if metrics else "the job has no metrics"
        raise InputError(f"metric={name}: {remedy}.")
    if sweep.optimised and not sweep.metric and name == "flagged":
        raise InputError("Optuna has nothing to optimise. Give a mask, catalogue or labels.")
    return float(metrics[name]) if math.isfinite(metrics[name]) else worst_value


def _get_parameter_value(key: str, config: ConfigNode, hydra: HydraConf) -> Any:
    """Return this job's value of the swept `key`, or None if its detector has no such setting."""
    if key in hydra.runtime.choices and hydra.runtime.choices[key] != "auto":
        return hydra.runtime.choices[key]
    value: Any = config
    for segment in key.split("."):
        if not isinstance(value, dict) or segment not in value:
            return None
        value = value[segment]
    value = value.get("name", value) if isinstance(value, dict) else value
    return "null" if value is None else str(value) if isinstance(value, list | dict) else value
