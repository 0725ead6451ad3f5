import os
import pickle

import healpy as hp
import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.stats import kstest

from anomaly.errors import InputError
from anomaly.geometry import angle_to_chord, to_lon_lat
from anomaly.models.autoencoder import Autoencoder
from anomaly.sky.datamodule import SkyData
from anomaly.sky.demo import DemoSky
from anomaly.sky.patches.centres import COVER_RADIUS, draw_accepted_points
from anomaly.sky.planck import PlanckData
from tests.support.sky_maps import compute_latitudes, make_blob, make_random_sky, write_map


@pytest.fixture
def bands(tmp_path):
    return [
        write_map(
            tmp_path / f"{name}.fits", make_random_sky(64, ghz), freq=ghz, column_units="K_CMB"
        )
        for name, ghz in (("z", 100), ("a", 143))
    ]


def test_default_geometry_matches_paper_or_scales_with_pixel_size(cache, bands, real_data):
    fine = SkyData(cache, maps=real_data / "sky/planck/planck143_PR1_nside2048_partial.fits")
    assert (fine.geometry["smooth_deg"], fine.geometry["patch_deg"]) == (0.15, 2.0)
    coarse = SkyData(cache, maps=bands).geometry
    assert coarse["smooth_deg"] == pytest.approx(2.5 * hp.nside2resol(64, arcmin=True) / 60)
    assert coarse["patch_deg"] / coarse["smooth_deg"] == pytest.approx(2 / 0.15)


def test_scan_covers_every_valid_pixel(cache, tmp_path):
    sky = np.where(make_blob(64, 30, 30, 15) > 0.5, hp.UNSEEN, make_random_sky(64))
    data = SkyData(cache, maps=write_map(tmp_path / "a.fits", sky), patch_deg=12)
    valid = np.stack(hp.pix2vec(64, np.flatnonzero(data.sky.valid)), axis=1)
    assert KDTree(data.scan.centres).query(valid)[0].max() < angle_to_chord(COVER_RADIUS * 6)
    assert data.coverage.contains(data.samples["ra"], data.samples["dec"]).all()
    assert data.samples["id"].is_unique


def test_data_modules_are_built_with_defaults(bands, tmp_path, monkeypatch):
    monkeypatch.setenv("ANOMALY_CACHE", str(tmp_path / "cache"))
    assert PlanckData().directory.is_relative_to(tmp_path / "cache")
    assert DemoSky().nside == 256
    data = SkyData(maps=f"{tmp_path}/*.fits")
    features = Autoencoder(data.layout).eval().predict_step(data.read(np.arange(2)))
    assert len(features.values) == 2
    assert features.values.isfinite().all()


def test_random_patches_are_uniform_on_the_valid_sphere(cache, bands):
    table = SkyData(cache, maps=bands, random_patches=4000, galactic_cut_deg=30).samples
    assert len(table) == 4000
    assert kstest(np.abs(np.sin(np.radians(table["glat"]))), "uniform", (0.5, 0.5)).pvalue > 0.01
    assert kstest(table["glon"], "uniform", (0, 360)).pvalue > 0.01


def test_box_across_ra_zero_is_oversampled(cache, bands):
    data = SkyData(cache, maps=bands, box_icrs=[350, 20, -70, -40], patch_deg=8)
    ra, dec = data.samples["ra"], data.samples["dec"]
    assert ((ra >= 350) | (ra <= 20)).all()
    assert dec.between(-70, -40).all()
    area_deg2 = 30 * np.degrees(np.sin(np.radians(70)) - np.sin(np.radians(40)))
    assert len(ra) == pytest.approx(area_deg2, rel=0.2)


