"""The input corruption and loss terms of the sky paper, for (B, bands, side, side) images."""

import torch
from torch import Tensor
from torch.nn import functional


def corrupt_images(images: Tensor, noise_std: float, zeroed_fraction: float) -> Tensor:
    """Add noise and zero random pixels (eq. 5), rescaling as in dropout to preserve the mean."""
    keep_mask = torch.rand_like(images) >= zeroed_fraction
    return (images + noise_std * torch.randn_like(images)) * keep_mask / (1 - zeroed_fraction)


def compute_valid_mean(images: Tensor, valid: Tensor) -> Tensor:
    """Return each band's mean over the `valid` pixels, as (B, bands, 1, 1)."""
    counts = valid.sum(dim=(2, 3), keepdim=True).clamp(min=1)
    return (images * valid).sum(dim=(2, 3), keepdim=True) / counts


def l2_loss(target: Tensor, output: Tensor, valid: Tensor) -> Tensor:
    """Return half the squared error over `valid` pixels (eq. 9), averaged over the batch."""
    return ((target - output).square() * valid).sum() / (2 * len(target))


def kl_loss(target: Tensor, output: Tensor, valid: Tensor) -> Tensor:
    """Return the generalised Kullback-Leibler term of eq. 8, for signed, unnormalised pixels.

    Σ(u·log(u/û) − u + û) with u = softplus(y) is never negative, and 0 only where ŷ = y.
    """
    u, u_hat = (functional.softplus(y).clamp(min=1e-20) for y in (target, output))
    return ((u * (u.log() - u_hat.log()) - u + u_hat) * valid).sum() / len(target)
