"""Plots of the input pixels, the training curves, the features and the scores."""

from collections.abc import Mapping, Sequence
from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from anomaly.data import BandPixels
from anomaly.report.plots.style import (
    AMBER,
    BLUE,
    GREY,
    LIGHT_GREY,
    RED,
    SMALL_PANEL_WIDTH,
    add_legend_below,
    create_panels,
    draw_histogram,
    set_log_scale,
    spans_decades,
)
from anomaly.samples import FeatureTable

_MAX_BANDS = 9


def plot_band_histograms(bands: Mapping[str, BandPixels], units: Mapping[str, str]) -> list[Axes]:
    """Plot the histogram of each band's pixel values (the sky paper's figures 1 and 3)."""
    panels = []
    for band, pixels in list(bands.items())[:_MAX_BANDS]:
        before, after = Figure((SMALL_PANEL_WIDTH, 3), layout="constrained").subplots(2)
        power = 3 * int(np.log10(np.quantile(np.abs(pixels.unscaled), 0.98) or 1) // 3)
        for axes, values in ((before, pixels.unscaled / 10.0**power), (after, pixels.scaled)):
            edges = np.histogram_bin_edges(np.quantile(values.astype(float), [0.002, 0.98]), 50)
            draw_histogram(axes, values, edges)
            axes.set_yticks([])
            axes.locator_params("x", nbins=3)
            axes.tick_params(labelsize=7.5)
        unit = units.get(band, "map units")
        before.set(title=f"Band {band}", xlabel=f"1e{power} {unit}" if power else unit)
        after.set_xlabel("scaled")
        panels.append(before)
    return panels


def plot_training(log: pd.DataFrame, range_test: pd.DataFrame | None) -> list[Axes]:
    """Plot the losses (the sky paper's figure 5), the learning rate and its range test."""
    panels = create_panels(1 + ("lr" in log) + (range_test is not None))
    loss_axes, range_test_axes = panels[0], panels[-1]
    styles = {"train/loss": ("Training", LIGHT_GREY, ""), "val/loss": ("Validation", BLUE, "o")}
    for column in log.columns.intersection(list(styles)):
        (label, colour, marker), rows = styles[column], log.dropna(subset=column)
        loss_axes.plot(rows["step"], rows[column], color=colour, marker=marker, ms=3, label=label)
    loss_axes.set(xlabel="Step", ylabel="Loss")
    loss_axes.legend()
    if log["train/loss"].min() > 0 and log["train/loss"].max() > 4 * log["train/loss"].min():
        set_log_scale(loss_axes, "y")
    if "lr" in log:
        lr_axes, rows = panels[1], log.dropna(subset="lr")
        lr_axes.plot(rows["step"], rows["lr"], color=BLUE)
        lr_axes.set(xlabel="Step", ylabel="Learning rate", ylim=(0, None))
    if range_test is not None:
        range_test_axes.plot(range_test["lr"], range_test["loss"], color=BLUE)
        range_test_axes.set(xlabel="Learning rate (range test)", ylabel="Loss")
        set_log_scale(range_test_axes, "x")
    return panels


def plot_scores(score: np.ndarray, flagged: np.ndarray, nouns: str) -> list[Axes]:
    """Plot the histogram of `score`, with the `flagged` samples highlighted."""
    [axes] = create_panels()
    edges = _draw_log_histogram(axes, score, "Score", nouns)
    axes.stairs(
        np.histogram(score[flagged], edges)[0], edges, fill=True, color=RED, label="Flagged"
    )
    axes.legend()
    return [axes]


def plot_errors(table: FeatureTable, fit: Mapping[str, float] | None, nouns: str) -> list[Axes]:
    """Plot the distributions of the reconstruction errors (the sky paper's figure 13)."""
    mean, peak, absolute = create_panels(3)
    edges = _draw_log_histogram(mean, table.stats["e_r"], "E_r (scaled units²)", nouns)
    if fit:
        distribution = stats.chi2(fit["degrees_of_freedom"], scale=fit["scale"])
        label = f"χ², {fit['degrees_of_freedom']:.3g} degrees of freedom"
        _draw_expected_counts(mean, edges, len(table) * np.diff(distribution.cdf(edges)), label)
    _draw_log_histogram(peak, table.stats["e_max"], "E_max (scaled units²)", nouns)
    values = table.stats["abs_error"]
    edges = _draw_log_histogram(absolute, values, "Mean absolute error (scaled units)", nouns)
    centre, scale = np.median(values), stats.iqr(values, scale="normal")
    if scale > 0:
        counts = len(table) * np.diff(stats.norm.cdf(edges, centre, scale))
        _draw_expected_counts(absolute, edges, counts, f"Normal, μ = {centre:.2g}, σ = {scale:.2g}")
    return [mean, peak, absolute]


def _draw_log_histogram(axes: Axes, values: np.ndarray, title: str, nouns: str) -> np.ndarray:
    """Draw a histogram with logarithmic counts, so that single outliers show."""
    values = np.asarray(values, float)
    is_logarithmic = spans_decades(values)
    edges = draw_histogram(
        axes, values, np.geomspace(values.min(), values.max(), 61) if is_logarithmic else 60
    )
    axes.set(xlabel=title, ylabel=f"Number of {nouns}", ylim=(0.6, 4 * axes.get_ylim()[1]))
    set_log_scale(axes, "y")
    if is_logarithmic:
        set_log_scale(axes, "x")
    return edges


def _draw_expected_counts(axes: Axes, edges: np.ndarray, counts: np.ndarray, label: str) -> None:
    axes.plot((edges[1:] + edges[:-1]) / 2, counts.clip(1e-3), color=BLUE, label=label)
    axes.legend(loc="upper right")


def plot_explained_variance(fractions: np.ndarray) -> list[Axes]:
    """Plot the principal components' cumulative variance (the sky paper's figure 6)."""
    [axes] = create_panels()
    axes.plot(np.arange(1, len(fractions) + 1), fractions, ".-", color=BLUE, markersize=3)
    component_count = np.searchsorted(fractions, 0.95) + 1
    count_text = (
        f"{component_count}" if component_count <= len(fractions) else f"over {len(fractions)}"
    )
    axes.axhline(0.95, color=GREY, linestyle=":", label=f"95% takes {count_text} components")
    axes.set(xlabel="Principal components", ylabel="Λ, fraction of the variance", ylim=(0, 1.02))
    axes.locator_params("x", integer=True)
    axes.legend(loc="lower right")
    return [axes]


def plot_intervals(values: np.ndarray, names: Sequence[str], q: float) -> list[Axes]:
    """Plot histograms of features with their central interval `q` (the sky paper's figure 7)."""
    panels = create_panels(len(names), SMALL_PANEL_WIDTH, SMALL_PANEL_WIDTH)
    for column, name, axes in zip(values.T, names, panels, strict=True):
        edges = draw_histogram(axes, column, 50)
        bounds = np.quantile(column, [(1 - q) / 2, (1 + q) / 2])
        tail_counts = np.histogram(column[(column < bounds[0]) | (column > bounds[1])], edges)[0]
        axes.stairs(tail_counts, edges, fill=True, color=RED)
        for bound in bounds:
            axes.axvline(bound, color=GREY, linewidth=0.8, linestyle=":")
        axes.set_xlabel(fill(name.replace("_", " "), 22), size=8.5)
        axes.set_yticks([])
        axes.locator_params("x", nbins=3)
    return panels


def plot_embeddings(
    embeddings: Mapping[str, np.ndarray], flagged: np.ndarray, is_known: np.ndarray
) -> list[Axes]:
    """Plot the samples' features projected to two dimensions (the sky paper's figure 8)."""
    panels = create_panels(len(embeddings), height=4)
    for (title, points), axes in zip(embeddings.items(), panels, strict=True):
        x, y = points.T
        axes.scatter(x[~flagged], y[~flagged], s=6, c=LIGHT_GREY, lw=0, label="Not flagged")
        axes.scatter(x[flagged], y[flagged], s=9, c=RED, lw=0, label="Flagged")
        if is_known.any():
            axes.scatter(
                x[is_known],
                y[is_known],
                s=28,
                c="none",
                lw=0.8,
                edgecolors=AMBER,
                label="Known outlier",
            )
        axes.set(title=title, xlabel="First axis (no unit)", ylabel="Second axis (no unit)")
    add_legend_below(*panels)
    return panels
