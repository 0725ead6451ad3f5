"""Measures each candidate's amplitude, sign and size by fitting blob, ring and line templates."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

import healpy as hp
import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from anomaly.covariance import estimate_tyler_covariance
from anomaly.samples import evaluate_gaussian
from anomaly.sky.maps.healpix import get_rotation_from_galactic

# All lengths are in FWHMs of the working resolution.
_BLOB_WIDTHS = 2 ** (np.arange(14) / 4)
_RING_DIAMETERS = np.arange(4.0, 11.0)
_LINE_LENGTHS, _LINE_ANGLES = (6.0, 10.0), 16
_THICKNESS = 1.4  # of a ring or line, once smoothed
_GRID_ERROR = 0.1  # from sampling at the nearest pixels, as a fraction of an octave's variance
_BATCH_SIZE = 256


class _TemplateBank(NamedTuple):
    points: np.ndarray  # (P,) complex offsets at which the maps are sampled
    shapes: np.ndarray  # (T,) names
    sizes: np.ndarray  # (T,)
    weights: np.ndarray  # (T, P) from samples to the amplitude of each shape


class Photometer:
    """Fits blobs, rings and lines, and selects the template with the most significant amplitudes.

    All bands use the same weights, so the colour is correct even if the shape fits badly.
    """

    def __init__(
        self,
        bands: Mapping[str, np.ndarray],
        frame: str,
        resolution_deg: float,
        background_vectors: np.ndarray,
    ) -> None:
        """Calibrate on the RING maps `bands` at random (N, 3) Galactic `background_vectors`."""
        self.bands, self.frame, self.resolution_deg, self.templates = (
            bands,
            frame,
            resolution_deg,
            _create_template_bank(),
        )
        amplitudes, roughness = self._fit_amplitudes(background_vectors)
        self.roughness = np.median(roughness, axis=0) + 1e-30
        self.rms = np.median(np.abs(amplitudes), axis=1, keepdims=True) / 0.6745 + 1e-30
        self.precisions = np.linalg.inv(
            estimate_tyler_covariance(amplitudes / self.rms, 8, ridge=1e-6)
        )

    def __call__(self, vectors: np.ndarray) -> pd.DataFrame:
        """Fit the templates at (N, 3) Galactic `vectors`.

        Returns:
            A table of `amplitude_<band>` in each map's unit, the most significant `band`, the
                `sign` in that band, `shape` and `scale_deg`.
        """
        amplitudes, roughness = self._fit_amplitudes(vectors)
        standardised, rows = amplitudes / self.rms, np.arange(len(vectors))
        best_template = (standardised @ self.precisions * standardised).sum(2).argmax(0)
        # Normalise by the local roughness, or the dust bands would always dominate in cirrus.
        best_band = (
            np.abs(standardised[best_template, rows]) / (roughness / self.roughness).clip(1)
        ).argmax(1)
        names = [f"amplitude_{band}" for band in self.bands]
        return pd.DataFrame(amplitudes[best_template, rows], columns=names).assign(
            band=np.array(list(self.bands))[best_band],
            sign=np.where(amplitudes[best_template, rows, best_band] < 0, "cold", "hot"),
            shape=self.templates.shapes[best_template],
            scale_deg=self.resolution_deg * self.templates.sizes[best_template],
        )

    def _fit_amplitudes(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (shapes, N, bands) amplitudes, and the (N, bands) median step between samples."""
        fitted, steps = [], []
        for samples in map(
            self._sample_maps, np.array_split(vectors, 1 + len(vectors) // _BATCH_SIZE)
        ):
            fitted.append(samples @ self.templates.weights.T)
            # In a Fibonacci spiral, points whose indices differ by 34 are adjacent.
            steps.append(np.median(np.abs(samples[..., 34::8] - samples[..., :-34:8]), axis=2))
        return np.concatenate(fitted, axis=1).T.astype(float), np.concatenate(steps, axis=1).T

    def _sample_maps(self, vectors: np.ndarray) -> np.ndarray:
        """Return (bands, N, points) mean-subtracted values, with 0 for missing pixels."""
        centres = vectors @ get_rotation_from_galactic(self.frame)
        tangents = np.cross(centres, np.eye(3)[np.abs(centres).argmin(1)])
        tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
        axes = np.stack([centres, tangents, np.cross(centres, tangents)], axis=2)
        offsets = self.templates.points * np.radians(self.resolution_deg)
        projected = offsets * np.sinc(np.abs(offsets) / np.pi)
        x, y, z = axes.swapaxes(0, 1) @ [np.cos(np.abs(offsets)), projected.real, projected.imag]
        maps = list(self.bands.values())
        pixels = hp.vec2pix(hp.npix2nside(len(maps[0])), x, y, z)
        samples = np.stack([values.take(pixels) for values in maps])
        is_finite = np.isfinite(samples)
        samples[~is_finite] = 0
        samples -= samples.sum(2, keepdims=True) / is_finite.sum(2, keepdims=True).clip(1)
        return samples * is_finite


@cache
def _create_template_bank() -> _TemplateBank:
    """Compute generalised least-squares weights for a background with equal power per octave."""
    # A Fibonacci spiral: spaced by 0.5 FWHM to radius 6, and increasingly sparse to radius 15.
    indices = np.arange(500)
    radii = np.sqrt(indices / 12) * np.exp(0.85 * (indices / 500) ** 16)
    points = radii * np.exp(1j * np.pi * (3 - np.sqrt(5)) * indices)
    plane = np.column_stack([points.real, points.imag])
    distances = cdist(plane, plane)
    covariance = sum(evaluate_gaussian(distances, np.sqrt(2) * 2**octave) for octave in range(7))
    covariance = covariance + 100 + _GRID_ERROR * np.eye(len(points))
    shapes, sizes, templates = map(np.array, zip(*_iter_templates(points), strict=True))
    weights = np.linalg.solve(covariance, templates.T).T
    weights -= weights.mean(1, keepdims=True)
    weights /= (weights * templates).sum(1, keepdims=True)
    return _TemplateBank(points, shapes, sizes, weights.astype(np.float32))


def _iter_templates(points: np.ndarray) -> Iterator[tuple[str, float, np.ndarray]]:
    for width in _BLOB_WIDTHS:
        yield "blob", width, evaluate_gaussian(np.abs(points), width)
    for diameter in _RING_DIAMETERS:
        yield "ring", diameter, evaluate_gaussian(np.abs(points) - diameter / 2, _THICKNESS)
    for length in _LINE_LENGTHS:
        for step in range(_LINE_ANGLES):
            rotated = points * np.exp(1j * np.pi * step / _LINE_ANGLES)
            along = np.exp2(-((2 * rotated.real / length) ** 4))
            yield "line", length, along * evaluate_gaussian(rotated.imag, _THICKNESS)
