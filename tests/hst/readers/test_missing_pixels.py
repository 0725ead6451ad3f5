"""Fill values, extreme pixels, photon counts and mask cards."""

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits

from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.hst.readers.pixels.invalid_pixels import mask_invalid_pixels
from tests.support.galaxy_images import (
    assert_found_once,
    make_field,
    make_galaxies,
    make_position_grid,
    make_tan_header,
    pixels_to_sky,
    rank_samples,
    read_all_samples,
    save_fits,
    write_hdus,
)

CENTRES = make_position_grid(400)
Y, X = np.indices((400, 400))
REGIONS = {
    "corner": X + Y < 200,
    "most": X < 320,
    "column": X == 120,
    "pixel": (X == 90) & (Y == 80),
}


def open_mosaic(cache, path, image, **settings):
    return MosaicData(cache, images=save_fits(path, image.astype(np.float32)), size=48, **settings)


@pytest.mark.parametrize(
    ("fill_value", "region"),
    [
        *((value, "corner") for value in (-9999, -1, 1, 99, 65535, 1e30, -3.4e38)),
        *((-99, "most"), (9999, "most"), (-99, "column"), (-9999, "pixel")),
    ],
)
def test_fill_value_gives_same_result_as_nan(fill_value, region, cache, tmp_path):
    actual, expected = (
        open_mosaic(cache, tmp_path / name, np.where(REGIONS[region], value, make_field(CENTRES)))
        for name, value in (("a.fits", fill_value), ("b.fits", np.nan))
    )
    columns = ["x", "y", "flux", "artefact"]
    pd.testing.assert_frame_equal(actual.samples[columns], expected.samples[columns])
    np.testing.assert_array_equal(read_all_samples(actual).image, read_all_samples(expected).image)


def test_dithered_fill_value_is_masked(cache, tmp_path):
    image = np.where(X < 40, -9999, make_field(CENTRES)).astype(np.float32)
    fits.CompImageHDU(image, make_tan_header(), quantize_method=1).writeto(tmp_path / "a.fits.fz")
    assert_found_once(MosaicData(cache, images=tmp_path, size=48).samples, CENTRES)


def test_catalogue_rows_on_fill_value_are_skipped(cache, tmp_path):
    ra, dec = pixels_to_sky(CENTRES)
    pd.DataFrame({"ra": ra, "dec": dec}).to_csv(catalogue := tmp_path / "c.csv", index=False)
    image = np.where(X < 320, -999, make_field(CENTRES))
    data = open_mosaic(cache, tmp_path / "a.fits", image, catalogue=catalogue)
    assert_found_once(data.samples, [centre for centre in CENTRES if centre[0] > 320])


def test_fill_value_in_stamps_gives_same_result_as_nan(cache, tmp_path):
    results = []
    for name, value in (("a.npy", -9999), ("b.npy", np.nan)):
        stamps = make_galaxies()
        stamps[3, :, :30], stamps[4], stamps[6, 9, 9] = (value,) * 3
        stamps[2, :2] = abs(value)
        np.save(tmp_path / name, stamps)
        data = CutoutData(cache, images=tmp_path / name, size=64)
        results.append((data.samples["artefact"].tolist(), read_all_samples(data).image))
    assert results[0][0] == results[1][0]
    np.testing.assert_array_equal(results[0][1], results[1][1])


@pytest.mark.parametrize("kind", ["saturated", "upsampled", "noiseless", "quantised", "clipped"])
def test_constant_blocks_that_are_data_stay_valid(kind):
    image = make_field(CENTRES)
    image = {
        "saturated": make_field(CENTRES[:3], peak=1e5).clip(max=2e4),
        "upsampled": np.kron(image[:80, :80], np.ones((5, 5), np.float32)),
        "noiseless": 100 + np.float32(50) * np.exp(-np.hypot(X - 200, Y - 200), dtype=np.float32),
        "quantised": np.rint(100 + image / 4),
        "clipped": image.clip(0),
    }[kind]
    assert not np.isnan(mask_invalid_pixels(image[None])).any()


