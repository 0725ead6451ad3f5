"""The input image files, and a cached list of the planes in them."""

import gzip
import json
import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from anomaly.errors import InputError
from anomaly.hst.readers import fits_hdus
from anomaly.hst.readers.astrometry import PixelGrid
from anomaly.hst.readers.planes import PixelEncoding, Plane, Texture
from anomaly.hst.readers.raster import PICTURE_SUFFIXES, is_picture, read_picture_planes
from anomaly.hst.readers.size_limits import SizeLimit
from anomaly.io.cache import Cache, compute_digest
from anomaly.io.files import (
    FITS_SUFFIXES,
    PathSpec,
    compute_file_fingerprint,
    escape_undecodable,
    to_absolute_path,
)
from anomaly.io.parallel_cache import CacheEntry, build_all_entries, partition_files

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = (*FITS_SUFFIXES, *PICTURE_SUFFIXES)
_CACHE_FILE = "planes.json.gz"


class ImageFile(NamedTuple):
    name: str  # the path relative to the `data.images` directory
    path: Path
    noise_path: Path | None = None  # a noise map that is known to belong to this file
    noise_power: float = 1.0


class Inventory(NamedTuple):
    planes: dict[Path, list[Plane]]
    unreadable: dict[Path, str]  # the error message of each file


def name_image_files(paths: Sequence[Path], spec: PathSpec | None) -> list[ImageFile]:
    """Name each path relative to the directory `spec`, or else to the common parent directory."""
    root = to_absolute_path(spec) if isinstance(spec, str | Path) else None
    if root is None or not root.is_dir() or root in paths:
        root = Path(os.path.commonpath(list({path.parent for path in paths})))
    depth = len(root.parts)
    return [ImageFile(escape_undecodable("/".join(path.parts[depth:])), path) for path in paths]


def read_inventory(files: Sequence[ImageFile], limit: SizeLimit, cache: Cache) -> Inventory:
    """Describe the planes of `files` and of their noise maps, caching the parsed headers."""
    names = {path: escape_undecodable(path.name) for file in files if (path := file.noise_path)}
    names |= {file.path: file.name for file in files}

    paths, fingerprints = list(names), [compute_file_fingerprint(path) for path in names]
    groups = list(partition_files(fingerprint[:2] for fingerprint in fingerprints))
    file_names = list(names.values())

    def build_entry(group: slice, directory: Path) -> None:
        wcs_warnings: list[str] = []
        with fits_hdus.suppress_warnings():
            scan_results = [
                _scan_file(names[path], path, limit, wcs_warnings) for path in paths[group]
            ]
        (directory / _CACHE_FILE).write_bytes(
            gzip.compress(json.dumps([scan_results, wcs_warnings]).encode(), 1)
        )

    entries = [
        CacheEntry(
            "planes",
            compute_digest(file_names[group], fingerprints[group], limit),
            partial(build_entry, group),
        )
        for group in groups
    ]
    inventory = Inventory({}, {})
    for group, directory in zip(groups, build_all_entries(cache, entries, "Headers"), strict=True):
        scan_results, wcs_warnings = json.loads(
            gzip.decompress((directory / _CACHE_FILE).read_bytes())
        )
        for warning in wcs_warnings:
            log.warning("%s", warning)
        for path, rows in zip(paths[group], scan_results, strict=True):
            if isinstance(rows, str):
                inventory.unreadable[path] = rows
            else:
                inventory.planes[path] = [_plane_from_json(names[path], path, row) for row in rows]
    return inventory


def _scan_file(
    name: str, path: Path, limit: SizeLimit, wcs_warnings: list[str]
) -> list[tuple] | str:
    """Return the planes of `path` without their name and path fields, or the error message."""
    try:
        if is_picture(path):
            return [plane[2:4] for plane in read_picture_planes(name, path, limit)]
        return [plane[2:] for plane in fits_hdus.read_fits_planes(name, path, limit, wcs_warnings)]
    except InputError as error:
        return escape_undecodable(str(error))


def _plane_from_json(name: str, path: Path, row: list[Any]) -> Plane:
    plane = Plane(name, path, row[0], tuple(row[1]), *row[2:])
    if plane.is_picture:
        return plane
    grid: Any = plane.grid
    return plane._replace(
        bands=tuple(plane.bands),
        grid=grid and PixelGrid(tuple(grid[0]), tuple(grid[1]), tuple(grid[2]), grid[3], grid[4]),
        texture=Texture(plane.texture),
        encoding=PixelEncoding(*plane.encoding),
        calibration=tuple((system, magnitude) for system, magnitude in plane.calibration),
    )
