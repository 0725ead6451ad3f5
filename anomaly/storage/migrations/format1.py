"""Migration of the checkpoints and runs of format 1 (release 0.1.0)."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anomaly.config.nodes import TARGET, ConfigNode
from anomaly.config.settings import DetectSettings, DeviceSettings, TrainSettings
from anomaly.io.files import RUN_RECORD_FILE

if TYPE_CHECKING:
    import torch

_CYCLIC_SCHEDULER = "anomaly.models.schedulers.TriangularCycle"
_FIGURE_SIGNATURE = b"anomaly report"  # in the header of each figure
_TRAINING_FILES = ("checkpoints/best.ckpt", "checkpoints/last.ckpt")
_DETECTION_FILES = ("scores.fits", "candidates.csv", "score_map.fits")


def upgrade_record(record: ConfigNode) -> ConfigNode:
    """Drop the unused settings of a `run.json`, and move its schedule from callbacks to model."""
    is_training = record["stage"] == "train"
    fields = (TrainSettings if is_training else DetectSettings).model_fields
    settings = {key: value for key, value in record["settings"].items() if key in fields}
    classes = {}
    if is_training:
        callbacks = settings["callbacks"] = dict(settings.get("callbacks") or {})
        schedule, cycle = callbacks.pop("schedule", None), callbacks.pop("cycle", None)
        if callbacks.get("early_stopping"):  # equivalent, since every epoch is validated
            callbacks["early_stopping"]["check_on_train_epoch_end"] = False
        scheduler = {k: v for k, v in (cycle or schedule or {}).items() if k != TARGET}
        defaults = {"patience": 2, "period_steps": 400, "low_share": 0.1}
        scheduler = {k: v for k, v in scheduler.items() if v != defaults.get(k)}
        settings["model"] |= {"scheduler": scheduler if cycle or schedule else None}
        classes = {f"model.scheduler.{TARGET}": _CYCLIC_SCHEDULER} if cycle else {}
    else:
        settings["learn"] = bool(settings["learn"] and settings["labels"])
        trainer = settings["trainer"].items()
        settings["trainer"] = {k: v for k, v in trainer if k in DeviceSettings.model_fields}
    precision = settings["trainer"]["precision"]
    return record | {"settings": settings, "classes": classes, "asked_precision": precision}


def add_legacy_reader(data: ConfigNode) -> ConfigNode:
    """Select the format 1 galaxy reader, since the current one finds other samples in a file."""
    is_galaxy_data = data.keys() >= {"clean", "bin_to"}
    return data | {"reader": 1} if is_galaxy_data else data


def upgrade_checkpoint(content: ConfigNode, path: Path) -> ConfigNode:
    """Add the stream and schedule settings, which format 1 stored only in the run's `run.json`."""
    record = content["anomaly"] | {
        "classes": {},
        "config_dirs": [],
        "output_dir": str(path.parent.parent),
    }
    with suppress(OSError, ValueError, KeyError):
        run = upgrade_record(
            json.loads((path.parent.parent / RUN_RECORD_FILE).read_text(encoding="utf-8"))
        )
        settings = run["settings"]
        training = {key: settings[key] for key in ("seed", "stream", "trainer")}
        model = record["settings"]["model"] | {"scheduler": settings["model"]["scheduler"]}
        record |= {"classes": run["classes"], "output_dir": settings["output_dir"]}
        record["settings"] = record["settings"] | {"training": training, "model": model}
    states = content.get("callbacks", {})
    if plateau := states.pop("HalveOnPlateau", None):
        content["lr_schedulers"] = [{"best": plateau["best"], "num_bad_epochs": plateau["waited"]}]
    if cycle := states.pop("TriangularCycle", None):
        scheduler_state = {"base_lrs": [cycle["highest"]], "last_epoch": content["global_step"]}
        content["lr_schedulers"] = [scheduler_state]
    return content | {"anomaly": record}


def matches_identity(weights: Mapping[str, "torch.Tensor"], identity: str | None) -> bool:
    """Return whether `identity` is the format 1 digest of `weights`.

    That digest hashed floating-point sums, which depend on the thread count, so each is tried.
    """
    import torch

    doubles, initial_thread_count = (
        [tensor.double() for tensor in weights.values()],
        torch.get_num_threads(),
    )
    try:
        for thread_count in dict.fromkeys(
            [initial_thread_count, *(2**n for n in range(9)), *range(1, 129)]
        ):
            torch.set_num_threads(thread_count)
            text = json.dumps([1, [[float(tensor.sum()) for tensor in doubles]]])
            if hashlib.sha256(text.encode()).hexdigest()[:20] == identity:
                return True
    finally:
        torch.set_num_threads(initial_thread_count)
    return False


def list_run_files(directory: Path, stage: str) -> dict[str, list[str]]:
    """Return, by manifest group, the files that a run of `stage` wrote. They may be edited."""
    if stage == "train":
        logs = [
            *directory.glob("logs/version_*/metrics.csv"),
            *directory.glob("logs/version_*/hparams.yaml"),
        ]
        groups = {
            "training": [*_TRAINING_FILES],
            "logs": ["lr_finder.csv", *_to_relative_names(directory, logs)],
        }
    else:
        metrics: Any = {}
        with suppress(OSError, ValueError):
            metrics = json.loads((directory / "metrics.json").read_text(encoding="utf-8"))
        figures = [
            p for p in directory.glob("figures/*.png") if _FIGURE_SIGNATURE in p.read_bytes()[:200]
        ]
        sections = {"headline": "metrics.json", "catalogue": "matches.csv"}
        sections |= {"completeness": "completeness.csv"}
        evaluation = [name for section, name in sections.items() if section in metrics]
        evaluation += ["report.html", *_to_relative_names(directory, figures)] if figures else []
        groups = {"detection": [*_DETECTION_FILES], "evaluation": evaluation}
    return {
        group: [n for n in names if (directory / n).is_file()] for group, names in groups.items()
    }


def _to_relative_names(directory: Path, paths: list[Path]) -> list[str]:
    return [str(path.relative_to(directory)) for path in paths]
