"""Per-band scaling: the sky paper's eqs. 1 to 3."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

PAPER_EQUATIONS = {"70": 1, "100": 1, "143": 1, "217": 2, "353": 3, "545": 3, "857": 3}


@dataclass(frozen=True)
class Scaling:
    """(f(x) − centre) / width, where f(x) is x in eq. 1 and log(x + offset) in eqs. 2 and 3."""

    equation: int
    centre: float
    width: float
    offset: float
    floor: float  # below this the logarithm is mirrored, so that it is finite for any value
    median: float  # with `spread`, to compare later maps with these
    spread: float
    shift: float = 0.0  # the zero level of later maps, which is subtracted first

    def apply(self, values: np.ndarray) -> np.ndarray:
        values = values - self.shift
        if self.equation != 1:
            values = _compute_safe_log(values + self.offset, self.floor)
        return (values - self.centre) / self.width

    def linearize(self, scaled: Tensor) -> Tensor:
        """Undo the logarithm, down to `floor`. The result is in arbitrary units."""
        return scaled if self.equation == 1 else (scaled * self.width).expm1() / self.width


def fit_scaling(sample: np.ndarray, band: str, *, linear: bool) -> Scaling:
    """Fit a scaling to a `sample` of valid pixels. `linear` selects eq. 1 with robust constants."""
    sample = sample.astype(np.float64)
    median, spread = compute_median_and_spread(sample)
    if linear or spread == 0:
        return Scaling(1, median, spread or float(sample.std()) or 1.0, 0.0, 0.0, median, spread)
    equation = PAPER_EQUATIONS.get(band) or _select_equation(sample)
    if equation == 1:
        return Scaling(1, float(sample.mean()), float(sample.std()), 0.0, 0.0, median, spread)
    low = float(np.quantile(sample, 0.001))
    offset = 0.0 if sample.min() > 0 else max(0.0, (median - low or spread) / 4 - low)
    floor = (low + offset) / 2
    logs = _compute_safe_log(sample + offset, floor)
    if equation == 2:
        centre, width = logs.mean(), logs.std()
    else:
        bottom, centre, top = np.quantile(logs, [0.025, 0.5, 0.975])
        width = (top - bottom) / 4
    return Scaling(equation, float(centre), float(width), offset, floor, median, spread)


def _select_equation(sample: np.ndarray) -> int:
    """Select by the ratio of the upper tail to the lower, which is 1 for a normal distribution."""
    bottom, median, top = np.quantile(sample, [0.025, 0.5, 0.975])
    upper, lower = top - median, median - bottom
    return 1 if upper <= 1.5 * lower else 2 if upper <= 4 * lower else 3


def compute_median_and_spread(sample: np.ndarray) -> tuple[float, float]:
    """Return the median, and half the width of the central 68% interval."""
    low, median, high = np.quantile(sample, [0.16, 0.5, 0.84])
    return float(median), float(high - low) / 2


def _compute_safe_log(values: np.ndarray, floor: float) -> np.ndarray:
    return np.log(np.maximum(values, floor)) - np.log1p(np.maximum(floor - values, 0) / floor)
