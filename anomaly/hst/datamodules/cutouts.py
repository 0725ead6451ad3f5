"""`data=cutouts`: stamps of one galaxy each, in files or array stores."""

import copy
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from anomaly.data import Shard
from anomaly.errors import InputError
from anomaly.geometry import build_positions_from_icrs
from anomaly.hst.catalogue import (
    decode_text_column,
    find_id_column,
    match_catalogue_rows,
    rename_conflicting_columns,
    resolve_catalogue_path,
)
from anomaly.hst.coverage import CutoutCoverage
from anomaly.hst.datamodules.base import GalaxyData, log_skipped_inputs
from anomaly.hst.injector import CutoutInjector
from anomaly.hst.readers import fits_hdus
from anomaly.hst.readers.discovery.contents import DiscoveredImages, discover_images
from anomaly.hst.readers.discovery.inventory import IMAGE_SUFFIXES, ImageFile
from anomaly.hst.readers.discovery.multiband import MultibandImage, validate_bands
from anomaly.hst.readers.options import NameSetting, ReaderOptions
from anomaly.hst.readers.pixels.pixel_types import PixelType, validate_single_pixel_type
from anomaly.hst.readers.stores.array_stores import (
    STORE_SUFFIXES,
    ArrayStore,
    Origin,
    StoreRows,
    list_store_files,
    log_stores,
    open_fits_stack,
    open_store,
    partition_store_rows,
)
from anomaly.hst.simulator.peculiar_features import InjectedSource, add_injected_sources
from anomaly.hst.stamps.checksums import StampChecksums
from anomaly.hst.stamps.files import StampFiles, build_position_table, partition_stamp_files
from anomaly.hst.stamps.shards import DAMAGED, StampShard
from anomaly.hst.stamps.stretch import apply_stretch, invert_stretch
from anomaly.hst.stamps.transform import Cutout, StampTransform, compute_typical_noise
from anomaly.hst.stamps.white_levels import assign_white_levels
from anomaly.io.cache import Cache, compute_digest
from anomaly.io.files import PathSpec, compute_file_fingerprint, escape_undecodable, find_files
from anomaly.io.parallel_cache import build_unclaimed_entries
from anomaly.io.tables import column_names, has_positions, parse_positions, read_table

log = logging.getLogger(__name__)

_NOISE_SAMPLE_COUNT = 64  # non-blank stamps that give each band's typical noise
_LOGGED_ID_COUNT = 5
_WITHOUT_PIXELS = b"blank", DAMAGED  # artefact types
_PIXEL_SCALE_COLUMN_PATTERN = "pxscale|pixscale|pixelscale|pixelscalearcsecperpixel"
_MAX_STAMPS_PER_POSITION = 4  # on average; more means that the headers were copied


