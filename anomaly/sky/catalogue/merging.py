"""Deblending: merges the peaks of all filters into objects, each under its best-fitting filter.

Angles are in radians. "Leakage" is the signal-to-noise ratio (SNR) that an accepted object, the
source, contributes to the filter of a later peak.
"""

from typing import NamedTuple

import numpy as np

from anomaly.parallel import compile_kernel
from anomaly.samples import SHAPES

# The constants were tuned on the simulated sky, to minimise duplicate objects.
_MAX_LEAKAGE_FRACTION = 0.4  # a peak is dropped if leakage explains this fraction of its SNR
_SECURE_SNR = 6.0  # a fainter peak may be noise, which has no substructure or side lobes
# A very bright source raises its local variance, so its first side lobe may have a similar SNR.
_VERY_BRIGHT_SNR, _FIRST_LOBE_PX = 30.0, 2.5
_MIN_LEAKAGE = 0.5  # in σ; smaller responses would accumulate over the many noise peaks
_CURVE_OVERLAP = 0.5  # the overlap of a curve or texture filter with another filter
# Upper bounds on a filter's side lobes, as fractions of its peak: the ring just outside the source,
# and the widest blur, whose σ is `_FAR_LOBE_PX`.
_NEAR_LOBE, _FAR_LOBE, _FAR_LOBE_PX = 0.3, 0.1, 3.6
# The minimum filter overlap at which a peak may be a knot or the halo of an extended object.
_KNOT_OVERLAP, _HALO_OVERLAP, _KNOT_WIDTHS = 0.3, 0.1, 3.2
# A peak is independent of an object if its pixels are finer by this ratio and its significance is
# higher by this margin.
_FINER_PIXEL_RATIO, _SIGNIFICANCE_MARGIN = 3.0, 1.0
_MAX_CONCENTRIC_PIXEL_RATIO = 5.0  # concentric peaks below this pixel size ratio are one object
_MIN_CONTRIBUTOR_FRACTION = 0.1  # of a peak's SNR, from an object that may be its true source
# The grains of a texture lie within this many half-widths, and have this fraction of its SNR.
_GRAIN_RADIUS, _MIN_GRAIN_FRACTION, _MIN_GRAIN_COUNT = 1.5, 0.15, 3


class _FilterPeak(NamedTuple):
    snr: float
    significance: float
    is_point: bool
    sigma: float  # of the filter
    extent: float  # the half-length of a curve or texture, or else 0
    width: float  # `sigma` and half of `extent`, in quadrature
    pixel: float  # the pixel size of the peak's tile


@compile_kernel(inline="always")
def _compute_overlap(sigma: float, other_sigma: float) -> float:
    """Return the correlation of two concentric Gaussian filters in white noise."""
    return 2 * sigma * other_sigma / (sigma**2 + other_sigma**2)


@compile_kernel(fastmath=True)
def _compute_filter_response(peak: _FilterPeak, source: _FilterPeak, separation: float) -> float:
    """Return an upper bound on the fraction of the source's SNR in the peak's filter."""
    exponent = max(separation - peak.extent - source.extent, 0) ** 2 / 2
    overlap = _compute_overlap(peak.sigma, source.sigma)
    variance = peak.sigma**2 + source.sigma**2
    if peak.sigma < source.sigma and source.extent == 0:
        overlap *= min(overlap, 2.2 * overlap**2)  # it responds only to a wide blob's curvature
    if peak.extent + source.extent > 0:
        overlap = max(_CURVE_OVERLAP * overlap, _compute_overlap(peak.width, source.width) ** 2)
    if source.extent > 0 and peak.sigma > source.width:  # the filter contains the entire curve
        overlap = max(overlap, _CURVE_OVERLAP * _compute_overlap(peak.sigma, source.width))
    far_variance = source.sigma**2 + (_FAR_LOBE_PX * peak.pixel) ** 2
    near_lobe = _NEAR_LOBE * np.exp(-exponent / (3 * variance))
    lobes = near_lobe + _FAR_LOBE * np.exp(-exponent / far_variance)
    return overlap * max(np.exp(-exponent / variance), lobes * (source.snr > _SECURE_SNR))


