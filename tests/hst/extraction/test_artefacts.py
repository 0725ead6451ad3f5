import numpy as np
import pytest
from astropy.io import fits
from PIL import Image
from scipy import ndimage

from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.hst.stamps.repair import repair_image
from tests.support.galaxy_images import (
    assert_found_once,
    compute_nearest_distances,
    make_field,
    make_galaxies,
    make_position_grid,
    make_tan_header,
    rank_samples,
    read_all_samples,
    save_fits,
)

POSITIONS = make_position_grid(400)


def make_moffat_profile(shape, x0, y0, peak, radius=2.0, power=2.5):
    y, x = np.indices(shape)
    return peak * (1 + ((x - x0) ** 2 + (y - y0) ** 2) / radius**2) ** -power


@pytest.mark.parametrize("fill_value", [np.nan, 0])
@pytest.mark.parametrize("peak", [1e5, 1e7])
def test_star_with_masked_core_is_flagged_and_ranked_last(fill_value, peak, cache, tmp_path):
    star = make_moffat_profile((400, 400), 220, 220, peak)
    image = np.where(star > 2e4, fill_value, make_field(POSITIONS) + star).astype(np.float32)
    last = rank_samples(
        MosaicData(cache, images=save_fits(tmp_path / "a.fits", image), size=60)
    ).iloc[-1]
    assert (round(last["x"]), round(last["y"]), last["artefact"]) == (220, 220, "star")
    save_fits(tmp_path / "b.fits", image[170:271, 170:271])
    assert CutoutData(cache, images=tmp_path / "b.fits").samples["artefact"][0] == "star"


def test_masked_galaxy_core_is_inpainted(cache, tmp_path):
    image = (
        make_field([], (200, 200)) + make_moffat_profile((200, 200), 100, 100, 900, 6, 1.2)
    ).astype(np.float32)
    expected = read_all_samples(
        MosaicData(cache, images=save_fits(tmp_path / "a.fits", image))
    ).image
    image[98:103, 98:103] = np.nan
    data = MosaicData(cache, images=save_fits(tmp_path / "b.fits", image))
    assert data.samples["artefact"].tolist() == [""]
    assert read_all_samples(data).valid.all()
    assert abs(read_all_samples(data).image.max() - expected.max()) < 0.08


def test_cosmic_rays_are_removed_from_sources_and_stamps(cache, tmp_path):
    image, rng = make_field(POSITIONS), np.random.default_rng(1)
    clean = MosaicData(cache, images=save_fits(tmp_path / "a.fits", image))
    for x, y in np.round(POSITIONS + rng.choice([-11, 9, 14], (16, 2))).astype(int):
        image[y : y + 2, x : x + rng.integers(1, 9)] += rng.uniform(40, 400)
    path = save_fits(tmp_path / "b.fits", image)
    data = MosaicData(cache, images=path)
    assert_found_once(data.samples, POSITIONS)
    np.testing.assert_allclose(
        read_all_samples(data).image, read_all_samples(clean).image, atol=0.16
    )
    assert len(MosaicData(cache, images=path, clean=False).samples) > 20


@pytest.mark.parametrize("fwhm_px", [1.3, 1.6])
def test_undersampled_stars_and_nuclei_are_not_removed(fwhm_px, cache, tmp_path):
    offsets = np.random.default_rng(0).uniform(-0.5, 0.5, (len(POSITIONS), 2))
    positions = np.round(POSITIONS) + offsets
    image = make_field(positions, peak=200, width=np.hypot(fwhm_px / 2.355, 0.29))
    image += make_moffat_profile(image.shape, *positions[0], 8, 25).astype(np.float32)
    path = save_fits(tmp_path / "a.fits", image)
    data = MosaicData(cache, images=path, size=48)
    assert compute_nearest_distances(positions, data.samples[["x", "y"]]).max() < 2
    assert data.samples["artefact"].value_counts()["star"] == len(positions) - 1
    assert read_all_samples(data).image.flatten(1).amax(1).min() > 0.55  # 40σ
    assert len(MosaicData(cache, images=path, size=48, reader=2).samples) < len(positions) / 2


