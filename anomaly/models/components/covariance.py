"""Robust per-image covariance across bands, and the matrix that whitens it."""

from functools import cache

import torch
from scipy.stats import chi2
from torch import Tensor


def compute_whitening_matrix(covariance: Tensor) -> Tensor:
    """Return the lower triangular W with W·C·Wᵀ = I, regularised for empty or duplicate bands."""
    variances = covariance.diagonal(dim1=-2, dim2=-1)
    factor, _ = torch.linalg.cholesky_ex(covariance + torch.diag_embed(1e-5 * variances + 1e-12))
    identity = torch.eye(covariance.shape[-1], device=covariance.device)
    return torch.linalg.solve_triangular(factor, identity, upper=False)


def estimate_robust_covariance(
    samples: Tensor, usable: Tensor, inlier_fraction: float, iterations: int = 4
) -> Tensor:
    """Estimate covariances by iterative trimming, as in the minimum covariance determinant.

    Args:
        samples: Zero-mean samples, (B, bands, N).
        usable: A (B, 1, N) mask of the samples to consider.
        inlier_fraction: Each iteration drops the samples beyond this quantile of a Gaussian with
            the same median Mahalanobis distance.
        iterations: The number of trimming iterations.

    Returns:
        The (B, bands, bands) covariances, corrected for the variance that trimming removes.
    """
    limit_in_medians, retained_variance = _compute_trimming_factors(
        samples.shape[1], inlier_fraction
    )
    inliers = usable
    for iteration in range(iterations + 1):
        covariance = (samples * inliers) @ samples.mT / inliers.sum(2, keepdim=True).clamp_min(1)
        if iteration < iterations:
            distance = (
                (compute_whitening_matrix(covariance) @ samples).square().sum(1, keepdim=True)
            )
            median = distance.masked_fill(~usable, torch.nan).nanmedian(2, keepdim=True).values
            inliers = usable & (distance <= median * limit_in_medians)
    return covariance / retained_variance


def shrink_to_identity(covariance: Tensor, sample_count: Tensor, prior_count: int) -> Tensor:
    """Average `covariance` and the identity, with the weights `sample_count` and `prior_count`."""
    identity = torch.eye(covariance.shape[-1], device=covariance.device)
    return (sample_count * covariance + prior_count * identity) / (sample_count + prior_count)


@cache
def _compute_trimming_factors(band_count: int, inlier_fraction: float) -> tuple[float, float]:
    """Return a Gaussian's χ² limit over its median χ², and its variance fraction below that."""
    limit = chi2.ppf(inlier_fraction, band_count)
    return limit / chi2.median(band_count), chi2.cdf(limit, band_count + 2) / inlier_fraction
