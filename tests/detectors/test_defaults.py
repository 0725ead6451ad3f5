"""Constructor defaults must equal the defaults in `conf/detector/`."""

import inspect
from pathlib import Path

import pytest
from hydra.utils import get_class
from omegaconf import OmegaConf

CONFIG_PATHS = sorted(Path(__file__).parents[2].glob("conf/detector/*.yaml"))


@pytest.mark.parametrize(
    "path", [path for path in CONFIG_PATHS if path.stem != "auto"], ids=lambda path: path.stem
)
def test_constructor_defaults_equal_config_defaults(path):
    config = OmegaConf.load(path)
    detector_class = get_class(config._target_)
    parameters = inspect.signature(detector_class).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    assert defaults == {name: config[name] for name in defaults}
    assert isinstance(detector_class(), detector_class)
