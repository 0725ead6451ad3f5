"""Inference from file names of which files are noise, flag or other maps of which images."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from anomaly.errors import InputError
from anomaly.hst.readers.bands import find_known_band
from anomaly.hst.readers.discovery.inventory import ImageFile
from anomaly.hst.readers.plane_roles import NOISE_POWERS, PlaneRole, infer_role, split_file_name
from anomaly.hst.readers.raster import is_picture

Stem = tuple[str, ...]


class FileRole(NamedTuple):
    """What a file holds, according to its name."""

    role: PlaneRole | None
    partners: tuple[Path, ...] = ()  # the images of which it is a map or a preview


class NoiseMapFiles(NamedTuple):
    """The files of `data.weights` or `data.rms`, with their exponent in `NOISE_POWERS`."""

    setting: str
    paths: list[Path]
    power: float


def get_stem(name: str) -> Stem:
    """Return the words of the path `name`, without those that denote a science image."""
    return tuple(
        word for word in split_file_name(name) if infer_role([word]) is not PlaneRole.SCIENCE
    )


def infer_file_roles(files: Sequence[ImageFile]) -> dict[Path, FileRole]:
    """Return each file's role. A map's name differs from its image's by one word, such as `wht`.

    A map without a band in its name, such as the Legacy Surveys' `maskbits`, applies to every band.
    """
    stems = {file.path: get_stem(file.name) for file in files}
    images: dict[Stem, list[Path]] = {}
    for path, stem in stems.items():
        if not is_picture(path):
            images.setdefault(stem, []).append(path)
    images_without_band: dict[Stem, list[Path]] = {}
    for stem, paths in images.items():
        if (band := find_known_band(stem[::-1])) in stem:
            images_without_band.setdefault(remove_last_occurrence(stem, band), []).extend(paths)

    roles = {}
    for path, stem in stems.items():
        interpretations = list(_iter_interpretations(stem))
        last_word_role = infer_role(split_file_name(path.name)[-1:])
        if is_picture(path) and last_word_role is PlaneRole.SCIENCE:
            interpretations.append((PlaneRole.OTHER, stem))
        for role, image_stem in interpretations:
            if partners := images.get(image_stem) or images_without_band.get(image_stem):
                roles[path] = FileRole(
                    PlaneRole.OTHER if is_picture(path) else role, tuple(partners)
                )
                break
        else:
            name_role = infer_role(split_file_name(path.name))
            roles[path] = FileRole(
                last_word_role if last_word_role is PlaneRole.SCIENCE else name_role
            )
    return roles


def remove_last_occurrence(words: Stem, word: str) -> Stem:
    index = len(words) - 1 - words[::-1].index(word)
    return words[:index] + words[index + 1 :]


def _iter_interpretations(stem: Stem) -> Iterator[tuple[PlaneRole, Stem]]:
    """Yield each possible role of `stem`, with the stem of the image that it would belong to."""
    for word in reversed(stem):
        if role := infer_role([word]):
            yield role, remove_last_occurrence(stem, word)
    if role := infer_role(stem):
        yield role, tuple(word for word in stem if not infer_role([word]))


def assign_noise_maps(files: list[ImageFile], noise_maps: NoiseMapFiles) -> list[ImageFile]:
    """Assign a map to each of `files`: by name if all names match, or else by order."""
    setting, paths, power = noise_maps
    if len(paths) != len(files):
        raise InputError(
            f"{setting} names {len(paths)} maps for {len(files)} images: list one for each."
        )
    if any(is_picture(file.path) for file in files):
        raise InputError(f"{setting} applies to FITS images only. Remove the setting.")
    for path in paths:
        role = infer_role(split_file_name(path.name)[-1:])
        if role in NOISE_POWERS and NOISE_POWERS[role] != power:
            raise InputError(
                f"{setting}: {path} is another kind of map ({role.value}), by its name. "
                "List it in data.images, or rename it."
            )

    def get_base_words(path: Path) -> Stem:
        return tuple(word for word in split_file_name(path.name) if not infer_role([word]))

    maps_by_stem = {get_base_words(path): path for path in paths}
    stems = [get_base_words(file.path) for file in files]
    if sorted(maps_by_stem) == sorted(stems):
        paths = [maps_by_stem[stem] for stem in stems]
    pairs = zip(files, paths, strict=True)
    return [file._replace(noise_path=path, noise_power=power) for file, path in pairs]
