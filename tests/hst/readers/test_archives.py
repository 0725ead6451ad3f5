"""Miniature data products in the file layout of each archive.

Each shows nine galaxies. Bad values lie in a strip that only the noise map excludes, and in a patch
that only the flags exclude. Harmless flags cover the galaxies, and other planes hold false sources.
"""

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from PIL import Image

from anomaly.hst.datamodules.mosaic import MosaicData
from tests.support.galaxy_images import (
    assert_found_once,
    make_field,
    make_header,
    make_position_grid,
    save_fits,
    write_hdus,
)

SHAPE, POSITIONS = (330, 330), make_position_grid(330)
STRIP, PATCH = np.s_[115:125], np.s_[215:225, 215:225]
FALSE_SOURCES = make_field([(120, 30), (30, 220)], SHAPE, seed=9)


def make_science_image(seed=0, strip=True, patch=True):
    image = make_field(POSITIONS, SHAPE, seed=seed)
    image[STRIP] *= 300 if strip else 1
    image[PATCH] += 300 * patch
    return image


def make_noise_map(in_strip):
    image = np.ones(SHAPE, np.float32)
    image[STRIP] = in_strip
    return image


def make_flag_image(bad, harmless, dtype=np.int32):
    image = np.where(make_field(POSITIONS, SHAPE) > 5, harmless, 0).astype(dtype)
    image[PATCH] = bad
    return image


def write_hubble_drizzled(directory):
    for n, band in enumerate(["F814W", "F435W"]):
        planes = (
            ("SCI", make_science_image(n, patch=False), {}),
            ("WHT", make_noise_map(0), {}),
            ("CTX", make_flag_image(1, 3), {}),
        )
        wheels = {"FILTER1": "CLEAR1L", "FILTER2": band}
        write_hdus(directory / f"j8pu0{n}010_drc.fits", *planes, primary=wheels)
    return "f435w", "f814w"


def write_hubble_exposure(directory):
    planes = (
        ("SCI", make_science_image(), {}),
        ("ERR", make_noise_map(0), {}),
        ("DQ", make_flag_image(4096, 64, np.int16), {}),
    )
    write_hdus(directory / "ib6w01abq_flc.fits", *planes, ("WCSDVARR", FALSE_SOURCES[:32, :64], {}))
    return ("grey",)


def write_jwst(directory):
    for n, (wheel, pupil) in enumerate(
        [("F444W", "CLEAR"), ("F150W2", "F162M"), ("F277W", "CLEAR")]
    ):
        name = f"jw01345-o001_t021_nircam_{pupil}-{wheel}".lower()
        planes = [
            ("SCI", make_science_image(n, patch=False), {}),
            ("ERR", make_noise_map(np.nan), {}),
        ]
        planes += [("CON", make_flag_image(1, 1)[None], {}), ("WHT", make_noise_map(0), {})]
        planes += [(f"VAR_{kind}", FALSE_SOURCES**2, {}) for kind in ("POISSON", "RNOISE", "FLAT")]
        primary = {"TELESCOP": "JWST", "FILTER": wheel, "PUPIL": pupil}
        write_hdus(directory / f"{name}_i2d.fits", *planes, primary=primary)
        write_hdus(directory / f"{name}_segm.fits", ("SCI", make_flag_image(7, 9, np.uint32), {}))
        Image.fromarray(FALSE_SOURCES.clip(0).astype(np.uint8)).save(directory / f"{name}_i2d.jpg")
    return "f162m", "f277w", "f444w"


def write_euclid(directory):
    for n, band in enumerate(["NIR-J", "VIS"]):
        products = {
            f"BGSUB-MOSAIC-{band}": make_science_image(n),
            f"MOSAIC-{band}-RMS": make_noise_map(1e16),
            f"MOSAIC-{band}-FLAG": make_flag_image(1 | 16, 1 << 24),
            f"BGMOD-{band}": FALSE_SOURCES,
            f"GRID-PSF-{band}": FALSE_SOURCES[:99, :150],
        }
        for m, (product, image) in enumerate(products.items()):
            ending = f"TILE102018665-{n}A{m}F3C_20241018T1{m}4415.012922Z_00.00.fits"
            save_fits(directory / f"EUC_MER_{product}_{ending}", image, make_header(FILTER=band))
    return "vis", "j"


def write_rubin_and_hsc(directory):
    bits = {"MP_BAD": 0, "MP_SAT": 1, "MP_DETECTED": 5, "MP_NO_DATA": 8}
    for n, band in enumerate("IG"):
        planes = [
            (None, make_science_image(n), {"EXTTYPE": "IMAGE"}),
            (None, make_flag_image(256, 32), {"EXTTYPE": "MASK", **bits}),
            (None, make_noise_map(np.inf), {"EXTTYPE": "VARIANCE"}),
        ]
        write_hdus(
            directory / f"calexp-HSC-{band}-9813-4,4.fits",
            *planes,
            primary={"FILTER": f"HSC-{band}"},
        )
    return "g", "i"


