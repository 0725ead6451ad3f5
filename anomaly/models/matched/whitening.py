"""Normalisation of one scale's filter outputs by their local covariance and variance."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from anomaly.models.components.blurring import blur_images, resize_images
from anomaly.models.components.covariance import (
    compute_whitening_matrix,
    estimate_robust_covariance,
    shrink_to_identity,
)
from anomaly.models.components.tails import HyperbolicDistribution

_PRIOR_SAMPLES = 10  # weight of the all-sky covariance relative to a patch's samples
_ANNULUS_SIGMAS = (2.0, 3.5)  # σ of the inner and outer Gaussians, in σ of the source
_COMPRESSION_RMS = 2.0  # above this amplitude, a neighbour's power counts logarithmically
_CLIP_RMS = 3.0  # amplitudes are clipped here, or a bright source's side lobes would suppress it


class DecorrelatedChannels(NamedTuple):
    """Filter outputs that are decorrelated within each patch."""

    values: Tensor  # (B, bands, size, size), of unit variance
    rms: Tensor  # (B, bands, 1, 1) before normalisation; 1 on typical sky
    compressed_power: Tensor  # the clipped and log-compressed square of `values`
    usable: Tensor  # (B, 1, size, size) bool


class PatchWhitening(nn.Module):
    """Decorrelates one scale's filter outputs and predicts their local variance.

    Args:
        band_count: The number of bands, which is also the number of channels.
        image_size: The image size in pixels.
        sigma_px: The σ of the source, in image pixels.

    Attributes:
        size: The size of this scale's grid, a multiple of 6.
        sigma_px: The σ of the source on that grid.
    """

    def __init__(self, band_count: int, image_size: int, sigma_px: float) -> None:
        super().__init__()
        self.size = max(24, 6 * round(image_size / 6 / max(1, sigma_px / 1.05)))
        self.sigma_px = sigma_px * self.size / image_size
        # A channel's variance is a constant plus a weighted sum of every channel's energy in an
        # annulus at this scale, in an annulus at the finest scale, and in the entire patch.
        diagonal = 5 * torch.eye(band_count) - 6
        initial = [
            diagonal,
            torch.full_like(diagonal, -6),
            diagonal,
            torch.full((band_count, 1), -1.5),
        ]
        self.log_weights = nn.Parameter(torch.cat(initial, 1))
        self.tails = HyperbolicDistribution(band_count)

    def estimate_patch_covariance(self, filtered: Tensor, usable: Tensor) -> Tensor:
        """Return each patch's (B, bands, bands) covariance, shrunk towards the all-sky identity."""
        margin = max(2, min(round(2 * self.sigma_px), self.size // 6))
        step = 2 if self.size > 30 else 1
        inner = slice(margin, -margin, step)
        usable = usable[..., inner, inner].flatten(2)
        covariance = estimate_robust_covariance(
            filtered[..., inner, inner].flatten(2), usable, 0.995
        )
        independent_count = usable.sum(2, keepdim=True) * (step / (2 * self.sigma_px)) ** 2
        return shrink_to_identity(covariance, independent_count, _PRIOR_SAMPLES)

    def decorrelate_channels(self, filtered: Tensor, usable: Tensor) -> DecorrelatedChannels:
        """Regress each channel on the preceding ones within each patch, and keep the residuals."""
        matrix = compute_whitening_matrix(self.estimate_patch_covariance(filtered, usable))
        values = (matrix @ filtered.flatten(2)).view_as(filtered)
        rms = 1 / matrix.diagonal(dim1=1, dim2=2)[..., None, None]
        power = (values / _COMPRESSION_RMS).square().clamp_max((_CLIP_RMS / _COMPRESSION_RMS) ** 2)
        return DecorrelatedChannels(values, rms, torch.log1p(power), usable)

    def predict_variance(
        self, channels: DecorrelatedChannels, finest: DecorrelatedChannels
    ) -> Tensor:
        """Return the expected (B, bands, size, size) variance of `channels.values`."""
        # The finest scale has the most independent samples, so it tracks the dust most closely.
        finest_factor = 2.0 if finest is channels else 0.6
        energies = [
            self._compute_annulus_energy(channels, channels.usable, self.sigma_px),
            self._compute_annulus_energy(finest, channels.usable, finest_factor * self.sigma_px),
        ]
        annulus_weights, patch_weights = self.log_weights.exp().tensor_split(
            [2 * channels.rms.shape[1]], dim=1
        )
        variance = annulus_weights @ torch.cat(energies, 1).flatten(2)
        variance = (
            variance + patch_weights[:, :-1] @ channels.rms[..., 0].square() + patch_weights[:, -1:]
        )
        return variance.view_as(channels.values) / channels.rms.square()

    def _compute_annulus_energy(
        self, channels: DecorrelatedChannels, usable: Tensor, sigma_px: float
    ) -> Tensor:
        """Average the energy over an annulus, so that a source does not raise its own variance."""
        inner, outer = (factor * sigma_px for factor in _ANNULUS_SIGMAS)
        stacked = torch.cat(
            [resize_images(channels.compressed_power, self.size) * usable, usable.float()], 1
        )
        sums = (
            blur_images(stacked, outer) - blur_images(stacked, inner) * (inner / outer) ** 2
        ).clamp_min(0)
        # With few usable neighbours, this tends to the compressed power of unit noise.
        mean_power = (sums[:, :-1] + 0.002) / (sums[:, -1:] + 0.01)
        return mean_power.expm1() * (_COMPRESSION_RMS * channels.rms).square()
