"""Plots of a run's metrics against its references, and of its studies."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import precision_recall_curve, roc_auc_score, roc_curve

from anomaly.evaluation.metrics.classification import (
    MethodResult,
    compute_flag_metrics,
    has_both_classes,
)
from anomaly.evaluation.schema import Section
from anomaly.evaluation.studies.completeness import METHODS
from anomaly.report.formatting import METHOD_TITLES, format_number
from anomaly.report.plots.style import (
    BLUE,
    GREY,
    LIGHT_GREY,
    RED,
    TEXT_COLOUR,
    add_legend_below,
    create_panels,
    get_line_style,
    set_log_scale,
)

_UNIT_LIMITS = (-0.02, 1.02)


def plot_yield_by_rank(
    recovered: Mapping[str, np.ndarray], item_label: str, population_label: str
) -> list[Axes]:
    """Plot each method's cumulative recovered count by rank (the Hubble paper's figure 4)."""
    count, rate = create_panels(2)
    for name, curve in recovered.items():
        ranks = np.arange(1, len(curve) + 1)
        count.plot(ranks, curve, drawstyle="steps-post", **get_line_style(name))
        rate.plot(ranks, curve / ranks, **get_line_style(name))
    count.set(xlabel=f"Rank among {population_label}", ylabel=f"{item_label} found")
    rate.set(xlabel=f"Rank among {population_label}", ylabel=f"{item_label} found ÷ rank")
    set_log_scale(rate, "x")
    add_legend_below(count, rate)
    return [count, rate]


def plot_roc_and_pr_curves(methods: Mapping[str, MethodResult], truth: np.ndarray) -> list[Axes]:
    roc, precision = create_panels(2, height=3.9)
    for name, (score, _) in methods.items():
        roc.plot(*roc_curve(truth, score)[:2], **get_line_style(name))
        precisions, recalls, _ = precision_recall_curve(truth, score, drop_intermediate=True)
        precision.plot(
            recalls[:-1], precisions[:-1], drawstyle="steps-post", **get_line_style(name)
        )
    roc.plot([0, 1], [0, 1], **get_line_style("chance"))
    precision.axhline(truth.mean(), **get_line_style("chance"))
    roc.set(title="ROC", xlabel="False-positive rate", ylabel="True-positive rate")
    precision.set(title="Precision against recall", xlabel="Recall", ylabel="Precision")
    precision.set(xlim=_UNIT_LIMITS, ylim=_UNIT_LIMITS)
    add_legend_below(roc, precision)
    return [roc, precision]


def plot_metrics_by_mask_threshold(
    methods: Mapping[str, MethodResult], fractions: np.ndarray, p: float
) -> list[Axes]:
    """Plot precision and recall by the mask threshold p (the sky paper's figure 11)."""
    metric_panels = precision, recall = create_panels(2, height=3.7)
    thresholds = np.linspace(0, 1, 50, endpoint=False)
    truths = fractions > thresholds[:, None]
    for name, (_, flagged) in methods.items():
        metrics = [compute_flag_metrics(flagged, truth) for truth in truths]
        for axes, title in zip(metric_panels, ("precision", "recall"), strict=True):
            axes.plot(thresholds, [row[title] for row in metrics], **get_line_style(name))
    precision.plot(thresholds, truths.mean(1), **get_line_style("chance"))
    recall.axhline(methods["run"].flagged.mean(), **get_line_style("chance"))
    for axes, title in zip(metric_panels, ("Precision", "Recall"), strict=True):
        axes.axvline(p, color=LIGHT_GREY, zorder=0)
        axes.set(xlabel="p, the masked fraction that counts as masked", ylabel=title)
        axes.set_ylim(bottom=0)
    add_legend_below(*metric_panels)
    return metric_panels


def plot_swapped_roc(methods: Mapping[str, MethodResult], fractions: np.ndarray) -> list[Axes]:
    """Plot the ROC of the masked fraction as a predictor of flags (the sky paper's figure 12)."""
    [axes] = create_panels(height=4.2)
    for name, (_, flagged) in methods.items():
        if has_both_classes(flagged):
            label = f"{METHOD_TITLES[name]} (AUC {roc_auc_score(flagged, fractions):.3f})"
            axes.plot(*roc_curve(flagged, fractions)[:2], **get_line_style(name, label))
    axes.plot([0, 1], [0, 1], **get_line_style("chance"))
    axes.set(xlabel="Fraction of the unflagged masked above p", ylabel="Fraction of the flagged")
    axes.figure.legend(loc="outside lower center")
    return [axes]


def plot_effect_of_r(summary: Section, noun: str) -> list[Axes]:
    """Plot the neighbour detector's overlap and average precision against its rank R."""
    by_rank, has_truth = summary["R"], bool(summary["chance"])
    panels = create_panels(1 + has_truth)
    ranks = list(by_rank)
    panels[0].plot(ranks, [row["shared"] for row in by_rank.values()], "o-", color=TEXT_COLOUR)
    panels[0].set(ylabel=f"Overlap with the run's best {summary['best']:,}", ylim=(0, 1.05))
    if has_truth:
        precisions = [row["average_precision"] for row in by_rank.values()]
        panels[1].plot(ranks, precisions, "o-", color=TEXT_COLOUR, label="R-th neighbour")
        for name in METHODS:
            panels[1].axhline(summary[name]["average_precision"], **get_line_style(name))
        panels[1].set(ylabel="Average precision", ylim=(0, None))
        panels[1].legend()
    for axes in panels:
        set_log_scale(axes, "x")
        axes.set(xticks=ranks, xlabel=f"R: each {noun} is compared with its R-th nearest")
    return panels


def plot_group_fractions(summary: Section, accepted_label: str) -> list[Axes]:
    """Plot each group's fraction in the bins of a column (the Hubble paper's figure 16)."""
    [axes] = create_panels(height=3.9)
    styles = {
        "all": ("All", LIGHT_GREY),
        "selected": ("Candidates", BLUE),
        "accepted": (accepted_label, RED),
    }
    edges, groups = summary["edges"], summary["shares"]
    bin_indices, width = np.arange(len(edges) - 1), 0.8 / len(groups)
    for step, (name, heights) in enumerate(groups.items()):
        title, colour = styles[name]
        label = f"{title} ({sum(summary['counts'][name]):,})"
        axes.barh(
            bin_indices + 0.4 - (step + 0.5) * width, heights, width, color=colour, label=label
        )
    axes.set_yticks(
        bin_indices, [f"{format_number(a)} to {format_number(b)}" for a, b in pairwise(edges)]
    )
    axes.set(ylabel=summary["column"], xlabel="Fraction of the group")
    add_legend_below(axes)
    return [axes]


def plot_completeness(summary: Section) -> list[Axes]:
    """Plot the recovered fraction of injected anomalies, by strength and by kind."""
    total, kinds = create_panels(2, height=3.6)
    steps = summary["by_strength"]
    strengths = [step["strength"] for step in steps]
    for name in METHODS:
        style = get_line_style(name, "Flagged before injection" if name == "chance" else None)
        total.plot(strengths, [step[name] for step in steps], marker="o", markersize=4, **style)
    low, high = np.transpose([step["interval"] for step in steps])
    total.fill_between(strengths, low, high, color=BLUE, alpha=0.15, linewidth=0)
    set_log_scale(total, "x")
    total.set(xticks=strengths, ylabel="Fraction recovered", ylim=_UNIT_LIMITS)
    add_legend_below(total)
    _draw_recovery_by_kind(kinds, summary["by_kind"], strengths)
    for axes in (total, kinds):
        axes.set_xlabel("Strength (peak ÷ local noise)")
    return [total, kinds]


def _draw_recovery_by_kind(axes: Axes, by_kind: Section, strengths: list[float]) -> None:
    table = np.array([[row.get(str(s), np.nan) for s in strengths] for row in by_kind.values()])
    axes.imshow(table, "Blues", vmin=0, vmax=1.2, aspect="auto")
    for (y, x), fraction in np.ndenumerate(table):
        text, colour = ("–", GREY) if np.isnan(fraction) else (f"{fraction:.0%}", TEXT_COLOUR)
        axes.text(x, y, text, ha="center", va="center", color="white" if fraction > 0.6 else colour)
    axes.set_xticks(range(len(strengths)), map(format_number, strengths))
    axes.set_yticks(range(len(by_kind)), [kind.replace("_", " ") for kind in by_kind])
    axes.set_title("Fraction recovered, by kind")
