"""Gnomonic patches from a RING map with its bands interleaved.

Patches match `healpy.gnomview`: Galactic north up, east left, row 0 at the bottom.
"""

from dataclasses import dataclass
from functools import cache

import healpy as hp
import numpy as np

from anomaly.parallel import compile_kernel
from anomaly.sky.maps.healpix import get_ring_geometry, get_rotation_from_galactic
from anomaly.sky.patches.sampling import cut_bilinear, cut_nearest, find_nearest_pixels


@dataclass(frozen=True)
class Gnomonic:
    """A square of `size_px` pixels that is `patch_deg` wide in the tangent plane."""

    patch_deg: float
    size_px: int

    @property
    def pixel_deg(self) -> float:
        return self.patch_deg / self.size_px

    @property
    def corner_deg(self) -> float:
        """The angle from the centre to a corner."""
        return float(np.degrees(np.arctan(np.radians(self.patch_deg) / np.sqrt(2))))

    def compute_directions(self, centres: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the (N, 3) Galactic vectors of pixel (`x`, `y`) in the patches at `centres`."""
        plane = np.stack(
            [np.ones(len(centres)), self._compute_offsets(x), self._compute_offsets(y)], axis=1
        )
        vectors = np.einsum("ni,nij->nj", plane, compute_tangent_axes(centres))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def cut(
        self,
        values: np.ndarray,
        valid: np.ndarray,
        frame: str,
        centres: np.ndarray,
        *,
        bilinear: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample patches from a map.

        Args:
            values: (npix, bands) float32 RING map, 0 where invalid.
            valid: (npix,) validity mask.
            frame: The coordinate frame of `values` and `valid`.
            centres: (N, 3) Galactic vectors.
            bilinear: Interpolate instead of taking the nearest pixel.

        Returns:
            The (N, size_px, size_px, bands) patches and their (N, size_px, size_px) validity masks.
        """
        nside, band_count = hp.npix2nside(len(values)), values.shape[1]
        axes = compute_tangent_axes(centres) @ get_rotation_from_galactic(frame)
        rays = _compute_rays(self)
        value_count = len(centres) * self.size_px**2 * band_count
        images = np.empty(value_count, np.float32)
        masks = np.empty((len(centres), self.size_px**2), bool)
        # A record dtype makes the band count a compile-time constant.
        record = np.dtype([("bands", np.float32, (band_count,))])
        source, target = values.view(record).ravel(), images.view(record).reshape(masks.shape)
        if bilinear:
            cut_bilinear(
                source, valid, nside, _compute_colatitudes(nside), axes, rays, target, masks
            )
        else:
            cut_nearest(source, valid, nside, axes, rays, target, masks)
        shape = (len(centres), self.size_px, self.size_px)
        return images.reshape(*shape, band_count), masks.reshape(shape)

    def find_nearest_pixels(
        self, pixel_count: int, frame: str, centres: np.ndarray, out: np.ndarray
    ) -> None:
        """Fill the contiguous (N, size_px, size_px) int32 `out` with the indices `cut` reads."""
        axes = compute_tangent_axes(centres) @ get_rotation_from_galactic(frame)
        pixels = out.view(np.uint32).reshape(len(centres), self.size_px**2)
        find_nearest_pixels(hp.npix2nside(pixel_count), axes, _compute_rays(self), pixels)

    def _compute_offsets(self, pixel: np.ndarray) -> np.ndarray:
        return (pixel - (self.size_px - 1) / 2) * np.radians(self.pixel_deg)


@compile_kernel
def compute_tangent_axes(centres: np.ndarray) -> np.ndarray:
    """Return (N, 3, 3) centre, right (west) and up (north) vectors at `centres`."""
    axes = np.empty((len(centres), 3, 3))
    for patch, (x, y, z) in enumerate(centres):
        lon, lat = np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))
        axes[patch, 0] = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)
        axes[patch, 1] = np.sin(lon), -np.cos(lon), 0.0
        axes[patch, 2] = -np.sin(lat) * np.cos(lon), -np.sin(lat) * np.sin(lon), np.cos(lat)
    return axes


@cache
def _compute_rays(projection: Gnomonic) -> np.ndarray:
    """Return the (3, size_px²) unit vectors of the pixels, in the patch's tangent axes."""
    right, up = np.meshgrid(*[projection._compute_offsets(np.arange(projection.size_px))] * 2)
    rays = np.stack([np.ones(right.size), right.ravel(), up.ravel()])
    return rays / np.linalg.norm(rays, axis=0)


@cache
def _compute_colatitudes(nside: int) -> np.ndarray:
    """Return the colatitude of each ring, with the poles as rings 0 and 4·nside."""
    return np.concatenate([[0], get_ring_geometry(nside)["theta"], [np.pi]])
