"""Construction of a sweep's parameter grid, in the form that Hydra's sweepers accept."""

import itertools
import math
from collections.abc import Mapping, Sequence

from hydra.core.override_parser.types import Override, ValueType

from anomaly.config.overrides import parse_overrides, repair_overrides
from anomaly.config.request import load_default_config
from anomaly.errors import InputError

Grid = dict[str, Override]
MAX_JOBS = 10_000
THRESHOLD_KEYS = tuple(f"detector.{key}" for key in ("q", "eps", "M", "count", "threshold"))


def merge_parameters(
    experiment_params: Mapping[str, object], overrides: Sequence[str], config_dirs: Sequence[str]
) -> Grid:
    """Merge an experiment's `hydra.sweeper.params` with the command-line `overrides`.

    The command line takes precedence. `config_dirs` locates user-defined detector configs.
    """
    experiment_overrides = repair_overrides(
        [f"{key}={value}" for key, value in experiment_params.items()]
    )
    grid = {
        override.key_or_group: override
        for override in parse_overrides([*experiment_overrides, *overrides])
    }
    overridden_keys = {override.key_or_group for override in parse_overrides(overrides)}
    if overridden_keys & set(THRESHOLD_KEYS):  # a command-line threshold replaces the experiment's
        grid = {
            key: value
            for key, value in grid.items()
            if key in overridden_keys or key != "detector.count"
        }
    if "detector" in grid:
        # Drop the experiment's parameters for detectors that are not selected.
        detector_keys = {
            key
            for name in _list_values(grid["detector"])
            for key in _get_detector_keys(name, config_dirs)
        }
        unused_keys = {
            override.key_or_group for override in parse_overrides(experiment_overrides)
        } - detector_keys
        unused_keys -= overridden_keys
        grid = {
            k: v for k, v in grid.items() if not (k in unused_keys and k.startswith("detector."))
        }
    return grid


def get_swept_keys(grid: Grid) -> list[str]:
    """Return the keys of `grid` that have several values."""
    return [key for key, override in grid.items() if override.is_sweep_override()]


def build_sweeper_arguments(
    grid: Grid, config_dirs: Sequence[str], *, exhaustive: bool
) -> list[str]:
    """Return the sweeper's overrides, in which each detector sweeps only its own settings.

    Hydra would cross every setting with every detector, so the valid points are enumerated.

    Args:
        grid: The result of `merge_parameters`.
        config_dirs: The user's config directories.
        exhaustive: Whether the sweeper runs every point, unlike Optuna.

    Raises:
        InputError: If no detector has a swept setting, or the points cannot be enumerated.
    """
    lines = {key: str(override.input_line) for key, override in grid.items()}
    if "detector" not in get_swept_keys(grid):
        return list(lines.values())
    requested_keys = [key for key in grid if key.startswith("detector.")]
    names = _list_values(grid["detector"])
    keys_by_detector = {
        name: [key for key in requested_keys if key in _get_detector_keys(name, config_dirs)]
        for name in names
    }
    for key in set(requested_keys).difference(*keys_by_detector.values()):
        raise InputError(f"None of detector={','.join(names)} has a setting {key}.")
    if all(keys == requested_keys for keys in keys_by_detector.values()):
        return list(lines.values())
    if not exhaustive:
        raise InputError(
            "These detectors have different settings: let Optuna search one at a time."
        )
    validate_job_count(
        sum(count_jobs([lines[key] for key in keys]) for keys in keys_by_detector.values())
    )
    points = []
    for name, keys in keys_by_detector.items():
        choices = (
            [f"{key.partition('.')[2]}:{v}" for v in _list_values(grid[key])] for key in keys
        )
        points += [",".join([f"name:{name}", *point]) for point in itertools.product(*choices)]
    other_lines = [line for key, line in lines.items() if key not in ("detector", *requested_keys)]
    return [*other_lines, "detector=auto", "++detector=" + ",".join(f"{{{p}}}" for p in points)]


def count_jobs(arguments: Sequence[str]) -> int:
    """Return the number of jobs, counting at most `MAX_JOBS + 1` values for each parameter."""
    swept = [o for o in parse_overrides(arguments) if o.is_choice_sweep() or o.is_range_sweep()]
    iterators = [o.sweep_iterator() for o in swept if o.value_type != ValueType.GLOB_CHOICE_SWEEP]
    return math.prod(len(list(itertools.islice(values, MAX_JOBS + 1))) for values in iterators)


def validate_job_count(job_count: int) -> None:
    """Raise `InputError` if `job_count` exceeds `MAX_JOBS`."""
    if job_count > MAX_JOBS:
        raise InputError(
            f"The sweep has over {MAX_JOBS:,} jobs. Use a coarser grid, or hydra/sweeper=optuna."
        )


def get_first_job_overrides(arguments: list[str]) -> list[str]:
    """Return the overrides of the sweep's first job, omitting continuous intervals."""
    overrides = parse_overrides(arguments)
    discrete = (override for override in overrides if not override.is_interval_sweep())
    return [f"{override.get_key_element()}={_list_values(override)[0]}" for override in discrete]


def _get_detector_keys(name: str, config_dirs: Sequence[str]) -> set[str]:
    return {f"detector.{key}" for key in load_default_config("detector", name, config_dirs)}


def _list_values(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if not override.is_discrete_sweep():
        raise InputError(f"{override.input_line}: an interval needs hydra/sweeper=optuna.")
    return list(override.sweep_string_iterator())
