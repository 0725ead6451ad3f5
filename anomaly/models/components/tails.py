"""Learned background distributions of filter outputs, fitted robustly against anomalies."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

OUTLIER_FRACTION = 0.01  # of the training pixels, which may belong to anomalies
_PEAK_OUTLIER_FRACTION = 0.02  # the same for block maxima


def mix_outlier_density(
    log_density: Tensor, values: Tensor, fraction: float, width: float, log_normaliser: float = 0.0
) -> Tensor:
    """Return the log density of a mixture with a broad Cauchy component, which absorbs anomalies.

    Args:
        log_density: The log density of the background at `values`.
        values: The standardised values.
        fraction: The mixture weight of the Cauchy component.
        width: Its half width at half maximum.
        log_normaliser: A constant that `log_density` omits.
    """
    log_cauchy = -torch.log1p((values / width).square()) - math.log(width * math.pi)
    log_weight = math.log1p(-fraction) + log_normaliser
    return torch.logaddexp(log_density + log_weight, log_cauchy + math.log(fraction))


class HyperbolicDistribution(nn.Module):
    """A density that is Gaussian up to a knee and exponential beyond it.

    Each channel learns a width and a knee: low for cirrus, high for noise and the CMB. The tail is
    at most exponential, so a sufficiently bright source is significant in any channel.

    Args:
        channel_shape: The shape of the channel dimensions.
    """

    def __init__(self, *channel_shape: int) -> None:
        super().__init__()
        self.log_width = nn.Parameter(torch.zeros(*channel_shape, 1, 1))
        self.log_knee = nn.Parameter(torch.ones(*channel_shape, 1, 1))

    def standardise_values(self, values: Tensor) -> Tensor:
        """Divide `values` by each channel's width."""
        return values * (-self.log_width).exp()

    def compute_chi_square(self, standardised: Tensor) -> Tensor:
        """Return −2·log(p(z) / p(0)) for the `standardised` values z."""
        square = standardised.square()
        return 2 * square / ((1 + square * (-2 * self.log_knee).exp()).sqrt() + 1)

    def compute_loss(self, values: Tensor) -> Tensor:
        """Return the negative log likelihood of each of the (..., *channels, n, n) `values`."""
        grid = torch.linspace(-30, 30, 241, device=values.device)
        area = 0.25 * torch.exp(-self.compute_chi_square(grid) / 2).sum(-1, keepdim=True)
        standardised = self.standardise_values(values)
        log_density = -self.compute_chi_square(standardised) / 2 - area.log()
        return self.log_width - mix_outlier_density(
            log_density, standardised, OUTLIER_FRACTION, 5.0
        )


class GumbelMaxima(nn.Module):
    """A Gumbel distribution for each statistic's maximum in a block of background.

    Its mode and width depend on the local context. This puts all statistics on one scale,
    whatever their tails and numbers of trials, both in clean sky and in cirrus.
    """

    def __init__(self, statistic_count: int, context_size: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(2 * statistic_count, context_size))
        self.offsets = nn.Parameter(torch.zeros(2 * statistic_count, 1))

    def forward(self, maps: Tensor, context: Tensor) -> Tensor:
        """Return the log return period of each value: the log number of blocks per exceedance.

        Args:
            maps: The (B, statistics, n, n) χ² maps.
            context: The (B, context_size, m, m) predictors, on a coarser grid.
        """
        mode, width = (
            functional.interpolate(parameter, maps.shape[-2:], mode="bilinear")
            for parameter in self._compute_mode_and_width(context)
        )
        return (maps - mode) / width

    def compute_loss(self, maps: Tensor, context: Tensor) -> Tensor:
        """Return the negative log likelihood of the height and cell of each quadrant's maximum.

        The result has the shape (B, statistics, 2, 2).
        """
        cells = _split_quadrants(functional.adaptive_max_pool2d(maps, context.shape[-1]))
        mode, width = map(_split_quadrants, self._compute_mode_and_width(context))
        maximum, index = cells.max(-1, keepdim=True)
        log_periods = (maximum - mode) / width
        log_period, width = log_periods.gather(-1, index), width.gather(-1, index)
        log_density = -log_period - torch.exp(-log_periods.clamp_min(-4)).mean(-1, keepdim=True)
        return (
            width.log() - mix_outlier_density(log_density, log_period, _PEAK_OUTLIER_FRACTION, 8.0)
        )[..., 0]

    def _compute_mode_and_width(self, context: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.weights @ context.flatten(2) + self.offsets
        mode, width = logits.unflatten(2, context.shape[2:]).chunk(2, dim=1)
        # The χ² of a Gaussian sky has a tail of width 2, which is the minimum. The upper bounds
        # stop a bright anomaly, which raises its own context, from being modelled as background.
        return 50 * torch.sigmoid(1.5 * mode - 1), 2 + 7 * torch.sigmoid(3 * width - 2)


def _split_quadrants(maps: Tensor) -> Tensor:
    """Reshape (B, C, m, m) to (B, C, 2, 2, m²/4)."""
    return maps.unflatten(3, (2, -1)).unflatten(2, (2, -1)).transpose(3, 4).flatten(4)
