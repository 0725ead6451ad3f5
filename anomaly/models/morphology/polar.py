"""Image moments, and sampling on concentric ellipses that match each galaxy's shape."""

import numpy as np

from anomaly.parallel import compile_kernel

ANGLE_COUNT = 48
# In units of the galaxy's rms radius. A ring's area is proportional to its radius.
RADII = (np.arange(28, dtype=np.float32) + 0.5) / 8
MIN_AXIS_RATIO = 0.3  # deprojecting a thinner galaxy would amplify blur and noise into structure
ANGLES_RAD = np.arange(ANGLE_COUNT) * 2 * np.pi / ANGLE_COUNT
_UNIT_CIRCLE = np.array([np.sin(ANGLES_RAD), np.cos(ANGLES_RAD)])
HARMONIC_COUNT = 13  # angular orders, starting from 0
_FOURIER_BASIS = (
    (np.exp(-1j * np.outer(ANGLES_RAD, range(HARMONIC_COUNT))) / ANGLE_COUNT)
    .astype("c8")
    .view("f4")
)


def compute_moments(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (B, 2) centroids as (y, x) and the (B, 2, 2) covariances, in pixels."""
    centre = (images.shape[-1] - 1) / 2
    powers = np.vander(np.arange(images.shape[-1]) - centre, 3, increasing=True)
    sums = powers.T @ (images @ powers.astype(np.float32))
    sums /= sums[:, :1, :1] + 1e-30
    centroid = sums[:, [1, 0], [0, 1]]
    covariance = sums[:, [[2, 1], [1, 0]], [[0, 1], [1, 2]]]
    covariance -= centroid[:, None] * centroid[..., None]
    return centroid + centre, covariance + np.eye(2) / 12  # the variance within a pixel


def compute_ellipses(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (B, 2) rms minor and major radii, and (B, 2, 2) circle-to-ellipse transforms."""
    variances, directions = np.linalg.eigh(covariance)
    radii = np.sqrt(variances)
    return radii, directions * np.maximum(radii, MIN_AXIS_RATIO * radii[:, 1:])[:, None]


def sample_rings(images: np.ndarray, centres: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Sample `images` on ellipses about `centres`, as (B, len(RADII), ANGLE_COUNT).

    A point outside the stamp takes the value of the opposite point, or else of the previous ring.
    """
    geometry = (np.ascontiguousarray(array, np.float32) for array in (centres, axes @ _UNIT_CIRCLE))
    return _interpolate_rings(images, *geometry, RADII)


@compile_kernel(fastmath=True)
def _interpolate_rings(
    images: np.ndarray, centres: np.ndarray, directions: np.ndarray, radii: np.ndarray
) -> np.ndarray:
    last, samples = (
        images.shape[-1] - 1,
        np.zeros((len(images), len(radii), ANGLE_COUNT), np.float32),
    )
    for n in range(len(images)):
        for ring in range(len(radii)):
            for angle in range(ANGLE_COUNT):
                dy, dx = (
                    radii[ring] * directions[n, 0, angle],
                    radii[ring] * directions[n, 1, angle],
                )
                y, x = centres[n, 0] + dy, centres[n, 1] + dx
                if not (0 <= y < last and 0 <= x < last):
                    y, x = centres[n, 0] - dy, centres[n, 1] - dx
                if 0 <= y < last and 0 <= x < last:
                    j, i = np.uint32(y), np.uint32(x)
                    fraction_y, fraction_x = y - np.float32(j), x - np.float32(i)
                    near = images[n, j, i] + fraction_y * (images[n, j + 1, i] - images[n, j, i])
                    far = images[n, j, i + 1] + fraction_y * (
                        images[n, j + 1, i + 1] - images[n, j, i + 1]
                    )
                    samples[n, ring, angle] = near + fraction_x * (far - near)
                else:
                    samples[n, ring, angle] = samples[n, ring - 1, angle]
    return samples


def rotate_samples_180(samples: np.ndarray) -> np.ndarray:
    return np.roll(samples, ANGLE_COUNT // 2, axis=-1)


def compute_harmonics(samples: np.ndarray) -> np.ndarray:
    """Return the (B, len(RADII), HARMONIC_COUNT) complex Fourier amplitudes of each ring."""
    return (samples @ _FOURIER_BASIS).view(np.complex64)


def compute_ring_means(samples: np.ndarray) -> np.ndarray:
    return samples @ np.full(ANGLE_COUNT, 1 / ANGLE_COUNT, np.float32)


def integrate_profile(profiles: np.ndarray) -> np.ndarray:
    """Sum (B, len(RADII)) ring means, weighted by the area of each ring."""
    return (profiles * RADII).sum(axis=-1)
