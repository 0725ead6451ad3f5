"""The multi-scale RX anomaly detector (Reed and Yu 1990), with a robust local covariance."""

from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from anomaly.models.base import FeatureModel
from anomaly.models.components.blurring import blur_valid_pixels, erode_valid_mask
from anomaly.models.components.covariance import (
    compute_whitening_matrix,
    estimate_robust_covariance,
)
from anomaly.models.components.peaks import find_highest_peak, gather_at_peak
from anomaly.samples import FWHM_PER_SIGMA, Batch, Features, ImageLayout
from anomaly.validation import validate_arguments

_INLIER_FRACTION = 0.99  # of a Gaussian background, which enters the covariance
_MIN_INDEPENDENT_SAMPLES = 5  # for a covariance; with fewer, the background looks significant
_NEIGHBOURHOOD_SIGMAS = 3.0  # width of the window that rescales the covariance, in filter σ
_MAX_NEIGHBOUR_POWER = 4.0  # in variances; stops an anomaly from inflating its own variance


class RX(FeatureModel[Batch, Features]):
    """Scores a patch by its largest Mahalanobis distance across bands, over pixels and scales.

    Each band is band-pass filtered at scales an octave apart. The covariance is estimated per
    patch, and scaled up where a pixel's neighbourhood has a higher variance. It needs no training.

    Args:
        layout: The data module's `layout`.
        scales: The maximum number of band-pass filters, starting at the resolution.
    """

    stat_names = ("significance", "peak_x", "peak_y", "scale_px")
    predict_batch_size = 16  # keeps the filtered images in the CPU cache

    @validate_arguments("model")
    def __init__(self, layout: ImageLayout, scales: Annotated[int, Field(ge=1, le=8)] = 4) -> None:
        super().__init__(layout)
        widths = [layout.resolution_px * 2**octave for octave in range(scales)]
        # A wider filter would leave too few independent samples for a covariance.
        self.widths_px = widths[:1] + [width for width in widths[1:] if width <= layout.side / 3]

    @property
    def feature_names(self) -> list[str]:
        bands = self.layout.bands
        return [f"band_{band}_at_{width:.3g}px" for width in self.widths_px for band in bands]

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Features:
        distances, contrasts = self._filter_batch(batch)
        peak = find_highest_peak(distances.amax(1), self.layout)
        scale_px = distances.new_tensor(self.widths_px)[gather_at_peak(distances, peak).argmax(1)]
        values = torch.cat([gather_at_peak(contrast, peak) for contrast in contrasts], 1)
        stats = peak.height, peak.x, peak.y, scale_px
        return Features(values, dict(zip(self.stat_names, stats, strict=True)))

    def explain(self, batch: Batch) -> dict[str, Tensor]:
        return {"Significance": self._filter_batch(batch)[0].amax(1, keepdim=True)}

    def _filter_batch(self, batch: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return (B, scales, side, side) distances, and each scale's band-pass in units of rms."""
        with torch.autocast(batch.image.device.type, enabled=False):
            image = batch.image.float().contiguous()
            interior = erode_valid_mask(batch.valid, self.layout.resolution_px)
            sigmas = [0.0] + [width / FWHM_PER_SIGMA for width in self.widths_px]
            levels = pairwise(blur_valid_pixels(image, batch.valid, sigma) for sigma in sigmas)
            results = [
                self._compute_distances((fine - coarse) * interior, interior, support, sigma)
                for sigma, ((fine, _), (coarse, support)) in zip(sigmas[1:], levels, strict=True)
            ]
            distances, contrasts = zip(*results, strict=True)
            return torch.cat(distances, 1), contrasts

    def _compute_distances(
        self, band_passed: Tensor, interior: Tensor, support: Tensor, sigma_px: float
    ) -> tuple[Tensor, Tensor]:
        """Return one scale's Mahalanobis distances, and `band_passed` divided by its rms."""
        band_count, size_px = len(self.layout.bands), self.layout.side
        margin = min(round(sigma_px) + 1, size_px // 8)
        step = max(2, round(sigma_px / 1.5))
        inner = slice(margin, size_px - margin, step)
        usable = (interior & (support > 0.8))[..., inner, inner].flatten(2)
        covariance = estimate_robust_covariance(
            band_passed[..., inner, inner].flatten(2), usable, _INLIER_FRACTION
        )
        whitened = compute_whitening_matrix(covariance) @ band_passed.flatten(2)
        power = whitened.square().mean(1).view_as(support)
        window_px = _NEIGHBOURHOOD_SIGMAS * max(sigma_px, 1.5)
        local_power, _ = blur_valid_pixels(
            power.clamp_max(_MAX_NEIGHBOUR_POWER), interior, window_px
        )
        distance = (band_count * power / local_power.clamp_min(1)).sqrt()
        min_samples = max(4 * band_count, _MIN_INDEPENDENT_SAMPLES * (2 * sigma_px / step) ** 2)
        has_samples = (usable.sum(2) >= min(min_samples, usable.shape[2] / 2))[..., None, None]
        rms = covariance.diagonal(dim1=1, dim2=2).sqrt()[..., None, None]
        # A filter that overlaps a hole is asymmetric and responds to gradients, so attenuate it.
        return distance * support**4 * has_samples, band_passed / (rms + 1e-6) * has_samples
