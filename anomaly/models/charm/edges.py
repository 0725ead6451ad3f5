"""The edge descriptor family: statistics of the image gradient."""

import numpy as np

from anomaly.models.charm.intensity import compute_mean_median_variance
from anomaly.models.charm.planes import Planes, compute_sorted_histograms, divide_or_zero
from anomaly.parallel import compile_kernel

EDGE_BINS = 8


def compute_edge_statistics(planes: Planes) -> np.ndarray:
    """Return histograms and statistics of the Prewitt gradient's direction and magnitude."""
    gradient_x, gradient_y, magnitude = _compute_prewitt_gradient(planes.values)
    direction = np.arctan2(gradient_y, gradient_x)
    is_horizontal = gradient_y == 0
    # WND-CHARM uses a value slightly below π.
    direction[is_horizontal] = 3.1415926 * (gradient_x[is_horizontal] < 0)
    direction.sort()
    magnitude.sort()
    counts = compute_sorted_histograms(direction, EDGE_BINS)
    first, opposite = counts[:, :4], counts[:, 4:]
    magnitude_summary = compute_mean_median_variance(magnitude).T
    return np.column_stack(
        [
            (magnitude > magnitude_summary[:, :1]).sum(1),
            divide_or_zero(abs(first - opposite), first + opposite),
            counts,
            (counts[:, 0] + counts[:, 1]) / planes.size_px**2,
            compute_mean_median_variance(direction).T,
            compute_sorted_histograms(magnitude, EDGE_BINS),
            magnitude_summary,
        ]
    )


@compile_kernel
def _compute_prewitt_gradient(planes: np.ndarray) -> np.ndarray:
    """Return (3, count, size_px²): left − right, above − below and the magnitude, zero-padded."""
    count, size_px, _ = planes.shape
    out = np.empty((3, count, size_px * size_px))
    padded = np.zeros((size_px + 2, size_px + 2))
    for p in range(count):
        for y in range(size_px):
            for x in range(size_px):
                padded[y + 1, x + 1] = planes[p, y, x]
        for y in range(size_px):
            a, b, c = padded[y], padded[y + 1], padded[y + 2]
            gradient_x, gradient_y, magnitude = (
                out[0, p, y * size_px :],
                out[1, p, y * size_px :],
                out[2, p, y * size_px :],
            )
            for x in range(size_px):
                gradient_x[x] = (a[x] + b[x] + c[x]) - (a[x + 2] + b[x + 2] + c[x + 2])
                gradient_y[x] = (a[x] + a[x + 1] + a[x + 2]) - (c[x] + c[x + 1] + c[x + 2])
            for x in range(size_px):
                magnitude[x] = np.sqrt(gradient_x[x] ** 2 + gradient_y[x] ** 2)
    return out
