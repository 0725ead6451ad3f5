"""Display options that a data module passes to reports and the review page."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Presentation:
    """Specifies how samples are plotted and named."""

    noun: str  # the word for one sample: "patch" or "galaxy"
    colormap: str
    pixel_deg: float | None  # None without a WCS
    frame: str  # coordinate frame of image axes and maps: "galactic" or "icrs"
    links: tuple[str, ...]  # external services, from "simbad", "aladin", "sdss" and "panstarrs"
    classes: tuple[str, ...] = ()  # class labels that a reviewer can give an interesting sample
    as_map: bool = False  # plot scores as a filled map instead of a marker for each sample
    is_colour: bool = False  # the bands run from blue to red, and form one colour composite
    show_all_bands: bool = False  # show each input band beside a candidate's main image
