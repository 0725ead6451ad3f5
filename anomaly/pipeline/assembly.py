"""Construction of a `Search` from a detection's settings and checkpoint."""

import json
import shlex
from functools import lru_cache

from anomaly.config.build import (
    ModelFactory,
    build_detector,
    compute_plugin_code_digest,
    get_or_build_data,
)
from anomaly.config.members import get_member_configs
from anomaly.config.nodes import find_targets
from anomaly.config.request import load_default_config
from anomaly.config.settings import DetectSettings
from anomaly.config.stored import to_stored_section
from anomaly.config.trainer import choose_devices
from anomaly.data import SampleData
from anomaly.detectors.base import Detector
from anomaly.errors import InputError
from anomaly.io.cache import compute_digest
from anomaly.models.base import FeatureModel
from anomaly.pipeline.calibration import find_null_maps
from anomaly.pipeline.extraction import get_extractor_class
from anomaly.pipeline.search import Search
from anomaly.storage.checkpoint import Checkpoint, compute_weights_digest


class SearchFactory:
    """Instantiates a detection's detector, devices and model, and joins them with the data.

    Args:
        settings: The detection's resolved settings.
        checkpoint: The model's weights. None for a model that needs no training.

    Raises:
        InputError: If the model, the detector and the checkpoint are incompatible. No data is read.
    """

    def __init__(self, settings: DetectSettings, checkpoint: Checkpoint | None) -> None:
        self._settings, self._checkpoint = settings, checkpoint
        self._detector = build_detector(settings.detector)
        self.model_factory = ModelFactory(settings.model)
        validate_pairing(settings, self.model_factory, self._detector)
        self._extractor_class = get_extractor_class(self.model_factory.model_class)
        self._devices = choose_devices(settings)
        if checkpoint is None and self.model_factory.needs_training:
            raise InputError(
                f"model={settings.model.name} must be trained first. Run: "
                f"{_format_training_command(settings)}, then detect with checkpoint=runs/model"
            )
        self._model_source_digest = compute_plugin_code_digest(settings.model)

    def create_search(self, reference: SampleData | None = None) -> Search:
        """Instantiate the data module and the model, and return their search.

        Args:
            reference: Other samples, among which the data's samples are scored.

        Raises:
            InputError: If `reference` or the checkpoint is incompatible with the data or the model.
        """
        settings, data = self._settings, self._create_data(reference)
        model, model_key = self._create_model(data)
        background = data if reference is None else reference
        adapted = self._extractor_class.adapt_model(model, self._detector, data, background)
        if adapted is not model:
            model, model_key = adapted, compute_digest(model_key, background.key)
        null_paths = find_null_maps(settings.null_maps)
        return Search(
            data,
            model.eval(),
            self._detector,
            model_key=model_key,
            devices=self._devices,
            workers=settings.workers,
            top=settings.top,
            null_skies=settings.detector.null_skies or 0,
            reference=reference,
            null_data=[data.injector.load_null_simulation(path) for path in null_paths],
        )

    def _create_data(self, reference: SampleData | None) -> SampleData:
        settings = self._settings
        if reference is not None and not self._extractor_class.has_fixed_samples:
            raise InputError(
                f"model={settings.model.name} scores maps against its training, so it takes no "
                "reference. Give that training as checkpoint=."
            )
        state = self._checkpoint.data_state if self._checkpoint else None
        if state is None and reference is not None:
            state = reference.trained_state()
        data = get_or_build_data(settings.data, settings.cache_dir, state, self.model_factory)
        if reference is not None and reference.layout != data.layout:
            raise InputError(
                f"reference={settings.reference or settings.ranker} has other bands or another "
                "size than the checkpoint. Leave one of them out."
            )
        return data

    def _create_model(self, data: SampleData) -> tuple[FeatureModel, str]:
        """Return the model, and a cache key of its classes, source, settings and weights."""
        config, source_digest = self._settings.model, self._model_source_digest
        if checkpoint := self._checkpoint:
            weights_key = checkpoint.identity
            slot = _get_model_slot(
                json.dumps(config.to_dict()), source_digest, data.layout, weights_key
            )
            if not slot:
                model = self.model_factory.create_model(data.layout)
                load_weights(model, checkpoint)
                slot.append(model)
            model = slot[0]
        else:
            model = self.model_factory.create_model(data.layout)
            weights_key = compute_weights_digest(model.state_dict())
        classes = config.target, find_targets(config.arguments)
        return model, compute_digest(
            to_stored_section(config), classes, source_digest, weights_key, model.external_cache_key
        )


def assemble_search(
    settings: DetectSettings, checkpoint: Checkpoint | None, reference: SampleData | None = None
) -> Search:
    """Return the search that `settings` describe. See `SearchFactory`.

    Args:
        settings: The detection's resolved settings.
        checkpoint: The model's weights. None for a model that needs no training.
        reference: Other samples, among which the data's samples are scored.

    Raises:
        InputError: If the data, the model, the detector and the checkpoint are incompatible.
    """
    return SearchFactory(settings, checkpoint).create_search(reference)


def validate_pairing(settings: DetectSettings, model: ModelFactory, detector: Detector) -> None:
    """Raise `InputError` if `detector` needs a statistic that `model` does not return.

    Args:
        settings: The detection's resolved settings, which give the names for the error message.
        model: The factory of the model, which is not instantiated.
        detector: The detector whose `required_stats` are checked.
    """
    available_stats = get_extractor_class(model.model_class).list_stat_names(model)
    if missing := [name for name in detector.required_stats if name not in available_stats]:
        name, default_name = settings.detector.name, settings.model.default_detector
        remedy = f"Use detector={default_name}."
        if name == default_name:
            remedy = (
                f"Choose from {', '.join(available_stats)}."
                if available_stats
                else "Use detector=neighbor."
            )
        raise InputError(
            f"detector={name} needs {', '.join(missing)}, which "
            f"model={settings.model.name} does not give. {remedy}"
        )


def load_weights(model: FeatureModel, checkpoint: Checkpoint) -> None:
    """Load the weights of `checkpoint` into `model`, or raise `InputError` if shapes differ."""
    try:
        model.load_weights(checkpoint.weights)
    except RuntimeError as error:
        layout, name = model.layout, checkpoint.stored.sections["model"]["name"]
        raise InputError(
            f"The weights in {checkpoint.path} do not fit model={name} "
            f"on {len(layout.bands)} bands of {layout.side} pixels. Train again."
        ) from error


@lru_cache(maxsize=1)  # the jobs of a sweep share one
def _get_model_slot(*identity: object) -> list[FeatureModel]:
    """Return a list that holds the last model of this `identity`, or an empty one to fill."""
    return []


def _format_training_command(settings: DetectSettings) -> str:
    """Return the shell command that trains the model of `settings` on their data."""
    defaults = (
        load_default_config("data", settings.data.name, settings.config_dirs)
        | settings.model.prefers
    )
    arguments = [word for directory in settings.config_dirs for word in ("--config-dir", directory)]
    arguments.append(f"data={settings.data.name}")
    for key, value in settings.data.arguments.items():
        if value != defaults.get(key):
            text = f"[{','.join(map(str, value))}]" if isinstance(value, list) else value
            arguments.append(f"data.{key}={text}")
    arguments.append(f"model={settings.model.name}")
    if members := get_member_configs(settings.model):
        arguments.append(f"model.members=[{','.join(members)}]")
    return shlex.join(["python", "train.py", *arguments, "output_dir=runs/model"])
