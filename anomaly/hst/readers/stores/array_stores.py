"""Array stores: many stamps in one array, with arrays of noise, bands, ids and positions."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from anomaly.errors import InputError
from anomaly.hst.readers import fits_hdus, size_limits
from anomaly.hst.readers.bands import get_wavelength_nm, split_words
from anomaly.hst.readers.discovery.exposures import Exposure
from anomaly.hst.readers.discovery.inventory import ImageFile
from anomaly.hst.readers.discovery.multiband import Band, MultibandImage, name_layers
from anomaly.hst.readers.options import ReaderOptions
from anomaly.hst.readers.pixels import plane_cache
from anomaly.hst.readers.pixels.invalid_pixels import compute_relative_noise, mask_invalid_pixels
from anomaly.hst.readers.plane_roles import NOISE_POWERS, PlaneRole, infer_role
from anomaly.hst.readers.planes import MAX_UNNAMED_BANDS, has_bands_last, view_as_layers
from anomaly.hst.readers.raster import decode_picture, scale_picture
from anomaly.hst.readers.stamp import Stamp
from anomaly.hst.readers.stores.band_names import MAX_BANDS, parse_band_names, read_band_names
from anomaly.hst.readers.stores.containers import (
    CONTAINER_CLASSES,
    ENCODED,
    Container,
    FitsStackContainer,
    NpyContainer,
)
from anomaly.io.cache import Cache, compute_digest
from anomaly.io.files import compute_file_fingerprint
from anomaly.io.tables import read_table

log = logging.getLogger(__name__)

STORE_SUFFIXES = tuple(CONTAINER_CLASSES)
_MIN_STAMP_SIZE_PX = 8
_SCANNED_VALUES_PER_READ = 2**21
_SHARD_ROW_MULTIPLE = 256  # usually a multiple of the batch size


@dataclass(frozen=True)
class ArrayStore:
    """Describes the stamps in a `Container`, and decodes them."""

    name: str
    container: Container
    image_array: str  # the name of the array of images
    row_count: int
    bands: tuple[str, ...] = ()  # of the array's layers; with `band_array`, those of all rows
    selected_layers: tuple[int, ...] = ()  # sorted from blue to red
    noise: str | None = None
    noise_power: float = 1.0
    white_level: float | None = None  # set if the stamps are pictures; None for counts
    is_single: bool = False  # the array is one stamp, without an axis for rows
    side_px: int = 0  # the longer side of the first stamp
    band_array: str | None = None  # names each row's layers, where they differ by row

    @property
    def band_names(self) -> tuple[str, ...]:
        return tuple(self.bands[layer] for layer in self.selected_layers)

    def read_stamps(self, rows: Sequence[int]) -> list[Stamp]:
        """Decode `rows`, or raise `InputError` if any of them is unreadable."""
        with fits_hdus.translate_read_errors(self.container.path, "array store"):
            noise_maps = (
                self.container.read_rows(self.noise, rows) if self.noise else [None] * len(rows)
            )
            return list(
                map(
                    self._decode_stamp,
                    self.read_cells(rows),
                    noise_maps,
                    self.read_layer_indices(rows),
                )
            )

    def read_layer_indices(self, rows: Sequence[int]) -> list[dict[str, int]]:
        """Return for each row the layer index of each selected band that it has, blue to red."""
        if self.band_array is None:
            return [dict(zip(self.band_names, self.selected_layers, strict=True))] * len(rows)
        orders = (
            parse_band_names(c.tolist()) for c in self.container.read_rows(self.band_array, rows)
        )
        return [{b: order.index(b) for b in self.band_names if b in order} for order in orders]

    @property
    def is_encoded(self) -> bool:
        """Whether the cells are PNG or JPEG files."""
        return ENCODED[0] in self.container.shapes[self.image_array]

    @property
    def key(self) -> str:
        """A digest of the files and of the settings that decode them."""
        settings = astuple(replace(self, name="", container=None))  # type: ignore[arg-type]
        return compute_digest(_digest_files(self.container.path), settings, self.container.identity)

    def iterate_raw_images(self) -> Iterator[np.ndarray]:
        """Yield each readable row as (layers, height, width). `StampShard` reports the others."""
        rows = range(self.row_count)
        step = max(1, _SCANNED_VALUES_PER_READ // (self.side_px**2 * len(self.bands)))
        for start in rows[::step]:
            yield from self._read_raw_images(rows[start : start + step])

    def _read_raw_images(self, rows: range) -> list[np.ndarray]:
        try:
            with fits_hdus.translate_read_errors(self.container.path, "array store"):
                return [view_as_layers(cell) for cell in self.read_cells(rows) if cell.ndim > 1]
        except fits_hdus.DamagedFileError:
            single_rows = (range(row, row + 1) for row in rows if len(rows) > 1)
            return [image for row in single_rows for image in self._read_raw_images(row)]

    def read_cells(self, rows: Sequence[int]) -> list[Any]:
        """Return the stored array, or the encoded bytes, of each of `rows`."""
        if self.is_single:
            return [np.load(self.container.path)] * len(rows)
        return self.container.read_rows(self.image_array, rows)

    def load_table(self) -> pd.DataFrame:
        """Read the store's scalar columns, or the sidecar file that Cutana writes for Zarr."""
        path = self.container.path
        sidecar_path = path.with_name(f"{path.stem}_metadata.parquet")
        with fits_hdus.translate_read_errors(path, "array store"):
            table = (
                read_table(sidecar_path)
                if sidecar_path.is_file()
                else self.container.load_table(self.row_count)
            )
        if len(table) != self.row_count:
            raise InputError(
                f"{sidecar_path} has {len(table):,} rows for {self.row_count:,} stamps. "
                "Regenerate both."
            )
        return table

    def _decode_stamp(
        self, cell: Any, noise_map: np.ndarray | None, layers: dict[str, int]
    ) -> Stamp:
        if not len(cell):
            raise InputError("the image is null or empty.")
        if self.is_encoded:
            pixels, is_linear = decode_picture(bytes(cell), self.container.path, size_limits.STAMP)
            if len(pixels) != len(self.bands):  # grey among coloured pictures, or the reverse
                return Stamp(pixels, name_layers((), len(pixels), ()), is_linear)
            return Stamp(pixels[list(self.selected_layers)], self.band_names, is_linear)
        if cell.ndim == 1:
            raise InputError("the image's bands or rows differ in length.")
        if not layers:
            raise InputError(f"{self.band_array} lists none of {', '.join(self.band_names)}.")
        pixels = view_as_layers(cell)[list(layers.values())].astype(np.float32, "C", copy=False)
        if self.white_level:
            is_upright = isinstance(self.container, FitsStackContainer)
            picture = scale_picture(pixels if is_upright else pixels[:, ::-1], self.white_level)
            return Stamp(picture, tuple(layers), is_linear=False)
        for band, layer in zip(pixels, layers.values(), strict=True):
            noise = None
            if noise_map is not None:
                maps = view_as_layers(noise_map)
                noise = compute_relative_noise(
                    maps[layer % len(maps)].astype("f4"), self.noise_power
                )
            band[:] = mask_invalid_pixels(band[None], noise)[0]
        return Stamp(pixels, tuple(layers), is_linear=True)


