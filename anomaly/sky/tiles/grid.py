"""Square tiles that cover the sphere, and the gridding of HEALPix pixels onto them.

A tile is a Lambert equal-area projection about its centre, with Galactic north up, east to the
left and row 0 at the bottom. Equal areas keep the noise even across it.
"""

from dataclasses import dataclass
from functools import cached_property

import healpy as hp
import numpy as np

from anomaly.geometry import to_lon_lat, to_unit_vectors
from anomaly.parallel import compile_kernel
from anomaly.sky.maps.healpix import compute_pixel_deg, get_rotation_from_galactic
from anomaly.sky.maps.polarisation import refer_to_pole
from anomaly.sky.maps.sparse import SparseMaps
from anomaly.sky.patches.projection import compute_tangent_axes

GRIDDING_VARIANCE_PX = 1 / 3  # of the cubic B-spline
_HOLE_COUNT = 8
_COVERAGE_TOLERANCE = 1.25  # oversampled pixels get uneven weights, which are not holes
_MAX_SIZE_PX, _MIN_CONTEXT_PX, _MIN_SIZE_PX = 168, 16, 24
# Shapes are distorted by 7% at the corner of the widest core. The rest of a tile is context.
_MAX_CORE_DEG, _MAX_TILE_DEG = 60.0, 105.0


