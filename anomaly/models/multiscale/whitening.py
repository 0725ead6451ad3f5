"""Round matched filters for one pyramid level, normalised to unit variance at every pixel."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from anomaly.models.components import filter_design
from anomaly.models.components.covariance import (
    compute_whitening_matrix,
    estimate_robust_covariance,
    shrink_to_identity,
)
from anomaly.models.multiscale.local_variance import (
    CELL_CENTRES,
    CELL_PX,
    ForegroundTracer,
    compute_variance_predictors,
    fit_local_slopes,
)
from anomaly.samples import FWHM_PER_SIGMA, TileLevel, Tiles

_BLURS_PX = (0.0, 0.7, 1.2, 2.0, 3.4)  # σ of the blurs whose differences are the octaves
_OCTAVE_COUNT = len(_BLURS_PX) - 1
_BORDER_PX = 6  # width of the edge effects at a tile's border
_PRIOR_SAMPLES = 30  # weight of the all-sky covariance relative to a tile's samples
_MIN_PIXELS_PER_WEIGHT = 12
_MAX_COVARIANCE_SAMPLES = 20_000
_RIDGE = 0.002


class FilteredTiles(NamedTuple):
    """The output of `TileWhitening`. The axis `sizes` runs over the sizes of the round source."""

    whitened: Tensor  # (B, sizes, channels, side, side), not yet corrected for holes
    inverse_rms: Tensor  # same shape: the local factor that was applied to `whitened`
    log_variance: Tensor  # (B, sizes, channels, cells, cells); 0 on typical sky
    rms_ratio: Tensor  # same shape: the local rms over the tile's, at least 1
    brightness: Tensor  # (B, 1, cells, cells)
    leakage: Tensor  # like `log_variance`: the multiple of the first channel that was subtracted
    to_flux: Tensor  # (B, sizes, bands, channels): maps `whitened` × rms to each band's flux
    high_passed: Tensor  # (B, bands, side, side): each band minus its blur with σ = 2 pixels
    invalid_fraction: Tensor  # (B, 2, side, side): in a narrow and in a wide window
    usable: Tensor  # (B, 1, side, side) bool


class _TileOctaves(NamedTuple):
    octaves: Tensor  # (B, octaves × bands, side, side)
    smoothed: Tensor  # (B, bands, cells, cells)
    invalid_fraction: Tensor
    valid: Tensor  # (B, 1, side, side) bool; excludes the tile's border
    usable: Tensor  # `valid`, and away from holes


class TileWhitening(nn.Module):
    """Filters a tile's bands into uncorrelated channels, ordered from least to most stationary.

    Args:
        level: The pyramid level.
        sizes_px: The intrinsic FWHM of each round source; 0 for a point source.
    """

    weights: Tensor  # (sizes, channels, octaves × bands); 0 until `design_filters` succeeds
    to_flux: Tensor  # (sizes, bands, channels)
    local: Tensor  # (sizes, channels, 3 × channels + 1): coefficients of the local log variance

    def __init__(self, level: TileLevel, sizes_px: Sequence[float]) -> None:
        super().__init__()
        self.level, self.sizes_px, band_count = level, sizes_px, len(level.point_px)
        shape = len(sizes_px), band_count
        self.register_buffer("weights", torch.zeros(*shape, _OCTAVE_COUNT * band_count))
        self.register_buffer("to_flux", torch.zeros(*shape, band_count))
        self.register_buffer("local", torch.zeros(*shape, 3 * band_count + 1))
        self.brightness = ForegroundTracer(band_count, is_finest=sizes_px[0] == 0)
        self.log_hole_weights = nn.Parameter(torch.zeros(*shape, 2))

    @torch.no_grad()
    def design_filters(self, batches: Sequence[Tiles]) -> None:
        """Fit the filters and the local variance by least squares, unless pixels are too few."""
        if batches[0].searched_px < _MIN_PIXELS_PER_WEIGHT * _OCTAVE_COUNT * 3:
            return
        chunks = [self._compute_octaves(tiles) for tiles in batches]
        samples = torch.cat(
            [
                chunk.octaves[CELL_CENTRES].movedim(1, -1)[chunk.usable[CELL_CENTRES][:, 0]]
                for chunk in chunks
            ]
        )
        if len(samples) < _MIN_PIXELS_PER_WEIGHT * self.weights.shape[2]:
            return
        smoothed = torch.cat(
            [chunk.smoothed.movedim(1, -1)[chunk.valid[CELL_CENTRES][:, 0]] for chunk in chunks]
        )
        self.brightness.fit(smoothed)
        samples = samples[:: 1 + len(samples) // _MAX_COVARIANCE_SAMPLES].cpu()
        covariance = filter_design.estimate_background_covariance(samples, _BLURS_PX)
        point_px = torch.tensor(self.level.point_px, dtype=torch.float64)
        sigmas = [(point_px**2 + size**2).sqrt() / FWHM_PER_SIGMA for size in self.sizes_px]
        templates = [
            filter_design.compute_source_template(sigma, _BLURS_PX) / (2 * torch.pi * sigma**2)
            for sigma in sigmas
        ]
        weights = torch.stack(
            [filter_design.solve_matched_filter(covariance, template) for template in templates]
        )
        self.weights.copy_(weights)
        tile_covariances = torch.cat(
            [self._estimate_tile_covariance(chunk) for chunk in chunks]
        ).cpu()
        for index, template in enumerate(templates):
            rotation = self._compute_rotation(
                tile_covariances[:, index], weights[index], covariance, template
            )
            rotated = rotation @ weights[index]
            self.weights[index], self.to_flux[index] = rotated, torch.linalg.inv(rotated @ template)
        self._fit_local_variance(chunks)

    def _compute_rotation(
        self, tile_covariances: Tensor, weights: Tensor, covariance: Tensor, template: Tensor
    ) -> Tensor:
        """Return a rotation that puts the foreground first and the most stationary channel last."""
        if not self.brightness.has_tracer_band:
            return filter_design.compute_channel_rotation(tile_covariances)
        band, band_count = int(self.brightness.slopes.argmax()), len(weights)
        columns = slice(band, None, band_count)  # the octaves of the tracer band
        tracer = filter_design.solve_matched_filter(
            covariance[columns, columns], template[columns, band, None]
        )[0]
        first = weights @ covariance[:, columns] @ tracer
        complement = torch.linalg.qr(first[:, None], "complete").Q.T[1:]
        projected = complement @ tile_covariances.double() @ complement.T
        others = filter_design.compute_channel_rotation(projected) @ complement
        return torch.cat([functional.normalize(first[None]), others])

    def _fit_local_variance(self, chunks: Sequence[_TileOctaves]) -> None:
        """Fit a ridge regression of each cell's log energy on its neighbourhood."""
        moments = products = count = self.local.new_zeros(())
        for chunk in chunks:
            brightness = self.brightness(chunk.smoothed, chunk.valid[CELL_CENTRES])
            cells = compute_variance_predictors(
                self._decorrelate_channels(chunk)[0], chunk.valid, brightness
            )
            predictors = (cells.predictors * cells.weight).flatten(3)
            energy = (cells.energy.clamp(-5, 7) * cells.weight).flatten(3)
            moments = moments + (predictors @ predictors.mT).sum(0)
            products = products + (predictors @ energy.mT).sum(0)
            count = count + cells.weight.square().sum()
        ridge = (_RIDGE * count + 30) * torch.eye(self.local.shape[2], device=count.device)
        slopes = torch.linalg.solve(moments + ridge, products).mT
        # In a stationary channel, such as the CMB, the slopes are only noise, so shrink them to 0.
        response = slopes[..., : 2 * slopes.shape[1] + 1].sum(2, keepdim=True)
        self.local.copy_(slopes * (5 * response - 0.5).clamp(0, 1))

    @torch.no_grad()
    def forward(self, tiles: Tiles) -> FilteredTiles:
        """Filter `tiles`, and divide the outputs by their predicted local rms."""
        chunk = self._compute_octaves(tiles)
        values, matrix, leakage = self._decorrelate_channels(chunk)
        brightness = self.brightness(chunk.smoothed, chunk.valid[CELL_CENTRES])
        _, mean, predictors, _ = compute_variance_predictors(values, chunk.valid, brightness)
        excess = (self.local @ predictors.flatten(3)).unflatten(3, predictors.shape[3:])
        log_rms = (mean + excess) / 2
        inverse_rms = _upsample_cells((-log_rms).exp())
        tile_log_rms = -matrix.diagonal(dim1=-2, dim2=-1).log()[..., None, None]
        return FilteredTiles(
            whitened=values.mul_(inverse_rms),
            inverse_rms=inverse_rms,
            log_variance=2 * (log_rms + tile_log_rms),
            rms_ratio=(excess / 2).exp().clamp_min(1),
            brightness=brightness,
            leakage=leakage,
            to_flux=self.to_flux @ torch.linalg.inv(matrix),
            high_passed=chunk.octaves.unflatten(1, (_OCTAVE_COUNT, -1))[:, :3].sum(1),
            invalid_fraction=chunk.invalid_fraction,
            usable=chunk.usable,
        )

    def compute_hole_variance(self, invalid_fraction: Tensor) -> Tensor:
        """Return the factor by which each filter's variance rises near invalid pixels."""
        added = self.log_hole_weights.exp() @ invalid_fraction.flatten(2)[:, None]
        return added.unflatten(3, invalid_fraction.shape[2:]) + 1

    def _compute_octaves(self, tiles: Tiles) -> _TileOctaves:
        """Compute the differences of Gaussians of the valid pixels, by normalised convolution."""
        stacked = torch.cat([tiles.image * tiles.coverage, tiles.coverage], 1)
        stacked = stacked.contiguous(memory_format=torch.channels_last)
        blurred = [_blur_zero_padded(stacked, sigma).contiguous() for sigma in _BLURS_PX[1:]]
        support = [maps[:, -1:] for maps in blurred]
        means = [maps[:, :-1] / maps[:, -1:].clamp_min(1e-6) for maps in blurred]
        covered = tiles.coverage > 0.3
        octaves = torch.cat(
            [fine - coarse for fine, coarse in pairwise([tiles.image, *means])], 1
        ).mul_(covered)
        invalid_fraction = (1 - torch.cat([support[1], support[3]], 1)).clamp(0, 1)
        invalid_fraction[:, 1].square_()
        # Where holes are dense, lower the threshold so that half of the pixels remain usable.
        median_support = (
            support[2].masked_fill(~covered, torch.nan)[CELL_CENTRES].flatten(1).nanmedian(1)
        )
        min_support = (0.98 * median_support.values).clamp_max(0.9)[:, None, None, None]
        valid = torch.zeros_like(covered)
        border = min(_BORDER_PX, self.level.side // 8)
        inner = ..., slice(border, -border), slice(border, -border)
        valid[inner] = tiles.coverage[inner] > 0.6
        usable = valid & (support[2] >= min_support)
        return _TileOctaves(octaves, means[2][CELL_CENTRES], invalid_fraction, valid, usable)

    def _estimate_tile_covariance(self, chunk: _TileOctaves) -> Tensor:
        """Return the (B, sizes, channels, channels) covariance of each tile's filter outputs."""
        size_count, channel_count = self.weights.shape[:2]
        outputs = self.weights.flatten(0, 1) @ chunk.octaves[CELL_CENTRES].flatten(2)
        usable = chunk.usable[CELL_CENTRES].flatten(2).repeat_interleave(size_count, 0)
        covariance = estimate_robust_covariance(
            outputs.view(len(usable), channel_count, -1), usable, 0.995, iterations=2
        )
        shrunk = shrink_to_identity(covariance, usable.sum(2, keepdim=True), _PRIOR_SAMPLES)
        return shrunk.unflatten(0, (-1, size_count))

    def _decorrelate_channels(self, chunk: _TileOctaves) -> tuple[Tensor, Tensor, Tensor]:
        """Return the filter outputs whitened per tile, the whitening matrix and the leakage.

        The dust spectrum varies within a tile, so each channel is also regressed locally on the
        first.
        """
        matrix = compute_whitening_matrix(self._estimate_tile_covariance(chunk))
        values = (matrix @ self.weights).flatten(1, 2) @ chunk.octaves.flatten(2)
        values = values.view(*matrix.shape[:3], *chunk.octaves.shape[2:])
        leakage = torch.zeros_like(values[CELL_CENTRES])
        if self.brightness.has_tracer_band:
            leakage[:, :, 1:] = fit_local_slopes(values[CELL_CENTRES], chunk.usable[CELL_CENTRES])
            values[:, :, 1:].addcmul_(
                _upsample_cells(leakage[:, :, 1:]), values[:, :, :1], value=-1
            )
        return values, matrix, leakage


def _upsample_cells(cells: Tensor) -> Tensor:
    """Interpolate (B, sizes, channels, cells, cells) maps to pixels."""
    pixels = functional.interpolate(cells.flatten(1, 2), scale_factor=CELL_PX, mode="bilinear")
    return pixels.unflatten(1, cells.shape[1:3])


def _blur_zero_padded(images: Tensor, sigma_px: float) -> Tensor:
    radius, channel_count = math.ceil(3.5 * sigma_px), images.shape[1]
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernel = (-(offsets / sigma_px).square() / 2).softmax(0).repeat(channel_count, 1, 1, 1)
    images = functional.conv2d(images, kernel, padding=(0, radius), groups=channel_count)
    return functional.conv2d(images, kernel.mT, padding=(radius, 0), groups=channel_count)
