"""Classification of numeric arrays as linear counts or as 8-bit pictures cast to another type.

The decision uses every image of a data set, so it does not depend on their order.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Final, Literal, NamedTuple

import numpy as np

from anomaly.errors import InputError
from anomaly.io.parallel_cache import CacheEntry

PixelType = Literal["pictures", "counts"]
PICTURES: Final = "pictures"
COUNTS: Final = "counts"
_MAX_LEVEL, _MAX_16_BIT_LEVEL = 255, 65535
# Fractions of white. A set of pictures reaches the first, and any picture exceeds the second.
_NEARLY_WHITE, _DARK = 0.98, 0.25
_MIN_MEAN_PEAK = 0.5  # of resampled pictures; counts that were divided by one maximum stay lower
_NORMALISED_MEAN_PEAK = 0.9999  # images that were each divided by their peak may be either type
_LEVEL_TOLERANCE = 0.07  # float16 rounds an 8-bit level by up to 0.063


class AmbiguousPixelTypeError(InputError):
    """The values do not determine `data.pixel_type`."""


class ValueSummary(NamedTuple):
    """Statistics of the finite pixels of a group of images. Constant images are ignored."""

    image_count: int = 0
    maximum: float = 0.0
    peak_sum: float = 0.0  # of each image's maximum
    is_integer: bool = True
    is_byte_fraction: bool = True  # all values are multiples of 1/255
    is_in_range: bool = True  # all values are in [0, 255]; if not, the scan may have ended early
    is_standardised: bool = False  # 256 equally spaced levels, shifted out of that range

    @property
    def white_level(self) -> int:
        """The value of white if these are pictures."""
        if self.maximum > 2 * _MAX_LEVEL:
            return _MAX_16_BIT_LEVEL
        return 1 if self.maximum < 2 and not self.is_integer else _MAX_LEVEL

    @property
    def is_quantised(self) -> bool:
        return self.is_integer or (self.white_level == 1 and self.is_byte_fraction)


def summarise_values(images: Iterable[np.ndarray], *, allow_resampled: bool) -> ValueSummary:
    """Scan images until their values rule out pictures.

    Args:
        images: Arrays of shape (bands, height, width).
        allow_resampled: Whether values between the 8-bit levels may be pictures.
    """
    summary, levels = ValueSummary(), np.empty(0)
    for image in images:
        values = image[np.isfinite(image)].astype(float)
        if not values.size or (minimum := values.min()) == (peak := float(values.max())):
            continue
        if image.dtype == np.uint8 and allow_resampled and peak >= _DARK * _MAX_LEVEL:
            return ValueSummary(1, _MAX_LEVEL, _MAX_LEVEL)
        summary = ValueSummary(
            summary.image_count + 1,
            max(summary.maximum, peak),
            summary.peak_sum + peak,
            summary.is_integer and bool((values == np.rint(values)).all()),
            summary.is_byte_fraction and peak <= 1 and _is_nearly_integer(values * _MAX_LEVEL),
            summary.is_in_range and bool(minimum >= 0) and peak <= _MAX_LEVEL,
        )
        if not (allow_resampled or summary.is_quantised):
            return summary._replace(is_in_range=False)
        if not summary.is_in_range:
            levels = np.union1d(levels, image[0][np.isfinite(image[0])])
            if summary.is_integer or len(levels) > _MAX_LEVEL + 1:
                return summary
    if len(levels) <= _DARK * _MAX_LEVEL:
        return summary
    scaled_levels = (levels - levels[0]) * (_MAX_LEVEL / np.ptp(levels))
    return summary._replace(is_standardised=_is_nearly_integer(scaled_levels))


def make_summary_entry(key: str, summarise: Callable[[], ValueSummary]) -> CacheEntry:
    """Return a cache entry that holds the result of `summarise`, for `load_summary`."""
    return CacheEntry(
        "values", key, lambda path: _get_path(path).write_text(json.dumps(summarise()))
    )


def load_summary(directory: Path) -> ValueSummary:
    return ValueSummary(*json.loads(_get_path(directory).read_text()))


def choose_white_levels(
    summaries: Sequence[ValueSummary], pixel_type: str | None, ambiguous_type: str | None = None
) -> list[int | None]:
    """Return the value of white for each group of images that is pictures, and None for counts.

    Args:
        summaries: One for each group of a data set.
        pixel_type: The setting `data.pixel_type`; None infers it.
        ambiguous_type: The type of values that fit both; None raises an error.

    Raises:
        AmbiguousPixelTypeError: If the values fit both types.
    """
    if pixel_type == COUNTS:
        return [None] * len(summaries)
    if not ambiguous_type and any(summary.is_standardised for summary in summaries):
        raise AmbiguousPixelTypeError(
            "data.images has 256 equally spaced values and some are negative, as in 8-bit pictures "
            "that were normalised for a network. Convert them back to the range 0 to 1, or set "
            f"data.pixel_type={COUNTS} if they are linear."
        )
    if pixel_type == PICTURES:
        return [summary.white_level for summary in summaries]
    if not all(summary.is_in_range for summary in summaries):
        is_pictures = (
            summary.is_in_range and _infer_type([summary]) == PICTURES for summary in summaries
        )
        return [
            summary.white_level if flag else None
            for summary, flag in zip(summaries, is_pictures, strict=True)
        ]
    if inferred_type := _infer_type(summaries) or ambiguous_type:
        return choose_white_levels(summaries, inferred_type)
    maximum = max(summary.maximum for summary in summaries)
    raise AmbiguousPixelTypeError(
        f"data.images has values from 0 to {maximum:.3g}, which may "
        f"be 8-bit pictures or linear counts. Set data.pixel_type={PICTURES} if they are already "
        f"stretched for display, or else data.pixel_type={COUNTS}."
    )


def validate_single_pixel_type(picture_names: Sequence[str], counts_names: Sequence[str]) -> None:
    """Reject a data set with both types: their stretches differ, so the rarer type ranks first.

    Raises:
        InputError: If both lists of file names are non-empty.
    """
    if picture_names and counts_names:
        raise InputError(
            f"data.images mixes stretched pictures ({picture_names[0]}) with linear counts "
            f"({counts_names[0]}), whose scores are not comparable. Search each type separately, "
            "or set data.pixel_type if a FITS, TIFF or array file was misclassified."
        )


def _infer_type(summaries: Sequence[ValueSummary]) -> str | None:
    """Return the type of images whose values are all in [0, 255], or None if it is ambiguous."""
    image_count = sum(summary.image_count for summary in summaries)
    if not image_count:
        return COUNTS
    maximum = max(summary.maximum / summary.white_level for summary in summaries)
    if all(summary.is_quantised for summary in summaries):
        if maximum < _DARK:
            return COUNTS
        return (
            PICTURES
            if maximum >= _NEARLY_WHITE or all(summary.white_level == 1 for summary in summaries)
            else None
        )
    mean_peak = sum(summary.peak_sum / summary.white_level for summary in summaries) / image_count
    if _NEARLY_WHITE <= maximum <= 1 and _MIN_MEAN_PEAK <= mean_peak < _NORMALISED_MEAN_PEAK:
        return PICTURES
    is_unit_range = all(summary.maximum <= 1 for summary in summaries)
    return (
        None if mean_peak >= _DARK and (is_unit_range or _NEARLY_WHITE <= maximum <= 1) else COUNTS
    )


def _is_nearly_integer(values: np.ndarray) -> bool:
    return bool(np.abs(values - np.rint(values)).max() <= _LEVEL_TOLERANCE)


def _get_path(directory: Path) -> Path:
    return directory / "summary.json"
