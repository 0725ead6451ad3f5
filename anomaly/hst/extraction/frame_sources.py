"""The detected or catalogued sources of one mosaic, and their stamps."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from anomaly.data import Shard
from anomaly.hst.extraction.artefacts import classify_invalid_pixels, is_empty
from anomaly.hst.extraction.detection import ExtractionOptions
from anomaly.hst.extraction.tiled_detection import FrameDetections, load_sources, save_sources
from anomaly.hst.readers.astrometry import pixels_to_icrs
from anomaly.hst.readers.frames import Frame
from anomaly.hst.stamps.batch import make_stamp_batch
from anomaly.hst.stamps.transform import Cutout, StampTransform
from anomaly.io.cache import compute_digest
from anomaly.io.parallel_cache import CacheEntry
from anomaly.samples import Batch

_VALUES_PER_READ = 2**22
_SHARD_ROW_COUNT = 2048


@dataclass(frozen=True)
class FrameSources:
    """The sources of `frame`. Their cache entries stay valid when other frames are added."""

    frame: Frame
    extraction: ExtractionOptions  # in pixels of `frame`
    side_px: int  # the stamp width in pixels of `frame`
    catalogue_positions: tuple[np.ndarray, ...] | None = None  # x, y, RA and Dec

    @cached_property
    def detections(self) -> FrameDetections:
        return FrameDetections.get_or_build(self.frame, self.extraction, self.frame.cache)

    @property
    def entry(self) -> CacheEntry:
        return CacheEntry("inspected", self._key, self._save_inspection)

    @cached_property
    def _key(self) -> str:
        positions_hex = (
            self.catalogue_positions and np.array(self.catalogue_positions).tobytes().hex()
        )
        return compute_digest(self.frame.key, self.extraction, self.side_px, positions_hex)

    def load_table(self) -> pd.DataFrame:
        """Return a row for each source, with its `artefact` and its `quality` in this frame."""
        return load_sources(self.frame.cache.get_or_build(*self.entry))

    def build_shards(self, stamp_transform: StampTransform) -> list[Shard]:
        count, key = len(self._load_records()), compute_digest(self._key, stamp_transform)
        return [
            Shard(
                self.frame.name,
                compute_digest(key, start),
                min(_SHARD_ROW_COUNT, count - start),
                partial(self._read_batch, stamp_transform, start),
            )
            for start in range(0, count, _SHARD_ROW_COUNT)
        ]

    def read_stamps(
        self, x: np.ndarray, y: np.ndarray, stamp_transform: StampTransform
    ) -> np.ndarray:
        """Return the (sources, bands, size, size) stamps centred on the pixels (`x`, `y`)."""
        return np.stack([stamp_transform.apply(cutout) for cutout in self._iter_cutouts(x, y)])

    def _load_records(self) -> np.ndarray:
        return np.load(self.frame.cache.get_or_build(*self.entry) / "sources.npy", "r")

    def _read_batch(self, stamp_transform: StampTransform, start: int, rows: np.ndarray) -> Batch:
        records = self._load_records()[start + rows]
        return make_stamp_batch(rows, self.read_stamps(records["x"], records["y"], stamp_transform))

    def _iter_cutouts(self, x: np.ndarray, y: np.ndarray) -> Iterator[Cutout]:
        frame, backgrounds = self.frame, self.detections.interpolate_background(x, y)
        step = max(1, _VALUES_PER_READ // (self.side_px**2 * len(frame.bands)))
        for start in range(0, len(x), step):
            chunk = slice(start, start + step)
            stamps = frame.read_stamps(x[chunk], y[chunk], self.side_px)
            for pixels, background in zip(stamps, backgrounds[chunk], strict=True):
                if frame.is_linear:
                    yield Cutout.from_counts(
                        pixels,
                        frame.band_names,
                        background,
                        clean=frame.reader_options.clean,
                        is_undersampled=self.detections.is_undersampled,
                    )
                else:
                    yield Cutout(pixels, frame.band_names)

    def _save_inspection(self, directory: Path) -> None:
        """Save the sources with their `quality`, and flag the incomplete and empty stamps."""
        table = self.detections.load_sources()
        if self.catalogue_positions is None:
            table["ra"], table["dec"] = pixels_to_icrs(self.frame.wcs, table["x"], table["y"])
        else:
            catalogue_positions = pd.DataFrame(
                dict(zip(("x", "y", "ra", "dec"), self.catalogue_positions, strict=True))
            )
            table = catalogue_positions.join(_match_detections(catalogue_positions, table))
        x, y, size_px = (table[name].fillna(0).to_numpy() for name in ("x", "y", "size_px"))
        artefacts, quality = np.array(table["artefact"], object), np.zeros(len(table))
        for row, cutout in enumerate(self._iter_cutouts(x, y) if len(table) else ()):
            invalid_mask = np.isnan(cutout.pixels[0])
            defect = classify_invalid_pixels(invalid_mask, size_px[row])
            if self.frame.reader_options.clean and not size_px[row] and is_empty(cutout.combined):
                artefacts[row] = "empty"
            artefacts[row] = defect or artefacts[row]
            # In order of weight: a complete stamp, more bands, fewer invalid and finer pixels.
            invalid_fraction = np.count_nonzero(invalid_mask) / invalid_mask.size
            quality[row] = (
                len(cutout.bands)
                - invalid_fraction
                + np.log2(self.side_px) / 10
                - 1000 * bool(defect)
            )
        save_sources(table.assign(artefact=artefacts, quality=quality), directory)


def _match_detections(catalogue_positions: pd.DataFrame, detected: pd.DataFrame) -> pd.DataFrame:
    """Return the artefact type, size and flux of the detection that contains each position."""
    columns = ["artefact", "size_px", "flux"]
    nearest = np.full(len(catalogue_positions), -1)
    if len(detected):
        distance, nearest = KDTree(detected[["x", "y"]]).query(catalogue_positions[["x", "y"]])
        nearest[distance > np.maximum(detected["size_px"].to_numpy()[nearest], 3)] = -1
    return (
        detected[columns]
        .reindex(nearest)
        .set_index(catalogue_positions.index)
        .fillna({"artefact": ""})
    )
