"""Entry points of the commands. They print user errors as one line, without a traceback."""

import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from anomaly.config.overrides import CONFIG_DIRECTORY, repair_overrides, translate_hydra_errors
from anomaly.config.request import Request
from anomaly.distributed import slurm
from anomaly.distributed.failures import format_user_error
from anomaly.distributed.launcher import is_rank_zero
from anomaly.errors import InputError
from anomaly.sweeps.launchers import get_launcher_kind
from anomaly.workarounds.hydra import allow_lazy_argparse_help

# The stages take seconds to import, so each is imported only when it runs.

_command_exit_stack = ExitStack()  # closed when the command exits, even after an error


def train() -> None:
    """Train a model."""
    _run_hydra_command("train", _run_job)


def detect() -> None:
    """Search for anomalies."""
    _run_hydra_command("detect", _run_job)


def evaluate() -> None:
    """Evaluate a finished run."""
    _run_hydra_command("evaluate", _run_job)


def export() -> None:
    """Export the candidates of a finished run."""
    _run_hydra_command("export", _run_export)


def review() -> None:
    """Serve the labelling page for a finished run."""
    _run_hydra_command("review", _run_review)


def compare() -> None:
    """Compare finished runs."""
    from anomaly.stages.compare import run_comparison

    with _exit_on_user_error():
        run_comparison(sys.argv[1:])


def cache() -> None:
    """List or clear the cache."""
    from anomaly.io.cache_command import run_cache_command

    with _exit_on_user_error():
        run_cache_command(sys.argv[1:])


class SweepHook(Callback):
    """Enters `manage_sweep` for the rest of the command: Hydra calls no hook after a failure."""

    def on_multirun_start(self, config: DictConfig, **_: object) -> None:
        from anomaly.sweeps.multirun import manage_sweep

        try:
            _command_exit_stack.enter_context(manage_sweep(config))
        except Exception as error:  # Hydra would log a warning and continue
            message = format_user_error(error)
            sys.exit(f"Error: {message}" if message else traceback.format_exc())


def _run_hydra_command(stage: str, task: Callable[[DictConfig], object]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra re-raise every error
    slurm.install_requeue_handler()
    with _exit_on_user_error(), _command_exit_stack, allow_lazy_argparse_help():
        sys.argv[1:] = _prepare_arguments(sys.argv[1:])
        with translate_hydra_errors(
            [argument for argument in sys.argv[1:] if not _belongs_to_flag(argument)]
        ):
            hydra.main(CONFIG_DIRECTORY, stage, version_base="1.3")(task)()


def _prepare_arguments(arguments: list[str]) -> list[str]:
    """Return the command-line arguments in the form that Hydra's parser accepts."""
    prepared = repair_overrides(arguments)
    launchers = {argument for argument in arguments if argument.startswith("hydra/launcher=")}
    # Hydra ignores a launcher outside a multirun, and resets a mode that a launcher's config sets.
    if launchers - {"hydra/launcher=basic"}:
        prepared.insert(0, "hydra.mode=MULTIRUN")
    # The overrides must be contiguous, with no flag among them.
    return sorted(prepared, key=_belongs_to_flag)


def _belongs_to_flag(argument: str) -> bool:
    """Return whether `argument` is a flag such as `--cfg`, or a flag's value."""
    return argument.startswith("-") or not ("=" in argument or re.match(r"~\w", argument))


def _run_job(config: DictConfig) -> float | None:
    """Run one job. In a sweep, its metric is returned for the sweeper."""
    hydra_config = HydraConfig.get()
    is_sweep = hydra_config.mode == RunMode.MULTIRUN
    with _exit_on_user_error():
        request = Request.from_hydra(config, hydra_config)
        if is_sweep:
            from anomaly.sweeps.job import run_sweep_job

            return run_sweep_job(hydra_config, request)
        if get_launcher_kind(hydra_config) != "basic":
            raise InputError("Without -m the launcher is ignored, and the job runs here. Add -m.")
        from anomaly.stages.job import run_job

        run_job(request)
    return None


def _run_export(config: DictConfig) -> None:
    from anomaly.stages.job import run_job

    with _exit_on_user_error():
        run_job(Request.from_hydra(config, HydraConfig.get()))


def _run_review(config: DictConfig) -> None:
    from anomaly.config.resolve import resolve_review
    from anomaly.review.server import run_review

    with _exit_on_user_error():
        run_review(resolve_review(Request.from_hydra(config, HydraConfig.get())))


@contextmanager
def _exit_on_user_error() -> Iterator[None]:
    """Exit with a one-line message on a user error. ANOMALY_DEBUG=1 restores the traceback."""
    try:
        yield
    except BrokenPipeError:  # as in `--help | head`
        sys.exit(141)
    except Exception as error:
        if (message := format_user_error(error)) is None:
            raise
        if not is_rank_zero():
            slurm.wait_for_failing_rank()
        sys.exit(f"Error: {message}")
    except KeyboardInterrupt:
        sys.exit(130)
