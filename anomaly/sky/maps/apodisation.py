"""Detection of a map that was multiplied by an apodised mask."""

from typing import Literal

import healpy as hp
import numpy as np

from anomaly.sky.maps.indexed_map import IndexedMap
from anomaly.sky.maps.sparse import CHUNK_SIZE

NARROW_TAPER_PX = 2

_SAMPLE_SIZE = 100_000
_MIN_EDGE_COUNT = 20
_PROFILE_STEPS_PX = np.arange(-2, 4)  # 0 is the first pixel outside a hole
_MIN_T_STATISTIC = 5
# A mask that was smoothed in harmonic space leaves small residuals instead of exact zeros.
_RESIDUAL_AMPLITUDE, _MIN_RESIDUAL_FRACTION = 3e-3, 0.01


def classify_taper(sky: IndexedMap) -> Literal["none", "narrow", "wide"]:
    """Classify how the map's amplitude falls towards its zero and missing pixels.

    Returns:
        "narrow" for a taper of at most `NARROW_TAPER_PX`, as left by downgrading a masked map, and
        "wide" for any other. Count maps and noiseless source models give "none".
    """
    rows = sky.sample_rows(_SAMPLE_SIZE)
    rows = rows[sky.values[rows] != 0]
    amplitudes = np.abs(sky.values[rows])
    if len(rows) < _MIN_EDGE_COUNT or len(np.unique(amplitudes)) < min(len(rows) / 2, 1000):
        return "none"
    median, high = np.quantile(amplitudes, [0.5, 0.9])
    if median < 0.05 * high or (amplitudes % 1 == 0).all():
        return "none"
    zero_limit = _RESIDUAL_AMPLITUDE * median
    if (amplitudes <= zero_limit).mean() < _MIN_RESIDUAL_FRACTION:
        zero_limit = 0
    profiles = _measure_edge_profiles(sky, rows[amplitudes > zero_limit], zero_limit)
    if profiles.shape[1] < _MIN_EDGE_COUNT:
        return "none"
    if np.median(profiles[0]) < 0.1 * median or _is_attenuated(profiles[1], profiles[3], 0.8):
        return "wide"
    return "narrow" if _is_attenuated(profiles[0], profiles[2], 0.9) else "none"


def grow_holes(sky: IndexedMap, width_px: int) -> None:
    """Set the pixels within `width_px` of a missing pixel to NaN, in place."""
    for _ in range(width_px):
        is_edge = np.zeros(len(sky.values), bool)
        for start in range(0, len(sky.values), CHUNK_SIZE):
            rows = start + np.flatnonzero(np.isfinite(sky.values[start : start + CHUNK_SIZE]))
            neighbors = sky.find_neighbors(sky.get_pixels(rows))
            is_edge[rows] = np.isnan(sky.get_values(neighbors)).any(0)
        sky.values[is_edge] = np.nan


def _measure_edge_profiles(sky: IndexedMap, rows: np.ndarray, zero_limit: float) -> np.ndarray:
    """Return (4, N) amplitudes along the outward normals of holes, from the edges among `rows`."""
    pixels = sky.get_pixels(rows)
    neighbors = sky.find_neighbors(pixels)
    is_hole = ~(np.abs(sky.get_values(neighbors)) > zero_limit)
    is_edge = is_hole.sum(0) >= 2
    centres = np.array(hp.pix2vec(sky.nside, pixels[is_edge], nest=sky.nested))
    neighbor_vectors = np.array(hp.pix2vec(sky.nside, neighbors[:, is_edge], nest=sky.nested))
    normals = ((centres[:, None] - neighbor_vectors) * is_hole[:, is_edge]).sum(1)
    normals *= hp.nside2resol(sky.nside) / (np.linalg.norm(normals, axis=0) + 1e-30)
    x, y, z = centres[:, None] + _PROFILE_STEPS_PX[:, None] * normals[:, None]
    amplitudes = np.abs(sky.get_values(hp.vec2pix(sky.nside, x, y, z, nest=sky.nested)))
    is_outside = _PROFILE_STEPS_PX >= 0
    crosses_edge = ((amplitudes > zero_limit) == is_outside[:, None]).all(0)
    return amplitudes[is_outside][:, crosses_edge].astype(float)


def _is_attenuated(inner: np.ndarray, outer: np.ndarray, max_ratio: float) -> bool:
    """Return whether `inner` is significantly below `outer`, by a factor under `max_ratio`."""
    contrast = (outer - inner) / (outer + inner)
    return bool(
        contrast.mean() > (1 - max_ratio) / (1 + max_ratio)
        and contrast.mean() * np.sqrt(len(contrast)) > _MIN_T_STATISTIC * contrast.std()
    )
