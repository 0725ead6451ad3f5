import logging

import numpy as np
import pytest
import tifffile
from astropy.io import fits
from imagecodecs import png_encode
from PIL import Image

from anomaly.errors import InputError
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.hst.datamodules.mosaic import MosaicData
from tests.support.galaxy_images import (
    assert_found_once,
    make_field,
    make_galaxies,
    make_header,
    make_position_grid,
    read_all_samples,
    save_fits,
    write_hdus,
)

POSITIONS = make_position_grid(400)


def test_unlabelled_maps_are_identified_by_texture(cache, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    image = make_field(POSITIONS)
    maps = {"A1": (image > 3).astype(np.int16), "A2": image, "A3": 1 + image / 50}
    write_hdus(tmp_path / "f.fits", *((name, data, {}) for name, data in maps.items()))
    save_fits(tmp_path / "f_xyz.fits", make_field([(30, 30)], seed=2) ** 2)
    assert_found_once(MosaicData(cache, images=tmp_path).samples, POSITIONS)
    assert "Science: f.fits[A2]." in caplog.text
    assert "Not searched (see data.science): f.fits[A1], f.fits[A3], f_xyz.fits." in caplog.text


def test_ambiguous_planes_require_data_science(cache, tmp_path):
    path = write_hdus(
        tmp_path / "f.fits",
        ("ONE", make_field(POSITIONS[:3]), {}),
        ("TWO", make_field(POSITIONS), {}),
    )
    with pytest.raises(InputError, match=r"f\.fits\[ONE\], f\.fits\[TWO\].*data\.science=ONE"):
        _ = MosaicData(cache, images=path).samples
    for choice in ("two", 2):
        assert_found_once(MosaicData(cache, images=path, science=choice).samples, POSITIONS)
    with pytest.raises(InputError, match="three matches no plane"):
        _ = MosaicData(cache, images=path, science="three").samples


def test_galaxy_named_like_map_is_searched_and_unpaired_map_is_logged(cache, tmp_path, caplog):
    images = make_galaxies(4, ringed=None)
    for name, image in zip(("agn", "agn_var", "model_3"), images, strict=False):
        fits.writeto(tmp_path / f"{name}.fits", image)
    fits.writeto(tmp_path / "lost_var.fits", images[3] + 100)
    names = ["agn.fits", "agn_var.fits", "model_3.fits"]
    assert CutoutData(cache, images=tmp_path).samples["id"].tolist() == names
    assert "lost_var.fits" in caplog.text
    assert len(CutoutData(cache, images=tmp_path, science="lost_var.fits").samples) == 4


def test_generic_mask_applies_only_with_bad_bits(cache, tmp_path):
    mask = np.zeros((400, 400), np.int32)
    mask[:120] = 4
    path = write_hdus(tmp_path / "f.fits", ("SCI", make_field(POSITIONS), {}), ("MASK", mask, {}))
    assert_found_once(MosaicData(cache, images=path).samples, POSITIONS)
    assert_found_once(MosaicData(cache, images=path, bad_bits=6).samples, POSITIONS[4:])


def test_maps_in_separate_directory_are_paired(cache, tmp_path):
    weights = np.ones((48, 48), np.float32)
    weights[:20] = 0
    for directory, image in (("sci", make_galaxies(1, ringed=None)[0]), ("wht", weights)):
        (tmp_path / directory).mkdir()
        fits.writeto(tmp_path / directory / "1.fits", image)
    samples = CutoutData(cache, images=tmp_path).samples
    assert samples[["id", "artefact"]].to_numpy().tolist() == [["sci/1.fits", "border"]]


def test_format1_reader_reproduces_samples_of_release_0_1(cache, tmp_path):
    """The ids are those that release 0.1.0 gave for these files."""
    images = make_galaxies(3, ringed=None)
    write_hdus(tmp_path / "a.fits", ("VIS_FLUX", images[0], {}), ("VIS_RMS", images[0] ** 2, {}))
    for name in ("b_f606w.fits", "b_f814w.fits", "c_var.fits", "d.fits.bz2"):
        save_fits(tmp_path / name, images[1])
    np.save(tmp_path / "e.npy", images)
    Image.fromarray(np.uint8(200 - np.dstack([images[2]] * 3))).save(tmp_path / "f.png")
    data = CutoutData(cache, images=tmp_path, reader=1, size=48)
    names = ["a.fits[1]", "a.fits[2]", "b_f606w.fits", "b_f814w.fits", "f.png"]
    assert data.samples["id"].tolist() == names
    assert data.layout.bands == ("grey",)
    assert read_all_samples(data).image[-1].median() > 0.7


def test_softening_is_decoded_after_integer_scaling(cache, tmp_path):
    image = make_field(POSITIONS)
    encoded = 2.5 / np.log(10) * np.arcsinh((image - 3) / (2 * 1.5))
    hdu = fits.CompImageHDU(encoded, make_header(BSOFTEN=1.5, BOFFSET=3.0))
    hdu.scale("int16", bscale=2e-4, bzero=1.0)
    hdu.writeto(tmp_path / "soft.fits")
    paths = tmp_path / "soft.fits", save_fits(tmp_path / "linear.fits", image)
    soft, expected = (MosaicData(cache, images=path).samples["flux"] for path in paths)
    np.testing.assert_allclose(soft, expected, rtol=2e-3)
    np.testing.assert_allclose(
        *(read_all_samples(CutoutData(cache, images=p)).image for p in paths), atol=2e-3
    )


def test_high_depth_colour_pictures_keep_all_bits(cache, tmp_path):
    counts = np.rint(1000 + 4 * make_galaxies(3, ringed=None)).astype(np.uint16)
    top_first = np.ascontiguousarray(counts[:, ::-1].transpose(1, 2, 0))
    fits.writeto(tmp_path / "1.fits", counts)
    tifffile.imwrite(tmp_path / "2.tif", top_first, compression="lzw")
    tifffile.imwrite(
        tmp_path / "3.tif", counts[:, ::-1] / 7, photometric="rgb", planarconfig="separate"
    )
    (tmp_path / "4.png").write_bytes(png_encode(top_first))
    first, *others = read_all_samples(CutoutData(cache, images=tmp_path, size=48)).image
    assert first.shape == (3, 48, 48)
    assert first.max() > 0.5
    np.testing.assert_allclose(others, [first] * 3, atol=1e-3)


@pytest.mark.parametrize("data_class", [CutoutData, MosaicData])
def test_negative_picture_matches_positive(data_class, cache, tmp_path):
    picture = (20 + 3 * make_field([(100, 100)], (200, 200))).astype(np.uint8)
    Image.fromarray(picture).save(tmp_path / "dark.png")
    Image.fromarray(255 - picture).save(tmp_path / "white.png")
    dark, inverted = (
        read_all_samples(data_class(cache, images=tmp_path / f"{n}.png")) for n in ("dark", "white")
    )
    np.testing.assert_allclose(inverted.image, dark.image, atol=1e-4)


def test_deep_cube_is_rejected_as_mosaic(cache, tmp_path):
    save_fits(tmp_path / "a.fits", make_galaxies())
    with pytest.raises(InputError, match=r"cube of shape \(24, 48, 48\).*data=cutouts"):
        _ = MosaicData(cache, images=tmp_path).samples


@pytest.mark.parametrize("data_class", [CutoutData, MosaicData])
def test_format1_reader_converts_cube_to_luma(data_class, cache, tmp_path):
    cube = np.stack([make_field([(100, 100)], (200, 200), 30 * n + 20, seed=n) for n in range(3)])
    luma = np.tensordot([0.299, 0.587, 0.114], cube, 1)
    paths = save_fits(tmp_path / "cube.fits", cube), save_fits(tmp_path / "luma.fits", luma)
    stamps = [read_all_samples(data_class(cache, images=path, reader=1)).image for path in paths]
    np.testing.assert_allclose(*stamps, atol=1e-4)
