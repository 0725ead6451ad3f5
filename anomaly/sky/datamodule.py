"""The data module for HEALPix maps."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self, cast

import numpy as np
import pandas as pd
import torch

from anomaly.data import Originals, Presentation, SampleData
from anomaly.errors import InputError
from anomaly.geometry import build_positions_from_galactic, to_lon_lat
from anomaly.io.cache import Cache
from anomaly.io.files import FITS_SUFFIXES, PathSpec, find_files
from anomaly.samples import SHAPES, Batch, ImageLayout
from anomaly.sky.catalogue.datamodule import SkyObjects
from anomaly.sky.map_set import MapSet, read_band_headers
from anomaly.sky.maps.reader import MapFile
from anomaly.sky.patches.centres import COVER_RADIUS, draw_accepted_points
from anomaly.sky.patches.coverage import SkyCoverage
from anomaly.sky.patches.device_maps import DeviceMaps, fits_on_device
from anomaly.sky.patches.geometry import PAPER_PATCH_FWHMS, PatchGeometry
from anomaly.sky.patches.injector import SkyInjector
from anomaly.sky.patches.photometry import SkyPhotometry
from anomaly.sky.patches.preparation import Preparation, PreparedSky
from anomaly.sky.patches.projection import Gnomonic
from anomaly.sky.patches.scan import PatchScan
from anomaly.sky.presentation import create_presentation, format_position_ids
from anomaly.sky.settings import (
    ExclusionSettings,
    Frame,
    Interpolation,
    MapSettings,
    ScanSettings,
    Stokes,
    ZeroHandling,
    parse_box,
    resolve_file,
)
from anomaly.sky.tiles.tiling import SkyTiling

log = logging.getLogger(__name__)


class SkyData(SampleData):
    """Serves gnomonic patches of HEALPix maps. `tiled` returns the same maps as tiles.

    The keyword arguments are the `data.*` settings of `conf/data/sky.yaml` and `healpix.yaml`.
    The constructor validates them, and reads no map.

    Args:
        cache: Stores the prepared maps. None uses the default cache directory.
        trained: The `trained_state` of a checkpoint's data, which these maps must match.
        maps: A file, directory, glob or list, with one band per file.
        validate_maps: Not a setting. Migrations pass False to open a run of release 0.2 or older,
            which did not check ordering, frames, tapers or linear dependence between bands.

    Raises:
        InputError: A setting is invalid, or conflicts with `trained`.
    """

    def __init__(
        self,
        cache: Cache | None = None,
        trained: dict[str, Any] | None = None,
        *,
        maps: PathSpec | None = None,
        bands: Sequence[object] | None = None,
        column: str | int | None = None,
        frame: Frame | None = None,
        ordering: str | None = None,
        zeros: ZeroHandling = "auto",
        stokes: Stokes = "I",
        beams_arcmin: Sequence[float] | float | None = None,
        units: Sequence[str] | str | None = None,
        galactic_cut_deg: float = 5.0,
        mask: str | Path | None = None,
        exclude: str | Path | None = None,
        exclude_arcmin: float | None = None,
        smooth_deg: float | None = None,
        patch_deg: float | None = None,
        patch_beams: float | None = None,
        patch_pixels: int | None = None,
        scaling: Literal["paper", "linear"] | None = None,
        box_icrs: Sequence[float] | None = None,
        box_galactic: Sequence[float] | None = None,
        stride: float = 0.5,
        random_patches: int = 0,
        seed: int = 0,
        interpolation: Interpolation = "nearest",
        merge_beams: float = PAPER_PATCH_FWHMS / 2,
        shapes: Sequence[str] | str = SHAPES,
        validate_maps: bool = True,
    ) -> None:
        super().__init__(cache, trained)
        self.maps = maps
        lowercase_ordering = cast(Literal["ring", "nested"], ordering and str(ordering).lower())
        self.map_settings = MapSettings(
            bands,
            column,
            frame,
            lowercase_ordering,
            zeros,
            stokes,
            beams_arcmin,
            units,
            validate_maps,
        )
        self.exclusion_settings = ExclusionSettings(
            galactic_cut_deg,
            resolve_file("data.mask", mask),
            resolve_file("data.exclude", exclude),
            exclude_arcmin,
        )
        box = parse_box(box_icrs, box_galactic)
        shapes = [shapes] if isinstance(shapes, str) else list(shapes)
        self.scan_settings = ScanSettings(
            box, stride, random_patches, seed, interpolation, merge_beams, shapes
        )
        self._geometry = PatchGeometry(smooth_deg, patch_deg, patch_beams, patch_pixels, scaling)
        self._min_size_deg = smooth_deg
        self._modified_directory: Path | None = None
        self._device_maps: DeviceMaps | None = None
        self._is_null_simulation = False
        if trained is not None:
            if "scalings" not in trained:
                raise InputError("The checkpoint was not trained on HEALPix maps. Check data=.")
            if "geometry" in trained:
                self._geometry = self._geometry.merge_checkpoint(trained["geometry"])

    def __getstate__(self) -> dict[str, object]:
        """Drop the cached properties, so that loader workers memory-map the cache themselves."""
        cached = {name for name, item in vars(SkyData).items() if isinstance(item, cached_property)}
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in cached - {"files"}}

    def map_paths(self) -> list[Path]:
        """Return one file per band. Override this to select or download the files."""
        return find_files("data.maps", self.maps, FITS_SUFFIXES)

    def list_input_files(self) -> list[Path]:
        return self.map_set.map_paths() + self.map_set.exclusions.files

    @cached_property
    def files(self) -> dict[str, MapFile]:
        """The map files, by band name."""
        return read_band_headers(self.map_paths(), self.map_settings, self.trained)

    @property
    def map_set(self) -> MapSet:
        settings = self.map_settings, self.exclusion_settings
        return MapSet(self.cache, self.files, *settings, self.trained, self._is_null_simulation)

    @cached_property
    def scan(self) -> PatchScan:
        if self.map_settings.stokes != "I" or self.scan_settings.shapes != list(SHAPES):
            raise InputError("data.stokes and data.shapes need model=multiscale.")
        geometry = self._geometry.resolve_defaults(self.map_set.coarsest_nside)
        return PatchScan(self.map_set, geometry, self.scan_settings, self._modified_directory)

    @property
    def geometry(self) -> dict[str, Any]:
        return self.scan.geometry

    @property
    def resolution_deg(self) -> float:
        return self.scan.resolution_deg

    @property
    def projection(self) -> Gnomonic:
        return self.scan.projection

    @property
    def preparation(self) -> Preparation:
        return self.scan.preparation

    @property
    def sky(self) -> PreparedSky:
        return self.scan.sky

    @property
    def key(self) -> str:
        return self.scan.key

    @property
    def layout(self) -> ImageLayout:
        size_px = self.projection.size_px
        resolution_px = self.resolution_deg / self.projection.pixel_deg
        core_px = COVER_RADIUS * self.scan_settings.stride * size_px
        return ImageLayout(tuple(self.files), size_px, resolution_px, core_px)

    @cached_property
    def samples(self) -> pd.DataFrame:
        table = build_positions_from_galactic(*to_lon_lat(self.scan.centres))
        table.insert(0, "id", format_position_ids(table))
        return table

    def cut_patches(self, centres: np.ndarray, rows: np.ndarray | None = None) -> Batch:
        """Return the patches at (N, 3) Galactic `centres`, in channels-last memory format."""
        if self._device_maps:
            image, valid = self._device_maps.cut_patches(self.projection, centres)
        else:
            sky, bilinear = self.sky, self.scan_settings.interpolation == "bilinear"
            arrays = self.projection.cut(
                sky.values, sky.valid, sky.frame, centres, bilinear=bilinear
            )
            image, valid = map(torch.from_numpy, arrays)
        row = torch.full((len(centres),), -1) if rows is None else torch.tensor(rows)
        return Batch(row, image.permute(0, 3, 1, 2), valid[:, None])

    def read(self, rows: np.ndarray) -> Batch:
        return self.cut_patches(self.scan.centres[rows], rows)

    def draw(self, rng: np.random.Generator, count: int, *, held_out: bool) -> Batch:
        split = self.scan.split
        propose_centres = split.draw_validation if held_out else split.draw_training
        return self.cut_patches(draw_accepted_points(propose_centres, rng, count))

    def linearize_images(self, images: torch.Tensor) -> torch.Tensor:
        bands = zip(self.files, images.unbind(1), strict=True)
        return torch.stack([self.sky.scalings[band].linearize(image) for band, image in bands], 1)

    def move_to_device(self, device: torch.device) -> Self:
        """Return a view that cuts nearest-pixel patches on `device`, if the maps fit there."""
        # A subclass that overrides a reader expects tensors on the host.
        readers = "cut_patches", "read", "draw"
        is_overridden = any(getattr(type(self), n) is not getattr(SkyData, n) for n in readers)
        if is_overridden or self.scan_settings.interpolation != "nearest":
            return self
        sky, uploaded = self.sky, self._uploaded_maps
        if device not in uploaded:
            if not fits_on_device(sky.values, device):
                return self
            uploaded[device] = DeviceMaps(sky.values, sky.valid, sky.frame, device)
        view = copy.copy(self)
        vars(view).update(vars(self), _device_maps=uploaded[device])
        return view

    @cached_property
    def _uploaded_maps(self) -> dict[torch.device, DeviceMaps]:
        return {}

    def trained_state(self) -> dict[str, Any]:
        return self.trained or self._fitted_state

    @cached_property
    def _fitted_state(self) -> dict[str, Any]:
        background = self.preparation.open_background(self.sky.valid)
        return {
            "geometry": self.geometry,
            "background": background.measure_profile(self.resolution_deg),
            "scalings": {band: asdict(scaling) for band, scaling in self.sky.scalings.items()},
            "units": {band: file.unit for band, file in self.files.items()},
        }

    def with_modified_bands(self, directory: Path) -> Self:
        """Return a copy with the same scalings that reads the smoothed bands in `directory`."""
        modified = copy.copy(self)  # drops the cached properties
        scalings = {band: asdict(scaling) for band, scaling in self.sky.scalings.items()}
        modified.trained = self.trained_state() | {"scalings": scalings}
        modified._modified_directory = directory
        return modified

    def with_null_maps(self, location: Path, trained: dict[str, Any] | None = None) -> Self:
        """Return a copy that reads the null simulation at `location`.

        Args:
            location: A directory with all bands, or the file of the only band.
            trained: The state that the simulation must match. None uses this data's.
        """
        simulation = copy.copy(self)
        simulation.files = self.map_set.read_null_headers(location)
        simulation.trained = self.trained_state() if trained is None else trained
        simulation._is_null_simulation = True
        return simulation

    def tiled(self) -> SkyObjects:
        unused = [name for name, value in asdict(self._geometry).items() if value is not None]
        unused += ["random_patches"] if self.scan_settings.random_patches else []
        for name in sorted(set(unused) - {"smooth_deg"}):
            log.warning("data.%s applies to patches, which this model does not use.", name)
        return self._create_objects()

    def _create_objects(self) -> SkyObjects:
        return SkyObjects(
            SkyTiling(self.map_set, self.scan_settings.box, self._min_size_deg),
            self.scan_settings.shapes,
            is_simulated=self.is_simulated,
            list_input_files=self.list_input_files,
            get_reference_files=partial(getattr, self, "reference_files"),
            load_null_maps=self._load_null_objects,
        )

    def _load_null_objects(self, location: Path, trained: dict[str, Any]) -> SkyObjects:
        return self.with_null_maps(location, trained)._create_objects()

    @property
    def coverage(self) -> SkyCoverage:
        return SkyCoverage(self.scan)

    @property
    def injector(self) -> SkyInjector[Self]:
        return SkyInjector(self.scan, self.with_modified_bands, self.with_null_maps)

    @cached_property
    def photometry(self) -> SkyPhotometry:
        return SkyPhotometry(self.scan)

    @property
    def originals(self) -> Originals:
        from anomaly.sky.originals import SkyOriginals  # slow to import, and rarely needed

        return SkyOriginals(self.map_set, self.coverage, self.samples)

    @property
    def presentation(self) -> Presentation:
        return create_presentation("patch", self.projection.pixel_deg)
