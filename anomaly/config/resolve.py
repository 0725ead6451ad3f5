"""Resolution of a request, and of any checkpoint's settings, into one job's typed settings."""

import os
from collections.abc import Iterable
from dataclasses import replace

from anomaly.config.components import (
    resolve_data_config,
    resolve_detector_config,
    resolve_model_config,
)
from anomaly.config.members import load_component_config
from anomaly.config.nodes import (
    TARGET,
    ConfigNode,
    apply_trusted_targets,
    flatten_config,
    merge_configs,
    unflatten_config,
)
from anomaly.config.overrides import to_absolute_string
from anomaly.config.request import Request, compose_request
from anomaly.config.settings import (
    DETECTION_SUBDIRECTORY,
    DetectSettings,
    DeviceSettings,
    EvaluateSettings,
    ExportSettings,
    JobSettings,
    ReviewSettings,
    TrainingDefaults,
    TrainSettings,
    validate_settings,
)
from anomaly.config.stored import (
    COMPONENT_TYPES,
    TRAINING_ONLY_KEYS,
    StoredSettings,
    get_recorded_classes,
    to_stored_section,
)
from anomaly.errors import InputError

_TOP_LEVEL_PATH_KEYS = (
    *("output_dir", "cache_dir", "checkpoint", "reference", "ckpt_path", "run"),
    *("mask", "catalogue", "labels", "null_maps", "ranker"),
)
# A training inherits these from `ckpt_path`, in addition to the data and model settings.
_RESUMED_KEYS = (
    *("seed", "stream.batch_size", "stream.steps_per_epoch", "stream.validation_steps"),
    *("trainer.max_epochs", "trainer.accumulate_grad_batches", "trainer.check_val_every_n_epoch"),
    *("trainer.gradient_clip_val", "trainer.gradient_clip_algorithm", "trainer.val_check_interval"),
    *("trainer.limit_train_batches", "trainer.limit_val_batches"),
)
_STEP_AND_TIME_LIMITS = {"max_steps", "max_time"}


def resolve_training(request: Request, resumed: StoredSettings | None = None) -> TrainSettings:
    """Resolve and validate the settings of a training.

    Args:
        request: The composed config of `train.py`.
        resumed: The settings of the checkpoint that `ckpt_path` names.

    Raises:
        InputError: If a setting is invalid or conflicts with `resumed`.
    """
    config = _resolve_data_and_model(request, resumed)
    if resumed:
        stored = flatten_config(resumed.sections.get("training", {}))
        keys = [
            k
            for k in _RESUMED_KEYS
            if stored.get(k) not in (None, -1) and k not in request.overridden_keys
        ]
        if config["trainer"].keys() & _STEP_AND_TIME_LIMITS or config["trainer"]["max_epochs"]:
            keys = [key for key in keys if key != "trainer.max_epochs"]  # an experiment may extend
        if config["find_lr"] and resumed.resumable:
            raise InputError("find_lr=true: a resumed training keeps its rate. Use best.ckpt.")
        config = merge_configs(config, unflatten_config({key: stored[key] for key in keys}))
    model, trainer, stream = config["model"], config["trainer"], config["stream"]
    training_defaults = validate_settings(
        TrainingDefaults, model.get("training", {}), "model.training"
    )
    if config["find_lr"] is None and resumed:
        config["find_lr"] = False
    elif config["find_lr"] is None:
        default_lr = load_component_config("model", model, request.config_dirs).get("lr")
        has_custom_lr = (
            request.overridden_keys & {"model.lr", "model.optimizer.lr"}
            or model.get("lr") != default_lr
        )
        config["find_lr"] = training_defaults.find_lr and not has_custom_lr
    overridden = {key.removeprefix("trainer.") for key in request.overridden_keys}
    if trainer["max_epochs"] is None or (
        overridden & _STEP_AND_TIME_LIMITS and "max_epochs" not in overridden
    ):
        is_limited = any(trainer.get(key) not in (None, -1) for key in _STEP_AND_TIME_LIMITS)
        trainer["max_epochs"] = -1 if is_limited else training_defaults.max_epochs
    if stream["batch_size"] is None:
        stream["batch_size"] = training_defaults.batch_size
    config.pop("detector")  # `build_detection_request` reads it
    settings = validate_settings(
        TrainSettings, _drop_other_stage_keys(DetectSettings, TrainSettings, config)
    )
    for key in ("detector", "top") if not settings.is_evaluated_by_detection else ():
        if request.is_overridden(key):
            raise InputError(f"A training reads {key} only if metric= names a detection metric.")
    return settings


def resolve_detection(request: Request, trained: StoredSettings | None = None) -> DetectSettings:
    """Resolve and validate the settings of a detection.

    Args:
        request: The composed config of `detect.py`.
        trained: The settings of the checkpoint, or of the run that `ranker` names.

    Raises:
        InputError: If a setting is invalid or conflicts with `trained`.
    """
    for key in _select_training_only_keys(request.overridden_keys):
        raise InputError(f"{key} is read only in training. Remove it.")
    config = _resolve_data_and_model(request, trained)
    config["detector"] = resolve_detector_config(
        request, config["model"].get("default_detector", "neighbor"), trained
    )
    if (kind := config.get("kind")) is not None:
        if "kind" not in config["detector"]:
            raise InputError(f"kind={kind} needs galaxies and detector=peculiarity. Remove it.")
        config["detector"]["kind"] = kind
    config["trainer"] = {
        key: value
        for key, value in config["trainer"].items()
        if key in DeviceSettings.model_fields or request.is_overridden(f"trainer.{key}")
    }
    config["like"] = _resolve_examples(config["like"])
    settings = validate_settings(
        DetectSettings, _drop_other_stage_keys(TrainSettings, DetectSettings, config)
    )
    if settings.like and settings.ranker:
        raise InputError("like= and ranker= both set the order. Give one of them.")
    if settings.learn and not settings.labels:
        raise InputError("learn=true has nothing to learn from. Add labels=answers.csv.")
    return settings


