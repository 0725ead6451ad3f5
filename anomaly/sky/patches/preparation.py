"""Smooths, cuts and scales maps for patch models, and caches the results.

Smoothed bands are separate cache entries, so changing the cut or scaling does not repeat the
smoothing.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from anomaly.io.arrays import create_memmap
from anomaly.io.cache import Cache, compute_digest
from anomaly.io.files import compute_file_fingerprint
from anomaly.progress import track_progress
from anomaly.sky.maps.bands import compute_unit_factor
from anomaly.sky.maps.exclusions import Exclusions
from anomaly.sky.maps.healpix import compute_latitude_mask, get_common_frame, regrid, sample_map
from anomaly.sky.maps.indexed_map import IndexedMap
from anomaly.sky.maps.reader import MapFile, create_no_valid_pixel_error, read_values
from anomaly.sky.maps.scaling import Scaling, fit_scaling
from anomaly.sky.maps.smoothing import Smoother
from anomaly.sky.maps.validation import mark_missing, validate_independent_channels
from anomaly.sky.patches.background import Background, Profile
from anomaly.sky.patches.centres import ValidSphere

log = logging.getLogger(__name__)

_CHUNK_SIZE = 1 << 16
_SAMPLE_SIZE = 1 << 20


@dataclass(frozen=True)
class PreparedSky:
    """Read-only memory maps in RING order, which all workers and ranks share."""

    values: np.ndarray  # (npix, bands) float32, scaled, and 0 where invalid
    valid: np.ndarray  # (npix,) bool: present in every band, and outside the cut
    frame: str
    scalings: dict[str, Scaling]


@dataclass(frozen=True)
class Preparation:
    """The preparation parameters. The output has the finest band's Nside and the common frame."""

    cache: Cache
    files: Mapping[str, MapFile]
    smooth_deg: float
    galactic_cut_deg: float
    linear: bool
    zeros: str = "auto"
    trained_scalings: Mapping[str, Scaling] | None = None
    trained_units: Mapping[str, str] | None = None
    exclusions: Exclusions = field(default_factory=Exclusions)
    trained_background: Profile | None = None
    is_null_simulation: bool = False

    @property
    def nside(self) -> int:
        return max(file.nside for file in self.files.values())

    @property
    def frame(self) -> str:
        return get_common_frame(file.frame for file in self.files.values())

    @cached_property
    def key(self) -> str:
        trained = self.trained_scalings, self.trained_background, self.is_null_simulation
        return compute_digest(self._cut_key, self.linear, trained, self.unit_factors)

    @cached_property
    def unit_factors(self) -> dict[str, float]:
        """The factors that convert each file's unit to the model's."""
        units = self.trained_units or {}
        return {
            band: compute_unit_factor(file, units.get(band, ""))
            for band, file in self.files.items()
        }

    def smooth_bands(self) -> dict[str, np.ndarray]:
        """Return the smoothed, uncut bands on the common grid, in file units, NaN if missing."""
        smoother = Smoother(self.smooth_deg, self.nside)
        return {band: self._load_smoothed_band(band, smoother) for band in self.files}

    def load(self) -> PreparedSky:
        """Memory-map the scaled bands, after preparing whatever the cache lacks."""
        cut_directory = self.cache.get_or_build("cuts", self._cut_key, self._write_cut)
        valid = np.load(cut_directory / "valid.npy", mmap_mode="r")
        scalings = self._load_scalings(cut_directory)
        # Keyed by the scaling constants, so that detection reuses the stack from training.
        key = compute_digest(self._cut_key, scalings, self.unit_factors)
        stack = self.cache.get_or_build(
            "skies", key, lambda directory: self._write_stack(directory, valid, scalings)
        )
        values = np.load(stack / "values.npy", mmap_mode="r")
        return PreparedSky(np.asarray(values), np.asarray(valid), self.frame, scalings)

    def open_background(self, valid: np.ndarray) -> Background:
        """Return access to the smoothed bands at the `valid` pixels, in the model's units."""
        bands, factors = self.smooth_bands().values(), np.array(list(self.unit_factors.values()))

        def read_values(vectors: np.ndarray) -> np.ndarray:
            values = np.column_stack([sample_map(band, self.frame, vectors) for band in bands])
            is_valid = sample_map(valid, self.frame, vectors)
            return np.where(is_valid[:, None], values * factors, np.nan)

        return Background(list(self.files), ValidSphere(valid, self.frame).draw, read_values)

    @cached_property
    def _band_keys(self) -> dict[str, str]:
        parameters = self.smooth_deg, self.nside, self.frame, self.zeros, self.exclusions.key
        return {
            band: compute_digest(
                compute_file_fingerprint(file.path),
                file.column,
                file.frame,
                file.nested,
                file.needs_validation,
                parameters,
            )
            for band, file in self.files.items()
        }

    @property
    def _cut_key(self) -> str:
        return compute_digest(list(self._band_keys.items()), float(self.galactic_cut_deg))

    def _load_smoothed_band(self, band: str, smoother: Smoother) -> np.ndarray:
        file = self.files[band]

        def write_entry(directory: Path) -> None:
            log.info("Smoothing band %s (%s) by %.3g°.", band, file.path.name, self.smooth_deg)
            values = read_values(file)
            sky = IndexedMap(file.nside, False, None, values)
            mark_missing(
                sky, file, self.zeros, self.exclusions, has_other_bands=len(self.files) > 1
            )
            if self.exclusions.files:
                pixels = np.arange(len(values), dtype=np.int32)
                values[
                    ~self.exclusions.find_included(pixels, file.nside, file.frame, nested=False)
                ] = np.nan
                if np.isnan(values).all():
                    raise create_no_valid_pixel_error(self.files, self.galactic_cut_deg)
            smoothed = regrid(smoother(values), file.frame, self.nside, self.frame)
            np.save(directory / "values.npy", smoothed)

        directory = self.cache.get_or_build("bands", self._band_keys[band], write_entry)
        return np.asarray(np.load(directory / "values.npy", mmap_mode="r"))

    def _write_cut(self, directory: Path) -> None:
        """Save the validity map, and a sample of each band's valid pixels."""
        bands = self.smooth_bands()
        valid = compute_latitude_mask(self.nside, self.frame, self.galactic_cut_deg)
        for values in bands.values():
            valid &= np.isfinite(values)
        if not valid.any():
            raise create_no_valid_pixel_error(self.files, self.galactic_cut_deg)
        step = (valid.sum() // _SAMPLE_SIZE) | 1  # odd, to avoid aliasing with the ring lengths
        pixels = np.flatnonzero(valid)[::step]
        samples = {
            f"{self.files[band].path} (band {band})": values[pixels]
            for band, values in bands.items()
        }
        if all(file.needs_validation for file in self.files.values()):
            validate_independent_channels(samples)
        np.save(directory / "valid.npy", valid)
        np.save(directory / "sample.npy", np.stack(list(samples.values())))

    def _load_scalings(self, cut_directory: Path) -> dict[str, Scaling]:
        def write_entry(directory: Path) -> None:
            scalings = {
                band: asdict(scaling) for band, scaling in self._fit_scalings(cut_directory).items()
            }
            (directory / "scalings.json").write_text(json.dumps(scalings))

        path = self.cache.get_or_build("scalings", self.key, write_entry) / "scalings.json"
        return {band: Scaling(**fields) for band, fields in json.loads(path.read_text()).items()}

    def _fit_scalings(self, cut_directory: Path) -> dict[str, Scaling]:
        samples = dict(zip(self.files, np.load(cut_directory / "sample.npy"), strict=True))
        if self.trained_scalings is not None:
            return self.open_background(
                np.load(cut_directory / "valid.npy", mmap_mode="r")
            ).adapt_scalings(
                {band: self.trained_scalings[band] for band in samples},
                {band: sample * self.unit_factors[band] for band, sample in samples.items()},
                self.trained_background,
                is_simulation=self.is_null_simulation,
            )
        scalings = {band: fit_scaling(x, band, linear=self.linear) for band, x in samples.items()}
        for band, scaling in scalings.items():
            log.info("Band %s is scaled by eq. %d.", band, scaling.equation)
        return scalings

    def _write_stack(
        self, directory: Path, valid: np.ndarray, scalings: dict[str, Scaling]
    ) -> None:
        bands = self.smooth_bands()
        stack = create_memmap(directory / "values.npy", np.float32, (len(valid), len(bands)))
        for start in track_progress(range(0, len(valid), _CHUNK_SIZE), "Scaling", leave=False):
            chunk = slice(start, start + _CHUNK_SIZE)
            for band_index, (band, values) in enumerate(bands.items()):
                scaled = scalings[band].apply(values[chunk] * self.unit_factors[band])
                stack[chunk, band_index] = np.where(valid[chunk], scaled, 0)
