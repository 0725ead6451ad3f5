"""The report's gallery: the images and text of each candidate's card."""

import base64
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from anomaly.evaluation.evaluation import Evaluation
from anomaly.pipeline.candidates import LEADING_COLUMNS
from anomaly.pipeline.run import Run
from anomaly.progress import track_progress
from anomaly.report import sample_views
from anomaly.report.formatting import format_angle, format_cell, format_number
from anomaly.report.sample_views import Panel

log = logging.getLogger(__name__)

# The top candidates get lossless images. The rest are downscaled, to keep the page small.
_FULL_SIZE_COUNT, _FULL_PX, _REDUCED_PX = 24, 160, 64
_MAX_LOSSLESS_PX = 48
_SMALL_IMAGE_COUNT = 4  # small images on a card
_BATCH_SIZE = 32
_COVERED_COLUMNS = {
    "rank",
    *LEADING_COLUMNS,
    "name",
    "artefact",
    "neighbors",
    "reason",
    "false_alarms",
}
_COVERED_PEAK_COLUMNS = {"shape", "sign", "band", "scale_deg", "scale_px", "peak_band", "peak_sign"}


@dataclass(frozen=True)
class Thumbnail:
    """A sample with its main image."""

    row: int
    record: dict[str, Any]  # the sample's columns
    name: str
    image_uri: str
    band: str  # "" for a colour or single-band image
    width: str  # the angular width; "" if unknown
    marker: tuple[float, float] | None  # as `ObjectLocator.get_marker` returns it


@dataclass(frozen=True)
class BandStrip:
    """A panel with its bands side by side."""

    panel_title: str
    source: str
    colormap: str | None  # None for a colour image
    bands: list[tuple[str, str]]  # each one's name and the range of its colour scale


@dataclass(frozen=True)
class GalleryCard:
    """The content of one candidate's card."""

    thumbnail: Thumbnail
    match: dict[str, Any] | None  # its row of matches.csv
    label: bool | None
    category: str | None
    neighbors: list[int]  # sample rows
    model_images: list[tuple[str, str]]  # (title, data URI), shown if it has no neighbours
    strips: list[BandStrip]
    reasons: list[str]
    measures: dict[str, str]
    links: dict[str, str]

    @property
    def tags(self) -> list[str]:
        """The tags by which the page filters this card."""
        tags = [
            "flagged" if self.thumbnail.record["flagged"] else "unflagged",
            self.match and self.match["status"],
            self.label is not None and ("outlier" if self.label else "ordinary"),
            self.category,
            self.category != "point" and "extended",
        ]
        return [tag for tag in tags if isinstance(tag, str)]


@dataclass(frozen=True)
class Gallery:
    """The candidates' cards, and their neighbours' thumbnails."""

    cards: list[GalleryCard]
    neighbors: list[Thumbnail]  # only those that have no card

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation, count: int) -> "Gallery":
        """Render the cards of the top `count` candidates."""
        rows = evaluation.run.candidates.index[:count].to_numpy()
        log.info("Drawing %s candidates.", f"{len(rows):,}")
        builder = _CardBuilder(evaluation, rows)
        batch_size = min(_BATCH_SIZE, evaluation.run.search.model.predict_batch_size)
        cards = []
        for start in track_progress(range(0, len(rows), batch_size), "Gallery"):
            cards += builder.build_cards(rows[start : start + batch_size])
        return cls(cards, builder.build_neighbor_thumbnails(cards))


def render_top_candidates(run: Run, count: int) -> list[tuple[Image.Image, str]]:
    """Render the top `count` candidates, each with a caption of its rank, name and main reason."""
    rows, explainer = run.candidates.index[:count].to_numpy(), sample_views.ScoreExplainer(run)
    locator, images = sample_views.ObjectLocator(run), []
    for row, input_panel in zip(
        rows, sample_views.build_input_panels(run.search.data, rows), strict=True
    ):
        record = explainer.get_record(row)
        title = _get_title(locator, row, record)
        caption = " ".join([f"{record['rank']}. {title}.", *explainer(row)[:1]])
        images.append(
            (
                input_panel.render_square(sample_views.select_band(explainer, row, input_panel)),
                caption,
            )
        )
    return images


