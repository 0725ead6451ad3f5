"""The kinds of anomaly that are injected. No detector may import this module."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter

from anomaly.samples import evaluate_gaussian
from anomaly.sky.maps.channels import (
    Channel,
    evaluate_greybody,
    evaluate_power_law,
    evaluate_thermal_sz,
)

# Shapes take square grids of coordinates in units of the anomaly's size, and vanish beyond 1.5.
Shape = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]
# Colours give each channel's amplitude, in its unit, up to one common factor.
Colour = Callable[[list[Channel], np.random.Generator], list[float]]


@dataclass(frozen=True)
class AnomalyKind:
    """The spatial profile, spectrum, size range and possible signs of one kind of anomaly."""

    shape: Shape
    colour: Colour | None  # None: a single random band
    sizes: tuple[float, float]  # range of the FWHM, diameter or length, in resolutions
    signs: tuple[int, ...]
    detail: float = 1.0  # the width of its finest feature, as a fraction of its size


def _render_blob(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return evaluate_gaussian(np.hypot(x, y))


def _render_ellipse(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return evaluate_gaussian(np.hypot(x, y * rng.uniform(1, 2)))


def _render_cusp(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    radius = np.hypot(x, y)
    return evaluate_gaussian(radius, 1.6) / np.hypot(1, 3 * radius)


def _render_ring(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return evaluate_gaussian(np.hypot(x, y) - 0.5, 0.18)


def _render_arc(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    radius = rng.uniform(0.4, 0.8)
    along = radius * np.arctan2(x, y + radius)
    return evaluate_gaussian(np.hypot(x, y + radius) - radius, 0.15) * np.exp2(-((2 * along) ** 4))


def _render_line(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return evaluate_gaussian(y, 0.1) * np.exp2(-((2 * x) ** 6))


def _render_step(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.tanh(y / 0.02) * np.exp(-np.abs(y) / 0.25) * np.exp2(-((2 * x) ** 6))


def _render_speckles(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    step = np.hypot(x[0, 1] - x[0, 0], y[0, 1] - y[0, 0])
    grains = gaussian_filter(rng.standard_normal(x.shape), 0.06 / step)
    return grains * np.exp2(-((2 * np.hypot(x, y)) ** 4))


def _compute_cmb_colour(channels: list[Channel], rng: np.random.Generator) -> list[float]:
    return [channel.per_kelvin for channel in channels]


def _compute_sz_colour(channels: list[Channel], rng: np.random.Generator) -> list[float]:
    # Negated, so that a cluster's sign of -1 is that of its decrement below 217 GHz.
    return [-evaluate_thermal_sz(channel) for channel in channels]


def _create_radio_colour(low_index: float, high_index: float) -> Colour:
    def draw_colour(channels: list[Channel], rng: np.random.Generator) -> list[float]:
        index = rng.uniform(low_index, high_index)
        return [evaluate_power_law(channel, index) for channel in channels]

    return draw_colour


def _create_dust_colour(low_kelvin: float, high_kelvin: float) -> Colour:
    def draw_colour(channels: list[Channel], rng: np.random.Generator) -> list[float]:
        kelvin, index = rng.uniform(low_kelvin, high_kelvin), rng.uniform(1.4, 2.0)
        return [float(evaluate_greybody(channel, kelvin, index)) for channel in channels]

    return draw_colour


KINDS = {
    "radio_source": AnomalyKind(_render_blob, _create_radio_colour(-0.7, 0.5), (0.3, 0.5), (1,)),
    "cluster": AnomalyKind(_render_cusp, _compute_sz_colour, (1.0, 3.0), (-1,)),
    "spot": AnomalyKind(_render_blob, _compute_cmb_colour, (3.0, 7.0), (-1, 1)),
    "cold_clump": AnomalyKind(_render_ellipse, _create_dust_colour(8, 13), (1.0, 2.5), (1,)),
    "ring": AnomalyKind(_render_ring, _compute_cmb_colour, (5.0, 10.0), (-1, 1), detail=0.18),
    "string": AnomalyKind(_render_step, _compute_cmb_colour, (6.0, 12.0), (-1, 1), detail=0.2),
    "streak": AnomalyKind(_render_line, None, (6.0, 12.0), (-1, 1), detail=0.1),
    "speckles": AnomalyKind(_render_speckles, _compute_cmb_colour, (5.0, 9.0), (-1, 1), detail=0.2),
    "dust_cloud": AnomalyKind(_render_ellipse, _create_dust_colour(17, 23), (2.0, 5.0), (1,)),
    "arc": AnomalyKind(
        _render_arc, _create_radio_colour(-1.0, -0.4), (6.0, 11.0), (1,), detail=0.15
    ),
}
