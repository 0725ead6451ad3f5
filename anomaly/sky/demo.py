"""The data module for a simulated Planck sky, which is generated on first use."""

from pathlib import Path
from typing import Any, Literal

from anomaly.data import ReferenceFiles
from anomaly.io.cache import Cache, compute_digest
from anomaly.sky.datamodule import SkyData
from anomaly.sky.simulator import simulate_sky
from anomaly.validation import NonNegativeInt, validate_arguments


class DemoSky(SkyData):
    """Simulates seven bands with injected anomalies in the cache.

    Args:
        nside: The HEALPix resolution.
        anomalies: The number of anomalies to inject. None scales it with `nside`.
        sky_settings: The settings of `SkyData`. `seed` also seeds the simulation.
    """

    is_simulated = True

    @validate_arguments("data")
    def __init__(
        self,
        cache: Cache | None = None,
        trained: dict[str, Any] | None = None,
        *,
        nside: Literal[16, 32, 64, 128, 256, 512, 1024, 2048, 4096] = 256,
        anomalies: NonNegativeInt | None = None,
        **sky_settings: Any,
    ) -> None:
        super().__init__(cache, trained, **sky_settings)
        self.nside, self.anomalies = nside, anomalies

    @property
    def directory(self) -> Path:
        """The cache entry with the simulated maps, mask and truth table."""
        parameters = self.nside, self.scan_settings.seed, self.anomalies
        polarised = self.map_settings.stokes == "IQU"
        return self.cache.get_or_build(
            "demo-skies",
            compute_digest(parameters, polarised),
            lambda directory: simulate_sky(directory, *parameters, polarised=polarised),
        )

    def map_paths(self) -> list[Path]:
        return sorted(self.directory.glob("band_*.fits"))

    def list_input_files(self) -> list[Path]:
        return self.map_set.exclusions.files  # the settings fully determine the maps

    @property
    def reference_files(self) -> ReferenceFiles:
        return ReferenceFiles(self.directory / "mask.fits", self.directory / "truth.csv")
