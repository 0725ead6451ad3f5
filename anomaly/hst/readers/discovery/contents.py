"""Discovery of the multi-band images in the input files, with a log of each plane's use."""

import logging
from pathlib import Path
from typing import NamedTuple

from anomaly.errors import InputError
from anomaly.hst.readers import size_limits
from anomaly.hst.readers.bands import sort_by_wavelength
from anomaly.hst.readers.discovery import format1_selection
from anomaly.hst.readers.discovery.exposures import Exposure, attach_noise_file, build_exposures
from anomaly.hst.readers.discovery.file_roles import (
    FileRole,
    NoiseMapFiles,
    assign_noise_maps,
    infer_file_roles,
)
from anomaly.hst.readers.discovery.inventory import (
    ImageFile,
    Inventory,
    read_inventory,
)
from anomaly.hst.readers.discovery.multiband import Band, MultibandImage, group_bands
from anomaly.hst.readers.discovery.science_planes import format_plane_list, select_science_planes
from anomaly.hst.readers.options import MAX_BANDS, ReaderOptions
from anomaly.hst.readers.plane_roles import NOISE_POWERS, PlaneRole
from anomaly.hst.readers.planes import Plane, Texture
from anomaly.io.cache import Cache
from anomaly.io.files import escape_undecodable

log = logging.getLogger(__name__)


class DiscoveredImages(NamedTuple):
    """The result of `discover_images`."""

    multiband_images: list[MultibandImage]
    stacks: list[Exposure]  # FITS planes that hold many stamps
    skipped: list[str]  # an error message for each unusable file


def discover_images(
    files: list[ImageFile],
    reader_options: ReaderOptions,
    cache: Cache,
    *,
    is_stamps: bool,
    noise_maps: NoiseMapFiles | None = None,
) -> DiscoveredImages:
    """Select the science images in `files`, and group them with their maps and bands.

    Args:
        files: The input files. Damaged ones are skipped.
        reader_options: The user's choice of planes, bands and flag bits.
        cache: Holds the parsed headers.
        is_stamps: Whether the files are stamps rather than mosaics.
        noise_maps: The files of `data.weights` or `data.rms`.

    Raises:
        InputError: If there is no science image, it is ambiguous, or a map does not fit it.
    """
    limit = size_limits.STAMP if is_stamps else size_limits.MOSAIC
    inventory = read_inventory(files, limit, cache)
    skipped = list(inventory.unreadable.values())
    damaged = [file for file in files if file.path in inventory.unreadable]
    paths_with_damaged_maps = set()
    if damaged and not is_stamps:  # without its noise or its flags, a mosaic gives false sources
        roles = infer_file_roles(files)
        maps = [
            roles[file.path] for file in damaged if roles[file.path].role is not PlaneRole.OTHER
        ]
        paths_with_damaged_maps = {path for map_role in maps for path in map_role.partners}
        skipped += [
            f"{escape_undecodable(str(path))} has a damaged map."
            for path in sorted(paths_with_damaged_maps)
        ]
    readable_files = [file for file in files if file.path in inventory.planes]
    exposures_by_path, unpaired_maps = _find_exposures(readable_files, inventory, reader_options)
    files = [file for file in files if exposures_by_path.get(file.path, True)]
    if noise_maps and files:
        files = assign_noise_maps(files, noise_maps)
        map_planes, unreadable = read_inventory(files, limit, cache)
        inventory = Inventory(inventory.planes | map_planes, unreadable)
    files = [
        file
        for file in files
        if file.path in exposures_by_path and file.path not in paths_with_damaged_maps
    ]
    exposures = []
    for file in files:
        try:
            exposures += _attach_known_noise_map(exposures_by_path[file.path], file, inventory)
        except InputError as error:
            if not is_stamps and file.noise_path not in inventory.unreadable:
                raise
            skipped.append(str(error))

    stacks = [
        exposure
        for exposure in exposures
        if exposure.science.is_stack and not _has_named_layers(exposure, reader_options)
    ]
    for plane in (exposure.science for exposure in exposures):
        if (plane.is_stack and stacks and not is_stamps) or len(plane.bands) > MAX_BANDS:
            raise InputError(
                f"{plane.path} holds a cube of shape {plane.shape}, too deep to be the bands of "
                "one field. Name its layers in data.bands, or use data=cutouts for stamps."
            )
    stacked = set(stacks)
    unstacked = [exposure for exposure in exposures if exposure not in stacked]
    group_by_filter = not reader_options.emulate_format1
    multiband_images = (
        group_bands(
            unstacked, reader_options.bands, is_stamps=is_stamps, group_by_filter=group_by_filter
        )
        if unstacked
        else []
    )
    planes = [plane for planes in inventory.planes.values() for plane in planes]
    if planes and not exposures and not skipped:
        raise InputError(
            f"data.images: {format_plane_list(planes)} is a weight, mask or other map, by its "
            "name or pixels. "
            f"Add the science image, or select it, as in data.science={planes[0].path.name}."
        )
    _log_plane_uses(
        [band for multiband_image in multiband_images for band in multiband_image.bands],
        stacks,
        planes,
        unpaired_maps,
        reader_options,
    )
    return DiscoveredImages(multiband_images, stacks, list(dict.fromkeys(skipped)))


