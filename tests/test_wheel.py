"""The installed package, in a clean environment outside the checkout."""

import os
import subprocess
import sys

import pandas as pd
import pytest
from uv import find_uv_bin

from tests.conftest import ROOT

pytestmark = pytest.mark.wheel


def run_process(*arguments, cwd):
    excluded = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"
    environment = {name: value for name, value in os.environ.items() if name not in excluded}
    subprocess.run(list(map(str, arguments)), cwd=cwd, env=environment, check=True)


def list_package_files(environment_directory):
    (package,) = environment_directory.glob("lib/*/site-packages/anomaly")
    paths = (path for path in package.rglob("*.*") if "__pycache__" not in path.parts)
    return {path.relative_to(package).as_posix() for path in paths}


def test_wheel_and_git_url_install_the_same_files_and_run_detections(tmp_path):
    uv, environment, working_directory = find_uv_bin(), tmp_path / "venv", tmp_path / "work"
    working_directory.mkdir()

    def run_command(name, *arguments):
        run_process(environment / f"bin/anomaly-{name}", *arguments, cwd=working_directory)

    def install_package(*arguments):
        options = "--quiet", "--python", environment, "--constraint", ROOT / "constraints.txt"
        run_process(uv, "pip", "install", *options, *arguments, cwd=tmp_path)

    python = "--quiet", "--python", sys.executable
    run_process(uv, "build", *python, "--wheel", "--out-dir", tmp_path, ROOT, cwd=tmp_path)
    run_process(uv, "venv", *python, environment, cwd=tmp_path)
    install_package(*tmp_path.glob("*.whl"))

    run_command("train", "data.nside=64", "trainer.max_epochs=1", "output_dir=model")
    run_command("detect", "checkpoint=model", "output_dir=sky")
    run_command("detect", "data=hst_demo", "data.side_px=2000", "output_dir=hst")
    for track in ("sky", "hst"):
        run_command("evaluate", f"run={track}")
        assert len(pd.read_csv(working_directory / track / "candidates.csv")) > 10
        assert (working_directory / track / "report.html").stat().st_size > 100_000
    run_command("review", "--help")
    run_command("cache")
    wheel_files = list_package_files(environment)
    assert "review/static/index.html" in wheel_files

    install_package("--reinstall-package", "anomaly", f"git+{ROOT.as_uri()}")
    assert list_package_files(environment) == wheel_files
    run_command("detect", "checkpoint=model", "output_dir=git")
    tables = (pd.read_csv(working_directory / name / "candidates.csv") for name in ("git", "sky"))
    pd.testing.assert_frame_equal(*tables)
