"""The band files of one sky, with the settings that both patches and tiles depend on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anomaly.errors import InputError
from anomaly.io.cache import Cache
from anomaly.io.files import FITS_SUFFIXES, find_files
from anomaly.sky.maps.bands import (
    apply_beams_and_units,
    get_beam_arcmin,
    has_ambiguous_temperature,
    name_bands,
)
from anomaly.sky.maps.exclusions import Exclusions
from anomaly.sky.maps.healpix import get_common_frame
from anomaly.sky.maps.reader import MapFile, read_map_header, validate_frames
from anomaly.sky.patches.geometry import compute_default_resolution_deg
from anomaly.sky.settings import ExclusionSettings, MapSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MapSet:
    """One map file per band. Nothing in this class reads pixel values."""

    cache: Cache
    files: Mapping[str, MapFile]  # by band name
    settings: MapSettings
    exclusion_settings: ExclusionSettings
    trained: dict[str, Any] | None  # the checkpoint's data state
    is_null_simulation: bool

    @property
    def coarsest_nside(self) -> int:
        return min(file.nside for file in self.files.values())

    @property
    def exclusions(self) -> Exclusions:
        settings = self.exclusion_settings
        if settings.exclude_arcmin is None:
            max_beam_deg = max(get_beam_arcmin(file) for file in self.files.values()) / 60
            resolution_deg = compute_default_resolution_deg(self.coarsest_nside)
            radius_deg = max(1.5 * max_beam_deg, resolution_deg)
        else:
            radius_deg = settings.exclude_arcmin / 60
        if not settings.mask:
            mask_frame = "galactic"
        elif self.settings.validate_maps:
            mask_frame = self.resolve_mask_frame(settings.mask)
        else:
            mask_frame = read_map_header(settings.mask).frame
        return Exclusions(settings.mask, settings.exclude, radius_deg, mask_frame)

    def map_paths(self) -> list[Path]:
        """Return the path of each band's file, in band order."""
        return [file.path for file in self.files.values()]

    def resolve_mask_frame(self, path: Path) -> str:
        """Return the coordinate frame of the mask at `path`.

        Raises:
            InputError: The mask or a map has no frame, and the other is not Galactic.
        """
        mask = read_map_header(path, frame=self.settings.frame)
        validate_frames([mask, *self.files.values()])
        return mask.frame

    def read_null_headers(self, location: Path) -> dict[str, MapFile]:
        """Return the files of the null simulation at `location`, by band name.

        Raises:
            InputError: `location`, a directory or a single file, does not have the same bands.
        """
        paths, bands = find_files("null_maps", location, FITS_SUFFIXES), list(self.files)
        if len(paths) != len(bands):
            raise InputError(
                f"null_maps: {location} holds {len(paths)} maps, but the data has "
                f"{len(bands)} bands. Provide one directory with all bands for each simulation."
            )
        frame = self.settings.frame or get_common_frame(file.frame for file in self.files.values())
        headers = [read_map_header(path, self.settings.column, frame) for path in paths]
        null_files = name_bands(headers, bands if len(paths) == 1 else self.settings.bands, bands)
        if set(null_files) != set(bands):
            raise InputError(
                f"null_maps: {location} holds bands {', '.join(null_files)}, not "
                f"{', '.join(bands)}. Name its files like those of data.maps, or set FREQ."
            )
        # A simulation has the band's frequency and beam, regardless of its header.
        return {
            band: replace(
                null_files[band],
                frequency=file.frequency,
                beam_arcmin=file.beam_arcmin,
                unit=null_files[band].unit or file.unit,
            )
            for band, file in self.files.items()
        }


def read_band_headers(
    paths: Sequence[Path], settings: MapSettings, trained: dict[str, Any] | None
) -> dict[str, MapFile]:
    """Read the header of each of `paths`, and return the files by band name.

    Raises:
        InputError: A header is invalid, or the bands differ from those in `trained`.
    """
    headers = [
        read_map_header(path, settings.column, settings.frame, settings.ordering) for path in paths
    ]
    if settings.validate_maps:
        validate_frames(headers)
    else:
        headers = [replace(file, needs_validation=False) for file in headers]
    trained_bands = list((trained or {}).get("scalings", ()))
    headers = apply_beams_and_units(headers, settings.beams_arcmin, settings.units)
    files = name_bands(headers, settings.bands, trained_bands)
    for file in filter(has_ambiguous_temperature, files.values()):
        log.warning(
            "%s: the unit %s may be a thermodynamic or a brightness temperature, so it is not "
            "converted to fluxes. Set data.units to a unit such as K_CMB or mK_RJ.",
            file.path.name,
            file.unit,
        )
    if trained is not None and set(files) != set(trained_bands):
        raise InputError(
            f"The checkpoint was trained on bands {', '.join(trained_bands)}, but the maps are "
            f"{', '.join(files)}. Provide the same bands, or name them in the order of the files "
            "with data.bands=[...]."
        )
    return files
