"""The validated settings of the sky data modules. `conf/data/sky.yaml` documents each one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from anomaly.errors import InputError
from anomaly.io.files import PathSpec, to_absolute_path
from anomaly.samples import SHAPES
from anomaly.sky.patches.centres import Box
from anomaly.validation import NonNegativeFloat, NonNegativeInt, validate_arguments, validate_value

MAX_PATCH_COUNT = 20_000_000

Frame = Literal["galactic", "icrs", "ecliptic"]
ZeroHandling = Literal["auto", "missing", "data"]
Stokes = Literal["I", "IQU"]
Interpolation = Literal["nearest", "bilinear"]


@validate_arguments("data")
@dataclass(frozen=True)
class MapSettings:
    """How to read the map files."""

    bands: object  # a list of names, or one name
    column: str | int | None
    frame: Frame | None
    ordering: Literal["ring", "nested"] | None
    zeros: ZeroHandling
    stokes: Stokes
    beams_arcmin: Sequence[float] | float | None
    units: Sequence[str] | str | None
    validate_maps: bool


@validate_arguments("data")
@dataclass(frozen=True)
class ExclusionSettings:
    """Which sky to exclude from both training and detection."""

    galactic_cut_deg: Annotated[float, Field(ge=0, le=89)]
    mask: Path | None
    exclude: Path | None
    exclude_arcmin: Annotated[float, Field(ge=0, le=1800)] | None


@validate_arguments("data")
@dataclass(frozen=True)
class ScanSettings:
    """Where detection samples the sky, and which results it lists."""

    box: Box | None
    stride: Annotated[float, Field(ge=0.02, le=1)]
    random_patches: Annotated[int, Field(ge=0, le=MAX_PATCH_COUNT)]
    seed: NonNegativeInt
    interpolation: Interpolation
    merge_beams: NonNegativeFloat
    shapes: list[str]

    def __post_init__(self) -> None:
        for shape in self.shapes:
            validate_value("data.shapes", shape, Literal[*SHAPES])


def parse_box(box_icrs: Sequence[float] | None, box_galactic: Sequence[float] | None) -> Box | None:
    """Return the box that one of the two settings defines, or None if neither is set."""
    if box_icrs and box_galactic:
        raise InputError("Set data.box_icrs or data.box_galactic, not both.")
    if box_galactic:
        return Box.parse("data.box_galactic", "galactic", box_galactic)
    return Box.parse("data.box_icrs", "icrs", box_icrs) if box_icrs else None


def resolve_file(setting: str, location: PathSpec | None) -> Path | None:
    """Return the absolute path of the existing file `location`, or None if it is not set."""
    if not location:
        return None
    path = to_absolute_path(str(location))
    if not path.is_file():
        raise InputError(f"{setting}: file not found: {location}")
    return path
