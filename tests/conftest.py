import os
from pathlib import Path

import pytest
import torch

from anomaly.io.cache import Cache

ROOT = Path(__file__).resolve().parent.parent

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("browser")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """Point the default cache at a temporary directory, so that no test uses the user's."""
    os.environ["ANOMALY_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    return Cache()


@pytest.fixture
def cache(tmp_path):
    """Return an empty cache."""
    return Cache(tmp_path / "cache")


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of real survey data. Without it, skip the test, or fail in CI."""
    directory = Path(os.environ.get("ANOMALY_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        message = f"no real data at {directory}: set ANOMALY_TEST_DATA"
        pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)
    return directory.resolve()
