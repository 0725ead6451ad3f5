"""`run.json`: the identity, settings and status of the run in an output directory."""

import json
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from anomaly.config.members import load_component_config
from anomaly.config.nodes import ConfigNode, apply_trusted_targets, flatten_config, merge_configs
from anomaly.config.settings import DetectSettings, Section, TrainSettings
from anomaly.config.stored import (
    COMPONENT_TYPES,
    PATH_KEYS,
    TRAINING_ONLY_KEYS,
    get_recorded_classes,
    is_argument,
)
from anomaly.errors import InputError
from anomaly.io.cache import compute_digest
from anomaly.io.code_digest import VERSION
from anomaly.io.files import RUN_RECORD_FILE, relocate_paths, write_text
from anomaly.storage.migrations import migrate_run_record

FORMAT = 2
# A training that resumes with other values of these is still the same run.
LENGTH_KEYS = ("max_epochs", "max_steps", "max_time", "min_epochs", "min_steps")
_EXECUTION_KEYS = (
    *("accelerator", "devices", "num_nodes", "precision", "strategy", "compile", "profiler"),
    *("log_every_n_steps", "enable_progress_bar", "enable_model_summary", "num_sanity_val_steps"),
)
_INPUT_PATH_KEYS = (
    "checkpoint",
    "reference",
    "ranker",
    "ckpt_path",
    "cache_dir",
    "mask",
    "catalogue",
    "labels",
    "null_maps",
)


