"""The network's input: stamps resampled to polar coordinates, with optional augmentation.

In a polar view a rotation is a shift, a ring is a straight line, and the centre, where small
galaxies lie, has the most samples.
"""

import cmath
import math

import torch
from torch import Tensor

from anomaly.models.encoder import image_operations as ops
from anomaly.models.encoder.segmentation import normalise_stamps

RADIUS_COUNT, ANGLE_COUNT, CHANNEL_COUNT = 32, 64, 4
_MAX_RADIUS = 0.9  # in units of half the stamp's width


def create_random_views(stamps: Tensor) -> Tensor:
    """Return views with a random rotation, scale, seeing, depth, stretch and reflection."""
    stamps = ops.blur_images(stamps, 0.2 + ops.draw_uniform(stamps, 0.1, 0.9) ** 2)
    white_noise = torch.randn_like(stamps) * ops.draw_uniform(stamps, 0, 0.25) ** 2
    correlated_noise = ops.draw_random_field(stamps, 40) * ops.draw_uniform(stamps, 0, 0.45) ** 3
    stamps = normalise_stamps(stamps + white_noise + correlated_noise)
    grid = _create_polar_grid(stamps)
    grid = torch.where(ops.draw_bernoulli(stamps, 0.5), grid, grid.conj())
    grid = grid * (ops.draw_direction(stamps) * ops.draw_log_uniform(stamps, 0.8, 1.15))
    grid = grid + ops.draw_direction(stamps) * ops.draw_uniform(stamps, 0, 0.05)
    return _create_view(
        stamps, grid, ops.draw_log_uniform(stamps, 0.8, 5), ops.draw_log_uniform(stamps, 2, 8)
    )


def create_fixed_views(stamps: Tensor) -> list[Tensor]:
    """Return two deterministic views of normalised `stamps`; the second is mirrored and rotated."""
    grid, one = _create_polar_grid(stamps), torch.ones_like(stamps[..., :1, :1])
    grids = grid * cmath.exp(0.4j), grid.conj() * cmath.exp(2.8j)
    return [_create_view(stamps, view_grid * one, 2 * one, 4 * one) for view_grid in grids]


def _create_polar_grid(stamps: Tensor) -> Tensor:
    radii = ((torch.arange(RADIUS_COUNT, device=stamps.device) + 0.7) / RADIUS_COUNT) ** 1.4
    angles = torch.arange(ANGLE_COUNT, device=stamps.device) * (2 * math.pi / ANGLE_COUNT)
    return _MAX_RADIUS * radii[:, None] * ops.to_phasor(angles)


def _create_view(stamps: Tensor, grid: Tensor, saturation: Tensor, stretch: Tensor) -> Tensor:
    """Return four channels: the stretched flux, its asymmetry, its high-pass and the radius.

    A network could learn the second and third, but would need several times as much training.
    """
    flux = (ops.sample_images(stamps, grid, "reflection") / saturation).tanh() / (
        1 / saturation
    ).tanh()
    flux = flux * stretch
    flux = (flux + (flux.square() + 1).sqrt()).log() / stretch.asinh()  # torch's asinh is slow
    asymmetry = flux - flux.roll(ANGLE_COUNT // 2, -1)
    smoothed = (
        ops.build_blur_matrix(RADIUS_COUNT, 1.4, flux)
        @ flux
        @ ops.build_blur_matrix(ANGLE_COUNT, 1.4, flux).mT
    )
    radius = ops.abs_squared(_create_polar_grid(stamps)).sqrt().expand_as(flux)
    channels = flux, 3 * asymmetry, 5 * (flux - smoothed), radius
    return torch.stack([channel[:, 0] for channel in channels], -1).permute(0, 3, 1, 2)
