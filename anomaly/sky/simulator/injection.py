"""Injects anomalies into simulated or real HEALPix maps."""

from collections.abc import Sequence
from dataclasses import dataclass

import healpy as hp
import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.stats import median_abs_deviation

from anomaly.geometry import (
    angle_to_chord,
    build_positions_from_galactic,
    select_distinct_vectors,
    to_lon_lat,
)
from anomaly.samples import FWHM_PER_SIGMA
from anomaly.sky.maps.channels import Channel
from anomaly.sky.simulator.anomaly_kinds import KINDS, AnomalyKind

SPACING_FWHMS = 20.0  # between anomalies, in FWHMs of the working resolution, if the area allows


@dataclass(frozen=True)
class InjectionTarget:
    """One band's map, into which sources are injected in place."""

    values: np.ndarray  # NaN where missing
    fwhm_deg: float  # of a point source in it
    channel: Channel | None  # None where the frequency or the unit is not known
    nested: bool = True
    smoothed_deg: float = 0.0  # the smoothing that `fwhm_deg` already includes

    def compute_remaining_fwhm_deg(self, resolution_deg: float) -> float:
        return float(np.sqrt(max(resolution_deg**2 - self.smoothed_deg**2, 0)))


def select_separated_positions(
    positions: np.ndarray, count: int, resolution_deg: float
) -> np.ndarray:
    """Select the first `count` well-separated (N, 3) `positions`, relaxing the spacing to fit."""
    spacing_deg = min(SPACING_FWHMS * resolution_deg, 60)
    while True:
        selected = select_distinct_vectors(positions, angle_to_chord(spacing_deg), count)
        if len(selected) == count or spacing_deg < resolution_deg:
            return positions[selected]
        spacing_deg *= 0.8


