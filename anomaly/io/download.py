"""Resumable HTTP downloads of survey files."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path

import requests
from filelock import FileLock
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from anomaly.errors import InputError
from anomaly.io.manifest import record_written_files
from anomaly.progress import track_progress

log = logging.getLogger(__name__)

# Retry a busy server for about 30 seconds, but fail fast if there is no network.
RETRY = Retry(5, connect=1, status_forcelist=(429, 500, 502, 503, 504), backoff_factor=1)
TIMEOUT_S = (10, 120)  # to connect, and between bytes
MAX_STALLED_ATTEMPTS = 3
CHUNK_BYTES = 2**16
_VERSION_HEADERS = ("ETag", "Last-Modified", "Content-Length")


def fetch_files(urls: Mapping[str, str], directory: Path, size_gb: float) -> list[Path]:
    """Download the files that `directory` does not yet contain.

    Args:
        urls: The URL of each file, by file name.
        directory: The destination.
        size_gb: The approximate total size, for the log message.

    Returns:
        The paths of all the files, in the order of `urls`.

    Raises:
        InputError: If a download fails.
    """
    if missing := [name for name in urls if not (directory / name).is_file()]:
        log.info(
            "Downloading %d of %d files to %s. All of them take about %g GB.",
            *(len(missing), len(urls), directory, size_gb),
        )
    for name in missing:
        download_file(urls[name], directory / name)
    return [directory / name for name in urls]


def download_file(url: str, path: Path) -> None:
    """Download `url`, resuming any previous attempt. `path` appears only when complete.

    Raises:
        InputError: If the download fails.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")), requests.Session() as session:
            if path.is_file():  # another job has downloaded it
                return
            for scheme in ("http://", "https://"):
                session.mount(scheme, HTTPAdapter(max_retries=RETRY))
            session.headers["Accept-Encoding"] = "identity"  # ranges count the bytes as stored
            partial_path = _get_partial_path(session, url, path)
            _download_with_reconnects(session, url, partial_path)
            partial_path.rename(path)
            record_written_files(path.parent, [path.name])
    except OSError as error:
        raise InputError(
            f"Could not download {url} ({error}). Try again, or put the file in {path.parent}."
        ) from error


def _get_partial_path(session: requests.Session, url: str, path: Path) -> Path:
    """Return the partial file's path, named after the remote version so that versions never mix."""
    with session.get(url, stream=True, timeout=TIMEOUT_S) as response:
        response.raise_for_status()
        version = str([response.headers.get(name) for name in _VERSION_HEADERS])
    return path.with_name(f".{path.name}.{hashlib.sha256(version.encode()).hexdigest()[:8]}.part")


def _download_with_reconnects(session: requests.Session, url: str, partial_path: Path) -> None:
    """Reconnect after each interruption, until `MAX_STALLED_ATTEMPTS` in a row add no bytes."""
    partial_path.touch()
    max_size, stalled_attempts = partial_path.stat().st_size, 0
    while True:
        try:
            return _download_remainder(session, url, partial_path)
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
            size = partial_path.stat().st_size
            max_size, stalled_attempts = (
                max(max_size, size),
                0 if size > max_size else stalled_attempts + 1,
            )
            if stalled_attempts == MAX_STALLED_ATTEMPTS:
                raise
        finally:
            record_written_files(partial_path.parent, [partial_path.name])


def _download_remainder(session: requests.Session, url: str, partial_path: Path) -> None:
    start = max(partial_path.stat().st_size - 1, 0)  # servers reject a range that starts at the end
    range_header = {"Range": f"bytes={start}-"}
    with session.get(url, headers=range_header, stream=True, timeout=TIMEOUT_S) as response:
        response.raise_for_status()
        if response.status_code != requests.codes.partial_content:
            start = 0
        remaining_bytes = response.headers.get("Content-Length")
        total = start + int(remaining_bytes) if remaining_bytes else None
        progress_bar = track_progress(
            None, "Download", initial=start, total=total, unit="B", unit_scale=True
        )
        with progress_bar, partial_path.open("ab") as file:
            file.truncate(start)
            for chunk in response.iter_content(CHUNK_BYTES):
                progress_bar.update(file.write(chunk))