def _has_named_layers(exposure: Exposure, reader_options: ReaderOptions) -> bool:
    return len(exposure.science.shape) == 3 and exposure.science.layer_count == len(
        reader_options.bands
    )


def _find_exposures(
    files: list[ImageFile], inventory: Inventory, reader_options: ReaderOptions
) -> tuple[dict[Path, list[Exposure]], set[Path]]:
    """Return each file's exposures, and the maps that belong to no image."""
    planes = inventory.planes
    if reader_options.emulate_format1:
        return {
            file.path: format1_selection.build_exposures(planes[file.path]) for file in files
        }, set()
    roles = infer_file_roles(files)
    for path, (role, _) in roles.items():
        if role in NOISE_POWERS and all(plane.texture is Texture.SIGNED for plane in planes[path]):
            roles[path] = FileRole(role)  # a noise map has no negative values
    exposures = build_exposures(
        select_science_planes(planes, roles, reader_options.science), planes, roles
    )
    return exposures, {
        path for path, role in roles.items() if not (exposures[path] or role.partners)
    }


def _attach_known_noise_map(
    exposures: list[Exposure], file: ImageFile, inventory: Inventory
) -> list[Exposure]:
    if file.noise_path is None:
        return exposures
    if file.noise_path in inventory.unreadable:
        raise InputError(inventory.unreadable[file.noise_path])
    return attach_noise_file(exposures, file, inventory.planes[file.noise_path])


def _log_plane_uses(
    bands: list[Band],
    stacks: list[Exposure],
    planes: list[Plane],
    unpaired_maps: set[Path],
    reader_options: ReaderOptions,
) -> None:
    noise_names = {power: role.value for role, power in NOISE_POWERS.items()}
    uses: dict[tuple[Path, int], str] = {}
    for band in bands + [Band("", stack) for stack in stacks]:
        science, noise, power, flags = band.exposure
        uses[science.path, science.hdu_index] = "Science"
        if noise:
            uses[noise.path, noise.hdu_index] = f"Noise, as {noise_names[power]}"
        if flags and reader_options.get_bad_bits(band):
            uses[flags.path, flags.hdu_index] = "Bad-pixel flags"
        elif flags:
            uses.setdefault((flags.path, flags.hdu_index), "Flags not applied (see data.bad_bits)")
    groups: dict[str, list[Plane]] = {}
    for plane in planes:
        use = uses.get((plane.path, plane.hdu_index), "Not searched (see data.science)")
        groups.setdefault(use, []).append(plane)
    for use, group in groups.items():
        log.info("%s: %s.", use, format_plane_list(group, 4))
    if unpaired_planes := [plane for plane in planes if plane.path in unpaired_maps]:
        log.warning(
            "Skipped as maps, by their names or pixels, although no image has a matching name: %s. "
            "If they are science images, name them in data.science.",
            format_plane_list(unpaired_planes),
        )
    if len(names := sort_by_wavelength(band.name for band in bands if band.name)) > 1:
        log.info("Bands: %s.", ", ".join(names))
