"""Selection of the science planes, from headers, file names and pixel statistics."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from anomaly.errors import InputError
from anomaly.hst.readers.bands import split_words
from anomaly.hst.readers.discovery.file_roles import FileRole, get_stem
from anomaly.hst.readers.plane_roles import NOISE_POWERS, PlaneRole, infer_role
from anomaly.hst.readers.planes import Plane, Texture

# More unlabelled planes with one name or position are separate stamps, not the maps of one image.
_MAX_MAP_CANDIDATES = 8


def get_header_role(plane: Plane) -> PlaneRole | None:
    return infer_role(split_words(plane.label))


def select_science_planes(
    planes: Mapping[Path, list[Plane]], roles: Mapping[Path, FileRole], patterns: Sequence[str]
) -> dict[Path, list[Plane]]:
    """Return the planes to search in each file.

    Args:
        planes: All planes of each file.
        roles: The role that each file's name suggests.
        patterns: The glob patterns of `data.science`, which override the inference.

    Raises:
        InputError: If `patterns` match no plane, or a file's science plane is ambiguous.
    """
    all_planes = [plane for path in roles for plane in planes[path]]
    if patterns and not any(_matches_patterns(plane, patterns) for plane in all_planes):
        raise InputError(
            f"data.science={','.join(patterns)} matches no plane. "
            f"The planes are: {format_plane_list(all_planes)}."
        )
    paths_with_maps = {partner for role in roles.values() for partner in role.partners}
    selected: dict[Path, list[Plane]] = {}
    uncertain_planes: list[Plane] = []
    for path, role in roles.items():
        if requested := [plane for plane in planes[path] if _matches_patterns(plane, patterns)]:
            selected[path] = requested
        elif role.partners:
            selected[path] = []
        else:
            selected[path] = _select_in_file(
                planes[path], None if path in paths_with_maps else role.role
            )
            if role.role is not PlaneRole.SCIENCE and path not in paths_with_maps:
                uncertain_planes += [
                    p for p in selected[path] if not (get_header_role(p) or p.is_picture)
                ]
    _drop_maps_of_other_files(selected, uncertain_planes)
    return selected


def format_plane_list(planes: Sequence[Plane], max_count: int = 6) -> str:
    suffix = f" and {len(planes) - max_count:,} more" if len(planes) > max_count else ""
    return ", ".join(plane.display_name for plane in planes[:max_count]) + suffix


def _matches_patterns(plane: Plane, patterns: Sequence[str]) -> bool:
    names = [plane.label.lower(), str(plane.hdu_index)]
    if get_header_role(plane) in (None, PlaneRole.SCIENCE):
        names += [plane.name.lower(), plane.name.lower().rpartition("/")[2]]
    return any(fnmatchcase(name, pattern.lower()) for pattern in patterns for name in names)


def _select_in_file(planes: list[Plane], filename_role: PlaneRole | None) -> list[Plane]:
    """Select among one file's `planes`. `filename_role` applies if no other file pairs with it."""
    if not planes or planes[0].is_picture:
        return planes
    labelled = [plane for plane in planes if get_header_role(plane) is PlaneRole.SCIENCE]
    unlabelled = [plane for plane in planes if get_header_role(plane) is None]
    if filename_role not in (None, PlaneRole.SCIENCE):
        # `agn_var.fits` may be a galaxy, if its texture is impossible for that type of map.
        min_texture = Texture.SIGNED if filename_role in NOISE_POWERS else Texture.NOISY
        labelled, unlabelled = (
            [p for p in group if p.texture >= min_texture] for group in (labelled, unlabelled)
        )
    if labelled:
        return labelled
    if any(plane.texture > Texture.SMOOTH for plane in unlabelled):
        unlabelled = [plane for plane in unlabelled if plane.texture > Texture.SMOOTH]
    if len(unlabelled) <= _MAX_MAP_CANDIDATES:
        unlabelled = [
            p for p in unlabelled if not any(_is_map_of(p, other) for other in unlabelled)
        ]
        _validate_distinct_positions(unlabelled)
    return unlabelled


def _is_map_of(plane: Plane, image: Plane) -> bool:
    """Return whether `plane` covers the same pixels as `image` and has a lower `Texture`."""
    return plane.texture < image.texture and _may_coincide(plane, image)


def _may_coincide(plane: Plane, image: Plane) -> bool:
    is_same_position = not plane.grid or bool(image.grid and image.grid.is_aligned(plane.grid))
    return plane.size == image.size and plane.bands in ((), image.bands) and is_same_position


def _validate_distinct_positions(planes: list[Plane]) -> None:
    for index, plane in enumerate(planes):
        if plane.grid and any(_may_coincide(plane, other) for other in planes[:index]):
            raise InputError(
                f"{plane.path} holds several images of one position, so the "
                f"science image is ambiguous: {format_plane_list(planes)}. Select it, as in "
                f"data.science={planes[0].label or planes[0].hdu_index}."
            )


def _drop_maps_of_other_files(
    selected: dict[Path, list[Plane]], uncertain_planes: list[Plane]
) -> None:
    """Drop planes such as `field_xyz.fits` that share a name or position with a likelier image."""
    images = [plane for planes in selected.values() for plane in planes if not plane.is_picture]
    best_texture = max((plane.texture for plane in images), default=Texture.SMOOTH)
    uncertain_planes = [plane for plane in uncertain_planes if plane.texture < best_texture]
    planes_by_key: dict[object, list[Plane]] = {}
    for plane in images if uncertain_planes else ():
        for key in (get_stem(plane.name), _get_position_key(plane)):
            planes_by_key.setdefault(key, []).append(plane)
    for plane in uncertain_planes:
        groups = (
            planes_by_key.get(get_stem(plane.name)[:-1], []),
            planes_by_key[_get_position_key(plane)],
        )
        candidates = [p for group in groups if len(group) <= _MAX_MAP_CANDIDATES for p in group]
        if plane.texture is Texture.NOISY:  # may be raw counts, so require similar names too
            candidates = [p for p in candidates if get_stem(p.name)[:1] == get_stem(plane.name)[:1]]
        if any(other.path != plane.path and _is_map_of(plane, other) for other in candidates):
            selected[plane.path].remove(plane)


def _get_position_key(plane: Plane) -> object:
    return tuple(round(v, 8) for v in plane.grid.centre) if plane.grid else plane.path
