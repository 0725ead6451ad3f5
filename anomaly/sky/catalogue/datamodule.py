"""The data module for tile models, whose samples are the objects that the model detects."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from anomaly.data import Originals, Presentation, ReferenceFiles
from anomaly.data.tiled import Peaks, TiledData
from anomaly.errors import InputError
from anomaly.geometry import POSITION_COLUMNS, to_unit_vectors
from anomaly.io.cache import compute_digest
from anomaly.samples import SHAPES, Batch, FeatureTable, ImageLayout, Tiles
from anomaly.sky.catalogue.coverage import ObjectCoverage
from anomaly.sky.catalogue.injector import ObjectInjector
from anomaly.sky.catalogue.object_table import create_object_table, find_distinct_objects
from anomaly.sky.catalogue.photometry import ObjectPhotometry
from anomaly.sky.presentation import create_presentation
from anomaly.sky.tiles.tiling import SkyTiling

_IMAGE_SIZE_PX, _ROUND_OBJECT_PX = 40, 6  # the image width, and the target size of an object in it
_THIN_OBJECT_PX = 14  # larger pixels would average out a line or a ring
_NULL_VALUE_BUDGET, _MAX_DEFAULT_NULL_COUNT = 1_000_000, 2
_OBJECT_COLUMN_PATTERN = "|".join(
    ["id", *POSITION_COLUMNS, "name|shape|sign|scale_deg|band|snr|significance|(amplitude|flux)_.*"]
)


class SkyObjects(TiledData):
    """Serves tiles to a model, and the detected objects as samples. Use `SkyData.tiled`.

    Args:
        tiling: The tiles of the maps.
        shapes: The shapes of the objects to list.
        is_simulated: Whether the maps are simulated.
        list_input_files: Returns the user's files that are read.
        get_reference_files: Returns the default mask and catalogue for evaluation.
        load_null_maps: Opens a null simulation, given its location and a checkpoint state.
    """

    def __init__(
        self,
        tiling: SkyTiling,
        shapes: Sequence[str],
        *,
        is_simulated: bool,
        list_input_files: Callable[[], list[Path]],
        get_reference_files: Callable[[], ReferenceFiles],
        load_null_maps: Callable[[Path, dict[str, Any]], "SkyObjects"],
    ) -> None:
        super().__init__(tiling.map_set.cache, tiling.map_set.trained)
        self.tiling, self.maps, self.shapes = tiling, tiling.map_set, shapes
        self.is_simulated = is_simulated
        self._list_input_files, self._get_reference_files = list_input_files, get_reference_files
        self._load_null_maps = load_null_maps
        self._find_peaks: Callable[[], Peaks] | None = None
        self._peaks_key = ""

    def __getstate__(self) -> dict[str, object]:
        """Drop the peak finder and its results from copies and from loader workers."""
        results = "_peaks", "objects", "samples", "photometry"
        state = {
            name: value for name, value in super().__getstate__().items() if name not in results
        }
        return state | {"_find_peaks": None}

    @property
    def layout(self) -> ImageLayout:
        levels = self.tiling.levels
        return ImageLayout(
            tuple(self.tiling.channels),
            _IMAGE_SIZE_PX,
            min(levels[0].point_px),
            _ROUND_OBJECT_PX / 2,
            levels,
        )

    @property
    def tiles_key(self) -> str:
        return self.tiling.key

    @property
    def key(self) -> str:
        return compute_digest(self.tiles_key, self._peaks_key, self.shapes)

    def list_input_files(self) -> list[Path]:
        return self._list_input_files()

    def trained_state(self) -> dict[str, Any]:
        return self.tiling.trained_state()

    @property
    def tile_count(self) -> int:
        return len(self.tiling.tiles)

    @property
    def default_null_simulation_count(self) -> int:
        values = self.tiling.maps[self.tiling.grids[0].nside].values.size
        return int(np.clip(_NULL_VALUE_BUDGET // values, 1, _MAX_DEFAULT_NULL_COUNT))

    def read_tile(self, row: int) -> Tiles:
        return self.tiling.read_tile(row)

    def draw(self, rng: np.random.Generator, count: int, *, held_out: bool) -> list[Tiles]:
        """Ignore `held_out`: tiles are too wide to split, and tile models have few parameters."""
        return self.tiling.draw_tiles(rng, count)

    def with_peaks(self, peaks: Callable[[], Peaks], key: str) -> Self:
        view = copy.copy(self)
        view._find_peaks, view._peaks_key = peaks, key
        return view

    def with_objects(self, scores: pd.DataFrame) -> Self:
        view = copy.copy(self)
        view.objects = scores.filter(regex=f"^({_OBJECT_COLUMN_PATTERN})$")
        return view

    @cached_property
    def _peaks(self) -> Peaks:
        assert self._find_peaks is not None, "call with_peaks or with_objects first"
        return self._find_peaks()

    def _select_objects(self, copy: int) -> dict[str, np.ndarray]:
        objects = find_distinct_objects(self.tiling, self._peaks, copy)
        is_requested = np.isin(objects["shape"], [SHAPES.index(shape) for shape in self.shapes])
        return {name: array[is_requested] for name, array in objects.items()}

    @cached_property
    def objects(self) -> pd.DataFrame:
        """The samples with their `significance`, in descending order."""
        objects = self._select_objects(0)
        if not len(objects["snr"]):
            raise InputError(
                "The search found no peak. Check data.shapes, data.box_icrs and data.box_galactic."
            )
        return create_object_table(self.tiling, objects)

    @cached_property
    def samples(self) -> pd.DataFrame:
        return self.objects.drop(columns="significance")

    def get_significances(self, copy: int) -> dict[str, np.ndarray]:
        if copy:
            objects = self._select_objects(copy)
            significance, is_point = (
                objects["significance"],
                objects["shape"] == SHAPES.index("point"),
            )
        else:
            significance = self.objects["significance"].to_numpy()
            is_point = (self.objects["shape"] == "point").to_numpy()
        return {"point": significance[is_point], "extended": significance[~is_point]}

    @property
    def features(self) -> FeatureTable:
        objects = self.objects
        amplitudes = objects.filter(regex="^amplitude_")
        columns = {
            **dict(np.arcsinh(amplitudes / amplitudes.abs().median().replace(0, 1)).items()),
            "log_size": np.log(objects["scale_deg"]),
            "log_snr": np.log1p(objects["snr"]),
            **{f"is_{shape}": objects["shape"] == shape for shape in SHAPES},
        }
        values = np.column_stack(list(columns.values())).astype(np.float32)
        significance = objects["significance"].to_numpy()
        return FeatureTable(values, list(columns), stats={"significance": significance})

    def read(self, rows: np.ndarray) -> Batch:
        """Render each object at the pyramid level that best matches its size."""
        selected, levels = self.objects.iloc[rows], self._select_display_levels(rows)
        centres = to_unit_vectors(selected["glon"], selected["glat"])
        renderings = [
            self.tiling.render_image(int(n), c, _IMAGE_SIZE_PX)
            for n, c in zip(levels, centres, strict=True)
        ]
        image, coverage = (
            torch.from_numpy(np.stack(array)) for array in zip(*renderings, strict=True)
        )
        valid = coverage[:, None] > 0.3
        return Batch(torch.tensor(rows), image * valid, valid)

    def compute_widths_deg(self, rows: np.ndarray) -> np.ndarray:
        pixels_deg = np.array([grid.pixel_deg for grid in self.tiling.grids])
        return _IMAGE_SIZE_PX * pixels_deg[self._select_display_levels(rows)]

    def _select_display_levels(self, rows: np.ndarray) -> np.ndarray:
        grids, sizes_deg = self.tiling.grids, self.objects["scale_deg"].to_numpy()[rows]
        is_round = self.objects["shape"].iloc[rows].isin(["point", "blob"]).to_numpy()
        sizes_deg = np.where(is_round, sizes_deg, sizes_deg / 2)  # to resolve thin structure
        sizes_px = sizes_deg[:, None] / [grid.pixel_deg for grid in grids]
        target_px = np.where(is_round, _ROUND_OBJECT_PX, _THIN_OBJECT_PX)[:, None]
        return np.abs(np.log(sizes_px / target_px)).argmin(1)

    @property
    def coverage(self) -> ObjectCoverage:
        return ObjectCoverage(self.tiling, lambda: self.objects)

    @property
    def injector(self) -> ObjectInjector["SkyObjects"]:
        return ObjectInjector(
            self.tiling,
            self._with_modified_pyramid,
            lambda location: self._load_null_maps(location, self.trained_state()),
        )

    def _with_modified_pyramid(self, directory: Path) -> "SkyObjects":
        modified = copy.copy(self)  # drops the search and its results
        modified.tiling, modified._peaks_key = self.tiling.with_modified_pyramid(directory), ""
        return modified

    @cached_property
    def photometry(self) -> ObjectPhotometry:
        return ObjectPhotometry(self.tiling, lambda: self.objects)

    @property
    def originals(self) -> Originals:
        from anomaly.sky.originals import SkyOriginals  # slow to import, and rarely needed

        return SkyOriginals(self.maps, self.coverage, self.samples)

    @property
    def presentation(self) -> Presentation:
        return create_presentation("peak", self.tiling.grids[0].pixel_deg)

    @property
    def reference_files(self) -> ReferenceFiles:
        return self._get_reference_files()
