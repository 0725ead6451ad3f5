import pytest

import anomaly
from tests.support.galaxy_stamps import SHORT_TRAINING_OVERRIDES, write_stamps


@pytest.fixture(scope="session")
def stamp_directory(tmp_path_factory):
    return write_stamps(tmp_path_factory.mktemp("field"), 0, plain=30, ring=5, pair=5)


@pytest.fixture(scope="session")
def other_stamp_directory(tmp_path_factory):
    return write_stamps(tmp_path_factory.mktemp("other"), 1, plain=20, ring=4, pair=4)


@pytest.fixture(scope="session")
def encoder_checkpoint(stamp_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    return anomaly.train(
        "data=cutouts",
        f"data.images={stamp_directory}",
        *SHORT_TRAINING_OVERRIDES,
        f"output_dir={directory}",
    )
