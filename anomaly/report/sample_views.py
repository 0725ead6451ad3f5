"""Images of one sample, for the report and the review app.

Also re-exports the other per-sample views: `ScoreExplainer`, `ObjectLocator` and `build_links`.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
import torch
from PIL import Image

from anomaly.data import SampleData
from anomaly.pipeline.search import Search
from anomaly.report.explanations import ScoreExplainer
from anomaly.report.links import build_links
from anomaly.report.positions import ObjectLocator
from anomaly.samples import RGB, to_rgb
from anomaly.validation import validate_arguments

__all__ = [
    "STRETCHES",
    "ObjectLocator",
    "Panel",
    "ScoreExplainer",
    "build_input_panels",
    "build_links",
    "build_panels",
    "encode_image",
    "get_neighbor_rows",
    "select_band",
]

Stretch = Literal["linear", "sqrt", "log", "square"]
# Each maps [0, 1] onto itself, on top of the scaling that the model saw.
STRETCHES: dict[Stretch, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda level: level,
    "sqrt": np.sqrt,
    "log": lambda level: np.log1p(100 * level) / np.log1p(100),
    "square": np.square,
}
DIVERGING_COLORMAP = "RdBu_r"  # white is the level of the background
NO_DATA_RGB = (96, 104, 116)


@dataclass(frozen=True)
class Panel:
    """A titled image in one or several bands."""

    title: str
    bands: tuple[str, ...]  # ("",) for an image that has no band
    pixels: np.ndarray  # (bands, height, width), row 0 at the bottom, NaN where there is no data
    limits: np.ndarray  # (bands, 2) the values at the two ends of the colour scale
    colormap: str

    @property
    def is_colour(self) -> bool:
        return self.bands == RGB

    def find_most_deviant_band(self, x: float, y: float, radius_px: float) -> int:
        """Return the band that deviates most within `radius_px` of (x, y), relative to its MAD."""
        rows, columns = np.indices(self.pixels.shape[1:])
        valid = ~np.isnan(self.pixels[0])
        is_near = np.hypot(columns - x, rows - y)[valid] <= radius_px
        values = self.pixels[:, valid]
        offsets = np.abs(values - np.median(values, axis=1, keepdims=True))
        mad = np.median(offsets, axis=1) + 1e-12
        return int((offsets[:, is_near].max(1, initial=0) / mad).argmax())

    def render_square(self, band: int) -> Image.Image:
        """Render one square image: in colour if the panel is RGB, and otherwise `band`."""
        return self.render_image(None if self.is_colour else band)

    @validate_arguments()
    def render_image(self, band: int | None = None, stretch: Stretch = "linear") -> Image.Image:
        """Render `band`, or if None all bands: in colour if they are RGB, else side by side.

        Raises:
            InputError: If `stretch` is not a key of `STRETCHES`.
        """
        band_slice = slice(None) if band is None or len(self.bands) == 1 else slice(band, band + 1)
        level = self._compute_levels(band_slice, STRETCHES[stretch])[:, ::-1]
        if self.is_colour and band is None:
            colours = np.where(np.isnan(level), np.reshape(NO_DATA_RGB, (3, 1, 1)), 255 * level)
            return Image.fromarray(colours.transpose(1, 2, 0).round().astype(np.uint8))
        index = np.nan_to_num(254 * np.hstack(list(level)), nan=255)
        image = Image.fromarray(index.round().astype(np.uint8))
        image.putpalette(_build_palette(self.colormap))
        return image

    def _compute_levels(
        self, bands: slice, stretch: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Map the pixels of `bands` to [0, 1].

        On a diverging colormap `stretch` applies to the distance from the centre of `limits`, so
        that the background stays white and each pixel keeps its sign.
        """
        low, high = self.limits[bands].T[..., None, None]
        span = np.where(high > low, high - low, 1)
        if self.is_colour or self.colormap != DIVERGING_COLORMAP:
            return stretch(((self.pixels[bands] - low) / span).clip(0, 1))
        offset = ((2 * self.pixels[bands] - low - high) / span).clip(-1, 1)
        return (1 + np.sign(offset) * stretch(np.abs(offset))) / 2


def encode_image(image: Image.Image, image_format: str = "png") -> bytes:
    """Encode `image` as "png", or lossily as "jpeg" or "webp"."""
    file = io.BytesIO()
    if image_format == "png":
        image.save(file, image_format, compress_level=3)
    else:
        image.convert("RGB").save(file, image_format, quality=80, method=1)
    return file.getvalue()


