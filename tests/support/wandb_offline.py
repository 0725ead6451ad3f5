"""A reader for the run files that the W&B client writes in offline mode."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK_BYTES, HEADER_BYTES = 32768, 7


@dataclass
class OfflineRun:
    files: Path
    id: str = ""
    project: str = ""
    resume: bool = False
    group: str = ""
    job_type: str = ""
    exit_code: int | None = None
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    artifacts: dict = field(default_factory=dict)  # file names, by artifact type

    def table(self, key):
        path = next(row[f"{key}.path"] for row in self.history if f"{key}.path" in row)
        return json.loads((self.files / path).read_text())


def read_offline_runs(directory):
    """Return one `OfflineRun` per attempt under `directory`, oldest first."""
    paths = directory.glob("**/wandb/offline-run-*/run-*.wandb")
    return [_read_run(path) for path in sorted(paths)]


def _read_run(path):
    run = OfflineRun(path.parent / "files")
    for record in _parse_records(path.read_bytes()):
        match record.WhichOneof("record_type"):
            case "run":
                run.id, run.group = record.run.run_id, record.run.run_group
                run.project, run.resume = record.run.project, record.run.resume
                run.job_type, run.config = (
                    record.run.job_type,
                    _parse_items(record.run.config.update),
                )
            case "history":
                run.history.append(_parse_items(record.history.item))
            case "summary":
                run.summary |= _parse_items(record.summary.update)
            case "artifact":
                names = [entry.path for entry in record.artifact.manifest.contents]
                run.artifacts[record.artifact.type] = names
            case "exit":
                run.exit_code = record.exit.exit_code
    return run


def _parse_records(content):
    """Parse LevelDB's log format, in which records are split into fragments at block boundaries."""
    offset, payload = HEADER_BYTES, b""
    while offset + HEADER_BYTES <= len(content):
        if 0 < -offset % BLOCK_BYTES < HEADER_BYTES:
            offset += -offset % BLOCK_BYTES
            continue
        _, size, fragment_type = struct.unpack_from("<IHB", content, offset)
        payload += content[offset + HEADER_BYTES : offset + HEADER_BYTES + size]
        offset += HEADER_BYTES + size
        if fragment_type in (1, 4) and offset <= len(content):
            yield Record.FromString(payload)
            payload = b""


def _parse_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
