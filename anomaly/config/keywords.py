"""Conversion of Python keyword arguments to command-line overrides."""

import os
from collections.abc import Iterable, Mapping
from numbers import Real

import numpy as np

from anomaly.config.nodes import ConfigNode
from anomaly.config.overrides import quote_value
from anomaly.errors import InputError

_COMPONENT_GROUPS = "data", "model", "detector"


def flatten_keywords(settings: Mapping[str, object], prefix: str = "") -> ConfigNode:
    """Return `settings` by dotted key, with keys such as `model.name` reduced to `model`.

    Args:
        settings: Values by key, in which dictionaries may be nested.
        prefix: The dotted key of `settings`, with a trailing dot; "" at the top level.
    """
    flat: ConfigNode = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten_keywords(value, f"{prefix}{key}.")
        else:
            group, _, subkey = f"{prefix}{key}".partition(".")
            flat[group if group in _COMPONENT_GROUPS and subkey == "name" else f"{prefix}{key}"] = (
                value
            )
    return flat


def to_overrides(settings: Iterable[str | Mapping[str, object]]) -> list[str]:
    """Return command-line arguments: strings unchanged, and one override per dictionary entry.

    Raises:
        InputError: If an item is neither a string nor a dictionary, or a value has no text form.
    """
    arguments: list[str] = []
    for setting in settings:
        if isinstance(setting, str):
            arguments.append(setting)
        elif isinstance(setting, Mapping):
            arguments += [
                f"--config-dir={value}"
                if key == "config_dir"
                else f"{key}={_format_value(key, value)}"
                for key, value in flatten_keywords(setting).items()
            ]
        else:
            raise InputError(f"{setting!r} is not a setting. Pass it by name, as in run=...")
    return arguments


def _format_value(key: str, value: object) -> str:
    """Format `value` in Hydra's grammar. Strings are quoted, to escape commas and spaces."""
    if value is None:
        return "null"
    if isinstance(value, bool | np.bool_ | Real):
        return str(value).lower()
    if isinstance(value, str | os.PathLike):
        return quote_value(os.fspath(value))
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_format_value(key, v)}" for name, v in value.items()) + "}"
    if isinstance(value, Iterable) and getattr(value, "ndim", 1) == 1:
        return "[" + ",".join(_format_value(key, item) for item in value) + "]"
    raise InputError(
        f"{key} cannot be a {type(value).__name__}. Save it to a file and give the path, or "
        "search an array with anomaly.score."
    )
