"""The heavy-tailed background distribution of each filter statistic, as caused by cirrus."""

import math

import torch
from torch import Tensor, nn

from anomaly.models.components.tails import OUTLIER_FRACTION, mix_outlier_density

CONTEXT_SIZE = 5  # two log variances, the log brightness, the invalid fraction and the sign
_OUTLIER_WIDTH = 6.0
_LOG_GAUSSIAN_NORMALISER = -math.log(2 * math.pi) / 2
# The outlier component absorbs a foreground's far tail, so the fitted tail weight is too low. It
# gets a floor that rises with the log brightness. These values were tuned on the simulated sky.
_FLOOR, _FLOOR_SLOPE, _FLOOR_LOG_BRIGHTNESS = 0.15, 0.3, 1.0
_TEXTURE_FACTOR = 0.6  # on the tail weight of textures, which any nearby object inflates
_COUNTS_FACTOR = 2.0  # on that of count maps, whose noise has a heavier tail than is fitted
_CHANCE_WEIGHT_SQUARED = 0.006  # the squared tail weight that a Gaussian sky gives by chance


class JohnsonSU(nn.Module):
    """Johnson's SU distribution: asinh(s·z) / s is Gaussian, for a tail weight s.

    Each channel learns how s depends on the sign of z and on its context. The CMB and noise have
    s = 0, so their significance is unchanged.

    Args:
        channel_count: The number of whitened channels.
        shape: The shape of the filter family.
        has_counts: Whether a band holds counts.
    """

    def __init__(self, channel_count: int, shape: str, has_counts: bool) -> None:
        super().__init__()
        self.is_point = shape == "point"
        self.weight_factor = _TEXTURE_FACTOR if shape == "texture" else 1.0
        self.weight_factor *= _COUNTS_FACTOR if has_counts else 1.0
        self.log_heaviness = nn.Parameter(torch.full((channel_count,), -2.5))  # intercept of s
        self.slopes = nn.Parameter(torch.zeros(channel_count, CONTEXT_SIZE))

    def forward(self, values: Tensor, context: Tensor, has_foreground: bool) -> Tensor:
        """Convert (..., channels) `values` of unit trimmed variance to equivalent Gaussian σ."""
        if self.is_point:
            # Use the lighter tail: the heavier one is real sources, unless it includes cirrus.
            sign = -self.slopes[:, -1:].sign()
            sign[0] *= not has_foreground
            context = torch.cat([context[..., :-1], sign.expand_as(context[..., -1:])], -1)
        learned = (self._compute_tail_weight(context).square() - _CHANCE_WEIGHT_SQUARED).clamp_min(
            1e-8
        )
        weight_squared = learned * self.weight_factor**2
        if has_foreground:  # it leaks into every channel but the last, the most stationary one
            excess = (context[..., :-1, 2] - _FLOOR_LOG_BRIGHTNESS).clamp_min(0)
            weight_squared[..., :-1] += _FLOOR**2 + (_FLOOR_SLOPE * excess).square()
        weight = weight_squared.sqrt()
        return torch.asinh(weight * _approximate_trimmed_rms(learned) * values) / weight

    def compute_loss(self, values: Tensor, context: Tensor) -> Tensor:
        """Return the negative log likelihood of each of `values`, allowing for outliers."""
        weight = self._compute_tail_weight(context)
        rms = _approximate_trimmed_rms(weight.square())
        scaled = weight * rms * values
        log_density = rms.log() - ((scaled.asinh() / weight).square() + scaled.square().log1p()) / 2
        return -mix_outlier_density(
            log_density, values, OUTLIER_FRACTION, _OUTLIER_WIDTH, _LOG_GAUSSIAN_NORMALISER
        )

    def _compute_tail_weight(self, context: Tensor) -> Tensor:
        logit = self.log_heaviness + 0.5 * (context * self.slopes).sum(-1)
        return 1.2 * torch.sigmoid(logit.clamp_min(-8))


def _approximate_trimmed_rms(weight_squared: Tensor) -> Tensor:
    """Return the trimmed rms of the distribution with this squared tail weight."""
    return 1 + 0.3 * weight_squared
