"""The filter families of a level, and statistics of whitened maps."""

import torch
from torch import Tensor

from anomaly.models.components.blurring import blur_images
from anomaly.models.components.curves import CURVE_FAMILIES, FilterFamily

_TEXTURE_SIGMA_PX = 2.8
_TEXTURE_EXPONENT = 0.6  # makes the local mean of absolute values nearly Gaussian
_NOISE_CHI_SQUARE, _SECONDARY_CHANNEL_WEIGHT = 4.0, 0.25
_TARGET_PIXEL_COUNT = 5000  # larger maps are subsampled for a median or an rms
_GAUSSIAN_TRIMMED_RMS = 0.9866  # of a unit Gaussian, truncated at 3σ


def create_filter_families(
    sizes_px: tuple[float, ...], *, with_points: bool, with_curves: bool
) -> list[FilterFamily]:
    """Return the families of a level whose round filters have the FWHMs `sizes_px`.

    The trial counts were calibrated so that all families give equally many peaks in Gaussian noise.
    """
    families = [FilterFamily("point", 0, (0.0,), 1.0)] if with_points else []
    families += [
        FilterFamily("blob", 1, sizes_px[1:2], 0.7),
        FilterFamily("blob", 2, sizes_px[2:], 0.5),
    ]
    if with_curves:
        families += [*CURVE_FAMILIES, FilterFamily("texture", 0, (3 * _TEXTURE_SIGMA_PX,), 0.2)]
    return families


def compute_excess_power(whitened: Tensor, valid: Tensor, usable: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the texture statistic: the local mean amplitude's excess over its median, in σ.

    Args:
        whitened: The (channels, side, side) maps.
        valid: The pixels that enter the local mean.
        usable: The pixels that define the median and σ.

    Returns:
        A map that is nearly Gaussian on the background, and one that is linear in the amplitude.
    """
    support = blur_images(valid.float(), _TEXTURE_SIGMA_PX)
    amplitude = (
        blur_images(whitened.abs() * valid, _TEXTURE_SIGMA_PX) / support.clamp_min(1e-3) + 1e-6
    )
    transformed = amplitude**_TEXTURE_EXPONENT
    median = _subsample_pixels(transformed, usable).median(1).values[:, None, None]
    scale = support.sqrt() / compute_trimmed_rms(transformed - median, usable)
    linear = _TEXTURE_EXPONENT * median * (amplitude / median ** (1 / _TEXTURE_EXPONENT) - 1)
    return (transformed - median) * scale, linear * scale


def combine_channels(chi_squares: Tensor, dim: int) -> Tensor:
    """Return the largest χ² along `dim`, plus a fraction of the others' excess over the noise.

    A clump of cirrus is significant in several channels, so the full sum would overrate it.
    """
    largest = chi_squares.amax(dim)
    others = (chi_squares - _NOISE_CHI_SQUARE).clamp_min_(0).sum(dim) - (
        largest - _NOISE_CHI_SQUARE
    ).clamp_min(0)
    return largest + _SECONDARY_CHANNEL_WEIGHT * others


def compute_trimmed_rms(maps: Tensor, usable: Tensor) -> Tensor:
    """Return the 3σ-clipped rms of (..., n, n) `maps` over the `usable` pixels, as (..., 1, 1)."""
    square = _subsample_pixels(maps, usable).square_()
    # The geometric mean of a Gaussian's square is 0.28 of its variance.
    variance = (square + 1e-12).log().mean(-1, keepdim=True).exp() / 0.28
    for _ in range(2):
        inliers = (square < 9 * variance).float()
        variance = (square * inliers).sum(-1, keepdim=True) / inliers.sum(
            -1, keepdim=True
        ).clamp_min(1)
        variance = variance / _GAUSSIAN_TRIMMED_RMS**2
    return variance.sqrt().clamp_min(1e-4)[..., None]


def randomise_phases(spectra: Tensor, generator: torch.Generator) -> Tensor:
    """Return Gaussian maps with the power and cross spectra of the `rfft2` output `spectra`."""
    size_px = spectra.shape[-2]
    phases = torch.fft.rfft2(torch.randn(size_px, size_px, generator=generator)).sgn()
    return torch.fft.irfft2(spectra * phases.to(spectra.device), (size_px, size_px))


def _subsample_pixels(maps: Tensor, usable: Tensor) -> Tensor:
    """Return (..., N) values of (..., n, n) `maps` on a subgrid of the (n, n) `usable` pixels."""
    step = min(3, 1 + int(usable.sum()) // _TARGET_PIXEL_COUNT)
    indices = usable[::step, ::step].flatten().nonzero()[:, 0]
    return maps[..., ::step, ::step].flatten(-2).index_select(-1, indices)
