"""Conversion of stamp arrays to batches."""

import numpy as np
import torch

from anomaly.samples import Batch


def make_stamp_batch(rows: np.ndarray, stamps: np.ndarray) -> Batch:
    """Return a batch of `stamps`, whose NaN pixels become invalid and are zeroed in place."""
    valid = ~np.isnan(stamps[:, :1])
    np.fmin(np.fmax(stamps, 0, out=stamps), 1, out=stamps)  # fmax also turns NaN into 0
    return Batch(*map(torch.from_numpy, (rows, stamps, valid)))
