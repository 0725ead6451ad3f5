"""Multithreaded computation of all descriptors for a stack of images."""

import math
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from anomaly.models.charm import transforms
from anomaly.models.charm.layout import FAMILIES_BY_PLANE
from anomaly.models.charm.planes import Planes
from anomaly.parallel import get_core_count, map_in_threads

MIN_SIZE_PX = 3  # in a smaller image no pixel has two neighbours on an axis, or is in the disc

_TRANSFORMS = {
    "fourier": transforms.apply_fourier_transform,
    "wavelet": transforms.apply_wavelet_transform,
    "chebyshev": transforms.apply_chebyshev_transform,
    "edge": transforms.apply_edge_transform,
}
_MAX_DESCRIPTOR_VALUE = 1e38  # so that the difference of two descriptors is a finite float32 too


def describe(images: np.ndarray) -> np.ndarray:
    """Compute the WND-CHARM descriptors of each image.

    Args:
        images: A (count, size_px, size_px) float32 array, with `size_px` of at least 3.

    Returns:
        A (count, 2895) float32 array of finite values, in the order of `layout.descriptor_names`.

    Raises:
        ValueError: If `images` contains NaN or infinity.
    """
    if not np.isfinite(images).all():  # the kernels compute array indices from pixel values
        raise ValueError("images: all pixels must be finite. Replace NaN and infinity first.")
    core_count = get_core_count()
    # Small stacks fit the CPU cache; large ones spend less time contending for the GIL.
    stack_pixels = 2**14 * min(max(core_count, 4), 16)
    stacks_per_core = math.ceil(images.size / (stack_pixels * core_count))
    stacks = np.array_split(images, min(len(images), stacks_per_core * core_count))
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        return np.concatenate(map_in_threads(_describe_stack, stacks))


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def _describe_stack(images: np.ndarray) -> np.ndarray:
    transformed: dict[tuple[str, ...], np.ndarray] = {(): np.array(images, np.float64, order="C")}
    columns = []
    for transform_names, families in FAMILIES_BY_PLANE.items():
        values = (
            _TRANSFORMS[transform_names[-1]](transformed[transform_names[:-1]])
            if transform_names
            else transformed[()]
        )
        if len(transform_names) == 1:
            transformed[transform_names] = values
        planes = Planes(values)
        columns += [family.compute(planes) for family in families]
    return np.hstack(columns).clip(-_MAX_DESCRIPTOR_VALUE, _MAX_DESCRIPTOR_VALUE).astype(np.float32)
