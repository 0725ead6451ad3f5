"""Photometry on the smoothed maps of a patch model, in the units of the files."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.data import BandPixels
from anomaly.geometry import to_unit_vectors
from anomaly.sky.maps.score_map import ScoreMap
from anomaly.sky.patches.centres import draw_accepted_points
from anomaly.sky.patches.profile_fitting import Photometer
from anomaly.sky.patches.scan import PatchScan
from anomaly.sky.photometry import MapPhotometry


class SkyPhotometry(MapPhotometry):
    """Fits profiles to candidates, and writes the score map of `scan`."""

    def __init__(self, scan: PatchScan) -> None:
        super().__init__(scan.maps.files)
        self.scan = scan

    def sample_band_pixels(self, count: int) -> dict[str, BandPixels]:
        sky = self.scan.sky
        pixels = np.sort(np.random.default_rng(0).choice(np.flatnonzero(sky.valid), count))
        smoothed, scaled = self.scan.preparation.smooth_bands(), sky.values[pixels]
        return {
            band: BandPixels(smoothed[band][pixels], scaled[:, band_index])
            for band_index, band in enumerate(self.files)
        }

    def measure_candidates(self, candidates: pd.DataFrame) -> pd.DataFrame:
        vectors = to_unit_vectors(candidates["glon"], candidates["glat"])
        return self._photometer(vectors).set_index(candidates.index)

    def write_maps(self, directory: Path, scores: np.ndarray) -> None:
        self._score_map.write(directory / "score_map.fits", scores)

    @cached_property
    def _photometer(self) -> Photometer:
        scan = self.scan
        background_vectors = draw_accepted_points(scan.sphere.draw, np.random.default_rng(0), 1000)
        bands = scan.preparation.smooth_bands()
        return Photometer(bands, scan.sky.frame, scan.resolution_deg, background_vectors)

    @cached_property
    def _score_map(self) -> ScoreMap:
        scan = self.scan
        is_random = scan.settings.random_patches > 0
        radius_deg = scan.projection.patch_deg / 2 if is_random else scan.spacing_deg
        return ScoreMap(scan.centres, scan.spacing_deg, radius_deg, scan.is_searched)
