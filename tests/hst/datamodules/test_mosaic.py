import gzip
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from astropy.io import fits
from astropy.wcs import WCS
from PIL import Image

from anomaly.errors import InputError
from anomaly.hst.catalogue import PAPER_OBJECTS
from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.pipeline.candidates import select_candidates
from tests.support.galaxy_images import (
    assert_found_once,
    make_field,
    make_position_grid,
    make_tan_header,
    pixels_to_sky,
    read_all_samples,
    save_fits,
)

POSITIONS = make_position_grid(400)


@pytest.fixture
def mosaic_path(tmp_path):
    return save_fits(tmp_path / "champ [é].FITS", make_field(POSITIONS))


def sort_by_position(samples):
    return samples.iloc[np.lexsort(samples[["x", "y"]].round(-1).to_numpy().T)]


def test_sources_have_expected_positions_fluxes_and_stamps(cache, mosaic_path):
    original_bytes = mosaic_path.read_bytes()
    data = MosaicData(cache, images=mosaic_path)
    samples = sort_by_position(data.samples)
    assert_found_once(samples, POSITIONS)
    np.testing.assert_allclose(
        samples[["ra", "dec"]].T, pixels_to_sky(POSITIONS), atol=5e-6, rtol=0
    )
    np.testing.assert_allclose(samples["flux"], 2 * np.pi * 9 * (50 - 4), rtol=0.05)
    np.testing.assert_allclose(samples["size_px"], 3 * np.sqrt(2 * np.log(50 / 4)), rtol=0.08)
    assert samples["id"].iloc[0] == "champ [é].FITS@70_70"
    image = data.read(samples.index[:1]).image
    assert (image.shape, image.dtype) == ((1, 1, 122, 122), torch.float32)
    expected = np.arcsinh(make_field(POSITIONS)[9:131, 10:132].clip(0) / 4) / np.arcsinh(250)
    np.testing.assert_allclose(image[0, 0], expected, atol=0.01)
    assert mosaic_path.read_bytes() == original_bytes


@pytest.mark.parametrize(("factor", "sky"), [(1e-21, 0), (1e12, 0), (1, 5000), (0.01, -3)])
def test_stamps_are_invariant_to_flux_unit_and_sky(cache, mosaic_path, tmp_path, factor, sky):
    other = save_fits(tmp_path / "b.fits", make_field(POSITIONS).astype(float) * factor + sky)
    images = [
        read_all_samples(MosaicData(cache, images=path)).image for path in (mosaic_path, other)
    ]
    np.testing.assert_allclose(*images, atol=1e-3)


def test_big_endian_file_matches_native_byte_order(cache, mosaic_path, tmp_path):
    Image.fromarray(make_field(POSITIONS)[::-1]).save(tmp_path / "native.tif")
    tables = [MosaicData(cache, images=p).samples for p in (mosaic_path, tmp_path / "native.tif")]
    pd.testing.assert_frame_equal(*(table[["x", "y", "flux"]] for table in tables))


@pytest.mark.parametrize("file_format", ["plain", "tiles", "gzip", "scaled", "unsigned"])
def test_corner_source_gets_full_size_stamp(cache, tmp_path, file_format):
    image, path = make_field([(3, 3), (200, 200)], width=1.5) * 10 + 500, tmp_path / "a.fits"
    hdu = fits.CompImageHDU(image) if file_format == "tiles" else fits.ImageHDU(image)
    if file_format == "scaled":
        hdu.scale("int16", bscale=0.25, bzero=700)
    if file_format == "unsigned":
        hdu = fits.ImageHDU(image.astype(np.uint16))
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(path)
    if file_format == "gzip":
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    data = MosaicData(cache, images=path, size=121)
    assert data.samples["artefact"][0] == "border"
    batch = data.read([0])
    expected = np.zeros((121, 121), bool)
    expected[57:, 57:] = True
    np.testing.assert_array_equal(batch.valid[0, 0], expected)
    assert not batch.image[~batch.valid].any()
    assert batch.image[0, 0, 60, 60] == pytest.approx(np.arcsinh(12.5) / np.arcsinh(250), abs=0.02)


@pytest.mark.parametrize("ctype_suffix", ["", "-SIP"])
def test_distortion_applies_only_with_sip_ctype(cache, tmp_path, ctype_suffix):
    header = make_tan_header()
    header.update(A_ORDER=2, B_ORDER=2, A_2_0=1e-4, B_0_2=-2e-4)
    header.update(CTYPE1="RA---TAN" + ctype_suffix, CTYPE2="DEC--TAN" + ctype_suffix)
    expected = pixels_to_sky([(300, 300)], header if ctype_suffix else make_tan_header())
    header.update(CPDIS1="Lookup", D2IMDIS1="Lookup", D2IMERR1=0.002)
    data = MosaicData(
        cache, images=save_fits(tmp_path / "a.fits", make_field([(300, 300)]), header)
    )
    np.testing.assert_allclose(data.samples[["ra", "dec"]].T, expected, atol=5e-6, rtol=0)
    assert data.coverage.contains(*expected).all()


