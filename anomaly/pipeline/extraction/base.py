"""The interface through which a search obtains its feature table."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from lightning import Fabric

from anomaly.config.build import ModelFactory
from anomaly.data import SampleData
from anomaly.data.stream import Workers
from anomaly.detectors.base import Detector
from anomaly.distributed.devices import Devices
from anomaly.models.base import FeatureModel
from anomaly.samples import FeatureTable


@dataclass(eq=False)
class FeatureExtractor(ABC):
    """Applies a model to a data module, through the data's cache.

    Attributes:
        data: The data module. An extractor may replace it by a view that has the samples.
        model: The model, in evaluation mode.
        model_key: A digest of the model's class, code, settings and weights.
        devices: The accelerator and the precision.
        workers: What loads the batches; see `Workers`.
        simulation_count: The number of null simulations that calibrate `false_alarms`.
    """

    has_fixed_samples: ClassVar[bool]  # whether the samples are known before the model has run

    data: SampleData
    model: FeatureModel
    model_key: str
    devices: Devices
    workers: Workers
    simulation_count: int

    @classmethod
    def list_stat_names(cls, model_factory: ModelFactory) -> list[str]:
        """Return the statistics that a detector may require of the model."""
        return list(model_factory.stat_names)

    @classmethod
    def adapt_model(
        cls, model: FeatureModel, detector: Detector, data: SampleData, background: SampleData
    ) -> FeatureModel:
        """Return `model`, or a wrapper fitted to `background` with the statistics of `detector`."""
        return model

    @property
    @abstractmethod
    def key(self) -> str:
        """A digest of all that determines the feature table."""

    @abstractmethod
    def is_cached(self) -> bool:
        """Return whether the model's outputs are in the cache."""

    @abstractmethod
    def fill_cache(self, fabric: Fabric) -> None:
        """Compute the model's missing outputs. Every rank of `fabric` must call this."""

    @abstractmethod
    def load_features(self) -> FeatureTable:
        """Return the feature table. Missing outputs are computed on one device."""

    @abstractmethod
    def get_max_shape(self) -> tuple[int, int] | None:
        """Return a bound on (samples, features), or None if only running the model gives one."""

    @abstractmethod
    def estimate_false_alarms(
        self, scores: np.ndarray, score_simulation: Callable[[SampleData], np.ndarray]
    ) -> np.ndarray | None:
        """Return the expected number of chance candidates at or above each of `scores`.

        Args:
            scores: The scores of the samples.
            score_simulation: Returns the scores of the distinct candidates in other data.

        Returns:
            The counts, or None without null simulations.
        """

    def restore_samples(self, scores: pd.DataFrame) -> None:  # noqa: B027
        """Take the samples from a finished run's `scores`, unless they are fixed."""

    def _fill_cache_locally(self) -> None:
        if not self.is_cached():
            self.fill_cache(Fabric(**self.devices.to_single_device().get_lightning_kwargs()))
