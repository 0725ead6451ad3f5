"""Groups of images whose features are cached separately, so new files invalidate no others."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anomaly.samples import Batch


class Shard(NamedTuple):
    """A group of images, such as the sources of one mosaic. Some may not become samples."""

    name: str  # for messages
    key: str  # a digest of exactly the inputs that affect these images
    row_count: int
    # Reads the given rows and omits unreadable ones. Row indices start at 0 in each shard.
    read: Callable[[np.ndarray], Batch]
