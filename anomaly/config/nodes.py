"""Operations on unvalidated configs, represented as nested dictionaries."""

from collections.abc import Mapping
from typing import Any

ConfigNode = dict[str, Any]
TARGET = "_target_"


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> ConfigNode:
    """Return the values of `config` by dotted key. A list counts as one value.

    Args:
        config: Nested settings. An empty dictionary counts as one value.
        prefix: The dotted key of `config`, with a trailing dot; "" at the top level.
    """
    flat: ConfigNode = {}
    for key, value in config.items():
        is_nested = isinstance(value, dict) and value
        flat |= flatten_config(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def unflatten_config(flat: Mapping[str, Any]) -> ConfigNode:
    """Return the nested config for the dotted keys in `flat`. This inverts `flatten_config`."""
    config: ConfigNode = {}
    for key, value in flat.items():
        for segment in key.split(".")[::-1]:
            value = {segment: value}
        config = merge_configs(config, value)
    return config


def merge_configs(*configs: Mapping[str, object]) -> ConfigNode:
    """Merge `configs` recursively into a new dictionary. Later values take precedence."""
    merged: ConfigNode = {}
    for config in configs:
        for key, value in config.items():
            existing = merged.get(key) if isinstance(merged.get(key), dict) else {}
            merged[key] = merge_configs(existing or {}, value) if isinstance(value, dict) else value
    return merged


def find_targets(value: Any, prefix: str = "") -> dict[str, str]:
    """Return each `_target_` in the dictionary or list `value`, by `prefix` and dotted key."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    targets = {}
    for key, item in items:
        if key == TARGET:
            targets[f"{prefix}{key}"] = str(item)
        elif isinstance(item, dict | list):
            targets |= find_targets(item, f"{prefix}{key}.")
    return targets


def apply_trusted_targets(trusted: object, value: object) -> Any:
    """Return a copy of `value` with only the `_target_` entries of `trusted`, at the same keys."""
    if isinstance(value, list):
        trusted_children: dict[Any, Any] = (
            dict(enumerate(trusted)) if isinstance(trusted, list) else {}
        )
        return [
            apply_trusted_targets(trusted_children.get(index), item)
            for index, item in enumerate(value)
        ]
    if not isinstance(value, dict):
        return value
    trusted_children = trusted if isinstance(trusted, dict) else {}
    arguments = {
        key: apply_trusted_targets(trusted_children.get(key), v)
        for key, v in value.items()
        if key != TARGET
    }
    return arguments | ({TARGET: trusted_children[TARGET]} if TARGET in trusted_children else {})
