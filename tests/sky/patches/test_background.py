"""A checkpoint state corrects an offset, accepts the same background and rejects any other."""

import healpy as hp
import numpy as np
import pytest

from anomaly.errors import InputError
from anomaly.sky.datamodule import SkyData
from tests.support.sky_maps import compute_latitudes, make_random_sky, write_map

NSIDE, BANDS = 32, (100, 143, 857)
DIPOLE = np.outer([1, 1, 0], np.sin(np.radians(compute_latitudes(NSIDE))))
OFFSETS = np.array([[2.7255], [2.7255], [-0.6]])


def simulate_bands(seed, noise_rms=4e-6):
    """Return two bands in K that share a CMB, and one of log-normal dust."""
    noise = np.random.default_rng(seed).normal(size=(2, 12 * NSIDE**2))
    return np.vstack(
        [8e-5 * make_random_sky(NSIDE, seed) + noise_rms * noise, np.exp(make_random_sky(NSIDE, 9))]
    )


def write_bands(directory, bands):
    return [
        write_map(directory / f"{frequency}.fits", values, freq=frequency)
        for frequency, values in zip(BANDS, bands, strict=True)
    ]


@pytest.fixture(scope="module", params=["tiles", "patches"])
def open_data(request, shared_cache, tmp_path_factory):
    def open_bands(bands, state=None, **settings):
        paths = write_bands(tmp_path_factory.mktemp("maps"), bands)
        data = SkyData(shared_cache, state, maps=paths, **settings)
        return data.tiled() if request.param == "tiles" else data

    return open_bands


@pytest.fixture(scope="module")
def state(open_data):
    return open_data(simulate_bands(0)).trained_state()


def draw_image(data):
    batch = data.draw(np.random.default_rng(0), 1, held_out=False)
    if isinstance(batch, list):
        return (batch[0].image * batch[0].coverage).numpy()
    return batch.image.numpy()


def drop_background(state):
    """Return the state as release 0.2 stored it."""
    return {key: value for key, value in state.items() if key != "background"}


@pytest.mark.parametrize("migrate", [dict, drop_background])
def test_offset_leaves_images_unchanged(open_data, state, migrate):
    expected = draw_image(open_data(simulate_bands(0), state))
    bands = simulate_bands(0) + OFFSETS * [[1], [1], [1 if migrate is dict else 10]]
    np.testing.assert_allclose(draw_image(open_data(bands, migrate(state))), expected, atol=0.005)


@pytest.mark.parametrize(("seed", "noise_rms"), [(1, 4e-6), (2, 5.6e-6)])
def test_another_realisation_is_accepted(open_data, state, seed, noise_rms):
    assert 0.3 < draw_image(open_data(simulate_bands(seed, noise_rms), state))[:, 0].std() < 2


def test_training_maps_are_accepted_under_any_mask(open_data, state, tmp_path):
    bands = simulate_bands(0)
    mask = write_map(tmp_path / "mask.fits", 1.0 * (bands[2] < np.quantile(bands[2], 0.9)))
    assert draw_image(open_data(bands, state, mask=mask, galactic_cut_deg=30)).any()


MISMATCHES = {
    "gain_10": (lambda bands: bands * [[10], [1], [1]], "band 100"),
    "gain_0.1": (lambda bands: bands * [[1], [0.1], [1]], "band 143"),
    "dipole": (lambda bands: bands + 1.7e-3 * DIPOLE, "band 100"),
    "gain_1.1": (lambda bands: bands * [[1.1], [1], [1]], "combination"),
    "sign": (lambda bands: bands * [[-1], [1], [1]], "combination"),
    "noise": (lambda _: simulate_bands(0, 2e-5), "combination"),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_other_background_is_rejected(open_data, state, name):
    transform, subject = MISMATCHES[name]
    with pytest.raises(InputError, match=f"do not fit the model.*{subject}"):
        draw_image(open_data(transform(simulate_bands(0)), state))


@pytest.mark.parametrize("name", ["gain_10", "gain_0.1", "dipole"])
def test_state_without_background_rejects_gross_mismatch(open_data, state, name):
    transform, subject = MISMATCHES[name]
    with pytest.raises(InputError, match=f"do not fit the model.*{subject}"):
        draw_image(open_data(transform(simulate_bands(0)), drop_background(state)))


def test_null_simulation_may_lack_foregrounds_but_not_exceed_variance(open_data, state, tmp_path):
    injector = open_data(simulate_bands(0) + OFFSETS, state).injector
    write_bands(tmp_path / "quiet", simulate_bands(1) * [[1], [1], [0.05]])
    assert draw_image(injector.load_null_simulation(tmp_path / "quiet")).any()
    write_bands(tmp_path / "loud", 10 * simulate_bands(1))
    with pytest.raises(InputError, match="do not fit the model"):
        draw_image(injector.load_null_simulation(tmp_path / "loud"))


def test_sparse_counts_are_accepted_at_the_same_rate(cache, tmp_path):
    def open_counts(seed, state=None, gain=1.0):
        counts = gain * np.random.default_rng(seed).poisson(0.05, hp.nside2npix(64))
        path = write_map(tmp_path / str(seed) / "counts.fits", counts)
        return SkyData(cache, state, maps=path, zeros="data").tiled()

    state = open_counts(0).trained_state()
    assert draw_image(open_counts(1, state)).any()
    with pytest.raises(InputError, match="do not fit the model"):
        draw_image(open_counts(2, state, gain=10.0))
