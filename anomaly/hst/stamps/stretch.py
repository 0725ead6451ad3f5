"""Sky and noise estimation for stamps, and the asinh stretch from significance to [0, 1]."""

import math

import numpy as np

from anomaly.hst.readers.planes import Texture, classify_texture
from anomaly.parallel import compile_kernel

# In σ: the stretch changes from linear to logarithmic at `KNEE`, and reaches 1 at `CEILING`.
KNEE, CEILING = 4.0, 1000.0
_RANGE = float(np.arcsinh(CEILING / KNEE))
# The rms of the central 80% of a unit normal distribution.
_TRIMMED_RMS = 0.6616
_MAX_SIGNIFICANCE = 1e12
_MIN_RELATIVE_NOISE = 1e-6  # about the rounding error of float32 arithmetic


def apply_stretch(significance: np.ndarray) -> np.ndarray:
    """Return asinh(`significance` / KNEE), scaled to [0, 1]. Negatives become 0; NaN stays NaN."""
    return np.arcsinh(np.clip(significance, 0, CEILING) / KNEE) / _RANGE


def invert_stretch(stretched: np.ndarray) -> np.ndarray:
    """Return the significance of `stretched` values."""
    return np.sinh(stretched * _RANGE) * KNEE


def compute_significance(
    image: np.ndarray, sky: np.ndarray | float, noise: np.ndarray | float
) -> np.ndarray:
    """Return (image − sky) / noise, clipped so that sums of its squares stay within float32."""
    with np.errstate(over="ignore"):
        significance = (image - sky) / noise
    return significance.clip(-_MAX_SIGNIFICANCE, _MAX_SIGNIFICANCE, out=significance)


def estimate_sky_and_noise(image: np.ndarray) -> tuple[float, float]:
    """Return the sky level and pixel noise of a 2-D `image` with a central object.

    The sky is the median of the rim. The noise comes from differences between pixels three apart,
    which are little biased by smooth galaxy light or by the correlation from drizzling. NaN pixels
    are ignored.
    """
    rim, differences, maximum = _collect_rim_and_differences(
        np.ascontiguousarray(image, np.float32)
    )
    if maximum == -np.inf:
        return 0.0, 1.0
    sky = compute_median(rim) if rim.size > 20 else float(np.nanpercentile(image, 25))
    count, noise = int(0.8 * differences.size), 0.0
    if count:
        differences.partition(count)
        trimmed = differences[:count].astype(float)
        noise = math.sqrt(np.square(trimmed, out=trimmed).sum() / count / 2) / _TRIMMED_RMS
    noise, peak = max(noise, _compute_quantisation_noise(differences)), maximum - sky
    if noise <= _MIN_RELATIVE_NOISE * peak and _is_noiseless(image, sky, noise):
        noise = peak / CEILING  # a noiseless model image is scaled by its peak
    return sky, float(noise) or 1.0


def estimate_noise_floor(image: np.ndarray) -> float:
    """Return the quantisation noise of a 2-D image whose sky is mostly one value, or else 0."""
    return _compute_quantisation_noise(
        _collect_rim_and_differences(np.ascontiguousarray(image, np.float32))[1]
    )


def _compute_quantisation_noise(differences: np.ndarray) -> float:
    """Return one count / √12 if most `differences` are 0, as in photon counts, or else 0.

    Robust estimators give zero noise for such a sky, so each photon would be a source.
    """
    if not 0 < np.count_nonzero(differences) < differences.size / 2:
        return 0.0
    return float(np.percentile(differences[differences > 0], 25)) / math.sqrt(12)


def _is_noiseless(image: np.ndarray, sky: float, noise: float) -> bool:
    """Return whether `noise` is only a gradient or rounding error, ignoring extreme pixels."""
    bright_level = float(np.nanpercentile(image, 99)) - sky
    return noise <= _MIN_RELATIVE_NOISE * bright_level or classify_texture(image) is Texture.SMOOTH


def compute_median(values: np.ndarray) -> float:
    """Return the median of NaN-free `values`. On a stamp, np.median is 5 times as slow."""
    ordered = np.sort(values, None)
    return float((ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2)


@compile_kernel
def _collect_rim_and_differences(image: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the outer eighth, the absolute lag-3 differences and the peak, without NaN."""
    height, width = image.shape
    dy, dx = max(1, height // 8), max(1, width // 8)
    rim, differences = np.empty(image.size, np.float32), np.empty(image.size, np.float32)
    rim_count = difference_count = 0
    peak = -np.inf
    for y in range(height):
        for x in range(width):
            value = image[y, x]
            if value > peak:
                peak = value
            if not (dy <= y < height - dy and dx <= x < width - dx):
                rim[rim_count] = value
                rim_count += not np.isnan(value)
            if x >= 3:
                differences[difference_count] = difference = abs(value - image[y, x - 3])
                difference_count += not np.isnan(difference)
    return rim[:rim_count], differences[:difference_count], peak
