"""The typed settings of each command, after `auto` and inherited values are resolved.

The comments in `conf/` document the individual settings.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from anomaly.config.nodes import ConfigNode
from anomaly.errors import InputError
from anomaly.validation import PositiveInt

DETECTION_SUBDIRECTORY = "detection"  # of a training, for the detection that evaluates it


class Section(BaseModel):
    """Immutable settings that reject unknown keys and values of the wrong type."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    def to_dict(self) -> ConfigNode:
        """Return the settings under their config names, such as `_target_`."""
        return self.model_dump(by_alias=True)

    def replace(self, **changes: object) -> Self:
        """Return a copy with `changes` applied, without validation."""
        return self.model_copy(update=changes)


class ComponentConfig(Section):
    """A `_target_` class. All undeclared keys are its constructor arguments."""

    model_config = ConfigDict(extra="allow")

    target: str = Field(alias="_target_")

    @property
    def arguments(self) -> ConfigNode:
        """The constructor arguments. Null values are omitted, so the class's defaults apply."""
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}


class NamedComponentConfig(ComponentConfig):
    """A component that is selected from a config group."""

    name: str  # of the selected config file


class DataConfig(NamedComponentConfig):
    """The `data` group."""

    default_model: dict[str, str] = Field(default_factory=dict)  # by stage
    own_files: str | None = None  # the config that replaces this one for user-provided files
    example_files: str | None = None  # the config that reads the files of `like`
    scan_keys: list[str] = Field(default_factory=list)  # which select the region to search


class TrainingDefaults(Section):
    """A model's defaults for the training settings that are left null."""

    max_epochs: PositiveInt = 10
    steps_per_epoch: PositiveInt = 100
    batch_size: PositiveInt = 32
    find_lr: bool = False


class ModelConfig(NamedComponentConfig):
    """The `model` group."""

    default_detector: str = "neighbor"
    prefers: ConfigNode = Field(default_factory=dict)  # defaults for data settings that are null
    training: TrainingDefaults = Field(default_factory=TrainingDefaults)
    mixed_precision: bool = False
    unread_data_keys: list[str] = Field(default_factory=list)
    optimizer: ConfigNode | None = None
    scheduler: ConfigNode | None = None
    scheduler_interval: Literal["step", "epoch"] | None = None


class DetectorConfig(NamedComponentConfig):
    """The `detector` group."""

    null_skies: Annotated[int, Field(ge=0, le=1000)] | None = None
    alternatives: list[str] = Field(default_factory=list)  # mutually exclusive keys


class DeviceSettings(Section):
    """The `trainer` settings that also apply to detection."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: Any = 1  # a count, a list of indices or "auto"; validated by `Devices`
    num_nodes: PositiveInt = 1
    precision: str | int = "auto"


class TrainerSettings(DeviceSettings, ComponentConfig):
    """The `trainer` group. Undeclared keys are passed to Lightning's `Trainer`."""

    model_config = ConfigDict(extra="allow")

    max_epochs: PositiveInt | Literal[-1]
    log_every_n_steps: PositiveInt
    strategy: str | ConfigNode
    compile: bool | Literal["auto"]


class StreamSettings(Section):
    """The size and number of training and validation batches."""

    batch_size: Annotated[int, Field(ge=2, le=65_536)]
    steps_per_epoch: PositiveInt | None  # None: the model's default, times the number of ranks
    validation_steps: Annotated[int, Field(ge=1, le=1_000_000)]


class JobSettings(Section):
    """The settings that training and detection share."""

    output_dir: str
    overwrite: bool
    cache_dir: str | None
    workers: Annotated[int, Field(ge=0, le=256)] | Literal["auto", "device"]
    metric: str | None
    data: DataConfig
    model: ModelConfig
    trainer: DeviceSettings
    logger: ConfigNode | None = None
    top: PositiveInt
    mask: str | None
    catalogue: str | None
    labels: str | None
    config_dirs: list[str] = Field(default_factory=list)
    typed: list[str] = Field(default_factory=list)  # the keys that the command line set

    def for_ranks(self, accelerator: str) -> ConfigNode:
        """Return a dictionary for the job's ranks, with `accelerator` fixed so that they agree."""
        return self.replace(trainer=self.trainer.replace(accelerator=accelerator)).to_dict()

    @property
    def references(self) -> dict[str, str | None]:
        """The paths of the evaluation's reference files, by setting name."""
        return {"mask": self.mask, "catalogue": self.catalogue, "labels": self.labels}


