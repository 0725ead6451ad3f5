"""Planes: the images or cubes in a file, each a FITS HDU or a page of a picture."""

import math
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anomaly.hst.readers.astrometry import PixelGrid
from anomaly.hst.readers.calibration import Calibration

Window = tuple[int, int, int, int]  # bottom, left, height, width; may extend past the image
# A cube with more unnamed layers is a stack of stamps, not the bands of one stamp.
MAX_UNNAMED_BANDS = 12


class Texture(IntEnum):
    """The pixel statistics of a plane, ordered by how likely it is to be a science image."""

    SMOOTH = 0  # a mask, a model or a PSF
    NOISY = 1  # raw counts, or a variance map
    SIGNED = 2  # noise around zero: a sky-subtracted image


class PixelEncoding(NamedTuple):
    """The mapping from stored numbers to physical values: BSCALE, BZERO, BLANK and softening."""

    scale: float = 1.0
    zero: float = 0.0
    blank: int | None = None
    softening: float = 0.0  # Pan-STARRS stores asinh magnitudes: BSOFTEN and BOFFSET
    softening_offset: float = 0.0

    def decode(self, stored: np.ndarray) -> np.ndarray:
        values = stored if (self.scale, self.zero) == (1, 0) else stored * self.scale + self.zero
        if self.softening:
            values = self.softening_offset + 2 * self.softening * np.sinh(values * np.log(10) / 2.5)
        return values if self.blank is None else np.where(stored == self.blank, np.nan, values)


class Plane(NamedTuple):
    """The metadata and the storage location of one image or cube."""

    name: str  # the file's path relative to the `data.images` directory
    path: Path
    hdu_index: int  # or the page index of a picture
    shape: tuple[int, ...]  # as stored, without leading axes of length 1
    label: str = ""  # see `read_header_label`
    extname: str = ""
    version: int = 1
    bands: tuple[str, ...] = ()  # of its layers, where the header names them
    grid: PixelGrid | None = None
    texture: Texture = Texture.NOISY
    bad_bits: int | None = None  # for a flag plane whose header names its bits
    dtype: str = ""  # "" for a picture
    offset: int = 0  # of the pixel data in the decompressed file, in bytes
    encoding: PixelEncoding = PixelEncoding()
    zipped: bool = False  # the file is compressed as a whole, as by gzip
    tiled: bool = False  # FITS tile compression
    calibration: Calibration = ()

    @property
    def display_name(self) -> str:
        return f"{self.name}[{self.label or self.hdu_index}]" if self.hdu_index else self.name

    @property
    def is_picture(self) -> bool:
        return not self.dtype

    @property
    def size(self) -> tuple[int, ...]:
        """The height and width."""
        return self.shape[-3:-1] if has_bands_last(self.shape) else self.shape[-2:]

    @property
    def layer_count(self) -> int:
        return math.prod(self.shape) // math.prod(self.size)

    @property
    def is_stack(self) -> bool:
        """Whether the layers are separate objects rather than the bands of one."""
        return len(self.shape) > 3 or (self.layer_count > MAX_UNNAMED_BANDS and not self.bands)

    def memory_map(self) -> np.ndarray:
        """Return the stored values of an uncompressed plane as a read-only memory map."""
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.shape))


def has_bands_last(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` ends in (height, width, bands), judged by its short last axis."""
    return len(shape) > 2 and shape[-1] <= MAX_UNNAMED_BANDS and shape[-1] < min(shape[-3:-1])


def view_as_layers(image: np.ndarray) -> np.ndarray:
    """View `image`, with its band axis first, last or absent, as (bands, height, width)."""
    if has_bands_last(image.shape):
        return np.moveaxis(image, -1, 0)
    return image if image.ndim == 3 else image[None]


def read_window(
    stored: np.ndarray, encoding: PixelEncoding, box: Window, dtype: type = np.float32
) -> np.ndarray:
    """Decode `box` of the 2-D image `stored`, with NaN outside the image."""
    y, x, height, width = box
    raw = stored[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
    window: np.ndarray = np.full((height, width), np.nan, dtype)
    window[max(-y, 0) :, max(-x, 0) :][: raw.shape[0], : raw.shape[1]] = encoding.decode(raw)
    return window


def classify_texture(rows: np.ndarray) -> Texture:
    """Classify image `rows` by how often their slope changes sign, as it does in noise."""
    rows = np.where(np.isfinite(rows) & (rows != 0), rows, np.nan)
    slopes = np.sign(np.diff(rows))
    slope_products = slopes[:, 1:] * slopes[:, :-1]
    if (
        not (slope_products < 0).sum() > 0.1 * np.isfinite(slope_products).sum()
    ):  # 2/3 for white noise
        return Texture.SMOOTH
    below_zero = (rows[:, 1:-1] < 0) & (
        slope_products < 0
    )  # excludes runs of a negative fill value
    return Texture.SIGNED if below_zero.sum() > 0.02 * (slope_products < 0).sum() else Texture.NOISY
