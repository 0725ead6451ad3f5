"""The band units of HEALPix maps, shared by the photometry of patches and of objects."""

from collections.abc import Mapping

from astropy import units

from anomaly.data import Photometry
from anomaly.sky.maps.reader import MapFile
from anomaly.sky.maps.standard_units import to_standard_unit


class MapPhotometry(Photometry):
    """Takes brightness from the last of `files`, the highest frequency, where dust is brightest."""

    def __init__(self, files: Mapping[str, MapFile]) -> None:
        super().__init__(tuple(files)[-1:])
        self.files = files

    @property
    def band_units(self) -> dict[str, str]:
        return {band: file.unit for band, file in self.files.items() if file.unit}

    def to_standard_unit(self, stated_unit: str) -> units.UnitBase | None:
        return to_standard_unit(stated_unit) or super().to_standard_unit(stated_unit)
