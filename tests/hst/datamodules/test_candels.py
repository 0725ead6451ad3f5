import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest

from anomaly.errors import InputError
from anomaly.hst.datamodules.candels import CandelsData
from tests.support.galaxy_images import assert_found_once, make_field, make_position_grid, save_fits


@pytest.fixture
def archive_url(tmp_path):
    """Serve only GOODS-N from a local server, in the archive's directory layout."""
    directory = tmp_path / "archive/goods-n/gn-tot/v1.0/30mas-acs"
    directory.mkdir(parents=True)
    weights = np.ones((400, 400), np.float32)
    weights[:120] = 0
    save_fits(
        directory / "hlsp_candels_hst_acs_gn-tot-30mas_f814w_v1.0_drz.fits",
        make_field(make_position_grid(400)),
    )
    save_fits(directory / "hlsp_candels_hst_acs_gn-tot-30mas_f814w_v1.0_wht.fits", weights)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "archive")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_field_is_downloaded_once_and_searched(cache, archive_url):
    data = CandelsData(cache, fields="GOODS-N", base_url=archive_url)
    assert_found_once(data.samples, make_position_grid(400)[4:])
    assert data.samples["id"][0].startswith("goods-n@")
    assert len(pd.read_csv(data.reference_files.catalogue)) == 147
    assert CandelsData(cache, fields=["goods-n"], base_url=f"{archive_url}/gone").key == data.key


def test_weight_maps_are_optional(cache, archive_url, tmp_path):
    directory = tmp_path / "mine"
    data = CandelsData(
        cache, fields="goods-n", base_url=archive_url, folder=directory, weighted=False
    )
    assert_found_once(data.samples, make_position_grid(400))
    assert len(list(directory.glob("*.fits"))) == 1


def test_missing_and_unknown_fields_are_rejected(cache, archive_url):
    with pytest.raises(InputError, match=r"Could not download .*uds-tot"):
        _ = CandelsData(cache, fields="uds", base_url=archive_url).samples
    with pytest.raises(InputError, match=r"data\.fields=hdf"):
        CandelsData(cache, fields="hdf", base_url=archive_url)
