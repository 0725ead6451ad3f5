"""Small images with sources at known positions, built without the package's simulator."""

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS
from scipy.spatial import KDTree

from anomaly.config.build import build_default_detector
from anomaly.models.morphology import Morphology
from anomaly.pipeline.search import Search


def make_tan_header(left=0, bottom=0, ra=150.0, dec=2.0):
    """Return a TAN header with 0.06″ pixels and its reference point at (-`left`, -`bottom`)."""
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = ["RA---TAN", "DEC--TAN"]
    wcs.wcs.crval, wcs.wcs.crpix = [ra, dec], [1 - left, 1 - bottom]
    wcs.wcs.cdelt = [-0.06 / 3600, 0.06 / 3600]
    return wcs.to_header()


def pixels_to_sky(positions, header=None):
    return WCS(header or make_tan_header()).all_pix2world(np.asarray(positions, float), 0).T


def make_position_grid(side, step=100, start=70):
    return [(x + 0.3, y - 0.2) for y in range(start, side, step) for x in range(start, side, step)]


def make_field(positions, shape=(400, 400), peak=50, width=3.0, seed=0):
    """Return round Gaussian galaxies at `positions`, plus unit noise."""
    image = np.random.default_rng(seed).normal(size=shape)
    y, x = np.ogrid[: shape[0], : shape[1]]
    for x0, y0 in positions:
        image += (
            peak * np.exp(-0.5 * ((x - x0) / width) ** 2) * np.exp(-0.5 * ((y - y0) / width) ** 2)
        )
    return image.astype(np.float32)


def save_fits(path, image, header=None):
    fits.writeto(path, image, make_tan_header() if header is None else header)
    return path


def compute_nearest_distances(positions, others):
    """Return the distance from each of `positions` to the nearest of `others`."""
    return KDTree(np.asarray(others)).query(np.asarray(positions))[0]


def assert_found_once(table, positions, within=0.3):
    assert len(table) == len(positions)
    assert compute_nearest_distances(positions, table[["x", "y"]]).max() < within


def read_all_samples(data):
    return data.read(np.arange(len(data.samples)))


def make_galaxies(count=24, side=48, ringed=5):
    """Return elliptical galaxies plus unit noise. The one at index `ringed` has a ring."""
    rng = np.random.default_rng(4)
    y, x = np.indices((side, side)) - (side - 1) / 2
    images = rng.normal(size=(count, side, side))
    for image, axis_ratio, size in zip(
        images, *rng.uniform([0.5, 2.5], [1, 4], (count, 2)).T, strict=True
    ):
        image += 80 * np.exp(-np.hypot(np.hypot(x, y / axis_ratio), 1) / size)
    if ringed is not None:
        images[ringed] += 15 * np.exp(-((np.hypot(x, y) - side / 4) ** 2) / 4)
    return images.astype(np.float32)


def write_hdus(path, *planes, primary=None):
    """Write (name, pixels, keywords) extensions with the WCS of `make_tan_header`."""
    hdu_class = fits.CompImageHDU if path.suffix == ".fz" else fits.ImageHDU
    hdus = [hdu_class(data, make_header(**keys), name) for name, data, keys in planes]
    fits.HDUList([fits.PrimaryHDU(header=fits.Header(primary or {})), *hdus]).writeto(path)
    return path


def make_header(**keywords):
    header = make_tan_header()
    header.update({(k if len(k) <= 8 else f"HIERARCH {k}"): v for k, v in keywords.items()})
    return header


def rank_samples(data):
    """Return the candidates of the default search, in rank order."""
    search = Search(
        data, Morphology(data.layout), build_default_detector("peculiarity"), "morphology"
    )
    return search.rank().candidates.reset_index(drop=True)
