"""Removal of cosmic rays and hot pixels, and inpainting of masked saturated cores.

The thresholds are empirical. They were set on the cosmic rays of Abell 478, and on Hubble and
Euclid stamps that have none.
"""

import numpy as np
from scipy import ndimage

from anomaly.parallel import compile_kernel

# A cosmic ray exceeds the local background by this many σ, and by this multiple of it.
_RAY_SIGMA, _RAY_CONTRAST = 6.0, 1.0
# Two pixels away, a cosmic ray is below this fraction of its peak plus this many σ. A star is not.
_RAY_NEAR, _RAY_NEAR_SIGMA = 0.04, 0.5
_WINGS_SIGMA = 4.0  # a source this bright two pixels away has PSF wings
# Faint unresolved knots also pass these tests, so uncertain hits are removed only from an image
# with many certain hits. A certain hit is this bright and this sharp.
_CERTAIN_SIGMA, _CERTAIN_NEAR = 30.0, 0.015
_MIN_HIT_COUNT, _MIN_HIT_FRACTION = 6, 2e-4  # certain hits in a contaminated image
_RAY_EDGE_SIGMA, _RAY_RADIUS_PX = 1.5, 2  # fainter adjacent pixels are removed too
# Relative to its peak, a star's two neighbours on each axis sum to more than the first value. The
# two sums are similar, and their product is about the sum of the diagonal neighbours.
_PSF_MIN_NEIGHBOURS, _PSF_AXIS_TOLERANCE, _PSF_DIAGONAL_TOLERANCE = 0.2, 0.5, 0.3
# Of n removed peaks, an undersampled image has this fraction plus √n with that shape, so n ≥ 12.
_MIN_PSF_FRACTION = 0.7
_NUCLEUS_OFFSET_FRACTION = 0.1  # of a stamp's width: the largest offset of its object
# A hot pixel exceeds this many σ, and the median of its eight neighbours by this factor.
_HOT_SIGMA, _HOT_CONTRAST = 1e4, 100
_BACKGROUND_RADIUS_PX = 4  # the local background is the median on this square's rim

# Detectors saturate far above this many σ, so a hole with a fainter rim is not a saturated core.
_CORE_RIM_SIGMA, _MAX_CORE_AREA_PX = 50, 5000
# At twice the hole's radius plus the margin, a star is below this fraction of the rim value.
_STAR_MARGIN_PX, _STAR_WING_FRACTION = 4, 0.15


def repair_image(significance: np.ndarray, *, is_undersampled: bool = False) -> list[np.ndarray]:
    """Remove hot pixels and cosmic rays, and fill masked cores, in place.

    Args:
        significance: A (height, width) image in units of its noise, with NaN for no data.
        is_undersampled: Whether stars are as sharp as cosmic rays, so that neither is removed.

    Returns:
        The (x, y) of each star whose core was filled.
    """
    _remove_hot_pixels(significance)
    stars = _fill_cores(significance)
    if not is_undersampled and _remove_cosmic_rays(significance, False):
        # The second pass finds hits next to brighter ones or at the edge.
        _remove_cosmic_rays(significance, True)
    return stars


def has_undersampled_stars(original: np.ndarray, repaired: np.ndarray) -> bool:
    """Return whether the bright peaks that `repair_image` removed have the shape of a PSF.

    Args:
        original: The image in units of its noise.
        repaired: The same image after `repair_image`.
    """
    is_removed = (original > _CERTAIN_SIGMA) & (repaired < original)
    y, x = np.nonzero(is_removed[1:-1, 1:-1])
    if len(y) < _MIN_HIT_COUNT:
        return False
    squares = np.lib.stride_tricks.sliding_window_view(original, (3, 3))[y, x]
    squares = squares[squares.reshape(-1, 9).argmax(axis=1) == 4]
    if len(squares) < _MIN_HIT_COUNT:
        return False
    is_psf = _has_psf_shape(squares)
    return bool(is_psf.sum() >= _MIN_PSF_FRACTION * len(is_psf) + np.sqrt(len(is_psf)))