class RunRecord(Section):
    """The schema of `run.json`."""

    model_config = ConfigDict(extra="allow")  # a user's notes in the file are kept

    format: int
    version: str = "0.1.0"  # of the package
    stage: str
    key: str  # identifies the run to a logger across attempts
    finished: bool
    settings: ConfigNode
    classes: dict[str, str]  # see `get_recorded_classes`
    asked_precision: str | int  # `settings` holds the one that was used
    # Digests of the inputs. None means unknown, as in format 1.
    data_content: str | None = None
    checkpoint_identity: str | None = None
    reference_content: str | None = None
    labels_content: str | None = None  # of the labels that a ranker was fitted to
    ranker_content: str | None = None  # of `ranker` or `like`
    null_content: str | None = None  # of `null_maps`
    plugin_code: str | None = None
    ranks: int | None = None  # of a training
    # Outputs.
    metrics: dict[str, float] | None = None
    first_log: int = 0  # the first N of logs/version_N that belongs to this training
    data_key: str | None = None
    pixel_probe: list[float] = Field(default_factory=list)

    @classmethod
    def from_settings(
        cls, settings: TrainSettings | DetectSettings, precision: str, **contents: Any
    ) -> "RunRecord":
        """Return the record of a job that is about to start.

        Args:
            settings: The resolved settings.
            precision: The precision in use, which `auto` has been resolved to.
            **contents: More fields, such as the digests of the inputs.
        """
        components = {
            group: getattr(settings, group) for group in COMPONENT_TYPES if hasattr(settings, group)
        }
        record = cls(
            format=FORMAT,
            version=VERSION,
            stage="train" if isinstance(settings, TrainSettings) else "detect",
            key="",
            finished=False,
            settings=merge_configs(settings.to_dict(), {"trainer": {"precision": precision}}),
            classes=get_recorded_classes(components, settings.config_dirs),
            asked_precision=settings.trainer.precision,
            **contents,
        )
        return record.replace(key=compute_digest(record._collect_result_inputs(record)))

    def with_user_keys_of(self, previous: "RunRecord | None") -> "RunRecord":
        """Return this record with the keys that a user added to the file of `previous`."""
        return self.replace(**previous.model_extra or {}) if previous else self

    def list_differences(self, previous: "RunRecord") -> list[str]:
        """Return the keys in which `previous` is another run. File paths and times do not count."""
        current_inputs, previous_inputs = (
            self._collect_result_inputs(self),
            previous._collect_result_inputs(self),
        )
        if previous.format == 1:  # which identified its inputs only by path
            current_inputs = {
                k: v for k, v in current_inputs.items() if not k.startswith("the ")
            } | self._collect_input_paths()
            previous_inputs = {
                k: v for k, v in previous_inputs.items() if not k.startswith("the ")
            } | previous._collect_input_paths()
        return sorted(
            key
            for key in current_inputs | previous_inputs
            if current_inputs.get(key) != previous_inputs.get(key)
        )

    def _collect_result_inputs(self, current: "RunRecord") -> ConfigNode:
        """Return all that determines the results. Missing keys take the defaults of `current`."""
        settings, is_training = self.settings, self.stage == "train"
        top_level_keys = (
            ("seed", "stream", "callbacks", "find_lr") if is_training else ("top", "learn")
        )
        content: ConfigNode = {key: settings.get(key) for key in top_level_keys}
        skipped = {*PATH_KEYS, "base_url", *(() if is_training else TRAINING_ONLY_KEYS)}
        for group in COMPONENT_TYPES.keys() & settings.keys():
            name = settings[group]["name"]
            is_current = name == current.settings.get(group, {}).get("name")
            config_dirs = current.settings["config_dirs"]
            defaults = (
                load_component_config(group, current.settings[group], config_dirs)
                if is_current
                else {}
            )
            section = apply_trusted_targets({}, merge_configs(defaults, settings[group]))
            excluded = skipped & section.keys() if group != "detector" else set()
            keys = [k for k in section.keys() - excluded if is_argument(group, k)]
            content[group] = {"name": name} | {key: section[key] for key in keys}
        if is_training:
            ignored = *_EXECUTION_KEYS, *LENGTH_KEYS, "_target_"
            content["trainer"] = {k: v for k, v in settings["trainer"].items() if k not in ignored}
        contents = {
            "the data": self.data_content,
            "the checkpoint": self.checkpoint_identity,
            "the reference": self.reference_content,
            "the null maps": self.null_content,
            "the ranker or examples": self.ranker_content,
            "the labels": self.labels_content,
            "the code of your classes": self.plugin_code if is_training else None,
            "the number of ranks": self.ranks,
        }
        flat = flatten_config(content) | self.classes | contents
        flat |= {"stage": self.stage, "trainer.precision": self.asked_precision}
        return {
            k: v for k, v in flat.items() if v not in (None, {}) and not k.endswith("_partial_")
        }

    def _collect_input_paths(self) -> ConfigNode:
        paths = {f"data.{key}": self.settings["data"].get(key) for key in PATH_KEYS}
        fitted_labels = self.settings.get("learn") and self.settings["labels"]
        return paths | {
            "checkpoint": self.settings.get("checkpoint"),
            "labels": fitted_labels or None,
        }


def read_record(directory: Path) -> RunRecord | None:
    """Return the migrated record in `directory`, or None if there is none.

    If the project has moved, the paths of its inputs are relocated.

    Raises:
        InputError: If the file is damaged or of a newer format.
    """
    path = directory / RUN_RECORD_FILE
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if content["format"] > FORMAT:
            raise InputError(f"{directory} was written by a newer release. Upgrade anomaly.")
        record = RunRecord.model_validate(migrate_run_record(content))
        return record.replace(settings=_relocate_inputs(record.settings, directory))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged, or not this program's. Use another directory."
        ) from error


def write_record(directory: Path, record: RunRecord) -> None:
    """Write `record` to the `run.json` of `directory`."""
    text = json.dumps(record.to_dict(), indent=2, ensure_ascii=False)
    # JSON's own escapes keep the bytes of a file name that is not UTF-8.
    write_text(directory / RUN_RECORD_FILE, text.encode(errors="backslashreplace").decode() + "\n")


def _relocate_inputs(settings: ConfigNode, directory: Path) -> ConfigNode:
    recorded_directory = settings["output_dir"]
    moved = relocate_paths(
        settings, (*_INPUT_PATH_KEYS, "config_dirs"), recorded_directory, directory
    )
    data = relocate_paths(settings["data"], PATH_KEYS, recorded_directory, directory)
    return moved | {"data": data, "output_dir": str(directory)}
