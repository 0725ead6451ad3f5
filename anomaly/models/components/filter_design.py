"""Multi-band matched filters for round sources, as weighted sums of band-passed images.

An "octave" is the difference of two successive Gaussian blurs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from anomaly.covariance import estimate_tyler_covariance
from anomaly.models.components.blurring import blur_images, blur_valid_pixels

BLURS_FWHMS = (0.0, 0.35, 0.6, 1.0, 1.7, 2.85, 4.8)  # σ of the blurs, in FWHMs of the resolution
OCTAVE_COUNT = len(BLURS_FWHMS) - 1
# The interpolation error, as a fraction of the finest octave's variance. Without this white-noise
# term a filter would deconvolve the smoothing and respond to the pixel grid.
_INTERPOLATION_VARIANCE = 0.03


def compute_octaves(image: Tensor, valid: Tensor, resolution_px: float) -> Tensor:
    """Return the (B, octaves × bands, side, side) differences of Gaussians of `image`."""
    blurred = (
        blur_valid_pixels(image, valid, fwhms * resolution_px)[0] for fwhms in BLURS_FWHMS[1:]
    )
    levels = torch.stack([image, *blurred], 1)
    return (levels[:, :-1] - levels[:, 1:]).flatten(1, 2)


def estimate_background_covariance(samples: Tensor, blurs_px: Sequence[float]) -> Tensor:
    """Return the float64 covariance of (N, octaves × bands) `samples`, plus interpolation noise.

    Tyler's estimator is used so that neither bright dust nor an anomaly dominates.
    """
    band_count = samples.shape[1] // (len(blurs_px) - 1)
    covariance = torch.from_numpy(estimate_tyler_covariance(samples.double().numpy()))

    radius = round(3 * blurs_px[-1])
    impulse = torch.zeros(2 * radius + 1, 2 * radius + 1)
    impulse[radius, radius] = 1
    kernels = torch.stack([blur_images(impulse, sigma) for sigma in blurs_px])
    octaves = kernels.diff(dim=0).flatten(1).double()
    white_noise = octaves @ octaves.T / octaves[0].square().sum()
    finest = covariance[:band_count, :band_count].contiguous()
    return covariance + _INTERPOLATION_VARIANCE * torch.kron(white_noise, finest)


def compute_source_template(sigmas: Tensor, blurs: Sequence[float]) -> Tensor:
    """Return the (octaves × bands, bands) octave values at the centre of a unit-peak Gaussian.

    Args:
        sigmas: The σ of the source in each band.
        blurs: The σ of the blurs, in the same unit.
    """
    peaks = 1 / (1 + (torch.tensor(blurs, dtype=torch.float64)[:, None] / sigmas) ** 2)
    return torch.diag_embed(-peaks.diff(dim=0)).flatten(0, 1)


def solve_matched_filter(covariance: Tensor, template: Tensor) -> Tensor:
    """Return (bands, octaves × bands) weights that detect `template` with any spectrum.

    The weights are Tᵀ·C⁻¹, whitened so that the output channels are uncorrelated and have unit
    variance on the background.
    """
    weights = torch.linalg.solve(covariance, template).T
    return torch.linalg.solve(torch.linalg.cholesky(weights @ template), weights)


def compute_channel_rotation(covariances: Tensor) -> Tensor:
    """Return the rotation that sorts whitened channels from least to most stationary.

    The criterion is the variation over the sky of the (N, bands, bands) local `covariances`.
    Dust comes first and the CMB last.
    """
    variances, axes = torch.linalg.eigh(covariances.double())
    logarithms = (axes * variances.clamp_min(1e-6).log()[:, None]) @ axes.mT
    return torch.linalg.eigh((logarithms @ logarithms).mean(0)).eigenvectors.flip(1).T
