"""The sky positions, overlaps and masked fractions of patches."""

from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.geometry import angle_to_chord, build_positions_from_galactic, to_lon_lat
from anomaly.io.cache import compute_digest
from anomaly.io.files import compute_file_fingerprint
from anomaly.parallel import map_in_threads
from anomaly.samples import Footprints
from anomaly.sky.coverage import MapCoverage
from anomaly.sky.maps.masks import read_mask
from anomaly.sky.patches.scan import PatchScan

_CHUNK_PIXEL_COUNT = 1 << 20


class SkyCoverage(MapCoverage):
    """The coverage of the patches of `scan`."""

    def __init__(self, scan: PatchScan) -> None:
        patch_deg = scan.projection.patch_deg
        super().__init__(scan.maps, scan.is_searched, scan.resolution_deg, patch_deg)
        self.scan = scan

    def get_merge_radius_deg(self, *, at_peaks: bool) -> float:
        patch_deg = self.scan.projection.patch_deg
        peak_radius_deg = self.scan.settings.merge_beams * self.resolution_deg
        return min(peak_radius_deg, patch_deg) if at_peaks else patch_deg

    @property
    def footprints(self) -> Footprints:
        return Footprints(self.scan.centres, angle_to_chord(2 * self.scan.projection.corner_deg))

    def compute_peak_positions(self, x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
        vectors = self.scan.projection.compute_directions(self.scan.centres, x, y)
        return build_positions_from_galactic(*to_lon_lat(vectors))

    def compute_masked_fractions(self, mask: Path) -> np.ndarray:
        frame = self.maps.resolve_mask_frame(mask)
        sky, projection, centres = self.scan.sky, self.scan.projection, self.scan.centres

        def write_fractions(directory: Path) -> None:
            mask_map = read_mask(mask, frame)
            zeros = np.zeros((len(mask_map), 1), np.float32)

            def compute_fractions(chunk: np.ndarray) -> np.ndarray:
                _, valid = projection.cut(sky.values, sky.valid, sky.frame, chunk)
                _, masked = projection.cut(zeros, mask_map, frame, chunk)
                return (masked & valid).sum(axis=(1, 2)) / np.maximum(valid.sum(axis=(1, 2)), 1)

            chunk_count = 1 + len(centres) * projection.size_px**2 // _CHUNK_PIXEL_COUNT
            fractions = map_in_threads(compute_fractions, np.array_split(centres, chunk_count))
            np.save(directory / "fractions.npy", np.concatenate(fractions))

        key = compute_digest(self.scan.key, compute_file_fingerprint(mask), frame)
        directory = self.maps.cache.get_or_build("masks", key, write_fractions)
        return np.load(directory / "fractions.npy")
