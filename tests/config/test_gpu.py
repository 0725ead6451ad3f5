"""The commands on a CUDA device."""

import json

import numpy as np
import pytest

import anomaly
from anomaly.pipeline.run import Run
from tests.support.commands import read_logged_metrics, run_command

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "overrides",
    [
        "trainer.devices=auto",
        "trainer.devices=[0] trainer.precision=16-mixed",
        "trainer.precision=bf16-mixed trainer.gradient_clip_val=1",
        "trainer.precision=bf16-mixed trainer.compile=true",
    ],
)
def test_gpu_trains_resumes_and_matches_cpu_scores(train, tmp_path, overrides):
    gpu_overrides = "trainer.accelerator=auto", "stream.steps_per_epoch=30", *overrides.split()
    assert train(*gpu_overrides) is train(*gpu_overrides, "trainer.max_epochs=3") is None
    losses = read_logged_metrics(tmp_path / "model")["val/loss"].dropna().tolist()
    assert len(losses) == 3
    assert losses[-1] < losses[0]
    runs = {
        name: anomaly.detect(
            *(
                f"checkpoint={tmp_path / 'model'}",
                "detector=neighbor",
                f"trainer.accelerator={name}",
            ),
            *(f"cache_dir={tmp_path / name / 'cache'}", f"output_dir={tmp_path / name}"),
        )
        for name in ("gpu", "cpu")
    }
    # cuDNN convolves in TF32.
    np.testing.assert_allclose(*(Run(run).scores["score"] for run in runs.values()), rtol=0.02)


@pytest.mark.parametrize("data", ["data=sky_demo data.nside=64", "data=hst_demo data.side_px=1200"])
def test_default_pipeline_runs_on_gpu(tmp_path, data):
    overrides = data.split()
    if "sky" in data:
        overrides = [f"checkpoint={anomaly.train(*overrides, f'output_dir={tmp_path}/model')}"]
    run = anomaly.detect(*overrides, "top=20", f"output_dir={tmp_path}/run")
    assert Run(run).search.devices.accelerator == "cuda"
    assert run_command("evaluate", f"run={run}") is None
    method_metrics = json.loads((run / "metrics.json").read_text())["catalogue"]["methods"]
    assert method_metrics["run"]["found"] > method_metrics["chance"]["found"]