def to_data_uri(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


class _CardBuilder:
    def __init__(self, evaluation: Evaluation, rows: np.ndarray) -> None:
        self.search, self.data = evaluation.run.search, evaluation.run.search.data
        self.explainer, self.neighbors = (
            sample_views.ScoreExplainer(evaluation.run),
            _parse_neighbors(evaluation.run, rows),
        )
        self.locator = sample_views.ObjectLocator(evaluation.run)
        catalogue, labels = evaluation.catalogue, evaluation.labels and evaluation.labels.labels
        self.matches: dict[Any, Any] = catalogue.matches.to_dict("index") if catalogue else {}
        self.labels = (
            dict(zip(labels.rows, labels.is_outlier.tolist(), strict=True)) if labels else {}
        )

    def build_cards(self, rows: np.ndarray) -> list[GalleryCard]:
        return list(map(self._build_card, rows, sample_views.build_panels(self.search, rows)))

    def build_neighbor_thumbnails(self, cards: list[GalleryCard]) -> list[Thumbnail]:
        neighbor_rows = {row for card in cards for row in card.neighbors}
        rows = sorted(neighbor_rows - {card.thumbnail.row for card in cards})
        full_size_rows = {row for card in cards[:_FULL_SIZE_COUNT] for row in card.neighbors}
        thumbnails = []
        for start in range(0, len(rows), _BATCH_SIZE):
            batch_rows = rows[start : start + _BATCH_SIZE]
            for row, input_panel in zip(
                batch_rows, sample_views.build_input_panels(self.data, batch_rows), strict=True
            ):
                thumbnails.append(
                    self._build_thumbnail(
                        row, input_panel, _FULL_PX if row in full_size_rows else _REDUCED_PX
                    )
                )
        return thumbnails

    def _build_card(self, row: int, panels: list[Panel]) -> GalleryCard:
        record, input_panel, neighbors = (
            self.explainer.get_record(row),
            panels[0],
            self.neighbors.get(row, []),
        )
        is_full_size, band = (
            record["rank"] <= _FULL_SIZE_COUNT,
            sample_views.select_band(self.explainer, row, input_panel),
        )
        lossless = is_full_size or self.data.layout.side <= _MAX_LOSSLESS_PX
        return GalleryCard(
            thumbnail=self._build_thumbnail(row, input_panel, _FULL_PX, lossless=lossless),
            match=self.matches.get(row),
            label=self.labels.get(row),
            category=self.explainer.get_category(record),
            neighbors=neighbors,
            model_images=[
                (
                    panel.title,
                    _encode_data_uri(panel.render_square(band % len(panel.bands)), _REDUCED_PX),
                )
                for panel in ([] if neighbors else panels[1:][:_SMALL_IMAGE_COUNT])
            ],
            strips=[
                _build_strip(panel, is_full_size)
                for panel in (panels if self.data.presentation.show_all_bands else panels[1:])
            ],
            reasons=self.explainer(row),
            measures=self._format_measures(record, row),
            links=sample_views.build_links(self.data, row, record),
        )

    def _build_thumbnail(
        self, row: int, input_panel: Panel, height_px: int, *, lossless: bool = False
    ) -> Thumbnail:
        record, band = (
            self.explainer.get_record(row),
            sample_views.select_band(self.explainer, row, input_panel),
        )
        [width_deg] = self.data.compute_widths_deg(np.array([row]))
        return Thumbnail(
            row=row,
            record=record | self.locator.get_position(row),
            name=_get_title(self.locator, row, record),
            image_uri=_encode_data_uri(
                input_panel.render_square(band), height_px, lossless=lossless
            ),
            band=""
            if input_panel.is_colour or len(input_panel.bands) == 1
            else input_panel.bands[band],
            width=format_angle(width_deg) if width_deg > 0 else "",
            marker=self.locator.get_marker(row),
        )

    def _format_measures(self, record: dict[str, Any], row: int) -> dict[str, str]:
        """Format, with units, the columns that the card's sentences and tags do not cover."""
        covered = _COVERED_COLUMNS | (
            _COVERED_PEAK_COLUMNS if self.explainer.describe_peak(record) else set()
        )
        covered |= {"status", "match"} if row in self.matches else set()
        units = {f"amplitude_{n}": unit for n, unit in self.data.photometry.band_units.items()}
        if self.data.presentation.as_map:
            units |= {name: "Jy" for name in record if name.startswith("flux_")}
        return {
            name: f"{format_cell(value)} {units.get(name, '')}".strip()
            for name, value in record.items()
            if name not in covered and not pd.isna(value)
        }


def _parse_neighbors(run: Run, rows: np.ndarray) -> dict[int, list[int]]:
    """Parse the neighbours of `rows` from the candidates' table, which avoids a second search."""
    if "neighbors" not in run.candidates:
        return {}
    neighbor_ids = (
        run.candidates["neighbors"][rows]
        .dropna()
        .astype(str)
        .str.split("|")
        .str[:_SMALL_IMAGE_COUNT]
    )
    ids = run.scores["id"]
    row_by_id = {name: row for row, name in ids[ids.isin(neighbor_ids.explode())].items()}
    return {
        row: [row_by_id[n] for n in names if n in row_by_id] for row, names in neighbor_ids.items()
    }


def _get_title(locator: sample_views.ObjectLocator, row: int, record: dict[str, Any]) -> str:
    name = locator.get_peak_name(row) or record.get("name")
    return name if isinstance(name, str) and name else str(record["id"])


def _build_strip(panel: Panel, is_full_size: bool) -> BandStrip:
    source = _encode_data_uri(
        panel.render_image(), _FULL_PX if is_full_size else _REDUCED_PX, lossless=is_full_size
    )
    ranges = [f"{format_number(low, 2)} to {format_number(high, 2)}" for low, high in panel.limits]
    if panel.is_colour or len(panel.bands) == 1:
        return BandStrip(
            panel.title, source, None if panel.is_colour else panel.colormap, [("", ranges[0])]
        )
    return BandStrip(
        panel.title, source, panel.colormap, list(zip(panel.bands, ranges, strict=True))
    )


def _encode_data_uri(image: Image.Image, height_px: int, *, lossless: bool = False) -> str:
    if image.height > height_px:
        size = round(image.width * height_px / image.height), height_px
        image = image.convert("RGB").resize(size, Image.Resampling.BOX)
    image_format = "png" if lossless else "webp"
    return to_data_uri(sample_views.encode_image(image, image_format), image_format)
