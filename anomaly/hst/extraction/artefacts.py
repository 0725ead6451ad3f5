"""Classification of artefacts: stars, cosmic rays, and empty or incomplete stamps.

Artefacts are ranked last, so each test prefers a false negative to a false positive.

The thresholds are empirical and were not optimised. They assume a PSF FWHM of 2 to 4 pixels.
`tests/hst/test_real_galaxies.py` checks model-labelled cases from Abell 370, 478 and 2744.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial import KDTree

from anomaly.hst.stamps.resampling import sum_blocks
from anomaly.hst.stamps.stretch import compute_median

_MAX_INVALID_FRACTION = 0.25  # of a stamp
_MAX_INVALID_ON_SOURCE = 0.04  # within `_SOURCE_RADII` times its radius, plus the margin
_SOURCE_RADII, _SOURCE_MARGIN_PX = 1.5, 4
# A stamp is binned to about `_EMPTY_CELLS` cells a side. It is empty if no block of `_EMPTY_WIDTHS`
# cells exceeds `_EMPTY_SIGMA`. Pure noise peaks at about 3.5σ.
_EMPTY_CELLS, _EMPTY_WIDTHS, _EMPTY_SIGMA = 32, (1, 2, 4), 5.0
_MEDIAN_DIFFERENCE = 0.954  # median absolute difference of two unit normal values

# The radial profile is sampled on three rings around the peak: (radius, half-width) in pixels.
_NEAR_RING, _WING_RING, _FAR_RING = (2.4, 0.5), (5.5, 1), (11, 1)
# A star is round and unresolved: on these rings it is below these fractions of its peak.
_STAR_NEAR, _STAR_WING, _STAR_FAR = 0.33, 0.03, 0.004
_STAR_SIGMA, _STAR_AXIS_RATIO = 30, 0.7
_STAR_FLUX_PER_CORE = 1.5  # the core is the area within the wing ring
_CLIPPED_SIGMA, _CLIPPED_TOLERANCE = 500, 1.7  # the brightest stars may have clipped peaks
# Charge bleeding leaves a plateau of a few pixels with a steep edge. Levels are relative to the
# peak.
_SATURATED_SIGMA, _PLATEAU_LEVEL, _PLATEAU_AREA_PX, _PLATEAU_EDGE_LEVEL = 200, 0.85, 6, 0.2
# On the near ring, a cosmic ray is below this fraction of its peak plus this many σ.
_RAY_NEAR, _RAY_NEAR_SIGMA = 0.07, 0.7
_RAY_SIGMA, _RAY_WIDTH_PX = 15, 3  # a wider source is a galaxy with a cosmic ray on it
# Diffraction spikes are searched for around sources this bright, or this large in a picture.
_SPIKED_SIGMA, _SPIKED_AREA_PX = 100, 100
_SPIKE_SPAN_PX, _SPIKE_FLANK_PX = (10, 26), 4
_SPIKE_MARGIN = 1.1  # relative to the flanks; excludes the corners of a bright boxy galaxy
_SPIKE_MAX_FRACTION, _SPIKE_MIN_RATIO = 1 / 50, 1 / 4  # of the peak; of the brightest spike
# A spike fragment is a faint, elongated detection on a spike and parallel to it.
_STREAK_AXIS_RATIO, _STREAK_FLUX_RATIO, _STREAK_SINE = 0.6, 0.02, 0.25
_STREAK_OFFSET_PX, _STREAK_OFFSET_SLOPE, _STREAK_RANGE = 3, 0.04, 3  # range: × √(star area)
# Glare is a faint detection within `_GLARE_PX` of a large, bright area of a star.
_GLARE_PX, _GLARE_SOURCE_SIGMA, _GLARE_SOURCE_AREA_PX, _GLARE_FLUX_RATIO = 45, 30, 300, 0.01
_STAR_NEIGHBOUR_PX = 30  # or this near to any star

_Y, _X = np.mgrid[-12:13, -12:13]
_RADIUS = np.hypot(_X, _Y)
_ANGLES = np.radians(np.arange(0, 360, 2))


def classify_invalid_pixels(invalid_mask: np.ndarray, size_px: float) -> str:
    """Return "hole" or "border" if too much of a stamp is invalid, or else "".

    Args:
        invalid_mask: The (height, width) mask of the pixels without data.
        size_px: The radius of the central source.
    """
    if not invalid_mask.any():
        return ""
    y, x = (np.arange(length) - (length - 1) / 2 for length in invalid_mask.shape)
    is_on_source = np.hypot(y[:, None], x) < _SOURCE_RADII * size_px + _SOURCE_MARGIN_PX
    if (
        invalid_mask.mean() < _MAX_INVALID_FRACTION
        and invalid_mask[is_on_source].mean() < _MAX_INVALID_ON_SOURCE
    ):
        return ""
    enclosed = ndimage.binary_fill_holes(~invalid_mask) & invalid_mask
    return "hole" if enclosed.sum() > invalid_mask.sum() / 2 else "border"


def is_empty(image: np.ndarray) -> bool:
    """Return whether the centre of a stamp holds only noise, on point and galaxy scales.

    The noise is measured on each scale, since resampling and compression correlate it.
    """
    step = max(1, min(image.shape) // _EMPTY_CELLS)
    rows, columns = (length // step for length in image.shape)
    if min(rows, columns) < _EMPTY_CELLS / 2:
        return False
    cells = sum_blocks(image, step)
    if (invalid_mask := np.isnan(cells)).all():
        return False
    cells -= compute_median(cells[~invalid_mask])
    cells[invalid_mask] = 0
    for width in _EMPTY_WIDTHS:
        smooth = ndimage.uniform_filter(cells, width) if width > 1 else cells
        sigma = (
            compute_median(np.abs(smooth[2 * width :] - smooth[: -2 * width])) / _MEDIAN_DIFFERENCE
        )
        centre = smooth[rows // 8 : -(rows // 8), columns // 8 : -(columns // 8)]
        if centre.max() > _EMPTY_SIGMA * sigma:
            return False
    return True


def classify_detections(
    detections: pd.DataFrame,
    flux: np.ndarray,
    noise: np.ndarray,
    cores: Sequence[np.ndarray] = (),
    *,
    is_linear: bool,
) -> np.ndarray:
    """Return the artefact type of each detection, or "".

    Args:
        detections: The table from sep.
        flux: The sky-subtracted image.
        noise: Its noise map.
        cores: The (x, y) of stars whose masked, saturated cores were filled.
        is_linear: False for a picture. Its stretch distorts the profiles, so only diffraction
            spikes are tested.
    """
    flux = np.nan_to_num(flux)
    x, y = detections["xpeak"].to_numpy(), detections["ypeak"].to_numpy()
    sigma = np.median(_gather_neighbourhoods(noise, x, y, _RADIUS == 10), axis=1)
    peak = flux[y, x] / sigma
    artefacts = np.full(len(detections), "", object)
    is_bleeding = np.zeros(len(detections), bool)
    if is_linear:
        near, wing, far = (
            np.median(_gather_neighbourhoods(flux, x, y, np.abs(_RADIUS - radius) < width), axis=1)
            / sigma
            for radius, width in (_NEAR_RING, _WING_RING, _FAR_RING)
        )
        core = _gather_neighbourhoods(flux, x, y, _WING_RING[0] > _RADIUS).sum(axis=1)
        tolerated_peak = np.where(peak > _CLIPPED_SIGMA, _CLIPPED_TOLERANCE, 1) * peak
        is_point = (near < _STAR_NEAR * tolerated_peak) & (wing < _STAR_WING * tolerated_peak)
        is_point &= far < _STAR_FAR * peak + 1
        is_isolated = detections["flux"] < _STAR_FLUX_PER_CORE * core
        is_isolated &= detections["b"] > _STAR_AXIS_RATIO * detections["a"]
        artefacts[(peak > _STAR_SIGMA) & is_point & is_isolated] = "star"
        for row in np.flatnonzero(peak > _SATURATED_SIGMA):
            is_bleeding[row] = _is_saturated(
                _gather_neighbourhoods(flux, x[[row]], y[[row]], _RADIUS >= 0)
            )
        artefacts[is_bleeding] = "star"
        # No PSF falls from its peak to the background within two pixels.
        floor = np.minimum(wing, far)  # a ring may lie at either radius
        is_sharp = near - floor < _RAY_NEAR * (peak - floor) + _RAY_NEAR_SIGMA
        artefacts[is_sharp & (peak > _RAY_SIGMA) & (detections["b"] < _RAY_WIDTH_PX)] = "cosmic ray"
    centres = {
        row: (detections["x"][row], detections["y"][row]) for row in np.flatnonzero(is_bleeding)
    }
    for core in cores:
        is_on_core = _find_detections_on_core(detections, core)
        artefacts[is_on_core] = "star"
        centres |= (
            {detections["flux"][is_on_core].idxmax(): tuple(core)} if is_on_core.any() else {}
        )
    is_bright = peak > _SPIKED_SIGMA if is_linear else detections["npix"] > _SPIKED_AREA_PX
    for row in np.flatnonzero(is_bright & (artefacts != "cosmic ray")):
        star = detections.iloc[row]
        centre = centres.get(row, (x[row], y[row]) if is_linear else (star.x, star.y))
        spike_angles, height = _find_spikes(flux, *centre)
        is_faint = not is_linear or height < _SPIKE_MAX_FRACTION * flux[y[row], x[row]]
        has_spikes = height > sigma[row] and is_faint
        if has_spikes or row in centres:
            bleed_angles = [0, np.pi / 2] if is_bleeding[row] else []
            artefacts[_find_glare(detections, star, flux, sigma[row]) & (artefacts == "")] = "glare"
            artefacts[
                _find_spike_fragments(
                    detections, star, [*(spike_angles if has_spikes else []), *bleed_angles]
                )
            ] = "spike"
            artefacts[row] = "star"
    return artefacts


def find_star_neighbours(detections: pd.DataFrame) -> np.ndarray:
    """Return a mask of the non-artefacts whose measurements a much brighter star would dominate."""
    stars = detections[detections["artefact"] == "star"]
    neighbours = KDTree(detections[["x", "y"]]).query_ball_point(
        stars[["x", "y"]], _STAR_NEIGHBOUR_PX
    )
    flux, is_dominated = detections["flux"].to_numpy(), np.zeros(len(detections), bool)
    for rows, star_flux in zip(neighbours, stars["flux"], strict=True):
        is_dominated[rows] |= flux[rows] < _GLARE_FLUX_RATIO * star_flux
    return is_dominated & np.array(detections["artefact"] == "")


def _find_detections_on_core(detections: pd.DataFrame, core: np.ndarray) -> np.ndarray:
    """Return a mask of the detections whose radius contains `core`."""
    distance = np.hypot(detections["x"] - core[0], detections["y"] - core[1])
    return np.array(distance < np.maximum(np.sqrt(detections["npix"] / np.pi), _NEAR_RING[0]))


def _gather_neighbourhoods(
    image: np.ndarray, x: np.ndarray, y: np.ndarray, footprint: np.ndarray
) -> np.ndarray:
    """Return the pixels that `footprint` selects from the square centred on each (`x`, `y`)."""
    rows = np.clip(y[:, None] + _Y[footprint], 0, image.shape[0] - 1)
    return image[rows, np.clip(x[:, None] + _X[footprint], 0, image.shape[1] - 1)]


def _is_saturated(pixels: np.ndarray) -> bool:
    """Return whether the peak is a plateau with a steep edge, as charge bleeding produces."""
    square = pixels.reshape(_RADIUS.shape) / pixels[0, pixels.size // 2]
    plateau = square > _PLATEAU_LEVEL
    if plateau.sum() < _PLATEAU_AREA_PX:
        return False
    return bool(ndimage.minimum_filter(square, 3)[plateau].min() < _PLATEAU_EDGE_LEVEL)


def _find_spikes(flux: np.ndarray, x: float, y: float) -> tuple[np.ndarray, float]:
    """Find the strongest symmetric set of four or six diffraction spikes around (`x`, `y`).

    Returns:
        Their angles in radians, and the height of the faintest above its flanks.
    """
    directions = np.exp(1j * _ANGLES)[:, None]
    radii = np.arange(*_SPIKE_SPAN_PX)

    def sample_rays(offset: float) -> np.ndarray:
        points = x + 1j * y + directions * radii * np.exp(1j * offset / radii)
        return ndimage.map_coordinates(flux, [points.imag, points.real], order=1)

    flanks = np.maximum(sample_rays(-_SPIKE_FLANK_PX), sample_rays(_SPIKE_FLANK_PX)).clip(0)
    ridge = np.median(sample_rays(0) - _SPIKE_MARGIN * flanks, axis=1)
    ridge = ndimage.maximum_filter1d(ridge, 3, mode="wrap")
    best_angles, height = _ANGLES[:0], 0.0
    for count in (4, 6):
        ray_sets = ridge.reshape(count, -1)
        faintest = ray_sets.min(axis=0) * (
            ray_sets.min(axis=0) > _SPIKE_MIN_RATIO * ray_sets.max(axis=0)
        )
        if faintest.max() > height:
            best_angles, height = _ANGLES.reshape(count, -1)[:, faintest.argmax()], faintest.max()
    return best_angles, height


def _find_glare(
    detections: pd.DataFrame, star: pd.Series, flux: np.ndarray, sigma: float
) -> np.ndarray:
    """Return a mask of the faint detections near the bright area of `star`."""
    box = flux[int(star.ymin) : int(star.ymax) + 1, int(star.xmin) : int(star.xmax) + 1]
    labels = ndimage.label(box > _GLARE_SOURCE_SIGMA * sigma)[0]
    star_label = labels[int(star.ypeak - star.ymin), int(star.xpeak - star.xmin)]
    y, x = np.nonzero((labels == star_label) & (labels > 0))
    if len(x) < _GLARE_SOURCE_AREA_PX:
        return np.zeros(len(detections), bool)
    bright_pixel_tree = KDTree(np.stack([x + star.xmin, y + star.ymin], axis=1))
    distance = bright_pixel_tree.query(detections[["x", "y"]], distance_upper_bound=_GLARE_PX)[0]
    return (distance < _GLARE_PX) & (detections["flux"] < _GLARE_FLUX_RATIO * star.flux)


def _find_spike_fragments(
    detections: pd.DataFrame, star: pd.Series, angles: list[float]
) -> np.ndarray:
    """Return a mask of the faint, elongated detections along the spikes of `star` at `angles`."""
    offset = (detections["x"] - star.x + 1j * (detections["y"] - star.y)).to_numpy()[:, None]
    lateral_offset = np.abs((offset * np.exp(-1j * np.array(angles))).imag)
    is_parallel = np.abs(np.sin(detections["theta"].to_numpy()[:, None] - angles)) < _STREAK_SINE
    is_on_spike = (
        is_parallel & (lateral_offset < _STREAK_OFFSET_PX + _STREAK_OFFSET_SLOPE * np.abs(offset))
    ).any(axis=1)
    is_streak = detections["b"] < _STREAK_AXIS_RATIO * detections["a"]
    is_streak &= detections["flux"] < _STREAK_FLUX_RATIO * star.flux
    return is_on_spike & is_streak & (np.abs(offset[:, 0]) < _STREAK_RANGE * np.sqrt(star.npix))
