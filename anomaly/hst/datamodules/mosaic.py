"""`data=mosaic`: stamps cut on demand around the sources in one or more large images."""

import copy
import logging
import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from anomaly.data import Originals, ReferenceFiles, Shard
from anomaly.errors import InputError
from anomaly.geometry import build_positions_from_icrs, to_unit_vectors
from anomaly.hst.catalogue import (
    PAPER_OBJECTS,
    get_catalogue_ids,
    rename_conflicting_columns,
    resolve_catalogue_path,
)
from anomaly.hst.coverage import MosaicCoverage
from anomaly.hst.datamodules.base import GalaxyData, log_skipped_inputs
from anomaly.hst.extraction.detection import ExtractionOptions
from anomaly.hst.extraction.duplicates import select_unique_rows
from anomaly.hst.extraction.frame_sources import FrameSources
from anomaly.hst.extraction.tiled_detection import load_sources, make_strip_entries, save_sources
from anomaly.hst.injector import MosaicInjector
from anomaly.hst.readers import size_limits
from anomaly.hst.readers.discovery.contents import DiscoveredImages, discover_images
from anomaly.hst.readers.discovery.file_roles import NoiseMapFiles
from anomaly.hst.readers.discovery.inventory import IMAGE_SUFFIXES, ImageFile
from anomaly.hst.readers.discovery.multiband import MultibandImage
from anomaly.hst.readers.frames import Frame, PositionIndex, open_frames
from anomaly.hst.readers.options import NameSetting, ReaderOptions
from anomaly.hst.readers.pixels.pixel_types import PixelType, validate_single_pixel_type
from anomaly.hst.stamps.transform import StampTransform, compute_typical_noise
from anomaly.io.cache import Cache, compute_digest
from anomaly.io.files import (
    FITS_SUFFIXES,
    PathSpec,
    compute_file_fingerprint,
    escape_undecodable,
    find_files,
)
from anomaly.io.parallel_cache import build_unclaimed_entries, find_missing_entries
from anomaly.io.tables import parse_positions, read_table
from anomaly.progress import track_progress
from anomaly.validation import (
    PositiveFloat,
    validate_value,
)

log = logging.getLogger(__name__)

_MEASURED_COLUMNS = ["artefact", "image", "x", "y", "size_px", "flux"]
_SCALE_TOLERANCE = 0.05  # relative; a mosaic within it of the target scale is not resampled
_MIN_STAMP_SIZE_PX = 8


