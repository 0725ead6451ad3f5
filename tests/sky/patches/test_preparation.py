import gzip

import healpy as hp
import numpy as np
import pytest
import torch
from astropy.io import fits

from anomaly.errors import InputError
from anomaly.geometry import to_unit_vectors
from anomaly.sky.datamodule import SkyData
from anomaly.sky.maps.bands import parse_unit
from anomaly.sky.maps.reader import read_map_header, read_values
from anomaly.sky.maps.scaling import fit_scaling
from anomaly.sky.maps.smoothing import Smoother
from anomaly.sky.maps.validation import has_masked_zeros
from tests.support.sky_maps import compute_latitudes, make_blob, make_random_sky, write_map


def read_all_patches(cache, maps, **settings):
    data = SkyData(cache, maps=maps, **settings)
    return data.read(np.arange(len(data.samples)))


def test_smoothing_matches_a_converged_transform_everywhere():
    sky = make_random_sky(64)
    converged = hp.smoothing(sky.astype(float), fwhm=np.radians(4.8), iter=10)
    assert np.abs(Smoother(4.8, 64)(sky) - converged).max() < 0.01 * converged.std()


def test_patches_are_independent_of_ordering_dtype_compression_and_indexing(cache, tmp_path):
    sky = make_random_sky(32)
    sky[make_blob(32, 50, 50, 10) > 0.5] = hp.UNSEEN
    reference_path = write_map(tmp_path / "a.fits", sky)
    compressed_path = tmp_path / "b [é].FITS.gz"
    compressed_path.write_bytes(gzip.compress(reference_path.read_bytes()))
    expected = read_all_patches(cache, reference_path)
    assert 0.5 < expected.valid.float().mean() < 1
    for other in (
        write_map(tmp_path / "c.fits", sky, nest=True, dtype=np.float64),
        write_map(tmp_path / "d.fits", sky, nest=True, partial=True),
        write_map(tmp_path / "e.fits", np.where(sky < -1e9, 0, sky)),
        compressed_path,
    ):
        np.testing.assert_array_equal(read_all_patches(cache, other).image, expected.image)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_constant_map_stays_constant_near_invalid_pixels(cache, tmp_path, interpolation):
    sky = np.full(12 * 32**2, 7.0)
    sky[[100, 2000, 3000]] = hp.UNSEEN, np.nan, hp.UNSEEN * (1 + 1e-6)
    sky[np.abs(compute_latitudes(32) - 40) < 6] = hp.UNSEEN
    path = write_map(tmp_path / "flat.fits", sky, dtype=np.float64)
    data = SkyData(cache, maps=path, interpolation=interpolation)
    np.testing.assert_array_equal(
        data.preparation.smooth_bands()["flat"], np.where(sky > 0, 7, np.nan)
    )
    assert data.read(np.arange(len(data.samples))).image.abs().max() == 0


def test_smoothing_is_unbiased_near_masked_strip():
    latitude = compute_latitudes(64)
    sky = np.where(latitude > 0, 10.0, 30.0).astype(np.float32)
    sky[np.abs(latitude) < 10] = np.nan
    np.testing.assert_allclose(Smoother(3, 64)(sky), sky, rtol=1e-4)


def test_bilinear_patches_are_unbiased_near_galactic_cut(cache, tmp_path):
    path = write_map(tmp_path / "steps.fits", np.where(compute_latitudes(32) > -40, 5.0, 1.0))
    data = SkyData(cache, maps=path, interpolation="bilinear", smooth_deg=0, patch_deg=20)
    batch = data.cut_patches(to_unit_vectors([10], [7]))
    inside = batch.image[batch.valid]
    assert not batch.valid.all()
    assert inside.min() > 0.1
    np.testing.assert_allclose(inside, inside[0], rtol=1e-5)


def test_bands_of_mixed_nside_and_frame_are_aligned(cache, tmp_path):
    ra, dec = hp.Rotator(coord=["G", "C"])(100, 40, lonlat=True)
    fine = write_map(tmp_path / "a.fits", make_blob(64, 100, 40, 5))
    coarse = write_map(tmp_path / "b.fits", make_blob(32, 100, 40, 5), nest=True)
    equatorial = write_map(tmp_path / "c.fits", make_blob(64, ra, dec, 5), coord="C")
    centre = to_unit_vectors([103], [38])
    settings = {"scaling": "paper", "smooth_deg": 5, "interpolation": "bilinear", "patch_deg": 30}
    multi_band = SkyData(cache, maps=[fine, coarse, equatorial], **settings)
    smoothed = multi_band.preparation.smooth_bands()
    for band in "bc":
        np.testing.assert_allclose(smoothed[band], smoothed["a"], atol=0.01)
    single_band = SkyData(cache, maps=equatorial, **settings)
    assert single_band.sky.frame == "icrs"
    assert np.abs(single_band.samples["glat"]).min() > 4
    assert (
        single_band.cut_patches(centre).image.argmax()
        == multi_band.cut_patches(centre).image[0, 0].argmax()
    )


@pytest.mark.parametrize("band", ["100", "217", "857"])
def test_scaling_follows_the_papers_equations(band):
    values = np.random.default_rng(0).lognormal(3, 0.7, 10_000)
    logs = np.log(values)
    low, median, high = np.quantile(logs, [0.025, 0.5, 0.975])
    expected = {
        "100": (values - values.mean()) / values.std(),
        "217": (logs - logs.mean()) / logs.std(),
        "857": 4 * (logs - median) / (high - low),
    }[band]
    scaled = fit_scaling(values, band, linear=False).apply(values)
    np.testing.assert_allclose(scaled, expected, atol=1e-3)
    linear = fit_scaling(values, band, linear=False).linearize(torch.from_numpy(scaled))
    assert np.corrcoef(linear.numpy(), values)[0, 1] > 0.99999


