"""The sky area that galaxy stamps cover, and the rules for merging their candidates."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from anomaly.data import Coverage
from anomaly.geometry import SkyIndex, to_unit_vectors
from anomaly.hst.readers.frames import Frame, PositionIndex
from anomaly.hst.stamps.checksums import StampChecksums
from anomaly.progress import track_progress
from anomaly.samples import Footprints

ARCSEC_DEG = 1 / 3600
_MERGE_RADIUS_FRACTION = 0.45  # of the stamp width


@dataclass
class StampCoverage(Coverage):
    """Covers the centre of each stamp, since only the central object is scored.

    The callables defer reading the data until a method needs it.

    Args:
        get_samples: Returns the sample table.
        get_pixel_deg: Returns the common pixel scale of the stamps, or None.
        size_px: The stamp width.
    """

    get_samples: Callable[[], pd.DataFrame]
    get_pixel_deg: Callable[[], float | None]
    size_px: int

    def contains(self, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
        samples = self.get_samples()
        centres = SkyIndex.from_lon_lat(samples["ra"], samples["dec"])
        return centres.find_nearest(to_unit_vectors(ra, dec), self.match_radius_deg)[1] >= 0

    @property
    def match_radius_deg(self) -> float:
        """A wide radius: catalogues round positions and differ on a disturbed galaxy's centre."""
        return max(2 * ARCSEC_DEG, (self.get_pixel_deg() or 0) * self.size_px / 4)

    def get_merge_radius_deg(self, *, at_peaks: bool) -> float:
        """Return a radius that merges only repeated entries of one object."""
        return 0.3 * ARCSEC_DEG


@dataclass
class CutoutCoverage(StampCoverage):
    """Treats stamps with identical pixels as one object, regardless of their headers.

    Args:
        stamp_checksums: The checksums of the stored pixels.
        merge_by_position: Whether to merge by sky position instead, as release 0.1.0 did.
    """

    stamp_checksums: StampChecksums
    merge_by_position: bool

    @property
    def checksums(self) -> StampChecksums:
        return self.stamp_checksums

    @property
    def footprints(self) -> Footprints | None:
        has_duplicates = "duplicate_of" in self.get_samples()
        return self._compute_content_footprints() if has_duplicates else None

    def compute_hit_footprints(self, positions: pd.DataFrame, *, at_peaks: bool) -> Footprints:
        if self.merge_by_position:
            return super().compute_hit_footprints(positions, at_peaks=at_peaks)
        return self._compute_content_footprints()

    def _compute_content_footprints(self) -> Footprints:
        """Use the row index as a coordinate, and give each duplicate that of its original."""
        samples = self.get_samples()
        rows = np.arange(len(samples))
        if "duplicate_of" in samples:
            duplicates = np.flatnonzero(samples["duplicate_of"] != "")
            original_ids = samples["duplicate_of"].iloc[duplicates]
            originals = np.flatnonzero(samples["id"].isin(original_ids))
            id_index = pd.Index(samples["id"].iloc[originals])
            rows[duplicates] = originals[id_index.get_indexer(original_ids)]
        return Footprints(rows[:, None] * np.array([1.0, 0, 0]), 0.5)


@dataclass
class MosaicCoverage(StampCoverage):
    """Covers every valid pixel of the searched mosaics.

    Args:
        get_frames: Returns the searched mosaics.
        merge_neighbours: Whether to merge a source, such as a counter-image, into a
            higher-scoring source whose stamp contains it.
    """

    get_frames: Callable[[], list[Frame]]
    merge_neighbours: bool

    def contains(self, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
        positions = PositionIndex(np.asarray(ra, float), np.asarray(dec, float))
        is_covered = np.zeros(len(ra), bool)
        for frame in track_progress(self.get_frames(), "Matching"):
            is_covered[positions.locate_in_frame(frame)[0]] = True
        return is_covered

    def get_merge_radius_deg(self, *, at_peaks: bool) -> float:
        radius_deg = self._merge_radius_px * (self.get_pixel_deg() or 0)
        return max(radius_deg, super().get_merge_radius_deg(at_peaks=at_peaks))

    def compute_hit_footprints(self, positions: pd.DataFrame, *, at_peaks: bool) -> Footprints:
        """Merge by sky position, or by pixel distance within one image if it has no WCS."""
        on_sky = super().compute_hit_footprints(positions, at_peaks=at_peaks)
        if not self._merge_radius_px:
            return on_sky
        samples = self.get_samples()
        x, y = samples[["x", "y"]].to_numpy().T * (on_sky.radius / self._merge_radius_px)
        # Each image gets a plane that is far from the unit sphere and from the other planes.
        on_plane = np.stack([x, y, 4 * (pd.factorize(samples["image"])[0] + 1)], axis=1)
        centres = np.where(np.isnan(on_sky.centres), on_plane, on_sky.centres)
        return Footprints(centres, on_sky.radius)

    @property
    def _merge_radius_px(self) -> float:
        return _MERGE_RADIUS_FRACTION * self.size_px if self.merge_neighbours else 0
