"""Tests whether maps have the background statistics that a model was trained on.

The background is summarised by its structure function: the covariance across bands of the
differences between pixel pairs, at several separations. Other maps are compatible if their
differences have about unit variance after whitening with that covariance. A constant offset does
not affect differences, so it is measured and subtracted instead.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg

from anomaly.covariance import estimate_tyler_covariance
from anomaly.errors import InputError
from anomaly.sky.maps.scaling import Scaling, compute_median_and_spread

log = logging.getLogger(__name__)

_PAIR_COUNT, _MIN_PAIR_COUNT = 4000, 400
_PROBE_COUNT, _MIN_PROBE_COUNT = 256, 32
_SEPARATION_STEP, _MAX_SEPARATION_DEG = 3.0, 120.0
# Limits on an rms, relative to its value in training.
_STRUCTURE_LIMITS = (1 / 3, 3.0)
_MAX_GRADIENT_RATIO, _GRADIENT_DEG = 5.0, 30.0  # wider than any filter, so it leaks only weakly
_MAX_FINE_RATIO = 2.0  # at the two finest separations, which have little cosmic variance
_SPREAD_LIMITS = (1 / 8, 3.0)  # wider, as the Galactic cut alone changes the spread of dust
_SIMULATION_LIMITS = (0.01, 3.0)  # a null simulation may omit the foregrounds
# A change of relative gain shears the whitened covariance: one axis grows as another shrinks.
_MAX_SHEAR = 1.25
_CALIBRATION_ERROR = 0.005  # relative gain error that is tolerated where bands nearly cancel
_IDENTITY_TOLERANCE = 1e-3
_OFFSET_SIGMAS = 4.0

Profile = Mapping[str, Any]  # primitives, as a checkpoint stores them


@dataclass(frozen=True)
class Background:
    """Random access to the valid pixels of maps, in the model's units."""

    channels: Sequence[str]
    draw_vectors: Callable[[np.random.Generator, int], np.ndarray]  # (N, 3) Galactic, valid
    read_values: Callable[[np.ndarray], np.ndarray]  # (N, channels) at vectors; NaN if invalid

    def measure_profile(self, resolution_deg: float) -> Profile:
        """Return the structure function from `resolution_deg` up, and the values of some pixels."""
        vectors = self.draw_vectors(np.random.default_rng(0), _PAIR_COUNT)
        values = self._read_valid(vectors)
        # Sparse counts are mostly equal, so the robust covariance needs a floor.
        is_sparse = [compute_median_and_spread(column)[1] == 0 for column in values.T]
        floors = values.var(0) * is_sparse
        separation_count = 1 + int(
            np.log(_MAX_SEPARATION_DEG / resolution_deg) / np.log(_SEPARATION_STEP)
        )
        separations_deg = resolution_deg * _SEPARATION_STEP ** np.arange(separation_count)
        covariances = self._measure_covariances(separations_deg.tolist(), floors)
        return {
            "separations_deg": list(covariances),
            "covariances": [covariance.tolist() for covariance in covariances.values()],
            "variance_floors": floors.tolist(),
            "probe_vectors": vectors[:_PROBE_COUNT].tolist(),
            "probe_values": np.nan_to_num(self.read_values(vectors[:_PROBE_COUNT])).tolist(),
        }

    def adapt_scalings(
        self,
        scalings: Mapping[str, Scaling],
        samples: Mapping[str, np.ndarray],
        profile: Profile | None,
        *,
        is_simulation: bool = False,
    ) -> dict[str, Scaling]:
        """Return a training's scalings, shifted to the zero level of these maps.

        Args:
            scalings: The scalings from training, by band.
            samples: Valid pixels of each band, drawn as they were for `scalings`.
            profile: The training's `measure_profile`. Checkpoints before release 0.3 have none,
                so only each band's spread is compared.
            is_simulation: Compare each band separately, and allow a much lower variance.

        Raises:
            InputError: If the background differs from the training's by more than an offset.
        """
        offsets, is_same_sky = self._compare_probes(profile) if profile else ({}, False)
        # The training maps remain compatible under another cut or mask, despite other statistics.
        if profile and not is_same_sky:
            self._validate_structure(profile, is_simulation=is_simulation)
        adapted = {}
        for band, scaling in scalings.items():
            median, spread = compute_median_and_spread(samples[band])
            if spread and scaling.spread and not (profile and profile["covariances"]):
                limits = _SIMULATION_LIMITS if is_simulation else _SPREAD_LIMITS
                _validate_ratio(f"band {band}", spread / scaling.spread, limits)
            difference = median - scaling.median
            shift = offsets.get(band, difference if abs(difference) > scaling.spread else 0.0)
            if shift and not is_simulation:
                log.info("Band %s is offset by %.5g from training; subtracting that.", band, shift)
            adapted[band] = replace(scaling, shift=shift)
        return adapted

    def _read_valid(self, vectors: np.ndarray) -> np.ndarray:
        values = self.read_values(vectors)
        return values[np.isfinite(values).all(1)]

    def _compare_probes(self, profile: Profile) -> tuple[dict[str, float], bool]:
        """Return each channel's offset, and whether nothing else differs from the training's maps.

        There are no offsets if the two footprints hardly overlap.
        """
        expected = np.array(profile["probe_values"])
        differences = self.read_values(np.array(profile["probe_vectors"])) - expected
        differences = differences[np.isfinite(differences).all(1)]
        if len(differences) < _MIN_PROBE_COUNT:
            return {}, False
        offsets = np.median(differences, 0)
        scatter = np.abs(differences - offsets).mean(0)
        is_same_sky = (scatter <= _IDENTITY_TOLERANCE * expected.std(0)).all()
        spreads = np.array([compute_median_and_spread(column)[1] for column in differences.T])
        offsets *= np.abs(offsets) > _OFFSET_SIGMAS * spreads / np.sqrt(len(differences))
        return dict(zip(self.channels, offsets.tolist(), strict=True)), bool(is_same_sky)

    def _measure_covariances(
        self, separations_deg: Sequence[float], floors: np.ndarray
    ) -> dict[float, np.ndarray]:
        """Return the covariance of pair differences at each separation that has enough pairs."""
        rng, covariances = np.random.default_rng(1), {}
        vectors = self.draw_vectors(rng, _PAIR_COUNT)
        tangents = np.cross(vectors, rng.normal(size=vectors.shape))
        tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
        values = self.read_values(vectors)
        for separation_deg in separations_deg:
            angle = np.radians(separation_deg)
            pairs = self.read_values(vectors * np.cos(angle) + tangents * np.sin(angle)) - values
            pairs = pairs[np.isfinite(pairs).all(1)]
            if len(pairs) >= _MIN_PAIR_COUNT and pairs.any(0).all():
                scale = np.abs(pairs).mean(0)  # the estimator's ridge assumes values near 1
                covariance = estimate_tyler_covariance(pairs[pairs.any(1)] / scale) * np.outer(
                    scale, scale
                )
                ridge = floors + _CALIBRATION_ERROR**2 * covariance.diagonal()
                covariances[separation_deg] = covariance + np.diag(ridge)
        return covariances

    def _validate_structure(self, profile: Profile, *, is_simulation: bool) -> None:
        separations_deg = profile["separations_deg"]
        trained = dict(zip(separations_deg, np.array(profile["covariances"]), strict=True))
        actual = self._measure_covariances(separations_deg, np.array(profile["variance_floors"]))
        for separation_deg, covariance in actual.items():
            limits = _get_limits(separation_deg, is_simulation=is_simulation)
            ratios = np.sqrt(covariance.diagonal() / trained[separation_deg].diagonal())
            for channel, ratio in zip(self.channels, ratios, strict=True):
                _validate_ratio(f"band {channel} at {separation_deg:.3g}°", ratio, limits)
        if is_simulation:
            return
        for separation_deg, covariance in actual.items():
            scale = np.sqrt(trained[separation_deg].diagonal())
            pair = (
                matrix / np.outer(scale, scale) for matrix in (covariance, trained[separation_deg])
            )
            variances, weights = linalg.eigh(*pair)
            names = " and ".join(self.channels[n] for n in np.argsort(-abs(weights[:, -1]))[:2])
            subject = f"a combination of bands (mainly {names})" if len(scale) > 1 else names
            subject += f" at {separation_deg:.3g}°"
            min_ratio, max_ratio = _get_limits(separation_deg, is_simulation=False)
            if separation_deg in separations_deg[:2]:
                max_ratio = _MAX_SHEAR if variances[0] < _MAX_SHEAR**-2 else _MAX_FINE_RATIO
            _validate_ratio(subject, np.sqrt(variances[-1]), (min_ratio, max_ratio))


def _get_limits(separation_deg: float, *, is_simulation: bool) -> tuple[float, float]:
    min_ratio, max_ratio = _SIMULATION_LIMITS if is_simulation else _STRUCTURE_LIMITS
    return min_ratio, _MAX_GRADIENT_RATIO if separation_deg > _GRADIENT_DEG else max_ratio


def _validate_ratio(subject: str, rms_ratio: float, limits: tuple[float, float]) -> None:
    if not limits[0] <= rms_ratio <= limits[1]:
        raise InputError(
            f"The maps do not fit the model: the rms of {subject} is {rms_ratio:.3g} times its "
            f"value in training, outside {limits[0]:.3g} to {limits[1]:.3g}. Check the units "
            "(data.units), calibration and band names (data.bands), and subtract any dipole. "
            "Otherwise train on these maps."
        )
