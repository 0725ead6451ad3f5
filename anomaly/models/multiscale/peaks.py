"""Local maxima of a tile's multi-channel maps, and the measurements at each of them."""

import torch
from torch import Tensor
from torch.nn import functional

from anomaly.models.components.curves import KERNEL_RADIUS_PX, FilterFamily, get_family_kernels
from anomaly.models.components.peaks import interpolate_peak
from anomaly.models.multiscale.statistics import combine_channels

_CURVE_TRANSFER = 0.4  # fraction of a thin curve's height left after the high-pass and the sum


def find_local_maxima(
    maps: Tensor, allowed: Tensor, min_chi_square: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Find the local maxima of the combined χ² of (channels, side, side) `maps`.

    Returns:
        The (N,) pixel indices y and x, and the (4, N) heights of the neighbours at x − 1, y − 1,
        x + 1 and y + 1, as fractions of the maximum.
    """
    chi_square = combine_channels(maps.square(), 0)
    y, x = ((chi_square > min_chi_square) & allowed).nonzero(as_tuple=True)
    steps = torch.arange(-1, 2, device=maps.device)
    windows = chi_square[y[:, None, None] + steps[:, None], x[:, None, None] + steps]
    is_maximum = windows.flatten(1).argmax(1) == 4
    y, x = y[is_maximum], x[is_maximum]
    centre = maps[:, y, x]
    neighbours = torch.stack(
        [maps[:, y, x - 1], maps[:, y - 1, x], maps[:, y, x + 1], maps[:, y + 1, x]]
    )
    return y, x, ((neighbours * centre).sum(1) / centre.square().sum(0)).clamp(0, 0.999)


def interpolate_maxima(neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (2, N) offsets and (N,) heights of maxima of 0 with these (4, N) `neighbours`."""
    before, after = neighbours.chunk(2)
    offsets, heights = interpolate_peak(before, 0.0, after)
    return offsets.clamp(-0.499, 0.499), heights.sum(0)


def sum_curves_at(maps: Tensor, family: FilterFamily, y: Tensor, x: Tensor) -> Tensor:
    """Return the (N, count, channels) sums along each curve of `family`, centred on (y, x)."""
    return torch.einsum(
        "cnij,kij->nkc", _extract_windows(maps, y, x), get_family_kernels(family).to(maps.device)
    )


def measure_curve_heights(
    high_passed: Tensor, family: FilterFamily, y: Tensor, x: Tensor, best_index: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (N, bands) heights of the curves `best_index` at (y, x), and the local rms.

    The same filter is applied to each band. The matched filters mix the bands in a way that
    cancels only for a round source, so they would bias the spectrum of a bright curve.
    """
    windows = _extract_windows(high_passed, y, x) / _CURVE_TRANSFER
    sums = (windows * get_family_kernels(family).to(windows.device)[best_index]).sum((2, 3))
    return sums.T, windows.square().mean((2, 3)).sqrt().T + 1e-12


def compute_snr(values: Tensor) -> Tensor:
    """Return the norm of (N, channels) `values` in σ, debiased for the other channels' noise."""
    return (values.square() - 1).sum(1).add(1).maximum(values.square().amax(1)).sqrt()


def _extract_windows(maps: Tensor, y: Tensor, x: Tensor) -> Tensor:
    steps = torch.arange(2 * KERNEL_RADIUS_PX + 1, device=maps.device)
    padded = functional.pad(maps, [KERNEL_RADIUS_PX] * 4)
    return padded[:, y[:, None, None] + steps[:, None], x[:, None, None] + steps]
