"""A row of `CURRENT_CLASS_PATHS` is all that stored data needs when a class moves."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from hydra.utils import get_class

from anomaly.io.code_digest import VERSION
from anomaly.storage.checkpoint import load_checkpoint, read_checkpoint_content
from anomaly.storage.migrations import class_paths
from anomaly.storage.migrations.class_paths import CURRENT_CLASS_PATHS, migrate_class_paths
from tests.formats.test_format_1 import load_weights, read_files
from tests.formats.test_format_2 import SCHEDULE, TRAININGS
from tests.support.commands import run_command


def test_every_current_path_is_importable_and_is_not_migrated_again():
    configs = [{"_target_": path} for path in CURRENT_CLASS_PATHS.values()]
    assert all(map(get_class, CURRENT_CLASS_PATHS.values()))
    assert migrate_class_paths(configs) == configs


def test_every_class_in_the_configs_has_a_row():
    text = "".join(path.read_text() for path in Path(__file__).parents[2].glob("conf/*/*.yaml"))
    paths = set(re.findall(r"_target_: (anomaly\.[\w.]+)", text))
    assert paths
    assert paths <= set(CURRENT_CLASS_PATHS.values())


@pytest.fixture
def renamed_project(tmp_path, monkeypatch):
    """Unpack the format 2 project as if each stored class name had ended in "Old"."""
    shutil.unpack_archive(Path(__file__).with_name("format-2.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    table = {f"{released}Old": current for released, current in CURRENT_CLASS_PATHS.items()}
    monkeypatch.setattr(class_paths, "CURRENT_CLASS_PATHS", table)
    for path in tmp_path.glob("runs/cyclic*/run.json"):
        path.write_text(re.sub(r'"(anomaly\.[\w.]+)"', r'"\1Old"', path.read_text()))


@pytest.mark.slow
def test_finished_training_is_kept_and_stopped_training_resumes(renamed_project, monkeypatch):
    load = torch.load

    def load_renamed(*args, **kwargs):
        content = load(*args, **kwargs)
        classes, states = content["anomaly"]["classes"], content.get("callbacks", {})
        if content["anomaly"]["version"] != VERSION:
            classes |= {key: f"{path}Old" for key, path in classes.items() if "anomaly." in path}
            for name in [name for name in states if not name.startswith("EarlyStopping")]:
                states[f"{name}Old"] = states.pop(name)
        return content

    monkeypatch.setattr(torch, "load", load_renamed)
    stopped_path = Path("runs/cyclic_stopped/checkpoints/last.ckpt")
    assert "Old" in str(list(torch.load(stopped_path)["callbacks"]))
    assert "Old" not in str(list(read_checkpoint_content(stopped_path)["callbacks"]))
    assert "Old" not in str(load_checkpoint(stopped_path).stored.classes)

    overrides = f"{TRAININGS['cyclic']} {SCHEDULE}".split()
    files_before = read_files("runs/cyclic")
    assert run_command("train", *overrides, "output_dir=runs/cyclic") is None
    assert read_files("runs/cyclic") == files_before
    assert run_command("train", *overrides, "output_dir=runs/cyclic_stopped") is None
    torch.testing.assert_close(
        load_weights("cyclic_stopped"), load_weights("cyclic"), rtol=1e-3, atol=1e-3
    )