class MosaicData(GalaxyData):
    """Detects the sources in mosaics, or takes them from a catalogue, and cuts their stamps.

    Args:
        images: A file, directory, glob or list. Noise maps and bands among them are paired.
        weights: Inverse-variance maps, one for each image.
        rms: RMS maps, instead of `weights`.
        catalogue: A table of RA and Dec to use instead of the detected sources.
        threshold: The detection threshold, in σ above the sky.
        min_area_px: The minimum number of pixels above `threshold`.
        join_px: The distance within which connected detections form one source. 0 never joins; None
            is `size` / 3.
        pixel_arcsec: The pixel scale of the stamps; None is that of the median mosaic.

    See `GalaxyData` for `cache`, `trained`, `size`, `colour` and `bin_to`, and
    `ReaderOptions.from_settings` for the other arguments.
    """

    def __init__(
        self,
        cache: Cache | None = None,
        trained: dict[str, Any] | None = None,
        images: PathSpec | None = None,
        weights: PathSpec | None = None,
        rms: PathSpec | None = None,
        catalogue: str | Path | None = None,
        size: int | None = None,
        colour: bool | None = None,
        threshold: float = 4.0,
        min_area_px: int = 5,
        join_px: float | None = None,
        bands: NameSetting = None,
        science: NameSetting = None,
        bad_bits: int | None = None,
        pixel_arcsec: float | None = None,
        clean: bool | None = None,
        reader: int | None = None,
        bin_to: int | None = None,
        pixel_type: PixelType | None = None,
    ) -> None:
        reader_options = ReaderOptions.from_settings(
            science, bands, bad_bits, clean, reader, pixel_type
        )
        super().__init__(cache, trained, size, colour, reader_options, bin_to)
        if pixel_arcsec is not None:
            pixel_arcsec = validate_value("data.pixel_arcsec", pixel_arcsec, PositiveFloat)
        if weights and rms:
            raise InputError("data.weights and data.rms are both set: set only one.")
        self.pixel_arcsec = pixel_arcsec
        self.images, self.weights, self.rms = images, weights, rms
        self.extraction = ExtractionOptions(
            threshold, min_area_px, self.size / 3 if join_px is None else join_px
        )
        self.catalogue = resolve_catalogue_path(catalogue)

    def _find_noise_maps(self) -> NoiseMapFiles | None:
        setting, power = ("data.rms", 1.0) if self.rms else ("data.weights", -0.5)
        spec = self.rms or self.weights
        return (
            NoiseMapFiles(setting, find_files(setting, spec, FITS_SUFFIXES), power)
            if spec
            else None
        )

    def _list_image_files(self) -> list[ImageFile]:
        noise_maps = self._find_noise_maps()
        paths = find_files("data.images", self.images, IMAGE_SUFFIXES)
        paths = [path for path in paths if not (noise_maps and path in noise_maps.paths)] or paths
        return self.reader_options.list_image_files(paths, self.images)

    def list_input_files(self) -> list[Path]:
        paths = [path for file in self._list_image_files() for path in (file.path, file.noise_path)]
        noise_maps = self._find_noise_maps()
        return [
            path
            for path in (*paths, *(noise_maps.paths if noise_maps else ()), self.catalogue)
            if path
        ]

    @cached_property
    def _contents(self) -> DiscoveredImages:
        files, noise_maps = self._list_image_files(), self._find_noise_maps()
        contents = discover_images(
            files, self.reader_options, self.cache, is_stamps=False, noise_maps=noise_maps
        )
        if not contents.multiband_images:
            message = f"data.images: {files[0].path} holds no image. Provide a mosaic."
            raise InputError(contents.skipped[0] if contents.skipped else message)
        return contents

    @cached_property
    def _open_results(self) -> list[Frame | InputError]:
        return open_frames(self._contents.multiband_images, self.reader_options, self.cache)

    @cached_property
    def frames(self) -> list[Frame]:
        """The mosaics that could be opened."""
        frames = [frame for frame in self._open_results if isinstance(frame, Frame)]
        if not frames:
            raise InputError(str(self._open_results[0]))
        if not self.reader_options.allow_mixed_types:
            validate_single_pixel_type(
                [frame.name for frame in frames if not frame.is_linear],
                [frame.name for frame in frames if frame.is_linear],
            )
        return frames

    def _iter_band_sets(self) -> Iterator[tuple[str, ...]]:
        return (multiband_image.band_names for multiband_image in self._contents.multiband_images)

    def _list_multiband_images(self) -> list[MultibandImage]:
        return self._contents.multiband_images

    def _sample_linearity(self) -> set[bool]:
        return {frame.is_linear for frame in self.frames}

    def _measure_band_units(self) -> dict[str, float]:
        """Return each band's noise; rounded for several mosaics, so that it rarely changes."""
        linear_sources = [
            frame_sources
            for frame_sources in self._frame_sources.values()
            if frame_sources.frame.is_linear
        ]
        units = compute_typical_noise(
            pair
            for frame_sources in linear_sources
            for pair in zip(
                frame_sources.frame.band_names,
                frame_sources.detections.compute_median_noise(),
                strict=True,
            )
        )
        if len(linear_sources) < 2:
            return units
        return {band: 2 ** (round(4 * math.log2(unit)) / 4) for band, unit in units.items()}

    @property
    def key(self) -> str:
        catalogue = self.catalogue and compute_file_fingerprint(self.catalogue)
        frames = [(frame.name, frame.key) for frame in self.frames]
        return compute_digest(
            "mosaic", frames, catalogue, self.extraction, self._transform_settings, self.pixel_deg
        )

    @cached_property
    def pixel_deg(self) -> float | None:
        """The scale set by `pixel_arcsec`, or else that of the median mosaic."""
        scales = [frame.pixel_deg for frame in self.frames if frame.pixel_deg]
        if not scales:
            return None
        return self.pixel_arcsec / 3600 if self.pixel_arcsec else statistics.median_low(scales)

    def compute_widths_deg(self, rows: np.ndarray) -> np.ndarray:
        frames = (
            self.frames[frame_index] for frame_index in self.sources["frame"].to_numpy()[rows]
        )
        return np.array(
            [self.compute_stamp_size_px(frame) * (frame.pixel_deg or np.nan) for frame in frames]
        )

    def compute_stamp_size_px(self, frame: Frame) -> int:
        """Return the stamp width in pixels of `frame`."""
        if self.reader_options.emulate_format1 or not (frame.pixel_deg and self.pixel_deg):
            return self.size
        size_px = self.size * self.pixel_deg / frame.pixel_deg
        if not _MIN_STAMP_SIZE_PX <= size_px <= size_limits.STAMP.side_px:
            raise InputError(
                f"{frame.name} has pixels of {3600 * frame.pixel_deg:.3g}″, too far from the "
                f"{3600 * self.pixel_deg:.3g}″ of data.pixel_arcsec. Search it separately."
            )
        return self.size if abs(size_px / self.size - 1) < _SCALE_TOLERANCE else round(size_px)

    @cached_property
    def _catalogue_table(self) -> pd.DataFrame:
        """The user's catalogue."""
        assert self.catalogue is not None
        return read_table(self.catalogue)

    @cached_property
    def _catalogue_positions(self) -> Mapping[int, tuple[np.ndarray, ...]]:
        """The catalogue rows in each frame that has any, by frame index: (rows, x, y, RA, Dec)."""
        ra, dec = (
            parse_positions(self._catalogue_table, str(self.catalogue))[["ra", "dec"]].to_numpy().T
        )
        matches = enumerate(
            map(PositionIndex(ra, dec).locate_in_frame, track_progress(self.frames, "Matching"))
        )
        positions = {
            index: (rows, x, y, ra[rows], dec[rows]) for index, (rows, x, y) in matches if len(rows)
        }
        if not positions:
            raise InputError(
                f"data.catalogue: no row of {self.catalogue} lies on data.images. "
                "Check that the images have a WCS and cover the catalogue's field."
            )
        return positions

    def _make_frame_sources(
        self, frame: Frame, catalogue_positions: tuple[np.ndarray, ...] | None
    ) -> FrameSources:
        size_px = self.compute_stamp_size_px(frame)
        extraction = replace(
            self.extraction, join_px=self.extraction.join_px * (size_px / self.size)
        )
        return FrameSources(frame, extraction, size_px, catalogue_positions)

    @cached_property
    def _extraction_results(self) -> dict[int, FrameSources | InputError]:
        """The sources of each frame, or the error that prevented detection, by frame index."""
        positions: dict[int, tuple[np.ndarray, ...] | None] = dict.fromkeys(range(len(self.frames)))
        if self.catalogue:
            positions = {
                frame_index: position[1:]
                for frame_index, position in self._catalogue_positions.items()
            }
        requested = {
            index: self._make_frame_sources(self.frames[index], position)
            for index, position in positions.items()
        }
        pending = [
            frame_sources
            for frame_sources in requested.values()
            if find_missing_entries(self.cache, [frame_sources.entry])
        ]
        if pending:
            log.info("Finding sources: %d of %d mosaics are left.", len(pending), len(requested))
        strips = [
            strip
            for frame_sources in pending
            for strip in make_strip_entries(frame_sources.frame, frame_sources.extraction)
        ]
        build_unclaimed_entries(self.cache, strips, "Sources")
        build_unclaimed_entries(
            self.cache, [frame_sources.entry for frame_sources in pending], "Artefacts"
        )
        results: dict[int, FrameSources | InputError] = dict(requested)
        for frame_index, frame_sources in requested.items():
            try:
                self.cache.get_or_build(*frame_sources.entry)
            except InputError as error:
                results[frame_index] = error
        return results

    @cached_property
    def _frame_sources(self) -> dict[int, FrameSources]:
        successful = {
            index: frame_sources
            for index, frame_sources in self._extraction_results.items()
            if isinstance(frame_sources, FrameSources)
        }
        if not successful:
            raise InputError(str(next(iter(self._extraction_results.values()))))
        return successful

    @property
    def searched_frames(self) -> list[Frame]:
        """The frames, excluding any that source detection, if it has run, found damaged."""
        results = vars(self).get("_extraction_results", {})
        return [
            frame
            for index, frame in enumerate(self.frames)
            if not isinstance(results.get(index), InputError)
        ]

    @property
    def skipped_inputs(self) -> list[str]:
        results = *self._open_results, *self._extraction_results.values()
        error_messages = [
            escape_undecodable(str(result)) for result in results if isinstance(result, InputError)
        ]
        return self._contents.skipped + error_messages

    def _build_shards(self) -> list[Shard]:
        shards = [
            shard
            for frame_sources in self._frame_sources.values()
            for shard in frame_sources.build_shards(self.stamp_transform)
        ]
        if not shards:
            raise self._make_no_sources_error()
        return shards

    @property
    def shard_row_indices(self) -> np.ndarray:
        return self.sources["shard_row_index"].to_numpy()

    @cached_property
    def sources(self) -> pd.DataFrame:
        """The samples in pixel coordinates. With a catalogue, the index is the catalogue row."""
        # Detect before taking the cache lock, so that all ranks share the work.
        key = compute_digest(self.key, list(self._frame_sources))
        directory = self.cache.get_or_build(
            "samples",
            key,
            lambda staging_directory: save_sources(self._merge_sources(), staging_directory),
        )
        return load_sources(directory).set_index("index")

    def _merge_sources(self) -> pd.DataFrame:
        """Concatenate the sources of all frames, keeping the best detection of each."""
        tables = [
            frame_sources.load_table().assign(frame=frame_index)
            for frame_index, frame_sources in self._frame_sources.items()
        ]
        sources = pd.concat(tables, ignore_index=True).rename_axis("shard_row_index").reset_index()
        if sources.empty:
            raise self._make_no_sources_error()
        if self.catalogue:
            sources["index"] = np.concatenate(
                [self._catalogue_positions[index][0] for index in self._frame_sources]
            )
            by_quality = sources.sort_values("quality", ascending=False, kind="stable")
            return by_quality.drop_duplicates("index").sort_values("index")
        frames, quality = sources["frame"].to_numpy(), sources["quality"].to_numpy()
        scales_deg = np.array([frame.pixel_deg or np.nan for frame in self.frames])[frames]
        radii = np.radians(np.maximum(sources["size_px"].to_numpy(), 5) * scales_deg)
        rows = select_unique_rows(
            to_unit_vectors(sources["ra"], sources["dec"]), radii, frames, quality
        )
        return sources.iloc[rows].assign(index=np.arange(len(rows)))

    def _make_no_sources_error(self) -> InputError:
        return InputError(
            f"data.images: no source reaches {self.extraction.threshold:g}σ in "
            f"{self.frames[0].name}{' or the others' if len(self.frames) > 1 else ''}. "
            "Lower data.threshold, or use other images."
        )

    @cached_property
    def samples(self) -> pd.DataFrame:
        sources = self.sources
        log_skipped_inputs(self.skipped_inputs)
        names = pd.array([frame.name for frame in self.frames], str)[sources["frame"].to_numpy()]
        sources = sources.assign(image=names)
        table = build_positions_from_icrs(sources["ra"], sources["dec"]).set_index(sources.index)
        table = table.join(sources[_MEASURED_COLUMNS])
        if self.catalogue:
            if skipped := len(self._catalogue_table) - len(table):
                log.warning(
                    "Skipped %d rows of %s: they are outside the valid pixels.",
                    skipped,
                    self.catalogue,
                )
            ids = get_catalogue_ids(self._catalogue_table).iloc[table.index].to_numpy()
            table = table.join(
                rename_conflicting_columns(
                    self._catalogue_table.reset_index(drop=True), _MEASURED_COLUMNS
                )
            )
        else:
            ids = _make_pixel_ids(table)
        table.insert(0, "id", ids)
        return table.reset_index(drop=True)

    def _read_stamps(self, rows: np.ndarray, stamp_transform: StampTransform) -> np.ndarray:
        frames, x, y = (self.sources[name].to_numpy()[rows] for name in ("frame", "x", "y"))
        stamps = np.empty((len(rows), *stamp_transform.shape), np.float32)
        for frame_index in np.unique(frames).tolist():
            is_in_frame = frames == frame_index
            stamps[is_in_frame] = self._frame_sources[frame_index].read_stamps(
                x[is_in_frame], y[is_in_frame], stamp_transform
            )
        return stamps

    def get_origin(self, row: int) -> MultibandImage:
        return self.frames[self.sources["frame"].iloc[row]].multiband_image

    @property
    def originals(self) -> Originals:
        from anomaly.hst.originals import MosaicOriginals  # slow to import, and rarely needed

        return MosaicOriginals(
            self.cache,
            lambda: self.samples,
            self.get_origin,
            lambda: self.coverage.match_radius_deg,
            lambda: self.pixel_deg,
            self.size,
            None if self.catalogue else lambda: self.searched_frames,
        )

    @property
    def coverage(self) -> MosaicCoverage:
        return MosaicCoverage(
            lambda: self.samples,
            lambda: self.pixel_deg,
            self.size,
            lambda: self.searched_frames,
            merge_neighbours=bool(self.extraction.join_px) and not self.catalogue,
        )

    @property
    def injector(self) -> MosaicInjector:
        return MosaicInjector(
            lambda: self.samples,
            lambda: [self._make_frame_sources(frame, None) for frame in self.frames],
            self._copy_with_frames,
        )

    def _copy_with_frames(self, frames: list[Frame]) -> Self:
        data = copy.copy(self)  # `__getstate__` omits the tables, so the copy rebuilds them
        vars(data).pop("_split_rows", None)
        data.frames = frames
        return data

    @property
    def reference_files(self) -> ReferenceFiles:
        paper = pd.read_csv(PAPER_OBJECTS)
        covered = self.coverage.contains(paper["ra"].to_numpy(), paper["dec"].to_numpy()).any()
        return ReferenceFiles(catalogue=PAPER_OBJECTS if covered else None)


def _make_pixel_ids(table: pd.DataFrame) -> pd.Series:
    """Return ids such as `field.fits@1204_377`, with `_2` for a second source on that pixel."""
    pixels = table[["x", "y"]].round().astype(int)
    ids = table["image"] + "@" + pixels["x"].astype(str) + "_" + pixels["y"].astype(str)
    occurrences = pixels.groupby([table["image"], "x", "y"]).cumcount()
    return ids + ("_" + (occurrences[occurrences > 0] + 1).astype(str)).reindex(
        ids.index, fill_value=""
    )