def build_input_panels(data: SampleData, rows: Sequence[int] | np.ndarray) -> list[Panel]:
    """Return the model's input for each of `rows`, before any binning.

    Args:
        data: The data module to read from.
        rows: Sample indices in `data`.
    """
    batch = data.read_for_display(np.asarray(rows, np.int64))
    images = np.where(batch.valid.numpy(), batch.image.numpy(), np.nan)
    return [_build_input_panel(data, pixels) for pixels in images]


def build_panels(search: Search, rows: Sequence[int] | np.ndarray) -> list[list[Panel]]:
    """Return for each of `rows` its input panel, followed by those of the model's `explain`."""
    data, batch = search.data, search.data.read(np.asarray(rows, np.int64))
    with torch.inference_mode():
        explained = {title: p.float().numpy() for title, p in search.model.explain(batch).items()}
    for title, stack in explained.items():
        if stack.shape[2:] == batch.valid.shape[2:]:
            explained[title] = np.where(batch.valid.numpy(), stack, np.nan)
    return [
        [
            input_panel,
            *(
                _build_model_panel(title, _convert_for_display(data, stack[index])[0], input_panel)
                for title, stack in explained.items()
            ),
        ]
        for index, input_panel in enumerate(build_input_panels(data, rows))
    ]


def select_band(explainer: ScoreExplainer, row: int, panel: Panel) -> int:
    """Return the band to draw: the one in the description, else the most extreme at the peak."""
    record, band = explainer.get_record(row), explainer.get_peak_band(row)
    if band is None and "peak_x" in record:
        radius_px = 2 * explainer.data.layout.resolution_px
        return panel.find_most_deviant_band(record["peak_x"], record["peak_y"], radius_px)
    return len(panel.bands) - 1 if band is None else band


def get_neighbor_rows(search: Search) -> np.ndarray:
    """Return (N, n) nearest rows, with −1 where unknown. n is 0 if the detector has none."""
    neighbor_rows = search.detect().neighbors
    return np.zeros((len(search.features), 0), int) if neighbor_rows is None else neighbor_rows


def _convert_for_display(
    data: SampleData, pixels: np.ndarray
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Convert `pixels` to RGB if it has all the data's bands and they are displayed in colour."""
    bands = data.layout.bands
    in_colour = data.presentation.is_colour and bands != RGB and len(pixels) == len(bands) > 1
    return (to_rgb(pixels), RGB) if in_colour else (pixels, bands)


def _build_input_panel(data: SampleData, pixels: np.ndarray) -> Panel:
    pixels, bands = _convert_for_display(data, pixels)
    flat = pixels.reshape(len(pixels), -1)
    limits = np.nan_to_num(np.stack([np.fmin.reduce(flat, 1), np.fmax.reduce(flat, 1)], 1))
    if bands == RGB:
        limits[:] = limits.min(), limits.max()
    elif data.presentation.colormap == DIVERGING_COLORMAP and not np.isnan(flat).all():
        limits = _compute_symmetric_limits(
            pixels, max(data.layout.core_px + 1, data.layout.side / 6)
        )
    return Panel("Input", bands, pixels, limits, data.presentation.colormap)


def _compute_symmetric_limits(pixels: np.ndarray, radius_px: float) -> np.ndarray:
    """Return limits symmetric about the median, set near the centre to ignore bright neighbours."""
    valid = ~np.isnan(pixels[0])
    is_near = (np.hypot(*np.indices(valid.shape) - (len(valid) - 1) / 2) <= radius_px)[valid]
    level = np.median(pixels[:, valid], axis=1, keepdims=True)
    offsets = np.abs(pixels[:, valid] - level)
    amplitude = np.maximum(
        offsets[:, is_near].max(1, initial=0), np.quantile(offsets, 0.97, axis=1)
    )
    return level + amplitude[:, None] * [-1, 1]


def _build_model_panel(title: str, pixels: np.ndarray, input_panel: Panel) -> Panel:
    """Build a model panel: a reconstruction uses the input's limits, others one shared range."""
    title = title[0].upper() + title[1:]
    bands = input_panel.bands if len(pixels) == len(input_panel.bands) else ("",) * len(pixels)
    if title == "Reconstruction":
        return Panel(title, bands, pixels, input_panel.limits, input_panel.colormap)
    finite = np.nan_to_num(pixels)
    amplitude, signed = np.abs(finite).max(), finite.min() < -0.2 * finite.max()
    limits = np.tile([-amplitude if signed else 0, amplitude], (len(pixels), 1))
    return Panel(title, bands, pixels, limits, DIVERGING_COLORMAP if signed else "magma")


@cache
def _build_palette(colormap: str) -> bytes:
    """Build a palette of 255 levels, followed by the colour of missing data."""
    from matplotlib import colormaps

    levels = colormaps[colormap](np.linspace(0, 1, 255), bytes=True)[:, :3]
    return levels.tobytes() + bytes(NO_DATA_RGB)