class CutoutData(GalaxyData):
    """Reads stamp files and array stores in place.

    In `samples`, the stamps from files precede those from stores.

    Args:
        images: A file, directory, glob or list of FITS, TIFF, PNG or JPEG stamps or array stores.
        catalogue: A table with a `file` column, whose positions and columns join `samples`.
        key: The name of the image array, in a store that holds several.

    See `GalaxyData` for `cache`, `trained`, `size`, `colour` and `bin_to`, and
    `ReaderOptions.from_settings` for the other arguments.
    """

    def __init__(
        self,
        cache: Cache | None = None,
        trained: dict[str, Any] | None = None,
        images: PathSpec | None = None,
        catalogue: str | Path | None = None,
        size: int | None = None,
        colour: bool | None = None,
        bands: NameSetting = None,
        science: NameSetting = None,
        key: str | None = None,
        bad_bits: int | None = None,
        clean: bool | None = None,
        reader: int | None = None,
        bin_to: int | None = None,
        pixel_type: PixelType | None = None,
    ) -> None:
        reader_options = ReaderOptions.from_settings(
            science, bands, bad_bits, clean, reader, pixel_type
        )
        super().__init__(cache, trained, size, colour, reader_options, bin_to)
        self.images, self.catalogue = images, resolve_catalogue_path(catalogue)
        self.array_name = None if key is None else str(key)
        self.injected: dict[int, InjectedSource] = {}  # by row

    @cached_property
    def _image_files(self) -> list[ImageFile]:
        suffixes = IMAGE_SUFFIXES + STORE_SUFFIXES
        paths = find_files("data.images", self.images, suffixes, recursive=True)
        return self.reader_options.list_image_files(paths, self.images)

    def _list_image_paths(self) -> list[Path]:
        paths = [
            path for file in self._image_files for path in (file.path, file.noise_path) if path
        ]
        zarr_paths = [path for path in paths if path.name.lower().endswith(".zarr")]
        paths += [member for path in zarr_paths for member in list_store_files(path)]
        paths += [path.with_name(f"{path.stem}_metadata.parquet") for path in zarr_paths]
        return [path for path in dict.fromkeys(paths) if path.is_file()] if zarr_paths else paths

    def list_input_files(self) -> list[Path]:
        return self._list_image_paths() + ([self.catalogue] if self.catalogue else [])

    @cached_property
    def _files_key(self) -> str:
        files = (
            [file.name for file in self._image_files],
            list(map(compute_file_fingerprint, self._list_image_paths())),
        )
        return compute_digest("cutouts", files, self.array_name, self.reader_options)

    @property
    def key(self) -> str:
        catalogue = self.catalogue and compute_file_fingerprint(self.catalogue)
        return compute_digest(self._files_key, self._transform_settings, catalogue, self.injected)

    @cached_property
    def _contents(self) -> DiscoveredImages:
        files = [
            file for file in self._image_files if not file.name.lower().endswith(STORE_SUFFIXES)
        ]
        if not files:
            return DiscoveredImages([], [], [])
        return discover_images(files, self.reader_options, self.cache, is_stamps=True)

    @property
    def _stores(self) -> list[ArrayStore]:
        return self._typed_inputs[1]

    @cached_property
    def _typed_inputs(self) -> tuple[float | None, list[ArrayStore]]:
        """The white level of the stamp files, and the stores with their white levels."""
        multiband_images, stores = self._contents.multiband_images, self._opened_stores[0]
        white_level, stores = assign_white_levels(
            multiband_images, stores, self.reader_options, self.cache
        )
        if white_level:
            log.info("The FITS and TIFF stamps are read as pictures: see data.pixel_type.")
        if stores:
            log_stores(stores)
        return white_level, stores

    @cached_property
    def _opened_stores(self) -> tuple[list[ArrayStore], list[str]]:
        """The array stores, and an error message for each damaged one."""
        multiband_images, stacks, _ = self._contents
        stack_counts = Counter(stack.science.path for stack in stacks)
        stores = [
            open_fits_stack(
                stack,
                self.reader_options,
                self.cache,
                is_only_store=stack_counts[stack.science.path] == 1,
            )
            for stack in stacks
        ]
        files = [file for file in self._image_files if file.name.lower().endswith(STORE_SUFFIXES)]
        skipped = []
        for file in files:
            try:
                store = open_store(
                    file,
                    self.array_name,
                    self.reader_options,
                    self.cache,
                    is_only_store=len(files) == 1,
                )
            except InputError as error:
                # Next to stamp files, an unreadable store may be an unrelated file.
                if not isinstance(error, fits_hdus.DamagedFileError) and (
                    not multiband_images or self.array_name
                ):
                    raise
                skipped.append(escape_undecodable(str(error)))
                continue
            if store and not (store.is_single and multiband_images):
                stores.append(store)
            elif not file.name.endswith("_metadata.parquet"):
                log.info("Not searched: %s holds no array of stamps.", file.name)
        if stores:
            validate_bands(
                self.reader_options.bands, {band for store in stores for band in store.bands}
            )
            stores = [store for store in stores if store.selected_layers]
        elif skipped and not multiband_images:
            raise InputError(skipped[0])
        elif self.array_name is not None:
            raise InputError(f"data.key={self.array_name}: data.images holds no array store.")
        return stores, skipped

    def _iter_band_sets(self) -> Iterator[tuple[str, ...]]:
        yield from (image.band_names for image in self._contents.multiband_images)
        yield from (store.band_names for store in self._stores)

    def _list_multiband_images(self) -> list[MultibandImage]:
        return self._contents.multiband_images

    def _sample_linearity(self) -> set[bool]:
        shards = self._stamp_shards[:: 1 + len(self._stamp_shards) // 16]
        rows = (
            list(range(0, shard.stamp_reader.row_count, 1 + shard.stamp_reader.row_count // 8))
            for shard in shards
        )
        cutouts = itertools.chain.from_iterable(map(StampShard.read_cutouts, shards, rows))
        return {cutout.noise is not None for cutout in cutouts if isinstance(cutout, Cutout)}

    def _measure_band_units(self) -> dict[str, float]:
        cutouts = (
            cutout
            for shard in self._stamp_shards
            for rows in itertools.batched(range(shard.stamp_reader.row_count), _NOISE_SAMPLE_COUNT)
            for cutout in shard.read_cutouts(list(rows))
            if isinstance(cutout, Cutout) and not np.isnan(cutout.pixels[0]).all()
        )
        return compute_typical_noise(
            pair
            for cutout in itertools.islice(cutouts, _NOISE_SAMPLE_COUNT)
            if cutout.noise is not None
            for pair in zip(cutout.bands, cutout.noise.tolist(), strict=True)
        )

    @cached_property
    def _stamp_shards(self) -> list[StampShard]:
        multiband_images, white_level = self._contents.multiband_images, self._typed_inputs[0]
        stamp_readers: list[StampFiles | StoreRows] = [
            *partition_stamp_files(multiband_images, self.reader_options, white_level)
        ]
        stamp_readers += [shard for store in self._stores for shard in partition_store_rows(store)]
        if not stamp_readers:
            raise self._make_no_stamps_error(self._contents.skipped)
        side_px = self._stored_size_px
        return [
            StampShard(stamp_reader, side_px, self.reader_options, self.cache)
            for stamp_reader in stamp_readers
        ]

    @cached_property
    def _shard_starts(self) -> np.ndarray:
        """The index of each shard's first row among the rows of all shards."""
        return np.cumsum([0, *(shard.stamp_reader.row_count for shard in self._stamp_shards[:-1])])

    def _build_shards(self) -> list[Shard] | None:
        return (
            None
            if self.injected
            else [shard.make_shard(self.stamp_transform) for shard in self._stamp_shards]
        )

    @cached_property
    def _inspection(self) -> tuple[np.ndarray, list[str]]:
        """The inspection records of all shard rows, and the errors of all skipped inputs."""
        build_unclaimed_entries(self.cache, [shard.entry for shard in self._stamp_shards], "Stamps")
        records, error_messages = zip(
            *(shard.load_inspection() for shard in self._stamp_shards), strict=True
        )
        skipped = [
            *self._contents.skipped,
            *self._opened_stores[1],
            *itertools.chain(*error_messages),
        ]
        return np.concatenate(records), skipped

    @property
    def skipped_inputs(self) -> list[str]:
        return self._inspection[1]

    @cached_property
    def shard_row_indices(self) -> np.ndarray:
        rows = np.flatnonzero(self._inspection[0]["artefact"] != DAMAGED)
        if not len(rows):
            raise self._make_no_stamps_error(self.skipped_inputs)
        return rows

    def _make_no_stamps_error(self, skipped: list[str]) -> InputError:
        first_path = self._image_files[0].path
        message = f"{first_path} holds no image HDU or array of stamps. Save them as one array."
        return InputError(skipped[0] if skipped else message)

    def _build_file_table(self) -> pd.DataFrame:
        table = build_position_table(self._contents.multiband_images)
        rows = self.shard_row_indices[self.shard_row_indices < len(table)]
        if self._has_copied_headers(table.iloc[rows], self._inspection[0]["checksum"][rows]):
            log.warning("Most stamps share their position with others, so their WCS is ignored.")
            table[["ra", "dec", "side_deg"]] = np.nan
        return table

    def _has_copied_headers(self, table: pd.DataFrame, checksums: np.ndarray) -> bool:
        is_format1 = self.reader_options.emulate_format1
        distinct = table if is_format1 else table[~pd.Index(checksums).duplicated()]
        position_counts = distinct.groupby(["ra", "dec"]).size()
        is_crowded = not is_format1 and position_counts.mean() > _MAX_STAMPS_PER_POSITION
        return bool(is_crowded or position_counts.max() > max(2, len(table) / 2))

    def _build_store_table(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the ids, positions and widths of the stores' stamps, and the stores' columns."""
        tables, stamp_tables = [store.load_table() for store in self._stores], []
        for store, store_columns in zip(self._stores, tables, strict=True):
            stamp_table = pd.DataFrame(np.nan, range(store.row_count), ["ra", "dec", "side_deg"])
            if has_positions(store_columns):
                positions = parse_positions(store_columns, store.container.path)
                stamp_table[["ra", "dec"]] = positions[["ra", "dec"]]
            for name in column_names.find_columns(store_columns, _PIXEL_SCALE_COLUMN_PATTERN)[:1]:
                pixel_arcsec = pd.to_numeric(store_columns[name], errors="coerce")
                stamp_table["side_deg"] = pixel_arcsec * store.side_px / 3600
            id_suffixes = "" if store.is_single else "[" + stamp_table.index.astype(str) + "]"
            stamp_tables.append(stamp_table.assign(id=store.name + id_suffixes))
        table, store_columns = (
            pd.concat(pieces, ignore_index=True) for pieces in (stamp_tables, tables)
        )
        ids = find_id_column(store_columns)
        if ids is not None:
            table["id"] = ids
            store_columns = (
                store_columns.drop(columns=ids.name) if ids.name == "id" else store_columns
            )
        return table, store_columns.drop(columns=["ra", "dec"], errors="ignore")

    @cached_property
    def _stamp_table(self) -> pd.DataFrame:
        """The samples with their `side_deg`, before the catalogue is joined."""
        table = self._build_file_table()
        store_columns = pd.DataFrame()
        rows = self.shard_row_indices
        log_skipped_inputs(self.skipped_inputs)
        if self._stores:
            store_table, store_columns = self._build_store_table()
            store_columns.index += len(table)
            table = pd.concat([table, store_table], ignore_index=True)
        table = table[["id", "side_deg"]].join(build_positions_from_icrs(table["ra"], table["dec"]))
        records = self._inspection[0]
        if not self.reader_options.allow_mixed_types:
            self._validate_pixel_types(records)
        self._add_artefact_columns(table, records)
        self._log_missing_data(table["id"].to_numpy(), records)
        table = table.join(rename_conflicting_columns(store_columns, table.columns))
        return table if len(rows) == len(table) else table.iloc[rows].reset_index(drop=True)

    def _validate_pixel_types(self, records: np.ndarray) -> None:
        has_pixels = ~np.isin(records["artefact"], _WITHOUT_PIXELS)
        first_picture = np.flatnonzero(has_pixels & ~records["is_linear"])[:1]
        first_counts = np.flatnonzero(has_pixels & records["is_linear"])[:1]
        validate_single_pixel_type(*map(self._get_file_names, (first_picture, first_counts)))

    def _add_artefact_columns(self, table: pd.DataFrame, records: np.ndarray) -> None:
        """Add `artefact` to `table`, and `duplicate_of` if any stamp repeats an earlier one."""
        _, first_rows, inverse = np.unique(
            records["checksum"], return_index=True, return_inverse=True
        )
        original_rows, artefacts = first_rows[inverse], records["artefact"]
        is_duplicate = (original_rows != table.index) & ~np.isin(artefacts, _WITHOUT_PIXELS)
        is_duplicate &= self.reader_options.clean
        table["artefact"] = decode_text_column(np.where(is_duplicate, b"duplicate", artefacts))
        if is_duplicate.any():
            original_ids = table["id"].iloc[original_rows[is_duplicate]]
            original_ids = original_ids.set_axis(table.index[is_duplicate])
            table["duplicate_of"] = original_ids.reindex(table.index, fill_value="")

    def _get_file_names(self, indices: np.ndarray) -> list[str]:
        """Return the file or store name for each of `indices` among the rows of all shards."""
        origins = map(self._locate_stamp, indices.tolist())
        return [
            origin.name if isinstance(origin, MultibandImage) else origin[0].name
            for origin in origins
        ]

    def _log_missing_data(self, ids: np.ndarray, records: np.ndarray) -> None:
        """Log counts of incomplete stamps, since a missing store chunk silently reads as zeros."""
        artefacts, band_counts = records["artefact"], records["band_count"]
        is_blank = artefacts == b"blank"
        has_pixels = ~is_blank & (artefacts != DAMAGED)
        problems = {
            "hold no data, and are ranked last": is_blank,
            "lack part of their pixels, and are ranked last": np.isin(
                artefacts, [b"border", b"hole"]
            ),
            "have fewer bands than others": has_pixels & (band_counts < band_counts.max()),
        }
        for problem, is_affected in problems.items():
            if count := np.count_nonzero(is_affected):
                names = ", ".join(ids[is_affected][:_LOGGED_ID_COUNT].tolist())
                names += ", …" * bool(count > _LOGGED_ID_COUNT)
                log.warning("%d of %d stamps %s: %s.", count, len(ids), problem, names)

    @cached_property
    def samples(self) -> pd.DataFrame:
        samples = self._stamp_table.drop(columns="side_deg")
        if self.catalogue is None:
            return samples
        catalogue = read_table(self.catalogue)
        has_row_per_stamp = len(catalogue) == len(self._inspection[0])
        is_row_aligned = has_row_per_stamp and not self._contents.multiband_images
        fallback_rows = self.shard_row_indices if is_row_aligned else None
        catalogue = match_catalogue_rows(
            catalogue, samples["id"], self.catalogue, self.list_input_files, fallback_rows
        )
        if has_positions(catalogue):
            samples.update(parse_positions(catalogue, self.catalogue))
        return samples.join(rename_conflicting_columns(catalogue, samples.columns))

    @cached_property
    def pixel_deg(self) -> float | None:
        widths_deg = self._stamp_table["side_deg"].dropna()
        return (
            float(widths_deg.median()) / self.size
            if widths_deg.max() < 1.05 * widths_deg.min()
            else None
        )

    def compute_widths_deg(self, rows: np.ndarray) -> np.ndarray:
        return self._stamp_table["side_deg"].to_numpy(float)[rows]

    @property
    def _stored_size_px(self) -> int:
        sizes_px = [max(image.anchor.science.size) for image in self._contents.multiband_images]
        return max(sizes_px + [store.side_px for store in self._stores], default=self.size)

    def _read_stamps(self, rows: np.ndarray, stamp_transform: StampTransform) -> np.ndarray:
        stamps = np.empty((len(rows), *stamp_transform.shape), np.float32)
        shard_rows = self.shard_row_indices[rows]
        order = np.argsort(shard_rows)  # so that each chunk is read once
        shard_indices = np.searchsorted(self._shard_starts, shard_rows[order], "right") - 1
        for shard_index in np.unique(shard_indices).tolist():
            batch_indices = order[shard_indices == shard_index]
            cutouts = self._stamp_shards[shard_index].read_cutouts(
                (shard_rows[batch_indices] - self._shard_starts[shard_index]).tolist()
            )
            for batch_index, cutout in zip(batch_indices, cutouts, strict=True):
                if isinstance(cutout, InputError):
                    raise cutout
                stamps[batch_index] = self._stamp_shards[shard_index].transform_cutout(
                    cutout, stamp_transform
                )
        for stamp, row in zip(stamps, rows.tolist(), strict=True):
            if source := self.injected.get(row):
                centre = stamp_transform.size // 2
                radius = source.radius_px * stamp_transform.size / self.size
                significance = invert_stretch(stamp)
                add_injected_sources(
                    significance, 0, 0, [source._replace(x=centre, y=centre, radius_px=radius)]
                )
                stamp[:] = apply_stretch(significance)
        return stamps

    def get_origin(self, row: int) -> Origin:
        return self._locate_stamp(int(self.shard_row_indices[row]))

    def _locate_stamp(self, index: int) -> Origin:
        shard_index = int(np.searchsorted(self._shard_starts, index, "right")) - 1
        stamp_reader = self._stamp_shards[shard_index].stamp_reader
        local_row = index - int(self._shard_starts[shard_index])
        if isinstance(stamp_reader, StampFiles):
            return stamp_reader.multiband_images[local_row]
        return stamp_reader.store, stamp_reader.start_row + local_row

    @property
    def coverage(self) -> CutoutCoverage:
        checksums = StampChecksums(
            self.cache, self.get_origin, lambda: self.key, lambda: len(self.samples)
        )
        return CutoutCoverage(
            lambda: self.samples,
            lambda: self.pixel_deg,
            self.size,
            checksums,
            merge_by_position=self.reader_options.emulate_format1,
        )

    @property
    def injector(self) -> CutoutInjector:
        return CutoutInjector(lambda: self.samples, self.size, self._copy_with_injected)

    def _copy_with_injected(self, features: dict[int, InjectedSource]) -> Self:
        data = copy.copy(self)
        data.injected = self.injected | features
        return data
