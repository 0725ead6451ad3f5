"""The `Charm` model: descriptor names, determinism and degenerate inputs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hydra.utils import get_class
from omegaconf import OmegaConf

from anomaly.errors import InputError
from anomaly.models.charm.describe import describe
from anomaly.models.charm.layout import descriptor_names
from anomaly.models.charm.model import Charm
from anomaly.samples import Batch, ImageLayout


def make_layout(size_px, bands=("I",)):
    return ImageLayout(bands, size_px, resolution_px=2.0, core_px=size_px / 2)


def make_batch(images):
    valid = torch.ones_like(images[:, :1], dtype=torch.bool)
    return Batch(torch.arange(len(images), device=images.device), images, valid)


def make_noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def describe_by_name(image):
    return dict(zip(descriptor_names(["I"]), describe(image[None])[0], strict=True))


def test_default_config_has_2895_descriptors_in_124_groups():
    config = OmegaConf.load(Path(__file__).parents[3] / "conf/model/charm.yaml")
    model = get_class(config._target_)(make_layout(122))
    names, groups = model.feature_names, model.feature_groups
    assert len(set(names)) == len(names) == len(groups) == 2895
    pairs = {(name.rpartition(".")[0], group) for name, group in zip(names, groups, strict=True)}
    assert len(pairs) == len(set(groups)) == 124


def test_bands_are_described_independently():
    model, images = Charm(make_layout(20, ("100", "143", "857"))), make_noise(2, 3, 20, 20)
    values = model.predict_step(make_batch(torch.from_numpy(images))).values
    assert values.dtype == torch.float32
    assert len(set(model.feature_names)) == values.shape[1] == 3 * 2895
    assert len(set(model.feature_groups)) == 3 * 124
    last_band = np.char.startswith(model.feature_names, "857:")
    np.testing.assert_array_equal(values[:, last_band], describe(images[:, 2]))


def test_named_descriptors_match_hand_computed_values():
    image = np.zeros((40, 40), np.float32)
    image[4:8, 10:15] = image[20:30, 20:30] = 1
    image[24, 24] = 0
    values = describe_by_name(image)
    expected = {
        "image.bright_objects.count": 2,
        "image.bright_objects.euler_number": 1,
        "image.bright_objects.area_min": 20,
        "image.bright_objects.area_max": 99,
        "image.bright_objects.centroid_x": np.nonzero(image)[1].mean() + 1,
        "image.dark_objects.area_min": 1,
        "image.pixels.std": image.std(ddof=1),
        "image.multiscale.bin_2_of_3": 119 / (1600 - 119),
        "image.fractal.lag_1": (18 + 40 + 4) / (2 * 40 * 39),  # the length of the outlines
        "fourier.pixels.max": 119,
        "edge.pixels.max": 1,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("size_px", [17, 122])
def test_values_are_independent_of_batch_and_thread_count(size_px, monkeypatch):
    images = make_noise(11, size_px, size_px)
    images[3] = 0
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    unbatched = np.concatenate([describe(image[None]) for image in images])
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    np.testing.assert_array_equal(describe(images[::-1])[::-1], unbatched)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("size_px", [3, 4, 9, 24, 32, 33, 122, 210])
def test_degenerate_images_give_finite_values(size_px):
    blank = np.zeros((size_px, size_px))
    point = blank.copy()
    point[size_px // 2, size_px // 2] = 1
    checkerboard = np.indices(blank.shape).sum(0) % 2 * 2 - 1
    huge, tiny = 3e38 * np.tanh(make_noise(size_px, size_px)), 1e-42 * make_noise(size_px, size_px)
    images = [blank, blank + 0.3, blank - 2, point, -point, checkerboard, huge, tiny, 1e-44 - point]
    values = describe(np.array(images, np.float32))
    assert np.isfinite(np.ptp(values, axis=0)).all()


def test_undefined_descriptors_of_constant_image_are_zero():
    blank, grey = (describe_by_name(np.full((40, 40), level, np.float32)) for level in (0, 0.5))
    assert not any(value for name, value in blank.items() if ".zernike." in name)
    assert not any(value for name, value in blank.items() if ".gabor." in name)
    assert not any(value for name, value in grey.items() if "_objects." in name)
    assert grey["image.tamura.contrast"] == grey["image.tamura.directionality"] == 0
    assert (grey["image.pixels.mean"], grey["image.pixels.std"]) == (0.5, 0)
    assert grey["image.multiscale.bin_0_of_9"] == 1


def test_small_or_non_finite_images_are_rejected():
    with pytest.raises(InputError, match="at least 3"):
        Charm(make_layout(2))
    with pytest.raises(ValueError, match="finite"):
        describe(np.full((1, 8, 8), np.nan, np.float32))


@pytest.mark.gpu
def test_gpu_batch_matches_cpu():
    images = make_noise(2, 1, 32, 32)
    values = Charm(make_layout(32)).predict_step(make_batch(torch.from_numpy(images).cuda())).values
    np.testing.assert_array_equal(values.cpu(), describe(images[:, 0]))
