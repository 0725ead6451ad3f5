"""Automatic compilation, background checkpoints and loader workers."""

import errno
import subprocess
import sys
import time
from functools import partial

import pandas as pd
import pytest
import torch

import anomaly
from anomaly.stages import train as training_stage
from anomaly.training.checkpoint_io import RecordingCheckpointIO
from tests.conftest import ROOT
from tests.support.commands import (
    TINY_OVERRIDES,
    assert_same_training,
    read_logged_metrics,
    run_command,
)
from tests.support.training_probe import PROBE_OVERRIDE


class SlowBackgroundIO(RecordingCheckpointIO):
    """Finishes each write several training steps late."""

    def __init__(self, *args, error=None, **options):
        super().__init__(*args, **options)
        self.error = error

    def _write(self, *args):
        time.sleep(0.05)
        if self.error:
            raise self.error
        super()._write(*args)


def test_background_checkpoints_resume_exactly(model, tmp_path, monkeypatch):
    monkeypatch.setattr(training_stage, "RecordingCheckpointIO", SlowBackgroundIO)
    monkeypatch.setenv("PROBE_STOP", "raise:8,raise:13")
    overrides = (
        *TINY_OVERRIDES,
        PROBE_OVERRIDE,
        "background_checkpoints=true",
        f"output_dir={tmp_path}",
    )
    for _ in range(2):
        with pytest.raises(RuntimeError, match="probe"):
            anomaly.train(*overrides)
    assert_same_training(anomaly.train(*overrides), model)
    actual, expected = (
        read_logged_metrics(run).reset_index(drop=True) for run in (tmp_path, model)
    )
    pd.testing.assert_frame_equal(actual, expected, check_like=True)


def test_failed_background_write_fails_the_training(tmp_path, monkeypatch):
    disk_full = OSError(errno.ENOSPC, "No space left on device")
    failing_io = partial(SlowBackgroundIO, error=disk_full)
    monkeypatch.setattr(training_stage, "RecordingCheckpointIO", failing_io)
    assert "space" in run_command(
        "train",
        *TINY_OVERRIDES,
        "trainer.max_epochs=1",
        "background_checkpoints=true",
        f"output_dir={tmp_path}",
    )


def test_failed_compilation_trains_uncompiled(model, tmp_path, monkeypatch, capfd):
    def fail_to_compile(graph, inputs):
        raise RuntimeError("no C compiler")

    compile_function = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, mode: compile_function(function, backend=fail_to_compile)
    )
    assert (
        run_command("train", *TINY_OVERRIDES, "trainer.compile=true", f"output_dir={tmp_path}")
        is None
    )
    assert "".join(capfd.readouterr()).count("torch.compile failed") == 1
    assert_same_training(tmp_path, model)


@pytest.mark.science
def test_script_without_main_guard_runs_once_with_workers(tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "import anomaly\n"
        "print('script started')\n"
        f"model = anomaly.train(*{TINY_OVERRIDES!r}, workers=1, output_dir='model')\n"
        "anomaly.detect(checkpoint=model, workers=1, output_dir='run')\n"
    )
    output = subprocess.check_output([sys.executable, script_path], cwd=tmp_path, timeout=900)
    assert output.count(b"script started") == 1
    assert (tmp_path / "run/candidates.csv").is_file()
