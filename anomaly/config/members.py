"""Configs of combined models, in which each member's settings are nested under its name."""

from collections.abc import Mapping, Sequence
from typing import Any

from anomaly.config.nodes import TARGET, ConfigNode, merge_configs
from anomaly.config.request import load_default_config
from anomaly.config.settings import ModelConfig, validate_settings
from anomaly.errors import InputError

MEMBERS = "members"
# The keys that members share. Each value comes from the first member that sets it.
_SHARED_KEYS = {*ModelConfig.model_fields, "lr"} - {"name", "target"}


def load_component_config(
    group: str, selection: Mapping[str, Any], config_dirs: Sequence[str]
) -> ConfigNode:
    """Load the default config that `selection` names, including the configs of any members.

    Args:
        group: "data", "model" or "detector".
        selection: The config's `name`, and optionally `members` to replace its default members.
        config_dirs: The user's config directories.

    Raises:
        InputError: If a config does not exist, or the members are invalid.
    """
    defaults = load_default_config(group, selection["name"], config_dirs)
    if group != "model" or MEMBERS not in defaults:
        return defaults
    names = selection.get(MEMBERS) or defaults[MEMBERS]
    if not isinstance(names, list) or len({*map(str, names)}) < max(2, len(names)):
        raise InputError(f"model.members={names}: list two or more, such as [morphology,encoder].")
    configs = {name: load_default_config("model", name, config_dirs) for name in map(str, names)}
    for name, config in configs.items():
        if TARGET not in config or MEMBERS in config or name in {*_SHARED_KEYS, *defaults}:
            raise InputError(f"model.members: {name} cannot be a member.")
    shared_values: ConfigNode = {}
    for config in configs.values():
        preferences = config.get("prefers", {}) | shared_values.get("prefers", {})
        shared_values = (
            {k: v for k, v in config.items() if k in _SHARED_KEYS}
            | shared_values
            | {"prefers": preferences}
        )
    member_sections = {
        name: {key: value for key, value in config.items() if key not in (*_SHARED_KEYS, "name")}
        for name, config in configs.items()
    }
    return merge_configs(shared_values, member_sections, defaults, {MEMBERS: list(configs)})


def get_member_configs(model_config: ModelConfig) -> dict[str, ModelConfig]:
    """Return the members of `model_config` by name. The result is empty for a single model."""
    arguments = model_config.arguments
    return {
        name: validate_settings(
            ModelConfig, {"name": name} | _get_member_section(name, arguments), f"model.{name}"
        )
        for name in arguments.get(MEMBERS, ())
    }


def _get_member_section(name: str, arguments: ConfigNode) -> ConfigNode:
    section = arguments.get(name)
    if not isinstance(section, dict):
        raise InputError(f"model.{name} is a member. Set its values as model.{name}.NAME=.")
    for key in section.keys() & _SHARED_KEYS:
        raise InputError(f"The members share model.{key}. Set that, and not model.{name}.{key}.")
    return section