def write_dark_energy_survey(directory):
    for n, band in enumerate("Yr"):
        keys = {"FILTER": f"{band} DECam SDSS c0002 6415.0 1480.0"}
        planes = [
            ("SCI", make_science_image(n), keys),
            ("MSK", make_flag_image(1024, 32), {"DES_EXT": "MASK"}),
        ]
        write_hdus(
            directory / f"DES0219-0458_r4907p01_{band}.fits.fz",
            *planes,
            ("WGT", make_noise_map(0), {}),
        )
    return "r", "y"


def write_legacy_surveys(directory):
    def write(kind, image, **keys):
        write_hdus(directory / f"legacysurvey-1500p020-{kind}.fits.fz", (None, image, keys))

    for n, band in enumerate("zg"):
        write(f"image-{band}", make_science_image(n), IMTYPE="image", FILTER=band)
        write(f"invvar-{band}", make_noise_map(0), IMTYPE="invvar")
        for kind in ("model", "blobmodel", "chi2", "depth", "galdepth", "nexp", "psfsize"):
            write(f"{kind}-{band}", FALSE_SOURCES)
    write("maskbits", make_flag_image(1 << 2 | 1 << 7, 1 << 12))
    coarse = {"CDELT1": -1 / 3600, "CDELT2": 1 / 3600, "FILTER": "W1"}
    write("image-W1", FALSE_SOURCES[:20, :20], **coarse)
    for kind in ("image", "model", "resid", "wise"):
        Image.new("RGB", SHAPE).save(directory / f"legacysurvey-1500p020-{kind}.jpg")
    Table({"ccd": [1]}).write(directory / "legacysurvey-1500p020-ccds.fits")
    return "g", "z"


def write_pan_starrs(directory):
    def write(name, values, **keys):
        if "MSKNAM00" not in keys:
            keys |= {"BSOFTEN": 2.0, "BOFFSET": 0.5}
            values = (2.5 / np.log(10) * np.arcsinh((values - 0.5) / 4)).astype(np.float32)
        write_hdus(directory / f"rings.v3.skycell.1405.053.stk.{name}.fits", (None, values, keys))

    bits = {"MSKNAM00": "SAT", "MSKVAL00": 32, "MSKNAM01": "SUSPECT", "MSKVAL01": 128}
    for n, band in enumerate("gr"):
        write(f"{band}.unconv", make_science_image(n), **{"FPA.FILTER": f"{band}.00000"})
        write(f"{band}.unconv.wt", make_noise_map(300**2))  # a variance
        write(f"{band}.unconv.mask", make_flag_image(32, 128, np.uint16), **bits)
        write(f"{band}.unconv.num", FALSE_SOURCES)
    return "g", "r"


def write_sdss(directory):
    for n, band in enumerate("ru"):
        header = make_header(FILTER=band, CRPIX1=1 + 3 * n, CRPIX2=1 - 7.5 * n)
        image = make_field([(x + 3 * n, y - 7.5 * n) for x, y in POSITIONS], SHAPE, seed=n)
        hdus = (
            fits.PrimaryHDU(image, header),
            fits.ImageHDU(FALSE_SOURCES[0]),
            fits.table_to_hdu(Table([[1]])),
        )
        fits.HDUList(list(hdus)).writeto(directory / f"frame-{band}-003900-6-0123.fits.bz2")
    return "u", "r"


@pytest.mark.parametrize(
    "write",
    [
        *(
            write_hubble_drizzled,
            write_hubble_exposure,
            write_jwst,
            write_euclid,
            write_rubin_and_hsc,
            write_dark_energy_survey,
        ),
        *(write_legacy_surveys, write_pan_starrs, write_sdss),
    ],
)
def test_archive_products_give_each_galaxy_once_in_all_bands(write, cache, tmp_path):
    bands = write(tmp_path)
    data = MosaicData(cache, images=tmp_path, size=40)
    assert data.layout.bands == bands
    assert_found_once(data.samples, np.add(POSITIONS, (3, -7.5) if write is write_sdss else 0))
    assert (data.samples["artefact"] == "").all()
    centres = data.read(np.arange(9)).image[:, :, 19:21, 19:21].mean(dim=(2, 3))
    level = np.arcsinh(49 * np.sqrt(len(bands)) / 4) / np.arcsinh(250)
    np.testing.assert_allclose(centres.amax(dim=1), level, rtol=0.1)
    assert centres.min() > 0.6 * level
