"""Source injection and null simulations for patch models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.data import Injector, SampleData
from anomaly.io.cache import compute_digest
from anomaly.sky.patches.injection import read_truth, write_injected_bands
from anomaly.sky.patches.modified_bands import save_band
from anomaly.sky.patches.null_simulation import simulate_null_bands
from anomaly.sky.patches.scan import PatchScan


@dataclass(frozen=True)
class SkyInjector[Data: SampleData](Injector):
    """Writes modified copies of the smoothed bands to the cache, and opens them as data modules."""

    scan: PatchScan
    load_modified_bands: Callable[[Path], Data]
    load_null_maps: Callable[[Path], Data]

    def inject_sources(self, strengths: Sequence[float], seed: int) -> tuple[Data, pd.DataFrame]:
        scan = self.scan

        def write_bands(directory: Path) -> None:
            rng = np.random.default_rng(seed)
            scanned_deg2 = len(scan.centres) * scan.spacing_deg**2
            area_deg2 = scanned_deg2 if scan.settings.box else scan.sphere.area_deg2
            positions = scan.draw_positions(rng, 500 * len(strengths))
            write_injected_bands(
                directory,
                scan.preparation,
                positions,
                area_deg2,
                strengths,
                scan.resolution_deg,
                rng,
            )

        key = compute_digest(scan.key, list(strengths), seed)
        directory = scan.maps.cache.get_or_build("injections", key, write_bands)
        return self.load_modified_bands(directory), read_truth(directory)

    def create_null_simulation(self, seed: int) -> Data:
        scan = self.scan

        def write_bands(directory: Path) -> None:
            bands, rng = list(scan.preparation.smooth_bands().values()), np.random.default_rng(seed)
            simulated = simulate_null_bands(bands, scan.sphere, scan.resolution_deg, rng)
            for band_index, values in enumerate(simulated):
                save_band(directory, band_index, values)

        key = compute_digest(scan.preparation.key, seed)
        return self.load_modified_bands(
            scan.maps.cache.get_or_build("null-skies", key, write_bands)
        )

    def load_null_simulation(self, location: Path) -> Data:
        return self.load_null_maps(location)