def test_galactic_wcs_gives_icrs_positions(cache, tmp_path):
    header = make_tan_header(200, 200, 30, 40)
    header.update(CTYPE1="GLON-TAN", CTYPE2="GLAT-TAN")
    samples = MosaicData(
        cache, images=save_fits(tmp_path / "a.fits", make_field([(90, 70)]), header)
    ).samples
    np.testing.assert_allclose(
        samples[["glon", "glat"]].T, pixels_to_sky([(90, 70)], header), atol=5e-6
    )


def test_overlapping_mosaics_keep_best_detection_of_each_source(cache, tmp_path):
    save_fits(tmp_path / "a.fits", make_field(POSITIONS)[:, :272])
    save_fits(
        tmp_path / "b.fits", make_field(POSITIONS, seed=1)[:, 168:], make_tan_header(left=168)
    )
    samples = MosaicData(cache, images=tmp_path).samples
    x, y = WCS(make_tan_header()).all_world2pix(samples["ra"], samples["dec"], 0)
    assert_found_once(pd.DataFrame({"x": x, "y": y}), POSITIONS)
    assert samples["image"].tolist() == ["a.fits" if value < 200 else "b.fits" for value in x]


@pytest.mark.parametrize("names_with_wcs", ["", "a", "ab"])
def test_source_within_higher_scoring_stamp_is_merged(cache, tmp_path, names_with_wcs):
    image = make_field([(100, 100), (150, 100), (100, 160)])  # 50 and 60 pixels from the first
    for name, dec in (("a", 2), ("b", 3)):
        header = make_tan_header(dec=dec) if name in names_with_wcs else fits.Header()
        save_fits(tmp_path / f"{name}.fits", image, header)

    def list_candidate_ids(**settings):
        data = MosaicData(cache, images=tmp_path, **settings)
        scores = data.samples.assign(score=-data.samples["x"] - data.samples["y"])
        return sorted(select_candidates(data, scores, None)["id"])

    assert list_candidate_ids() == [f"{name}.fits@100_{y}" for name in "ab" for y in (100, 160)]
    assert len(list_candidate_ids(join_px=0)) == 6


def test_maps_are_paired_with_images_by_name(cache, tmp_path):
    weights = np.ones((400, 400), np.float32)
    weights[:120] = 0
    save_fits(tmp_path / "f_drz.fits", make_field(POSITIONS))
    save_fits(tmp_path / "f_WHT.fits", weights)
    save_fits(tmp_path / "f_seg.fits", make_field(POSITIONS, seed=3))
    assert_found_once(MosaicData(cache, images=f"{tmp_path}/f_*").samples, POSITIONS[4:])
    with pytest.raises(InputError, match=r"f_WHT\.fits is a weight"):
        _ = MosaicData(cache, images=tmp_path / "f_WHT.fits").samples
    small = save_fits(tmp_path / "small.fits", weights[:9])
    with pytest.raises(InputError, match=r"small\.fits differs in shape"):
        _ = MosaicData(cache, images=tmp_path / "f_drz.fits", weights=small).samples


def test_catalogue_defines_samples_and_adds_columns(cache, mosaic_path, tmp_path, caplog):
    ra, dec = pixels_to_sky([POSITIONS[5], (-300, 50), (220, 220)])
    table = {"ID": ["007", "off", "blank"], "RAJ2000": ra, "DEJ2000": dec, "z": [0.5, 1, 2]}
    pd.DataFrame(table | {"Score": [7, 8, 9], "x": 1}).to_csv(tmp_path / "c.csv", index=False)
    data = MosaicData(cache, images=mosaic_path, catalogue=tmp_path / "c.csv")
    samples = data.samples
    assert samples["id"].tolist() == ["007", "blank"]
    assert samples[["z", "catalogue_Score"]].to_numpy().tolist() == [[0.5, 7], [2, 9]]
    assert_found_once(samples, [POSITIONS[5], (220, 220)], within=1e-3)
    assert samples["flux"].notna().tolist() == [True, False]
    assert (read_all_samples(data).image[:, 0, 60, 60] > 0.4).tolist() == [True, False]
    assert "Skipped 1 rows" in caplog.text
    (tmp_path / "far.csv").write_text("ra,dec\n330,-2\n")
    with pytest.raises(InputError, match=r"no row of .*far\.csv"):
        _ = MosaicData(cache, images=mosaic_path, catalogue=tmp_path / "far.csv").samples


