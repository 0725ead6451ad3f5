"""Settings as stored in checkpoints and run directories.

These files are untrusted. They name configs, and record class paths only for comparison: a class is
imported only if a config or the command line names it.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from anomaly.config.members import MEMBERS, load_component_config
from anomaly.config.nodes import (
    TARGET,
    ConfigNode,
    apply_trusted_targets,
    find_targets,
    merge_configs,
    unflatten_config,
)
from anomaly.config.request import UnknownConfigError
from anomaly.config.settings import DataConfig, DetectorConfig, ModelConfig, NamedComponentConfig
from anomaly.errors import InputError

COMPONENT_TYPES: dict[str, type[NamedComponentConfig]] = {
    "data": DataConfig,
    "model": ModelConfig,
    "detector": DetectorConfig,
}
# The model settings that detection does not read.
TRAINING_ONLY_KEYS = ("optimizer", "scheduler", "scheduler_interval", "loss")
# The data settings that are paths.
PATH_KEYS = ("maps", "images", "weights", "rms", "catalogue", "folder", "mask", "exclude")


@dataclass(frozen=True)
class StoredSettings:
    """The settings read from a checkpoint or a run.

    Attributes:
        source: The file's description in error messages.
        sections: The stored values, by group.
        classes: The class paths from `get_recorded_classes`.
        config_dirs: The original config directories. They appear in messages and are never read.
        fixed_keys: The data settings on which the weights depend.
        resumable: Whether the file holds the optimiser's state.
        noun: "checkpoint" or "ranker", for messages.
        legacy_data_arguments: Data arguments that are inherited but are no longer settings.
    """

    source: str
    sections: Mapping[str, ConfigNode]
    classes: Mapping[str, str] = field(default_factory=dict)
    config_dirs: Sequence[str] = ()
    fixed_keys: frozenset[str] = frozenset()
    resumable: bool = False
    noun: str = "checkpoint"
    legacy_data_arguments: ConfigNode = field(default_factory=dict)

    def load_defaults(self, group: str, config_dirs: Sequence[str]) -> ConfigNode:
        """Load the current default config that has the stored name of `group`."""
        name = self.sections[group]["name"]
        try:
            return load_component_config(group, self.sections[group], config_dirs)
        except UnknownConfigError as error:
            directory = shlex.quote(str(next(iter(self.config_dirs), "DIRECTORY")))
            raise InputError(
                f"{self.source} was made with {group}={name}, a user-defined config. "
                f"Add --config-dir {directory}."
            ) from error

    def with_members(self, names: object) -> Self:
        """Return a copy in which a combined model has only the members `names`."""
        model = self.sections["model"]
        if MEMBERS not in model or not isinstance(names, list):
            return self
        selected = {k: v for k, v in model.items() if k in names or k not in model[MEMBERS]}
        return replace(self, sections={**self.sections, "model": selected | {MEMBERS: names}})

    def get_arguments(self, group: str, trusted: ConfigNode) -> ConfigNode:
        """Return the stored arguments of `group`, with only the classes that `trusted` names."""
        stored = {k: v for k, v in self.sections[group].items() if is_argument(group, k)}
        arguments = {k: v for k, v in stored.items() if v is not None or k in TRAINING_ONLY_KEYS}
        return apply_trusted_targets(trusted, arguments)

    def validate_classes(
        self, group: str, section: ConfigNode, defaults: ConfigNode, skipped_keys: Sequence[str]
    ) -> None:
        """Check that `section` names the recorded classes.

        Args:
            group: "data", "model" or "detector".
            section: The job's settings for `group`.
            defaults: The default config, whose classes apply where none is recorded.
            skipped_keys: The keys of `section` that may differ.

        Raises:
            InputError: If a class differs. The message lists the overrides that would match.
        """
        default_classes, requested_classes = (
            find_targets(defaults, f"{group}."),
            find_targets(section, f"{group}."),
        )
        recorded_classes = {
            key: name for key, name in self.classes.items() if key.startswith(f"{group}.")
        }
        keys = [
            key
            for key in {**recorded_classes, **requested_classes}
            if key.split(".")[1] not in skipped_keys
        ]
        mismatched_keys = [
            key
            for key in keys
            if recorded_classes.get(key, default_classes.get(key)) != requested_classes.get(key)
        ]
        if required_overrides := [
            f"{key}={recorded_classes[key]}" for key in mismatched_keys if key in recorded_classes
        ]:
            raise InputError(
                f"{self.source} was made with classes that are not imported automatically. "
                f"If you trust them, add: {shlex.join(required_overrides)}"
            )
        for key in mismatched_keys:
            raise InputError(
                f"{key}={requested_classes[key]} conflicts with {self.source}. Remove it."
            )

    def restore_section(
        self, group: str, config_dirs: Sequence[str], named_classes: Mapping[str, str]
    ) -> ConfigNode:
        """Return the complete stored settings of `group`.

        Args:
            group: "data", "model" or "detector".
            config_dirs: The user's config directories.
            named_classes: The class paths that the user has provided, by dotted key.

        Raises:
            InputError: If a config is missing, or a recorded class is not in `named_classes`.
        """
        defaults = self.load_defaults(group, config_dirs)
        trusted = merge_configs(defaults, unflatten_config(named_classes).get(group, {}))
        arguments = self.get_arguments(group, trusted)
        section = merge_configs(
            trusted, {k: v for k, v in arguments.items() if k not in TRAINING_ONLY_KEYS}
        )
        self.validate_classes(group, section, defaults, TRAINING_ONLY_KEYS)
        return section


def is_argument(group: str, key: str) -> bool:
    """Return whether `key` is a constructor argument in `group`.

    The other keys are metadata for the pipeline, and always come from the current config.
    """
    is_metadata = key in COMPONENT_TYPES[group].model_fields or key == TARGET
    return key in TRAINING_ONLY_KEYS or not is_metadata


def to_stored_section(component: NamedComponentConfig) -> ConfigNode:
    """Return the name and arguments of `component`, without any `_target_`."""
    return apply_trusted_targets({}, {"name": component.name, **component.arguments})


def get_recorded_classes(
    components: Mapping[str, NamedComponentConfig], config_dirs: Sequence[str]
) -> dict[str, str]:
    """Return the non-default and user-defined class paths in `components`, by dotted key.

    Built-in defaults are omitted, because their paths may change between releases.

    Args:
        components: The resolved config of each group, such as "data" or "model".
        config_dirs: The user's config directories, which are searched for the defaults.
    """
    recorded = {}
    for group, component in components.items():
        default_classes = find_targets(
            load_component_config(group, component.to_dict(), config_dirs), f"{group}."
        )
        for key, name in find_targets(component.to_dict(), f"{group}.").items():
            if name != default_classes.get(key) or not name.startswith(("anomaly.", "torch.")):
                recorded[key] = name
    return recorded
