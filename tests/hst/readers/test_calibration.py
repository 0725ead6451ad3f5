"""Files that state different flux scales for one band."""

import numpy as np
import pytest
from astropy.io import fits

from anomaly.errors import InputError
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.hst.datamodules.mosaic import MosaicData
from tests.support.galaxy_images import make_field, read_all_samples


def write_bands(directory, name, g_keywords, r_keywords, gains=(1, 1)):
    directory.mkdir(exist_ok=True)
    for seed, (band, keywords) in enumerate({"g": g_keywords, "r": r_keywords}.items()):
        image = gains[seed] * make_field([(32, 32)], (64, 64), seed=seed)
        header = fits.Header({"FILTER": band} | keywords)
        fits.writeto(directory / f"{name}_{band}.fits", image, header)
    return directory


@pytest.mark.parametrize("data_class", [CutoutData, MosaicData])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"MAGZERO": 30}, {"MAGZP": 22.5}),
        ({"BUNIT": "nJy"}, {"BUNIT": "nanomaggies"}),
        ({"BUNIT": "ELECTRONS/S"}, {"BUNIT": "MJy/sr"}),
        ({"PHOTFLAM": 1e-19}, {"PHOTFLAM": 1e-19, "BUNIT": "ELECTRONS", "EXPTIME": 500}),
    ],
)
def test_scales_that_shift_colours_are_rejected(data_class, first, second, cache, tmp_path):
    write_bands(tmp_path, "one", first, first)
    write_bands(tmp_path, "two", first, second)
    with pytest.raises(InputError, match=r"band r .* two_r\.fits than in one_r\.fits"):
        read_all_samples(data_class(cache, images=tmp_path, size=32))
    for settings in ({"colour": False}, {"reader": 2}):
        data = data_class(cache, images=tmp_path, size=32, **settings)
        assert len(read_all_samples(data).image) == 2


@pytest.mark.parametrize(
    ("first", "second", "gain"),
    [
        ({"MAGZERO": 25}, {"MAGZERO": 30}, 100),
        ({"BUNIT": "uJy"}, {"BUNIT": "nJy"}, 1000),
        ({"BUNIT": "ELECTRONS/S"}, {"BUNIT": "e-/sec"}, 1),
        ({"BUNIT": "ADU", "ZP": "none"}, {"BUNIT": "Data Value"}, 1),
        ({"BUNIT": "mag(AB)"}, {"BUNIT": "0"}, 1),
    ],
)
def test_factor_shared_by_all_bands_keeps_colours(first, second, gain, cache, tmp_path):
    write_bands(tmp_path, "one", first, first)
    write_bands(tmp_path, "two", second, second, (gain, gain))
    expected, actual = read_all_samples(CutoutData(cache, images=tmp_path, size=32)).image
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_scales_are_compared_with_the_checkpoint(cache, tmp_path):
    old = write_bands(tmp_path / "old", "one", {"MAGZERO": 30}, {"MAGZERO": 30})
    new = write_bands(tmp_path / "new", "two", {"MAGZERO": 30}, {"MAGZERO": 25})
    trained = CutoutData(cache, images=old, size=32).trained_state()
    assert len(read_all_samples(CutoutData(cache, trained, images=old)).image) == 1
    with pytest.raises(InputError, match=r"two_r\.fits than in the checkpoint"):
        read_all_samples(CutoutData(cache, trained, images=new))