def restore_nucleus(original: np.ndarray, repaired: np.ndarray) -> None:
    """Undo the removal of a PSF-shaped peak near a stamp's centre, which is part of its object.

    Args:
        original: The stamp in units of its noise.
        repaired: The same stamp after `repair_image`, modified in place.
    """
    centre = (np.array(original.shape) - 1) / 2
    for y, x in np.argwhere((repaired < original)[1:-1, 1:-1]) + 1:
        if np.hypot(y - centre[0], x - centre[1]) > _NUCLEUS_OFFSET_FRACTION * min(original.shape):
            continue
        square = original[y - 1 : y + 2, x - 1 : x + 2]
        if square.argmax() == 4 and _has_psf_shape(square[None])[0]:
            radius_px = _RAY_RADIUS_PX + 1
            box = tuple(slice(max(i - radius_px, 0), i + radius_px + 1) for i in (y, x))
            repaired[box] = np.fmax(repaired[box], original[box])


def _has_psf_shape(squares: np.ndarray) -> np.ndarray:
    """Return whether each of the (N, 3, 3) `squares` around a peak is round and separable."""
    squares = squares / squares[:, 1:2, 1:2]
    horizontal, vertical = squares[:, 1, ::2].sum(axis=1), squares[:, ::2, 1].sum(axis=1)
    diagonal = squares[:, ::2, ::2].sum(axis=(1, 2))
    is_psf = np.minimum(horizontal, vertical) > _PSF_MIN_NEIGHBOURS
    is_psf &= np.abs(horizontal - vertical) < _PSF_AXIS_TOLERANCE
    is_psf &= np.abs(diagonal - horizontal * vertical) < _PSF_DIAGONAL_TOLERANCE
    return is_psf


def _remove_hot_pixels(image: np.ndarray) -> None:
    """Replace each hot pixel by the median of its neighbours, even within a bright galaxy."""
    if np.fmax.reduce(image, None) > _HOT_SIGMA:
        for y, x in np.argwhere(image > _HOT_SIGMA):
            level = np.nanmedian(image[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2])
            if image[y, x] > _HOT_CONTRAST * level:
                image[y, x] = level


def _fill_cores(image: np.ndarray) -> list[np.ndarray]:
    """Inpaint enclosed holes with a bright rim, and return the (x, y) of those in stars."""
    invalid_mask = np.isnan(image)
    if not invalid_mask.any():
        return []
    is_bright = image > _CORE_RIM_SIGMA
    candidate_pixels = (invalid_mask[1:] & is_bright[:-1]).nonzero()
    if not len(candidate_pixels[0]):
        return []
    labels = ndimage.label(invalid_mask)[0]
    boxes, stars = ndimage.find_objects(labels), []
    for label in np.unique(labels[1:][candidate_pixels]):
        box = boxes[label - 1]
        area = np.count_nonzero(labels[box] == label)
        is_enclosed = all(
            span.start > 0 and span.stop < length
            for span, length in zip(box, invalid_mask.shape, strict=True)
        )
        if not is_enclosed or area > _MAX_CORE_AREA_PX:
            continue
        radius_px = 2 * np.sqrt(area / np.pi) + _STAR_MARGIN_PX
        patch_box = tuple(
            slice(max(span.start - int(radius_px), 0), span.stop + int(radius_px)) for span in box
        )
        patch, hole = image[patch_box], labels[patch_box] == label
        rim = np.median(patch[ndimage.binary_dilation(hole) & ~hole])
        if not rim > _CORE_RIM_SIGMA:
            continue
        y, x = ndimage.center_of_mass(hole)
        radius = np.hypot(*np.ogrid[-y : len(hole) - y - 0.5, -x : hole.shape[1] - x - 0.5])
        wing = patch[(np.abs(radius - radius_px) < 1) & ~np.isnan(patch)]
        _inpaint_hole(patch, hole)
        is_core = rim > np.nanmax(patch) / 4  # and not a bad pixel on a star's flank
        if is_core and wing.size and np.median(wing) < _STAR_WING_FRACTION * rim:
            stars.append(np.array([x + patch_box[1].start, y + patch_box[0].start]))
    return stars