class TrainSettings(JobSettings):
    """The settings of `train.py`."""

    seed: Annotated[int, Field(ge=0, lt=2**32)]
    ckpt_path: str | None
    find_lr: bool
    checkpoint_minutes: Annotated[float, Field(ge=0)]
    background_checkpoints: bool = False
    trainer: TrainerSettings
    stream: StreamSettings
    callbacks: dict[str, ConfigNode | None] | None = None

    def with_steps_per_epoch(self, steps: int) -> Self:
        """Return a copy in which `stream.steps_per_epoch` is `steps`."""
        return self.replace(stream=self.stream.replace(steps_per_epoch=steps))

    @property
    def is_trial(self) -> bool:
        """Whether `trainer.fast_dev_run` is set."""
        return bool(self.trainer.arguments.get("fast_dev_run"))

    @property
    def is_evaluated_by_detection(self) -> bool:
        """Whether a detection follows the training, to compute its metrics."""
        return any(self.references.values()) or not is_loss_metric(self.metric)


class DetectSettings(JobSettings):
    """The settings of `detect.py`."""

    checkpoint: str | None
    reference: str | None = None
    detector: DetectorConfig
    judges_training: bool = False  # whether train.py started this detection to evaluate a model
    null_maps: str | None = None
    kind: str | None = None  # copied to detector.kind
    ranker: str | None = None
    like: list[str] | None = None
    learn: bool
    evaluate: bool | None
    report: bool

    @property
    def components(self) -> dict[str, NamedComponentConfig]:
        """The data, model and detector settings, by group."""
        return {"data": self.data, "model": self.model, "detector": self.detector}


class AcceleratorSettings(Section):
    """The only `trainer` setting that applies to a finished run."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] | None = None


class FinishedRunSettings(Section):
    """The settings shared by the commands that open a finished run."""

    run: str
    cache_dir: str | None
    labels: str | None
    trainer: AcceleratorSettings
    config_dirs: list[str]
    named_classes: dict[str, str]  # such as {"model.network._target_": "mine.Network"}


class EvaluateSettings(FinishedRunSettings):
    """The settings of `evaluate.py`."""

    logger: ConfigNode | None = None
    mask: str | None
    catalogue: str | None
    p: Annotated[float, Field(ge=0, le=1)]
    radius_arcsec: Annotated[float, Field(gt=0, le=36_000)] | None
    column: str | int | None
    report: bool
    gallery: PositiveInt
    completeness: bool
    strengths: Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=1, max_length=100)]
    repeats: Annotated[int, Field(ge=1, le=1000)] | None


class ReviewSettings(FinishedRunSettings):
    """The settings of `review.py`."""

    port: Annotated[int, Field(ge=0, le=65_535)] | None
    classes: list[str | int] | None


class ExportSettings(FinishedRunSettings):
    """The settings of `export.py`."""

    top: PositiveInt | None
    side_arcsec: Annotated[float, Field(gt=0, le=324_000)] | None


def is_loss_metric(metric: str | None) -> bool:
    """Return whether `metric` is a validation loss, which is minimised."""
    return metric is None or metric.startswith("val_")


def validate_settings[SomeSection: Section](
    settings_class: type[SomeSection], config: ConfigNode, prefix: str = ""
) -> SomeSection:
    """Validate `config` and return it as an instance of `settings_class`.

    Args:
        settings_class: The schema.
        config: The values to validate.
        prefix: The dotted key of `config`, for error messages.

    Raises:
        InputError: For the first invalid setting.
    """
    try:
        return settings_class.model_validate(config)
    except ValidationError as error:
        details = error.errors()[0]
        key, value = [prefix] if prefix else [], config
        for segment in details["loc"]:  # which may end with the name of a type
            if isinstance(value, dict) and (segment in value or details["type"] == "missing"):
                key, value = [*key, str(segment)], value.get(str(segment), {})
        name = ".".join(key)
        messages = {
            "extra_forbidden": f"There is no setting {name}. --help lists them.",
            "missing": f"{name} is not set.",
            "bool_type": f"{name}={value}: choose one of true, false.",
            "list_type": f"{name}={value}: give a list, such as {name}=[{value}].",
        }
        requirement = details["msg"].replace("Input should", "it should")
        raise InputError(
            messages.get(details["type"], f"{name}={value}: {requirement}.")
        ) from error
