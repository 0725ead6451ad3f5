"""Rendering of `report.html` and `figures/`."""

import io
import logging
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, cast

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from anomaly.config.stored import to_stored_section
from anomaly.evaluation.evaluation import Evaluation
from anomaly.evaluation.studies.suite import Studies
from anomaly.io.files import write_text
from anomaly.report import formatting, sample_views
from anomaly.report.figures import get_central_fraction, iter_figures
from anomaly.report.gallery import Gallery, to_data_uri
from anomaly.report.gallery_filters import build_filter_menus
from anomaly.report.plots.sky_maps import shrink_to_panel_width
from anomaly.report.plots.style import PANEL_WIDTH, STYLE
from anomaly.report.summary import RunSummary

log = logging.getLogger(__name__)

_PAGE_PX_PER_INCH = 90


class ReportFigure(NamedTuple):
    """One panel of a figure, with its size on the page."""

    source: str
    width_px: int
    height_px: int


def write_report(evaluation: Evaluation, studies: Studies, gallery: int, directory: Path) -> None:
    """Write the self-contained `report.html`, and each figure as a PNG in `figures/`.

    Args:
        evaluation: The run and its metrics.
        studies: The results of the studies.
        gallery: The maximum number of candidates to show.
        directory: The output directory.
    """
    run, rendered_gallery = evaluation.run, Gallery.from_evaluation(evaluation, gallery)
    data, presentation = run.search.data, run.search.data.presentation
    colormaps = {
        strip.colormap for card in rendered_gallery.cards for strip in card.strips if strip.colormap
    }
    page = create_template_environment().get_template("report.html")
    text = page.render(
        run=run,
        evaluation=evaluation,
        studies=studies.summary,
        run_summary=RunSummary.from_evaluation(evaluation),
        cards=rendered_gallery.cards,
        neighbors=rendered_gallery.neighbors,
        filters=build_filter_menus(rendered_gallery.cards),
        figures=_render_figures(evaluation, studies, directory / "figures"),
        gradients={
            name: _format_css_gradient(name) for name in sorted({presentation.colormap, *colormaps})
        },
        no_data=sample_views.NO_DATA_RGB,
        central_fraction=get_central_fraction(run),
        settings={
            group: to_stored_section(component)
            for group, component in run.settings.components.items()
        },
        data=data,
        noun=presentation.noun,
        nouns=formatting.pluralise(presentation.noun),
        titles=formatting.METHOD_TITLES,
    )
    write_text(directory / "report.html", text)


def create_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("anomaly.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=formatting.format_number,
        angle=formatting.format_angle,
        interval=formatting.format_interval,
        count="{:,}".format,
    )
    return environment


def _render_figures(
    evaluation: Evaluation, studies: Studies, directory: Path
) -> dict[str, list[list[ReportFigure]]]:
    """Write each figure's panels. A wide panel also gets a narrow version for phones."""
    log.info("Drawing the figures.")
    directory.mkdir(exist_ok=True)
    rendered: dict[str, list[list[ReportFigure]]] = defaultdict(list)
    with matplotlib.style.context(["default", STYLE]):
        for name, panels in iter_figures(evaluation, studies):
            for panel_number, axes in enumerate(panels, 1):
                figure = cast("Figure", axes.figure)
                file = directory / f"{name}{f'_{panel_number}' if len(panels) > 1 else ''}.png"
                versions = [_render_figure(figure, file)]
                if figure.get_figwidth() > PANEL_WIDTH:
                    shrink_to_panel_width(figure)
                    versions.append(_render_figure(figure))
                rendered[name].append(versions)
    return dict(rendered)


def _render_figure(figure: Figure, path: Path | None = None) -> ReportFigure:
    file = io.BytesIO()
    figure.savefig(file, format="png", pil_kwargs={"compress_level": 3})
    if path:
        path.write_bytes(file.getvalue())
    width, height = map(round, _PAGE_PX_PER_INCH * figure.get_size_inches())
    return ReportFigure(to_data_uri(file.getvalue(), "png"), width, height)


def _format_css_gradient(colormap: str) -> str:
    colours = matplotlib.colormaps[colormap]([step / 8 for step in range(9)])
    return ", ".join(map(matplotlib.colors.to_hex, colours))
