"""Predictors of the local background variance, computed on a grid of 3 × 3 pixel cells."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

CELL_PX = 3
CELL_CENTRES = (..., slice(1, None, CELL_PX), slice(1, None, CELL_PX))  # indexes a map
_NEAR_CELLS, _FAR_CELLS = 1.5, 4.0  # σ of the two averaging windows
_SLOPE_CELLS, _SLOPE_RIDGE = 3.0, 0.02
_MIN_TAIL_RATIO = 2.0  # upper over lower tail width, above which a band traces a foreground
_MAX_SOURCE_LOG_BRIGHTNESS = 0.7  # the most that a source may add to that of its neighbourhood


class VariancePredictors(NamedTuple):
    """The variables of the local variance regression.

    Energies are logarithmic, so that even a very bright source barely shifts their means.
    """

    energy: Tensor  # (B, sizes, channels, cells, cells), relative to `mean`
    mean: Tensor  # (B, sizes, channels, 1, 1): the tile's mean log energy
    predictors: Tensor  # (B, sizes, 3 × channels + 1, cells, cells)
    weight: Tensor  # (B, 1, 1, cells, cells): the valid fraction of each cell


class ForegroundTracer(nn.Module):
    """Computes the log brightness of the most skewed band, with which cirrus variance rises.

    The output is 0 on typical sky, and everywhere if no band is skewed.

    Args:
        band_count: The number of bands.
        is_finest: Whether this is the finest level, in which any local excess is a source.
    """

    slopes: Tensor
    offset: Tensor

    def __init__(self, band_count: int, is_finest: bool) -> None:
        super().__init__()
        self.is_finest = is_finest
        self.register_buffer("slopes", torch.zeros(band_count))
        self.register_buffer("offset", torch.ones(()))

    @property
    def has_tracer_band(self) -> bool:
        """Whether there are several bands, of which one traces a foreground."""
        return len(self.slopes) > 1 and bool(self.slopes.any())

    def fit(self, samples: Tensor) -> None:
        """Select and normalise the tracer band from (N, bands) smoothed pixels."""
        floor, low, median, high = samples.quantile(samples.new_tensor([0.01, 0.05, 0.5, 0.95]), 0)
        tail_ratio, band = ((high - median) / (median - low + 1e-12)).max(0)
        if tail_ratio > _MIN_TAIL_RATIO and median[band] > low[band]:
            self.slopes[band] = 0.8 / (median - floor)[band]
            self.offset.copy_(1 - self.slopes[band] * median[band])

    def forward(self, smoothed: Tensor, valid: Tensor) -> Tensor:
        """Map (B, bands, cells, cells) `smoothed` pixels to (B, 1, cells, cells)."""
        brightness = torch.einsum("c,bcyx->byx", self.slopes, smoothed)[:, None] + self.offset
        log_brightness, weight = brightness.clamp_min(0.2).log(), valid.float()
        total_weight = _sum_annulus(weight, _NEAR_CELLS).clamp_min(1e-4)
        local_mean = _sum_annulus(log_brightness * weight, _NEAR_CELLS) / total_weight
        if self.is_finest:
            return local_mean
        return log_brightness.minimum(local_mean + _MAX_SOURCE_LOG_BRIGHTNESS)


def compute_variance_predictors(
    values: Tensor, valid: Tensor, brightness: Tensor
) -> VariancePredictors:
    """Compute each cell's log energy and its predictors.

    Args:
        values: The (B, sizes, channels, side, side) filtered maps.
        valid: The (B, 1, side, side) mask.
        brightness: The (B, 1, cells, cells) output of `ForegroundTracer`.
    """
    weight = _average_cells(valid.float())[:, None]
    squares = _average_cells(values.square().mul_(valid[:, None]))
    energy = (squares / weight.clamp_min(0.1) + 0.01).log()
    total_weight = weight.sum((3, 4), keepdim=True).clamp_min(1e-6)
    mean, mean_brightness = (
        (maps * weight).sum((3, 4), keepdim=True) / total_weight
        for maps in (energy, brightness[:, None])
    )
    energy = energy - mean
    near, far = (
        _sum_annulus(energy * weight, sigma) / (_sum_annulus(weight, sigma) + 0.02)
        for sigma in (_NEAR_CELLS, _FAR_CELLS)
    )
    finest = near[:, :1] - near  # the finest size has the most samples, so it tracks cirrus best
    excess_brightness = 2 * (brightness[:, None] - mean_brightness).expand_as(near[:, :, :1])
    return VariancePredictors(
        energy, mean, torch.cat([excess_brightness, near, far, finest], 2), weight
    )


def fit_local_slopes(samples: Tensor, usable: Tensor) -> Tensor:
    """Locally regress (B, sizes, channels, cells, cells) `samples` on their first channel."""
    first, others = samples[:, :, :1], samples[:, :, 1:]
    weight = usable[:, None] / (1 + samples.square().mean(2, keepdim=True))  # bounds each influence
    products = _sum_annulus(others * (first * weight), _SLOPE_CELLS)
    return products / (_sum_annulus(first.square() * weight, _SLOPE_CELLS) + _SLOPE_RIDGE)


def _average_cells(maps: Tensor) -> Tensor:
    cell_count = maps.shape[-1] // CELL_PX
    pool = torch.eye(cell_count, device=maps.device).repeat_interleave(CELL_PX, 0) / CELL_PX
    return pool.T @ (maps @ pool)


def _sum_annulus(cells: Tensor, sigma: float) -> Tensor:
    """Sum with Gaussian weights, omitting the central 3 × 3 cells to exclude the source itself."""
    index = torch.arange(cells.shape[-1], device=cells.device)
    distance = (index[:, None] - index).abs()
    kernel = torch.exp(-(distance.clamp_max(4 * sigma) / sigma).square() / 2) / (2.5 * sigma)
    kernel = kernel * (distance < 4 * sigma)
    centre = kernel * (distance <= 1)
    return kernel @ cells @ kernel - centre @ cells @ centre
