"""The schema of the entry that each checkpoint holds in addition to Lightning's."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class CheckpointRecord(BaseModel):
    """Describes what was trained, in primitives only.

    Attributes:
        format: The version of the checkpoint format.
        version: The version of the package that wrote the checkpoint.
        settings: The `data`, `model` and `training` settings, without class paths.
        classes: The non-default class paths, by dotted key. They are compared and never imported.
        config_dirs: The user's config directories, for error messages.
        output_dir: The training's output directory, to relocate the inputs of a moved project.
        data_state: The data module's `trained_state()`.
        layout: The fields of the `ImageLayout`, for `load_from_checkpoint`. None in format 1.
        constructor: The model's primitive arguments, for `load_from_checkpoint`.
        own_parts: The model's arguments that are user classes, which `load_from_checkpoint` needs.
    """

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)

    format: int
    version: str = "0.1.0"
    settings: dict[str, dict[str, Any]]
    classes: dict[str, str]
    config_dirs: list[str]
    output_dir: str
    data_state: dict[str, Any]
    layout: dict[str, Any] | None = None
    constructor: dict[str, Any] = Field(default_factory=dict)
    own_parts: list[str] = Field(default_factory=list)