# The files of a sample, or its store and its row there.
Origin = MultibandImage | tuple[ArrayStore, int]


@dataclass(frozen=True)
class StoreRows:
    """A range of a store's rows, indexed from 0."""

    store: ArrayStore
    start_row: int
    row_count: int
    identity: object  # identifies the range in a cache key

    @property
    def name(self) -> str:
        return f"{self.store.name} starting at row {self.start_row}"

    def try_read_stamps(self, rows: Sequence[int]) -> Iterator[Stamp | InputError]:
        """Yield the stamp or the error for each of `rows`."""
        try:
            yield from self.store.read_stamps([self.start_row + row for row in rows])
        except InputError as error:
            if len(rows) == 1:
                yield InputError(f"{self.store.name}[{self.start_row + rows[0]}]: {error}")
            else:
                yield from (stamp for row in rows for stamp in self.try_read_stamps([row]))


def partition_store_rows(store: ArrayStore) -> list[StoreRows]:
    """Partition the rows into shards of 512 to 4,096, and into about 64 where that fits."""
    step = _SHARD_ROW_MULTIPLE * min(max(store.row_count // (64 * _SHARD_ROW_MULTIPLE), 2), 16)
    key = store.key
    starts = range(0, store.row_count, step)
    return [
        StoreRows(store, start, min(step, store.row_count - start), (key, start, step))
        for start in starts
    ]


def _digest_files(path: Path) -> str:
    return compute_digest([compute_file_fingerprint(file) for file in list_store_files(path)])


def list_store_files(path: Path) -> list[Path]:
    """Return the files within a Zarr directory, or else `path` itself."""
    return (
        sorted(member for member in path.rglob("*") if member.is_file())
        if path.is_dir()
        else [path]
    )


def open_store(
    file: ImageFile,
    key: str | None,
    reader_options: ReaderOptions,
    cache: Cache,
    *,
    is_only_store: bool,
) -> ArrayStore | None:
    """Describe the stamps in `file`, or return None if it has no image array.

    Args:
        file: A NumPy, HDF5, Zarr or Parquet store.
        key: The name of the image array (`data.key`); None infers it.
        reader_options: The reader options.
        cache: Holds the band names of all rows.
        is_only_store: Whether `data.images` has no other store.

    Raises:
        InputError: If the file is unreadable, or its image array is ambiguous or invalid.
    """
    container = CONTAINER_CLASSES[file.path.suffix.lower()](file.path)
    with fits_hdus.translate_read_errors(file.path, "array store"):
        shapes = container.shapes
        if isinstance(container, NpyContainer) and _is_single_stamp(shapes[""], is_only_store):
            return _add_bands_and_size(
                ArrayStore(file.name, container, "", 1, is_single=True), (), reader_options
            )
        image_array = _choose_image_array(shapes, key, file.path)
        if image_array is None:
            return None
        if ENCODED[0] not in (shape := shapes[image_array]):
            size_limits.STAMP.validate_shape(
                file.path, *(shape[1:3] if has_bands_last(shape[1:]) else shape[-2:])
            )
        store = ArrayStore(file.name, container, image_array, shape[0])
        for name in (name for name in shapes if name != image_array and shapes[name] == shape):
            if (role := infer_role(split_words(name))) in NOISE_POWERS and not store.noise:
                store = replace(store, noise=name, noise_power=NOISE_POWERS[role])
        bands, band_array = read_band_names(container, image_array, cache, _digest_files(file.path))
        return _add_bands_and_size(replace(store, band_array=band_array), bands, reader_options)


def open_fits_stack(
    stack: Exposure, reader_options: ReaderOptions, cache: Cache, *, is_only_store: bool
) -> ArrayStore:
    """Describe a FITS `stack`. `is_only_store` is true if its file has no other stack."""
    plane = stack.science
    with fits_hdus.suppress_warnings():
        uncompressed = plane_cache.get_uncompressed_exposure(stack, cache)
    container = FitsStackContainer(
        plane.path, uncompressed, reader_options.get_bad_bits(Band("", stack))
    )
    name = plane.name if is_only_store else f"{plane.name}[{plane.hdu_index}]"
    if len(plane.shape) > 4:
        raise InputError(
            f"{plane.path} has {len(plane.shape)} axes. Save the stamps with at most 4."
        )
    store = ArrayStore(name, container, "science", plane.shape[0], noise=stack.noise and "noise")
    return _add_bands_and_size(
        replace(store, noise_power=stack.noise_power), plane.bands, reader_options
    )


def _is_single_stamp(shape: tuple[int, ...], is_only_store: bool) -> bool:
    """Return whether `shape` is one stamp. A short cube is one only if there are other stores."""
    if len(shape) == 2:
        return min(shape) >= _MIN_STAMP_SIZE_PX and max(shape) <= 4 * min(shape)
    return len(shape) == 3 and (
        has_bands_last(shape) or (shape[0] <= MAX_UNNAMED_BANDS and not is_only_store)
    )


def _is_image_array(shape: tuple[int, ...]) -> bool:
    if len(shape) not in (3, 4) or not shape[0]:
        return False
    size = shape[1:3] if has_bands_last(shape[1:]) else shape[-2:]
    return size == ENCODED or min(size) >= _MIN_STAMP_SIZE_PX


def _choose_image_array(
    shapes: dict[str, tuple[int, ...]], key: str | None, path: Path
) -> str | None:
    """Return the name of the science array: `key`, the only array, or the one named as science."""
    names = [name for name, shape in shapes.items() if _is_image_array(shape)]
    if key is not None and names:
        requested = key.strip("/")
        candidates = [name for name in names if name == requested] or [
            name for name in names if name.startswith(f"{requested}.")
        ]
        if not candidates:
            raise InputError(
                f"data.key={key}: {path} has no such image array. It has {', '.join(names)}."
            )
    else:
        roles = {name: infer_role(split_words(name)) for name in names}
        candidates = [name for name in names if roles[name] is PlaneRole.SCIENCE] or [
            name for name in names if roles[name] is None
        ]
    if len(candidates) > 1:  # surveys store an RGB preview with the counts
        candidates = [
            name
            for name in candidates
            if "rgb" not in split_words(name)
            and infer_role(split_words(name)) in (None, PlaneRole.SCIENCE)
        ] or candidates
    if names and len(candidates) != 1:
        raise InputError(
            f"{path} holds {', '.join(names)}, so the science array is ambiguous. "
            f"Select it, as in data.key={names[0]}."
        )
    return candidates[0] if names else None


def _add_bands_and_size(
    store: ArrayStore, stored_bands: tuple[str, ...], reader_options: ReaderOptions
) -> ArrayStore:
    """Return `store` with the bands and the stamp size of its first non-empty row."""
    path = store.container.path
    cells = (store.read_cells([row])[0] for row in range(store.row_count))
    cell: Any = next(filter(len, cells), b"")
    if store.is_encoded:
        layer_count, *size = decode_picture(bytes(cell), path, size_limits.STAMP).pixels.shape
    elif cell.dtype.kind not in "iuf":
        raise InputError(f"{path} has dtype {cell.dtype}. Save the pixels as integers or floats.")
    else:
        layer_count, *size = view_as_layers(cell).shape
        size_limits.STAMP.validate_shape(path, *size)
    if store.band_array:
        layer_count = len(stored_bands)
    if layer_count > MAX_BANDS:
        raise InputError(f"{path} has stamps of {layer_count} bands; the maximum is {MAX_BANDS}.")
    has_valid_names = len(set(stored_bands)) == len(stored_bands) == layer_count
    bands = name_layers(stored_bands if has_valid_names else (), layer_count, reader_options.bands)
    selected_layers = [
        index
        for index, band in enumerate(bands)
        if band in reader_options.bands or not reader_options.bands
    ]
    selected_layers.sort(key=lambda layer: get_wavelength_nm(bands[layer]))
    return replace(store, bands=bands, selected_layers=tuple(selected_layers), side_px=max(size))


def log_stores(stores: Sequence[ArrayStore]) -> None:
    first = stores[0]
    log.info(
        "Science: %s stamps in %s%s%s, as %s%s.",
        f"{sum(store.row_count for store in stores):,}",
        f"{first.image_array} of " if first.image_array else "",
        first.name,
        f" and {len(stores) - 1:,} more" if len(stores) > 1 else "",
        "pictures" if first.white_level or first.is_encoded else "counts",
        f" in {', '.join(first.band_names)}" if len(first.selected_layers) > 1 else "",
    )
    if first.noise:
        log.info("Noise: %s of %s.", first.noise, first.name)
