"""Detection of a map whose pixel order contradicts its ORDERING card.

In its true ordering, a map's neighbouring pixels are more alike than in the other ordering. White
noise is equally rough in both, and is accepted.
"""

from dataclasses import replace

import healpy as hp
import numpy as np

from anomaly.sky.maps.indexed_map import IndexedMap

_SAMPLE_SIZE = 20_000
_MIN_PIXEL_COUNT = 8
_BRIGHT_SIGMAS = 5
_MIN_T_STATISTIC = 6
# Maximum ratio of the other ordering's roughness to the declared one's, over all pixels and over
# the bright ones.
_MAX_RATIO, _MAX_BRIGHT_RATIO = 0.98, 0.6


def is_ordering_mislabelled(declared: IndexedMap) -> bool:
    """Return whether the map is significantly smoother in the other ordering."""
    rows = declared.sample_rows(_SAMPLE_SIZE)
    if len(rows) < _MIN_PIXEL_COUNT or not hp.isnsideok(declared.nside, nest=True):
        return False
    sample = declared.values[rows].astype(float)
    low, median, high = np.quantile(sample, [0.16, 0.5, 0.84]).tolist()
    scale = (high - low) / 2 or float(sample.std())
    if scale == 0:
        return False
    if _is_other_ordering_smoother(declared, rows, median, scale, _MAX_RATIO):
        return True
    # A few sources in white noise hardly change the mean over all pixels.
    limit = _BRIGHT_SIGMAS * scale
    rows = np.flatnonzero((declared.values > median + limit) | (declared.values < median - limit))
    rows = rows[:: len(rows) // _SAMPLE_SIZE | 1]
    return _is_other_ordering_smoother(declared, rows, median, scale, _MAX_BRIGHT_RATIO)


def _is_other_ordering_smoother(
    declared: IndexedMap, rows: np.ndarray, median: float, scale: float, max_ratio: float
) -> bool:
    """Compare the mean squared differences between `rows` and their neighbours."""
    if len(rows) < _MIN_PIXEL_COUNT:
        return False
    pixels = declared.get_pixels(rows)

    def read_compressed(indices: np.ndarray) -> np.ndarray:
        return np.tanh((declared.get_values(indices) - median) / (_BRIGHT_SIGMAS * scale))

    random_rows = np.random.default_rng(0).integers(len(declared.values), size=(8, len(rows)))
    partners = (
        declared.find_neighbors(pixels),
        replace(declared, nested=not declared.nested).find_neighbors(pixels),
        np.stack([pixels - 1, pixels + 1]),
        declared.get_pixels(random_rows),
    )
    squares = [(read_compressed(indices) - read_compressed(pixels)) ** 2 for indices in partners]
    has_partners = np.all([np.isfinite(square).any(0) for square in squares], axis=0)
    if has_partners.sum() < _MIN_PIXEL_COUNT:
        return False
    as_declared, other, consecutive, uncorrelated = (
        np.nanmean(square[:, has_partners], axis=0) for square in squares
    )
    # Bands of constant latitude are long index ranges, which are compact regions in NESTED order.
    # Unlike in a true NESTED map, consecutive indices then differ much less than neighbours do.
    if not declared.nested and np.mean(other - consecutive) > np.mean(as_declared - other) / 8:
        return False
    # `uncorrelated` rules out maps whose neighbours are anticorrelated, as after deconvolution.
    return all(
        other.mean() < max_ratio * baseline.mean()
        and np.mean(baseline - other) * np.sqrt(len(other))
        > _MIN_T_STATISTIC * np.std(baseline - other, ddof=1)
        for baseline in (as_declared, uncorrelated)
    )
