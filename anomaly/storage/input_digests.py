"""Identification of a run's inputs by content, independently of their paths and times."""

from functools import lru_cache, partial
from pathlib import Path

from anomaly.data import SampleData
from anomaly.io.cache import compute_digest
from anomaly.io.files import compute_file_fingerprint, escape_undecodable
from anomaly.io.manifest import compute_content_hash
from anomaly.io.parallel_cache import CacheEntry, build_all_entries, partition_files


@lru_cache(maxsize=1)  # the jobs of a sweep share their data
def compute_input_digest(data: SampleData) -> str:
    """Return a digest of the names and bytes of the files of `data`. File hashes are cached."""
    files = data.list_input_files()
    if files is None:
        return data.key
    fingerprints = [compute_file_fingerprint(file) for file in files]
    entries = [
        CacheEntry(
            "contents", compute_digest(fingerprints[group]), partial(_write_hashes, files[group])
        )
        for group in partition_files(fingerprint[:2] for fingerprint in fingerprints)
    ]
    directories = build_all_entries(data.cache, entries, "Checksums")
    hashes = [(directory / "hashes").read_bytes().hex() for directory in directories]
    return compute_digest([file.name for file in files], "".join(hashes))


def describe_latest_change(data: SampleData, since_ns: int) -> str:
    """Name the input file that was modified last, if that was after `since_ns`, for a message.

    Args:
        data: The data module whose input files are checked.
        since_ns: A modification time, in nanoseconds since the Unix epoch.

    Returns:
        A parenthesised suffix with a leading space, or "" if no file is newer.
    """
    times_ns = {path: path.stat().st_mtime_ns for path in data.list_input_files() or ()}
    latest = max(times_ns, key=times_ns.__getitem__, default=None)
    if latest is None or times_ns[latest] <= since_ns:
        return ""
    return f" (last modified: {escape_undecodable(str(latest))})"


def _write_hashes(files: list[Path], directory: Path) -> None:
    (directory / "hashes").write_bytes(bytes.fromhex("".join(map(compute_content_hash, files))))
