"""The galaxy data modules work in plain Python, with the defaults of their configs."""

import inspect
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import yaml

from anomaly.hst.datamodules.cutouts import CutoutData
from tests.support.galaxy_images import make_galaxies

CONFIG_DIRECTORY = Path(__file__).parents[3] / "conf/data"


@pytest.mark.parametrize("name", ["cutouts", "mosaic", "candels", "hst_demo"])
def test_constructor_defaults_match_config(name):
    config = yaml.safe_load((CONFIG_DIRECTORY / f"{name}.yaml").read_text())
    module_name, _, class_name = config["_target_"].rpartition(".")
    data_class = getattr(import_module(module_name), class_name)
    parameters = inspect.signature(data_class).parameters
    expected = {key: value for key, value in config.items() if key in parameters}
    np.testing.assert_equal({key: parameters[key].default for key in expected}, expected)
    assert data_class().size == 122


def test_cutouts_need_only_images(tmp_path):
    np.save(tmp_path / "a.npy", make_galaxies(8))
    assert CutoutData(images=str(tmp_path)).read([0]).image.shape == (1, 1, 122, 122)
