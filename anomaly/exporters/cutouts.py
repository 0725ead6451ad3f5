"""A FITS file for each candidate, with an HDU for each of its images."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from astropy.io import fits

from anomaly.data.originals import OriginalImage
from anomaly.progress import track_progress

_MAX_STEM_LENGTH = 80


def write_cutouts(
    candidates: pd.DataFrame,
    images: Iterable[tuple[int, OriginalImage]],
    directory: Path,
    *,
    simulated: bool,
) -> pd.Series:
    """Write a FITS file for each candidate.

    Args:
        candidates: The table to export, indexed by sample row.
        images: (row, image) pairs. Each image becomes one HDU.
        directory: The output directory, which is created if needed.
        simulated: Whether to state in each header that the data is simulated.

    Returns:
        Each candidate's file name, or "" if it has no image.
    """
    records, names = candidates.to_dict("index"), pd.Series("", candidates.index, str)
    digits = max(4, len(str(candidates["rank"].max())))
    for row, image in track_progress(images, "Cut-outs", unit="image"):
        record = records[row]
        names[row] = f"{record['rank']:0{digits}}_{_to_file_stem(get_display_name(record))}.fits"
        directory.mkdir(exist_ok=True)
        is_float16 = image.pixels.dtype.char == "e"  # FITS has no 16-bit floats
        pixels = image.pixels.astype(np.float32) if is_float16 else image.pixels
        header = _build_header(record, image)
        if simulated:
            header.add_comment("Simulated data: nothing like it lies at this position.")
        fits.append(directory / names[row], pixels, header, verify=False)
    return names


def get_display_name(record: Mapping[str, object]) -> str:
    """Return a candidate's `name` if it has one, else its `id`."""
    name = record.get("name")
    return name if isinstance(name, str) and name else str(record["id"])


def _to_file_stem(label: str) -> str:
    stem = re.sub(r"\.(fits?|fz|gz|png|jpe?g|tiff?)\b", "", label, flags=re.IGNORECASE)
    return re.sub(r"[^\w.+-]+", "_", stem, flags=re.ASCII).strip("_")[-_MAX_STEM_LENGTH:]


def _build_header(record: Mapping[str, object], image: OriginalImage) -> fits.Header:
    header = image.wcs.to_header(relax=True) if image.wcs else fits.Header()
    keywords = {"EXTNAME": image.name.upper(), **image.keywords, "OBJECT": get_display_name(record)}
    keywords |= {"RA_OBJ": record["ra"], "DEC_OBJ": record["dec"]}
    keywords |= {"SAMPLEID": str(record["id"]), "RANK": record["rank"], "SCORE": record["score"]}
    for name, value in keywords.items():
        key = name if len(name) <= 8 and "." not in name else f"HIERARCH {name}"
        if isinstance(value, str):  # a header holds printable ASCII only
            header[key] = value.encode("unicode_escape").decode()
        elif pd.notna(value):
            header[key] = value
    return header
