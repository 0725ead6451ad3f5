"""Checks that a checkpoint, reference, ranker or example applies to the searched data."""

import logging
import shlex
from collections.abc import Collection
from pathlib import Path

from anomaly.errors import InputError
from anomaly.io.files import to_absolute_path
from anomaly.storage.run_record import read_record

log = logging.getLogger(__name__)


def validate_domains(setting: str, known: Collection[str], actual: Collection[str]) -> None:
    """Reject data whose features are not comparable with those that `setting` provides.

    Args:
        setting: The override to name in the error, such as `reference=runs/field`.
        known: The `SampleData.domains` behind `setting`. Empty if they were not recorded.
        actual: The `SampleData.domains` of the searched data.

    Raises:
        InputError: If `actual` has a domain that `known` lacks.
    """
    if known and (unknown := sorted(set(actual) - set(known))):
        raise InputError(
            f"{setting} is based on {' and '.join(sorted(known))}, but the searched data holds "
            f"{' and '.join(unknown)}, whose features are not comparable. "
            f"Give {setting.partition('=')[0]}= data of the same type, or omit it. "
            "If the type of galaxy images was misjudged, set data.pixel_type."
        )


def validate_training_finished(location: str | Path, checkpoint_path: Path) -> None:
    """Reject the directory of an unfinished training, and warn if one of its files is named.

    Args:
        location: The directory or file that the user named.
        checkpoint_path: The checkpoint file that `location` resolves to.

    Raises:
        InputError: If `location` is a directory and its training is unfinished.
    """
    directory = checkpoint_path.parent.parent
    record = read_record(directory) if checkpoint_path.parent.name == "checkpoints" else None
    if record is None or record.stage != "train" or record.finished:
        return
    problem = f"The training in {directory} is unfinished: it is running, or was interrupted."
    if to_absolute_path(location).is_dir():
        override = shlex.quote(f"checkpoint={checkpoint_path}")
        raise InputError(
            f"{problem} Repeat its train.py command to finish it, "
            f"or give {override} to use the current weights."
        )
    log.warning("%s", problem)
