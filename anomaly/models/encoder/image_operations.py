"""Batched image operations and random draws, on the device of their input.

A position in a stamp is a complex number x + iy, with both components between −1 and 1.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional


def create_pixel_grid(images: Tensor) -> Tensor:
    """Return the (size_px, size_px) complex positions of the pixel centres of `images`."""
    size_px = images.shape[-1]
    axis = (2 * torch.arange(size_px, device=images.device) + 1) / size_px - 1
    return torch.complex(*torch.meshgrid(axis, axis, indexing="xy"))


def abs_squared(position: Tensor) -> Tensor:
    return position.real.square() + position.imag.square()


def sample_images(images: Tensor, positions: Tensor, padding: str = "zeros") -> Tensor:
    """Interpolate each image bilinearly at its (B, 1, height, width) `positions`."""
    grid = torch.view_as_real(positions[:, 0])
    return functional.grid_sample(images, grid, padding_mode=padding, align_corners=False)


def blur_images(images: Tensor, sigma_px: float | Tensor) -> Tensor:
    """Apply a Gaussian filter. `sigma_px` is a scalar, or (B, 1, 1, 1) for one per image."""
    kernel = build_blur_matrix(images.shape[-1], sigma_px, images)
    return kernel @ images @ kernel.mT


def build_blur_matrix(length: int, sigma_px: float | Tensor, like: Tensor) -> Tensor:
    """Return the matrix that blurs an axis of `length`, with the device and dtype of `like`."""
    axis = torch.arange(length, device=like.device, dtype=like.dtype)
    kernel = evaluate_gaussian((axis - axis[:, None]).square() / sigma_px**2)
    return kernel / kernel.sum(-1, keepdim=True)


def evaluate_gaussian(squared_z: Tensor) -> Tensor:
    """Return exp(−`squared_z` / 2), clamped above underflow because denormals are slow on a CPU."""
    return squared_z.clamp(max=40).mul(-0.5).exp()


def compute_peak(images: Tensor) -> Tensor:
    """Return the (B, 1, 1, 1) maximum of each image, at least 0.001."""
    return images.amax((1, 2, 3), keepdim=True).clamp(min=1e-3)


def estimate_sky_and_noise(images: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate each image's sky level and noise from low quantiles of a subgrid of its pixels."""
    step = max(1, images.shape[-1] // 14)
    pixels = images[..., ::step, ::step].flatten(2).sort().values[..., None, None]
    low, sky = (pixels[:, :, int(quantile * pixels.shape[2])] for quantile in (0.12, 0.4))
    return sky, sky - low


def draw_uniform(images: Tensor, low: float, high: float, count: int = 1) -> Tensor:
    """Draw (B, count, 1, 1) values between `low` and `high`, `count` for each of `images`."""
    return low + (high - low) * torch.rand(len(images), count, 1, 1, device=images.device)


def draw_log_uniform(images: Tensor, low: float, high: float, count: int = 1) -> Tensor:
    return draw_uniform(images, math.log(low), math.log(high), count).exp()


def draw_bernoulli(images: Tensor, probability: float, count: int = 1) -> Tensor:
    return draw_uniform(images, 0, 1, count) < probability


def draw_direction(images: Tensor, count: int = 1) -> Tensor:
    """Draw (B, count, 1, 1) complex numbers of unit modulus."""
    return to_phasor(draw_uniform(images, 0, 2 * math.pi, count))


def to_phasor(angle: Tensor) -> Tensor:
    """Return exp(i·`angle`)."""
    return torch.complex(angle.cos(), angle.sin())


def draw_random_field(images: Tensor, cells: int, count: int = 1) -> Tensor:
    """Draw smooth Gaussian noise with about `cells` independent values across each image."""
    coarse = torch.randn(len(images), count, cells, cells, device=images.device)
    size_px = images.shape[-1]
    offsets = torch.linspace(0, cells - 1, size_px, device=images.device)[:, None]
    kernel = evaluate_gaussian(
        ((offsets - torch.arange(cells, device=images.device)) / 0.7).square()
    )
    kernel = kernel / kernel.norm(dim=1, keepdim=True)
    return kernel @ coarse @ kernel.T