def test_coverage_contains_only_valid_pixels(cache, tmp_path):
    image = make_field(POSITIONS)
    image[:100] = np.nan
    data = MosaicData(cache, images=save_fits(tmp_path / "a.fits", image))
    ra, dec = pixels_to_sky([(200, 200), (200, 50), (500, 200)])
    covered = data.coverage.contains(np.r_[ra, 330, np.nan], np.r_[dec, -2, np.nan])
    assert covered.tolist() == [True, False, False, False, False]
    assert data.reference_files.catalogue is None


def test_paper_catalogue_is_default_where_mosaic_covers_it(cache, tmp_path):
    path = save_fits(
        tmp_path / "a.fits", make_field(POSITIONS), make_tan_header(-200, -200, 150.1594, 2.69273)
    )
    assert MosaicData(cache, images=path).reference_files.catalogue == PAPER_OBJECTS


def inflate_width_keyword(content):
    return content.replace(b"NAXIS1  =                  400", b"NAXIS1  =         400000000000")


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:1000],
        lambda content: content[:100_000],
        lambda content: gzip.compress(content, 1)[:100_000],
        lambda content: content + b"XTENSION= 'IMAGE   '",
        inflate_width_keyword,
    ],
)
def test_damaged_file_error_names_file(cache, mosaic_path, damage):
    mosaic_path.write_bytes(damage(mosaic_path.read_bytes()))
    with pytest.raises(InputError, match=r"champ \[é\]"):
        _ = MosaicData(cache, images=mosaic_path).samples


@pytest.mark.parametrize(
    "image", [make_field([]), np.zeros((90, 90)), np.ones((90, 90)) * np.nan, np.ones((9, 9))]
)
def test_mosaic_without_sources_is_rejected(cache, tmp_path, image):
    with pytest.raises(InputError, match=r"no source .* a\.fits"):
        _ = MosaicData(cache, images=save_fits(tmp_path / "a.fits", image)).samples


def test_modified_file_invalidates_cache(cache, mosaic_path):
    first = MosaicData(cache, images=mosaic_path)
    assert (len(first.samples), first.key) == (16, MosaicData(cache, images=mosaic_path).key)
    fits.writeto(mosaic_path, make_field(POSITIONS[:3]), overwrite=True)
    assert len(MosaicData(cache, images=mosaic_path).samples) == 3


def test_checkpoint_fixes_stamp_geometry(cache, mosaic_path):
    state = MosaicData(cache, images=mosaic_path, size=64, colour=True).trained_state()
    assert read_all_samples(MosaicData(cache, state, images=mosaic_path)).image.shape == (
        16,
        3,
        64,
        64,
    )
    with pytest.raises(InputError, match=r"data\.size=122 conflicts"):
        MosaicData(cache, state, size=122)
    with pytest.raises(InputError, match="not trained on galaxies"):
        MosaicData(cache, {"bands": ["100"]})


def test_draws_survive_pickling_and_splits_are_disjoint(cache, mosaic_path):
    data = MosaicData(cache, images=mosaic_path)
    train, held_out = (data.draw(np.random.default_rng(0), 99, held_out=h) for h in (False, True))
    assert not set(train.row.tolist()) & set(held_out.row.tolist())
    pickled = pickle.dumps(data)
    assert len(pickled) < 20_000
    unpickled_batch = pickle.loads(pickled).draw(np.random.default_rng(0), 99, held_out=False)
    assert torch.equal(unpickled_batch.image, train.image)


def test_invalid_wcs_gives_no_positions(cache, tmp_path, caplog):
    header = make_tan_header()
    header["CTYPE1"] = "RA---XYZ"
    samples = MosaicData(
        cache, images=save_fits(tmp_path / "a.fits", make_field(POSITIONS), header)
    ).samples
    assert samples["ra"].isna().sum() == 16
    assert "a.fits has no positions" in caplog.text


def test_damaged_compressed_tile_error_names_file(cache, tmp_path):
    path = tmp_path / "a.fits.fz"
    fits.HDUList([fits.PrimaryHDU(), fits.CompImageHDU(make_field(POSITIONS))]).writeto(path)
    content = bytearray(path.read_bytes())
    content[50_000:52_000] = bytes(2000)
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"a\.fits\.fz is not a readable"):
        _ = MosaicData(cache, images=path).samples


def test_oversized_mosaic_is_rejected_from_header(cache, mosaic_path, tmp_path):
    Image.new("1", (13_001, 13_001)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"a\.png has more pixels .*13,000²"):
        _ = MosaicData(cache, images=tmp_path / "a.png").samples
    mosaic_path.write_bytes(
        mosaic_path.read_bytes().replace(b"           400 ", b"        400000 ")
    )
    with pytest.raises(InputError, match=r"more pixels than a mosaic may \(300,000²"):
        _ = MosaicData(cache, images=mosaic_path).samples
