"""Downloads from a local server that is busy, cuts connections and changes its files."""

import logging
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from anomaly.errors import InputError
from anomaly.io.cache_command import run_cache_command
from anomaly.io.download import fetch_files
from anomaly.sky import planck

CONTENT = np.random.default_rng(0).bytes(1_000_000)


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requested_paths.append(self.path)
        if self.path not in server.files or server.busy:
            server.busy = max(server.busy - 1, 0)
            self.send_error(503 if self.path in server.files else 404)
            return
        content, range_header = server.files[self.path], server.ranges and self.headers["Range"]
        start = int(range_header.removeprefix("bytes=").rstrip("-")) if range_header else 0
        self.send_response(206 if range_header else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.send_header("ETag", str(hash(content)))
        self.end_headers()
        if self.headers["Range"]:
            server.starts.append(start)
            self.wfile.write(content[start : server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def archive():
    with ThreadingHTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        vars(server).update(files={"/a": CONTENT}, busy=0, ranges=True, cuts=[])
        vars(server).update(
            requested_paths=[], starts=[], url=f"http://127.0.0.1:{server.server_port}"
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def fetch_test_file(archive, directory):
    return fetch_files({"a.fits": f"{archive.url}/a"}, directory, 1)[0]


@pytest.mark.parametrize("ranges", [True, False])
def test_download_survives_busy_server_and_dropped_connections(archive, tmp_path, ranges):
    archive.busy, archive.cuts, archive.ranges = 1, [500_000, 990_000], ranges
    assert fetch_test_file(archive, tmp_path).read_bytes() == CONTENT
    assert (archive.starts[-1] > 900_000) == ranges
    assert not list(tmp_path.glob("*.part"))


@pytest.mark.parametrize("is_changed", [False, True])
def test_download_resumes_unless_remote_file_changed(archive, tmp_path, is_changed):
    archive.cuts = [990_000] * 4
    with pytest.raises(InputError, match="Could not download"):
        fetch_test_file(archive, tmp_path)
    assert not (tmp_path / "a.fits").exists()
    archive.files["/a"] = CONTENT[::-1] if is_changed else CONTENT
    assert fetch_test_file(archive, tmp_path).read_bytes() == archive.files["/a"]
    assert (archive.starts[-1] == 0) == is_changed


def test_downloaded_file_respects_umask(archive, tmp_path):
    previous_umask = os.umask(0o002)
    try:
        assert fetch_test_file(archive, tmp_path).stat().st_mode & 0o777 == 0o664
    finally:
        os.umask(previous_umask)


def test_clear_removes_downloads(archive, cache):
    path = fetch_test_file(archive, cache.root / "downloads" / "planck")
    run_cache_command(["clear", "--downloads", "--cache-dir", str(cache.root)])
    assert not path.exists()


@pytest.mark.parametrize(
    "mask_directory", ["ancillary-data/masks", "all-sky-maps/maps/component-maps/cmb"]
)
@pytest.mark.parametrize("name", planck.MASK_NAMES)
def test_planck_mask_is_downloaded_on_demand(archive, cache, caplog, mask_directory, name):
    archive.files = {f"/all-sky-maps/maps/{name}": b"map" for name in planck.MAPS}

    def create_data():
        return planck.PlanckData(cache, base_url=f"{archive.url}/all-sky-maps/maps/")

    with caplog.at_level(logging.INFO, "anomaly"):
        assert len(create_data().map_paths()) == 7
    assert "11 GB" in caplog.text
    assert create_data().reference_files.get_path("catalogue") is None
    assert set(archive.requested_paths) == set(archive.files)
    assert create_data().reference_files.get_path("mask") is None
    assert "not judged against the UT78 mask" in caplog.text

    archive.files[f"/{mask_directory}/{name}"] = b"mask"
    assert create_data().reference_files.get_path("mask").read_bytes() == b"mask"
    archive.files = {}
    assert create_data().reference_files.get_path("mask").is_file()
    assert len(create_data().map_paths()) == 7
