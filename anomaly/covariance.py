"""Tyler's robust covariance estimator."""

import numpy as np


def estimate_tyler_covariance(
    samples: np.ndarray, iterations: int = 15, ridge: float = 1e-9
) -> np.ndarray:
    """Estimate a covariance with Tyler's (1987) M-estimator.

    Each sample is weighted by its inverse squared Mahalanobis distance, so that an outlier has no
    more influence than any other sample.

    Args:
        samples: Zero-mean samples, (..., N, D).
        iterations: The number of fixed-point iterations.
        ridge: The fraction by which each variance is raised. It keeps the matrix invertible if
            columns are duplicated or empty.

    Returns:
        The (..., D, D) covariance, scaled so that the median squared Mahalanobis distance is D.
    """
    identity = np.eye(samples.shape[-1])
    distance = np.ones((*samples.shape[:-1], 1))
    for _ in range(iterations):
        covariance = (samples / distance).mT @ samples / samples.shape[-2]
        covariance += identity * (ridge * covariance + 1e-16)
        distance = (samples @ np.linalg.inv(covariance) * samples).mean(-1, keepdims=True) + 1e-6
        median = np.median(distance, axis=-2, keepdims=True)
        covariance, distance = covariance * median, distance / median
    return covariance
