"""The types and constants that data modules, models and detectors share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from torch import Tensor

FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))
RGB = ("red", "green", "blue")
COLOUR_PREFIXES = ("colour_", "part_colour_")  # name prefixes of the colour features
# A combined model names a feature "member: feature", except for those of its first member.
MEMBER_SEPARATOR = ": "
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def to_greyscale(pixels: np.ndarray, bands: Sequence[str]) -> np.ndarray:
    """Reduce (bands, height, width) `pixels` to luma if RGB, else to the maximum over bands."""
    if len(pixels) == 1:
        return pixels[0]
    if bands == RGB:
        return (_LUMA_WEIGHTS @ pixels.reshape(3, -1)).reshape(pixels.shape[1:])
    return pixels.max(axis=0)


def to_rgb(pixels: np.ndarray) -> np.ndarray:
    """Convert (bands, height, width) `pixels`, bluest band first, to (3, height, width) RGB.

    Each channel is the mean of one third of the non-empty bands.
    """
    non_empty = pixels[np.nan_to_num(pixels).any(axis=(1, 2))]
    thirds = np.repeat(non_empty if len(non_empty) else pixels, 3, axis=0)
    return thirds.reshape(3, -1, *pixels.shape[1:]).mean(axis=1)[::-1]


# The per-sample statistics of the built-in models. A custom model may add other names.
StatName = Literal[
    # The pixel position, band, sign and size of the highest peak.
    "peak_x", "peak_y", "peak_band", "peak_sign", "scale_px",
    # Reconstruction errors.
    "e_r", "e_max", "abs_error",
    # Significances of the filters.
    "significance", "blob_sigma", "line_sigma", "edge_sigma", "ring_sigma", "texture_sigma",
    # Galaxy morphology measures.
    "asymmetry", "lopsided_core", "tail", "companion", "second_nucleus", "clumps", "bend",
    "distortion", "twist", "ring", "arc", "pair", "lopsided_group", "chance_pair",
    # The evidence that a galaxy belongs to each of `KINDS`, on an arbitrary scale.
    "evidence_merger", "evidence_clumpy", "evidence_ring", "evidence_lens", "evidence_other",
]  # fmt: skip
KINDS = ("merger", "clumpy", "ring", "lens", "other")  # classes of peculiar galaxies
EVIDENCE_STATS = {kind: cast("StatName", f"evidence_{kind}") for kind in KINDS}
SHAPES = ("point", "blob", "line", "edge", "ring", "texture")


def evaluate_gaussian(distance: np.ndarray, fwhm: float = 1.0) -> np.ndarray:
    """Evaluate a Gaussian of unit peak and width `fwhm` at `distance` from its centre."""
    return np.exp2(-((2 * distance / fwhm) ** 2))


class Batch(NamedTuple):
    """A batch of sky patches or galaxy stamps. Image row 0 is at the bottom."""

    row: Tensor  # (B,) int64 rows of the data's sample table; -1 for a random training patch
    image: Tensor  # (B, bands, side, side) float32, finite, and 0 where invalid
    valid: Tensor  # (B, 1, side, side) bool


class Tiles(NamedTuple):
    """A batch of large images of one pyramid level, each with any number of objects."""

    row: Tensor  # (B,) int64 tile indices; -1 for a random training tile
    level: int  # index into `ImageLayout.levels`
    image: Tensor  # (B, bands, side, side) float32, finite
    coverage: Tensor  # (B, 1, side, side) float32: the valid fraction of each pixel
    searched_px: int  # number of valid pixels in all tiles of this level


@dataclass(frozen=True)
class TileLevel:
    """One level of a tile pyramid. The pixel size doubles from each level to the next."""

    pixel_deg: float
    side: int  # image width and height in pixels
    margin: int  # width in pixels of the border that is searched in neighbouring tiles instead
    point_px: tuple[float, ...]  # FWHM of a point source in each band
    has_counts: bool = False  # whether a band holds counts, whose noise is skewed


@dataclass(frozen=True)
class ImageLayout:
    """The properties of a data module's images from which a model is constructed."""

    bands: tuple[str, ...]
    side: int  # image width and height in pixels
    resolution_px: float  # FWHM of the resolution
    core_px: float  # radius of the central region that is searched; the rest is context
    levels: tuple[TileLevel, ...] = ()  # the pyramid of tiled data, finest level first

    def __post_init__(self) -> None:
        """Convert `levels` from the dictionaries that a checkpoint stores."""
        levels: tuple[Any, ...] = self.levels
        converted = tuple(
            TileLevel(**level) if isinstance(level, dict) else level for level in levels
        )
        object.__setattr__(self, "levels", converted)


class Features(NamedTuple):
    """A model's output for one batch: feature vectors and per-sample statistics."""

    values: Tensor  # (B, D)
    stats: dict[StatName, Tensor]  # each (B,) or (B, n)


@dataclass(frozen=True)
class Footprints:
    """Sample overlap: two samples overlap if their `centres` are closer than `radius`."""

    centres: np.ndarray  # (N, 3) float64
    radius: float


@dataclass(frozen=True)
class FeatureTable:
    """A model's output for all samples, with a row for each."""

    values: np.ndarray  # (N, D) float32; may be a read-only memory map
    names: Sequence[str]
    groups: np.ndarray | None = None  # (D,) ints: each run of equal values is one histogram
    stats: Mapping[StatName, np.ndarray] = field(default_factory=dict)
    footprints: Footprints | None = None  # neighbour searches exclude overlapping samples
    is_artefact: np.ndarray | None = None  # (N,) bool: likely artefacts, which are never flagged

    def __len__(self) -> int:
        return len(self.values)

    @property
    def non_artefact_rows(self) -> np.ndarray:
        """The indices of the reference rows: the non-artefacts, or all rows if there are none."""
        if self.is_artefact is None or self.is_artefact.all():
            return np.arange(len(self))
        return np.flatnonzero(~self.is_artefact)
