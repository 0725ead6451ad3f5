"""The colours, sizes and axis helpers that all plots share."""

from typing import Any

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from anomaly.report.formatting import METHOD_TITLES, format_number

TEXT_COLOUR, GREY, LIGHT_GREY, BLUE, RED, AMBER = (
    "#1d2433",
    "#7b8494",
    "#b6bfce",
    "#1f5fbf",
    "#cc3d3d",
    "#d98a00",
)
GREEN = "#13855f"
TEXT_OUTLINE = [patheffects.withStroke(linewidth=2.5, foreground="white")]  # for text on a map
# Each panel is a separate image that fits a phone, so that the page can wrap them.
PANEL_WIDTH, SMALL_PANEL_WIDTH = 4.0, 1.8  # inches
STYLE: dict[Any, Any] = {
    "figure.dpi": 180,
    "font.size": 9.5,
    "text.parse_math": False,  # a user's column may be named with dollars
    "axes.titlesize": 10,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 5),
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    **dict.fromkeys(("text.color", "axes.labelcolor"), TEXT_COLOUR),
    **dict.fromkeys(("xtick.color", "ytick.color"), "#525b6b"),
}
_LINE_STYLES: dict[str, dict[str, Any]] = {
    "run": {"color": BLUE, "linewidth": 2.2, "zorder": 3},
    "statistical": {"color": GREEN},
    "dbscan": {"color": "#9354c4"},
    "e_r": {"color": RED},
    "e_max": {"color": "#6ec3e8", "zorder": 4},
    "brightness": {"color": AMBER, "linestyle": "--"},
    "chance": {"color": GREY, "linestyle": ":"},
}


def get_line_style(method: str, label: str | None = None) -> dict[str, Any]:
    """Return the line style and label of `method`, which are the same in every figure."""
    return {"linewidth": 1.3, "label": label or METHOD_TITLES[method]} | _LINE_STYLES[method]


def create_panels(count: int = 1, height: float = 3.0, width: float = PANEL_WIDTH) -> list[Axes]:
    return [Figure((width, height), layout="constrained").subplots() for _ in range(count)]


def add_legend_below(*all_axes: Axes) -> None:
    for axes in all_axes:
        handles, labels = axes.get_legend_handles_labels()
        columns = 3 if sum(map(len, labels)) < 36 else 2
        axes.figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def set_log_scale(axes: Axes, axis_name: str) -> None:
    """Make an axis logarithmic. Call this after plotting, since the ticks follow the range."""
    axes.set(**{f"{axis_name}scale": "log"})
    set_plain_log_ticks(getattr(axes, f"{axis_name}axis"))


def set_plain_log_ticks(axis: Axis) -> None:
    low, high = sorted(axis.get_view_interval())
    steps = (1,) if high > 200 * low else (1, 2, 5) if high > 4 * low else np.arange(1, 10)
    axis.set_major_locator(LogLocator(subs=tuple(steps), numticks=10))
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_number(value)))
    axis.set_minor_locator(NullLocator())


def spans_decades(values: np.ndarray) -> bool:
    """Return whether the upper tail of `values` is long enough to need a logarithmic axis."""
    minimum, low, median, maximum = np.quantile(values, [0, 0.02, 0.5, 1])
    return bool(minimum > 0 and maximum > 30 * low and maximum / median > median / minimum)


def draw_histogram(axes: Axes, values: np.ndarray, bins: int | np.ndarray = 60) -> np.ndarray:
    """Draw a histogram, and return the edges of its bins."""
    counts, edges = np.histogram(np.asarray(values, float), bins)
    axes.stairs(counts, edges, fill=True, color=LIGHT_GREY)
    return edges
