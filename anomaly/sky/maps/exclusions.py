"""The sky excluded from training and detection by `data.mask` and `data.exclude`."""

from dataclasses import dataclass
from pathlib import Path

import healpy as hp
import numpy as np

from anomaly.geometry import get_galactic_rotation, to_unit_vectors
from anomaly.io.files import compute_file_fingerprint
from anomaly.io.tables import parse_positions, read_table
from anomaly.sky.maps.healpix import get_rotation_from_galactic, sample_map
from anomaly.sky.maps.masks import read_mask
from anomaly.sky.maps.sparse import CHUNK_SIZE, find_rows


@dataclass(frozen=True)
class Exclusions:
    """A mask in `mask_frame`, and discs of `radius_deg` around the sources in `catalogue`."""

    mask: Path | None = None
    catalogue: Path | None = None
    radius_deg: float = 0.0
    mask_frame: str = "galactic"

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.mask, self.catalogue) if path]

    @property
    def key(self) -> object:
        fingerprints = [compute_file_fingerprint(path) for path in self.files]
        return fingerprints, self.catalogue and self.radius_deg, self.mask_frame

    def find_masked(
        self, pixels: np.ndarray, nside: int, frame: str, *, nested: bool, threshold: float = 0.5
    ) -> np.ndarray:
        """Return which `pixels` of a map in `frame` have a mask weight of at most `threshold`."""
        is_masked, rotation = np.zeros(len(pixels), bool), get_rotation_from_galactic(frame)
        if self.mask:
            masked = read_mask(self.mask, self.mask_frame, threshold)
            if len(masked) > hp.nside2npix(nside):  # a hole smaller than a pixel masks the pixel
                masked = hp.ud_grade(masked.astype(np.float32), nside) > 0
            for start in range(0, len(pixels), CHUNK_SIZE):
                chunk = slice(start, start + CHUNK_SIZE)
                vectors = np.stack(hp.pix2vec(nside, pixels[chunk], nest=nested), axis=1)
                is_masked[chunk] = sample_map(masked, self.mask_frame, vectors @ rotation.T)
        return is_masked

    def find_included(
        self, pixels: np.ndarray, nside: int, frame: str, *, nested: bool
    ) -> np.ndarray:
        """Return which ascending `pixels` of a map in `frame` are neither masked nor excluded."""
        is_included = ~self.find_masked(pixels, nside, frame, nested=nested)
        rotation = get_rotation_from_galactic(frame)
        if self.catalogue:
            positions = parse_positions(read_table(self.catalogue), self.catalogue).dropna(
                subset="ra"
            )
            for centre in (
                to_unit_vectors(positions["ra"], positions["dec"])
                @ get_galactic_rotation()
                @ rotation
            ):
                disc = hp.query_disc(nside, centre, np.radians(self.radius_deg), nest=nested)
                rows = find_rows(pixels, np.append(disc, hp.vec2pix(nside, *centre, nest=nested)))
                is_included[rows[rows >= 0]] = False
        return is_included
