"""Pairing of each science plane with its noise map and its flags."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from anomaly.errors import InputError
from anomaly.hst.readers.bands import split_words
from anomaly.hst.readers.discovery.file_roles import FileRole
from anomaly.hst.readers.discovery.inventory import ImageFile
from anomaly.hst.readers.discovery.science_planes import get_header_role
from anomaly.hst.readers.plane_roles import NOISE_POWERS, PlaneRole, infer_role
from anomaly.hst.readers.planes import Plane


class Exposure(NamedTuple):
    """A science plane, single or stacked, with the maps that describe its pixels."""

    science: Plane
    noise: Plane | None = None
    noise_power: float = 1.0  # see `NOISE_POWERS`
    flags: Plane | None = None


def build_exposures(
    science: Mapping[Path, list[Plane]],
    planes: Mapping[Path, list[Plane]],
    roles: Mapping[Path, FileRole],
) -> dict[Path, list[Exposure]]:
    """Pair each `science` plane with maps in files of matching name, or else in its own file."""
    map_paths: dict[Path, list[Path]] = {}
    for path, role in roles.items():
        for partner in () if science[path] else role.partners:
            map_paths.setdefault(partner, []).append(path)
    exposures = {}
    for path, images in science.items():
        maps_by_role: dict[PlaneRole | None, list[list[Plane]]] = {}
        for other in map_paths.get(path, ()):
            maps_by_role.setdefault(roles[other].role, []).append(planes[other])
        same_file_maps: dict[PlaneRole | None, list[Plane]] = {}
        science_indices = {image.hdu_index for image in images}
        for plane in planes[path]:
            if plane.hdu_index not in science_indices:
                same_file_maps.setdefault(get_header_role(plane), []).append(plane)
        for map_role, maps in same_file_maps.items():
            maps_by_role.setdefault(map_role, []).append(maps)
        exposures[path] = _pair_with_maps(images, maps_by_role)
    return exposures


def attach_noise_file(
    exposures: list[Exposure], file: ImageFile, maps: list[Plane]
) -> list[Exposure]:
    """Attach `maps`, the planes of `file.noise_path`, to `exposures` in order."""
    if [plane.size for plane in maps] != [exposure.science.size for exposure in exposures]:
        raise InputError(
            f"{file.noise_path} differs in shape from {file.path}. "
            "Use the map that belongs to the image."
        )
    pairs = zip(exposures, maps, strict=True)
    return [
        exposure._replace(noise=plane, noise_power=file.noise_power) for exposure, plane in pairs
    ]


def _pair_with_maps(
    images: list[Plane], maps_by_role: Mapping[PlaneRole | None, list[list[Plane]]]
) -> list[Exposure]:
    exposures = [Exposure(image) for image in images]
    for role in (*NOISE_POWERS, PlaneRole.FLAGS) if maps_by_role else ():
        for maps in maps_by_role.get(role, ()):
            for index, plane in enumerate(_match_maps(images, maps)):
                exposure = exposures[index]
                if plane and role is PlaneRole.FLAGS:
                    exposures[index] = exposure._replace(flags=exposure.flags or plane)
                elif plane and not exposure.noise:
                    exposures[index] = exposure._replace(
                        noise=plane, noise_power=NOISE_POWERS[role]
                    )
    return exposures


def _match_maps(images: Sequence[Plane], maps: Sequence[Plane]) -> list[Plane | None]:
    """Match `VIS_RMS` to `VIS_FLUX` and `ERR,2` to `SCI,2`, or else match by order."""
    maps_by_key = {_get_pairing_key(plane): plane for plane in maps}
    matches: list[Plane | None] = []
    for index, image in enumerate(images):
        candidates = (
            [maps_by_key[_get_pairing_key(image)]]
            if len(maps_by_key) == len(maps) and _get_pairing_key(image) in maps_by_key
            else []
        )
        if len(images) == len(maps):
            candidates.append(maps[index])
        elif len(images) == 1 or (len(maps) == 1 and not _get_pairing_key(maps[0])[0]):
            candidates += maps
        compatible = (
            p
            for p in candidates
            if p.size == image.size and p.layer_count in (1, image.layer_count)
        )
        matches.append(next(compatible, None))
    return matches


def _get_pairing_key(plane: Plane) -> tuple[tuple[str, ...], int]:
    return tuple(word for word in split_words(plane.label) if not infer_role([word])), plane.version
