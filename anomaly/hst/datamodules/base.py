"""The base class of the galaxy data modules."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field, SkipValidation

from anomaly.data import Originals, Presentation, SampleData, Shard
from anomaly.errors import InputError
from anomaly.hst.readers.bands import GREY
from anomaly.hst.readers.calibration import Calibration, collect_calibrations
from anomaly.hst.readers.discovery.multiband import MultibandImage
from anomaly.hst.readers.options import ReaderOptions
from anomaly.hst.readers.stores.array_stores import Origin
from anomaly.hst.simulator.profiles import PSF_FWHM_PX
from anomaly.hst.stamps.batch import make_stamp_batch
from anomaly.hst.stamps.transform import StampTransform, choose_model_bands
from anomaly.io.cache import Cache
from anomaly.io.code_digest import compute_plugin_digest
from anomaly.samples import RGB, Batch, ImageLayout
from anomaly.validation import (
    validate_arguments,
)

log = logging.getLogger(__name__)

_DEFAULT_SIZE, _MIN_BINNED_SIZE = 122, 32
_MEMORY_CACHE_BYTES = 2**30
_MAX_LOGGED_ERRORS = 20
# Cached attributes that a copy recomputes, since its pixels may differ.
_UNPICKLED_ATTRIBUTES = "shards", "_extraction_results", "_frame_sources", "_stamp_cache"

PAPER_CLASSES = (
    *("detached_segment", "edge_on_dust_lane", "embedded_point_source", "lens", "linear_feature"),
    *("one_arm", "ring", "tidal_pair", "other"),
)


class GalaxyData(SampleData):
    """Provides square stamps with values in [0, 1], each centred on a source.

    Args:
        cache: The disk cache; None uses the default one.
        trained: The data state of a checkpoint, which fixes `size`, `colour` and the bands.
        size: The stamp width in pixels; None is 122.
        colour: False gives greyscale stamps, true never does, and None keeps the input bands.
        reader_options: How the files are read.
        bin_to: The maximum width of the model input. Wider stamps are binned.

    Raises:
        InputError: If an argument is invalid or conflicts with `trained`.
    """

    @validate_arguments("data")
    def __init__(
        self,
        cache: Cache | None,
        trained: dict[str, Any] | None,
        size: Annotated[int, Field(ge=16, le=1024)] | None,
        colour: bool | None,
        reader_options: SkipValidation[ReaderOptions],
        bin_to: Annotated[int, Field(ge=_MIN_BINNED_SIZE, le=1024)] | None,
    ) -> None:
        super().__init__(cache, trained)
        if trained is not None and trained.get("kind") != "galaxies":
            raise InputError(
                "The checkpoint was not trained on galaxies. "
                "Use data of the checkpoint's type, or train on these images."
            )
        self.reader_options = reader_options
        self.size: int = self._resolve_setting("size", size, _DEFAULT_SIZE)
        self.bin_to = bin_to
        default_colour = False if reader_options.emulate_format1 else None
        self.colour: bool | None = self._resolve_setting("colour", colour, default_colour)

    def _resolve_setting(self, name: str, value: object, default: object) -> Any:
        """Return `value`, or else the checkpoint's setting `name`, or else `default`."""
        if value is None:
            return self.trained[name] if self.trained else default
        if self.trained is not None and value != self.trained[name]:
            raise InputError(
                f"data.{name}={value} conflicts with the checkpoint's {self.trained[name]}. "
                "Remove the setting, or train again."
            )
        return value

    @property
    def _transform_settings(self) -> object:
        """The settings, other than the reader options, that determine a stamp's pixels."""
        return self.size, self.bin_to, self.colour, self.trained

    @abstractmethod
    def _iter_band_sets(self) -> Iterable[tuple[str, ...]]:
        """Yield the band names of each mosaic, stamp file or store."""

    @abstractmethod
    def _measure_band_units(self) -> dict[str, float]:
        """Return the typical noise of each band."""

    def _list_multiband_images(self) -> list[MultibandImage]:
        """Return the mosaics or stamp files, whose headers may state flux scales."""
        return []

    def _collect_calibrations(self) -> dict[str, Calibration]:
        """Return each band's flux scale, and reject images whose colours it would shift."""
        if self.layout.bands == GREY or self.reader_options.allow_mixed_types:
            return {}
        return collect_calibrations(
            (image.calibrations for image in self._list_multiband_images()),
            (self.trained or {}).get("band_calibrations", {}),
        )

    def _sample_linearity(self) -> set[bool]:
        """Return whether the inputs hold linear counts (True), stretched pictures, or both."""
        return {True, False}

    @cached_property
    def domains(self) -> list[str]:
        names = {True: "galaxy images in linear counts", False: "stretched galaxy pictures"}
        return sorted(names[is_linear] for is_linear in self._sample_linearity())

    def _build_shards(self) -> list[Shard] | None:
        """Return the shards, or None if the features are cached as one table."""
        return None

    @abstractmethod
    def _read_stamps(self, rows: np.ndarray, stamp_transform: StampTransform) -> np.ndarray:
        """Return (rows, bands, size, size) float32 stamps in [0, 1], with NaN for no data."""

    @property
    @abstractmethod
    def pixel_deg(self) -> float | None:
        """The pixel scale of a stamp of width `size`, or None if the stamps do not share one."""

    @property
    def _stored_size_px(self) -> int:
        """The width of the largest stamp as stored."""
        return self.size

    @cached_property
    def layout(self) -> ImageLayout:
        size_px = self._binned_size or self.size
        return ImageLayout(
            self._choose_bands(), size_px, PSF_FWHM_PX * size_px / self.size, core_px=size_px / 3
        )

    @cached_property
    def _binned_size(self) -> int | None:
        if self.trained is not None:
            return self.trained.get("binned_size")
        return self.bin_to and min(
            self.bin_to, self.size, max(self._stored_size_px, _MIN_BINNED_SIZE)
        )

    def _choose_bands(self) -> tuple[str, ...]:
        if self.trained is None:
            return choose_model_bands(self._iter_band_sets(), self.colour)
        bands = tuple(self.trained.get("bands", RGB if self.colour else GREY))
        if bands not in (GREY, RGB):
            available_bands = {band for names in self._iter_band_sets() for band in names}
            if not available_bands & set(bands):
                raise InputError(
                    f"The model was trained on the bands {', '.join(bands)}, and data.images has "
                    f"{', '.join(sorted(available_bands - {''})) or 'no named band'}. "
                    "Name them in data.bands, or train on these images."
                )
        return bands

    @cached_property
    def stamp_transform(self) -> StampTransform:
        self._collect_calibrations()
        bands, units = self.layout.bands, (self.trained or {}).get("band_units")
        if not units:
            units = {} if bands == GREY else self._measure_band_units()
        is_format1, is_binned = self.reader_options.emulate_format1, bool(self._binned_size)
        return StampTransform(bands, self.layout.side, units, is_format1, is_binned)

    @cached_property
    def shards(self) -> list[Shard] | None:
        """The shards, or None for a user's subclass, since they would bypass its overrides."""
        return None if compute_plugin_digest(type(self)) else self._build_shards()

    def read(self, rows: np.ndarray) -> Batch:
        rows = np.array(rows, np.int64)
        return make_stamp_batch(rows, self._read_stamps(rows, self.stamp_transform))

    def read_for_display(self, rows: np.ndarray) -> Batch:
        rows = np.array(rows, np.int64)
        return make_stamp_batch(
            rows,
            self._read_stamps(rows, replace(self.stamp_transform, size=self.size, binned=False)),
        )

    def draw(self, rng: np.random.Generator, count: int, *, held_out: bool) -> Batch:
        """Draw non-artefact stamps with random flips and 90° rotations. 10% are held out.

        Args:
            rng: The source of the rows and their orientations.
            count: The number of stamps, which are drawn with replacement.
            held_out: Whether to draw from the held-out split instead of the training split.
        """
        rows = rng.choice(self._split_rows[held_out], count)
        stamps = self._read_cached_stamps(rows)
        for stamp, orientation in zip(stamps, rng.integers(8, size=count), strict=True):
            stamp[:] = np.rot90(
                stamp[..., ::-1] if orientation >= 4 else stamp, orientation, axes=(1, 2)
            ).copy()
        return make_stamp_batch(rows, stamps)

    def _read_cached_stamps(self, rows: np.ndarray) -> np.ndarray:
        """Read `rows` through a bounded memory cache, since training draws them repeatedly."""
        stamp_cache: dict[int, np.ndarray] = vars(self).setdefault("_stamp_cache", {})
        missing_rows = np.array(
            sorted({row for row in rows.tolist() if row not in stamp_cache}), np.int64
        )
        stamps = self._read_stamps(missing_rows, self.stamp_transform)
        new_stamps = dict(zip(missing_rows.tolist(), stamps, strict=True))
        if len(stamp_cache) * 4 * math.prod(self.stamp_transform.shape) < _MEMORY_CACHE_BYTES:
            stamp_cache.update(new_stamps)
        return np.stack(
            [new_stamps[row] if row in new_stamps else stamp_cache[row] for row in rows.tolist()]
        )

    @cached_property
    def _split_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The training rows and the held-out rows."""
        rows = (
            self.non_artefact_rows
            if len(self.non_artefact_rows) > 1
            else np.arange(len(self.samples))
        )
        if len(rows) < 2:
            raise InputError("data.images has one source; training needs at least two. Add images.")
        rows = np.random.default_rng(0).permutation(rows)
        held_out_count = max(1, len(rows) // 10)
        return rows[held_out_count:], rows[:held_out_count]

    @property
    def non_artefact_rows(self) -> np.ndarray:
        return np.flatnonzero(self.samples["artefact"] == "")

    def trained_state(self) -> dict[str, Any]:
        bands: dict[str, Any] = {"bands": list(self.layout.bands)}
        bands["band_units"] = dict(self.stamp_transform.units)
        if calibrations := self._collect_calibrations():
            bands["band_calibrations"] = {
                band: [list(pair) for pair in pairs] for band, pairs in calibrations.items()
            }
        sizes = {"size": self.size, "binned_size": self._binned_size}
        kind = {"kind": "galaxies", "domains": self.domains}
        return kind | {"colour": self.layout.bands != GREY} | sizes | bands

    def get_origin(self, row: int) -> Origin:
        """Return the files that hold the sample in `row`, or its array store and row there."""
        raise InputError(f"{type(self).__name__} must implement get_origin() to export cut-outs.")

    @property
    def originals(self) -> Originals:
        from anomaly.hst.originals import StampOriginals  # slow to import, and rarely needed

        return StampOriginals(
            self.cache,
            lambda: self.samples,
            self.get_origin,
            lambda: self.coverage.match_radius_deg,
        )

    @property
    def presentation(self) -> Presentation:
        links = ("simbad", "aladin", "sdss", "panstarrs")
        pixel_deg = self.pixel_deg and self.pixel_deg * self.size / self.layout.side
        return Presentation(
            "galaxy", "gray", pixel_deg, "icrs", links, PAPER_CLASSES, is_colour=True
        )

    def __getstate__(self) -> dict[str, object]:
        """Omit the tables from a pickle: a loader worker reads them from the cache."""
        state = super().__getstate__()
        return {
            name: value
            for name, value in state.items()
            if not isinstance(value, pd.DataFrame) and name not in _UNPICKLED_ATTRIBUTES
        }


def log_skipped_inputs(error_messages: list[str]) -> None:
    """Log one warning with the first of `error_messages`."""
    if error_messages:
        omitted_count = len(error_messages) - _MAX_LOGGED_ERRORS
        lines = error_messages[:_MAX_LOGGED_ERRORS] + [
            f"And {omitted_count:,} more: see skipped.txt."
        ] * (omitted_count > 0)
        log.warning("Skipped %d of the inputs:\n%s", len(error_messages), "\n".join(lines))