@pytest.mark.parametrize("value", [7e6, 3e38])
@pytest.mark.parametrize("position", [(120, 120), (72, 71)])
def test_extreme_pixel_changes_no_source(value, position, cache, tmp_path):
    image = make_field(CENTRES)
    image[position] = value
    samples = open_mosaic(cache, tmp_path / "a.fits", image / 1.1).samples
    assert_found_once(samples, CENTRES)
    assert (samples["artefact"] == "").all()


def test_star_of_extreme_significance_hides_no_source(cache, tmp_path):
    image = make_field(CENTRES) + 1e7 * np.exp(-((X - 120) ** 2 + (Y - 120) ** 2) / 4)
    samples = open_mosaic(cache, tmp_path / "a.fits", image).samples
    assert_found_once(samples, [*CENTRES, (120, 120)])


def test_extreme_pixel_leaves_stamp_unchanged(cache, tmp_path):
    stamps = make_galaxies()
    stamps[1] = stamps[0]
    stamps[1, 21, 26] = 7e6
    np.save(tmp_path / "a.npy", stamps)
    images = read_all_samples(CutoutData(cache, images=tmp_path, size=48)).image
    np.testing.assert_allclose(images[1], images[0], atol=0.03)


@pytest.mark.parametrize(
    ("sky_rate", "gain"), [(0.002, 1), (0.05, 1), (0.05, 3e-4), (0.3, 1), (1, 1)]
)
def test_photon_counts_give_unmarked_sources(sky_rate, gain, cache, tmp_path):
    rate = sky_rate + (make_field(CENTRES) - make_field([])).clip(0) / 4
    counts = np.random.default_rng(2).poisson(rate) * (X > 120) * gain
    data = open_mosaic(cache, tmp_path / "a.fits", counts)
    assert_found_once(data.samples, [centre for centre in CENTRES if centre[0] > 120], within=0.7)
    assert (data.samples["artefact"] == "").all()
    assert read_all_samples(data).valid.all()
    x, y = np.linspace(0, 399, 100), np.full(100, 220.0)
    has_data = data.frames[0].has_data(x, y)
    assert has_data[x > 125].mean() > (0.9 if sky_rate > 0.01 else 0)
    assert sky_rate < 0.01 or not has_data[x < 110].any()


def test_photon_count_stamps_are_unmarked_and_ring_ranks_first(cache, tmp_path):
    rate = 0.05 + (make_galaxies() - np.random.default_rng(4).normal(size=(24, 48, 48))).clip(0) / 2
    rate[rate < 0.06] = 0.05
    np.save(tmp_path / "a.npy", np.random.default_rng(0).poisson(rate).astype(np.int16))
    data = CutoutData(cache, images=tmp_path, size=48)
    assert (data.samples["artefact"] == "").all()
    assert rank_samples(data)["id"][0] == "a.npy[5]"


@pytest.mark.parametrize("name", ["BAD", "SATURATED", "UNMASKED_NAN", "NO_DATA"])
@pytest.mark.parametrize("first_index", [None, 0, 1])
def test_rubin_mask_cards_name_bad_bits(name, first_index, cache, tmp_path):
    image, cards = make_field(CENTRES), {}
    for bit, plane_name in enumerate(["DETECTED", "INTERPOLATED", name]):
        if first_index is None:
            cards[f"MP_{plane_name}"] = bit
        else:
            index = bit + first_index
            cards |= {f"MSKN{index:04}": plane_name, f"MSKM{index:04}": 1 << bit}
    mask = np.where(image > 3, 3, 0).astype(np.int32)
    image[150:190] *= 500
    mask[150:190] |= 4
    write_hdus(tmp_path / "a.fits", ("IMAGE", image, {}), ("MASK", mask, cards))
    expected = [centre for centre in CENTRES if not 150 < centre[1] < 190]
    assert_found_once(MosaicData(cache, images=tmp_path, size=48).samples, expected)
