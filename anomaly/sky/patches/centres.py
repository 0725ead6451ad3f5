"""Patch centres: covering grids, boxes and random draws. All vectors are (N, 3) and Galactic."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import healpy as hp
import numpy as np
from pydantic import Field

from anomaly.errors import InputError
from anomaly.geometry import SkyIndex, angle_to_chord, select_distinct_vectors, to_lon_lat
from anomaly.sky.maps.healpix import VectorPredicate, get_rotation_from_galactic, sample_map
from anomaly.validation import validate_value

log = logging.getLogger(__name__)

SPHERE_DEG2 = 4 * np.pi * np.degrees(1) ** 2
# No valid position is farther than this many grid spacings from a centre.
COVER_RADIUS = 0.85
_HELD_OUT_FRACTION = 0.1
_MIN_TRAINING_FRACTION = 0.1
_CHUNK_SIZE = 1 << 20


@dataclass(frozen=True)
class Box:
    """A longitude and latitude range. Longitude increases eastwards, and may wrap through 0."""

    frame: str
    lon_deg: tuple[float, float]
    lat_deg: tuple[float, float]

    @classmethod
    def parse(cls, setting: str, frame: str, edges: Sequence[float]) -> "Box":
        """Validate `edges`, the value of `setting`, and return the box in `frame`."""
        if not isinstance(edges, list | tuple) or len(edges) != 4:
            raise InputError(f"{setting}={edges}: must be [lon from, lon to, lat from, lat to].")
        for edge, limit in zip(edges, (360, 360, 90, 90), strict=True):
            validate_value(setting, edge, Annotated[float, Field(ge=-limit, le=limit)])
        return cls(frame, (edges[0], edges[1]), (min(edges[2:]), max(edges[2:])))

    def contains(self, vectors: np.ndarray) -> np.ndarray:
        lon, lat = to_lon_lat(vectors @ get_rotation_from_galactic(self.frame))
        (start, stop), (bottom, top) = self.lon_deg, self.lat_deg
        width = 360 if stop - start >= 360 else (stop - start) % 360
        return ((lon - start) % 360 <= width) & (lat >= bottom) & (lat <= top)

    def select_nearby(self, vectors: np.ndarray, radius_deg: float) -> np.ndarray:
        """Return the `vectors` inside the box, or within about `radius_deg` of it."""
        (start, stop), (bottom, top) = self.lon_deg, self.lat_deg
        min_cos_lat = np.cos(np.radians(min(max(abs(bottom), abs(top)) + radius_deg, 90)))
        lon_margin_deg, width = (
            radius_deg / max(min_cos_lat, 1e-6),
            (stop - start) % 360 or stop - start,
        )
        lon_deg = start - lon_margin_deg, start + width + lon_margin_deg
        return vectors[
            Box(self.frame, lon_deg, (bottom - radius_deg, top + radius_deg)).contains(vectors)
        ]


def create_covering_grid(spacing_deg: float, is_accepted: VectorPredicate) -> np.ndarray:
    """Return the accepted points of a uniform lattice, plus points that cover the edges."""
    grid = _create_lattice(spacing_deg, is_accepted)
    probes = _create_lattice(spacing_deg / 4, is_accepted)
    radius_deg = 0.78 * spacing_deg  # the lattice's covering radius is 0.77
    separations_deg, _ = SkyIndex(grid).find_nearest(probes, radius_deg)
    uncovered = probes[np.isinf(separations_deg)]
    return np.concatenate(
        [grid, uncovered[select_distinct_vectors(uncovered, angle_to_chord(0.6 * spacing_deg))]]
    )


def _create_lattice(spacing_deg: float, is_accepted: VectorPredicate) -> np.ndarray:
    """Return the accepted points of a Fibonacci lattice with one point per `spacing_deg`²."""
    count = int(np.ceil(SPHERE_DEG2 / spacing_deg**2))
    chunks = []
    for start in range(0, count, _CHUNK_SIZE):
        indices = np.arange(start, min(start + _CHUNK_SIZE, count))
        z, lon = 1 - (2 * indices + 1) / count, indices * (np.sqrt(5) - 1) / 2 % 1 * 2 * np.pi
        points = np.stack(
            [np.sqrt(1 - z * z) * np.cos(lon), np.sqrt(1 - z * z) * np.sin(lon), z], 1
        )
        chunks.append(points[is_accepted(points)])
    return np.concatenate(chunks)


class ValidSphere:
    """Samples the valid pixels of a RING map uniformly, at a cost independent of their fraction."""

    def __init__(self, valid: np.ndarray, frame: str) -> None:
        self.valid, self.frame, self.nside = valid, frame, hp.npix2nside(len(valid))
        edges = np.flatnonzero(np.diff(valid, prepend=False, append=False))
        self._run_ends = edges[1::2]
        self._counts = np.cumsum(self._run_ends - edges[::2])
        self.area_deg2 = SPHERE_DEG2 * self._counts[-1] / len(valid)

    def contains(self, vectors: np.ndarray) -> np.ndarray:
        return sample_map(self.valid, self.frame, vectors)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw at most `count` points, dropping those that jitter moves off the valid pixels."""
        ranks = rng.integers(self._counts[-1], size=count)
        runs = np.searchsorted(self._counts, ranks, side="right")
        pixels = self._run_ends[runs] - (self._counts[runs] - ranks)
        vectors = (get_rotation_from_galactic(self.frame) @ hp.pix2vec(self.nside, pixels)).T
        points = _jitter_vectors(rng, vectors, 0.7 * hp.nside2resol(self.nside))
        return points[self.contains(points)]


