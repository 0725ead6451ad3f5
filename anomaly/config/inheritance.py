"""The data and model settings that a job inherits from a checkpoint."""

import logging

from anomaly.config.members import MEMBERS
from anomaly.config.nodes import TARGET, ConfigNode, flatten_config, merge_configs
from anomaly.config.precedence import Layers
from anomaly.config.stored import PATH_KEYS, TRAINING_ONLY_KEYS, StoredSettings, is_argument
from anomaly.errors import InputError

log = logging.getLogger(__name__)

OPTIMIZATION_KEYS = ("optimizer", "scheduler", "scheduler_interval")
# These describe particular files, so other files do not inherit them.
_FILE_KEYS = (
    *PATH_KEYS,
    *("bands", "frame", "zeros", "units", "science", "key", "bad_bits", "pixel_type"),
    "ordering",
)
# These describe the sky or its survey, so other maps inherit them unless they are overridden.
_SURVEY_KEYS = ("mask", "exclude", "frame", "zeros")


def inherit_data(layers: Layers, trained: StoredSettings, *, has_new_files: bool) -> ConfigNode:
    """Return the data settings, with those of `trained` above the experiment's.

    Args:
        layers: The job's own values.
        trained: The settings of the checkpoint.
        has_new_files: Whether the job names its own input files.

    Raises:
        InputError: If the data's classes differ from those that `trained` records.
    """
    defaults, data, overridden = layers.defaults, layers.composed, layers.command_line
    has_same_files = data["name"] == trained.sections["data"]["name"] and not has_new_files
    if has_same_files and TARGET not in overridden:
        trained.validate_classes("data", data, defaults, ())
    inherited = dict.fromkeys(trained.fixed_keys & data.keys() - overridden.keys())  # as trained
    for key, value in trained.get_arguments("data", data).items():
        is_accepted = key in data or data[TARGET] != defaults[TARGET]
        # A checkpoint is untrusted, so it must not choose what is downloaded.
        if not is_accepted or key in ("base_url", *overridden):
            continue
        # An experiment may choose the region and the files, on which the weights do not depend.
        if key in (*defaults.get("scan_keys", ()), *_FILE_KEYS) and data.get(key) is not None:
            continue
        if key in _FILE_KEYS and not has_same_files:
            if key not in _SURVEY_KEYS or key not in data:
                continue
            message = "data.%s=%s is inherited from the %s. Set data.%s=null to disable it."
            log.info(message, key, value, trained.noun, key)
        inherited[key] = value
    _log_replaced_values("data", layers, inherited)
    return layers.merge_with(inherited)


def inherit_model(layers: Layers, trained: StoredSettings, *, is_training: bool) -> ConfigNode:
    """Return the model settings, which must agree with those that `trained` fixes.

    Args:
        layers: The job's own values.
        trained: The settings of the checkpoint.
        is_training: Whether the job trains the model further.

    Raises:
        InputError: If a class or a command-line value conflicts with `trained`.
    """
    defaults, overridden, model = layers.defaults, layers.command_line, layers.merge_with({})
    free_keys: tuple[str, ...] = ()
    if not is_training:
        free_keys = TRAINING_ONLY_KEYS
        model |= {key: None for key in free_keys if key in model}
    elif not trained.resumable:  # weights without optimizer state may be trained in any way
        free_keys = (*OPTIMIZATION_KEYS, *(overridden.keys() & {"lr", "loss"}))
    inherited = {
        k: v for k, v in trained.get_arguments("model", model).items() if k not in free_keys
    }
    _log_replaced_values("model", layers, inherited)
    model = merge_configs(model, inherited)
    trained.validate_classes("model", model, defaults, free_keys)
    trained_values = flatten_config(merge_configs(defaults, inherited))
    new_members = set(defaults.get(MEMBERS, ())) - inherited.keys()
    for key, value in flatten_config(overridden).items():
        argument = key.partition(".")[0]
        is_fixed = argument not in (*free_keys, *new_members) and is_argument("model", argument)
        if is_fixed and value != trained_values.get(key):
            raise InputError(
                f"model.{key}={value} conflicts with the {trained.noun}, which was trained with "
                f"{trained_values.get(key)}. Leave it out, or train again."
            )
    return model


def _log_replaced_values(group: str, layers: Layers, inherited: ConfigNode) -> None:
    for key, value in inherited.items():
        is_replaced = layers.composed.get(key) not in (None, value, layers.defaults.get(key))
        if is_replaced and key not in (TARGET, *layers.command_line):
            log.info("%s.%s comes from the checkpoint, not the experiment.", group, key)
