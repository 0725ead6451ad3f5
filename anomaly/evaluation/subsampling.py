"""Deterministic subsampling, which bounds the cost of a study."""

import numpy as np


def subsample_rows(count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` sorted random indices below `count`, from a fixed seed."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, max_count), replace=False))
