"""Maps of a run's scores, candidates and flags."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from anomaly.evaluation.metrics.reference_metrics import get_non_artefact_rows
from anomaly.evaluation.subsampling import subsample_rows
from anomaly.geometry import SkyIndex, to_unit_vectors
from anomaly.pipeline.run import Run
from anomaly.report.plots.projections import create_charts
from anomaly.report.plots.style import (
    BLUE,
    GREEN,
    LIGHT_GREY,
    PANEL_WIDTH,
    RED,
    TEXT_COLOUR,
    TEXT_OUTLINE,
    set_plain_log_ticks,
    spans_decades,
)

_MAX_POINTS, _LABELLED_RANK_COUNT = 20_000, 10
_MASK_COLOURS = ListedColormap(["#e9ecf2", "#b4bcca"])
_VALUE_COLOURS = "YlOrRd"  # low values fade into the page, also where dark mode inverts it
_ALL_SKY_WIDTH, _FIELD_WIDTH, _LABELS_HEIGHT = 9.0, 6.0, 1.1  # inches


class SkyMapPlotter:
    """Plots a run's maps. Samples that tile the sky are drawn as areas, and others as points."""

    def __init__(self, run: Run) -> None:
        self.run, self.data = run, run.search.data
        presentation = self.data.presentation
        self.sample_radius_deg = (presentation.pixel_deg or 0) * self.data.layout.side / 2
        non_artefact_rows = get_non_artefact_rows(run.scores)
        self.non_artefact_rows, self.plotted_rows = (
            non_artefact_rows,
            non_artefact_rows[subsample_rows(len(non_artefact_rows), _MAX_POINTS)],
        )
        visible_samples = run.scores.iloc[np.union1d(self.plotted_rows, run.candidates.index)]
        self.charts = create_charts(visible_samples, presentation.frame, self.sample_radius_deg)
        self.is_tiled = presentation.as_map
        self._get_nearest_rows = cache(self._find_nearest_rows)
        self._get_background = cache(self._compute_background)

    def plot_columns(self, columns: Mapping[str, str]) -> list[Axes]:
        """Map score columns. `columns` maps each colour bar's title to its column name."""
        all_panels = []
        for title, column in columns.items():
            values = self.run.scores[column].to_numpy(float)
            ranked = self.non_artefact_rows[np.argsort(values[self.non_artefact_rows])]
            is_logarithmic = spans_decades(values)
            limits = values[ranked[[len(ranked) // 2, -1]]]
            style: dict[str, Any] = {
                "norm": (LogNorm if is_logarithmic else Normalize)(*limits),
                "cmap": _VALUE_COLOURS,
            }
            rows = np.union1d(self.plotted_rows, ranked[-_MAX_POINTS // 10 :])
            rows = rows[np.argsort(values[rows])]
            for chart_index, axes in enumerate(self._create_panels(standalone=len(columns) == 1)):
                chart = self.charts[chart_index]
                mappable: ScalarMappable
                if self.is_tiled and self.data.coverage.footprints is not None:
                    image = chart.to_image(
                        np.append(values, np.nan)[self._get_nearest_rows(chart_index)]
                    )
                    mappable = axes.imshow(image, origin="lower", interpolation="nearest", **style)
                else:
                    points = chart.to_pixels(self.run.scores.iloc[rows])
                    sizes = _compute_marker_area(len(rows)) + 60 / np.sqrt(
                        np.arange(len(rows), 0, -1)
                    )
                    mappable = axes.scatter(*points, sizes, values[rows], lw=0, **style)
                bar = axes.figure.colorbar(
                    mappable,
                    label=title,
                    extend="min",
                    location="bottom",
                    shrink=0.6,
                    aspect=30,
                    pad=0.02,
                )
                if is_logarithmic:
                    set_plain_log_ticks(bar.ax.xaxis)
                all_panels.append(axes)
        return all_panels

    def plot_candidates(self, is_known: np.ndarray | None) -> list[Axes]:
        """Map the candidates over the searched area. Better ranks get larger marks."""
        panels = self._create_panels(standalone=True)
        has_position = self.run.candidates["ra"].notna().to_numpy()
        table = self.run.candidates[has_position]
        size = 6 + 110 / np.sqrt(table["rank"].to_numpy())
        groups = {"Candidate": (np.ones(len(table), bool), BLUE, "o")}
        if is_known is not None:
            groups = {
                "New": (~is_known[has_position], BLUE, "o"),
                "Known": (is_known[has_position], GREEN, "s"),
            }
        handles: list[Artist] = [
            Line2D([], [], color=colour, label=title, marker=marker, ls="", mfc="none")
            for title, (_, colour, marker) in groups.items()
        ]
        for chart_index, axes in enumerate(panels):
            background_handles = self._draw_background(axes, chart_index, None)
            x, y = self.charts[chart_index].to_pixels(table)
            for rows, colour, marker in groups.values():
                width = np.where(table["flagged"], 1.4, 0.5)[rows]
                axes.scatter(
                    x[rows], y[rows], size[rows], "none", marker=marker, edgecolors=colour, lw=width
                )
            for rank, *point in zip(table["rank"].head(_LABELLED_RANK_COUNT), x, y, strict=False):
                axes.annotate(
                    str(rank),
                    tuple(point),
                    (5, 4),
                    textcoords="offset points",
                    path_effects=TEXT_OUTLINE,
                )
            axes.figure.legend(
                handles=handles + background_handles, loc="outside lower center", ncols=3
            )
        return panels

    def plot_flags(self, flagged: Mapping[str, pd.DataFrame], mask: Path | None) -> list[Axes]:
        """Map where each detector's flagged samples lie (the sky paper's figure 10)."""
        all_panels = []
        for title, table in flagged.items():
            for chart_index, axes in enumerate(self._create_panels(standalone=False)):
                handles = self._draw_background(axes, chart_index, mask)
                dots = axes.scatter(
                    *self.charts[chart_index].to_pixels(table), 5, RED, lw=0, label="Flagged"
                )
                axes.set_title(title, color=TEXT_COLOUR)
                axes.figure.legend(handles=[dots, *handles], loc="outside lower center", ncols=3)
                all_panels.append(axes)
        return all_panels

    def _create_panels(self, *, standalone: bool) -> list[Axes]:
        """Create a panel for each chart. A standalone map may be wider than a phone."""
        panels = []
        for chart in self.charts:
            width = _ALL_SKY_WIDTH if chart.is_all_sky else _FIELD_WIDTH
            width = width if standalone and len(self.charts) == 1 else PANEL_WIDTH
            height = 0.85 * width * min(chart.shape[0] / chart.shape[1], 1) + _LABELS_HEIGHT
            panels.append(chart.add_axes(Figure((width, height), layout="constrained")))
        return panels

    def _draw_background(self, axes: Axes, chart_index: int, mask: Path | None) -> list[Artist]:
        """Draw the searched area, and return its legend entries."""
        if self.is_tiled:
            image = self._get_background(chart_index, mask)
            axes.imshow(image, _MASK_COLOURS, vmin=0, vmax=1, origin="lower")
            titles = ["Searched", "Masked"] if mask else ["Searched"]
            return [Patch(color=_MASK_COLOURS(n), label=title) for n, title in enumerate(titles)]
        points = self.charts[chart_index].to_pixels(self.run.scores.iloc[self.plotted_rows])
        return [
            axes.scatter(
                *points,
                _compute_marker_area(len(self.plotted_rows)) / 2,
                LIGHT_GREY,
                lw=0,
                label="Searched",
            )
        ]

    def _compute_background(self, chart_index: int, mask: Path | None) -> np.ndarray:
        """Return an image of 1 where masked, 0 elsewhere, and NaN outside the searched area."""
        chart = self.charts[chart_index]
        ra, dec = chart.positions[["ra", "dec"]].to_numpy().T
        masked = self.data.coverage.is_masked(mask, ra, dec) if mask else 0
        return chart.to_image(np.where(self.data.coverage.contains(ra, dec), masked, np.nan))

    def _find_nearest_rows(self, chart_index: int) -> np.ndarray:
        """Return the row of the sample nearest each pixel of a chart, or -1 for none."""
        scores = self.run.scores
        ra, dec = self.charts[chart_index].positions[["ra", "dec"]].to_numpy().T
        index = SkyIndex.from_lon_lat(scores["ra"], scores["dec"])
        _, rows = index.find_nearest(to_unit_vectors(ra, dec), 1.5 * self.sample_radius_deg)
        return np.where(self.data.coverage.contains(ra, dec), rows, -1)


def shrink_to_panel_width(figure: Figure) -> None:
    """Shrink a wide map to the width of a panel, while its text keeps its size."""
    width, height = figure.get_size_inches()
    figure.set_size_inches(
        PANEL_WIDTH, (height - _LABELS_HEIGHT) * PANEL_WIDTH / width + _LABELS_HEIGHT
    )


def _compute_marker_area(count: int) -> float:
    """Return a marker area in points², such that any `count` of markers fills a chart equally."""
    return float(np.clip(12_000 / count, 2, 24))
