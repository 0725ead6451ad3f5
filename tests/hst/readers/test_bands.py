import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from PIL import Image

from anomaly.errors import InputError
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.hst.readers.bands import sort_by_wavelength
from anomaly.report.sample_views import build_input_panels
from tests.support.galaxy_images import (
    assert_found_once,
    make_field,
    make_galaxies,
    make_header,
    make_position_grid,
    make_tan_header,
    pixels_to_sky,
    rank_samples,
    read_all_samples,
    save_fits,
    write_hdus,
)

POSITIONS = make_position_grid(400)


def make_multiband_galaxies(gains, count=24):
    """Return (count, bands, 48, 48) galaxies of one colour, with independent noise in each band."""
    flux = make_galaxies(count, ringed=None)
    flux -= np.random.default_rng(4).normal(size=flux.shape)
    noise = np.random.default_rng(5).normal(size=(count, len(gains), 48, 48))
    return (flux[:, None] * np.reshape(gains, (-1, 1, 1)) + noise).astype(np.float32)


def test_filters_are_ordered_by_wavelength_across_telescopes():
    order = ("u", "f435w", "r", "vis", "f814w", "f090w", "y", "f160w", "f200w", "f444w", "f1000w")
    assert sort_by_wavelength(sorted(order)) == order


@pytest.mark.parametrize("storage", ["files", "folders", "hdus", "named by the user"])
def test_all_band_layouts_give_same_stamps(storage, cache, tmp_path):
    stamps, names = make_multiband_galaxies([3, 1, 2, 4], count=3), "igrz"
    (tmp_path / "cubes").mkdir()
    (other := tmp_path / "other").mkdir()
    for n, cube in enumerate(stamps):
        fits.writeto(tmp_path / f"cubes/{n}.fits", cube, fits.Header({"BANDS": names}))
        if storage == "hdus":
            write_hdus(
                other / f"{n}.fits",
                *((f"DES_{b}", i, {}) for b, i in zip(names, cube, strict=True)),
            )
        if storage == "named by the user":
            fits.writeto(other / f"{n}.fits", cube)
        for band, image in zip(names, cube, strict=True) if storage in ("files", "folders") else ():
            (other / band).mkdir(exist_ok=True)
            fits.writeto(
                other / (f"{n}_{band}.fits" if storage == "files" else f"{band}/{n}.fits"), image
            )
    data = CutoutData(cache, images=other, bands=list(names) if "user" in storage else None)
    assert data.layout.bands == tuple("griz")
    expected = read_all_samples(CutoutData(cache, images=tmp_path / "cubes")).image
    np.testing.assert_allclose(read_all_samples(data).image, expected, atol=1e-4)
    centre = expected[..., 56:66, 56:66].mean(dim=(0, 2, 3))
    np.testing.assert_allclose(centre / centre[0], [1, 2, 3, 4], rtol=0.25)


def test_reddest_band_is_rendered_red(cache, tmp_path):
    fits.writeto(
        tmp_path / "a.fits", make_multiband_galaxies([1, 2, 6])[0], fits.Header({"BANDS": "grz"})
    )
    [panel] = build_input_panels(CutoutData(cache, images=tmp_path), [0])
    red, green, blue = panel.render_image().getpixel((61, 61))
    assert red > 2 * green > 3 * blue


def test_bands_can_be_selected_and_missing_band_is_rejected(cache, tmp_path):
    fits.writeto(
        tmp_path / "a.fits", make_multiband_galaxies([1, 2, 6])[0], fits.Header({"BANDS": "grz"})
    )
    assert CutoutData(cache, images=tmp_path, bands=["Z", "g"]).layout.bands == ("g", "z")
    assert CutoutData(cache, images=tmp_path, bands="r").layout.bands == ("grey",)
    assert read_all_samples(CutoutData(cache, images=tmp_path, colour=False)).image.shape[1] == 1
    with pytest.raises(InputError, match=r"no band f606w\. They have g, r, z"):
        _ = CutoutData(cache, images=tmp_path, bands=["g", "f606w"]).samples


def test_checkpoint_fixes_bands(cache, tmp_path):
    for name, bands in (("a", "grz"), ("b", "zr"), ("c", "jh")):
        cube = make_multiband_galaxies([2] * len(bands))[0]
        fits.writeto(tmp_path / f"{name}.fits", cube, fits.Header({"BANDS": bands}))
    state = CutoutData(cache, images=tmp_path / "a.fits").trained_state()
    image = read_all_samples(CutoutData(cache, state, images=tmp_path / "b.fits")).image[0]
    assert (image.amax(dim=(1, 2)) > 0).tolist() == [False, True, True]
    with pytest.raises(
        InputError, match=r"trained on the bands g, r, z, and data\.images has h, j"
    ):
        _ = CutoutData(cache, state, images=tmp_path / "c.fits").layout


