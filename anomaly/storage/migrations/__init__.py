"""Migration of stored checkpoints and run records to the current format, in memory."""

from pathlib import Path
from typing import Any

from anomaly.storage.migrations import format1, format2
from anomaly.storage.migrations.class_paths import migrate_callback_states, migrate_class_paths


def migrate_run_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `run.json` with current settings and class paths.

    Its `format` is unchanged, since it tells which input digests the record has.
    """
    if record["format"] == 1:
        record = format1.upgrade_record(record)
    settings = format2.migrate_settings(record["settings"])
    return record | migrate_class_paths({"settings": settings, "classes": record["classes"]})


def migrate_checkpoint(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the content of the checkpoint at `path` with a current record and class paths."""
    if content["anomaly"]["format"] == 1:
        content = format1.upgrade_checkpoint(content, path)
    record = content["anomaly"]
    migrated = {"anomaly": record | {"classes": migrate_class_paths(record["classes"])}}
    if "callbacks" in content:
        migrated["callbacks"] = migrate_callback_states(content["callbacks"])
    return content | migrated
