"""The order and names of the descriptors, and the families computed on each transformed plane."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from anomaly.models.charm import (
    edges,
    gabor,
    haralick,
    intensity,
    lines,
    objects,
    polynomials,
    tamura,
)
from anomaly.models.charm.planes import Planes


class DescriptorFamily(NamedTuple):
    """A group of descriptors that one function computes from a stack of planes."""

    name: str
    compute: Callable[[Planes], np.ndarray]  # returns (count, len(labels))
    labels: Sequence[str]


def _number_labels(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]


def _combine_labels(prefixes: Sequence[str], suffixes: Sequence[str]) -> list[str]:
    return [f"{prefix}_{suffix}" for prefix in prefixes for suffix in suffixes]


_EDGE_SUMMARY = ("mean", "median", "variance")
_EDGE_LABELS = [
    "area",
    *_number_labels("direction_imbalance", 4),
    *_number_labels("direction_bin", edges.EDGE_BINS),
    "direction_homogeneity",
    *_combine_labels(["direction"], _EDGE_SUMMARY),
    *_number_labels("magnitude_bin", edges.EDGE_BINS),
    *_combine_labels(["magnitude"], _EDGE_SUMMARY),
]
_OBJECT_SUMMARY = (
    *_number_labels("bin", objects.OBJECT_BINS),
    "max",
    "mean",
    "median",
    "min",
    "variance",
)
_OBJECT_LABELS = [
    *_combine_labels(["area"], _OBJECT_SUMMARY),
    *("centroid_x", "centroid_y", "count"),
    *_combine_labels(["distance"], _OBJECT_SUMMARY),
    "euler_number",
]
_COEFFICIENT_LABELS = _number_labels("bin", polynomials.COEFFICIENT_BINS)
_COMB_LABELS = _combine_labels(
    ("rows", "columns", "diagonals", "antidiagonals"), ("kurtosis", "mean", "skewness", "std")
)
_PROJECTION_LABELS = [f"{angle}deg" for angle in lines.RADON_ANGLES_DEG]

SHAPE_FAMILIES = (
    DescriptorFamily("edges", edges.compute_edge_statistics, _EDGE_LABELS),
    DescriptorFamily("bright_objects", objects.describe_bright_objects, _OBJECT_LABELS),
    DescriptorFamily("dark_objects", objects.describe_dark_objects, _OBJECT_LABELS),
    DescriptorFamily(
        "gabor", gabor.compute_gabor_features, [f"frequency_{f}" for f in gabor.FREQUENCIES]
    ),
)
POLYNOMIAL_FAMILIES = (
    DescriptorFamily(
        "chebyshev_fourier", polynomials.compute_chebyshev_fourier_histogram, _COEFFICIENT_LABELS
    ),
    DescriptorFamily("chebyshev", polynomials.compute_chebyshev_histogram, _COEFFICIENT_LABELS),
    DescriptorFamily(
        "zernike",
        polynomials.compute_zernike_moments,
        [f"n{k}_m{m}" for k, m in polynomials.ZERNIKE_ORDERS],
    ),
)
TEXTURE_FAMILIES = (
    DescriptorFamily(
        "comb", lines.compute_comb_moments, _combine_labels(_COMB_LABELS, _number_labels("bin", 3))
    ),
    DescriptorFamily(
        "haralick",
        haralick.compute_haralick_features,
        _combine_labels(haralick.STATISTICS, ("mean", "range")),
    ),
    DescriptorFamily(
        "multiscale",
        intensity.compute_multiscale_histograms,
        [f"bin_{b}_of_{bins}" for bins in intensity.MULTISCALE_BINS for b in range(bins)],
    ),
    DescriptorFamily(
        "tamura",
        tamura.compute_tamura_features,
        [*_number_labels("coarseness_bin", 3), "contrast", "directionality", "coarseness"],
    ),
    DescriptorFamily(
        "radon",
        lines.compute_radon_histograms,
        _combine_labels(_PROJECTION_LABELS, _number_labels("bin", 3)),
    ),
    DescriptorFamily(
        "fractal",
        lines.compute_fractal_features,
        [f"lag_{k + 1}" for k in range(lines.FRACTAL_LAGS)],
    ),
    DescriptorFamily(
        "pixels", intensity.compute_pixel_statistics, ("mean", "median", "std", "min", "max")
    ),
    DescriptorFamily("gini", intensity.compute_gini, ["coefficient"]),
)

# A plane is named by its transforms, in the order in which they are applied.
FAMILIES_BY_PLANE: dict[tuple[str, ...], tuple[DescriptorFamily, ...]] = {
    (): SHAPE_FAMILIES + POLYNOMIAL_FAMILIES + TEXTURE_FAMILIES,
    ("fourier",): POLYNOMIAL_FAMILIES + TEXTURE_FAMILIES,
    ("wavelet",): POLYNOMIAL_FAMILIES + TEXTURE_FAMILIES,
    ("chebyshev",): POLYNOMIAL_FAMILIES + TEXTURE_FAMILIES,
    ("fourier", "chebyshev"): TEXTURE_FAMILIES,
    ("fourier", "wavelet"): TEXTURE_FAMILIES,
    ("wavelet", "fourier"): POLYNOMIAL_FAMILIES + TEXTURE_FAMILIES,
    ("chebyshev", "fourier"): TEXTURE_FAMILIES,
    ("wavelet", "chebyshev"): TEXTURE_FAMILIES,
    ("edge",): POLYNOMIAL_FAMILIES + TEXTURE_FAMILIES,
    ("edge", "fourier"): POLYNOMIAL_FAMILIES + TEXTURE_FAMILIES,
    ("edge", "wavelet"): POLYNOMIAL_FAMILIES + TEXTURE_FAMILIES,
}

_GROUPS = [(plane, family) for plane, families in FAMILIES_BY_PLANE.items() for family in families]


def descriptor_names(bands: Sequence[str]) -> list[str]:
    """Return the name of each descriptor, in the column order of `describe`.

    Args:
        bands: The band names.

    Returns:
        2,895 names per band, as `plane.family.label`. With several bands each has the prefix
        `band:`.
    """
    names = [
        f"{'_'.join(plane) or 'image'}.{family.name}.{label}"
        for plane, family in _GROUPS
        for label in family.labels
    ]
    return names if len(bands) == 1 else [f"{band}:{name}" for band in bands for name in names]


def get_descriptor_groups(band_count: int) -> np.ndarray:
    """Return each descriptor's group index. A group is one family on one plane of one band."""
    sizes = [len(family.labels) for _, family in _GROUPS] * band_count
    return np.repeat(np.arange(len(sizes)), sizes)
