"""`anomaly-compare`: a table of the settings and metrics of finished runs."""

import argparse
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from anomaly.config.nodes import ConfigNode, flatten_config
from anomaly.config.stored import COMPONENT_TYPES, is_argument
from anomaly.errors import InputError
from anomaly.io.files import (
    RUN_RECORD_FILE,
    escape_undecodable,
    escape_undecodable_nested,
    to_absolute_path,
)
from anomaly.io.tables import write_csv
from anomaly.storage.run_record import RunRecord, read_record

log = logging.getLogger(__name__)

_HIDDEN_SETTINGS = (
    "output_dir",
    "overwrite",
    "cache_dir",
    "workers",
    "logger",
    "config_dirs",
    "typed",
)


def run_comparison(arguments: Sequence[str]) -> None:
    """Print the table for the command-line `arguments`, and write it if `--csv` is given.

    Raises:
        InputError: If the `--csv` file exists already.
    """
    parser = argparse.ArgumentParser(
        "anomaly-compare", description="Tabulate finished runs: their metrics, and how they differ."
    )
    parser.add_argument("runs", nargs="+", help="directories of runs or sweeps, or their parents")
    parser.add_argument("--csv", type=Path, help="also write the table to this new file")
    options = parser.parse_args(arguments)
    if options.csv and options.csv.exists():
        raise InputError(f"{options.csv} exists already. Give --csv another name.")
    table = compare_runs(options.runs)
    if options.csv:
        write_csv(table, options.csv)
    formatted = table.set_index("run").map(_format_cell)
    print(
        (formatted.T if len(formatted) < len(formatted.columns) else formatted)
        .rename_axis(None)
        .to_string()
    )


def compare_runs(directories: Sequence[str | Path]) -> pd.DataFrame:
    """Return a row for each finished run under `directories`: differing settings, then metrics.

    The detection that evaluated a training is merged into that training's row.

    Raises:
        InputError: If a directory holds no finished run, or a `metrics.json` is damaged.
    """
    runs = {
        path: record
        for directory in directories
        for path, record in _find_finished_runs(directory).items()
    }
    evaluation_paths = [
        p for p, r in runs.items() if r.settings.get("judges_training") and p.parent in runs
    ]
    training_evaluations = {
        path.parent: _read_metrics(path, runs.pop(path)) for path in evaluation_paths
    }
    settings = pd.DataFrame(
        [escape_undecodable_nested(_flatten_settings(record)) for record in runs.values()],
        dtype=object,
    )
    # A setting that only one stage has is shown only if it varies within that stage.
    varies = settings.map(str).groupby(settings["stage"]).nunique().max() > 1
    varies["stage"] = settings["stage"].nunique() > 1
    metrics = pd.DataFrame(
        [
            _read_metrics(path, record) | training_evaluations.get(path, {})
            for path, record in runs.items()
        ]
    )
    names = pd.DataFrame({"run": [escape_undecodable(os.path.relpath(path)) for path in runs]})
    return pd.concat([names, settings.loc[:, varies], metrics.convert_dtypes()], axis=1)


def _find_finished_runs(directory: str | Path) -> dict[Path, RunRecord]:
    paths = [file.parent for file in to_absolute_path(directory).rglob(RUN_RECORD_FILE)]
    records = {
        path: _read_record_or_warn(path) for path in sorted(paths, key=lambda p: (len(str(p)), p))
    }
    if finished := {path: record for path, record in records.items() if record and record.finished}:
        return finished
    raise InputError(
        f"{directory} holds no finished run. Give directories that train.py or detect.py wrote."
    )


def _read_record_or_warn(directory: Path) -> RunRecord | None:
    try:
        return read_record(directory)
    except InputError as error:
        log.warning("Skipped: %s", error)
        return None


def _flatten_settings(record: RunRecord) -> ConfigNode:
    settings = {key: value for key, value in record.settings.items() if key not in _HIDDEN_SETTINGS}
    names = {group: settings[group]["name"] for group in COMPONENT_TYPES if group in settings}
    for group in names:
        settings[group] = {
            key: value for key, value in settings[group].items() if is_argument(group, key)
        }
    flat = {"stage": record.stage, **names, **flatten_config(settings), **record.classes}
    provided = {key: value for key, value in flat.items() if value not in (None, {})}
    return {
        key: str(value) if isinstance(value, list) else value for key, value in provided.items()
    }


def _read_metrics(directory: Path, record: RunRecord) -> dict[str, float]:
    metrics_path = directory / "metrics.json"
    if record.stage != "detect" or not metrics_path.is_file():
        return record.metrics or {}
    try:
        content = json.loads(metrics_path.read_text(encoding="utf-8"))
        return {**content["headline"], "flagged": content["flagged"]}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{metrics_path} is damaged, or not this program's.") from error


def _format_cell(value: object) -> str:
    return "" if pd.isna(value) else f"{value:.4g}" if isinstance(value, float) else str(value)
