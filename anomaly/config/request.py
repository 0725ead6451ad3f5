"""A job's request: Hydra's composed config, and the keys that the command line overrode."""

import argparse
import copy
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, Self, cast

import hydra
from hydra.conf import HydraConf
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from anomaly.config.nodes import ConfigNode
from anomaly.config.overrides import (
    CONFIG_DIRECTORY,
    get_overridden_keys,
    quote_value,
    repair_overrides,
    translate_hydra_errors,
)
from anomaly.errors import InputError
from anomaly.io.cache import compute_digest
from anomaly.io.files import to_absolute_path


@dataclass(frozen=True)
class Request:
    """The input of one job, before a checkpoint is read or any setting is validated.

    Attributes:
        stage: The command's name, such as "train".
        config: The composed config, with interpolations resolved.
        overridden_keys: The dotted keys and config groups that the command line set.
        config_dirs: The user's config directories.
    """

    stage: str
    config: ConfigNode
    overridden_keys: frozenset[str]
    config_dirs: tuple[str, ...] = ()

    @classmethod
    def from_hydra(cls, config: DictConfig, hydra_config: HydraConf) -> Self:
        """Create the request from a composed `config` and its `hydra` node."""
        stage, overrides = (
            hydra_config.job.name,
            to_unresolved_container(hydra_config.overrides.task),
        )
        if "output_dir" in config:  # resolved first, as other settings may interpolate it
            if hydra_config.mode == RunMode.MULTIRUN:
                config.output_dir = hydra_config.runtime.get("output_dir", ".")  # type: ignore[attr-defined]
            elif hydra_config.run.dir != ".":
                config.output_dir = hydra_config.run.dir
            config.output_dir = config.output_dir or get_default_output_dir(stage, overrides)
        job_config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        values = _to_resolved_container(job_config)
        for group in ("data", "model", "detector"):
            if "_target_" in values.get(group, {}) and group in hydra_config.runtime.choices:
                values[group].setdefault("name", hydra_config.runtime.choices[group])
        return cls(stage, values, get_overridden_keys(overrides), get_config_dirs(hydra_config))

    def is_overridden(self, key: str) -> bool:
        """Return whether the command line set `key` or a key nested in it."""
        return any(
            overridden == key or overridden.startswith(f"{key}.")
            for overridden in self.overridden_keys
        )


def compose_request(stage: str, arguments: Sequence[str]) -> Request:
    """Compose the request of one job outside `hydra.main`.

    Args:
        stage: The command's name, which is also that of its primary config.
        arguments: Command-line overrides and `--config-dir` flags.

    Raises:
        InputError: If an override is invalid, or requests a sweep or a launcher.
    """
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--config-dir", "-cd", action="append", default=[])
    options, raw_overrides = parser.parse_known_args(arguments)
    overrides = repair_overrides(raw_overrides)
    with translate_hydra_errors(overrides):
        config = _compose_config(
            stage, overrides, [str(to_absolute_path(d)) for d in options.config_dir]
        )
    launcher = config.hydra.runtime.choices["hydra/launcher"]
    if config.hydra.mode == RunMode.MULTIRUN or launcher != "basic":
        raise InputError(f"Sweeps and launchers need the command line: python {stage}.py -m …")
    return Request.from_hydra(config, config.hydra)


def get_config_dirs(hydra_config: HydraConf) -> tuple[str, ...]:
    """Return the directories that `--config-dir` or `hydra.searchpath` added."""
    sources = hydra_config.runtime.config_sources
    return tuple(s.path for s in sources if s.schema == "file" and "command-line" in s.provider)


def load_default_config(group: str, name: str, config_dirs: Sequence[str] = ()) -> ConfigNode:
    """Return a copy of the config that `group=name` selects, without experiment or overrides.

    Raises:
        UnknownConfigError: If neither `conf/` nor `config_dirs` contains it.
    """
    files = [file for directory in config_dirs for file in Path(directory, group).glob("*.yaml")]
    modified_times = tuple(file.stat().st_mtime_ns for file in files)
    return copy.deepcopy(_compose_default_config(group, name, tuple(config_dirs), modified_times))


class UnknownConfigError(InputError):
    """No built-in or user config has the requested name."""


def get_default_output_dir(stage: str, overrides: Sequence[str]) -> str:
    """Return a directory in `runs/` that is named after the current time.

    Under SLURM it is named after the job id and `overrides`, so that ranks and requeued jobs agree.

    Args:
        stage: The command, such as "train", which starts the directory's name under SLURM.
        overrides: The job's command-line overrides.
    """
    if job_id := os.environ.get("SLURM_JOB_ID"):
        return f"runs/{stage}-{job_id}-{compute_digest(list(overrides))[:6]}"
    return f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"


def to_unresolved_container(node: object) -> Any:
    """Convert an OmegaConf `node` to a list or dictionary, leaving `${...}` unresolved."""
    return OmegaConf.to_container(node, resolve=False)


def _to_resolved_container(config: DictConfig) -> ConfigNode:
    return cast(ConfigNode, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


@cache
def _compose_default_config(
    group: str, name: str, config_dirs: tuple[str, ...], _modified_times: object
) -> ConfigNode:
    """Compose one config. `_modified_times` invalidates the cache when a user's file changes."""
    try:
        if re.fullmatch(r"[\w-]+", str(name)):
            config = _compose_config(None, [f"+{group}='{name}'"], config_dirs)
            return {"name": name} | _to_resolved_container(config[group])
    except MissingConfigException:
        pass
    raise UnknownConfigError(
        f"There is no config {group}={name}. Add its directory with --config-dir."
    )


def _compose_config(
    stage: str | None, overrides: list[str], config_dirs: Sequence[str]
) -> DictConfig:
    directories = ",".join(quote_value(f"file://{directory}") for directory in config_dirs)
    search_path = [f"hydra.searchpath=[{directories}]"] if directories else []
    with _ensure_hydra_initialized():
        return hydra.compose(stage, [*search_path, *overrides], return_hydra_config=True)


@contextmanager
def _ensure_hydra_initialized() -> Iterator[None]:
    if GlobalHydra.instance().is_initialized():
        yield
    else:
        with hydra.initialize_config_dir(CONFIG_DIRECTORY, version_base="1.3"):
            yield
