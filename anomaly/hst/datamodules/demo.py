"""`data=hst_demo`: a simulated mosaic with known peculiar galaxies."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from anomaly.data import ReferenceFiles
from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.hst.readers.discovery.inventory import ImageFile
from anomaly.hst.simulator.mosaic import simulate_mosaic
from anomaly.io.cache import Cache, compute_digest
from anomaly.validation import (
    NonNegativeInt,
    validate_arguments,
)

log = logging.getLogger(__name__)


class DemoData(MosaicData):
    """Simulates a mosaic into the cache, and extracts its sources.

    Args:
        seed: The seed of the simulation.
        side_px: The mosaic width. The default holds about 1,500 sources.

    See `MosaicData` for the other arguments.
    """

    is_simulated = True

    @validate_arguments("data", {"reader": "reader"})
    def __init__(
        self,
        cache: Cache | None = None,
        trained: dict[str, Any] | None = None,
        seed: NonNegativeInt = 0,
        side_px: Annotated[int, Field(ge=512, le=100_000)] = 5616,
        size: int | None = None,
        colour: bool | None = None,
        clean: bool | None = None,
        reader: int | None = None,
        bin_to: int | None = None,
    ) -> None:
        super().__init__(
            cache, trained, size=size, colour=colour, clean=clean, reader=reader, bin_to=bin_to
        )
        self.seed, self.side_px = seed, side_px

    @cached_property
    def directory(self) -> Path:
        """The cache entry that holds `hst_demo.fits` and `truth.csv`."""

        def build_entry(directory: Path) -> None:
            log.info("Simulating a mosaic of %d × %d pixels.", self.side_px, self.side_px)
            truth = simulate_mosaic(directory / "hst_demo.fits", self.side_px, self.seed)
            truth.to_csv(directory / "truth.csv", index=False)

        return self.cache.get_or_build(
            "hst_demo", compute_digest(self.seed, self.side_px), build_entry
        )

    def _list_image_files(self) -> list[ImageFile]:
        return [ImageFile("hst_demo.fits", self.directory / "hst_demo.fits")]

    def list_input_files(self) -> list[Path]:
        return []  # the settings determine the data

    @property
    def reference_files(self) -> ReferenceFiles:
        return ReferenceFiles(catalogue=self.directory / "truth.csv")
