"""Source detection and background estimation for a mosaic, in overlapping tiles."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from anomaly.hst.catalogue import decode_text_column
from anomaly.hst.extraction.artefacts import classify_detections, find_star_neighbours
from anomaly.hst.extraction.detection import (
    MESH_PX,
    ExtractionOptions,
    detect_sources,
    estimate_background,
    merge_fragments,
)
from anomaly.hst.extraction.duplicates import select_unique_rows
from anomaly.hst.readers import fits_hdus
from anomaly.hst.readers.frames import Frame
from anomaly.hst.stamps.repair import has_undersampled_stars, repair_image
from anomaly.hst.stamps.stretch import compute_significance
from anomaly.io.cache import Cache, compute_digest
from anomaly.io.parallel_cache import CacheEntry
from anomaly.samples import to_greyscale

# Both are multiples of `MESH_PX`, so that adjacent tiles share their background mesh.
TILE_PX, _MARGIN_PX = 2048, 256
# Centroids differ slightly between tiles, so both report the sources this near their seam.
_SEAM_PX = 24
_COLUMNS = ["x", "y", "flux", "size_px", "artefact"]
_UNDERSAMPLED_MARKER = "undersampled"  # an empty file in a frame's cache entry


@dataclass(frozen=True)
class FrameDetections:
    """A cache entry with a frame's sources, and its sky and noise on a mesh of `MESH_PX`."""

    directory: Path

    @classmethod
    def get_or_build(
        cls, frame: Frame, extraction: ExtractionOptions, cache: Cache, tile_px: int = TILE_PX
    ) -> "FrameDetections":
        """Return the detections of `frame` from `cache`, running the detection if needed."""

        def build_entry(directory: Path) -> None:
            strips = [
                cache.get_or_build(*entry)
                for entry in make_strip_entries(frame, extraction, tile_px)
            ]
            _merge_strips(frame, strips, directory)

        return cls(
            cache.get_or_build(
                "sources", compute_digest(frame.key, extraction, tile_px), build_entry
            )
        )

    @cached_property
    def is_undersampled(self) -> bool:
        """Whether the stars of any tile and band are as sharp as cosmic rays."""
        return (self.directory / _UNDERSAMPLED_MARKER).exists()

    def load_sources(self) -> pd.DataFrame:
        return load_sources(self.directory)

    def interpolate_background(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the sky and noise at (`x`, `y`) as (positions, 2, bands), in flux units."""
        cells = [(array + 0.5) / MESH_PX - 0.5 for array in (y, x)]
        levels = np.load(self.directory / "levels.npy", "r")
        maps = levels.reshape(-1, *levels.shape[2:])
        values = [ndimage.map_coordinates(array, cells, order=1, mode="nearest") for array in maps]
        return np.stack(values, axis=1).reshape(len(x), *levels.shape[:2])

    def compute_median_noise(self) -> np.ndarray:
        """Return the median noise of each band."""
        return np.median(np.load(self.directory / "levels.npy")[1], axis=(1, 2))


def save_sources(table: pd.DataFrame, directory: Path) -> None:
    np.save(directory / "sources.npy", table.to_records(False, {"artefact": "S16"}))


def load_sources(directory: Path) -> pd.DataFrame:
    records = np.load(directory / "sources.npy")
    columns = {name: records[name] for name in records.dtype.names}
    return pd.DataFrame(columns | {"artefact": decode_text_column(records["artefact"])})


def make_strip_entries(
    frame: Frame, extraction: ExtractionOptions, tile_px: int = TILE_PX
) -> list[CacheEntry]:
    """Return a cache entry for each row of tiles, so that one mosaic is parallel and resumable."""
    return [
        CacheEntry(
            "strips",
            compute_digest(frame.key, extraction, tile_px, y),
            partial(_detect_in_strip, frame, extraction, y, tile_px),
        )
        for y in range(0, frame.shape[0], tile_px)
    ]


def _allocate_levels(frame: Frame) -> np.ndarray:
    """Return a NaN-filled (2, bands, rows, columns) mesh for the sky and the noise."""
    cells = (-(-length // MESH_PX) for length in frame.shape)
    return np.full((2, len(frame.bands), *cells), np.nan, np.float32)


def _detect_in_strip(
    frame: Frame, extraction: ExtractionOptions, y: int, tile_px: int, directory: Path
) -> None:
    levels, tables = _allocate_levels(frame), []
    for x in range(0, frame.shape[1], tile_px):
        with fits_hdus.translate_read_errors(frame.multiband_image.anchor.science.path, "mosaic"):
            sources = _detect_in_tile(frame, extraction, y, x, tile_px, levels)
        if sources is not None:
            centre = np.array([x, y]) + (tile_px - 1) / 2
            edge_distance = tile_px / 2 - np.abs(sources[["x", "y"]].to_numpy() - centre).max(
                axis=1
            )
            tile = y * frame.shape[1] + x
            tables.append(
                sources.assign(tile=tile, edge_distance=edge_distance)[edge_distance > -_SEAM_PX]
            )
    if tables:
        save_sources(pd.concat(tables), directory)
        rows = np.flatnonzero(~np.isnan(levels).all(axis=(0, 1, 3)))
        np.savez(directory / "levels.npz", rows=rows, levels=levels[:, :, rows])


def _merge_strips(frame: Frame, strips: list[Path], directory: Path) -> None:
    levels, tables = _allocate_levels(frame), []
    for strip in strips:
        if (strip / "levels.npz").exists():
            tables.append(load_sources(strip))
            with np.load(strip / "levels.npz") as saved:
                existing = levels[:, :, saved["rows"]]
                levels[:, :, saved["rows"]] = np.where(
                    np.isnan(existing), saved["levels"], existing
                )
    sources = pd.DataFrame(np.empty((0, len(_COLUMNS))), columns=_COLUMNS)
    if tables:
        sources = pd.concat(tables, ignore_index=True)
        if sources["is_undersampled"].any():
            (directory / _UNDERSAMPLED_MARKER).touch()
        radii = np.clip(sources["size_px"].to_numpy(), 3, _SEAM_PX)
        centres, tiles, edge_distance = (
            sources[n].to_numpy() for n in (["x", "y"], "tile", "edge_distance")
        )
        sources = sources.iloc[select_unique_rows(centres, radii, tiles, edge_distance)][_COLUMNS]
    for band in levels.swapaxes(0, 1):
        if not np.isnan(band).all():
            band[:] = band[:, *ndimage.distance_transform_edt(np.isnan(band[0]), None, False, True)]
    if frame.has_shared_background:
        levels[:] = levels[:, :1]
    save_sources(sources, directory)
    np.save(directory / "levels.npy", levels)


def _detect_in_tile(
    frame: Frame, extraction: ExtractionOptions, y: int, x: int, tile_px: int, levels: np.ndarray
) -> pd.DataFrame | None:
    """Return the sources in a tile and its margin, or None without data, and fill `levels`."""
    size_px = tile_px + 2 * _MARGIN_PX
    bottom, left = max(y - _MARGIN_PX, 0), max(x - _MARGIN_PX, 0)
    top, right = np.minimum([y - _MARGIN_PX + size_px, x - _MARGIN_PX + size_px], frame.shape)
    [(pixels, noise_maps)] = frame.read_windows([(bottom, left, top - bottom, right - left)])
    if frame.has_shared_background:
        pixels = to_greyscale(pixels, frame.band_names)[None]
    # Cropping to the data makes the result independent of any empty border.
    crops = ndimage.find_objects((~np.isnan(pixels)).any(axis=0).view(np.uint8))
    if not crops:
        return None
    [crop] = crops
    bottom, left = bottom + crop[0].start, left + crop[1].start
    total, count = np.zeros((2, *pixels[0][crop].shape), np.float32)
    cores, is_undersampled = [], False
    for band, (image, relative_noise) in enumerate(zip(pixels[:, *crop], noise_maps, strict=False)):
        if np.isnan(image).all():
            continue
        image = np.ascontiguousarray(image)
        sky, noise = estimate_background(
            image, None if relative_noise is None else relative_noise[crop]
        )
        _fill_mesh_cells(levels[:, band], image, sky, noise, bottom, left)
        flux = image - sky
        significance = compute_significance(image, sky, noise)
        if frame.is_linear and frame.reader_options.clean:
            original = significance.copy()
            cores += repair_image(significance)
            is_stored_run = frame.reader_options.allow_mixed_types  # its sources must not change
            if not is_stored_run and has_undersampled_stars(original, significance):
                significance, is_undersampled = original, True
                repair_image(significance, is_undersampled=True)
            flux = significance * noise
        if len(pixels) > 1:
            total, count = total + np.nan_to_num(significance), count + ~np.isnan(significance)
    if len(pixels) > 1:
        # The noise of the sum is measured again, as the bands' noise need not be independent.
        flux = total / np.sqrt(np.where(count, count, np.nan), dtype=np.float32)
        noise = estimate_background(flux, None)[1]
    fragments = detect_sources(flux, noise, extraction)
    fragments["artefact"] = classify_detections(
        fragments, flux, noise, cores, is_linear=frame.is_linear
    )
    if is_undersampled:
        fragments.loc[fragments["artefact"] == "cosmic ray", "artefact"] = "star"
    if frame.reader_options.clean:
        fragments.loc[find_star_neighbours(fragments), "artefact"] = "glare"
    sources = merge_fragments(fragments, flux / noise, extraction.join_px)[_COLUMNS]
    return sources.assign(
        x=sources["x"] + left, y=sources["y"] + bottom, is_undersampled=is_undersampled
    )


def _fill_mesh_cells(
    levels: np.ndarray,
    image: np.ndarray,
    sky: np.ndarray,
    noise: np.ndarray,
    bottom: int,
    left: int,
) -> None:
    """Set each unset mesh cell with data to the median sky and noise of a sample of its pixels."""
    y, x = (8 * index for index in np.nonzero(~np.isnan(image[::8, ::8])))
    if not len(y):
        y, x = np.nonzero(~np.isnan(image))
    cell = np.ravel_multi_index(((y + bottom) // MESH_PX, (x + left) // MESH_PX), levels.shape[1:])
    medians = pd.DataFrame({"sky": sky[y, x], "noise": noise[y, x]}).groupby(cell).median()
    rows, columns = np.unravel_index(medians.index, levels.shape[1:])
    existing = levels[:, rows, columns]
    levels[:, rows, columns] = np.where(np.isnan(existing), medians.to_numpy().T, existing)
