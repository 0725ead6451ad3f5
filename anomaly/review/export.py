"""The downloadable table of interesting objects, and the notice of any text that it escapes."""

import tempfile
from pathlib import Path

import pandas as pd

from anomaly.io.tables import write_csv, write_fits
from anomaly.io.tables.fits import NOT_KEPT_BY_FITS
from anomaly.io.tables.text import escape_cell

CSV_NOTICE = (
    "Some text in the CSV has an apostrophe added before it, such as text that starts with "
    "=, +, - or @, so that a spreadsheet cannot run it as a formula."
)
FITS_NOTICE = (
    "FITS holds only printable ASCII, so some text is percent-encoded, as in a URL. "
    "The CSV export is UTF-8."
)


def serialize_table(table: pd.DataFrame, file_format: str) -> tuple[bytes, str | None]:
    """Serialise `table` as "csv" or "fits".

    Returns:
        The file's content, and a notice for the user if any text in it differs from `table`.
    """
    cells = table.select_dtypes(exclude=["number", "bool"]).to_numpy(object).ravel()
    texts = [value for value in (*table.columns, *cells) if isinstance(value, str)]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "accepted")
        if file_format == "csv":
            notice = CSV_NOTICE if any(escape_cell(text) != text for text in texts) else None
            write_csv(table, path)
        else:
            notice = FITS_NOTICE if any(map(NOT_KEPT_BY_FITS.search, texts)) else None
            write_fits(table, path, {"COMMENT": notice} if notice else None)
        return path.read_bytes(), notice
