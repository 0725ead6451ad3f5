"""Comparisons of the descriptors with `charmfeatures`, PyWavelets and NumPy."""

import numpy as np
import pytest
import pywt
from scipy.ndimage import gaussian_filter

from anomaly.models.charm import transforms
from anomaly.models.charm.describe import describe
from anomaly.models.charm.layout import descriptor_names, get_descriptor_groups
from tests.models.charm.reference import (
    compute_reference_descriptors,
    get_reference_extractor,
    load_real_stamps,
    matches_reference,
)


@pytest.mark.parametrize(
    ("stamp_set", "indices"),
    [
        ("gz2", range(500, 5000, 600)),
        ("efigi", range(300, 2200, 400)),
        ("egs", range(12, 39, 5)),
        ("udf", range(5, 10, 2)),
        ("cosmos", range(30, 100, 14)),
    ],
)
@pytest.mark.charmfeatures
def test_real_stamps_agree_with_charmfeatures(real_data, stamp_set, indices):
    stamps = load_real_stamps(real_data, stamp_set, indices)
    matches = matches_reference(describe(stamps), compute_reference_descriptors(stamps))
    assert matches.mean() >= 0.999
    assert matches.any(0).all()  # no descriptor is always wrong


@pytest.mark.parametrize("size_px", [16, 19, 32, 47, 64, 128])
@pytest.mark.charmfeatures
def test_signed_patches_of_any_size_agree_with_charmfeatures(size_px):
    noise = np.random.default_rng(size_px).normal(size=(3, size_px, size_px))
    patches = gaussian_filter(noise, (0, 1, 1)).astype(np.float32)
    patches[2] -= 5  # entirely negative
    expected = compute_reference_descriptors(patches)
    matches = matches_reference(describe(patches), expected)
    assert matches.mean() >= 0.997
    assert matches.any(0).all()


@pytest.mark.charmfeatures
def test_zero_padded_stamp_agrees_with_charmfeatures(real_data):
    stamps = load_real_stamps(real_data, "egs", [20, 30])
    stamps[0, :40] = stamps[1, :, 90:] = 0
    assert (
        matches_reference(describe(stamps), compute_reference_descriptors(stamps)).mean() >= 0.997
    )


@pytest.mark.charmfeatures
def test_groups_and_planes_match_charmfeatures():
    expected = np.array(
        [name.rpartition("[")[0] for name in get_reference_extractor().feature_names]
    )
    assert np.array_equal(expected[1:] != expected[:-1], np.diff(get_descriptor_groups(1)) != 0)
    for actual_name, expected_name in zip(descriptor_names(["I"]), expected, strict=True):
        outermost_first = [part.split()[0].lower() for part in expected_name.split("(")[1:-1]]
        assert actual_name.split(".")[0] == ("_".join(outermost_first[::-1]) or "image")


@pytest.mark.parametrize("size_px", [3, 9, 122])
def test_fourier_and_wavelet_transforms_match_the_libraries(size_px):
    planes = np.random.default_rng(0).normal(size=(2, size_px, size_px))
    np.testing.assert_allclose(
        transforms.apply_fourier_transform(planes), abs(np.fft.fft2(planes)), atol=1e-11
    )
    smooth, (high_in_y, high_in_x, high) = pywt.dwt2(planes, "sym5", "zero")
    tiled = np.block([[high, high_in_x], [high_in_y, smooth]])
    np.testing.assert_allclose(transforms.apply_wavelet_transform(planes), tiled, atol=1e-13)
