"""Filters for extended patterns: sums along curves, and regions of excess power (textures)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from anomaly.models.components.blurring import blur_images
from anomaly.models.components.curves import create_ring_kernels, create_segment_kernels
from anomaly.models.components.tails import HyperbolicDistribution
from anomaly.samples import FWHM_PER_SIGMA

# (shape, length) pairs. Lengths are in units of `PatternFilters.radius_px`.
CURVES = (("line", 0.85), ("line", 1.7), ("edge", 1.3), ("ring", 1.3))
TEXTURES = (("texture", 0.47), ("texture", 0.94))
_PROFILE_SIGMAS_PX = {"line": 0.6, "edge": 1.2, "ring": 0.6}
_CLIP_SIGMAS = 4.0  # stops one bright source from triggering every curve through it
_NOISE_CHI_SQUARE = 4.0  # a lower χ² is consistent with noise


def combine_channels(chi_squares: Tensor, dim: int) -> Tensor:
    """Return the largest χ² along `dim`, plus each other one's excess over the noise level.

    Most anomalies appear in one or two channels, so a plain sum would mainly add noise.
    """
    excess = (
        chi_squares.clamp_min(_NOISE_CHI_SQUARE).sum(dim)
        - _NOISE_CHI_SQUARE * chi_squares.shape[dim]
    )
    return excess + chi_squares.amax(dim).clamp_max(_NOISE_CHI_SQUARE)


def _create_kernels(shape: str, length: float, radius_px: int) -> Tensor:
    """Return the (count, 2·radius_px + 2, 2·radius_px + 2) kernels for each angle or radius."""
    offsets, sigma_px = torch.arange(-radius_px - 0.5, radius_px + 1), _PROFILE_SIGMAS_PX[shape]
    if shape == "ring":
        radii_px = torch.arange(3.0, radius_px)
        # A thin ring is sensitive to centring, so each output pixel tries two centres.
        kernels = torch.cat(
            [create_ring_kernels(offsets + shift, radii_px, sigma_px) for shift in (-0.5, 0.5)]
        )
    else:
        angle_count = max(6, round(0.8 * length * radius_px))
        kernels = create_segment_kernels(
            shape,
            offsets,
            angle_count,
            length_px=length * radius_px,
            sigma_px=sigma_px,
            taper_slope=1,
        )
    # Adjacent input pixels are correlated, which raises the σ of a sum by a factor of about 1.6.
    return kernels / (1.6 * kernels.square().sum((1, 2), keepdim=True).sqrt())


class PatternResponses(NamedTuple):
    """The raw outputs of `PatternFilters`."""

    curves: tuple[Tensor, ...]  # for each of `CURVES`, (B, bands, angles or radii, n, n)
    excess_power: Tensor  # (B, textures, bands, n, n)


class PatternFilters(nn.Module):
    """Applies the curve and texture filters to whitened maps, with a stride of 2.

    Args:
        band_count: The number of channels.
        size_px: The size of the whitened maps.
        margin_px: The width of the border that the outputs omit.
    """

    kernels: Tensor

    def __init__(self, band_count: int, size_px: int, margin_px: int) -> None:
        super().__init__()
        self.radius_px, self.margin_px = min(size_px // 6, 12), margin_px
        families = [_create_kernels(shape, length, self.radius_px) for shape, length in CURVES]
        self.kernel_counts = [len(family) for family in families]
        self.register_buffer("kernels", torch.cat(families)[:, None], persistent=False)
        self.log_widths = nn.Parameter(torch.zeros(len(CURVES), band_count, 1, 1, 1))
        self.usual_power = nn.Parameter(torch.zeros(len(TEXTURES), band_count, 1, 1))  # baseline
        self.power_tails = HyperbolicDistribution(len(TEXTURES), band_count)

    def forward(self, whitened: Tensor) -> PatternResponses:
        """Filter the (B, bands, size_px, size_px) maps `whitened`."""
        whitened = whitened.clamp(-_CLIP_SIGMAS, _CLIP_SIGMAS)
        padded = functional.pad(whitened, [self.radius_px - self.margin_px] * 4)
        sums = functional.conv2d(padded.flatten(0, 1)[:, None], self.kernels, stride=2)
        curves = sums.unflatten(0, whitened.shape[:2]).split(self.kernel_counts, 2)
        return PatternResponses(curves, self._compute_excess_power(whitened.square()))

    def compute_chi_squares(self, responses: PatternResponses) -> Tensor:
        """Return (B, curves + textures, n, n) χ² maps, maximised over angle or radius."""
        curves = [
            combine_channels((sums * (-log_width).exp()).square_(), 1).amax(1, keepdim=True)
            for sums, log_width in zip(responses.curves, self.log_widths, strict=True)
        ]
        standardised = self.power_tails.standardise_values(responses.excess_power.clamp_min(0))
        return torch.cat(
            [*curves, combine_channels(self.power_tails.compute_chi_square(standardised), 2)], 1
        )

    def compute_loss(self, responses: PatternResponses, usable: Tensor) -> Tensor:
        """Return the negative log likelihood of `responses`, subsampled within `usable` pixels."""
        curves, excess_power = responses
        mask = (self._downsample_maps(blur_images(usable.float(), self.radius_px / 2)) > 0.9)[
            :, None
        ]
        loss = (
            self.power_tails.compute_loss(excess_power[..., ::3, ::3]) * mask[..., ::3, ::3]
        ).mean()
        for sums, log_width in zip(curves, self.log_widths, strict=True):
            square = (sums[..., ::5, ::5] * (-log_width).exp()).square()
            # Student's t with 11 degrees of freedom, weighted so that unit noise has width 1.
            pixel_losses = 6 * torch.log1p(square / 12) + 0.85 * log_width
            loss = loss + (pixel_losses * mask[..., ::5, ::5]).mean()
        return loss

    def _compute_excess_power(self, power: Tensor) -> Tensor:
        sigmas = [fwhm * self.radius_px / FWHM_PER_SIGMA for _, fwhm in TEXTURES]
        means = torch.stack(
            [self._downsample_maps(blur_images(power, sigma)) for sigma in sigmas], 1
        )
        # The cube root of a mean square is nearly Gaussian, with a width proportional to 1/σ.
        excess = (means + 1e-6) ** (1 / 3) - 1 - 0.1 * self.usual_power
        return excess * 2.5 * power.new_tensor(sigmas)[:, None, None, None]

    def _downsample_maps(self, maps: Tensor) -> Tensor:
        return functional.avg_pool2d(functional.pad(maps, [-self.margin_px] * 4), 2)
