"""The data module for the paper's data: seven Planck PR2 frequency maps and the UT78 mask."""

import logging
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from anomaly.data import ReferenceFiles
from anomaly.errors import InputError
from anomaly.io.cache import Cache
from anomaly.io.download import download_file, fetch_files
from anomaly.io.files import to_absolute_path
from anomaly.sky.datamodule import SkyData

log = logging.getLogger(__name__)

ARCHIVE_URL = "https://irsa.ipac.caltech.edu/data/Planck/release_2/all-sky-maps/maps/"
MAPS = (
    "LFI_SkyMap_070_2048_R2.01_full.fits",
    *(f"HFI_SkyMap_{ghz}_2048_R2.02_full.fits" for ghz in (100, 143, 217, 353, 545, 857)),
)
# UT78 has two file names and two possible archive directories, relative to that of the maps.
MASK_NAMES = (
    "COM_CMB_IQU-common-field-MaskInt_2048_R2.01.fits",
    "COM_Mask_CMB-IQU-common-field-MaskInt_2048_R2.01.fits",
)
MASK_DIRECTORIES = ("../../ancillary-data/masks/", "component-maps/cmb/")
SIZE_GB = 11


class PlanckData(SkyData):
    """Downloads the Planck maps on first use.

    Args:
        folder: The directory that holds or receives the files. None uses the cache.
        base_url: The URL of IRSA's PR2 map directory, or of a mirror.
        sky_settings: The settings of `SkyData`.
    """

    def __init__(
        self,
        cache: Cache | None = None,
        trained: dict[str, Any] | None = None,
        *,
        folder: str | None = None,
        base_url: str = ARCHIVE_URL,
        **sky_settings: Any,
    ) -> None:
        super().__init__(cache, trained, **sky_settings)
        self.directory = to_absolute_path(folder or self.cache.root / "downloads" / "planck")
        self.base_url = base_url.rstrip("/")

    def map_paths(self) -> list[Path]:
        return fetch_files(
            {name: f"{self.base_url}/{name}" for name in MAPS}, self.directory, SIZE_GB
        )

    @property
    def reference_files(self) -> ReferenceFiles:
        return ReferenceFiles(mask=lambda: self._ut78_path)

    @cached_property
    def _ut78_path(self) -> Path | None:
        """The path of the mask, downloaded if necessary. None, with a warning, if that fails."""
        for name in MASK_NAMES:
            if (self.directory / name).is_file():
                return self.directory / name
        log.info("Downloading the UT78 mask to %s.", self.directory)
        errors = []
        for url_directory, name in product(MASK_DIRECTORIES, MASK_NAMES):
            try:
                download_file(
                    urljoin(f"{self.base_url}/", url_directory + name), self.directory / name
                )
            except InputError as error:
                errors.append(error)
            else:
                return self.directory / name
        log.warning("The run is not judged against the UT78 mask. %s Or set mask=.", errors[0])
        return None