def test_scaling_equation_follows_skewness_and_stays_bounded():
    normal = np.random.default_rng(0).normal(size=10_000)
    samples = normal, np.exp(0.5 * normal) - 2, np.exp(1.5 * normal) - 2
    scalings = [fit_scaling(sample, "W", linear=False) for sample in samples]
    assert [scaling.equation for scaling in scalings] == [1, 2, 3]
    scaled = scalings[2].apply(np.array([-1e6, -10, -2, 0, 1e6]))
    assert (np.diff(scaled) > 0).all()
    assert np.abs(scaled).max() < 30


def test_zeros_of_counts_and_decaying_models_are_data():
    assert not has_masked_zeros(np.random.default_rng(0).poisson(1, 12 * 32**2).astype("f4"))
    assert not has_masked_zeros(make_blob(32, 0, 40, 4).astype("f4"))


def test_modified_map_invalidates_cache(cache, tmp_path):
    first = read_all_patches(cache, write_map(tmp_path / "a.fits", make_random_sky(16, 1))).image
    second = read_all_patches(cache, write_map(tmp_path / "a.fits", make_random_sky(16, 2))).image
    assert (first - second).abs().max() > 1


def test_invalid_files_are_rejected_by_name(cache, tmp_path):
    file_bytes = write_map(tmp_path / "valid.fits", make_random_sky(32)).read_bytes()
    fits.writeto(tmp_path / "flat.fits", np.zeros((64, 48), "f4"))
    write_map(tmp_path / "blank.fits", np.full(12 * 16**2, hp.UNSEEN))
    fits.setval(write_map(tmp_path / "huge.fits", make_random_sky(8)), "NSIDE", value=2**20, ext=1)
    (tmp_path / "empty.fits").touch()
    (tmp_path / "text.fits").write_text("<html>Not found</html>")
    (tmp_path / "short.fits").write_bytes(file_bytes[:20_000])
    (tmp_path / "short.fits.gz").write_bytes(gzip.compress(file_bytes)[:20_000])
    invalid_paths = set(tmp_path.glob("*.fits*")) - {tmp_path / "valid.fits"}
    assert len(invalid_paths) == 7
    for path in invalid_paths:
        with pytest.raises(InputError, match=path.name):
            read_all_patches(cache, path)


def test_column_densities_are_not_sentinels(tmp_path):
    sky = np.geomspace(1e19, 1e27, 12 * 8**2)
    sky[:3] = hp.UNSEEN * 1e-6, 1e30, 3e38
    values = read_values(read_map_header(write_map(tmp_path / "nhi.fits", sky)))
    assert np.flatnonzero(np.isnan(values)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("apodised_deg", [1e-6, 20])
def test_mask_among_bands_is_rejected(cache, tmp_path, apodised_deg):
    write_map(tmp_path / "maps/a.fits", make_random_sky(16))
    write_map(
        tmp_path / "maps/ut78.fits",
        np.clip(abs(compute_latitudes(16)) - 10, 0, apodised_deg) / apodised_deg,
    )
    with pytest.raises(InputError, match=r"ut78\.fits is a mask"):
        read_all_patches(cache, tmp_path / "maps")


def test_map_too_coarse_for_patches_is_rejected(cache, tmp_path):
    with pytest.raises(InputError, match="Nside 4 is too coarse"):
        read_all_patches(cache, write_map(tmp_path / "a.fits", np.arange(192.0)))


def test_units_may_be_spelled_out():
    assert parse_unit("Kelvin") == parse_unit("K_CMB")
    assert parse_unit("microKelvin") == parse_unit("µK") == (1e-6, "K")


def test_null_simulation_of_nearly_constant_map_skips_background_check(cache, tmp_path):
    data = SkyData(
        cache, maps=write_map(tmp_path / "a.fits", 1.0 + (abs(compute_latitudes(32)) > 70))
    )
    assert data.injector.create_null_simulation(0).sky.scalings == data.sky.scalings


def test_sky_one_patch_wide_yields_training_batches(cache, tmp_path):
    sky = np.where(compute_latitudes(32) > 75, make_random_sky(32), hp.UNSEEN)
    data = SkyData(cache, maps=write_map(tmp_path / "cap.fits", sky), patch_deg=40)
    for held_out in (False, True):
        batch = data.draw(np.random.default_rng(0), 8, held_out=held_out)
        assert batch.valid.flatten(1).any(1).all()


def test_real_map_values_match_healpy(real_data):
    paths = [
        p for p in real_data.glob("sky/*/*.fits") if p.parent.name not in ("reference", "flat")
    ]
    assert len(paths) > 10
    for path in paths:
        if path.name.startswith("CMB_testmap"):
            with pytest.raises(InputError, match=f"{path.name} is truncated"):
                read_map_header(path)
        elif "2048" not in path.name:
            file, expected = read_map_header(path), hp.read_map(path, dtype=np.float32)
            assert (file.frame == "icrs") == path.name.startswith(("gaia", "skymap"))
            expected[expected < -1e30] = np.nan
            np.testing.assert_array_equal(read_values(file), expected)


def test_smoothed_857_ghz_map_stays_positive(cache, real_data):
    data = SkyData(cache, maps=real_data / "sky/planck/HFI_*")
    assert data.layout.bands == ("100", "857")
    assert data.preparation.smooth_bands()["857"].min() > 0.68