class SkySplit:
    """A split with held-out discs that contain the validation patches and no training pixel.

    The discs depend only on the maps, so all runs of a sweep have the same validation area. If the
    sky is only a few patches wide, the discs shrink to leave a training area, and patches overlap.
    """

    def __init__(self, sphere: ValidSphere, corner_deg: float) -> None:
        self.sphere = sphere
        self.jitter_deg = corner_deg / 2
        self._clearance_deg = self.jitter_deg + 2 * corner_deg
        count = _HELD_OUT_FRACTION * sphere.area_deg2 / (np.pi * self._clearance_deg**2)
        self.discs = draw_accepted_points(
            sphere.draw, np.random.default_rng(0), max(1, round(count))
        )
        self._index = SkyIndex(self.discs)
        probes = draw_accepted_points(sphere.draw, np.random.default_rng(1), 1000)
        available_chord = angle_to_chord(
            np.quantile(self._index.find_nearest(probes)[0], 1 - _MIN_TRAINING_FRACTION)
        )
        if available_chord < angle_to_chord(self._clearance_deg):
            log.warning(
                "The valid sky is so small that training and validation patches overlap, and the "
                "model may learn its anomalies. Prefer model=rx, which needs no training."
            )
            while angle_to_chord(self._clearance_deg) > available_chord / 2:
                self._clearance_deg, self.jitter_deg = self._clearance_deg / 2, self.jitter_deg / 2

    def draw_training(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw at most `count` centres outside the held-out discs."""
        points = self.sphere.draw(rng, count)
        separations_deg, _ = self._index.find_nearest(points, self._clearance_deg)
        return points[np.isinf(separations_deg)]

    def draw_validation(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw at most `count` centres inside the held-out discs."""
        points = _jitter_vectors(rng, rng.choice(self.discs, count), np.radians(self.jitter_deg))
        return points[self.sphere.contains(points)]


def draw_accepted_points(
    propose_points: Callable[[np.random.Generator, int], np.ndarray],
    rng: np.random.Generator,
    count: int,
) -> np.ndarray:
    """Draw exactly `count` points by rejection sampling from `propose_points`."""
    points = np.empty((0, 3))
    for attempt in range(16):
        points = np.concatenate(
            [points, propose_points(rng, min(2 * count << attempt, 4 * _CHUNK_SIZE))]
        )
        if len(points) >= count:
            return points[:count]
    raise InputError(
        "Too little valid sky is left to draw patches from. "
        "Reduce data.patch_deg, or widen the box."
    )


def _jitter_vectors(rng: np.random.Generator, vectors: np.ndarray, radius_rad: float) -> np.ndarray:
    """Move each vector to a uniformly random point within `radius_rad` of it."""
    tangents = rng.normal(size=vectors.shape)
    tangents -= np.vecdot(tangents, vectors)[:, None] * vectors
    tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
    angle = radius_rad * np.sqrt(rng.random((len(vectors), 1)))
    return vectors * np.cos(angle) + tangents * np.sin(angle)
