"""Calibration of filter statistics to a common scale, by quantile regression of their maxima."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

_QUANTILES = (0.1, 0.5, 0.9)  # a higher quantile would be determined by the anomalies
_GAUSSIAN_MAXIMA = (3.0, 3.7)  # the last two quantiles of a Gaussian patch's maximum, in σ
_MIN_LOG_WIDTH = 0.12  # between the logarithms of those two quantiles; 0.21 for a Gaussian
_MAX_WIDTH_RATIO = 2.0  # upper over lower width; bounds the former where sources are common
_ITERATIONS, _RIDGE, _MIN_RESIDUAL = 30, 10.0, 0.01


class PeakQuantiles(NamedTuple):
    """Linear models for three quantiles of the logarithm of a patch's maximum.

    Each field holds (statistics, 1 + context) coefficients: an intercept, then slopes.
    """

    low: Tensor
    median: Tensor
    high: Tensor

    @classmethod
    def fit(cls, peaks: Tensor, context: Tensor) -> Self:
        """Fit (N, statistics) positive maxima `peaks` on the (N, context) predictors."""
        log_peaks, design = peaks.log().T[..., None].double(), _add_intercept(context).double()
        return cls(*(_fit_quantile_regression(design, log_peaks, q).float() for q in _QUANTILES))

    def to_significance(self, maps: Tensor, context: Tensor) -> Tensor:
        """Convert (B, statistics, n, n) `maps` to approximately equivalent Gaussian σ."""
        design = _add_intercept(context)
        low, median, high = ((design @ w.to(maps.device).T)[..., None, None] for w in self)
        width = (high - median).minimum(_MAX_WIDTH_RATIO * (median - low)).clamp_min(_MIN_LOG_WIDTH)
        median_sigma, high_sigma = _GAUSSIAN_MAXIMA
        return median_sigma * (maps / median.exp()) ** (math.log(high_sigma / median_sigma) / width)


def _add_intercept(context: Tensor) -> Tensor:
    return torch.cat([context.new_ones(len(context), 1), context], 1)


def _fit_quantile_regression(design: Tensor, values: Tensor, quantile: float) -> Tensor:
    """Return (statistics, predictors) coefficients, by iteratively reweighted least squares.

    A ridge penalty shrinks the slopes that few patches constrain.
    """
    ridge = _RIDGE * torch.eye(design.shape[1], dtype=design.dtype, device=design.device)
    ridge[0, 0] = 0
    weights = torch.ones_like(values)
    for _ in range(_ITERATIONS):
        weighted = (design * weights).mT
        coefficients = torch.linalg.solve(weighted @ design + ridge, weighted @ values)
        residual = values - design @ coefficients
        weights = (quantile - (residual < 0).double()).abs() / residual.abs().clamp_min(
            _MIN_RESIDUAL
        )
    return coefficients[..., 0]
