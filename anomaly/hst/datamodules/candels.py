"""`data=candels`: the five CANDELS fields in F814W, downloaded on first use."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from anomaly.data import ReferenceFiles
from anomaly.errors import InputError
from anomaly.hst.catalogue import PAPER_OBJECTS
from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.hst.readers.discovery.inventory import ImageFile
from anomaly.io.cache import Cache
from anomaly.io.download import fetch_files
from anomaly.io.files import to_absolute_path
from anomaly.validation import (
    validate_value,
)

ARCHIVE_URL = "https://archive.stsci.edu/pub/hlsp/candels"
# The archive directory and the file name tag of each field.
FIELDS = {
    "cosmos": ("cosmos/cos-tot/v1.0", "cos-tot"),
    "uds": ("uds/uds-tot/v1.0", "uds-tot"),
    "goods-s": ("goods-s/gs-tot/v1.0", "gs-tot"),
    "goods-n": ("goods-n/gn-tot/v1.0/30mas-acs", "gn-tot-30mas"),
    "egs": ("egs/egs-tot/v1.0/30mas-acs", "egs-tot-30mas"),
}
_FILE_GB = 8


class CandelsData(MosaicData):
    """Downloads the CANDELS mosaics that Shamir (2021) searched, and extracts their sources.

    Args:
        fields: One or more of the names in `FIELDS`.
        folder: The download directory; None is a directory in the cache.
        base_url: The archive, or a mirror of it.
        weighted: Whether to download the weight maps too, which doubles the download.

    See `MosaicData` for the other arguments.
    """

    def __init__(
        self,
        cache: Cache | None = None,
        trained: dict[str, Any] | None = None,
        fields: str | Sequence[str] = tuple(FIELDS),
        folder: str | Path | None = None,
        base_url: str = ARCHIVE_URL,
        weighted: bool = True,
        catalogue: str | Path | None = None,
        size: int | None = None,
        colour: bool | None = None,
        threshold: float = 4.0,
        min_area_px: int = 5,
        join_px: float | None = None,
        clean: bool | None = None,
        reader: int | None = None,
        bin_to: int | None = None,
    ) -> None:
        super().__init__(
            cache,
            trained,
            catalogue=catalogue,
            size=size,
            colour=colour,
            threshold=threshold,
            min_area_px=min_area_px,
            join_px=join_px,
            clean=clean,
            reader=reader,
            bin_to=bin_to,
        )
        names = fields if isinstance(fields, list | tuple) else [fields]
        self.fields = list(dict.fromkeys(str(name).lower().replace("_", "-") for name in names))
        if not self.fields:
            raise InputError(f"data.fields is empty: choose among {', '.join(FIELDS)}.")
        for field in self.fields:
            validate_value("data.fields", field, Literal[*FIELDS])
        validate_value("data.weighted", weighted, bool)
        self.download_directory = to_absolute_path(
            folder or self.cache.root / "downloads" / "candels"
        )
        self.base_url, self.weighted = base_url.rstrip("/"), weighted

    def _list_image_files(self) -> list[ImageFile]:
        urls = {}
        for product in ("drz", "wht") if self.weighted else ("drz",):
            for subdirectory, tag in (FIELDS[field] for field in self.fields):
                name = f"hlsp_candels_hst_acs_{tag}_f814w_v1.0_{product}.fits"
                urls[name] = f"{self.base_url}/{subdirectory}/{name}"
        paths = fetch_files(urls, self.download_directory, _FILE_GB * len(urls))
        weights = dict(zip(self.fields, paths[len(self.fields) :], strict=False))
        return [
            ImageFile(field, path, weights.get(field), -0.5)
            for field, path in zip(self.fields, paths, strict=False)
        ]

    @property
    def reference_files(self) -> ReferenceFiles:
        return ReferenceFiles(catalogue=PAPER_OBJECTS)