@pytest.mark.parametrize("data_class", [MosaicData, CutoutData])
def test_band_on_another_grid_is_reprojected(data_class, cache, tmp_path):
    rotated_header = make_header(FILTER="F160W", CDELT1=-0.1 / 3600, CDELT2=0.1 / 3600, CROTA2=30.0)
    rotated_header.update(CRPIX1=150, CRPIX2=150)
    rotated_header["CRVAL1"], rotated_header["CRVAL2"] = pixels_to_sky([(199.5, 199.5)])[:, 0]
    rotated_positions = WCS(rotated_header).all_world2pix(pixels_to_sky(POSITIONS).T, 0)
    save_fits(
        tmp_path / "ir.fits",
        1e-3 * make_field(rotated_positions, (300, 300), width=1.8, seed=1),
        rotated_header,
    )
    save_fits(tmp_path / "optical.fits", make_field(POSITIONS), make_header(FILTER="F606W"))
    data = data_class(cache, images=tmp_path, size=40 if data_class is MosaicData else 400)
    if data_class is MosaicData:
        x, y = WCS(make_tan_header()).all_world2pix(data.samples["ra"], data.samples["dec"], 0)
        assert_found_once(data.samples.assign(x=x, y=y), POSITIONS)
    image = read_all_samples(data).image
    assert data.layout.bands == ("f606w", "f160w")
    is_bright = image.amax(dim=1) > 0.3
    ratio = image[:, 1][is_bright] / image[:, 0][is_bright]
    assert ratio.std() < 0.25 * ratio.mean()


def test_band_covering_half_of_field_loses_no_source(cache, tmp_path):
    save_fits(tmp_path / "a_f435w.fits", make_field(POSITIONS)[:220])
    save_fits(tmp_path / "a_f814w.fits", make_field(POSITIONS, seed=1))
    data = MosaicData(cache, images=tmp_path, size=40)
    assert_found_once(data.samples, POSITIONS)
    has_blue = read_all_samples(data).image[:, 0].amax(dim=(1, 2)) > 0
    assert has_blue.tolist() == (data.samples["y"] < 200).tolist()
    assert (rank_samples(data)["reason"] != "colour").all()


def test_mosaics_of_two_pixel_scales_give_stamps_of_one_scale(cache, tmp_path):
    coarse = make_tan_header(dec=3)
    coarse.update(CDELT1=-0.12 / 3600, CDELT2=0.12 / 3600)
    save_fits(tmp_path / "1.fits", make_field([(200, 200)], width=6))
    save_fits(tmp_path / "2.fits", make_field([(200, 200)], width=3), coarse)
    for arcsec, expected in ((None, 0.06), (0.09, 0.09)):
        data = MosaicData(cache, images=tmp_path, pixel_arcsec=arcsec)
        areas = (read_all_samples(data).image > np.arcsinh(25 / 4) / np.arcsinh(250)).sum(
            dim=(1, 2, 3)
        )
        assert data.pixel_deg == pytest.approx(expected / 3600)
        np.testing.assert_allclose(areas, np.pi * (1.177 * 0.36 / expected) ** 2, rtol=0.12)


@pytest.mark.parametrize("storage", ["fits", "png"])
@pytest.mark.parametrize("extent", ["whole", "half"])
def test_galaxy_with_unusual_colour_ranks_first(extent, storage, cache, tmp_path):
    stamps = make_multiband_galaxies([1, 1.5, 2])
    region = np.s_[:] if extent == "whole" else np.s_[24:]
    stamps[9, :, region] *= np.reshape([3, 0.7, 0.5], (3, 1, 1))
    for n, cube in enumerate(stamps):
        if storage == "fits":
            fits.writeto(tmp_path / f"{n:02}.fits", cube, fits.Header({"BANDS": "grz"}))
        else:
            Image.fromarray((5 + cube.T).clip(0, 255).astype(np.uint8)).save(
                tmp_path / f"{n:02}.png"
            )
    candidates = rank_samples(CutoutData(cache, images=tmp_path, size=64))
    assert candidates["id"][0] == f"09.{storage}"
    assert candidates["reason"][0] == "colour"
    assert not candidates["colour_oddity"][1:].any()


def test_depth_and_missing_bands_do_not_cause_colour_outliers(cache, tmp_path):
    stamps = make_multiband_galaxies([1, 1.5, 2])
    stamps[3, 0] += 3 * np.random.default_rng(0).normal(size=(48, 48))
    stamps[4, 2] = 0
    for n, cube in enumerate(stamps):
        fits.writeto(tmp_path / f"{n}.fits", cube, fits.Header({"BANDS": "grz"}))
    assert not rank_samples(CutoutData(cache, images=tmp_path, size=64))["colour_oddity"].any()


def test_euclid_cutouts_are_one_galaxy_each(real_data, cache):
    data = CutoutData(cache, images=real_data / "galaxies/stamps/euclid")
    assert data.layout.bands == ("u", "g", "r", "vis", "i", "z", "y", "j", "h")
    assert (read_all_samples(data).image.amax(dim=(2, 3)) > 0).sum(dim=1).tolist() == [8, 8, 8, 4]
    assert (data.samples["artefact"] == "").all()
    np.testing.assert_allclose(data.samples[["ra", "dec"]].iloc[1], [266.3231, 65.9368], atol=1e-3)
