"""Discovery of input files, escaping of file names, and atomic writes."""

import glob
import os
import re
import stat
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from anomaly.errors import InputError

PathSpec = str | Path | Sequence[str | Path]
RUN_RECORD_FILE = "run.json"  # identifies a run's directory
BACKUP_DIRECTORY = "replaced"  # in a run, for replaced files that the user may have edited
FITS_SUFFIXES = tuple(
    base + compression
    for base in (".fits", ".fit", ".fts")
    for compression in ("", ".gz", ".fz", ".bz2")
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]")
_RUN_OUTPUTS = {"figures", "export", "wandb", BACKUP_DIRECTORY}
_RUN_OUTPUTS |= {"scores.fits", "scores.parquet", "score_map.fits"}


def find_files(
    setting: str, spec: PathSpec | None, suffixes: tuple[str, ...], *, recursive: bool = False
) -> list[Path]:
    """Return the input files that `spec` names, sorted within each directory or glob.

    Args:
        setting: The setting's name, for error messages.
        spec: A file, a directory, a glob, or a list of these.
        suffixes: The lower-case suffixes to accept in a directory or glob.
        recursive: Whether to search subdirectories.

    Raises:
        InputError: If `spec` is empty, or an item matches no file.
    """
    if not spec:
        raise InputError(f"{setting} is not set: give a file, a directory, a glob or a list.")
    files: list[Path] = []
    for item in spec if isinstance(spec, list | tuple) else [spec]:
        path = to_absolute_path(str(item))
        if path.is_file() or _is_input(path, suffixes):
            files.append(path)
            continue
        if path.is_dir():
            names = _walk_inputs(path) if recursive else path.iterdir()
        else:
            names = expand_glob(path)
        matches = sorted((n for n in names if _is_input(n, suffixes)), key=lambda n: n.parts)
        if not matches:
            problem = f"holds no {suffixes[0]} or similar" if path.is_dir() else "matches no"
            raise InputError(f"{setting}: {item} {problem} file. Check the path.")
        files += matches
    return list(dict.fromkeys(files))


def to_absolute_path(path: str | Path) -> Path:
    """Expand `~` and make `path` absolute. As in a shell, an unknown `~user` is unchanged."""
    return Path(os.path.expanduser(str(path))).absolute()  # noqa: PTH111


def expand_glob(pattern: Path) -> Iterator[Path]:
    """Iterate over the matches of `pattern`. Only * and ? are wildcards; brackets are literal."""
    return map(Path, glob.iglob(str(pattern).replace("[", "[[]"), recursive=True))  # noqa: PTH207


def relocate_paths(
    settings: dict[str, Any], keys: Sequence[str], old_directory: str, new_directory: Path
) -> dict[str, Any]:
    """Return `settings` with its paths updated for a moved or copied project.

    Args:
        settings: One section of a run's stored settings.
        keys: The keys whose values are paths or lists of paths.
        old_directory: The run's directory when it was written.
        new_directory: Its current directory. A path is updated if its file exists at the same
            location relative to this directory.
    """

    def relocate_path(path: Any) -> Any:
        if isinstance(path, list):
            return [relocate_path(item) for item in path]
        if not path:
            return path
        new_path = os.path.normpath(new_directory / os.path.relpath(path, old_directory))
        return new_path if any(expand_glob(Path(new_path))) else path

    return settings | {key: relocate_path(settings[key]) for key in keys if key in settings}


def _walk_inputs(directory: Path) -> Iterator[Path]:
    """Yield files and Zarr stores recursively, skipping hidden directories and run outputs."""
    for parent, subdirectories, files in os.walk(directory):
        skipped = _RUN_OUTPUTS if RUN_RECORD_FILE in files else ()
        subdirectories[:] = [
            name for name in subdirectories if name not in skipped and not name.startswith(".")
        ]
        stores = [name for name in subdirectories if name.lower().endswith(".zarr")]
        subdirectories[:] = [name for name in subdirectories if name not in stores]
        yield from (Path(parent, name) for name in files + stores if name not in skipped)


def _is_input(path: Path, suffixes: tuple[str, ...]) -> bool:
    name = path.name.lower()
    exists = path.is_dir if name.endswith(".zarr") else path.is_file  # a Zarr store is a directory
    return name.endswith(suffixes) and not name.startswith(".") and exists()


def escape_undecodable(text: str) -> str:
    r"""Escape the bytes of a file name that are not UTF-8, as in `caf\xe9.fits`."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def escape_control_characters(text: str) -> str:
    r"""Escape the characters that XML 1.0 forbids, as in `\x0b`. Tabs and line feeds are kept."""
    return _CONTROL_CHARACTER.sub(
        lambda match: match[0].encode("unicode_escape").decode(), escape_undecodable(text)
    )


def escape_undecodable_nested(value: object) -> Any:
    """Apply `escape_undecodable` to every string in nested lists and dictionaries."""
    if isinstance(value, Mapping):
        return {key: escape_undecodable_nested(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_undecodable_nested(item) for item in value]
    return escape_undecodable(value) if isinstance(value, str) else value


def compute_file_fingerprint(path: Path) -> tuple[str, int, int, int]:
    """Return the real path, size, mtime and ctime. The ctime detects copies that keep the mtime."""
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        status, real_path = path.stat(), str(path.resolve())
    else:
        directory, _, name = str(path.absolute()).rpartition("/")
        real_path = f"{_resolve_directory(directory)}/{name}"
    return real_path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


_resolve_directory = lru_cache(maxsize=64)(os.path.realpath)  # thousands of files may share one


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` on success."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace `path` atomically with `text`, and sync it to disk."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(text.encode(errors="backslashreplace"))  # a file's name need not be UTF-8
        file.flush()
        os.fsync(file.fileno())
