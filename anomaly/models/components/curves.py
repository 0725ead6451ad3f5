"""Convolution kernels for lines, edges and rings.

A curve is a sum of round sources, so summing a round filter's output along it is its matched
filter. `create_segment_kernels` and `create_ring_kernels` define the shapes for every model.
`CURVE_FAMILIES` is the fixed-size bank of the multiscale and residual searches.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

CURVE_SHAPES = ("line", "edge", "ring")
KERNEL_RADIUS_PX = 7  # of the kernels of `CURVE_FAMILIES`
_SEGMENT_LENGTH_PX = 11.0
_RING_RADII_PX = (2.6, 3.2, 3.8, 4.4, 5.1, 5.8, 6.5)
_PROFILE_SIGMAS_PX = {"line": 0.5, "edge": 0.8, "ring": 0.5}


@dataclass(frozen=True)
class FilterFamily:
    """Filters of one shape. Each pixel reports the one with the highest response."""

    shape: str
    size_index: int  # index of the round filter whose output is the input
    sizes_px: tuple[float, ...]  # each filter's intrinsic FWHM, length or diameter
    trials: float  # independent trials per pixel, relative to a point source


CURVE_FAMILIES = (
    FilterFamily("line", 0, (_SEGMENT_LENGTH_PX,) * 13, 4.0),
    FilterFamily("edge", 0, (_SEGMENT_LENGTH_PX,) * 12, 4.0),
    FilterFamily("ring", 0, tuple(2 * radius for radius in _RING_RADII_PX), 4.0),
)


def create_segment_kernels(
    shape: str,
    offsets: Tensor,
    angle_count: int,
    *,
    length_px: float,
    sigma_px: float,
    taper_slope: float,
) -> Tensor:
    """Return unnormalised (angle_count, n, n) kernels of a straight segment.

    Args:
        shape: "line" for a Gaussian cross-section, or "edge" for its derivative.
        offsets: The (n,) pixel offsets from the centre, on both axes.
        angle_count: The number of orientations, evenly spaced over 180°.
        length_px: The length of the segment.
        sigma_px: The σ of the cross-section.
        taper_slope: The slope of the sigmoid that tapers both ends, per pixel.
    """
    y, x = offsets[:, None], offsets
    angles = torch.arange(angle_count)[:, None, None] * math.pi / angle_count
    along, across = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    profile = torch.exp(-(across / sigma_px).square() / 2)
    if shape == "edge":
        profile = across * profile
    return _zero_small_weights(profile * torch.sigmoid(taper_slope * (length_px / 2 - along.abs())))


def create_ring_kernels(offsets: Tensor, radii_px: Tensor, sigma_px: float) -> Tensor:
    """Return unnormalised (radii, n, n) rings of width `sigma_px`, at the (n,) pixel `offsets`."""
    distances = torch.hypot(offsets, offsets[:, None]) - radii_px[:, None, None]
    return _zero_small_weights(torch.exp(-(distances / sigma_px).square() / 2))


@cache
def get_family_kernels(family: FilterFamily) -> Tensor:
    """Return the (count, n, n) kernels of a curve `family`, each with an L1 norm of 1."""
    with torch.inference_mode(False):  # the cached tensor may later be used in training
        offsets = torch.arange(-KERNEL_RADIUS_PX, KERNEL_RADIUS_PX + 1.0)
        sizes_px, sigma_px = family.sizes_px, _PROFILE_SIGMAS_PX[family.shape]
        if family.shape == "ring":
            kernels = create_ring_kernels(offsets, torch.tensor(sizes_px) / 2, sigma_px)
        else:
            kernels = create_segment_kernels(
                family.shape,
                offsets,
                len(sizes_px),
                length_px=sizes_px[0],
                sigma_px=sigma_px,
                taper_slope=2,
            )
        return kernels / kernels.abs().sum((1, 2), keepdim=True)


def sum_along_curves(maps: Tensor, kernels: Tensor, stride: int = 1) -> Tensor:
    """Correlate (..., m, m) `maps` with `kernels` without padding, giving (maps, count, n, n)."""
    images = maps.reshape(-1, *maps.shape[-2:], 1).permute(0, 3, 1, 2)
    weights = kernels.to(maps.device)[:, None].contiguous(memory_format=torch.channels_last)
    return functional.conv2d(images, weights, stride=stride)


def _zero_small_weights(kernels: Tensor) -> Tensor:
    return kernels * (kernels.abs() > 1e-3)  # denormal numbers are slow
