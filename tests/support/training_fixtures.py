import pytest

import anomaly
from tests.support.commands import TINY_OVERRIDES, isolate_wandb


@pytest.fixture(scope="session", autouse=True)
def wandb_directories(tmp_path_factory):
    isolate_wandb(tmp_path_factory.mktemp("wandb"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, shared_cache):
    return anomaly.train(*TINY_OVERRIDES, f"output_dir={tmp_path_factory.mktemp('model')}")
