"""Settings stay text in the batch script that submitit writes."""

import os

import pytest

from tests.support.commands import TINY_OVERRIDES, run_command


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Submit a training to an `sbatch` that saves its script as script.sh and then fails."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").mkdir()
    for name in ("sbatch", "srun"):
        (path := tmp_path / "bin" / name).write_text(
            f'#!/bin/sh\ncp "$1" {tmp_path}/script.sh\necho "sbatch: error: saved" >&2\nexit 1\n'
        )
        path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return lambda *overrides: run_command(
        "train", "-m", "hydra/launcher=slurm", *TINY_OVERRIDES, *overrides
    )


@pytest.mark.parametrize(
    ("override", "setting"),
    [
        ("output_dir='run\necho x'", "output_dir"),
        ("output_dir='run%j'", "output_dir"),
        ("hydra.launcher.comment='a\necho x'", "hydra.launcher.comment"),
        ("hydra.job.name='a\recho x'", "hydra.launcher.name"),
        ("+hydra.launcher.additional_parameters.mail_user='a\necho x'", "mail_user"),
    ],
)
def test_line_break_is_rejected_before_any_file_is_written(override, setting, submit, tmp_path):
    message = submit(override)
    assert setting in message and "\n" not in message
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


def test_shell_syntax_in_output_dir_stays_quoted(submit, tmp_path):
    assert "saved" in submit("output_dir='a b; $(echo x)'")
    lines = (tmp_path / "script.sh").read_text().splitlines()
    assert [line.split()[0] for line in lines if line and line[0] != "#"] == ["export"] * 2 + [
        "srun"
    ]
    assert f"'{tmp_path}/a b; $(echo x)/" in lines[-1]