@compile_kernel(fastmath=True)
def _is_substructure(peak: _FilterPeak, source: _FilterPeak, separation: float) -> bool:
    """Return whether `peak` may be a knot, end or halo that the source's filter does not model."""
    overlap = _compute_overlap(peak.sigma, source.sigma)
    may_be_knot = (peak.sigma < source.sigma or source.extent > 0) and overlap > _KNOT_OVERLAP
    may_be_halo = peak.sigma >= source.sigma and overlap > _HALO_OVERLAP
    return (may_be_knot and separation < _KNOT_WIDTHS * source.width) or (
        may_be_halo and separation < peak.sigma / 2
    )


@compile_kernel(inline="always")
def _is_concentric(peak: _FilterPeak, source: _FilterPeak, separation: float) -> bool:
    """Return whether the two have the same centre and comparable pixel sizes."""
    pixel_ratio = max(peak.pixel, source.pixel) / min(peak.pixel, source.pixel)
    return separation < min(peak.sigma, source.sigma) and pixel_ratio < _MAX_CONCENTRIC_PIXEL_RATIO


@compile_kernel(inline="always")
def _is_disjoint(peak: _FilterPeak, source: _FilterPeak, separation: float) -> bool:
    return separation > peak.sigma + peak.extent + source.sigma + source.extent


@compile_kernel(inline="always")
def _is_independent(
    peak: _FilterPeak, source: _FilterPeak, separation: float, merged_significance: float
) -> bool:
    """Return whether `peak` is too significant to merge, as a point source in or near cirrus is."""
    is_finer = source.pixel > _FINER_PIXEL_RATIO * peak.pixel
    source_significance = source.significance if is_finer else merged_significance
    return (
        peak.significance > source_significance + _SIGNIFICANCE_MARGIN
        and (is_finer or _is_disjoint(peak, source, separation))
        and not _is_concentric(peak, source, separation)
    )


@compile_kernel(inline="always")
def _is_first_side_lobe(peak: _FilterPeak, source: _FilterPeak, separation: float) -> bool:
    is_very_bright = source.snr >= _VERY_BRIGHT_SNR
    return (
        peak.pixel == source.pixel and is_very_bright and separation < _FIRST_LOBE_PX * peak.pixel
    )


@compile_kernel(inline="always")
def _is_colour_preserved(peak: _FilterPeak, source: _FilterPeak, separation: float) -> bool:
    """Return whether leakage has the source's colour, which holds only for a round source.

    Colours are comparable only within one level, where the whitened channels are the same.
    """
    is_on_curve = source.snr > _SECURE_SNR and separation < peak.extent + source.extent
    is_comparable = peak.pixel == source.pixel and source.snr < _VERY_BRIGHT_SNR
    return is_comparable and separation > peak.pixel and not is_on_curve


@compile_kernel(fastmath=True)
def _compute_leakage(
    peak: _FilterPeak,
    source: _FilterPeak,
    separation: float,
    colour: np.ndarray,
    source_colour: np.ndarray,
) -> float:
    """Return the SNR of `peak` that `source` may explain."""
    is_secure = source.snr > _SECURE_SNR
    leakage = source.snr * _compute_filter_response(peak, source, separation)
    if is_secure and not source.is_point and _is_substructure(peak, source, separation):
        leakage = max(leakage, peak.snr)
    # The colour discounts substructure, but not the two rules that follow.
    if _is_colour_preserved(peak, source, separation):
        leakage *= (colour * source_colour).sum() ** 2
    is_duplicate = is_secure and _is_concentric(peak, source, separation)
    if is_duplicate or _is_first_side_lobe(peak, source, separation):
        leakage = max(leakage, peak.snr)
    return leakage


