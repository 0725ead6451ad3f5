"""Reading of the CSV logs of the training behind a run."""

from pathlib import Path

import pandas as pd

from anomaly.pipeline.run import Run
from anomaly.storage.run_record import read_record
from anomaly.training.progress import format_collapse_warning


def get_training_warning(run: Run) -> str | None:
    """Return the collapse warning for the best epoch, or None if the model trained normally."""
    log = read_training_log(run)
    if "val/unexplained" not in log:
        return None
    return format_collapse_warning(log.sort_values("val/loss")["val/unexplained"].iloc[0])


def read_training_log(run: Run) -> pd.DataFrame:
    """Join the logs of a training and its resumptions. A repeated step keeps its last values."""
    if (directory := run.training_directory) is None:
        return pd.DataFrame()
    files = sorted(directory.glob("logs/version_*/metrics.csv"), key=_parse_log_version)
    record = read_record(directory) if files else None
    files = [f for f in files if _parse_log_version(f) >= (record.first_log if record else 0)]
    logs = [pd.read_csv(file, on_bad_lines="skip") for file in files if file.stat().st_size]
    log = pd.concat(logs) if logs else pd.DataFrame()
    return log.groupby("step", as_index=False).last() if len(log) else log


def _parse_log_version(file: Path) -> int:
    version = file.parent.name.removeprefix("version_")
    return int(version) if version.isdigit() else -1
