"""Finished galaxy and sky runs for the review's tests."""

import shutil

import numpy as np
import pytest
from PIL import Image

from anomaly import detect
from tests.review.pages import press_keys
from tests.review.servers import serve_review
from tests.review.stamps import BLOB_NAME, MARKUP_NAME


@pytest.fixture(scope="session")
def stamp_directory(tmp_path_factory):
    """Thirty blobs and six rings, without positions. One ring's name is markup and a formula."""
    directory, rng = tmp_path_factory.mktemp("stamps"), np.random.default_rng(0)
    radius = np.hypot(*np.indices((48, 48)) - 23.5)
    names = [*map(BLOB_NAME.format, range(30)), *(f"ring{n}.png" for n in range(5)), MARKUP_NAME]
    for name in names:
        is_blob = name.startswith("blob")
        flux = np.exp(-(((radius - 11 * (not is_blob)) / rng.uniform(3, 4 + 3 * is_blob)) ** 2))
        pixels = 20 + 200 * flux + rng.normal(0, 3, flux.shape)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / name)
    return directory


@pytest.fixture(scope="session")
def overrides_by_track(stamp_directory):
    return {
        "galaxies": ["data=cutouts", f"data.images={stamp_directory}", "data.size=48"],
        "sky": ["data=sky_demo", "data.nside=64", "model=rx", "detector.null_skies=0"],
    }


@pytest.fixture(scope="session")
def finished_runs(overrides_by_track, tmp_path_factory):
    return {
        track: detect(*arguments, f"output_dir={tmp_path_factory.mktemp(track)}")
        for track, arguments in overrides_by_track.items()
    }


@pytest.fixture
def runs(finished_runs, tmp_path):
    """A fresh copy of each track's run, in a directory with special characters in its name."""
    return {
        track: shutil.copytree(directory, tmp_path / f"{track} [é], 2")
        for track, directory in finished_runs.items()
    }


@pytest.fixture
def open_review_tab(runs, visit):
    """Yield a function that opens a tab on one galaxy review. No tab may report an error."""
    visits = []

    def open_tab():
        visits.append(visit(address))
        press_keys(visits[-1].page)
        return visits[-1].page

    with serve_review(runs["galaxies"]) as address:
        yield open_tab
        assert visits
        assert [tab.errors + tab.blocked_urls for tab in visits] == [[]] * len(visits)
