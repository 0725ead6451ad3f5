"""Detection of rings, which at low resolution appear only as a plateau in the radial profile."""

from itertools import pairwise

import numpy as np

from anomaly.models.morphology.polar import (
    ANGLE_COUNT,
    compute_ellipses,
    compute_moments,
    sample_rings,
)
from anomaly.models.morphology.segmentation import SegmentedGalaxies

# The disc is clipped at this fraction of the peak, so that a bar does not determine the ellipse.
_DISC_LEVEL = 0.15
_RADIUS_SCALE, _SLOPE_LAG = 0.8, 3  # the ellipse's scale, and the ring offset of a slope


def measure_plateaus(galaxies: SegmentedGalaxies) -> np.ndarray:
    """Return how much the radial decline flattens between two steeper declines, at one radius.

    Only the weakest third of the angles is used, because spiral arms cause plateaus at most angles.
    """
    source_flux, nucleus = galaxies.source_flux, galaxies.nucleus
    peak, noise = galaxies.peak[:, None, None], galaxies.noise[:, None, None]
    disc = np.minimum(np.minimum(galaxies.saddle_level, galaxies.rotated_flux), _DISC_LEVEL * peak)
    samples = sample_rings(
        source_flux, nucleus, _RADIUS_SCALE * compute_ellipses(compute_moments(disc)[1])[1]
    )
    log_flux = np.log(np.ascontiguousarray((samples + (0.02 * peak + 4 * noise)).swapaxes(0, 1)))
    decline = log_flux[:-_SLOPE_LAG] - log_flux[_SLOPE_LAG:]
    flattening = (
        np.minimum(_compute_running_maximum(decline), _compute_running_maximum(decline[::-1])[::-1])
        - decline
    )
    # Tolerate rings that are not exactly elliptical.
    flattening = np.maximum(np.maximum(flattening[:-2], flattening[2:]), flattening[1:-1])
    return np.sort(flattening)[..., : ANGLE_COUNT // 3].mean(axis=-1).max(axis=0)


def _compute_running_maximum(values: np.ndarray) -> np.ndarray:
    """Return `np.maximum.accumulate(values)`, many times faster on wide rows."""
    result = values.copy()
    for previous, row in pairwise(result):
        np.maximum(previous, row, out=row)
    return result
