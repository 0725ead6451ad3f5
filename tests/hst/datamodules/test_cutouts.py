import os
import tracemalloc

import numpy as np
import pytest
from astropy.io import fits
from PIL import Image

import anomaly
from anomaly.errors import InputError
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.pipeline.run import Run
from tests.support.galaxy_images import (
    make_field,
    make_tan_header,
    pixels_to_sky,
    read_all_samples,
    save_fits,
)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "étoiles [1]").mkdir()
    return tmp_path / "étoiles [1]"


@pytest.fixture
def picture():
    return np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)


def make_galaxy_stamp(size_px=64, seed=0):
    return make_field([((size_px - 1) / 2,) * 2], (size_px, size_px), width=size_px / 16, seed=seed)


def test_pictures_keep_values_with_row_0_at_bottom(cache, directory, picture):
    (directory / "more").mkdir()
    Image.fromarray(picture).save(directory / "a.PNG")
    Image.fromarray(picture).convert("RGB").save(directory / "b.TIF")
    Image.fromarray(picture).convert("RGBA").save(directory / "c.png")
    Image.fromarray(picture).convert("P").save(directory / "d.png")
    Image.fromarray(picture.astype(np.uint16) * 257).save(directory / "more/a.png")
    for unrelated_name in ("notes.txt", ".DS_Store", "._a.PNG"):
        (directory / unrelated_name).write_text("no image")
    data = CutoutData(cache, images=directory, size=32)
    assert data.samples["id"].tolist() == ["a.PNG", "b.TIF", "c.png", "d.png", "more/a.png"]
    assert data.samples["ra"].isna().all()
    assert data.presentation.pixel_deg is None
    assert not data.coverage.contains(np.array([1.0]), np.array([1.0])).any()
    for image in read_all_samples(data).image:
        np.testing.assert_allclose(image[0], picture[::-1] / 255, atol=1e-7)


