"""Learning-rate schedulers for `model.scheduler`. Their attribute names are checkpoint keys."""

import math
from collections.abc import Callable
from typing import Annotated, Any, SupportsFloat

from pydantic import Field
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from anomaly.validation import Fraction, PositiveFraction, PositiveInt, validate_arguments


class HalveOnPlateau(ReduceLROnPlateau):
    """Halves the learning rate after `patience` consecutive validations without improvement.

    Args:
        optimizer: The optimizer, whose initial rate is the maximum.
        patience: The number of validations without improvement at which the rate is halved.
    """

    @validate_arguments("model.scheduler")
    def __init__(self, optimizer: Optimizer, patience: PositiveInt = 2) -> None:
        super().__init__(optimizer, factor=0.5, patience=patience - 1, threshold=0, eps=0)


class DecayAndHalve(HalveOnPlateau):
    """Halves the learning rate on a plateau, and multiplies it by `decay` after each validation.

    Args:
        optimizer: The optimizer, whose initial rate is the maximum.
        patience: The number of validations without improvement at which the rate is halved.
        decay: The factor applied to the rate after each validation.
    """

    @validate_arguments("model.scheduler")
    def __init__(
        self, optimizer: Optimizer, patience: PositiveInt = 2, decay: PositiveFraction = 0.7
    ) -> None:
        super().__init__(optimizer, patience)
        self.decay = decay

    def step(self, metrics: SupportsFloat, epoch: int | None = None) -> None:  # type: ignore[override]
        super().step(metrics)
        for group in self.optimizer.param_groups:
            group["lr"] *= self.decay


class WarmAndFall(LRScheduler):
    """A trapezoidal schedule: linear warm-up, a constant rate, and linear decay to zero.

    It reads the trainer's current limits, so a finished training can be extended.

    Args:
        optimizer: The optimizer, whose initial rate is the maximum.
        warm_steps: The number of warm-up steps.
        falling_share: The final fraction of the training over which the rate decays.
    """

    @validate_arguments("model.scheduler")
    def __init__(
        self,
        optimizer: Optimizer,
        warm_steps: PositiveInt = 30,
        falling_share: PositiveFraction = 0.6,
    ) -> None:
        self.warm_steps, self.falling_share = warm_steps, falling_share
        self.total_steps: Callable[[], float] = lambda: math.inf  # set by `configure_optimizers`
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        total = self.total_steps()
        remaining = 1 - self.last_epoch / total if total > 0 else 1  # -1 means no limit
        factor = min(
            (self.last_epoch + 1) / self.warm_steps, 1, max(remaining, 0) / self.falling_share
        )
        return [base_lr * factor for base_lr in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key != "total_steps"}


class TriangularCycle(LRScheduler):
    """Smith's (2017) triangular cyclic schedule.

    Args:
        optimizer: The optimizer, whose initial rate is the maximum.
        period_steps: The number of steps in one cycle.
        low_share: The minimum rate, as a fraction of the maximum.
    """

    @validate_arguments("model.scheduler")
    def __init__(
        self,
        optimizer: Optimizer,
        period_steps: Annotated[int, Field(ge=2)] = 400,
        low_share: Fraction = 0.1,
    ) -> None:
        self.period_steps, self.low_share = period_steps, low_share
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        triangle = 1 - abs(2 * (self.last_epoch / self.period_steps % 1) - 1)
        return [base_lr * (1 - triangle * (1 - self.low_share)) for base_lr in self.base_lrs]