def _inpaint_hole(patch: np.ndarray, hole: np.ndarray) -> None:
    """Fill `hole` in `patch` with the nearest valid values, and smooth them."""
    nearest = ndimage.distance_transform_edt(np.isnan(patch), None, False, True)
    filled = patch[*nearest]
    for _ in range(2 + int(np.sqrt(hole.sum()))):
        filled[hole] = ndimage.uniform_filter(filled, 3)[hole]
    patch[hole] = filled[hole]


@compile_kernel
def _compute_rim_median(
    image: np.ndarray, y: int, x: int, radius_px: int, min_valid_fraction: float, buffer: np.ndarray
) -> float:
    """Return the median on the rim of a square around (`y`, `x`), or NaN if too little is valid."""
    count = 0
    for j in range(y - radius_px, y + radius_px + 1):
        step = 1 if abs(j - y) == radius_px else 2 * radius_px
        for i in range(x - radius_px, x + radius_px + 1, step):
            if 0 <= j < image.shape[0] and 0 <= i < image.shape[1] and not np.isnan(image[j, i]):
                buffer[count] = image[j, i]
                count += 1
    return np.median(buffer[:count]) if count > min_valid_fraction * 8 * radius_px else np.nan


@compile_kernel
def _remove_cosmic_rays(image: np.ndarray, is_contaminated: bool) -> bool:
    """Replace each peak that is sharper than a PSF, and its adjacent pixels, by the background.

    Args:
        image: The image in units of its noise, modified in place.
        is_contaminated: Whether the image is already known to have many cosmic rays.

    Returns:
        Whether the image had many cosmic rays.
    """
    height, width = image.shape
    buffer = np.empty(8 * _BACKGROUND_RADIUS_PX, image.dtype)
    hits, certain_count = [], 0
    min_valid_fraction = (
        0.25 if is_contaminated else 0.75
    )  # half of a galaxy, at the edge, can look sharp
    for y in range(height):
        for x in range(width):
            value = image[y, x]
            if not value > _RAY_SIGMA:
                continue
            square = image[max(y - 2, 0) : y + 3, max(x - 2, 0) : x + 3]
            # Most bright pixels belong to galaxies, which the four corners suffice to detect.
            lowest = min(square[0, 0], square[0, -1], square[-1, 0], square[-1, -1])
            if lowest > value / (1 + _RAY_CONTRAST) or np.nanmax(square) > 2 * value:
                continue
            background = _compute_rim_median(
                image, y, x, _BACKGROUND_RADIUS_PX, min_valid_fraction, buffer
            )
            excess = value - background
            near_excess = (
                _compute_rim_median(image, y, x, 2, min_valid_fraction, buffer) - background
            )
            is_sharp = near_excess < min(_RAY_NEAR * excess + _RAY_NEAR_SIGMA, _WINGS_SIGMA)
            if is_sharp and excess > max(_RAY_SIGMA, _RAY_CONTRAST * background):
                is_certain = excess > _CERTAIN_SIGMA and near_excess < _CERTAIN_NEAR * excess
                hits.append((y, x, background, is_certain))
                certain_count += is_certain
    is_contaminated = is_contaminated or certain_count >= max(
        _MIN_HIT_COUNT, _MIN_HIT_FRACTION * image.size
    )
    for y, x, background, is_certain in hits:
        if is_certain or is_contaminated:
            for j in range(max(y - _RAY_RADIUS_PX, 0), min(y + _RAY_RADIUS_PX + 1, height)):
                for i in range(max(x - _RAY_RADIUS_PX, 0), min(x + _RAY_RADIUS_PX + 1, width)):
                    if image[j, i] > 1.1 * background + _RAY_EDGE_SIGMA:
                        image[j, i] = background
    return is_contaminated
