"""Lookup of samples by the ids or file names in a user's table."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path

# A path's prefix that names no directory: a drive, the root, `~`, `.` or `..`.
_PATH_START = re.compile(r"\A(?:[A-Za-z]:/|~?/|\.\.?/)+")
_SEPARATOR_OR_EXTENSION = re.compile(r"[/\\]|\.[A-Za-z]+\Z")


class SampleNameIndex:
    """An index of the samples' ids and of their aliases.

    A file may be named with backslashes, without its extension, or with fewer parent directories
    than its id has. It may be named with more only if they are its actual parents.

    Args:
        ids: The samples' ids, in row order.
        files: Returns the input files. It is called only to check additional parent directories.
    """

    def __init__(
        self, ids: Iterable[str], files: Callable[[], Iterable[Path] | None] = tuple
    ) -> None:
        self.ids, self._list_files = [str(name) for name in ids], files
        self._rows = {name: row for row, name in enumerate(self.ids)}

    def find_rows(self, name: str) -> list[int]:
        """Return the rows that match `name` best. Several rows mean that it is ambiguous."""
        if name in self._rows:
            return [self._rows[name]]
        path, *suffixes = _list_path_suffixes(name)
        if rows := self._find_by_path_or_stem(path) or self._rows_by_alias[2].get(path):
            return rows
        rows = next(filter(None, map(self._find_by_path_or_stem, suffixes)), [])
        return rows if rows and self._is_input_file(path) else []

    def find_rows_in_best_column(
        self, columns: Sequence[Sequence[str]]
    ) -> tuple[int, list[list[int]]]:
        """Return the index of the column with most unique matches, and `find_rows` of its cells.

        The first column wins a tie.
        """
        matches = ([self.find_rows(name) for name in column] for column in columns)
        return max(
            enumerate(matches), key=lambda candidate: sum(len(rows) == 1 for rows in candidate[1])
        )

    def _find_by_path_or_stem(self, path: str) -> list[int]:
        by_path, by_stem, _ = self._rows_by_alias
        exact_rows = [self._rows[path]] if path in self._rows and _has_no_aliases(path) else []
        return sorted(exact_rows + by_path.get(path, [])) or by_stem.get(path, [])

    @cached_property
    def _rows_by_alias(self) -> list[dict[str, list[int]]]:
        """Three maps to rows: from the full id, from its stem, and from its path suffixes.

        Ids without aliases are omitted, since a survey has millions.
        """
        aliases: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(3)]
        for row, name in enumerate(self.ids):
            if _has_no_aliases(name):
                continue
            full_path, *suffixes = _list_path_suffixes(name)
            groups = (
                {full_path},
                {_remove_extension(full_path)},
                {*suffixes, *map(_remove_extension, suffixes)},
            )
            for rows, group in zip(aliases, groups, strict=True):
                for alias in group:
                    rows[alias].append(row)
        return aliases

    def _is_input_file(self, path: str) -> bool:
        directory, name = posixpath.split(path)
        return any(directory in suffixes for suffixes in self._directories_by_name.get(name, []))

    @cached_property
    def _directories_by_name(self) -> dict[str, list[set[str]]]:
        """For each file name, the path suffixes of every directory that contains it."""
        list_suffixes = cache(
            lambda directory: {
                *_list_path_suffixes(str(directory)),
                *_list_path_suffixes(str(directory.resolve())),
            }
        )
        directories = defaultdict(list)
        for path in self._list_files() or ():
            name = _list_path_suffixes(path.name)[0]
            for alias in {name, _remove_extension(name)}:
                directories[alias].append(list_suffixes(path.parent))
        return directories


def _has_no_aliases(name: str) -> bool:
    return name.isascii() and not _SEPARATOR_OR_EXTENSION.search(name)


def _list_path_suffixes(name: str) -> list[str]:
    r"""Return a/b/c, b/c and c for `a\b\c`, in NFC form: macOS stores accents decomposed."""
    parts = _PATH_START.sub("", unicodedata.normalize("NFC", name).replace("\\", "/")).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _remove_extension(name: str) -> str:
    """Remove an alphabetic extension from `name`. A number after a dot is kept."""
    stem, extension = posixpath.splitext(name)
    return stem if extension[1:].isalpha() else name
