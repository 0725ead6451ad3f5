"""The precedence of one config group's values: defaults, experiment, checkpoint, command line.

Hydra applies the other three, but only to the config that it was told to select. The checkpoint,
which may select another config and which ranks between two of them, is read after composition.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from anomaly.config.nodes import ConfigNode, flatten_config, merge_configs, unflatten_config
from anomaly.config.request import Request, load_default_config


@dataclass(frozen=True)
class Layers:
    """The values of the group `data`, `model` or `detector`, by origin.

    Attributes:
        defaults: The selected config.
        composed: `defaults`, updated by Hydra's composed values and the experiment's preset.
        command_line: The values that the command line set. A key that it deleted is None.
    """

    defaults: ConfigNode
    composed: ConfigNode
    command_line: ConfigNode

    @classmethod
    def from_request(cls, request: Request, group: str, defaults: ConfigNode) -> Self:
        """Apply the values that `request` has for `group` to the selected config `defaults`."""
        values, name = request.config[group], defaults["name"]
        if values["name"] not in ("auto", name):  # the checkpoint selected another config
            replaced = load_default_config(group, values["name"], request.config_dirs)
            values = {k: v for k, v in values.items() if k in defaults and v != replaced.get(k)}
        # An experiment's own value outranks the preset of an experiment that it extends.
        changed_keys = {key for key, value in values.items() if value != defaults.get(key)}
        preset = (request.config.get("presets") or {}).get(name, {})
        preset = {key: value for key, value in preset.items() if key not in changed_keys}
        composed = merge_configs(defaults, values, preset, {"name": name})
        return cls(defaults, composed, get_command_line_values(request, group))

    def merge_with(self, inherited: Mapping[str, object]) -> ConfigNode:
        """Return the group's values, given those that are `inherited` from a checkpoint."""
        return merge_configs(self.composed, inherited, self.command_line)


def get_command_line_values(request: Request, group: str) -> ConfigNode:
    """Return the values that the command line set within `group`, with None for a deleted key."""
    keys = sorted(
        key for key in request.overridden_keys - {f"{group}.name"} if key.startswith(f"{group}.")
    )
    prefixes = tuple(f"{key}." for key in keys)
    values = flatten_config({group: request.config[group]})
    values = {key: value for key, value in values.items() if f"{key}.".startswith(prefixes)}
    return unflatten_config(dict.fromkeys(keys) | values).get(group, {})
