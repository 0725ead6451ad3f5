"""The export stage: cut-outs, a VOTable, DS9 regions and the searched area of a detection."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.config.settings import ExportSettings
from anomaly.errors import InputError
from anomaly.evaluation.references import load_labels
from anomaly.exporters.cutouts import write_cutouts
from anomaly.exporters.regions import write_regions
from anomaly.exporters.votable import write_votable
from anomaly.pipeline.candidates import locate_hits
from anomaly.pipeline.run import Run
from anomaly.stages.finished_run import open_locked_run

log = logging.getLogger(__name__)


def run_export(settings: ExportSettings) -> None:
    """Write the run's `export/` directory, replacing any previous one."""
    with open_locked_run(settings) as (run, output_directory):
        candidates = (
            _select_labelled_outliers(run, settings.labels) if settings.labels else run.candidates
        )
        candidates = _restore_text_columns(run, candidates.head(settings.top or len(candidates)))
        side_deg = settings.side_arcsec and settings.side_arcsec / 3600
        with output_directory.manifest.create_staging_directory() as staging_directory:
            (staging_directory / "export").mkdir()
            _write_files(run, candidates, side_deg, staging_directory / "export")
            output_directory.manifest.publish_files(staging_directory, "export")
    log.info("Exported %d candidates to %s", len(candidates), output_directory.path / "export")


def _write_files(
    run: Run, candidates: pd.DataFrame, side_deg: float | None, directory: Path
) -> None:
    data = run.search.data
    originals = data.originals
    images = originals.iter_images(candidates, side_deg)
    files = write_cutouts(candidates, images, directory / "cutouts", simulated=data.is_simulated)
    # As in the run's own tables, a user's column is renamed if its name is taken.
    table = candidates.rename(columns={"cutout": "cutout_input"})
    table["cutout"] = files.where(files == "", "cutouts/" + files)
    user_columns = {f"{n}_input" if f"{n}_input" in table else n for n in originals.user_columns}
    write_votable(table, data.photometry, user_columns, directory / "candidates.vot")
    radii_deg = originals.compute_radii_deg(candidates)
    if radii_deg is None:
        radii_deg = np.full(len(candidates), data.coverage.match_radius_deg)
    region_table = candidates.drop(columns=list(user_columns & {"image", "x", "y"}))
    write_regions(region_table, radii_deg, data.layout.core_px, directory / "candidates.reg")
    if (area := originals.compute_searched_area()) is not None:
        area.save(directory / "searched_moc.fits")
    else:
        log.info("The data has no sky positions, so there is no WCS and no searched_moc.fits.")


def _restore_text_columns(run: Run, candidates: pd.DataFrame) -> pd.DataFrame:
    """Restore the text columns that the CSV file turned into numbers, such as the band "143"."""
    text_columns = run.scores.iloc[candidates.index].select_dtypes(exclude=["number", "bool"])
    return candidates.astype(dict.fromkeys({"band"} & set(candidates), str)).assign(**text_columns)


def _select_labelled_outliers(run: Run, location: str) -> pd.DataFrame:
    """Return the outliers in the label table at `location`. Unlisted ones rank after the list."""
    labels = load_labels(run.search.data, location)
    rows = labels.rows[labels.is_outlier]
    if not len(rows):
        raise InputError(f"labels={location} has no outlier. Omit it to export the top candidates.")
    listed = run.candidates[run.candidates.index.isin(rows)]
    unlisted = run.scores.iloc[rows].drop(listed.index).sort_values("score", ascending=False)
    unlisted = unlisted.assign(**locate_hits(run.search.data, run.scores)[0].loc[unlisted.index])
    unlisted.insert(0, "rank", len(run.candidates) + 1 + np.arange(len(unlisted)))
    label_columns = labels.table.filter(["class", "note"]).set_axis(labels.rows)
    selected = pd.concat([table for table in (listed, unlisted) if len(table)])
    return selected.join(label_columns.rename(columns={name: f"{name}_label" for name in selected}))
