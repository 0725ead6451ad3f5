import inspect
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest

from anomaly.errors import InputError
from anomaly.validation import PositiveFloat, PositiveInt, validate_arguments, validate_value


@validate_arguments("data")
@dataclass(frozen=True)
class Grid:
    size_px: PositiveInt = 8


class Network:
    @validate_arguments("model", {"seed": "seed"})
    def __init__(
        self,
        lr: PositiveFloat = 0.1,
        widths: Sequence[PositiveInt] = (4,),
        mode: Literal["a", "b"] | None = None,
        bias: bool = True,
        seed: int = 0,
        grid: Grid | None = None,
        **options: int,
    ):
        self.lr, self.widths, self.grid, self.options = lr, widths, grid, options


class Subclass(Network):
    def __init__(self, scale=1, **kwargs):
        super().__init__(**kwargs)


@pytest.mark.parametrize("network_class", [Network, Subclass])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lr": 0}, "model.lr=0: must be greater than 0."),
        ({"lr": True}, "model.lr=True: must be a number."),
        ({"lr": np.True_}, "model.lr=True: must be a number."),
        ({"lr": "1"}, "model.lr=1: must be a number."),
        ({"lr": np.inf}, "model.lr=inf: must be a finite number."),
        ({"lr": np.nan}, "model.lr=nan: must be a finite number."),
        ({"widths": [4, 2.5]}, "model.widths=[4, 2.5]: each item must be an integer."),
        ({"widths": 4}, "model.widths=4: must be a list, in [ ]."),
        ({"mode": "c"}, "model.mode=c: must be 'a' or 'b'."),
        ({"bias": 1}, "model.bias=1: must be true or false."),
        ({"seed": False}, "seed=False: must be an integer."),
    ],
)
def test_error_names_setting_value_and_requirement(network_class, arguments, message):
    with pytest.raises(InputError) as raised:
        network_class(**arguments)
    assert str(raised.value) == message


def test_numpy_scalars_are_converted_and_other_values_are_unchanged():
    grid = Grid(np.int16(4))
    network = Network(2, [np.int64(3)], grid=grid, extra=1)
    assert repr((network.lr, network.widths, grid)) == "(2, [3], Grid(size_px=4))"
    assert network.grid is grid
    assert network.options == {"extra": 1}
    assert Network(np.float32(0.5)).lr == 0.5


def test_dataclass_is_validated_and_stays_inspectable_and_picklable():
    with pytest.raises(InputError, match=r"data\.size_px=0"):
        Grid(0)
    assert inspect.signature(Grid).parameters["size_px"].default == 8
    assert list(inspect.signature(Network).parameters)[:2] == ["lr", "widths"]
    assert pickle.loads(pickle.dumps(Grid(3))) == Grid(3)


def test_single_value_is_validated():
    assert validate_value("top", np.int8(3), PositiveInt) == 3
    with pytest.raises(InputError, match="top=0"):
        validate_value("top", 0, PositiveInt)
