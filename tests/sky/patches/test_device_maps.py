"""Patches cut on a device equal those cut from the memory-mapped cache."""

import numpy as np
import pytest
import torch

from anomaly.sky import datamodule
from anomaly.sky.datamodule import SkyData
from tests.support.sky_maps import make_random_sky, write_map

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def allow_cpu_as_device(monkeypatch):
    monkeypatch.setattr(datamodule, "fits_on_device", lambda values, device: True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frame", ["G", "C"])
def test_device_patches_equal_host_patches(cache, tmp_path, allow_cpu_as_device, device, frame):
    for frequency_ghz in (100, 143):
        path = tmp_path / f"maps/{frequency_ghz}.fits"
        write_map(path, make_random_sky(32, frequency_ghz), coord=frame, freq=frequency_ghz)
    data = SkyData(cache=cache, maps=tmp_path / "maps", patch_pixels=16)
    view = data.move_to_device(torch.device(device))
    assert view is not data
    rows = np.arange(len(data.samples))
    expected, actual = data.read(rows), view.read(rows)
    assert 0 < expected.valid.float().mean() < 1
    assert actual.image.device.type == device
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
    expected, actual = (d.draw(np.random.default_rng(0), 9, held_out=False) for d in (data, view))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def test_bilinear_patches_and_custom_readers_stay_on_the_host(cache, tmp_path, allow_cpu_as_device):
    class CustomReader(SkyData):
        def read(self, rows):
            return super().read(rows[::-1])

    path = write_map(tmp_path / "map.fits", make_random_sky(32))
    for data in (
        SkyData(cache=cache, maps=path, interpolation="bilinear"),
        CustomReader(cache=cache, maps=path),
    ):
        assert data.move_to_device(torch.device("cpu")) is data
