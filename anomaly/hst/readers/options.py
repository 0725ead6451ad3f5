"""The settings that control how image files are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, SkipValidation

from anomaly.errors import InputError
from anomaly.hst.readers.bands import normalise_band_name, split_words
from anomaly.hst.readers.discovery import format1_selection
from anomaly.hst.readers.discovery.inventory import (
    ImageFile,
    name_image_files,
)
from anomaly.hst.readers.discovery.multiband import Band
from anomaly.hst.readers.pixels.pixel_types import COUNTS, PixelType
from anomaly.hst.readers.plane_roles import get_default_bad_bits, split_file_name
from anomaly.io.files import PathSpec
from anomaly.validation import (
    validate_arguments,
)

NameSetting = str | int | Sequence[str | int] | None
MAX_BANDS = 64


@dataclass(frozen=True)
class ReaderOptions:
    """The settings that control how mosaics and stamps are read."""

    science: tuple[str, ...] = ()
    bands: tuple[str, ...] = ()
    bad_bits: int | None = None
    clean: bool = True
    emulate_format1: bool = False
    pixel_type: str | None = None  # of numeric arrays; None infers it
    ambiguous_pixel_type: str | None = None  # for values that fit both types; None rejects them
    allow_mixed_types: bool = (
        False  # true for stored runs, which may mix pixel types or flux scales
    )

    @classmethod
    @validate_arguments("data", {"reader": "reader"})
    def from_settings(
        cls,
        science: SkipValidation[NameSetting] = None,
        bands: SkipValidation[NameSetting] = None,
        bad_bits: Annotated[int, Field(ge=0, lt=2**32)] | None = None,
        clean: bool | None = None,
        reader: Annotated[int, Field(ge=1, le=2)] | None = None,
        pixel_type: PixelType | None = None,
    ) -> "ReaderOptions":
        """Validate the data settings and convert them to options.

        Args:
            science: The HDU names, HDU indices or file names of the science images; None infers
                them.
            bands: The filters to use, or the names of a cube's layers; None uses all.
            bad_bits: The bits of a flag plane that mean no data; None follows the archive.
            clean: Whether to remove cosmic rays, fill masked cores, and flag empty and duplicate
                stamps. None is true, except for `reader=1`.
            reader: Set only by the migrations: 1 or 2 for a run stored by release 0.1.0 or 0.2.0.
            pixel_type: The type of numeric arrays; None infers it.

        Raises:
            InputError: If a setting is invalid.
        """
        if pixel_type is None and reader == 1:
            pixel_type = COUNTS
        clean = reader != 1 if clean is None else clean
        names = tuple(map(normalise_band_name, _to_strings(bands)))
        if len(set(names) - {""}) != len(names) or len(names) > MAX_BANDS:
            raise InputError(f"data.bands={bands}: must be at most {MAX_BANDS} distinct names.")
        ambiguous_type = COUNTS if reader == 2 else None
        return cls(
            _to_strings(science),
            names,
            bad_bits,
            clean,
            reader == 1,
            pixel_type,
            ambiguous_type,
            allow_mixed_types=reader is not None,
        )

    def list_image_files(self, paths: list[Path], spec: PathSpec | None) -> list[ImageFile]:
        """Name each of `paths` relative to `spec`, the value of `data.images`."""
        select_files = (
            format1_selection.select_science_files if self.emulate_format1 else name_image_files
        )
        return select_files(paths, spec)

    def get_bad_bits(self, band: Band) -> int:
        """Return the bits of the flags of `band` that mean no data, or 0 if they are unknown."""
        flags = band.exposure.flags
        if flags is None:
            return 0
        words = *split_words(flags.label), *split_file_name(flags.path.name)[::-1]
        candidates = self.bad_bits, flags.bad_bits, get_default_bad_bits(words, band.name)
        return next((bits for bits in candidates if bits is not None), 0)


def _to_strings(setting: NameSetting) -> tuple[str, ...]:
    if setting is None:
        return ()
    return (str(setting),) if isinstance(setting, str | int | float) else tuple(map(str, setting))
