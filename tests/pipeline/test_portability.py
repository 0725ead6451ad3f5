"""Runs are reproducible across thread counts, devices, start methods and path encodings."""

import json
import os
import shutil

import pytest
import torch

import anomaly
from anomaly.config.trainer import choose_devices
from anomaly.distributed import devices
from anomaly.errors import InputError
from anomaly.io.code_digest import VERSION
from anomaly.parallel import prefetch_items
from anomaly.pipeline.run import Run
from anomaly.storage.checkpoint import compute_weights_digest
from tests.support.commands import assert_same_training, run_command
from tests.support.jobs import TINY_MODEL
from tests.support.settings import resolve_training_overrides


def test_weights_digest_is_independent_of_thread_count():
    weights, threads, digests = {"w": torch.randn(1_000_000)}, torch.get_num_threads(), set()
    for count in (1, 2, 4, threads):
        torch.set_num_threads(count)
        digests.add(compute_weights_digest(weights))
    assert len(digests) == 1
    assert compute_weights_digest({"w": weights["w"].flip(0)}) not in digests


def test_run_keeps_its_precision(checkpoint, tmp_path, monkeypatch, caplog):
    overrides = f"checkpoint={checkpoint}", "model.mixed_precision=true", f"output_dir={tmp_path}"
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    anomaly.detect(*overrides, "trainer.accelerator=cpu")
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["settings"]["trainer"]["precision"], record["version"]) == (
        "bf16-mixed",
        VERSION,
    )
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False})
    assert Run(tmp_path).search.has_features()


@pytest.fixture
def unusable_gpu(monkeypatch):
    """As with an old driver: torch counts a GPU, and fails on first using it."""
    if torch.cuda.is_available():
        pytest.skip("the GPU here works")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    devices._find_gpu_error.cache_clear()


def test_unusable_gpu_is_skipped_unless_requested(unusable_gpu, caplog):
    assert choose_devices(resolve_training_overrides()).accelerator == "cpu"
    assert "GPU cannot be used" in caplog.text
    with pytest.raises(InputError, match="GPU cannot be used"):
        choose_devices(resolve_training_overrides("trainer.accelerator=gpu"))


def test_evaluation_stays_on_cpu_when_requested(checkpoint, tmp_path, unusable_gpu, capfd):
    for name, device_overrides in (("cpu", []), ("auto", ["trainer.accelerator=cpu"])):
        overrides = f"checkpoint={checkpoint}", f"trainer.accelerator={name}"
        run = anomaly.detect(*overrides, f"output_dir={tmp_path / name}")
        capfd.readouterr()
        assert run_command("evaluate", f"run={run}", "report=false", *device_overrides) is None
        assert "GPU" not in capfd.readouterr().err
    assert run_command("evaluate", f"run={run}", "report=false") is None
    assert "GPU cannot be used" in capfd.readouterr().err


@pytest.mark.slow
def test_spawned_workers_give_same_training(checkpoint, maps, tmp_path):
    method = torch.multiprocessing.get_start_method()
    torch.multiprocessing.set_start_method("spawn", force=True)
    try:
        overrides = f"data.maps={maps}", *TINY_MODEL, "workers=1", f"output_dir={tmp_path}"
        assert_same_training(anomaly.train("data=healpix", *overrides), checkpoint)
    finally:
        torch.multiprocessing.set_start_method(method, force=True)


@pytest.mark.slow
def test_non_utf8_paths_work_in_every_command(maps, tmp_path):
    project = tmp_path / os.fsdecode("données".encode("latin-1"))
    shutil.copytree(maps, project / "maps")
    overrides = f"data.maps={project}/maps", *TINY_MODEL
    assert (
        run_command("train", *overrides, "logger=tensorboard", f"output_dir={tmp_path}/plain")
        is None
    )
    assert "UTF-8" in run_command(
        "train", *overrides, "logger=tensorboard", f"output_dir={project}/model"
    )
    assert run_command("train", *overrides, f"output_dir={project}/model") is None
    overrides = "-m", f"checkpoint={project}/model", "top=3,4", f"output_dir={project}/sweep"
    assert run_command("detect", *overrides) is None
    assert run_command("evaluate", f"run={project}/sweep/0") is None
    assert run_command("compare", project) is None
    assert Run(project / "sweep/0").settings.data.arguments["maps"] == str(project / "maps")


def test_prefetch_keeps_order_and_propagates_errors():
    def iter_batches():
        yield from range(5)
        raise InputError("damaged")

    received = []
    with pytest.raises(InputError, match="damaged"):
        received.extend(prefetch_items(iter_batches()))
    assert received == list(prefetch_items(range(5))) == [0, 1, 2, 3, 4]
