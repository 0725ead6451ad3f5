"""Selection of a job's data, model and detector configs, and resolution of their values.

Each group may be `auto`, since the selection can depend on a checkpoint, which Hydra cannot read.
"""

from pathlib import Path

from anomaly.config.inheritance import OPTIMIZATION_KEYS, inherit_data, inherit_model
from anomaly.config.members import MEMBERS, load_component_config
from anomaly.config.nodes import TARGET, ConfigNode, find_targets, merge_configs
from anomaly.config.overrides import to_absolute_string
from anomaly.config.precedence import Layers, get_command_line_values
from anomaly.config.request import Request, load_default_config
from anomaly.config.stored import PATH_KEYS, StoredSettings, is_argument
from anomaly.errors import InputError

_INPUT_KEYS = ("maps", "images", "folder")


def resolve_data_config(request: Request, trained: StoredSettings | None) -> ConfigNode:
    """Return the data settings of `request`, given the settings of any checkpoint."""
    has_new_files = any(request.config["data"].get(key) for key in _INPUT_KEYS)
    defaults = _select_data_config(request, trained, has_new_files=has_new_files)
    layers = Layers.from_request(request, "data", defaults)
    if trained:
        data = inherit_data(layers, trained, has_new_files=has_new_files)
    else:
        data = layers.merge_with({})
    for key in PATH_KEYS:
        if paths := data.get(key):
            data[key] = (
                [to_absolute_string(p) for p in paths]
                if isinstance(paths, list)
                else to_absolute_string(paths)
            )
    _reject_unknown_keys("data", data, defaults)
    return data | (trained.legacy_data_arguments if trained else {})


def resolve_model_config(
    request: Request, trained: StoredSettings | None, default: str
) -> ConfigNode:
    """Return the model settings of `request`. `default` names the config that `auto` selects."""
    if trained:
        trained = trained.with_members(get_command_line_values(request, "model").get(MEMBERS))
    defaults = _select_model_config(request, trained, default)
    is_training = request.stage == "train"
    if is_training and not defaults.keys() >= {"optimizer", "scheduler"}:
        defaults = load_default_config("optimization", "default") | defaults
    layers = Layers.from_request(request, "model", defaults)
    _move_learning_rate(layers)
    if trained:
        model = inherit_model(layers, trained, is_training=is_training)
    else:
        model = layers.merge_with({})
    for section in (model, *map(model.get, defaults.get(MEMBERS, ()))):
        source = section.get("encoder") if isinstance(section, dict) else None
        if section and isinstance(source, str) and Path(source).is_dir():  # else a hub name
            section["encoder"] = to_absolute_string(source)
    _reject_unknown_keys("model", model, defaults)
    return model


def resolve_detector_config(
    request: Request, default: str, trained: StoredSettings | None
) -> ConfigNode:
    """Return the detector settings of `request`. A ranker supplies its own detector."""
    requested, inherited = request.config["detector"], {}
    name = requested["name"]
    if name == "auto" and trained and "detector" in trained.sections:
        defaults = trained.load_defaults("detector", request.config_dirs)
        inherited = trained.restore_section(
            "detector", request.config_dirs, find_targets(requested, "detector.")
        )
    else:
        defaults = load_default_config(
            "detector", default if name == "auto" else name, request.config_dirs
        )
    layers = Layers.from_request(request, "detector", defaults)
    detector = merge_configs(layers.composed, inherited)
    # Of mutually exclusive keys, only those of the highest layer that sets one are kept.
    exclusive_keys = defaults.get("alternatives", [])
    for layer in (requested, inherited, layers.command_line):
        if selected := {key: layer[key] for key in exclusive_keys if layer.get(key) is not None}:
            detector |= dict.fromkeys(exclusive_keys) | selected
    detector = merge_configs(detector, layers.command_line)
    _reject_unknown_keys("detector", detector, defaults)
    return detector


def _select_data_config(
    request: Request, trained: StoredSettings | None, *, has_new_files: bool
) -> ConfigNode:
    requested = request.config["data"]
    if requested["name"] != "auto" and (
        not trained or has_new_files or "data" in request.overridden_keys
    ):
        return load_default_config("data", requested["name"], request.config_dirs)
    if trained:
        config = trained.load_defaults("data", request.config_dirs)
    elif requested.get("images"):
        raise InputError("data.images needs a data config: add data=mosaic or data=cutouts.")
    else:
        config = load_default_config("data", "sky_demo")
    keys = {
        key for key, value in requested.items() if value is not None and is_argument("data", key)
    }
    if has_new_files and not keys <= config.keys():
        return load_default_config(
            "data", config.get("own_files") or config["name"], request.config_dirs
        )
    return config


def _select_model_config(
    request: Request, trained: StoredSettings | None, default: str
) -> ConfigNode:
    name = request.config["model"]["name"]
    if not trained:
        requested = request.config["model"] | {"name": default if name == "auto" else name}
        return load_component_config("model", requested, request.config_dirs)
    config = trained.load_defaults("model", request.config_dirs)
    if MEMBERS in config and "lr" not in config and "lr" in trained.sections["model"]:
        raise InputError(f"model.members leaves out what the {trained.noun} has trained.")
    if "model" in request.overridden_keys and name not in ("auto", config["name"]):
        raise InputError(
            f"model={name} conflicts with the {trained.noun}, which holds "
            f"model={config['name']}. Remove one of them."
        )
    return config


def _move_learning_rate(layers: Layers) -> None:
    """Replace `model.optimizer.lr` in `layers` by its synonym `model.lr`."""
    optimizer = layers.merge_with({}).get("optimizer")
    if not isinstance(optimizer, dict) or "lr" not in optimizer:
        return
    if "lr" in layers.command_line:
        raise InputError("model.lr and model.optimizer.lr are one setting. Set only one.")
    layers.command_line["lr"] = optimizer["lr"]
    for layer in (layers.composed, layers.command_line):
        (layer.get("optimizer") or {}).pop("lr", None)
    if layers.command_line.get("optimizer") == {}:
        del layers.command_line["optimizer"]


def _reject_unknown_keys(group: str, section: ConfigNode, defaults: ConfigNode) -> None:
    """Skip a replaced class, whose arguments are validated when it is instantiated."""
    if section[TARGET] != defaults[TARGET]:
        return
    for key in (
        section.keys() - defaults.keys() - set(OPTIMIZATION_KEYS if "lr" in defaults else ())
    ):
        known_keys = ", ".join(key for key in defaults if is_argument(group, key))
        remedy = f"Its settings are: {known_keys}." if known_keys else "Remove the override."
        raise InputError(f"{group}={defaults['name']} has no setting {group}.{key}. {remedy}")
