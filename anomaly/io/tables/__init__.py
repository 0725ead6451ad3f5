"""Reading and writing of catalogues, labels and other tables."""

from anomaly.io.tables.coordinates import has_positions, parse_positions
from anomaly.io.tables.fits import read_fits, write_fits
from anomaly.io.tables.formats import read_table
from anomaly.io.tables.labels import read_labels
from anomaly.io.tables.rows import take_rows
from anomaly.io.tables.sample_names import SampleNameIndex
from anomaly.io.tables.text import write_csv

__all__ = [
    "SampleNameIndex",
    "has_positions",
    "parse_positions",
    "read_fits",
    "read_labels",
    "read_table",
    "take_rows",
    "write_csv",
    "write_fits",
]