def test_colour_picture_gives_three_bands(cache, directory, picture):
    rgb = np.dstack([picture, picture // 2, 255 - picture])
    Image.fromarray(rgb).save(directory / "a.png")
    image = read_all_samples(CutoutData(cache, images=directory, size=32)).image[0]
    np.testing.assert_allclose(image, rgb[::-1].transpose(2, 0, 1) / 255, atol=1e-7)
    grey = read_all_samples(CutoutData(cache, images=directory, size=32, colour=False)).image[0, 0]
    np.testing.assert_allclose(
        grey * 255, np.array(Image.fromarray(rgb).convert("L"))[::-1], atol=0.51
    )


def test_transparent_pixels_are_invalid(cache, directory, picture):
    alpha = np.full_like(picture, 255)
    alpha[:12] = 0
    Image.fromarray(np.dstack([picture, alpha])).save(directory / "a.png")
    data = CutoutData(cache, images=directory, size=32)
    np.testing.assert_array_equal(read_all_samples(data).valid[0, 0], alpha[::-1] > 0)
    assert data.samples["artefact"][0] == "border"


def test_linear_stamps_are_invariant_to_unit_sky_and_format(cache, directory):
    image = make_galaxy_stamp() + make_field([(20, 45)], (64, 64), seed=1)
    save_fits(directory / "a.fits", image)
    save_fits(directory / "b.fits.gz", image.astype(float) * 1e-20)
    save_fits(directory / "c.fits", (image * 100 + 9000).astype(np.uint16))
    Image.fromarray(image[::-1] - 40).save(directory / "d.tiff")
    Image.fromarray((image[::-1] * 100 + 9000).astype(np.uint16)).save(directory / "e.tif")
    first, *others = read_all_samples(CutoutData(cache, images=directory, size=64)).image[:, 0]
    expected = np.arcsinh(image.clip(0) / np.sqrt(2) / 4) / np.arcsinh(250)
    np.testing.assert_allclose(first, expected, atol=0.03)
    assert len(others) == 4
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-3)


def test_resampling_preserves_extent_and_aspect_ratio(cache, directory):
    save_fits(directory / "a.fits", make_galaxy_stamp(40))
    save_fits(directory / "b.fits", make_galaxy_stamp(300))
    save_fits(directory / "c.fits", make_galaxy_stamp(200)[50:150])
    data = CutoutData(cache, images=directory)
    batch = read_all_samples(data)
    half_peak = np.arcsinh(25 / 4) / np.arcsinh(250)
    for axis in (2, 3):
        widths = (batch.image > half_peak).any(dim=axis).sum(dim=-1)
        np.testing.assert_allclose(widths, 2.355 * 122 / 16, atol=2.5)
    assert batch.valid.float().mean(dim=(1, 2, 3)).tolist() == [1, 1, 0.5]
    assert (data.samples["artefact"] == "").all()


@pytest.mark.parametrize(("stored_px", "expected_px"), [(20, 32), (48, 48), (60, 50), (150, 50)])
def test_stamps_are_binned_by_area_and_not_enlarged(cache, directory, stored_px, expected_px):
    picture = np.random.default_rng(0).integers(150, size=(stored_px, stored_px), dtype=np.uint8)
    Image.fromarray(picture[::-1]).save(directory / "a.png")
    data = CutoutData(cache, images=directory, bin_to=50)
    assert data.layout.side == expected_px
    assert CutoutData(cache, data.trained_state(), images=directory).layout == data.layout
    reference = read_all_samples(CutoutData(cache, images=directory)).image
    np.testing.assert_allclose(data.read_for_display([0]).image, reference, atol=1e-4)
    if stored_px >= expected_px:
        fine = np.kron(picture / 255, np.ones((expected_px, expected_px)))
        expected = fine.reshape(expected_px, stored_px, expected_px, stored_px).mean(axis=(1, 3))
        np.testing.assert_allclose(read_all_samples(data).image[0, 0], expected, atol=1e-4)


def test_stamp_position_is_its_centre(cache, directory):
    save_fits(directory / "a.fits", make_galaxy_stamp(65), make_tan_header(1000, 500))
    data = CutoutData(cache, images=directory)
    np.testing.assert_allclose(
        data.samples[["ra", "dec"]].T, pixels_to_sky([(1032, 532)]), rtol=1e-10
    )
    assert data.coverage.contains(*pixels_to_sky([(1035, 532), (1200, 532)])).tolist() == [
        True,
        False,
    ]
    assert data.presentation.pixel_deg == pytest.approx(0.06 / 3600 * 65 / 122)


def test_header_copied_to_all_stamps_gives_no_position(cache, directory):
    for n in range(4):
        save_fits(directory / f"{n}.fits", make_galaxy_stamp(seed=n))
    assert CutoutData(cache, images=directory).samples["ra"].isna().all()


def test_incomplete_stamps_are_flagged(cache, directory):
    invalid_regions = {
        "border": np.s_[:, :25],
        "hole": np.s_[28:34, 28:34],
        "blank": np.s_[:],
        "": np.s_[:5],
    }
    for n, region in enumerate(invalid_regions.values()):
        image = make_galaxy_stamp()
        image[region] = np.nan if n % 2 else 0
        save_fits(directory / f"{n}.fits", image, fits.Header())
    data = CutoutData(cache, images=directory)
    assert data.samples["artefact"].tolist() == list(invalid_regions)
    assert read_all_samples(data).image.isfinite().all()


def test_corrupt_stamps_are_skipped_and_logged_on_every_run(cache, directory, picture, caplog):
    Image.fromarray(picture).save(directory / "good.jpg")
    reference = save_fits(
        directory / "good.fits", np.kron(picture, np.ones((2, 2), np.uint8))
    ).read_bytes()
    (directory / "cut.jpg").write_bytes((directory / "good.jpg").read_bytes()[:-200])
    (directory / "cut.fits").write_bytes(reference[:5000])
    (directory / "empty.png").touch()
    (directory / "huge.fits").write_bytes(reference.replace(b"         64", b"64000000000"))
    for _ in range(2):
        caplog.clear()
        assert CutoutData(cache, images=directory).samples["id"].tolist() == [
            "good.fits",
            "good.jpg",
        ]
        assert "Skipped 4" in caplog.text
        assert all(
            name in caplog.text for name in ("cut.jpg", "cut.fits", "empty.png", "huge.fits")
        )
    with pytest.raises(InputError, match=r"cut\.fits is truncated"):
        _ = CutoutData(cache, images=directory / "cut.fits").samples


def test_catalogue_provides_positions_and_columns(cache, directory, picture, tmp_path):
    for name in "abc":
        Image.fromarray(picture).save(directory / f"{name}.png")
    path = tmp_path / "c.csv"
    path.write_text("id,RA,Dec,z\nc,10,20,0.5\nother,1,1,1\na,30,40,2\n")
    samples = CutoutData(cache, images=directory, catalogue=path).samples
    assert samples["id"].tolist() == ["a.png", "b.png", "c.png"]
    np.testing.assert_allclose(samples[["ra", "z"]], [[30, 2], [np.nan] * 2, [10, 0.5]])
    path.write_text("id,z\nother,1\n")
    with pytest.raises(InputError, match=r"c\.csv names no stamp"):
        _ = CutoutData(cache, images=directory, catalogue=path).samples


def test_hidden_files_and_run_figures_are_ignored(cache, directory, picture):
    for subdirectory in ("", "more", ".ipynb_checkpoints", "more/figures"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(directory / subdirectory / "a.png")
    (directory / "more/run.json").touch()
    assert CutoutData(cache, images=directory).samples["id"].tolist() == ["a.png", "more/a.png"]


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.fits", "a.fits.gz"])
def test_oversized_stamp_is_rejected_before_decoding(cache, directory, name):
    if "fits" in name:
        fits.writeto(directory / name, np.zeros((5001, 5001), np.uint8))
    else:
        Image.new("L", (5001, 5001)).save(directory / name)
    tracemalloc.start()
    with pytest.raises(InputError, match=r"more pixels than a stamp may \(5,000²\)"):
        _ = CutoutData(cache, images=directory).samples
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


@pytest.mark.parametrize("data", ["cutouts", "mosaic"])
def test_latin_1_names_give_printable_ids(tmp_path, data):
    directory = tmp_path / "images" / os.fsdecode(b"\xe9t\xe9")
    directory.mkdir(parents=True)
    for n in range(4):
        save_fits(
            directory / os.fsdecode(b"caf\xe9%d.fits" % n),
            make_galaxy_stamp(seed=n),
            make_tan_header(dec=n),
        )
    images, output = f"data.images={tmp_path}/images/*/*", f"output_dir={tmp_path}/run"
    run = Run(anomaly.detect(f"data={data}", images, output, "report=true"))
    assert sorted(name[:13] for name in run.candidates["id"]) == [
        rf"caf\xe9{n}.fits" for n in range(4)
    ]
    assert r"caf\xe90.fits" in (run.directory / "report.html").read_text()