def resolve_evaluation(request: Request) -> EvaluateSettings:
    """Resolve and validate the settings of `evaluate.py`."""
    return validate_settings(EvaluateSettings, _resolve_finished_run_config(request))


def resolve_export(request: Request) -> ExportSettings:
    """Resolve and validate the settings of `export.py`."""
    return validate_settings(ExportSettings, _resolve_finished_run_config(request))


def resolve_review(request: Request) -> ReviewSettings:
    """Resolve and validate the settings of `review.py`."""
    return validate_settings(ReviewSettings, _resolve_finished_run_config(request))


def build_stored_training(settings: TrainSettings) -> StoredSettings:
    """Return `settings` in the form that a checkpoint stores."""
    flat, components = (
        flatten_config(settings.to_dict()),
        {"data": settings.data, "model": settings.model},
    )
    optimisation = apply_trusted_targets(
        {}, settings.model.model_dump(include=set(TRAINING_ONLY_KEYS))
    )
    sections = {
        "data": to_stored_section(settings.data),
        "model": to_stored_section(settings.model) | optimisation,
        "training": unflatten_config({key: flat[key] for key in _RESUMED_KEYS if key in flat}),
    }
    classes = get_recorded_classes(components, settings.config_dirs)
    return StoredSettings("The checkpoint", sections, classes, settings.config_dirs)


def build_detection_request(training: Request) -> Request:
    """Return the request for the detection that evaluates `training`, on the same data.

    Its output goes to a subdirectory of the training's `output_dir`.
    """
    shared_keys = {*JobSettings.model_fields, "detector", "presets"}
    config = compose_request("detect", []).config | {
        k: v for k, v in training.config.items() if k in shared_keys
    }
    device_keys = {f"trainer.{key}" for key in DeviceSettings.model_fields}
    training_directory = to_absolute_string(training.config["output_dir"])
    config |= {
        "checkpoint": training_directory,
        "output_dir": f"{training_directory}/{DETECTION_SUBDIRECTORY}",
    }
    config |= {"evaluate": True, "judges_training": True}
    overridden = frozenset(
        key for key in training.overridden_keys if key.partition(".")[0] in shared_keys
    )
    overridden -= {key for key in overridden if key.startswith("trainer.")} - device_keys
    overridden -= set(_select_training_only_keys(overridden))
    return replace(training, stage="detect", config=config, overridden_keys=overridden)


def _resolve_examples(like: object) -> list[str] | None:
    """Return `like` as a list. Existing paths are made absolute; other names are sample ids."""
    names = [str(name) for name in (like if isinstance(like, list) else [like])]
    if like is None or like == []:
        return None
    if not all(names):
        raise InputError("like holds an empty name. Give ids or image files.")
    paths = map(to_absolute_string, names)
    # Unlike `Path.exists` before Python 3.14, this accepts an id that is too long for a file name.
    return [
        path if os.path.exists(path) else name  # noqa: PTH110
        for name, path in zip(names, paths, strict=True)
    ]


def _select_training_only_keys(keys: Iterable[str]) -> list[str]:
    return [
        key for key in keys if key.startswith("model.") and key.split(".")[1] in TRAINING_ONLY_KEYS
    ]


def _resolve_data_and_model(request: Request, trained: StoredSettings | None) -> ConfigNode:
    data = resolve_data_config(request, trained)
    default_model = data.get("default_model", {}).get(request.stage, "auto")
    model = resolve_model_config(request, trained, default_model)
    for key in model.get("unread_data_keys", ()):
        if data.get(key) and f"data.{key}" in request.overridden_keys:
            remedy = "train with" if trained else "add"
            raise InputError(
                f"model={model['name']} does not read data.{key}. "
                f"Remove it, or {remedy} model=matched."
            )
    # With a checkpoint, the stored settings hold the preferences as they were in training.
    for key, value in ({} if trained else model.get("prefers", {})).items():
        if key in data and data[key] is None and f"data.{key}" not in request.overridden_keys:
            data[key] = value
    config = _resolve_paths(request) | {"data": data, "model": model}
    config.pop("presets", None)
    return config | {"typed": sorted(request.overridden_keys)}


def _resolve_paths(request: Request) -> ConfigNode:
    config = merge_configs(request.config, {"config_dirs": list(request.config_dirs)})
    return config | {
        key: to_absolute_string(config[key]) for key in _TOP_LEVEL_PATH_KEYS if config.get(key)
    }


def _drop_other_stage_keys(
    other_stage: type[JobSettings], current_stage: type[JobSettings], config: ConfigNode
) -> ConfigNode:
    """Drop the keys that an experiment set for `other_stage` only. Overrides are kept."""
    overridden = {key.partition(".")[0] for key in config["typed"]}
    dropped_keys = other_stage.model_fields.keys() - current_stage.model_fields.keys() - overridden
    return {key: value for key, value in config.items() if key not in dropped_keys}


def _resolve_finished_run_config(request: Request) -> ConfigNode:
    config = _resolve_paths(request)
    if not config["run"]:
        raise InputError("run is not set. Give an output_dir of detect.py: run=runs/sky.")
    named_classes = flatten_config(
        {group: config.pop(group) for group in COMPONENT_TYPES if group in config}
    )
    for key in named_classes:
        if not key.endswith(TARGET):
            raise InputError(f"{key} is fixed by the run. Run detect.py again to change it.")
    return config | {"named_classes": named_classes}
