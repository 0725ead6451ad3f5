"""Operations on full-sky RING maps: frame rotations, latitude cuts and regridding."""

from collections.abc import Callable, Iterable
from functools import cache

import ducc0
import healpy as hp
import numpy as np

from anomaly.geometry import get_galactic_rotation, to_lon_lat
from anomaly.parallel import map_in_threads

VectorPredicate = Callable[[np.ndarray], np.ndarray]  # (N, 3) Galactic vectors to (N,) booleans

_CHUNK_SIZE = 1 << 20
_PIXEL_FWHM = 0.68  # of the Gaussian with a pixel's second moment, in pixels


def compute_pixel_deg(nside: int) -> float:
    return float(np.degrees(hp.nside2resol(nside)))


def compute_observed_fwhm_deg(beam_arcmin: float, nside: int) -> float:
    """Return the FWHM of a point source in a map: the beam and pixel window in quadrature."""
    return float(np.hypot(beam_arcmin, _PIXEL_FWHM * hp.nside2resol(nside, True)) / 60)


def get_ring_geometry(nside: int) -> dict[str, np.ndarray]:
    """Return each ring's colatitude `theta`, start `ringstart`, length `nphi` and offset `phi0`."""
    return ducc0.healpix.Healpix_Base(nside, "RING").sht_info()


@cache
def get_rotation_from_galactic(frame: str) -> np.ndarray:
    """Return the matrix R for which `galactic_vectors @ R` are vectors in `frame`."""
    if frame == "galactic":
        return np.eye(3)
    return get_galactic_rotation().T if frame == "icrs" else hp.Rotator(coord=["G", "E"]).mat.T


def get_common_frame(frames: Iterable[str]) -> str:
    """Return the frame if all `frames` are equal, or else "galactic"."""
    distinct = set(frames)
    return distinct.pop() if len(distinct) == 1 else "galactic"


def sample_map(values: np.ndarray, frame: str, galactic_vectors: np.ndarray) -> np.ndarray:
    """Return the nearest-pixel `values` of a map in `frame` at (N, 3) `galactic_vectors`."""
    x, y, z = (galactic_vectors @ get_rotation_from_galactic(frame)).T
    return values[hp.vec2pix(hp.npix2nside(len(values)), x, y, z)]


def evaluate_on_grid(
    function: Callable[[np.ndarray], np.ndarray], nside: int, frame: str
) -> np.ndarray:
    """Evaluate a `function` of (N, 3) Galactic vectors as a map in `frame`, in bounded memory."""
    npix = hp.nside2npix(nside)

    def evaluate_chunk(start: int) -> np.ndarray:
        vectors = np.stack(
            hp.pix2vec(nside, np.arange(start, min(start + _CHUNK_SIZE, npix))), axis=1
        )
        return function(vectors @ get_rotation_from_galactic(frame).T)

    return np.concatenate(map_in_threads(evaluate_chunk, range(0, npix, _CHUNK_SIZE)))


def regrid(values: np.ndarray, frame: str, nside: int, new_frame: str) -> np.ndarray:
    """Interpolate `values` bilinearly onto `nside` and `new_frame`. NaN spreads by one pixel."""
    if frame == new_frame and len(values) == hp.nside2npix(nside):
        return values

    def interpolate(vectors: np.ndarray) -> np.ndarray:
        lon, lat = to_lon_lat(vectors @ get_rotation_from_galactic(frame))
        pixels, weights = hp.get_interp_weights(hp.npix2nside(len(values)), lon, lat, lonlat=True)
        return (values[pixels] * weights).sum(axis=0).astype(np.float32)

    return evaluate_on_grid(interpolate, nside, new_frame)


def compute_latitude_mask(nside: int, frame: str, cut_deg: float) -> np.ndarray:
    """Return a map that is true where |b| is at least `cut_deg`."""
    limit = np.sin(np.radians(cut_deg))
    if frame != "galactic":
        return evaluate_on_grid(lambda vectors: np.abs(vectors[:, 2]) >= limit, nside, frame)
    rings = get_ring_geometry(nside)
    return np.repeat(np.abs(np.cos(rings["theta"])) >= limit, rings["nphi"].astype(int))
