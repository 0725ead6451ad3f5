"""Peak finding in significance maps, with sub-pixel interpolation."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from anomaly.samples import ImageLayout


class Peak(NamedTuple):
    """One peak for each map of a batch."""

    height: Tensor  # (B,); 0 if the search region has no local maximum
    pixel: Tensor  # (B,) index into the flattened map
    x: Tensor  # (B,) sub-pixel position in the image
    y: Tensor


def interpolate_peak(
    before: Tensor, centre: Tensor | float, after: Tensor
) -> tuple[Tensor, Tensor]:
    """Fit a parabola to the values at the offsets −1, 0 and 1.

    Returns:
        The offset of the vertex, which is not clamped, and its height above `centre`.
    """
    offset = (after - before) / (2 * (2 * centre - before - after)).clamp_min(1e-6)
    return offset, offset * (after - before) / 4


def find_highest_peak(significance: Tensor, layout: ImageLayout) -> Peak:
    """Find the highest local maximum within `layout.core_px` of the centre of (B, n, n) maps.

    The wing of a brighter source outside the core is not a local maximum: another sample reports
    that source.
    """
    map_size = significance.shape[-1]
    offsets = torch.arange(map_size, device=significance.device) - (map_size - 1) / 2
    in_core = torch.hypot(offsets, offsets[:, None]) <= max(layout.core_px, 1)
    radius = round(2 * layout.resolution_px)
    local_max = significance
    for kernel in ((1, 2 * radius + 1), (2 * radius + 1, 1)):
        local_max = functional.max_pool2d(local_max, kernel, 1, (kernel[0] // 2, kernel[1] // 2))
    return find_highest_pixel(significance, in_core & (significance >= local_max), layout.side)


def find_highest_pixel(significance: Tensor, allowed: Tensor, image_size: int) -> Peak:
    """Find the highest `allowed` pixel of (B, n, n) maps centred on images of `image_size`."""
    map_size = significance.shape[-1]
    height, index = (significance * allowed).flatten(1).max(1)
    index = torch.where(height > 0, index, map_size // 2 * (map_size + 1))

    padded = functional.pad(significance, (1, 1, 1, 1)).flatten(1)
    row, column = index // map_size, index % map_size
    padded_index = ((row + 1) * (map_size + 2) + column + 1)[:, None]
    position = []
    for coordinate, stride in ((column, 1), (row, map_size + 2)):
        before, centre, after = (
            padded.gather(1, padded_index + k * stride)[:, 0] for k in (-1, 0, 1)
        )
        offset, _ = interpolate_peak(before, centre, after)
        position.append(coordinate + offset.clamp(-0.5, 0.5) + (image_size - map_size) / 2)
    return Peak(height, index, *position)


def gather_at_peak(maps: Tensor, peak: Peak) -> Tensor:
    """Return the (B, C) values of (B, C, n, n) `maps` at the pixel of `peak`."""
    return maps.flatten(2)[torch.arange(len(maps), device=maps.device), :, peak.pixel]
