"""Small synthetic HEALPix maps, written with healpy."""

import healpy as hp
import numpy as np


def make_random_sky(nside, seed=0):
    """Return a smooth Gaussian RING map of unit variance."""
    rng = np.random.default_rng(seed)
    lmax = 2 * nside
    size = hp.Alm.getsize(lmax)
    alm = rng.normal(size=size) + 1j * rng.normal(size=size)
    values = hp.alm2map(hp.almxfl(alm, 1 / (np.arange(lmax + 1) + 10.0)), nside)
    return (values / values.std()).astype(np.float32)


def make_blob(nside, lon, lat, sigma_deg):
    """Return a RING map with a Gaussian of unit height at (`lon`, `lat`)."""
    cosine = np.dot(hp.ang2vec(lon, lat, lonlat=True), hp.pix2vec(nside, np.arange(12 * nside**2)))
    return np.exp(-0.5 * (np.degrees(np.arccos(cosine.clip(-1, 1))) / sigma_deg) ** 2)


def compute_latitudes(nside):
    return hp.pix2ang(nside, np.arange(12 * nside**2), lonlat=True)[1]


def write_map(path, ring, *, nest=False, dtype=np.float32, coord="G", freq=None, **options):
    """Write the RING map `ring` to `path`, passing `options` to `healpy.write_map`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    hp.write_map(
        path,
        hp.reorder(ring, r2n=True) if nest else ring,
        nest=nest,
        dtype=dtype,
        coord=coord,
        extra_header=[("FREQ", str(freq))] if freq else [],
        overwrite=True,
        **options,
    )
    return path


def compute_separation_deg(lon, lat, other_lon, other_lat):
    return np.degrees(hp.rotator.angdist([lon, lat], [other_lon, other_lat], lonlat=True))