@dataclass(frozen=True)
class TileGrid:
    """Tiles with the pixel size of `nside`. Their cores partition the sphere in latitude rows."""

    nside: int
    oversampled: bool = False  # with twice as many pixels

    @property
    def pixel_deg(self) -> float:
        return compute_pixel_deg(self.nside) / (2**0.5 if self.oversampled else 1)

    @property
    def size_px(self) -> int:
        return int(
            np.clip(6 * round(_MAX_TILE_DEG / self.pixel_deg / 6), _MIN_SIZE_PX, _MAX_SIZE_PX)
        )

    @property
    def core_deg(self) -> float:
        return 180 / np.ceil(
            180 / min(_MAX_CORE_DEG, (_MAX_SIZE_PX - 2 * _MIN_CONTEXT_PX) * self.pixel_deg)
        )

    @property
    def margin(self) -> int:
        """The width in pixels of the border outside every core. Core edges are curved."""
        return max(1, int((self.size_px - 1.12 * self.core_deg / self.pixel_deg) / 2) - 1)

    @cached_property
    def _row_lengths(self) -> np.ndarray:
        lat = np.linspace(-90, 90, round(180 / self.core_deg) + 1)
        max_cos_lat = np.cos(np.radians((np.abs(lat) - self.core_deg / 2).clip(0)))
        return np.where(np.abs(lat) == 90, 1, np.ceil(360 * max_cos_lat / self.core_deg)).astype(
            int
        )

    def find_tile_indices(self, vectors: np.ndarray) -> np.ndarray:
        """Return the index of the tile whose core contains each (N, 3) Galactic vector."""
        lon, lat = to_lon_lat(vectors)
        row, lengths = np.rint((lat + 90) / self.core_deg).astype(int), self._row_lengths
        return (lengths.cumsum() - lengths)[row] + (lon / 360 * lengths[row]).astype(int)

    def compute_centres(self, tile_indices: np.ndarray) -> np.ndarray:
        """Return the (N, 3) Galactic centres of the tiles with `tile_indices`."""
        lengths, ends = self._row_lengths, self._row_lengths.cumsum()
        row = np.searchsorted(ends, tile_indices, side="right")
        lon = (tile_indices - ends[row] + lengths[row] + 0.5) * 360 / lengths[row]
        return to_unit_vectors(lon, row * self.core_deg - 90)

    def compute_directions(self, centres: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the (N, 3) Galactic vectors of pixel (`x`, `y`) in the tiles at `centres`."""
        plane = (np.stack([x, y], 1) - (self.size_px - 1) / 2) * np.radians(self.pixel_deg)
        squared_radius = np.square(plane).sum(1, keepdims=True).clip(max=4)
        local = np.hstack([1 - squared_radius / 2, plane * np.sqrt(1 - squared_radius / 4)])
        return np.einsum("ni,nij->nj", local, compute_tangent_axes(centres))


def grid_maps(
    maps: SparseMaps,
    centre: np.ndarray,
    step_deg: float,
    size_px: int,
    hole_rng: np.random.Generator | None = None,
    pedestals: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Grid HEALPix pixels onto a square image with a cubic B-spline kernel.

    Args:
        maps: The input maps.
        centre: The Galactic vector of the image centre.
        step_deg: The output pixel size. Its area must be at least half that of an input pixel.
        size_px: The image width.
        hole_rng: If set, draws random discs that are excluded, to imitate a mask.
        pedestals: A constant per channel, which is subtracted first.

    Returns:
        The (size_px, size_px, channels) image, with Q and U referred to the image axes, and the
            valid fraction of each pixel.
    """
    axes = compute_tangent_axes(centre[None])[0] @ get_rotation_from_galactic(maps.frame)
    step = np.radians(step_deg)
    rows = _find_nearby_rows(maps, axes, step * (size_px / 2 + 2))
    vectors, values = maps.compute_vectors(rows), maps.values.take(rows, axis=0)
    weights = maps.weights[rows]
    if pedestals is not None and pedestals.any():
        values -= pedestals
    if hole_rng is not None:
        offsets = hole_rng.uniform(-0.5, 0.5, (_HOLE_COUNT, 2)) * size_px * step
        hole_centres = axes[0] + offsets @ axes[1:]
        hole_centres /= np.linalg.norm(hole_centres, axis=1, keepdims=True)
        radii = step * np.exp(hole_rng.uniform(0, np.log(size_px / 8), _HOLE_COUNT))
        weights = weights * (vectors @ hole_centres.T < np.cos(radii)).all(axis=1)
    if maps.polarised:
        refer_to_pole(values, vectors, np.array([0.0, 0.0, 1.0]), axes[2])
    sums = np.zeros((size_px + 6, size_px + 6, values.shape[1] + 3), np.float32)
    _accumulate_samples(vectors, axes, values, weights, step, sums)
    image, weight = _compute_weighted_means(sums[3:-3, 3:-3])
    area_ratio = (compute_pixel_deg(maps.nside) / step_deg) ** 2
    return image, (
        weight * np.float32(area_ratio * _COVERAGE_TOLERANCE if area_ratio > 1 else area_ratio)
    ).clip(max=1)


def _find_nearby_rows(maps: SparseMaps, axes: np.ndarray, half_width: float) -> np.ndarray:
    """Return the rows in the coarse cells that may intersect a square of the projection."""
    nside = maps.nside
    while nside > 1 and hp.nside2resol(nside) < half_width / 16:
        nside //= 2
    radius = half_width + 1.5 * hp.max_pixrad(nside)
    cells = hp.query_disc(nside, axes[0], 2 * np.arcsin(min(radius / np.sqrt(2), 1)), nest=True)
    depth, right, up = axes @ hp.pix2vec(nside, cells, nest=True)
    inside = np.maximum(np.abs(right), np.abs(up)) <= radius * np.sqrt((1 + depth).clip(0) / 2)
    return maps.find_rows_within(cells[inside], nside)


@compile_kernel(inline="always", fastmath=True)
def _compute_spline_weights(t: float) -> tuple[float, float, float, float]:
    s = 1 - t
    return s * s * s / 6, 2 / 3 - t * t * (1 - t / 2), 2 / 3 - s * s * (1 - s / 2), t * t * t / 6


@compile_kernel(fastmath=True)
def _accumulate_samples(
    vectors: np.ndarray,
    axes: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    step: float,
    sums: np.ndarray,
) -> None:
    """Add each sample to its 4 × 4 nearest pixels: its values, its x and y offsets, and 1."""
    size, channels = len(sums), values.shape[1]
    depth = channels + 3
    flat, row_buffer = sums.reshape(-1), np.empty(4 * depth, np.float32)
    for n in range(len(vectors)):
        a, b, c = vectors[n, 0], vectors[n, 1], vectors[n, 2]
        cosine = a * axes[0, 0] + b * axes[0, 1] + c * axes[0, 2]
        scale = np.sqrt(2 / max(1 + cosine, 1e-9)) / step
        x = (a * axes[1, 0] + b * axes[1, 1] + c * axes[1, 2]) * scale + (size - 1) / 2
        y = (a * axes[2, 0] + b * axes[2, 1] + c * axes[2, 2]) * scale + (size - 1) / 2
        if cosine < -0.9 or not (1 <= x < size - 2 and 1 <= y < size - 2):
            continue
        column, row = int(x), int(y)
        x_weights, y_weights = _compute_spline_weights(x - column), _compute_spline_weights(y - row)
        for i in range(4):
            weight = np.float32(x_weights[i] * weights[n])
            for channel in range(channels):
                row_buffer[i * depth + channel] = weight * values[n, channel]
            row_buffer[i * depth + channels] = weight * (x - column + 1 - i)
            row_buffer[i * depth + channels + 2] = weight
        for j in range(4):
            for i in range(4):
                row_buffer[i * depth + channels + 1] = row_buffer[i * depth + channels + 2] * (
                    y - row + 1 - j
                )
            start, weight = (
                np.uint64(((row - 1 + j) * size + column - 1) * depth),
                np.float32(y_weights[j]),
            )
            for k in range(np.uint64(4 * depth)):
                flat[start + k] += weight * row_buffer[k]


@compile_kernel(fastmath=True)
def _compute_weighted_means(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Divide by the weights, and extrapolate each mean along the gradient to its pixel centre.

    Without the extrapolation, a smooth map would show the pattern of the HEALPix pixels.
    """
    size_px, channels = len(sums), sums.shape[2] - 3
    weight = sums[:, :, -1].copy()
    means = np.zeros(sums.shape, np.float32)
    for y in range(size_px):
        for x in range(size_px):
            if weight[y, x] > 1e-4:
                for channel in range(channels + 2):
                    means[y, x, channel] = sums[y, x, channel] / weight[y, x]
    image = np.zeros((size_px, size_px, channels), np.float32)
    for y in range(size_px):
        for x in range(size_px):
            if weight[y, x] <= 1e-4:
                continue
            left = x - 1 if x > 0 and weight[y, x - 1] > 1e-4 else x
            right = x + 1 if x < size_px - 1 and weight[y, x + 1] > 1e-4 else x
            below = y - 1 if y > 0 and weight[y - 1, x] > 1e-4 else y
            above = y + 1 if y < size_px - 1 and weight[y + 1, x] > 1e-4 else y
            x_span = right - left + means[y, right, channels] - means[y, left, channels]
            y_span = above - below + means[above, x, channels + 1] - means[below, x, channels + 1]
            dx = np.float32(means[y, x, channels] / max(x_span, 1.0))
            dy = np.float32(means[y, x, channels + 1] / max(y_span, 1.0))
            for c in range(channels):
                image[y, x, c] = (
                    means[y, x, c]
                    - dx * (means[y, right, c] - means[y, left, c])
                    - dy * (means[above, x, c] - means[below, x, c])
                )
    return image, weight