@compile_kernel(fastmath=True)
def merge_peaks(
    vectors: np.ndarray,
    snr: np.ndarray,
    significance: np.ndarray,
    is_point: np.ndarray,
    colour: np.ndarray,
    sigma: np.ndarray,
    extent: np.ndarray,
    pixel: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Accept each peak as an object unless the leakage of earlier objects explains it.

    Args:
        vectors: (N, 3) positions of the peaks, best fit first.
        snr: The signal-to-noise ratio of each peak in its filter.
        significance: The score of each peak.
        is_point: Whether its filter is that of a point source.
        colour: (N, channels) unit vectors of the amplitudes in the whitened channels.
        sigma: The filter widths.
        extent: The half-lengths of curves and textures.
        pixel: The pixel size of each peak's tile.

    Returns:
        The rows that are objects, and the maximum significance of the peaks merged into each.
    """
    width = np.hypot(sigma, extent / 2)
    peaks = [
        _FilterPeak(snr[n], significance[n], is_point[n], sigma[n], extent[n], width[n], pixel[n])
        for n in range(len(snr))
    ]
    merged_significance = significance.copy()
    search_radii = extent + 4.5 * np.maximum(sigma, _FAR_LOBE_PX * pixel)
    object_rows, object_count = np.empty(len(snr), np.int64), 0
    discs = np.empty((len(snr), 4))  # each object's x, y, z and radius of influence
    for row, peak in enumerate(peaks):
        x, y, z = vectors[row]
        total_leakage, max_leakage, contributor_significance = 0.0, 0.0, 0.0
        parent_row, is_inside_parent = row, False
        for n in range(object_count):
            squared_chord = (discs[n, 0] - x) ** 2 + (discs[n, 1] - y) ** 2 + (discs[n, 2] - z) ** 2
            if squared_chord > (discs[n, 3] + search_radii[row]) ** 2:
                continue
            source_row, separation = object_rows[n], np.sqrt(squared_chord)
            source = peaks[source_row]
            if _is_independent(peak, source, separation, merged_significance[source_row]):
                continue
            leakage = _compute_leakage(peak, source, separation, colour[row], colour[source_row])
            if leakage > _MIN_LEAKAGE:
                total_leakage += leakage
                if leakage > max_leakage:
                    max_leakage, parent_row = leakage, source_row
                    is_inside_parent = not _is_disjoint(peak, source, separation)
                if leakage > _MIN_CONTRIBUTOR_FRACTION * peak.snr:
                    contributor_significance = max(contributor_significance, source.significance)
        if total_leakage < _MAX_LEAKAGE_FRACTION * peak.snr:
            object_rows[object_count] = row
            discs[object_count] = x, y, z, 2 * peak.extent + 6 * peak.sigma
            object_count += 1
        # The second condition stops cirrus from inheriting the significance of a neighbour.
        elif is_inside_parent and peak.significance > contributor_significance:
            merged_significance[parent_row] = max(
                merged_significance[parent_row], peak.significance
            )
    return object_rows[:object_count], merged_significance[object_rows[:object_count]]


def merge_texture_grains(
    peaks: dict[str, np.ndarray], rows: np.ndarray, extent: np.ndarray
) -> np.ndarray:
    """Replace each compact group of hot and cold objects among `rows` by its texture peak.

    The brightest grain of a texture may fit better than the texture filter does. `merge_peaks` then
    lists the other grains, or the texture, as separate objects. Updates the significances in
    `peaks` in place, and returns the new object rows.
    """
    strength, significance, level = peaks["strength"], peaks["significance"], peaks["level"]
    is_texture = (peaks["shape"] == SHAPES.index("texture")) & (strength > 2 * _SECURE_SNR)
    textures = np.flatnonzero(is_texture)
    is_object = np.zeros(len(strength), bool)
    is_object[rows] = True
    secure_rows = rows[strength[rows] > _SECURE_SNR]
    for texture in textures:
        separations = np.linalg.norm(
            peaks["vector"][secure_rows] - peaks["vector"][texture], axis=1
        )
        inside_rows = secure_rows[
            (separations < _GRAIN_RADIUS * extent[texture]) & is_object[secure_rows]
        ]
        inside_rows = inside_rows[level[inside_rows] <= level[texture] + 2]
        grains = inside_rows[strength[inside_rows] > _MIN_GRAIN_FRACTION * strength[texture]]
        band = np.abs(peaks["flux"][texture] / peaks["flux_err"][texture]).argmax()
        is_hot = peaks["flux"][grains, band] > 0
        is_mixed = len(grains) >= _MIN_GRAIN_COUNT and is_hot.any() and not is_hot.all()
        has_grains = is_mixed or (is_object[texture] and (grains != texture).any())
        if has_grains and strength[texture] >= strength[grains].max():
            significance[texture] = significance[[texture, *inside_rows]].max()
            is_object[inside_rows], is_object[texture] = False, True
    return np.flatnonzero(is_object)
