"""The search of one pyramid level: its training loss, and the peaks of each filter family."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from anomaly.models.components.curves import (
    CURVE_SHAPES,
    KERNEL_RADIUS_PX,
    FilterFamily,
    get_family_kernels,
    sum_along_curves,
)
from anomaly.models.multiscale.local_variance import CELL_CENTRES, CELL_PX
from anomaly.models.multiscale.peaks import (
    compute_snr,
    find_local_maxima,
    interpolate_maxima,
    measure_curve_heights,
    sum_curves_at,
)
from anomaly.models.multiscale.statistics import (
    combine_channels,
    compute_excess_power,
    compute_trimmed_rms,
    create_filter_families,
    randomise_phases,
)
from anomaly.models.multiscale.tails import JohnsonSU
from anomaly.models.multiscale.whitening import FilteredTiles, TileWhitening
from anomaly.samples import FWHM_PER_SIGMA, SHAPES, TileLevel, Tiles

_ROUND_SHAPES = ("point", "blob")
_BLOB_SIZES_PX = (1.9, 2.7)  # intrinsic FWHMs; the next level continues the geometric series
_CURVE_WIDTH_PX = 1.8
_MAX_CURVE_DEG = 25.0
_TARGET_PEAK_COUNT, _MIN_CHI_SQUARE = 1000, 4.0  # together they set a level's detection threshold
_POINT_THRESHOLD_REDUCTION = 5.5  # in χ²
_TRIALS_RATIO = 3.0  # between successive levels
_MIN_USABLE_CELLS = 12
_MIN_NEIGHBOUR_FRACTION = 0.1  # a lower neighbour of a peak lies in its side lobe
_NULL_CLIP_SIGMAS = 4.0
# Pixels above these σ are objects, which the loss excludes together with their side lobes. The
# finest level contains the point sources.
_FINEST_OBJECT_SIGMAS, _COARSE_OBJECT_SIGMAS = 6.0, 15.0
_CURVE_MASK_SIGMAS = 30.0  # a brighter object would raise the rms of its tile's curve sums
_CIRRUS_LOG_BRIGHTNESS = 1.0  # above this, an outlier may be cirrus, so the loss keeps it
_COARSE_TAPER_SLOPE = 3.0  # attenuation per unit of local invalid fraction; 1 in the finest level
# Weights for selecting an object's shape. A point source stays one unless a blob fits clearly
# better, a curve rarely has exactly its filter's length, and a texture must beat its own grains.
_FIT_WEIGHTS = {"point": 1.1, "line": 1.08, "edge": 1.08, "texture": 0.55}
_SELF_SUPPRESSION_SNRS = (9.0, 15.0)  # over this range, an object comes to dominate its local rms


class _WhitenedTile(NamedTuple):
    """One tile's whitened maps, or a null simulation of them."""

    whitened: Tensor  # (sizes, channels, side, side)
    rms: Tensor  # same shape: the divisor that was applied to the filter outputs
    usable: Tensor  # (side, side) bool: the pixels that define the background
    valid: Tensor  # (side, side) bool
    context: Tensor  # (sizes, channels, cells, cells, CONTEXT_SIZE − 1)
    rms_ratio: Tensor  # (sizes, channels, cells, cells)
    is_null: bool = False


# For each curve family, the (channels, side, side) maximum sums in σ, and each kernel's rms.
type _CurveMaps = dict[FilterFamily, tuple[Tensor, Tensor]]


