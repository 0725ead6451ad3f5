"""The Lightning module for `model=charm`."""

import numpy as np
import torch

from anomaly.errors import InputError
from anomaly.models.base import FeatureModel
from anomaly.models.charm.describe import MIN_SIZE_PX, describe
from anomaly.models.charm.layout import descriptor_names, get_descriptor_groups
from anomaly.parallel import get_core_count
from anomaly.samples import Batch, Features, ImageLayout


class Charm(FeatureModel):
    """Computes the WND-CHARM descriptors of each band on the CPU. It needs no training.

    Args:
        layout: The bands and size of the images.

    Raises:
        InputError: If the images are less than 3 pixels wide.
    """

    def __init__(self, layout: ImageLayout) -> None:
        super().__init__(layout)
        if layout.side < MIN_SIZE_PX:
            raise InputError(
                f"model=charm: the images are {layout.side} pixels wide. "
                f"Use images of at least {MIN_SIZE_PX} pixels."
            )
        self.predict_batch_size = max(self.predict_batch_size, 16 * get_core_count())

    @property
    def feature_names(self) -> list[str]:
        return descriptor_names(self.layout.bands)

    @property
    def feature_groups(self) -> np.ndarray:
        return get_descriptor_groups(len(self.layout.bands))

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Features:
        values = describe(batch.image.flatten(0, 1).numpy(force=True))
        by_sample = torch.from_numpy(values.reshape(len(batch.image), -1))
        return Features(by_sample.to(batch.image.device), {})
