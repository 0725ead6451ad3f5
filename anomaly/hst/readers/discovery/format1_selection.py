"""The file and plane selection of release 0.1.0, which reproduces the samples of its runs."""

import re
from pathlib import Path

from anomaly.errors import InputError
from anomaly.hst.readers.discovery.exposures import Exposure
from anomaly.hst.readers.discovery.inventory import ImageFile, name_image_files
from anomaly.hst.readers.planes import Plane
from anomaly.hst.readers.raster import PICTURE_SUFFIXES, is_picture
from anomaly.io.files import PathSpec

_NOISE_POWERS = {
    **dict.fromkeys(("wht", "weight", "weights", "ivar", "invvar"), -0.5),
    **dict.fromkeys(("rms", "err", "error", "sigma", "unc", "uncert"), 1.0),
    **dict.fromkeys(("var", "variance", "stat"), 0.5),
}
_MAP_WORDS = (
    *_NOISE_POWERS,
    *("ctx", "con", "dq", "mask", "flag", "flags", "seg", "segm", "segmap", "exp", "psf", "bkg"),
    *("model", "residual", "samp", "time", "wcsdvarr", "d2imarr"),
)
_SCIENCE_ENDING = re.compile(r"([_.-](sci|drz|drc|img|image))+$")
_SUFFIX = re.compile(r"\.(fits?|fts)(\.gz|\.fz)?$")


def select_science_files(paths: list[Path], spec: PathSpec | None) -> list[ImageFile]:
    """Return the files without a map suffix, each with the noise map of matching name."""
    lower_names = {path: path.name.lower() for path in paths}
    supported_paths = [
        p
        for p in paths
        if _SUFFIX.search(lower_names[p]) or lower_names[p].endswith(PICTURE_SUFFIXES)
    ]
    roles = {path: _split_stem_and_map_type(path) for path in supported_paths}
    by_role = {role: path for path, role in roles.items()}
    science = [
        path
        for path, (stem, kind) in roles.items()
        if kind not in _NOISE_POWERS and not (kind and (stem, "") in by_role)
    ]
    if not science:
        raise InputError(
            "data.images has no science image by the rules of release 0.1.0, which made this run. "
            "Restore the original files, or run detection again."
        )
    files = []
    for file in name_image_files(science, spec):
        maps = ((by_role.get((roles[file.path][0], kind)), p) for kind, p in _NOISE_POWERS.items())
        path, power = next((candidate for candidate in maps if candidate[0]), (None, 1.0))
        files.append(file._replace(noise_path=path, noise_power=power))
    return files


def build_exposures(planes: list[Plane]) -> list[Exposure]:
    """Return the exposures of all `SCI` planes, or else of all planes not named as maps."""
    planes = [p._replace(bands=(), encoding=p.encoding._replace(softening=0.0)) for p in planes]
    if any(plane.layer_count not in (1, 3) for plane in planes if plane.extname not in _MAP_WORDS):
        return []
    science = (
        [plane for plane in planes if plane.label == "GALFIT data"]
        or [plane for plane in planes if plane.extname == "sci"]
        or [plane for plane in planes if plane.extname not in _MAP_WORDS]
    )
    for kind, power in _NOISE_POWERS.items():
        maps = [plane for plane in planes if plane.extname == kind]
        if [plane.shape for plane in maps] == [plane.shape for plane in science]:
            return [Exposure(*pair, power) for pair in zip(science, maps, strict=True)]
    return [Exposure(plane) for plane in science]


def _split_stem_and_map_type(path: Path) -> tuple[str, str]:
    """Split `path` into the stem that an image shares with its maps, and the map type or ""."""
    if is_picture(path):
        return str(path), ""
    stem = _SUFFIX.sub("", path.name.lower())
    kind = re.split(r"[_.-]", stem)[-1]
    if kind == stem or kind not in _MAP_WORDS:
        kind = ""
    stem = _SCIENCE_ENDING.sub("", stem[: -len(kind) - 1] if kind else stem)
    return f"{path.parent}/{stem}", kind