def test_training_and_validation_patches_are_disjoint(cache, bands):
    data = SkyData(cache, maps=bands, patch_deg=15)
    pixel_indices = np.arange(12 * 64**2, dtype=np.float32)[:, None]
    pixel_sets = []
    for propose_centres in (data.scan.split.draw_training, data.scan.split.draw_validation):
        centres = draw_accepted_points(propose_centres, np.random.default_rng(0), 3000)
        pixel_sets.append(
            set(data.projection.cut(pixel_indices, data.sky.valid, "galactic", centres)[0].flat)
        )
        assert np.abs(to_lon_lat(centres)[1]).min() > 4
    assert not pixel_sets[0] & pixel_sets[1]
    assert len(pixel_sets[0]) > 0.8 * len(pixel_indices)


def test_pickled_data_excludes_map_values(cache, bands):
    data = SkyData(cache, maps=bands)
    expected = data.draw(np.random.default_rng(1), 4, held_out=False).image
    pickled = pickle.dumps(data)
    assert len(pickled) < 5000
    actual = pickle.loads(pickled).draw(np.random.default_rng(1), 4, held_out=False).image
    np.testing.assert_array_equal(actual, expected)


def test_bands_are_reordered_converted_or_rejected_for_checkpoint(cache, bands, tmp_path):
    original = SkyData(cache, maps=bands)
    trained, rows = original.trained_state(), np.arange(8)

    def read_images(maps, **settings):
        return SkyData(cache, trained, maps=maps, **settings).read(rows).image

    def write_rescaled_map(unit):
        values = 1e6 * make_random_sky(64, 143)
        return write_map(tmp_path / "other.fits", values, freq=143, column_units=unit)

    np.testing.assert_array_equal(read_images(bands[::-1]), original.read(rows).image)
    np.testing.assert_allclose(
        read_images([write_rescaled_map("uK_CMB"), bands[0]]), read_images(bands), atol=1e-4
    )
    with pytest.raises(InputError, match="do not fit the model: the rms of band 143"):
        read_images([write_rescaled_map(None), bands[0]])
    with pytest.raises(InputError, match="is in MJy/sr"):
        read_images([write_rescaled_map("MJy/sr"), bands[0]])
    with pytest.raises(InputError, match="trained on bands 100, 143"):
        read_images(bands[:1])
    with pytest.raises(InputError, match="patch_deg=3 conflicts"):
        read_images(bands, patch_deg=3)


@pytest.mark.parametrize(("nside", "nest", "coord"), [(64, False, "G"), (128, True, "C")])
def test_masked_fractions_support_any_mask_grid(cache, bands, tmp_path, nside, nest, coord):
    vectors = hp.pix2vec(nside, np.arange(12 * nside**2))
    is_north = hp.Rotator(coord=[coord, "G"])(vectors)[2] > 0.5
    mask = write_map(tmp_path / "m" / "mask.fits", ~is_north * 1.0, nest=nest, coord=coord)
    data = SkyData(cache, maps=bands, patch_deg=10)
    fractions, latitude = data.coverage.compute_masked_fractions(mask), data.samples["glat"]
    np.testing.assert_allclose(fractions, np.clip((latitude - 25) / 10, 0, 1), atol=0.06)
    with pytest.raises(InputError, match="is not a mask"):
        data.coverage.compute_masked_fractions(bands[0])


def test_score_map_is_readable_by_healpy(cache, bands, tmp_path):
    data = SkyData(cache, maps=bands, patch_deg=10)
    data.photometry.write_maps(tmp_path, data.samples["glat"].to_numpy())
    values = hp.read_map(tmp_path / "score_map.fits")
    latitude = compute_latitudes(hp.get_nside(values))
    assert (values[np.abs(latitude) < 4] == np.float32(hp.UNSEEN)).all()
    assert np.abs(values - latitude)[np.abs(latitude) > 6].max() < 5


def test_latin_1_file_name_gives_printable_band_name(cache, tmp_path):
    path = write_map(tmp_path / "a.fits", make_random_sky(16))
    path.rename(tmp_path / os.fsdecode("poussière.fits".encode("latin-1")))
    data = SkyData(cache, maps=tmp_path)
    assert data.layout.bands == ("poussi\ufffdre",)
    assert data.read(np.arange(2)).valid.any()
