"""Feature extraction for a model that maps the image of each sample to a feature vector."""

from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import cached_property, partial
from typing import cast

import numpy as np
from lightning import Fabric

from anomaly.config.build import ModelFactory
from anomaly.data import SampleData, Shard
from anomaly.data.stream import RowBatches, count_requested_workers
from anomaly.detectors.base import Detector
from anomaly.errors import InputError
from anomaly.io.arrays import create_temporary_memmap
from anomaly.io.cache import compute_digest
from anomaly.models.autoencoder import Autoencoder
from anomaly.models.base import FeatureModel
from anomaly.models.residual import WhitenedResidual
from anomaly.pipeline.calibration import estimate_false_alarms
from anomaly.pipeline.candidates import get_artefact_mask
from anomaly.pipeline.extraction.base import FeatureExtractor
from anomaly.pipeline.extraction.cache import (
    VALUES_KEY,
    NamedArrays,
    PredictionRunner,
    PredictionTask,
    has_predictions,
    load_predictions,
)
from anomaly.samples import Batch, FeatureTable, StatName

_ROWS_KEY = " rows"  # the rows of a shard that were readable; no statistic's name has a space
_BACKGROUND_SAMPLE_COUNT = 2000  # images against which an autoencoder's residual is whitened


class ImageExtractor(FeatureExtractor):
    """Caches the features of each shard of the data. Data without shards counts as one."""

    has_fixed_samples = True

    @classmethod
    def list_stat_names(cls, model_factory: ModelFactory) -> list[str]:
        has_residual = issubclass(model_factory.model_class, Autoencoder)
        return [*model_factory.stat_names, *(["significance"] if has_residual else [])]

    @classmethod
    def adapt_model(
        cls, model: FeatureModel, detector: Detector, data: SampleData, background: SampleData
    ) -> FeatureModel:
        """Derive an autoencoder's `significance` from its whitened residual."""
        if not isinstance(model, Autoencoder) or "significance" not in detector.required_stats:
            return model
        draw_batches = partial(_draw_background_batches, background, model.predict_batch_size)
        return WhitenedResidual(model, draw_batches, data.linearize_images)

    @cached_property
    def key(self) -> str:
        return compute_digest(self.data.key, self.model_key, self.devices.precision)

    def is_cached(self) -> bool:
        return all(has_predictions(self.data.cache, key) for key in self._entry_keys)

    def fill_cache(self, fabric: Fabric) -> None:
        self.model.to(fabric.device).eval()  # first, as its batch size may depend on the device
        workers = count_requested_workers(self.workers)
        if workers and self._data_shards is not None and not self.is_cached():
            _ = self.data.skipped_inputs  # loader processes cannot inspect images as they read
        source = self.data.move_to_device(fabric.device) if self.workers == "device" else self.data
        shards, batch_size = self._list_shards(source), self.model.predict_batch_size
        tasks = [
            PredictionTask(
                key,
                RowBatches(shard.read, shard.row_count, batch_size),
                partial(self._predict_batch, shard),
                batch_size,
                is_on_device=source is not self.data,
            )
            for shard, key in zip(shards, self._entry_keys, strict=True)
        ]
        title = f"Computing the features of {sum(shard.row_count for shard in shards):,} samples"
        # A network uses all cores by itself, and a copy on each would exhaust the memory.
        fork = fabric.device.type == "cpu" and not workers and not self.model.state_dict()
        PredictionRunner(fabric, self.data.cache, self.workers).run_tasks(tasks, title, fork=fork)
        self.model.cpu()

    def load_features(self) -> FeatureTable:
        self._fill_cache_locally()
        arrays = self._gather_shards()
        values = arrays.pop(VALUES_KEY)
        values.flags.writeable = False
        return FeatureTable(
            values,
            self.model.feature_names,
            self.model.feature_groups,
            cast("dict[StatName, np.ndarray]", arrays),
            self.data.coverage.footprints,
            get_artefact_mask(self.data.samples),
        )

    def get_max_shape(self) -> tuple[int, int]:
        """Count the shards' rows, since unreadable stamps are found only during extraction."""
        row_count = sum(shard.row_count for shard in self._list_shards(self.data))
        return row_count, len(self.model.feature_names)

    def estimate_false_alarms(
        self, scores: np.ndarray, score_simulation: Callable[[SampleData], np.ndarray]
    ) -> np.ndarray | None:
        simulations = map(self.data.injector.create_null_simulation, range(self.simulation_count))
        null_scores = [score_simulation(simulation) for simulation in filter(None, simulations)]
        return estimate_false_alarms(scores, null_scores) if null_scores else None

    @cached_property
    def _data_shards(self) -> list[Shard] | None:
        return self.data.shards

    @cached_property
    def _entry_keys(self) -> list[str]:
        if self._data_shards is None:
            return [self.key]
        shared = compute_digest(self.model_key, self.devices.precision, astuple(self.data.layout))
        return [compute_digest(shard.key, shared) for shard in self._data_shards]

    def _list_shards(self, source: SampleData) -> list[Shard]:
        """Return the data's shards, or else one that reads all the samples from `source`."""
        if self._data_shards is not None:
            return self._data_shards
        return [Shard("the data", self.data.key, len(self.data.samples), source.read)]

    def _predict_batch(self, shard: Shard, batch: Batch) -> NamedArrays:
        """Return the validated features and statistics of `batch`, with its rows in `shard`."""
        if not len(batch.row):
            return {}
        values, stats = self.model.predict_step(batch)
        if values.shape[1:] != (name_count := len(self.model.feature_names),):
            raise InputError(
                f"The model names {name_count} features, but gives {tuple(values.shape)}."
            )
        outputs = {str(name): stat for name, stat in stats.items()} | {VALUES_KEY: values}
        arrays = {name: output.float().cpu().numpy() for name, output in outputs.items()}
        rows = batch.row.cpu().numpy().astype(np.int32)
        for array in arrays.values():
            is_invalid = ~np.isfinite(array.reshape(len(array), -1)).all(axis=1)
            if is_invalid.any():
                row = rows[is_invalid.argmax()]
                is_sample_row = self._data_shards is None
                name = (
                    self.data.samples["id"].iloc[row] if is_sample_row else f"{row} of {shard.name}"
                )
                raise InputError(
                    f"The model's output for sample {name} is not finite. "
                    "Check the data there, and the checkpoint."
                )
        return arrays | {_ROWS_KEY: rows}

    def _gather_shards(self) -> NamedArrays:
        """Return the cached arrays in the order of the samples, with memory-mapped features."""
        data, keys = self.data, self._entry_keys
        sample_rows, sample_count = data.shard_row_indices, len(data.samples)
        if len(keys) == 1:
            arrays = load_predictions(data.cache, keys[0])
            if np.array_equal(arrays.pop(_ROWS_KEY, [-1]), sample_rows):
                return arrays  # already in order, so nothing is copied
        offsets = np.cumsum([0, *(shard.row_count for shard in self._list_shards(data))])
        sample_index_of_row = np.full(offsets[-1], -1)
        sample_index_of_row[sample_rows] = np.arange(sample_count)
        shape = sample_count, len(self.model.feature_names)
        gathered: NamedArrays = {
            VALUES_KEY: create_temporary_memmap(data.cache.root, np.float32, shape)
        }
        gathered_count = 0
        for offset, key in zip(offsets[:-1], keys, strict=True):
            arrays = load_predictions(data.cache, key)
            indices = sample_index_of_row[offset + arrays.pop(_ROWS_KEY, np.zeros(0, int))]
            is_sample = indices >= 0
            gathered_count += is_sample.sum()
            for name, array in arrays.items():
                if name not in gathered:
                    gathered[name] = np.empty((sample_count, *array.shape[1:]), array.dtype)
                gathered[name][indices[is_sample]] = array[is_sample]
        if gathered_count != sample_count:
            raise InputError(
                "Some images could be read at one time and not at another. "
                "Run anomaly-cache clear, and then this command again."
            )
        return gathered


def _draw_background_batches(data: SampleData, batch_size: int) -> Iterator[Batch]:
    """Draw as for training, since the few patches of a small box would all hold its source."""
    rng = np.random.default_rng(0)
    batch_count = -(-_BACKGROUND_SAMPLE_COUNT // batch_size)
    return (data.draw(rng, batch_size, held_out=False) for _ in range(batch_count))
