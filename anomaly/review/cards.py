"""The images and text of a sample, in the form that the review page requests."""

import threading
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from anomaly.geometry import POSITION_COLUMNS
from anomaly.pipeline.run import Run
from anomaly.report import sample_views
from anomaly.report.formatting import format_angle, format_cell, format_number

CACHED_SAMPLE_COUNT = 32


class ReviewCard(NamedTuple):
    """The details of one sample. The field names are JSON keys that the page reads."""

    titles: list[tuple[str, str]]  # each image's panel title, and its band or ""
    columns: int | None  # the band count, if the images form a panel-by-band grid
    leads: bool  # the first image is the input, and the others explain it
    reasons: list[str]
    facts: list[tuple[str, str]]
    record: list[tuple[str, str]]
    links: list[tuple[str, str]]


class CardRenderer:
    """Renders cards and images on demand. It is thread-safe.

    Args:
        run: The run under review.
        positions: Each sample's sky position, at its peak if it has one.
        ranks: The detector's rank by row, for the samples that are distinct objects.
    """

    stretches = tuple(sample_views.STRETCHES)

    def __init__(self, run: Run, positions: pd.DataFrame, ranks: pd.Series) -> None:
        self._search, self._positions, self._ranks = run.search, positions, ranks
        self._explainer = sample_views.ScoreExplainer(run)
        self._locator = sample_views.ObjectLocator(run)
        self._lock = threading.Lock()  # data modules and models may not be thread-safe
        self._get_panels = lru_cache(CACHED_SAMPLE_COUNT)(
            lambda row: sample_views.build_panels(run.search, [row])[0]
        )

    @property
    def legend(self) -> str:
        """A sentence that explains the images' colours."""
        data = self._search.data
        if data.presentation.as_map:
            clauses = ["Red is hot and blue is cold"]
        elif data.presentation.is_colour and len(data.layout.bands) > 1:
            clauses = ["Blue is the shortest wavelength"]
        else:
            clauses = ["White is bright"]
        clauses += ["slate grey has no data"]
        clauses += ["green ticks mark the peak"] * self._locator.has_markers
        return "Simulated data. " * data.is_simulated + f"{'; '.join(clauses)}."

    def build_card(self, row: int) -> ReviewCard:
        with self._lock:
            panels, reasons = self._get_panels(row), self._explainer(row)
        data, record = self._search.data, self._explainer.get_record(row)
        band_counts = {len(_list_image_bands(panel)) for panel in panels}
        extra_columns = record.keys() - {"id", "rank", "neighbors", *POSITION_COLUMNS}
        return ReviewCard(
            titles=[
                _get_title(panel, band) for panel in panels for band in _list_image_bands(panel)
            ],
            columns=max(band_counts)
            if len(panels) > 1 and len(band_counts) == 1 < max(band_counts)
            else None,
            leads=len(_list_image_bands(panels[0])) == 1 < len(panels),
            reasons=reasons,
            facts=self._format_facts(row, record),
            record=[
                (name, format_cell(value, 6))
                for name, value in record.items()
                if name in extra_columns
            ],
            links=list(
                sample_views.build_links(data, row, {**record, **self._positions.loc[row]}).items()
            ),
        )

    def get_marker(self, row: int) -> tuple[float, float] | None:
        """Return the marker position, as fractions of the image size from the top left corner."""
        return self._locator.get_marker(row)

    def render_image(
        self, row: int, image_index: int, stretch: sample_views.Stretch
    ) -> bytes | None:
        """Return the PNG at `image_index` among the card's titles, or None if out of range."""
        with self._lock:
            images = [
                (panel, band)
                for panel in self._get_panels(row)
                for band in _list_image_bands(panel)
            ]
        if image_index >= len(images):
            return None
        panel, band = images[image_index]
        return sample_views.encode_image(panel.render_image(band, stretch))

    def render_thumbnail(self, row: int, stretch: sample_views.Stretch) -> bytes:
        """Return a PNG of the input alone, in the band with the strongest anomaly."""
        with self._lock:
            (panel,) = sample_views.build_input_panels(self._search.data, [row])
            band = (
                sample_views.select_band(self._explainer, row, panel)
                if len(_list_image_bands(panel)) > 1
                else None
            )
        return sample_views.encode_image(panel.render_image(band, stretch))

    def _format_facts(self, row: int, record: dict[str, Any]) -> list[tuple[str, str]]:
        score = format_number(record.get("detector_score", record["score"]))
        facts = [("Score", score + (", flagged" if record["flagged"] else ""))]
        if row in self._ranks.index:
            facts.append(("Detector's rank", f"{self._ranks[row]:,} of {len(self._ranks):,}"))
        ra, dec, glon, glat = self._positions.loc[row, POSITION_COLUMNS]
        if np.isfinite(ra):
            facts.append(("RA, Dec", f"{ra:.5f} {dec:+.5f}"))
            facts.append(("Galactic l, b", f"{glon:.5f} {glat:+.5f}"))
        if peak_name := self._locator.get_peak_name(row):
            facts.insert(0, ("Peak", peak_name))
        if (width_deg := self._search.data.compute_widths_deg(np.array([row]))[0]) > 0:
            facts.append(("Image width", format_angle(width_deg)))
        return facts


def _list_image_bands(panel: sample_views.Panel) -> list[int | None]:
    """Return the `band` argument of `Panel.render_image` for each image of `panel`."""
    return [None] if panel.is_colour or len(panel.bands) == 1 else [*range(len(panel.bands))]


def _get_title(panel: sample_views.Panel, band: int | None) -> tuple[str, str]:
    return panel.title, "" if band is None else panel.bands[band] or str(band + 1)
