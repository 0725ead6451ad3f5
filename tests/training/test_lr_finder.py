"""Arguments of the learning-rate range test."""

import numpy as np
import pytest

from anomaly.config.request import load_default_config
from anomaly.errors import InputError
from anomaly.training.lr_finder import RateFinder


def test_default_arguments_match_default_config():
    config = load_default_config("callbacks", "default")["lr_finder"]
    expected = np.geomspace(config["min_lr"], config["max_lr"], config["steps"])
    np.testing.assert_array_equal(RateFinder().rates, expected)


@pytest.mark.parametrize(("name", "value"), [("min_lr", 0), ("max_lr", 1e-6), ("steps", 2)])
def test_invalid_argument_is_rejected(name, value):
    with pytest.raises(InputError, match=f"callbacks.lr_finder.{name}={value}: must be"):
        RateFinder(**{name: value})
