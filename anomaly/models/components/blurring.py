"""Gaussian blurring and resizing of square images. A blur is two matrix products."""

from functools import cache

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor
from torch.nn import functional


@cache
def _get_blur_matrix(size_px: int, sigma_px: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # the cached tensor may later be used in training
        weights = gaussian_filter1d(np.eye(size_px), max(sigma_px, 1e-3), axis=0, truncate=5)
        return torch.tensor(weights, dtype=torch.float32, device=device)


def blur_images(images: Tensor, sigma_px: float) -> Tensor:
    """Blur (..., side, side) `images` with a Gaussian, reflecting them at the borders."""
    matrix = _get_blur_matrix(images.shape[-1], sigma_px, images.device)
    return matrix @ (images @ matrix.T)


def blur_valid_pixels(images: Tensor, valid: Tensor, sigma_px: float) -> tuple[Tensor, Tensor]:
    """Blur by normalised convolution. `images` must be 0 where `valid` is false.

    Returns:
        The weighted mean of the valid pixels, and the support: their fraction of the kernel weight.
    """
    support = blur_images(valid.float(), sigma_px)
    return blur_images(images, sigma_px) / support.clamp_min(1e-6), support


def erode_valid_mask(valid: Tensor, resolution_px: float) -> Tensor:
    """Exclude pixels within about one FWHM of an invalid one, where smoothing biases the map."""
    return blur_images(valid.float(), 0.5 * resolution_px) > 0.99


def resize_images(images: Tensor, size_px: int) -> Tensor:
    """Resample (B, C, n, n) `images` bilinearly to `size_px` pixels on each axis."""
    if images.shape[-1] == size_px:
        return images
    return functional.interpolate(images, size=size_px, mode="bilinear")