def test_stars_and_knots_are_not_removed_as_cosmic_rays():
    image = make_field([(x, 50) for x in range(20, 400, 30)], peak=300, width=1.1)
    image += make_field([(x, 150) for x in range(20, 400, 30)], peak=12, width=0.8, seed=1)
    image += make_moffat_profile(image.shape, 200, 300, 1e4, 0.8, 1.8)  # undersampled, with wings
    repaired = image / np.float32(np.sqrt(2))
    repair_image(repaired)
    np.testing.assert_array_equal(repaired, image / np.float32(np.sqrt(2)))


@pytest.mark.parametrize("file_format", ["fits", "png"])
def test_noise_stamps_are_flagged_empty_but_faint_galaxies_are_not(file_format, cache, tmp_path):
    noise = np.random.default_rng(0).normal(size=(12, 96, 96))
    noise[::2] = 3.5 * ndimage.gaussian_filter(noise[::2], (0, 1, 1))  # as drizzling leaves it
    noise[6:] += make_moffat_profile((96, 96), 50, 46, 4, 7, 2)
    for n, image in enumerate(noise):
        if file_format == "fits":
            fits.writeto(tmp_path / f"{n:02}.fits", image)
        else:
            Image.fromarray(np.uint8(40 + 6 * image)).save(tmp_path / f"{n:02}.png")
    assert (
        CutoutData(cache, images=tmp_path).samples["artefact"].tolist() == ["empty"] * 6 + [""] * 6
    )


def test_duplicates_are_listed_once_without_changing_scores(cache, tmp_path):
    images = make_galaxies()
    for n, image in enumerate(images):
        fits.writeto(tmp_path / f"{n:02}.fits", image)
    expected = rank_samples(CutoutData(cache, images=tmp_path, size=64))
    for n in range(12):
        fits.writeto(tmp_path / f"copy{n}.fits", images[5])
    data = CutoutData(cache, images=tmp_path, size=64)
    candidates = rank_samples(data)
    assert sorted(candidates["id"]) == sorted(expected["id"])
    assert candidates["id"][0] == "05.fits"
    assert candidates["score"][0] == pytest.approx(expected["score"][0], rel=1e-3)
    assert data.samples["duplicate_of"].tolist() == [""] * 24 + ["05.fits"] * 12


def test_distinct_stamps_at_one_position_are_all_listed(cache, tmp_path):
    for n, image in enumerate(make_galaxies(8)):
        save_fits(tmp_path / f"{n}.fits", image, make_tan_header(dec=n // 2))
    candidates = rank_samples(CutoutData(cache, images=tmp_path, size=64))
    assert len(candidates) == candidates["ra"].count() == 8


@pytest.mark.parametrize("fwhm_px", [1.3, 1.6])
def test_stamps_keep_an_undersampled_nucleus_but_not_a_cosmic_ray(fwhm_px, cache, tmp_path):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:49, :49]
    stamps = rng.normal(size=(12, 49, 49)) + 3 * np.exp(-np.hypot(x - 24, y - 24) / 5)
    sigma_px = np.hypot(fwhm_px / 2.355, 0.29)
    for stamp, (dx, dy) in zip(stamps[:10], rng.uniform(-0.5, 0.5, (10, 2)), strict=True):
        stamp += 300 * np.exp(-((x - 24 - dx) ** 2 + (y - 24 - dy) ** 2) / (2 * sigma_px**2))
    stamps[10:, 24, 24:26] += 300  # a two-pixel track
    np.save(tmp_path / "stamps.npy", stamps.astype(np.float32))

    def read_peaks(**options):
        data = CutoutData(cache, images=tmp_path / "stamps.npy", size=49, **options)
        return read_all_samples(data).image.flatten(1).amax(1).numpy()

    peaks, uncleaned_peaks = read_peaks(), read_peaks(clean=False)
    np.testing.assert_allclose(peaks[:10], uncleaned_peaks[:10])
    assert (peaks[10:] < 0.7 * uncleaned_peaks[10:]).all()
    assert (read_peaks(reader=2)[:10] < 0.7 * uncleaned_peaks[:10]).any()  # as in stored runs
