import pytest

import anomaly
from tests.support.jobs import TINY_MODEL
from tests.support.sky_maps import make_blob, make_random_sky, write_map


@pytest.fixture(scope="session")
def maps(tmp_path_factory):
    """Two bands with one bright spot, at l = 359.9°, b = 50°."""
    directory = tmp_path_factory.mktemp("maps")
    for ghz in (100, 143):
        sky = make_random_sky(64, ghz) + 30 * make_blob(64, 359.9, 50, 0.8)
        write_map(directory / f"map_{ghz}.fits", sky, freq=ghz)
    return directory


@pytest.fixture(scope="session")
def checkpoint(maps, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    return anomaly.train(
        "data=healpix", f"data.maps={maps}", *TINY_MODEL, f"output_dir={directory}"
    )
