"""The Lightning module for `model=matched`: a bank of matched filters on sky patches.

The filters assume only a geometric shape, and accept any spectrum and either sign. Training fits
only the background distribution of the input maps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from anomaly.errors import InputError
from anomaly.models.base import TrainableModel
from anomaly.models.components import filter_design
from anomaly.models.components.blurring import blur_images, erode_valid_mask, resize_images
from anomaly.models.components.peaks import (
    Peak,
    find_highest_peak,
    find_highest_pixel,
    gather_at_peak,
)
from anomaly.models.components.tails import GumbelMaxima
from anomaly.models.matched.patterns import (
    CURVES,
    TEXTURES,
    PatternFilters,
    PatternResponses,
    combine_channels,
)
from anomaly.models.matched.whitening import DecorrelatedChannels, PatchWhitening
from anomaly.models.schedulers import DecayAndHalve
from anomaly.samples import FWHM_PER_SIGMA, Batch, Features, ImageLayout
from anomaly.validation import NonNegativeFloat, PositiveFloat, validate_arguments

_SHAPES = ("blob", "line", "edge", "ring", "texture")
_PATTERN_SCALE_COUNT = 2  # the finest scales, at which curves and textures are searched
_DESIGN_BATCH_COUNT, _DESIGN_BATCH_SIZE = 30, 16
_CONTEXT_SIZE, _CONTEXT_CELLS = 10, 8
_LOG_TRIALS_PER_BLOCK = 5.0  # converts a log return period from blocks to single positions
# The next four were tuned with the other settings, on seed 1 of the simulated sky.
_TAPER_SIGMAS, _TAPER_POWER = 1.5, 4  # outputs are scaled by the valid fraction to this power
_MIN_TAPER = 0.6  # an output with a lower taper is excluded from the local covariance
_MAX_SHIFT_FWHMS = 2.5  # how far the best-fitting filter may move a peak
# Upper bounds on the log rms of a patch and the local log variance, so that a bright anomaly is
# not modelled as background. The log rms has a separate slope above the knee.
_MAX_PATCH_LOG_RMS, _MAX_LOCAL_LOG_VARIANCE, _LOG_RMS_KNEE = 3.0, 0.5, 0.2


class _FilterMaps(NamedTuple):
    """The intermediate maps of one batch. Each list has an item for each scale."""

    filtered: list[Tensor]
    channels: list[DecorrelatedChannels]
    variances: list[Tensor]
    responses: list[PatternResponses]
    chi_squares: Tensor  # (B, statistics, n, n), on the image's pixels within the margin
    context: Tensor  # (B, _CONTEXT_SIZE, cells, cells)


class MatchedFilters(TrainableModel[Batch, Batch, Features]):
    """Scores a patch by its most significant blob, line, edge, ring or texture.

    The linear filters are solved in closed form when fitting starts. Gradient descent then fits
    the local variance and the tails of their outputs.

    Args:
        layout: The data module's `layout`.
        sizes_beams: The FWHM of each round source before smoothing, in units of the resolution.
        lr: The initial learning rate.
    """

    stat_names = (
        "significance", "peak_x", "peak_y", "scale_px",
        "blob_sigma", "line_sigma", "edge_sigma", "ring_sigma", "texture_sigma",
    )  # fmt: skip
    predict_batch_size = 8  # keeps the filtered images in the CPU cache

    weights: Tensor  # (scales, bands, octaves × bands): maps octaves to whitened channels
    colours: Tensor  # (scales, bands, bands): maps those channels to each band's S/N

    @validate_arguments("model")
    def __init__(
        self,
        layout: ImageLayout,
        sizes_beams: Sequence[NonNegativeFloat] = (0.7, 1.6, 2.8, 4.6, 7.0),
        lr: PositiveFloat = 0.1,
    ) -> None:
        super().__init__(layout, lr)
        if not sizes_beams:
            raise InputError("model.sizes_beams is empty. Give a list, such as [1,2,4].")
        self.set_optimizer_factories(torch.optim.Adam, DecayAndHalve)
        band_count, image_size = len(layout.bands), layout.side
        sigmas = [
            layout.resolution_px * math.hypot(1, size) / FWHM_PER_SIGMA
            for size in sorted(sizes_beams)
        ]
        self.sigmas_px = sigmas[:1] + [sigma for sigma in sigmas[1:] if sigma <= image_size / 8]
        self.scales = [PatchWhitening(band_count, image_size, sigma) for sigma in self.sigmas_px]
        self.patterns = [
            PatternFilters(band_count, scale.size, self._get_margin_px(scale.size))
            for scale in self.scales[:_PATTERN_SCALE_COUNT]
        ]
        self.parts = nn.ModuleList([*self.scales, *self.patterns])  # registers the submodules
        # The (shape, size in pixels) of each χ² map.
        self.statistics = [("blob", sigma * FWHM_PER_SIGMA) for sigma in self.sigmas_px] + [
            (shape, length * patterns.radius_px * image_size / scale.size)
            for patterns, scale in zip(self.patterns, self.scales, strict=False)
            for shape, length in CURVES + TEXTURES
        ]
        self.extremes = GumbelMaxima(len(self.statistics), _CONTEXT_SIZE)
        shape = len(self.scales), band_count
        self.register_buffer(
            "weights", torch.zeros(*shape, filter_design.OCTAVE_COUNT * band_count)
        )
        self.register_buffer("colours", torch.zeros(*shape, band_count))

    @property
    def feature_names(self) -> list[str]:
        blobs = self.statistics[: len(self.scales)]
        amplitudes = [f"band_{band}_at_{px:.3g}px" for _, px in blobs for band in self.layout.bands]
        return amplitudes + [
            f"filter_{index}_{shape}_of_{px:.3g}px"
            for index, (shape, px) in enumerate(self.statistics)
        ]

    def on_fit_start(self) -> None:
        if not self.weights.any():  # a resumed run has restored its filters
            data = self.trainer.datamodule  # type: ignore[attr-defined]
            rng = np.random.default_rng([data.stream.seed, 2])
            self.design_filters(
                [
                    data.draw(rng, _DESIGN_BATCH_SIZE, held_out=False)
                    for _ in range(_DESIGN_BATCH_COUNT)
                ]
            )

    @torch.no_grad()
    def design_filters(self, batches: Sequence[Batch]) -> None:
        """Solve for the linear filters on `batches`, as gradient descent converges slowly on them.

        Raises:
            InputError: If no valid pixel is far enough from the invalid ones.
        """
        batches = [Batch(*(tensor.to(self.device) for tensor in batch)) for batch in batches]
        resolution_px, band_count = self.layout.resolution_px, len(self.layout.bands)
        blurs_px = [fwhms * resolution_px for fwhms in filter_design.BLURS_FWHMS]
        covariance = filter_design.estimate_background_covariance(
            self._sample_octaves(batches), blurs_px
        )
        templates = [
            filter_design.compute_source_template(torch.full((band_count,), sigma), blurs_px)
            for sigma in self.sigmas_px
        ]
        weights = [
            filter_design.solve_matched_filter(covariance, template) for template in templates
        ]
        self.weights.copy_(torch.stack(weights))
        outputs_by_scale = zip(*map(self._apply_filters, batches), strict=True)
        for index, (scale, outputs) in enumerate(zip(self.scales, outputs_by_scale, strict=True)):
            covariances = torch.cat(
                [scale.estimate_patch_covariance(*output) for output in outputs]
            )
            rotated = filter_design.compute_channel_rotation(covariances.cpu()) @ weights[index]
            self.weights[index] = rotated
            self.colours[index] = functional.normalize(torch.linalg.inv(rotated @ templates[index]))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the negative log likelihoods of the pixels, pattern responses and maxima."""
        with torch.autocast(self.device.type, enabled=False):
            maps = self._compute_maps(batch)
            pixel_loss = pattern_loss = maps.context.new_zeros(())
            for scale, channels, variance in zip(
                self.scales, maps.channels, maps.variances, strict=True
            ):
                inner = slice(scale.size // 6, -(scale.size // 6), scale.size // 24)
                values, variance = channels.values[..., inner, inner], variance[..., inner, inner]
                losses = scale.tails.compute_loss(values * variance.rsqrt()) + variance.log() / 2
                pixel_loss = pixel_loss + (losses * channels.usable[..., inner, inner]).mean()
            for index, responses in enumerate(maps.responses):
                usable = maps.channels[index].usable
                pattern_loss = pattern_loss + self.patterns[index].compute_loss(responses, usable)
            valid_quadrants = (
                functional.adaptive_avg_pool2d(self._crop_margin(batch.valid.float()), 2) > 0.75
            )
            peak_loss = (
                self.extremes.compute_loss(maps.chi_squares, maps.context) * valid_quadrants
            ).mean()
        terms = {"pixels": pixel_loss, "patterns": pattern_loss, "peaks": peak_loss}
        return {"loss": pixel_loss + pattern_loss + peak_loss, **terms}

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Features:
        with torch.autocast(self.device.type, enabled=False):
            maps = self._compute_maps(batch)
            significance = self._compute_significance(maps, batch.valid)
            peak = find_highest_peak(significance.amax(1), self.layout)
            chi_squares = maps.chi_squares * (significance > 0)
            best_fit = self._refine_peak(peak, chi_squares.amax(1))
            amplitudes = [
                gather_at_peak(self._to_image_grid(filtered), best_fit) @ colours.T
                for filtered, colours in zip(maps.filtered, self.colours, strict=True)
            ]
        sizes_px = significance.new_tensor([size_px for _, size_px in self.statistics])
        by_filter = gather_at_peak(significance, peak)
        scale_px = sizes_px[gather_at_peak(chi_squares, best_fit).argmax(1)]
        stats = [peak.height, best_fit.x, best_fit.y, scale_px]
        stats += [self._get_shape_maximum(by_filter, shape) for shape in _SHAPES]
        values = torch.cat([*amplitudes, by_filter], 1)
        return Features(values, dict(zip(self.stat_names, stats, strict=True)))

    def explain(self, batch: Batch) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, enabled=False):
            significance = self._compute_significance(self._compute_maps(batch), batch.valid)
        significance = functional.pad(significance, [self._get_margin_px(self.layout.side)] * 4)
        blobs, patterns = significance.tensor_split([len(self.scales)], dim=1)
        return {
            "Significance of blobs": blobs.amax(1, keepdim=True),
            "Significance of lines, rings and textures": patterns.amax(1, keepdim=True),
        }

    def _sample_octaves(self, batches: Sequence[Batch]) -> Tensor:
        """Return (N, octaves × bands) samples at the pixels farthest from borders and holes."""
        size_px, resolution_px = self.layout.side, self.layout.resolution_px
        inner = slice(size_px // 6, size_px - size_px // 6, max(1, size_px // 14))
        samples, supports = [], []
        for _, image, valid in batches:
            octaves = filter_design.compute_octaves(image.float(), valid, resolution_px)
            interior = erode_valid_mask(valid, resolution_px)
            support = blur_images(valid.float(), 2.5 * resolution_px) * interior
            samples.append(octaves[..., inner, inner].movedim(1, -1).flatten(0, 2))
            supports.append(support[..., inner, inner].flatten())
        support = torch.cat(supports)
        if not support.any():
            raise InputError(
                "No valid pixel lies a smoothing width away from the missing ones. "
                "Fill the maps' small holes, or lower data.smooth_deg."
            )
        min_support = min(0.97, float(support[support > 0].median()))
        return torch.cat(samples)[support >= min_support].cpu()

    def _apply_filters(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """Return each scale's whitened channels and usable mask, on that scale's grid."""
        image, resolution_px = batch.image.float().contiguous(), self.layout.resolution_px
        octaves = filter_design.compute_octaves(image, batch.valid, resolution_px)
        outputs = self.weights.flatten(0, 1) @ octaves.flatten(2)
        by_scale = outputs.view(len(image), -1, *image.shape[1:]).unbind(1)
        interior = erode_valid_mask(batch.valid, resolution_px)
        results = []
        for scale, sigma_px, output in zip(self.scales, self.sigmas_px, by_scale, strict=True):
            # A filter that overlaps a hole is asymmetric and responds to gradients, so taper it.
            support = blur_images(batch.valid.float(), _TAPER_SIGMAS * sigma_px)
            taper = resize_images(support**_TAPER_POWER * interior, scale.size)
            results.append((resize_images(output, scale.size) * taper, taper > _MIN_TAPER))
        return results

    def _compute_maps(self, batch: Batch) -> _FilterMaps:
        outputs = self._apply_filters(batch)
        channels = [
            scale.decorrelate_channels(*output)
            for scale, output in zip(self.scales, outputs, strict=True)
        ]
        variances, responses, blob_maps, pattern_maps = [], [], [], []
        for index, scale in enumerate(self.scales):
            variances.append(scale.predict_variance(channels[index], channels[0]))
            with torch.no_grad():
                whitened = scale.tails.standardise_values(
                    channels[index].values * variances[index].rsqrt()
                )
                by_channel = scale.tails.compute_chi_square(self._crop_margin(whitened))
                blob_maps.append(combine_channels(by_channel, 1)[:, None])
            if index < len(self.patterns):
                responses.append(self.patterns[index](whitened))
                with torch.no_grad():
                    pattern_maps.append(self.patterns[index].compute_chi_squares(responses[index]))
        chi_squares = torch.cat(
            [resize_images(maps, self._search_size_px) for maps in blob_maps + pattern_maps], 1
        )
        context = self._compute_context(channels, variances, batch.valid)
        filtered = [output for output, _ in outputs]
        return _FilterMaps(filtered, channels, variances, responses, chi_squares, context)

    @torch.no_grad()
    def _compute_context(
        self, channels: list[DecorrelatedChannels], variances: list[Tensor], valid: Tensor
    ) -> Tensor:
        """Return maps of the patch's log rms, the local log variance and the invalid fraction."""

        def pool_cells(maps: Tensor) -> Tensor:
            return functional.adaptive_avg_pool2d(self._crop_margin(maps), _CONTEXT_CELLS)

        middle_scale = len(channels) // 2
        fine, coarse = channels[0].rms.log(), channels[middle_scale].rms.log()
        patch_terms = [fine[:, :1] / 2, fine.mean(1, keepdim=True), coarse.mean(1, keepdim=True)]
        log_rms = torch.cat(patch_terms, 1).clamp_max(_MAX_PATCH_LOG_RMS)
        log_rms = log_rms.expand(-1, -1, _CONTEXT_CELLS, _CONTEXT_CELLS)
        log_variances = [
            pool_cells(variances[index]).log() + 2 * self.scales[index].tails.log_width
            for index in (0, min(1, middle_scale), middle_scale)
        ]
        local_terms = [
            maps.clamp(-1, 2).mean(1, keepdim=True).clamp_max(_MAX_LOCAL_LOG_VARIANCE)
            for maps in log_variances
        ]
        invalid_fraction = 1 - pool_cells(blur_images(valid.float(), 3 * self.layout.resolution_px))
        return (
            torch.cat(
                [log_rms, (log_rms - _LOG_RMS_KNEE).clamp_min(0), *local_terms, invalid_fraction], 1
            )
            / 2
        )

    def _compute_significance(self, maps: _FilterMaps, valid: Tensor) -> Tensor:
        """Convert each χ² map to approximately equivalent Gaussian σ."""
        log_period = self.extremes(maps.chi_squares, maps.context) + _LOG_TRIALS_PER_BLOCK
        interior = self._crop_margin(erode_valid_mask(valid, self.layout.resolution_px))
        return (2 * log_period).clamp_min(0).sqrt() * (interior & (maps.chi_squares > 0))

    def _refine_peak(self, peak: Peak, chi_squares: Tensor) -> Peak:
        """Find the highest χ² near `peak`, whose filter may be too wide to locate it precisely."""
        pixels = torch.arange(chi_squares.shape[-1], device=self.device)
        pixels = pixels + self._get_margin_px(self.layout.side)
        distance = torch.hypot(
            pixels - peak.x[:, None, None], pixels[:, None] - peak.y[:, None, None]
        )
        allowed = distance <= _MAX_SHIFT_FWHMS * self.layout.resolution_px
        return find_highest_pixel(chi_squares, allowed, self.layout.side)

    def _get_shape_maximum(self, by_filter: Tensor, shape: str) -> Tensor:
        columns = [index for index, (name, _) in enumerate(self.statistics) if name == shape]
        return by_filter[:, columns].amax(1)

    @property
    def _search_size_px(self) -> int:
        return self.layout.side - 2 * self._get_margin_px(self.layout.side)

    def _get_margin_px(self, size_px: int) -> int:
        """Return the width of the unsearched border; 0 if the patches overlap too little."""
        return round(size_px / 6) if self.layout.core_px <= self.layout.side / 3 else 0

    def _crop_margin(self, maps: Tensor) -> Tensor:
        margin = self._get_margin_px(maps.shape[-1])
        inner = slice(margin, maps.shape[-1] - margin)
        return maps[..., inner, inner]

    def _to_image_grid(self, maps: Tensor) -> Tensor:
        return resize_images(self._crop_margin(maps), self._search_size_px)
