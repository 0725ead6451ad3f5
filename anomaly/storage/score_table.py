"""A run's score table, and its list of skipped inputs."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from anomaly.io.files import write_text
from anomaly.io.tables import read_fits, write_fits

PARQUET_MIN_ROWS = 100_000


def write_scores(scores: pd.DataFrame, directory: Path, header: Mapping[str, object]) -> None:
    """Write `scores.fits`, and for a large run the same table as `scores.parquet`.

    Args:
        scores: A row for each sample. Parquet is written from `PARQUET_MIN_ROWS` rows upwards.
        directory: The existing output directory.
        header: FITS header keywords, which are also stored in the Parquet metadata.
    """
    write_fits(scores, directory / "scores.fits", header)
    if len(scores) >= PARQUET_MIN_ROWS:
        text_columns = scores.select_dtypes(exclude=["number", "bool"])
        table = scores.assign(
            **{n: text_columns[n].astype("string").fillna("").astype(str) for n in text_columns}
        )
        table.attrs = {"header": dict(header)}
        table.to_parquet(
            directory / "scores.parquet",
            index=False,
            row_group_size=PARQUET_MIN_ROWS,
            use_dictionary=list(text_columns),
        )


def read_scores(directory: Path) -> pd.DataFrame:
    """Return the score table in `directory`, from the faster Parquet file if there is one."""
    parquet_path = directory / "scores.parquet"
    return (
        pd.read_parquet(parquet_path)
        if parquet_path.exists()
        else read_fits(directory / "scores.fits")
    )


def write_skipped_inputs(messages: list[str], directory: Path) -> None:
    """Write `skipped.txt` with a line for each of `messages`, if there are any.

    Args:
        messages: A description of each skipped input, without a line break.
        directory: The existing output directory.
    """
    if messages:
        write_text(directory / "skipped.txt", "".join(f"{line}\n" for line in messages))