def inject_anomalies(
    targets: Sequence[InjectionTarget],
    centres: np.ndarray,
    kinds: Sequence[str],
    strengths: Sequence[float],
    resolution_deg: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Add an anomaly at each of (N, 3) Galactic unit vectors, in place, and return the truth table.

    A strength is the peak over the local noise, both after smoothing to `resolution_deg`, in the
    band where that ratio is largest. The noise is the robust rms of the map around the
    anomaly, including the sky signal, on scales up to twice the width of its finest feature.
    """
    sizes_deg, signs = [], []
    for centre, name, strength in zip(centres, kinds, strengths, strict=True):
        kind = KINDS[name]
        size_deg = min(resolution_deg * np.exp(rng.uniform(*np.log(kind.sizes))), 45.0)
        sign = int(rng.choice(kind.signs))
        _inject_anomaly(targets, centre, kind, size_deg, sign * strength, resolution_deg, rng)
        sizes_deg.append(size_deg)
        signs.append(sign)
    truth = build_positions_from_galactic(*to_lon_lat(centres))
    return truth.assign(kind=list(kinds), strength=strengths, scale_deg=sizes_deg, sign=signs)


def _inject_anomaly(
    targets: Sequence[InjectionTarget],
    centre: np.ndarray,
    kind: AnomalyKind,
    size_deg: float,
    strength: float,
    resolution_deg: float,
    rng: np.random.Generator,
) -> None:
    projection = _AzimuthalProjection(centre, rng.uniform(0, 2 * np.pi))
    step_deg = resolution_deg / 6
    radius_deg = min(1.5 * size_deg + 2 * max(target.fwhm_deg for target in targets), 90)
    x, y = _create_grid(radius_deg, step_deg)
    shape = kind.shape(x / size_deg, y / size_deg, rng)
    observed = [_smooth_image(shape, target.fwhm_deg / step_deg) for target in targets]
    peaks = [
        np.abs(
            _smooth_image(image, target.compute_remaining_fwhm_deg(resolution_deg) / step_deg)
        ).max()
        for target, image in zip(targets, observed, strict=True)
    ]

    width_deg = np.hypot(kind.detail * size_deg, resolution_deg)
    noise = np.array(
        [_estimate_local_noise(c, projection, width_deg, resolution_deg) for c in targets]
    )
    colour = _draw_colour(kind, targets, noise, rng)
    contrast = np.divide(np.abs(colour) * peaks, noise, out=np.zeros(len(noise)), where=noise > 0)
    amplitudes = colour * strength / (contrast.max() or np.inf)

    for target, image, amplitude in zip(targets, observed, amplitudes, strict=True):
        nside = hp.npix2nside(len(target.values))
        pixels = hp.query_disc(nside, centre, np.radians(radius_deg), nest=target.nested)
        offsets = projection.to_offsets(
            np.stack(hp.pix2vec(nside, pixels, nest=target.nested), axis=-1)
        )
        indices = offsets[::-1] / step_deg + len(image) // 2
        target.values[pixels] += amplitude * map_coordinates(image, indices, order=1)


def _draw_colour(
    kind: AnomalyKind,
    targets: Sequence[InjectionTarget],
    noise: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    channels = [target.channel for target in targets if target.channel]
    if kind.colour is None:
        return np.eye(len(targets))[rng.integers(len(targets))]
    if len(channels) < len(targets):
        return noise * rng.uniform(0, 1, len(targets))
    return np.array(kind.colour(channels, rng))


class _AzimuthalProjection:
    """The azimuthal equidistant projection at `centre`, rotated by `angle`. Offsets are degrees."""

    def __init__(self, centre: np.ndarray, angle: float) -> None:
        tangent = np.cross(centre, np.eye(3)[np.abs(centre).argmin()])
        tangent /= np.linalg.norm(tangent)
        along = np.cos(angle) * tangent + np.sin(angle) * np.cross(centre, tangent)
        self.axes = np.stack([along, np.cross(centre, along), centre])

    def to_vectors(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the (3, ...) unit vectors at offsets `x` and `y`."""
        distance = np.radians(np.hypot(x, y))
        shrink = np.radians(np.sinc(distance / np.pi))
        return np.tensordot(self.axes.T, [x * shrink, y * shrink, np.cos(distance)], 1)

    def to_offsets(self, vectors: np.ndarray) -> np.ndarray:
        """Return the (2, N) x and y offsets of (N, 3) unit `vectors`."""
        local = self.axes @ vectors.T
        return np.degrees(local[:2] / np.sinc(np.arccos(local[2].clip(-1, 1)) / np.pi))


def _create_grid(radius_deg: float, step_deg: float) -> tuple[np.ndarray, ...]:
    half_size_px = int(np.ceil(radius_deg / step_deg))
    return tuple(np.meshgrid(*2 * [step_deg * np.arange(-half_size_px, half_size_px + 1)]))


def _smooth_image(image: np.ndarray, fwhm_px: float) -> np.ndarray:
    return gaussian_filter(image, fwhm_px / FWHM_PER_SIGMA, truncate=3)


def _estimate_local_noise(
    target: InjectionTarget,
    projection: _AzimuthalProjection,
    width_deg: float,
    resolution_deg: float,
) -> float:
    nside = hp.npix2nside(len(target.values))
    step_deg = max(np.degrees(hp.nside2resol(nside)), width_deg / 12)
    x, y = _create_grid(min(max(3 * width_deg, 7 * resolution_deg), 90), step_deg)
    image = target.values[
        hp.vec2pix(nside, *projection.to_vectors(x, y), nest=target.nested)
    ].astype(float)
    valid = np.isfinite(image)
    if not valid.any():
        return 0.0
    fine, coarse = (
        _smooth_image(np.where(valid, image, 0), fwhm / step_deg)[valid]
        / _smooth_image(valid.astype(float), fwhm / step_deg)[valid]
        for fwhm in map(target.compute_remaining_fwhm_deg, (resolution_deg, 2 * width_deg))
    )
    return float(median_abs_deviation(fine - coarse, scale="normal"))
