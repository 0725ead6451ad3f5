"""The `anomaly-cache` command, which lists or clears the cache."""

import argparse
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from anomaly.errors import InputError
from anomaly.io.cache import STAGING_MARKER, Cache
from anomaly.io.manifest import MANIFEST_FILE, Manifest

_DOWNLOADS_KIND = "downloads"


def run_cache_command(arguments: Sequence[str]) -> None:
    """Run the command with command-line `arguments`, and print the cache's size by kind.

    Raises:
        InputError: If `clear` is requested while a job is using the cache.
    """
    parser = argparse.ArgumentParser("anomaly-cache", description="List or clear the cache.")
    parser.add_argument("action", nargs="?", default="list", choices=["list", "clear"])
    parser.add_argument("--downloads", action="store_true", help="also delete downloaded files")
    parser.add_argument("--cache-dir", help="by default $ANOMALY_CACHE, else the user's cache")
    options = parser.parse_args(arguments)
    cache = Cache(options.cache_dir)
    if options.action == "clear" and _find_entries(cache):
        _clear_cache(cache, downloads=options.downloads)
    counts, sizes = Counter[str](), Counter[str]()
    for directory in _find_entries(cache):
        counts[directory.parent.name] += 1
        with suppress(FileNotFoundError):  # a job has just published this entry
            sizes[directory.parent.name] += sum(
                file.stat().st_size for file in directory.rglob("*")
            )
    for kind, size in sizes.most_common():
        print(f"{kind:<12}{counts[kind]:>6} entries{_format_size(size):>10}")
    print(f"{cache.root} holds {_format_size(sizes.total())}.")


def _find_entries(cache: Cache) -> list[Path]:
    """Return the directories with a staging marker or a cache manifest. Others are the user's."""
    staging_directories = {
        marker.parent for marker in cache.root.glob(f"*/*.draft/{STAGING_MARKER}")
    }
    manifest_directories = {
        manifest_path.parent for manifest_path in cache.root.glob(f"*/*/{MANIFEST_FILE}")
    }
    return sorted(
        staging_directories
        | {
            directory
            for directory in manifest_directories
            if Manifest(directory).list_files(group="")
        }
    )


def _clear_cache(cache: Cache, *, downloads: bool) -> None:
    try:
        with cache.lock_usage(exclusive=True):
            for directory in _find_entries(cache):
                if directory.parent.name != _DOWNLOADS_KIND:
                    _remove_entry(directory)
                elif downloads:
                    _remove_recorded_files(directory)
    except BlockingIOError as error:
        raise InputError(
            f"A job is using {cache.root}, so nothing was cleared. Try again when it has ended."
        ) from error


def _remove_entry(directory: Path) -> None:
    if directory.suffix == ".draft":
        shutil.rmtree(directory)
    else:
        # Rename first, so that no job can read a partially deleted entry.
        names = (directory.with_suffix(f".kept{index}") for index in range(1, 1000))
        _remove_recorded_files(directory.rename(next(name for name in names if not name.exists())))
    directory.with_suffix(".lock").unlink(missing_ok=True)


def _remove_recorded_files(directory: Path) -> None:
    manifest = Manifest(directory, hashed=False)
    manifest.remove_files(manifest.list_files())
    manifest.path.unlink()
    with suppress(OSError):  # it contains a user's file
        directory.rmdir()


def _format_size(size_bytes: int) -> str:
    return str(tqdm.format_sizeof(size_bytes, "B"))