class LevelSearch(nn.Module):
    """The filters and background distributions of one pyramid level.

    Args:
        index: The index of the level; 0 is the finest.
        layout: The geometry of its tiles.
        size_factor: Scales the blobs of a level whose pixels are less than half the next level's.
    """

    def __init__(self, index: int, layout: TileLevel, size_factor: float = 1.0) -> None:
        super().__init__()
        self.index, self.layout = index, layout
        self.sizes_px = (
            _CURVE_WIDTH_PX if index else 0.0,
            *(size_factor * size for size in _BLOB_SIZES_PX),
        )
        with_curves = index > 0 and 12 * layout.pixel_deg < _MAX_CURVE_DEG
        self.families = create_filter_families(
            self.sizes_px, with_points=index == 0, with_curves=with_curves
        )
        self.whitening = TileWhitening(layout, self.sizes_px)
        self.distributions = [
            JohnsonSU(len(layout.point_px), family.shape, layout.has_counts)
            for family in self.families
        ]
        self.tails = nn.ModuleList(self.distributions)  # registers the submodules

    @property
    def has_filters(self) -> bool:
        """Whether the filters were designed, which requires enough valid pixels."""
        return bool(self.whitening.weights.any())

    def compute_loss(self, tiles: Tiles) -> Tensor:
        """Return the mean negative log likelihood of the statistics at the cell centres."""
        filtered = self.whitening(tiles)
        variance = self.whitening.compute_hole_variance(filtered.invalid_fraction[CELL_CENTRES])
        object_sigmas = _COARSE_OBJECT_SIGMAS if self.index else _FINEST_OBJECT_SIGMAS
        total = 0 * variance.mean()
        for batch_index, tile in self._iter_whitened_tiles(tiles, filtered):
            selected = _clear_border(tile.valid, KERNEL_RADIUS_PX // 2)[CELL_CENTRES]
            is_object = (tile.whitened[CELL_CENTRES].abs().amax((0, 1)) > object_sigmas).float()
            if self.index or self.whitening.brightness.has_tracer_band:
                is_object *= filtered.brightness[batch_index, 0] < _CIRRUS_LOG_BRIGHTNESS
            selected = selected & (functional.max_pool2d(is_object[None], 5, 1, 2)[0] == 0)
            for family, distribution in zip(self.families, self.distributions, strict=True):
                # The ratio equals 1. It only passes the gradient on to the hole weights.
                factor = variance[batch_index, family.size_index][:, selected].T
                ratio = (
                    factor / factor.detach()
                    if family.shape in _ROUND_SHAPES
                    else factor.new_ones(())
                )
                values = _sample_training_values(tile, family)[:, selected].T * ratio.rsqrt()
                context = tile.context[family.size_index][:, selected].transpose(0, 1)
                context = _append_sign(context, values, family)
                losses = distribution.compute_loss(values, context) + ratio.log() / 2
                total = total + losses.sum() / (values.shape[1] * selected.numel())
        return total / (len(tiles.image) * len(self.families))

    def iter_peaks(self, tiles: Tiles, null_simulations: int) -> Iterator[dict[str, Tensor]]:
        """Yield a table of peaks for each family, in each tile and each of its null simulations.

        The `flux` of a curve is its height.
        """
        filtered = self.whitening(tiles)
        for batch_index, observed in self._iter_whitened_tiles(tiles, filtered):
            tile_index = int(tiles.row[batch_index])
            taper_slope = _COARSE_TAPER_SLOPE if self.index else 1
            attenuation = 1 + taper_slope * filtered.invalid_fraction[batch_index, 0]
            rms = observed.rms * attenuation
            for copy, tile in enumerate(
                _iter_tile_and_nulls(observed, null_simulations, seed=tile_index)
            ):
                tapered = tile._replace(whitened=tile.whitened / attenuation, rms=rms)
                for family, peaks in self._iter_family_peaks(tapered, tiles.searched_px):
                    y, x = peaks["y"].round().long(), peaks["x"].round().long()
                    to_flux = filtered.to_flux[batch_index, family.size_index].repeat(len(x), 1, 1)
                    leakage = filtered.leakage[batch_index, family.size_index][
                        :, y // CELL_PX, x // CELL_PX
                    ]
                    to_flux[..., 0] += (to_flux * leakage.T[:, None]).sum(2)
                    amplitudes, errors = peaks.pop("amplitudes"), peaks.pop("errors")
                    best_index = peaks.pop("best_index")
                    flux = (to_flux * amplitudes[:, None]).sum(2)
                    flux_error = (to_flux * errors[:, None]).norm(dim=2)
                    if family.shape in CURVE_SHAPES:
                        high_passed = filtered.high_passed[batch_index]
                        flux, flux_error = measure_curve_heights(
                            high_passed, family, y, x, best_index
                        )
                    yield peaks | {
                        "tile": torch.full_like(x, tile_index),
                        "copy": torch.full_like(x, copy),
                        "shape": torch.full_like(x, SHAPES.index(family.shape)),
                        "flux": flux,
                        "flux_err": flux_error,
                    }

    def _iter_whitened_tiles(
        self, tiles: Tiles, filtered: FilteredTiles
    ) -> Iterator[tuple[int, _WhitenedTile]]:
        """Yield each tile that has enough usable cells, with its index in the batch."""
        for index, usable in enumerate(filtered.usable[:, 0]):
            if usable[CELL_CENTRES].sum() < _MIN_USABLE_CELLS:
                continue
            with torch.no_grad():
                rms = self.whitening.compute_hole_variance(
                    filtered.invalid_fraction[index : index + 1]
                )[0].sqrt_()
                rms *= compute_trimmed_rms(filtered.whitened[index] / rms, usable)
                log_variance = filtered.log_variance[index].clamp(-2, 7) / 3
                predictors = (
                    log_variance,
                    log_variance[:, :1],
                    filtered.brightness[index],
                    2 * filtered.invalid_fraction[index, 1][CELL_CENTRES].sqrt(),
                )
                context = torch.stack([maps.expand_as(log_variance) for maps in predictors], -1)
            tile = _WhitenedTile(
                whitened=filtered.whitened[index] / rms,
                rms=rms / filtered.inverse_rms[index],
                usable=usable,
                valid=tiles.coverage[index, 0] > 0.4,
                context=context,
                rms_ratio=filtered.rms_ratio[index],
            )
            yield index, tile

    def _iter_family_peaks(
        self, tile: _WhitenedTile, searched_px: int
    ) -> Iterator[tuple[FilterFamily, dict[str, Tensor]]]:
        """Yield each family's peaks, with `amplitudes` and `errors` in the whitened channels."""
        allowed = _clear_border(tile.valid, self.layout.margin)
        base_threshold = 2 * math.log(searched_px / _TARGET_PEAK_COUNT)
        curve_maps = self._compute_curve_maps(tile)
        for family, distribution in zip(self.families, self.distributions, strict=True):
            if family.shape in CURVE_SHAPES and not curve_maps:
                continue
            is_point, penalty = family.shape == "point", self._compute_trials_penalty(family)
            threshold = (
                max(base_threshold - _POINT_THRESHOLD_REDUCTION * is_point, _MIN_CHI_SQUARE)
                + penalty
            )
            maps, linear_maps, filter_rms = _compute_family_maps(tile, family, curve_maps)
            y, x, neighbours = find_local_maxima(maps, allowed, threshold)
            if not len(y):
                continue
            offsets, excess_height = interpolate_maxima(neighbours - 1)
            gain = 1 + excess_height
            if family.shape in CURVE_SHAPES:
                values = sum_curves_at(tile.whitened[0], family, y, x) / filter_rms
            else:
                values = maps[:, y, x].T[:, None]
            sigmas = values * gain[:, None, None]
            if not tile.is_null:
                context = tile.context[family.size_index][:, y // CELL_PX, x // CELL_PX].transpose(
                    0, 1
                )
                context = _append_sign(context[:, None], values, family)
                sigmas = distribution(sigmas, context, self.whitening.brightness.has_tracer_band)
            chi_square, best_index = combine_channels(sigmas.square(), 2).max(1)
            if linear_maps is None:
                values = values[torch.arange(len(best_index)), best_index]
            else:
                values = linear_maps[:, y, x].T
            peaks = self._measure_peaks(
                tile, family, y, x, best_index, values, filter_rms[best_index], gain
            )
            # A parabola underestimates a sharp peak between pixels, so fluxes use a Gaussian fit.
            _, log_gain = interpolate_maxima(neighbours.clamp_min(_MIN_NEIGHBOUR_FRACTION).log())
            peaks["amplitudes"] *= log_gain.exp()[:, None]
            peaks |= {"x": x + offsets[0], "y": y + offsets[1]}
            peaks["significance"] = (
                (chi_square - penalty + self._level_correction).clamp_min(0).sqrt()
            )
            selected = (
                (chi_square > threshold) | (peaks["snr"] > 1.5 * math.sqrt(threshold)) | is_point
            )
            yield family, {name: column[selected] for name, column in peaks.items()}

    def _measure_peaks(
        self,
        tile: _WhitenedTile,
        family: FilterFamily,
        y: Tensor,
        x: Tensor,
        best_index: Tensor,
        values: Tensor,
        filter_rms: Tensor,
        gain: Tensor,
    ) -> dict[str, Tensor]:
        """Measure the amplitude, S/N, size and goodness of fit of the peaks at (`y`, `x`).

        Args:
            tile: The tile that contains the peaks.
            family: Their filter family.
            y: Their (N,) pixel rows.
            x: Their (N,) pixel columns.
            best_index: The index in `family` of each peak's best filter.
            values: The (N, channels) outputs of that filter, in σ.
            filter_rms: The rms of that filter on the whitened maps.
            gain: The interpolated height of each peak over that of its pixel.
        """
        errors = filter_rms * tile.rms[family.size_index][:, y, x].T
        amplitudes = values * errors
        if family.shape in CURVE_SHAPES and not tile.is_null:  # the rms varies along a curve
            sums = sum_curves_at(tile.whitened[0] * tile.rms[0], family, y, x)
            amplitudes = sums[torch.arange(len(best_index)), best_index]
        snr = strength = compute_snr(values * gain[:, None])
        if not tile.is_null:
            # A bright object raises its own local variance, most of all in the best-fitting
            # filter. Undo this before filters are compared.
            correction = (
                tile.rms_ratio[family.size_index][:, y // CELL_PX, x // CELL_PX].T * gain[:, None]
            )
            ratio = compute_snr(amplitudes / errors * correction) / snr.clamp_min(1)
            low, high = _SELF_SUPPRESSION_SNRS
            strength = snr * ratio.clamp_min(1) ** ((snr - low) / (high - low)).clamp(0, 1)
        size_px = snr.new_tensor(family.sizes_px)[best_index]
        width_px = math.hypot(self.sizes_px[family.size_index], min(self.layout.point_px))
        fit = (
            strength * _FIT_WEIGHTS.get(family.shape, 1)
        ).square() - 2 * self._compute_trials_penalty(family)
        return {
            "amplitudes": amplitudes,
            "errors": errors,
            "best_index": best_index,
            "snr": snr,
            "strength": strength,
            "fit": fit,
            "colour": functional.normalize(values.abs()),
            "size_px": size_px,
            "extent_px": size_px * (0 if family.shape in _ROUND_SHAPES else 0.5),
            "sigma_px": torch.full_like(snr, width_px / FWHM_PER_SIGMA),
        }

    def _compute_curve_maps(self, tile: _WhitenedTile) -> _CurveMaps:
        """Apply all curve kernels. The result is empty without curves or enough usable pixels."""
        families = [family for family in self.families if family.shape in CURVE_SHAPES]
        if not families:
            return {}
        counts = [len(family.sizes_px) for family in families]
        kernels = torch.cat([get_family_kernels(family) for family in families])
        border = max(KERNEL_RADIUS_PX, min(self.layout.margin - 1, 10))
        window = slice(border - KERNEL_RADIUS_PX, self.layout.side - border + KERNEL_RADIUS_PX)
        usable = tile.usable[border:-border, border:-border]
        if usable.sum() < CELL_PX**2 * _MIN_USABLE_CELLS:
            return {}
        is_bright = tile.whitened[0][CELL_CENTRES].abs().amax(0, keepdim=True) > _CURVE_MASK_SIGMAS
        masked = functional.max_pool2d(is_bright.float(), 7, 1, 3)[0] > 0  # dilate by a kernel
        masked = masked.repeat_interleave(CELL_PX, 0).repeat_interleave(CELL_PX, 1)
        unmasked = usable & ~masked[border:-border, border:-border]
        if unmasked.sum() > usable.sum() / 4:
            usable = unmasked
        maxima, kernel_rms = [], []
        for channel in tile.whitened[0]:  # one at a time, to keep the sums in the CPU cache
            sums = sum_along_curves(channel[window, window], kernels)[0]
            kernel_rms.append(compute_trimmed_rms(sums, usable))
            sums = sums.permute(1, 2, 0).abs_().div_(kernel_rms[-1].flatten())  # in memory order
            maxima.append([family_sums.amax(2) for family_sums in sums.split(counts, 2)])
        by_family = zip(*maxima, strict=True), torch.stack(kernel_rms)[..., 0, 0].split(counts, 1)
        return {
            family: (functional.pad(torch.stack(maps), [border] * 4), rms)
            for family, maps, rms in zip(families, *by_family, strict=True)
        }

    def _compute_trials_penalty(self, family: FilterFamily) -> float:
        """Return the χ² correction for the number of trials: channels, angles and sizes."""
        return 2 * math.log(len(self.layout.point_px) * family.trials)

    @property
    def _level_correction(self) -> float:
        """The χ² added because each level has a quarter of the previous level's positions."""
        return 2 * math.log(_TRIALS_RATIO) * self.index


@torch.no_grad()
def _sample_training_values(tile: _WhitenedTile, family: FilterFamily) -> Tensor:
    """Return the (channels, cells, cells) outputs of one filter of `family` at the cell centres."""
    if family.shape in _ROUND_SHAPES:
        return tile.whitened[family.size_index][CELL_CENTRES]
    if family.shape == "texture":
        return compute_excess_power(tile.whitened[0], tile.valid, tile.usable)[0][CELL_CENTRES]
    kernel = get_family_kernels(family)[len(family.sizes_px) // 2][None]
    padded = functional.pad(tile.whitened[0], [KERNEL_RADIUS_PX - 1, KERNEL_RADIUS_PX] * 2)
    sums = sum_along_curves(padded, kernel, CELL_PX)[:, 0]
    return sums / compute_trimmed_rms(sums, tile.usable[CELL_CENTRES])


def _iter_tile_and_nulls(
    tile: _WhitenedTile, null_count: int, seed: int
) -> Iterator[_WhitenedTile]:
    """Yield `tile`, then `null_count` Gaussian simulations with its spectra and its mask."""
    yield tile
    if null_count:
        generator = torch.Generator().manual_seed(seed)
        clipped = tile.whitened.clamp(-_NULL_CLIP_SIGMAS, _NULL_CLIP_SIGMAS)
        spectra = torch.fft.rfft2(clipped * tile.usable)
        for _ in range(null_count):
            whitened = randomise_phases(spectra, generator) * tile.valid
            whitened.div_(compute_trimmed_rms(whitened, tile.usable))
            yield tile._replace(whitened=whitened, is_null=True)


def _compute_family_maps(
    tile: _WhitenedTile, family: FilterFamily, curve_maps: _CurveMaps
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return (channels, side, side) maps in σ, a texture's linear maps, and each filter's rms."""
    if family.shape in CURVE_SHAPES:
        return curve_maps[family][0], None, curve_maps[family][1].T
    filter_rms = tile.whitened.new_ones(1, 1)
    if family.shape == "texture":
        excess, linear = compute_excess_power(tile.whitened[0], tile.valid, tile.usable)
        return excess.clamp_min(0), linear.clamp_min(0), filter_rms
    return tile.whitened[family.size_index], None, filter_rms


def _append_sign(context: Tensor, values: Tensor, family: FilterFamily) -> Tensor:
    """Append the sign of `values` to `context`, as cirrus is skewed. An edge has the sign 0."""
    sign = values.detach().sign() * (family.shape != "edge")
    return torch.cat([context.expand(*values.shape, -1), sign[..., None]], -1)


def _clear_border(mask: Tensor, margin: int) -> Tensor:
    """Return a copy of the (side, side) `mask` that is false within `margin` of its border."""
    inner = torch.zeros_like(mask)
    inner[margin:-margin, margin:-margin] = True
    return mask & inner
