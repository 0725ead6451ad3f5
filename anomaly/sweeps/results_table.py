"""The results table of a sweep, `sweep.csv`, and its plot."""

import math
from pathlib import Path

import pandas as pd
from filelock import FileLock
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from anomaly.io.files import escape_undecodable_nested
from anomaly.io.manifest import Manifest
from anomaly.io.tables import write_csv
from anomaly.sweeps.sweep_directory import (
    PLOT_FILE,
    TABLE_FILE,
    read_jobs,
    read_sweep,
    select_metric,
)

_MAX_PANEL_COLUMNS = 3


def write_results_table(directory: Path) -> tuple[pd.DataFrame, str | None]:
    """Write `sweep.csv`, with one row per started job, and `sweep.png` to `directory`.

    Returns:
        The table and the name of the plotted metric, which is None if no job has a value for it.
    """
    manifest = Manifest(directory)
    with FileLock(directory / ".table.lock"):
        sweep, jobs = read_sweep(directory), escape_undecodable_nested(read_jobs(directory))
        parameters = pd.DataFrame([job["parameters"] for job in jobs], dtype=object)
        metrics = pd.DataFrame([job["metrics"] for job in jobs]).convert_dtypes()
        job_table = pd.DataFrame(jobs)
        table = pd.concat(
            [job_table[["job"]], parameters, metrics, job_table[["error", "folder"]]], axis=1
        )
        with manifest.write_file(TABLE_FILE, "sweep") as temporary_path:
            write_csv(table, temporary_path)
        metric = select_metric(sweep, metrics.columns)
        if metric not in metrics or metrics[metric].isna().all():
            return table, None
        plotted_parameters = parameters if len(parameters.columns) else job_table[["job"]]
        with manifest.write_file(PLOT_FILE, "sweep") as temporary_path:
            _plot_results(plotted_parameters, metrics[metric].astype(float)).savefig(
                temporary_path, dpi=120
            )
        return table, metric


def _plot_results(parameters: pd.DataFrame, metric: pd.Series) -> Figure:
    """Plot `metric` against each column of `parameters`, in one panel per column."""
    panel_count = len(parameters.columns)
    column_count = min(panel_count, _MAX_PANEL_COLUMNS)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure((1 + 4 * column_count, 3.4 * row_count), layout="constrained")
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    for axes, name in zip(panels, parameters, strict=False):
        _plot_parameter(axes, parameters[metric.notna()], metric, name)
    for axes in panels[panel_count:]:
        axes.remove()
    for axes in panels[::column_count]:
        axes.set_ylabel(str(metric.name))
    return figure


def _plot_parameter(axes: Axes, parameters: pd.DataFrame, metric: pd.Series, name: str) -> None:
    """Plot `metric` against `name`, joining the jobs that differ only in that parameter."""
    parameters = parameters[parameters[name].notna()]
    x = pd.to_numeric(parameters[name].map(str), errors="coerce")
    if x.isna().any():
        x = parameters[name].map(lambda value: _format_label(value)[-24:])
        axes.tick_params("x", labelrotation=20)
    elif len(x) and x.min() > 0 and x.max() >= 20 * x.min():
        axes.set_xscale("log")
    other_parameters = parameters.drop(columns=name).dropna(axis=1, how="all")
    other_parameters = other_parameters.loc[:, other_parameters.map(str).nunique() > 1]
    labels = [
        ", ".join(
            f"{key.split('.')[-1]}={_format_label(value)}" for key, value in row.dropna().items()
        )
        for _, row in other_parameters.iterrows()
    ]
    lines = x.sort_values().groupby(pd.Series(labels, other_parameters.index, object), sort=False)
    has_legend = 1 < len(lines) <= 10 and len(lines) < len(x)
    for label, line in lines:
        style = {"label": label} if has_legend else {"color": "C0", "alpha": 0.7, "linewidth": 0.6}
        axes.plot(line, metric[line.index], "o-", markersize=4, **style)
    if has_legend:
        axes.legend(fontsize="x-small")
    axes.set_xlabel(name)
    axes.grid(alpha=0.3)


def _format_label(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value).replace("$", r"\$")
