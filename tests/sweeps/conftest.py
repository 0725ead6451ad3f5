import pytest

import anomaly
from tests.sweeps.commands import TINY, isolate_wandb


@pytest.fixture(scope="session", autouse=True)
def wandb_folders(tmp_path_factory):
    isolate_wandb(tmp_path_factory.mktemp("wandb"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, shared_cache):
    return anomaly.train(*TINY, f"output_dir={tmp_path_factory.mktemp('model')}")
