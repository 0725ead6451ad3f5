"""Instantiation of data modules, models and detectors from their settings, through Hydra."""

import inspect
import json
import logging
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from anomaly.config.members import MEMBERS, get_member_configs
from anomaly.config.nodes import TARGET, ConfigNode, find_targets
from anomaly.config.request import load_default_config
from anomaly.config.settings import (
    ComponentConfig,
    DataConfig,
    DetectorConfig,
    ModelConfig,
    validate_settings,
)
from anomaly.data import SampleData
from anomaly.detectors.base import Detector
from anomaly.errors import InputError
from anomaly.io.cache import Cache
from anomaly.io.code_digest import compute_plugin_digest
from anomaly.models.base import FeatureModel, ObjectFinder, TrainableModel
from anomaly.samples import ImageLayout, StatName

logging.getLogger("hydra.utils").setLevel(logging.CRITICAL)  # it logs every error that it raises


def create_factory(key: str, config: Any) -> partial[Any]:
    """Return the class that `config` names, with its arguments bound.

    Args:
        key: The setting name of `config`, for error messages.
        config: A `_target_` and its arguments, which may have a `_target_` of their own.

    Raises:
        InputError: If a class cannot be imported or does not accept its arguments.
    """
    if not isinstance(config, dict) or TARGET not in config:
        raise InputError(f"There is no setting {key}. To add it, set {key}.{TARGET} to a class.")
    for name, path in find_targets(config, f"{key}.").items():
        _import_target(name, path)
    # Plain arguments bypass Hydra, which would resolve `${...}` in a path or in an untrusted
    # checkpoint a second time.
    plain_arguments = {
        k: v for k, v in config.items() if not k.startswith("_") and not find_targets([v])
    }
    class_arguments = {k: v for k, v in config.items() if k not in plain_arguments}
    if "${" in json.dumps(class_arguments):
        raise InputError(f"{key}: the arguments of a nested class cannot contain ${{.")
    try:
        bound = instantiate(class_arguments, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise _to_input_error(key, error.__cause__ or error) from error
    factory = partial(bound.func, *bound.args, **bound.keywords, **plain_arguments)
    _reject_unknown_arguments(key, factory)
    return factory


def instantiate_component[Kind](
    key: str, config: Any, expected_type: type[Kind], **runtime_arguments: object
) -> Kind:
    """Instantiate `config` with `runtime_arguments`.

    Args:
        key: The setting name of `config`, for error messages.
        config: A `_target_` and its arguments.
        expected_type: The base class that the instance must have.
        runtime_arguments: The arguments that are not settings, such as the cache.

    Raises:
        InputError: If the arguments are invalid, or the instance is not an `expected_type`.
    """
    factory = create_factory(key, config)
    try:
        instance = (
            None
            if _is_unrelated_class(factory.func, expected_type)
            else factory(**runtime_arguments)
        )
    except InputError:
        raise
    except Exception as error:
        if config[TARGET].startswith("anomaly.") and not isinstance(error, TypeError):
            raise
        raise _to_input_error(key, error) from error
    if not isinstance(instance, expected_type):
        raise InputError(f"{key}.{TARGET}={config[TARGET]} is not a {expected_type.__name__}.")
    return instance


def _reject_unknown_arguments(key: str, factory: partial[object]) -> None:
    try:
        signature = inspect.signature(factory.func)
    except ValueError:  # a compiled function may have no signature
        return
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        for name in factory.keywords.keys() - signature.parameters.keys():
            raise InputError(
                f"There is no setting {key}.{name}: "
                f"it is not an argument of {factory.func.__name__}."
            )


def compute_plugin_code_digest(*components: ComponentConfig) -> str:
    """Return a digest of the user-defined classes and functions that `components` name."""
    targets = [
        sorted(find_targets(component_config.to_dict()).items()) for component_config in components
    ]
    return "".join(
        compute_plugin_digest(_import_target(key, path)) for key, path in chain(*targets)
    )


class ModelFactory:
    """A model's settings with its classes imported. It describes the model before there is data.

    Args:
        model_config: The model's settings.
        key: The name of those settings, for error messages.

    Raises:
        InputError: If a class cannot be imported or is not a `FeatureModel`.
    """

    def __init__(self, model_config: ModelConfig, key: str = "model") -> None:
        self.config, self._key = model_config, key
        model_class = _import_target(f"{key}.{TARGET}", model_config.target)
        if not inspect.isclass(model_class) or not issubclass(model_class, FeatureModel):
            raise InputError(f"{key}.{TARGET}={model_config.target} is not a FeatureModel.")
        self.model_class: type[FeatureModel] = model_class
        self.members = {
            name: ModelFactory(member, f"{key}.{name}")
            for name, member in get_member_configs(model_config).items()
        }
        for name, member in self.members.items():
            if member.finds_objects:
                raise InputError(f"model.members: {name} finds its own samples. Use it alone.")
        self._leaf_classes = [member.model_class for member in self.members.values() or [self]]

    @property
    def finds_objects(self) -> bool:
        """Whether the model finds its samples in tiles."""
        return issubclass(self.model_class, ObjectFinder)

    @property
    def needs_training(self) -> bool:
        """Whether the model, or one of its members, is trainable."""
        return any(issubclass(leaf_class, TrainableModel) for leaf_class in self._leaf_classes)

    @property
    def stat_names(self) -> list[StatName]:
        """The per-sample statistics that the model returns."""
        return list(dict.fromkeys(chain(*(leaf.stat_names for leaf in self._leaf_classes))))

    def create_model(
        self, layout: ImageLayout, seed: int = 0, lr: float | None = None
    ) -> FeatureModel:
        """Instantiate the model.

        Args:
            layout: The layout of the data's images.
            seed: The seed of the initial weights.
            lr: The learning rate that a member shares with the combined model.
        """
        config = _to_instantiation_config(self.config) | ({} if lr is None else {"lr": lr})
        if isinstance(loss := config.get("loss"), dict) and TARGET in loss:
            is_function = not inspect.isclass(
                _import_target(f"{self._key}.loss.{TARGET}", loss[TARGET])
            )
            config["loss"] = {"_partial_": is_function} | loss
        members = {}
        for name, member in self.members.items():
            member_lr = config.get("lr") if member.needs_training else None
            members[name] = member.create_model(layout, seed, member_lr)
            del config[name]
        runtime_arguments: ConfigNode = {MEMBERS: members} if members else {}
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            return instantiate_component(
                self._key, config, self.model_class, layout=layout, **runtime_arguments
            )


def build_model(model_config: ModelConfig, layout: ImageLayout, seed: int = 0) -> FeatureModel:
    """Instantiate `model_config`. See `ModelFactory.create_model`."""
    return ModelFactory(model_config).create_model(layout, seed)


def build_data(
    data_config: DataConfig,
    cache_dir: str | None,
    trained: dict[str, Any] | None = None,
    model: ModelFactory | None = None,
) -> SampleData:
    """Instantiate the data module, as tiles if `model` finds its own samples.

    Args:
        data_config: The data settings.
        cache_dir: The cache's root directory, or None for the default.
        trained: The data module's state from a checkpoint.
        model: The model that will read the data.

    Raises:
        InputError: If a setting is invalid, or `model` needs tiles and the data has none.
    """
    cache = Cache(cache_dir, compute_plugin_code_digest(data_config))
    config = _to_instantiation_config(data_config)
    data = instantiate_component("data", config, SampleData, cache=cache, trained=trained)  # type: ignore[type-abstract]
    if model is None or not model.finds_objects:
        return data
    if (tiled_data := data.tiled()) is None:
        raise InputError(
            f"model={model.config.name} searches maps, but data={data_config.name} provides none."
        )
    return tiled_data


def get_or_build_data(
    data_config: DataConfig,
    cache_dir: str | None,
    trained: dict[str, Any] | None = None,
    model: ModelFactory | None = None,
) -> SampleData:
    """Return the previous job's data module if its files and settings match, else a new one.

    The reused module keeps the arrays that it has loaded. The arguments are those of `build_data`.
    """
    data = build_data(data_config, cache_dir, trained, model)
    slot = _get_data_slot(
        data.key, json.dumps(data_config.to_dict()), data.cache.root, data.cache.code_digest
    )
    return slot.setdefault("data", data)


def build_detector(detector_config: DetectorConfig) -> Detector:
    """Instantiate `detector_config`."""
    return instantiate_component("detector", _to_instantiation_config(detector_config), Detector)  # type: ignore[type-abstract]


def build_default_detector(name: str, **overrides: object) -> Detector:
    """Instantiate the config `detector=name`, with `overrides` replacing its values."""
    return build_detector(
        validate_settings(
            DetectorConfig, load_default_config("detector", name) | overrides, "detector"
        )
    )


def _to_instantiation_config(component: ComponentConfig) -> ConfigNode:
    return {TARGET: component.target, **component.arguments}


@lru_cache(maxsize=1)
def _get_data_slot(*cache_key: object) -> dict[str, Any]:
    """Return the same dictionary for as long as `cache_key` is unchanged."""
    return {}


def _import_target(key: str, path: str) -> Any:
    try:
        return get_object(path)
    except (ImportError, ValueError) as error:
        reason = error.__cause__ or "not a dotted path"
        raise InputError(
            f"{key}={path} cannot be imported ({reason}). Check the name and PYTHONPATH."
        ) from error


def _is_unrelated_class(target: object, base_class: type) -> bool:
    return inspect.isclass(target) and not issubclass(target, base_class)


def _to_input_error(key: str, error: BaseException) -> InputError:
    return error if isinstance(error, InputError) else InputError(f"{key}: {error}")
