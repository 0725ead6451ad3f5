"""Export of candidates as a VOTable, with a unit and a UCD for each known column."""

import re
import warnings
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from astropy.io.votable import from_table
from astropy.io.votable.exceptions import W03, W50
from astropy.io.votable.tree import CooSys
from astropy.table import Table

from anomaly.data import Photometry
from anomaly.io.files import escape_control_characters
from anomaly.models.morphology.measures import PECULIARITIES


class ColumnMetadata(NamedTuple):
    """A column's Unified Content Descriptor, description and unit."""

    ucd: str
    description: str
    unit: str = ""


# Keyed by a regular expression for the column name. The user's columns get no metadata.
COLUMN_METADATA = {
    "rank": ColumnMetadata("meta.record", "Rank in the list, from 1"),
    "id": ColumnMetadata("meta.id;meta.main", "The sample's id in the run"),
    "name": ColumnMetadata("meta.id", "Name"),
    "ra": ColumnMetadata("pos.eq.ra;meta.main", "Right ascension, ICRS", "deg"),
    "dec": ColumnMetadata("pos.eq.dec;meta.main", "Declination, ICRS", "deg"),
    "glon": ColumnMetadata("pos.galactic.lon", "Galactic longitude", "deg"),
    "glat": ColumnMetadata("pos.galactic.lat", "Galactic latitude", "deg"),
    "score|detector_score": ColumnMetadata("stat.value", "Higher is more anomalous"),
    "score_.+": ColumnMetadata("stat.value", "Higher is more of this kind"),
    "flagged": ColumnMetadata("meta.code", "Whether the score passes the detector's threshold"),
    "artefact": ColumnMetadata("meta.code.qual", "Why this is probably not a real object"),
    "false_alarms": ColumnMetadata(
        "stat.value", "Candidates this strong in a sky without anomalies"
    ),
    "p_value": ColumnMetadata(
        "stat.probability", "Chance of any candidate this strong in a null sky"
    ),
    "snr|significance|.+_sigma": ColumnMetadata("stat.snr", "In units of the background's scatter"),
    "shape|kind|reason": ColumnMetadata("src.morph.type", "What stands out"),
    "sign": ColumnMetadata("meta.code", "Hot, cold, polarised or mixed"),
    "band": ColumnMetadata("instr.bandpass", "The band in which it is clearest"),
    "scale_deg": ColumnMetadata("phys.angSize", "FWHM, length or diameter", "deg"),
    "flux_err_.+": ColumnMetadata(
        "stat.error;phot.flux.density", "Error of the flux density", "Jy"
    ),
    "flux_.+": ColumnMetadata("phot.flux.density", "Flux density", "Jy"),
    "amplitude_.+": ColumnMetadata("phot.flux.density.sb", "Height above the background"),
    "flux": ColumnMetadata("phot.count", "Summed flux, for comparing sources of one image only"),
    "image": ColumnMetadata("meta.id;meta.file", "The mosaic on which it was found"),
    "x|peak_x": ColumnMetadata("pos.cartesian.x;instr.pixel", "Column, from 0", "pix"),
    "y|peak_y": ColumnMetadata("pos.cartesian.y;instr.pixel", "Row, from 0", "pix"),
    "size_px|scale_px": ColumnMetadata("phys.size;instr.pixel", "Size", "pix"),
    "status": ColumnMetadata(
        "meta.code.status", "Known if the given catalogue has it, and else new"
    ),
    "match": ColumnMetadata("meta.id.cross", "Its name in the given catalogue"),
    "neighbors": ColumnMetadata("meta.id.assoc", "Ids of the samples that are most like it"),
    "|".join(PECULIARITIES): ColumnMetadata("src.morph.param", "A measure of the galaxy's shape"),
    "chance_pair": ColumnMetadata("stat.probability", "Chance that its neighbour is unrelated"),
    "evidence_.+": ColumnMetadata("stat.value", "The encoder's evidence for this kind"),
    "neighbor_distance|colour_oddity": ColumnMetadata(
        "stat.value", "Distance from the other samples"
    ),
    "cutout": ColumnMetadata("meta.ref;meta.fits", "Its cut-out, relative to this table"),
}


def write_votable(
    candidates: pd.DataFrame, photometry: Photometry, user_columns: set[str], path: Path
) -> None:
    """Write `candidates` to `path`, with control characters escaped.

    Args:
        candidates: The rows to write.
        photometry: The source of each band's unit.
        user_columns: The columns that get no UCD or unit, whatever their names.
        path: The output file.
    """
    text_columns = [
        name for name in candidates if not pd.api.types.is_numeric_dtype(candidates[name])
    ]
    escaped = candidates.assign(**{name: _escape_cells(candidates[name]) for name in text_columns})
    table = Table.from_pandas(escaped.rename(columns=escape_control_characters))
    units_by_band = photometry.band_units
    for name, column in zip(candidates, table.itercols(), strict=True):
        metadata = next(
            (m for pattern, m in COLUMN_METADATA.items() if re.fullmatch(pattern, name)), None
        )
        if metadata is None or name in user_columns:
            continue
        column.meta["ucd"], column.description = metadata.ucd, metadata.description
        column.unit = metadata.unit or None
        if name.startswith("amplitude_") and (
            band_unit := units_by_band.get(name.partition("_")[2])
        ):
            column.description += f", in {escape_control_characters(band_unit)}"
            column.unit = photometry.to_standard_unit(band_unit)
    with warnings.catch_warnings():
        for category in W03, W50:  # not an XML id; not a VOUnit
            warnings.simplefilter("ignore", category)
        document = from_table(table)
        document.resources[0].coordinate_systems.append(CooSys(ID="ICRS", system="ICRS"))
        for name in "ra", "dec":
            document.get_first_table().get_field_by_id_or_name(name).ref = "ICRS"
        document.to_xml(str(path))


def _escape_cells(column: pd.Series) -> pd.Series:
    cells = column.to_numpy(object, na_value="")
    return pd.Series([escape_control_characters(str(cell)) for cell in cells], column.index, str)
