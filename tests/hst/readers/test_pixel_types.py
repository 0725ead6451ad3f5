"""8-bit pictures that were cast to another type, and counts that resemble them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from astropy.io import fits
from PIL import Image

import anomaly
from anomaly.errors import InputError
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.hst.datamodules.mosaic import MosaicData
from tests.support.galaxy_images import (
    make_field,
    make_galaxies,
    make_position_grid,
    read_all_samples,
)

# Only the last two stamps reach white.
GAINS = np.array([2] * 14 + [9] * 2)[:, None, None]
PICTURES = (4 + GAINS * make_galaxies(16)).clip(0, 255).astype(np.uint8)
CASTS = {
    "float32_unit": lambda images: images.astype(np.float32) / 255,
    "float16_unit": lambda images: (images / 255).astype(np.float16),
    "float32": lambda images: images.astype(np.float32),
    "int32": lambda images: images.astype(np.int32),
}


def write_stack(directory, images):
    np.save(directory / "a.npy", images)


def write_shards(directory, images):
    np.save(directory / "a.npy", images[:13, None])
    np.save(directory / "b.npy", images[13:, None])


def write_npy_files(directory, images):
    for index, image in enumerate(images):
        np.save(directory / f"{index:02}.npy", image)


def write_tiff_files(directory, images):
    for index, image in enumerate(images):
        tifffile.imwrite(directory / f"{index:02}.tif", image)


def write_fits_files(directory, images):
    for index, image in enumerate(images):
        fits.writeto(directory / f"{index:02}.fits", image[::-1])


def write_fits_stack(directory, images):
    fits.writeto(directory / "a.fits", images[:, ::-1])


def read_images(cache, directory, **settings):
    return read_all_samples(CutoutData(cache, images=directory, size=48, **settings)).image.numpy()


def is_read_as_counts(cache, directory, **settings):
    return CutoutData(cache, images=directory, **settings).get_origin(0)[0].white_level is None


@pytest.mark.parametrize(
    ("write", "cast"),
    [
        *((write_stack, cast) for cast in CASTS),
        *((write_shards, "float32"), (write_npy_files, "float32"), (write_fits_stack, "float32")),
        *((write_tiff_files, "float32_unit"), (write_fits_files, "float32")),
    ],
)
def test_cast_pictures_keep_their_values(write, cast, cache, tmp_path):
    write(tmp_path, CASTS[cast](PICTURES))
    np.testing.assert_allclose(
        read_images(cache, tmp_path)[:, 0], PICTURES[:, ::-1] / 255, atol=3e-4
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_counts", [False, True])
def test_pixel_type_is_independent_of_row_order_and_blank_rows(is_counts, seed, cache, tmp_path):
    images = PICTURES.astype(np.float32)
    images[3] *= 1 + 20 * is_counts
    blank_rows = np.repeat([0, np.nan, -1], 4)[:, None, None] * np.ones((48, 48), np.float32)
    images = np.concatenate([blank_rows, images])
    write_stack(tmp_path, np.random.default_rng(seed).permutation(images) if seed else images)
    assert is_read_as_counts(cache, tmp_path) == is_counts


def test_resampled_pictures_are_pictures(cache, tmp_path):
    images = (4 + 5 * make_galaxies(16)).clip(0, 255).astype(np.uint8) / 255
    write_stack(tmp_path, 0.3 * images + 0.7 * np.roll(images, 1, axis=2))
    assert not is_read_as_counts(cache, tmp_path)


@pytest.mark.parametrize(
    "images",
    [
        np.random.default_rng(0).poisson(make_galaxies(16).clip(0) / 4).astype(np.uint8),
        (20 + make_galaxies(16)) / 1e4,
        20 + make_galaxies(16),
        make_galaxies(16) / 100,
        np.rint(make_galaxies(16)),
    ],
)
def test_counts_with_small_values_are_counts(images, cache, tmp_path):
    write_stack(tmp_path, images)
    assert is_read_as_counts(cache, tmp_path)


def test_ambiguous_values_require_pixel_type(cache, tmp_path):
    write_stack(tmp_path, PICTURES[:14].astype(np.float32))
    with pytest.raises(InputError, match=r"8-bit pictures or linear counts.*data\.pixel_type"):
        read_images(cache, tmp_path)
    assert is_read_as_counts(cache, tmp_path, pixel_type="counts")
    actual = read_images(cache, tmp_path, pixel_type="pictures")[:, 0]
    np.testing.assert_allclose(actual, PICTURES[:14, ::-1] / 255, atol=1e-6)


def test_run_without_stored_pixel_type_reads_ambiguous_values_as_counts(tmp_path):
    write_stack(tmp_path, PICTURES[:14].astype(np.int16))
    settings = {"name": "cutouts", "images": tmp_path / "a.npy", "pixel_type": "counts"}
    directory = Path(anomaly.detect(data=settings, output_dir=tmp_path / "run"))
    record = json.loads((directory / "run.json").read_text())
    del record["settings"]["data"]["pixel_type"]
    (directory / "run.json").write_text(json.dumps(record))
    run = anomaly.Run(directory)
    np.testing.assert_allclose(run.search.rank().candidates["score"], run.candidates["score"], 1e-5)


def test_standardised_pictures_are_rejected(cache, tmp_path):
    write_stack(tmp_path, (CASTS["float32_unit"](PICTURES) - 0.485) / 0.229)
    with pytest.raises(InputError, match="normalised for a network"):
        read_images(cache, tmp_path)


@pytest.mark.parametrize("is_negative", [False, True])
def test_cast_picture_mosaic_matches_png(is_negative, cache, tmp_path):
    picture = (
        (30 + 8 * make_field(make_position_grid(300), (300, 300))).clip(0, 255).astype(np.uint8)
    )
    picture = 255 - picture if is_negative else picture
    Image.fromarray(picture).save(tmp_path / "a.png")
    fits.writeto(tmp_path / "b.fits", CASTS["float32_unit"](picture[::-1]))
    expected, actual = (
        MosaicData(cache, images=tmp_path / n, size=48) for n in ("a.png", "b.fits")
    )
    assert len(actual.samples) == 9
    np.testing.assert_allclose(
        read_all_samples(actual).image, read_all_samples(expected).image, atol=1e-6
    )


def test_score_ranks_cast_pictures_as_8_bit_pictures():
    pd.testing.assert_frame_equal(
        anomaly.score(CASTS["float32"](PICTURES)), anomaly.score(PICTURES)
    )


@pytest.mark.parametrize("data_class", [CutoutData, MosaicData])
def test_mixed_pictures_and_counts_are_rejected_except_in_stored_runs(data_class, cache, tmp_path):
    image = make_field([(50, 50)], (100, 100))
    fits.writeto(tmp_path / "a.fits", image)
    Image.fromarray((20 + 3 * image).astype(np.uint8)).save(tmp_path / "b.png")
    with pytest.raises(InputError, match=r"pictures \(b\.png\) with linear counts \(a\.fits\)"):
        _ = data_class(cache, images=tmp_path).samples
    assert len(data_class(cache, images=tmp_path, reader=2).samples) == 2


@pytest.mark.parametrize("peak", [1, 255])
def test_stamps_normalised_to_their_peaks_require_pixel_type(peak, cache, tmp_path):
    images = make_galaxies(16)
    images -= images.min(axis=(1, 2), keepdims=True)
    write_stack(tmp_path, images / images.max(axis=(1, 2), keepdims=True) * peak)
    with pytest.raises(InputError, match=r"8-bit pictures or linear counts.*data\.pixel_type"):
        read_images(cache, tmp_path)
    assert is_read_as_counts(cache, tmp_path, pixel_type="counts")
