import pytest

import anomaly
from tests.support.commands import TINY_OVERRIDES, run_command


@pytest.fixture(scope="session")
def model(tmp_path_factory, shared_cache):
    return anomaly.train(*TINY_OVERRIDES, f"output_dir={tmp_path_factory.mktemp('model')}")


@pytest.fixture
def train(tmp_path):
    """Return a function that runs a short train.py into tmp_path/model and returns any error."""
    base_overrides = [override for override in TINY_OVERRIDES if "scheduler" not in override] + [
        "trainer.max_epochs=2"
    ]
    return lambda *overrides: run_command(
        "train", *base_overrides, f"output_dir={tmp_path / 'model'}", *overrides
    )
