"""The checkpoint format: Lightning's, plus one entry of primitives that describes the training."""

import hashlib
import pickle
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from anomaly.config.nodes import find_targets, flatten_config
from anomaly.config.resolve import build_stored_training
from anomaly.config.settings import TrainSettings
from anomaly.config.stored import PATH_KEYS, TRAINING_ONLY_KEYS, StoredSettings
from anomaly.data import SampleData
from anomaly.errors import InputError
from anomaly.io.code_digest import VERSION
from anomaly.io.files import (
    compute_file_fingerprint,
    escape_undecodable,
    relocate_paths,
    to_absolute_path,
)
from anomaly.storage.checkpoint_record import CheckpointRecord
from anomaly.storage.migrations import format2, migrate_checkpoint
from anomaly.training.checkpoint_io import BEST_CHECKPOINT, LAST_CHECKPOINT, CheckpointContent

FORMAT = 2
PREVIOUS_BEST_TEMPLATE = "best-of-{}-steps.ckpt"


@dataclass(frozen=True)
class Checkpoint:
    """A loaded checkpoint.

    Attributes:
        stored: The settings that a job inherits from it.
        data_state: The result of the data module's `trained_state`.
        weights: The model's state dict.
        epochs: The number of completed epochs.
        steps: The number of optimiser steps.
    """

    path: Path
    stored: StoredSettings
    data_state: dict[str, Any]
    weights: dict[str, torch.Tensor]
    epochs: int
    steps: int

    @cached_property
    def identity(self) -> str:
        """A digest of the weights that is independent of the path and the machine."""
        return compute_weights_digest(self.weights)


def build_checkpoint_record(settings: TrainSettings, data: SampleData) -> CheckpointContent:
    """Return the entry that each checkpoint of a training holds besides Lightning's.

    Args:
        settings: The training's resolved settings.
        data: The data module, whose trained state and image layout are recorded.

    Returns:
        A dictionary with the fields of `CheckpointRecord` under the key "anomaly".
    """
    stored = build_stored_training(settings)
    arguments = {k: v for k, v in settings.model.arguments.items() if k not in TRAINING_ONLY_KEYS}
    component_names = [name for name, value in arguments.items() if find_targets([value])]
    record = CheckpointRecord(
        format=FORMAT,
        version=VERSION,
        settings=dict(stored.sections),
        classes=dict(stored.classes),
        config_dirs=settings.config_dirs,
        output_dir=settings.output_dir,
        data_state=data.trained_state(),
        layout=asdict(data.layout),
        constructor={
            name: value for name, value in arguments.items() if name not in component_names
        },
        own_parts=[
            p for p in component_names if any(k.startswith(f"model.{p}.") for k in stored.classes)
        ],
    )
    return {"anomaly": dict(record)}


def load_checkpoint(location: str | Path | None, setting: str = "checkpoint") -> Checkpoint | None:
    """Load the checkpoint at `location`, or return None if `location` is empty.

    Args:
        location: A `.ckpt` file or a training's output directory.
        setting: The setting to name in errors. From a directory, `ckpt_path` selects the last
            checkpoint, and any other the best.

    Raises:
        InputError: If the file is missing, damaged, unsafe or of a newer format.
    """
    if not location:
        return None
    path = to_absolute_path(location)
    name = Path(LAST_CHECKPOINT if setting == "ckpt_path" else BEST_CHECKPOINT)
    file = next(
        (candidate for candidate in (path, path / name, path / name.name) if candidate.is_file()),
        None,
    )
    if file is None:
        raise InputError(
            f"{setting}={location} holds no checkpoint. Give a directory that train.py "
            "wrote, or a .ckpt file."
        )
    return _load_cached(file, compute_file_fingerprint(file))


def read_checkpoint_content(path: Path, *, mmap: bool = False) -> CheckpointContent:
    """Return all entries of the file at `path`, migrated to the current format.

    Args:
        path: A `.ckpt` file.
        mmap: Whether to memory-map the tensors. Ignored if `path` is not valid UTF-8.

    Raises:
        InputError: If the file is damaged, unsafe or of a newer format.
    """
    try:
        mmap = mmap and escape_undecodable(str(path)) == str(path)  # torch maps only UTF-8 paths
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        if content["anomaly"]["format"] > FORMAT:
            raise InputError(f"{path} was written by a newer release. Upgrade anomaly.")
        return migrate_checkpoint(dict(content), path)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds more than tensors and primitives, so it could run code. "
            "Use a checkpoint that train.py wrote."
        ) from error
    except (
        RuntimeError,
        OSError,
        EOFError,
        KeyError,
        TypeError,
        IndexError,
        AttributeError,
    ) as error:
        raise _create_invalid_checkpoint_error(path) from error


def compute_weights_digest(weights: Mapping[str, torch.Tensor]) -> str:
    """Return a digest of the names and bytes of `weights`."""
    hasher = hashlib.sha256()
    for name, tensor in weights.items():
        hasher.update(name.encode())
        hasher.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:20]


@lru_cache(maxsize=1)  # the jobs of a sweep share one
def _load_cached(path: Path, _fingerprint: object) -> Checkpoint:
    content = read_checkpoint_content(path, mmap=True)
    try:
        record = CheckpointRecord.model_validate(content["anomaly"])
        data = relocate_paths(
            record.settings["data"], PATH_KEYS, record.output_dir, path.parent.parent
        )
        stored = StoredSettings(
            "The checkpoint",
            record.settings | {"data": data, "model": record.settings["model"]},
            record.classes,
            record.config_dirs,
            frozenset(key.rpartition(".")[2] for key in flatten_config(record.data_state)),
            resumable="optimizer_states" in content,
            legacy_data_arguments=format2.get_legacy_data_arguments(data),
        )
        epochs = content["loops"]["fit_loop"]["epoch_progress"]["total"]["processed"]
        return Checkpoint(
            path, stored, record.data_state, content["state_dict"], epochs, content["global_step"]
        )
    except (KeyError, TypeError, ValidationError) as error:
        raise _create_invalid_checkpoint_error(path) from error


def _create_invalid_checkpoint_error(path: Path) -> InputError:
    return InputError(
        f"{path} is truncated or not a checkpoint of this program. Use one that train.py wrote."
    )
