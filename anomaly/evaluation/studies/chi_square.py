"""A χ² fit to the reconstruction errors (section 6 of the sky paper)."""

import numpy as np
from scipy import optimize, stats

_DOF_RANGE = 0.1, 1e6
TAIL_PROBABILITY = 0.001


def fit_chi_square(errors: np.ndarray) -> dict[str, float] | None:
    """Fit a scaled χ² distribution to the quartiles of `errors`, which are robust to outliers.

    Returns:
        The fit, and the observed and expected counts in its tail. None if no χ² distribution has
        these quartiles.
    """
    low, high = np.quantile(errors, [0.25, 0.75])

    def compute_residual(dof: float) -> float:
        return float(stats.chi2.ppf(0.75, dof) * low - stats.chi2.ppf(0.25, dof) * high)

    if compute_residual(_DOF_RANGE[0]) * compute_residual(_DOF_RANGE[1]) >= 0:
        return None
    dof = optimize.brentq(compute_residual, *_DOF_RANGE)
    scale = high / stats.chi2.ppf(0.75, dof)
    limit = stats.chi2.isf(TAIL_PROBABILITY, dof, scale=scale)
    return {
        "degrees_of_freedom": dof,
        "scale": scale,
        "limit": limit,
        "above_limit": int((errors > limit).sum()),
        "expected_above_limit": TAIL_PROBABILITY * len(errors),
    }
