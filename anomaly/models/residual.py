"""A matched-filter peak search on the residual of an autoencoder's reconstruction."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from anomaly.covariance import estimate_tyler_covariance
from anomaly.errors import InputError
from anomaly.models.autoencoder import Autoencoder
from anomaly.models.base import FeatureModel
from anomaly.models.components import filter_design
from anomaly.models.components.blurring import blur_images, erode_valid_mask, resize_images
from anomaly.models.components.covariance import estimate_robust_covariance
from anomaly.models.components.curves import (
    CURVE_FAMILIES,
    KERNEL_RADIUS_PX,
    get_family_kernels,
    sum_along_curves,
)
from anomaly.models.components.denoising import compute_valid_mean
from anomaly.models.components.peaks import Peak, find_highest_peak, gather_at_peak
from anomaly.models.components.quantiles import PeakQuantiles
from anomaly.samples import FWHM_PER_SIGMA, Batch, Features

_SIZES_FWHMS = (0.7, 1.6, 3.0, 5.0)  # of the round sources, before smoothing
_PIXELS_PER_FWHM = 2.4  # a finer search grid adds no information
_TEXTURE_FWHMS = 4.0
_MIN_PIXELS_PER_WEIGHT = 3
_MAX_COVARIANCE_PIXELS = 40_000
_RIDGE = 1e-6  # keeps the covariance invertible if a band is duplicated
# A peak on the border is shrunk towards this value, so that the patch with its centre ranks first.
_TYPICAL_PEAK_SIGMAS = 3.5


class _ResidualPatches(NamedTuple):
    """A batch on the search grid, in units linear in flux."""

    image: Tensor
    reconstruction: Tensor
    valid: Tensor
    interior: Tensor  # valid, and away from holes
    brightness: Tensor  # (B,) mean of the last band, in which dust is brightest


class _BackgroundFit(NamedTuple):
    weights: Tensor  # (sizes, channels, 2 × octaves × bands)
    brightness_stats: tuple[float, float]  # the median and the robust σ
    quantiles: PeakQuantiles


class WhitenedResidual(FeatureModel[Batch, Features]):
    """Detects blobs, lines, edges, rings and textures of any spectrum in an autoencoder's residual.

    Args:
        autoencoder: The trained autoencoder.
        sample_batches: Returns batches that represent all the data. The background is fitted to
            them on first use.
        linearize_images: Inverts the data's stretch, as a foreground cancels between bands only in
            linear units.
    """

    stat_names = ("significance", "peak_x", "peak_y", "scale_px")

    def __init__(
        self,
        autoencoder: Autoencoder,
        sample_batches: Callable[[], Iterable[Batch]],
        linearize_images: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(layout := autoencoder.layout)
        self.autoencoder = autoencoder
        self.sample_batches, self.linearize_images = sample_batches, linearize_images
        target_size = layout.side / max(1, layout.resolution_px / _PIXELS_PER_FWHM)
        self.grid_size = 2 * max(2, round(target_size / 2))
        grid_scale = self.grid_size / layout.side
        self.resolution_px = layout.resolution_px * grid_scale
        # The border is not searched, as far as neighbouring patches overlap it.
        overlap = self.grid_size / 2 - 0.7 * layout.core_px * grid_scale
        self.margin = 2 * int(max(0, min(overlap, self.grid_size / 5)) / 2)
        # The (shape, size in image pixels) of each statistic. Curves use a grid binned by 2.
        self.statistics = [
            ("blob", math.hypot(1, size) * layout.resolution_px) for size in _SIZES_FWHMS
        ]
        self.statistics += [
            (family.shape, 2 * max(family.sizes_px) / grid_scale) for family in CURVE_FAMILIES
        ]
        self.statistics += [("texture", _TEXTURE_FWHMS * layout.resolution_px)]

    @property
    def predict_batch_size(self) -> int:  # type: ignore[override]
        """Limited on a CPU, to keep the filtered images in its cache."""
        batch_size = self.autoencoder.predict_batch_size
        return batch_size if self.on_gpu else min(batch_size, 64)

    @property
    def feature_names(self) -> list[str]:
        channels = range(len(self.layout.bands))
        return [
            f"{shape}_of_{px:.3g}px_in_channel_{channel}"
            for shape, px in self.statistics
            for channel in channels
        ]

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Features:
        significance = self._compute_significance(batch)
        maximum, best_index = significance.max(1, keepdim=True)
        peak = find_highest_peak(self._to_image_grid(maximum)[:, 0], self.layout)
        best_index = gather_at_peak(self._to_image_grid(best_index.float(), "nearest"), peak)[
            :, 0
        ].long()
        sizes_px = significance.new_tensor([size_px for _, size_px in self.statistics])
        shrunk_height = (_TYPICAL_PEAK_SIGMAS * peak.height).sqrt().minimum(peak.height)
        height = torch.where(self._is_on_border(peak), shrunk_height, peak.height)
        stats = height, peak.x, peak.y, sizes_px[best_index // len(self.layout.bands)]
        return Features(significance.amax((2, 3)), dict(zip(self.stat_names, stats, strict=True)))

    def explain(self, batch: Batch) -> dict[str, Tensor]:
        maximum = functional.pad(
            self._compute_significance(batch).amax(1, keepdim=True), [self.margin] * 4
        )
        return self.autoencoder.explain(batch) | {
            "Significance": resize_images(maximum, self.layout.side)
        }

    def _is_on_border(self, peak: Peak) -> Tensor:
        """Return whether `peak` may be the wing of a source inside a neighbouring patch."""
        centre = (self.layout.side - 1) / 2
        offset = torch.maximum((peak.x - centre).abs(), (peak.y - centre).abs())
        max_offset = (self.grid_size / 2 - self.margin - 1) * self.layout.side / self.grid_size
        return (offset > max_offset) & (self.margin > 0)

    def _compute_significance(self, batch: Batch) -> Tensor:
        """Return (B, statistics × channels, n, n) maps in Gaussian σ, without the margin."""
        background, patches = self._background, self._prepare_patches(batch)
        with torch.autocast(batch.image.device.type, enabled=False):
            maps = self._compute_statistics(patches, background.weights)
            context = _compute_context(patches, *background.brightness_stats)
            return background.quantiles.to_significance(maps, context)

    def _prepare_patches(self, batch: Batch) -> _ResidualPatches:
        reconstruction = self.autoencoder.reconstruct_batch(batch).float()
        with torch.autocast(batch.image.device.type, enabled=False):
            image = self._to_search_grid(self.linearize_images(batch.image))
            reconstruction = self._to_search_grid(self.linearize_images(reconstruction))
            valid = self._to_search_grid(batch.valid.float()) > 0.999
            brightness = compute_valid_mean(batch.image[:, -1:], batch.valid).flatten()
            interior = erode_valid_mask(valid, self.resolution_px)
        return _ResidualPatches(image * valid, reconstruction * valid, valid, interior, brightness)

    def _compute_octaves(self, patches: _ResidualPatches) -> Tensor:
        """Return the octaves of the images, concatenated with those of the reconstructions."""
        octaves = [
            filter_design.compute_octaves(images, patches.valid, self.resolution_px)
            for images in (patches.image, patches.reconstruction)
        ]
        return torch.cat(octaves, 1).mul_(patches.interior)

    def _apply_filters(self, patches: _ResidualPatches, weights: Tensor) -> Tensor:
        """Return (B, sizes, channels, n, n) outputs, of about unit variance on typical sky."""
        outputs = weights.to(patches.image).flatten(0, 1) @ self._compute_octaves(patches).flatten(
            2
        )
        return outputs.view(len(outputs), *weights.shape[:2], self.grid_size, self.grid_size)

    def _compute_statistics(self, patches: _ResidualPatches, weights: Tensor) -> Tensor:
        """Return (B, statistics × channels, n, n) absolute filter outputs, without the margin."""
        whitened = self._apply_filters(patches, weights)
        finest = whitened[:, 0]
        texture = blur_images(finest.abs(), _TEXTURE_FWHMS * self.resolution_px / FWHM_PER_SIGMA)
        binned = functional.avg_pool2d(finest, 2).flatten(0, 1)
        binned = functional.pad(binned, [KERNEL_RADIUS_PX - self.margin // 2] * 4)
        kernels = [get_family_kernels(family) for family in CURVE_FAMILIES]
        sums = sum_along_curves(binned, torch.cat(kernels))
        by_family = sums.movedim(1, -1).abs_().split(list(map(len, kernels)), -1)
        curves = [family_sums.amax(-1).unflatten(0, finest.shape[:2]) for family_sums in by_family]
        blobs, texture, interior = map(
            self._crop_margin, (whitened.flatten(1, 2), texture, patches.interior)
        )
        maps = blobs.abs(), resize_images(torch.cat(curves, 1), interior.shape[-1]), texture
        return torch.cat(maps, 1).mul_(interior)

    def _to_search_grid(self, maps: Tensor) -> Tensor:
        if self.grid_size != self.layout.side:
            maps = functional.adaptive_avg_pool2d(maps, self.grid_size)
        return maps.contiguous()

    def _to_image_grid(self, maps: Tensor, mode: str = "bilinear") -> Tensor:
        size_px = round(maps.shape[-1] * self.layout.side / self.grid_size)
        return functional.interpolate(maps, size_px, mode=mode)

    def _crop_margin(self, maps: Tensor) -> Tensor:
        inner = slice(self.margin, self.grid_size - self.margin)
        return maps[..., inner, inner]

    @cached_property
    @torch.no_grad()
    def _background(self) -> _BackgroundFit:
        batches = (
            Batch(*(tensor.to(self.device) for tensor in batch)) for batch in self.sample_batches()
        )
        sample = [self._prepare_patches(batch) for batch in batches]
        with torch.autocast(self.device.type, enabled=False):
            weights = self._rotate_channels(self._design_filters(sample), sample)
            brightness = torch.cat([patches.brightness for patches in sample])
            low, median, high = brightness.quantile(brightness.new_tensor([0.16, 0.5, 0.84]))
            brightness_stats = float(median), float(high - low) / 2 or 1.0
            peaks = torch.cat(
                [self._compute_statistics(patches, weights).amax((2, 3)) for patches in sample]
            )
            context = torch.cat(
                [_compute_context(patches, *brightness_stats) for patches in sample]
            )
            searched = peaks.amax(1) > 0
            quantiles = PeakQuantiles.fit(peaks[searched].clamp_min(1e-3), context[searched])
        return _BackgroundFit(weights, brightness_stats, quantiles)

    def _design_filters(self, sample: Sequence[_ResidualPatches]) -> Tensor:
        """Solve for matched filters on the image's octaves, regressed on the reconstruction's.

        A plain subtraction would add the network's errors to the channels with the least noise.
        """
        pixel_count = (
            sum(len(patches.image) for patches in sample) * (self.grid_size - 2 * self.margin) ** 2
        )
        step = math.ceil(math.sqrt(pixel_count / _MAX_COVARIANCE_PIXELS))
        inner = slice(self.margin, self.grid_size - self.margin, step)
        subgrid = ..., inner, inner
        pixels = torch.cat(
            [
                self._compute_octaves(patches)[subgrid].movedim(1, -1)[
                    patches.interior[subgrid][:, 0]
                ]
                for patches in sample
            ]
        ).cpu()
        if len(pixels) < _MIN_PIXELS_PER_WEIGHT * pixels.shape[1]:
            raise InputError(
                f"Too few pixels ({len(pixels)}) are far enough from invalid ones to whiten the "
                "residual. Use detector=reconstruction."
            )
        joint = torch.from_numpy(estimate_tyler_covariance(pixels.double().numpy(), ridge=_RIDGE))
        split = pixels.shape[1] // 2  # the image's columns precede the reconstruction's
        slopes = torch.linalg.solve(joint[split:, split:], joint[split:, :split]).T
        to_residual = torch.cat([torch.eye(split, dtype=slopes.dtype), -slopes], 1)
        blurs_px = [fwhms * self.resolution_px for fwhms in filter_design.BLURS_FWHMS]
        covariance = filter_design.estimate_background_covariance(
            pixels.double() @ to_residual.T, blurs_px
        )
        covariance += _RIDGE * covariance.diag().diag()
        sigmas = [
            self.resolution_px * math.hypot(1, size) / FWHM_PER_SIGMA for size in _SIZES_FWHMS
        ]
        band_count = len(self.layout.bands)
        templates = [
            filter_design.compute_source_template(torch.full((band_count,), sigma), blurs_px)
            for sigma in sigmas
        ]
        weights = [
            filter_design.solve_matched_filter(covariance, template) for template in templates
        ]
        return torch.stack(weights) @ to_residual

    def _rotate_channels(self, weights: Tensor, sample: Sequence[_ResidualPatches]) -> Tensor:
        """Rotate `weights` so that dust and the CMB have separate channels, with separate tails."""
        covariances = []
        for patches in sample:
            whitened = self._apply_filters(patches, weights)[..., ::2, ::2].flatten(3)
            interior = patches.interior[..., ::2, ::2].flatten(2).repeat_interleave(len(weights), 0)
            covariance = estimate_robust_covariance(
                whitened.flatten(0, 1), interior, 0.99, iterations=1
            )
            covariances.append(covariance.unflatten(0, whitened.shape[:2]).cpu())
        by_size = (torch.cat(covariances) + 1e-3 * torch.eye(weights.shape[1])).unbind(1)
        rotations = torch.stack(list(map(filter_design.compute_channel_rotation, by_size)))
        return (rotations @ weights).float()


def _compute_context(patches: _ResidualPatches, median: float, scale: float) -> Tensor:
    """Return (B, 4) predictors: the brightness, two hinges for cirrus, and the invalid fraction.

    The patch's variance would be a better predictor, but an anomaly raises it.
    """
    brightness = ((patches.brightness - median) / scale / 2).asinh() * 2
    invalid_fraction = 1 - patches.interior.float().mean((1, 2, 3))
    return torch.stack(
        [brightness, brightness.clamp_min(0), (brightness - 1).clamp_min(0), invalid_fraction], 1
    )
