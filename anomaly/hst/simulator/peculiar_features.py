"""Models of peculiar features, such as rings and tails, for simulation and injection."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

from anomaly.errors import InputError
from anomaly.hst.simulator.profiles import (
    add_at_position,
    convolve_with_psf,
    evaluate_gaussian,
    evaluate_sersic,
    make_rotated_grid,
)
from anomaly.validation import (
    PositiveFloat,
    validate_value,
)

# Maps the offsets (u, v) from the host, in units of the feature's radius, to flux.
ShapeFunction = Callable[[Generator, np.ndarray, np.ndarray], np.ndarray]
_EXTENT_RADII = 2.6


def _render_ring(rng: Generator, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    u, v = u - rng.uniform(0, 0.25), v / rng.uniform(0.6, 1)
    knots = 1 + 0.25 * np.cos(rng.integers(1, 5) * np.arctan2(v, u) + rng.uniform(0, 6))
    return evaluate_gaussian(np.hypot(u, v) - 1, rng.uniform(0.08, 0.14)) * knots


def _render_tail(rng: Generator, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    radius = np.hypot(u, v)
    phase = np.angle((u + 1j * v) * np.exp(-1j * rng.uniform(0.5, 1.1) * radius))
    return evaluate_gaussian(phase * radius, 0.12) * evaluate_gaussian(radius - 1, 0.55)


def _render_merger(rng: Generator, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    companion = evaluate_sersic(
        10 * np.hypot(u - rng.uniform(0.7, 1), v / rng.uniform(0.6, 1)), 4, 1
    )
    return companion / companion.max() + 0.3 * (
        _render_tail(rng, -u, -v) + _render_tail(rng, u - 0.5, v)
    )


def _render_arc(rng: Generator, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    angle = np.abs(np.arctan2(v, u))
    images = evaluate_gaussian(angle, rng.uniform(0.5, 0.9)) + 0.6 * evaluate_gaussian(
        angle - np.pi, 0.2
    )
    return evaluate_gaussian(np.hypot(u, v) - 1, 0.06) * images


def _render_jet(rng: Generator, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return (
        evaluate_gaussian(v, 0.06)
        * evaluate_gaussian(u - 1, 0.5)
        * (1 + 0.3 * np.cos(u * rng.uniform(8, 14)))
    )


def _render_clumps(rng: Generator, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    flux = 0.2 * evaluate_gaussian(np.hypot(u, v), 0.7)
    for angle in np.linspace(0, rng.uniform(3, 5), rng.integers(4, 8)):
        distance = rng.uniform(0.5, 1.1)
        offset = np.hypot(u - distance * np.cos(angle), v - distance * np.sin(angle))
        flux += rng.uniform(0.6, 1) * evaluate_gaussian(offset, 0.1)
    return flux


def _render_shells(rng: Generator, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    radius, angle = np.hypot(u, v), np.abs(np.arctan2(v, u))
    flux = np.zeros_like(u)
    for edge, direction in ((rng.uniform(0.7, 0.9), 0), (rng.uniform(1.1, 1.4), np.pi)):
        flux += (
            evaluate_gaussian(radius - edge, 0.25)
            * (radius < edge)
            * evaluate_gaussian(angle - direction, 0.7)
        )
    return flux


def _render_polar_ring(rng: Generator, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return evaluate_gaussian(np.hypot(u / 1.3, v / rng.uniform(0.3, 0.45)) - 1, 0.15)


SHAPES: dict[str, ShapeFunction] = {
    "ring": _render_ring,
    "merger": _render_merger,
    "arc": _render_arc,
    "tail": _render_tail,
    "jet": _render_jet,
    "clumps": _render_clumps,
    "shells": _render_shells,
    "polar_ring": _render_polar_ring,
}


class InjectedSource(NamedTuple):
    """A feature of one of the `SHAPES`, around the galaxy at pixel (x, y)."""

    kind: str
    x: int
    y: int
    radius_px: float
    peak: float | tuple[float, ...]  # a tuple has one value for each band
    seed: int

    def render(self) -> np.ndarray:
        """Return the PSF-convolved feature as a square, with a band axis if `peak` is a tuple."""
        rng = np.random.default_rng(self.seed)
        along, across = make_rotated_grid(
            int(_EXTENT_RADII * self.radius_px), rng.uniform(0, 2 * np.pi)
        )
        across *= rng.choice([-1, 1])
        shape = SHAPES[self.kind](rng, along / self.radius_px, across / self.radius_px)
        return np.multiply.outer(np.array(self.peak, np.float32), convolve_with_psf(shape))


def add_injected_sources(
    pixels: np.ndarray, bottom: int, left: int, injected: Sequence[InjectedSource]
) -> None:
    """Add the overlapping sources to a (bands, height, width) window at (`bottom`, `left`)."""
    height, width = pixels.shape[1:]
    for source in injected:
        x, y, extent_px = source.x - left, source.y - bottom, _EXTENT_RADII * source.radius_px
        if -extent_px < x < width + extent_px and -extent_px < y < height + extent_px:
            add_at_position(pixels, source.render(), x, y)


def choose_hosts(rows: np.ndarray, strengths: Sequence[float], seed: int) -> pd.DataFrame:
    """Choose the galaxies that receive a feature.

    About 5% of them do, so that the features stay rare. Every strength gets the same kinds.

    Args:
        rows: The sample rows that may be hosts.
        strengths: The peaks of the features, in σ.
        seed: The random seed.

    Returns:
        The `kind`, `strength` and `seed` of each feature, indexed by the host's row.

    Raises:
        InputError: If a strength is not positive, or there are more strengths than rows.
    """
    for strength in strengths:
        validate_value("strength", float(strength), PositiveFloat)
    if not 0 < len(strengths) <= len(rows):
        raise InputError(
            f"{len(strengths)} strengths cannot be injected into {len(rows)} galaxies. "
            "Use fewer strengths, or more data."
        )
    count_per_strength = int(np.clip(len(rows) // (20 * len(strengths)), 1, 5 * len(SHAPES)))
    rng = np.random.default_rng(seed)
    hosts = rng.choice(rows, count_per_strength * len(strengths), replace=False)
    columns = {
        "kind": np.tile(
            np.resize(rng.permutation(list(SHAPES)), count_per_strength), len(strengths)
        ),
        "strength": np.repeat(np.asarray(strengths, float), count_per_strength),
        "seed": rng.integers(2**32, size=len(hosts)),
    }
    return pd.DataFrame(columns, index=hosts)
