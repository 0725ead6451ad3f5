"""Export of candidates as DS9 circle regions."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from astropy import units
from astropy.coordinates import SkyCoord
from regions import CirclePixelRegion, CircleSkyRegion, PixCoord, Regions

from anomaly.exporters.cutouts import get_display_name
from anomaly.io.files import escape_undecodable

# DS9 would parse these as the end of a label or file, a new property or a Tcl command.
_DS9_SYNTAX = re.compile(r"""[{}\[\]$\\"';#=|\s\x00-\x1f\x7f-\x9f\ufffe\uffff]+""")


def write_regions(
    candidates: pd.DataFrame, radii_deg: np.ndarray, radius_px: float, path: Path
) -> None:
    """Write a circle for each candidate. No file is written if none can be located.

    Args:
        candidates: The table to export.
        radii_deg: The radius of each candidate that has a sky position.
        radius_px: The radius of the others. They are written only if all lie on one image.
        path: The output file.
    """
    on_one_image = {"image", "x", "y"} <= set(candidates) and candidates["image"].nunique() == 1
    circles = []
    for record, radius_deg in zip(candidates.to_dict("records"), radii_deg, strict=True):
        label = _DS9_SYNTAX.sub(" ", escape_undecodable(get_display_name(record))).strip()
        meta = {"text": f"{record['rank']}: {label}"}
        if np.isfinite(record["ra"]):
            centre = SkyCoord(record["ra"], record["dec"], unit="deg")
            circles.append(CircleSkyRegion(centre, radius_deg * units.deg, meta))
        elif on_one_image:
            circles.append(CirclePixelRegion(PixCoord(record["x"], record["y"]), radius_px, meta))
    if circles:
        path.write_text(Regions(circles).serialize(format="ds9"), encoding="utf-8")
