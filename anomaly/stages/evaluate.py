"""The evaluation stage: metrics, studies and the report of a finished detection."""

import logging
from collections.abc import Sequence

from anomaly.config.settings import EvaluateSettings
from anomaly.evaluation.evaluation import Evaluation
from anomaly.io.files import escape_undecodable
from anomaly.io.tables import write_csv
from anomaly.pipeline.run import Run
from anomaly.stages.finished_run import open_locked_run
from anomaly.storage.output_directory import OutputDirectory
from anomaly.training.tracking import Tracker

log = logging.getLogger(__name__)

_DEFAULT_GALLERY_SIZE = 1100  # the length of the Hubble paper's list
_THUMBNAIL_COUNT = 100


def run_evaluation(settings: EvaluateSettings, tracker: Tracker) -> dict[str, float]:
    """Write `metrics.json` with every study, and the report. Return the headline metrics."""
    with open_locked_run(settings) as (run, output_directory):
        provided = {key: value for key, value in settings.to_dict().items() if value is not None}
        tracker.start_run(
            run.settings.to_dict() | provided | {"trainer": run.settings.trainer.to_dict()}
        )
        references = settings.mask, settings.catalogue, settings.labels
        evaluation = Evaluation.from_run(run, *references, settings.p, settings.radius_arcsec)
        for line in evaluation.format_summary_lines():
            log.info("%s", line)
        _write_studies(
            evaluation,
            output_directory,
            gallery=settings.gallery if settings.report else 0,
            column=None if settings.column is None else str(settings.column),
            strengths=settings.strengths if settings.completeness else [],
            repeats=settings.repeats,
        )
        track_results(tracker, run, evaluation.headline_metrics)
    print(
        escape_undecodable(
            str(output_directory.path / ("report.html" if settings.report else "metrics.json"))
        )
    )
    return evaluation.headline_metrics


def evaluate_run(run: Run, output_directory: OutputDirectory, *, report: bool) -> dict[str, float]:
    """Evaluate a detection against its references, and return the headline metrics.

    Args:
        run: The finished detection.
        output_directory: The run's directory, whose lock the caller holds.
        report: Whether to write the studies and the report. Otherwise only the run's detector
            is evaluated, which takes milliseconds.
    """
    evaluation = Evaluation.from_run(run, None, None, None)
    if report:
        _write_studies(evaluation, output_directory, _DEFAULT_GALLERY_SIZE)
        log.info("The report: %s", run.directory / "report.html")
    else:
        with output_directory.manifest.create_staging_directory() as staging_directory:
            evaluation.write_results(staging_directory, {})
            output_directory.manifest.publish_files(staging_directory, "evaluation")
    return evaluation.headline_metrics


def track_results(tracker: Tracker, run: Run, metrics: dict[str, float]) -> None:
    """Log `metrics`, and for W&B the best candidates with thumbnails and the run's files."""
    if tracker.uses_wandb:
        from anomaly.report.sample_views import build_input_panels

        top_candidates = run.candidates.head(_THUMBNAIL_COUNT)
        thumbnails = [
            panel.render_image()
            for panel in build_input_panels(run.search.data, top_candidates.index.to_numpy())
        ]
        tracker.log_table("candidates", top_candidates, thumbnails)
    tracker.log(metrics)
    files = (run.directory / name for name in ("candidates.csv", "metrics.json", "report.html"))
    tracker.finish_run(metrics, "catalogue", *files)


def _write_studies(
    evaluation: Evaluation,
    output_directory: OutputDirectory,
    gallery: int,
    column: str | None = None,
    strengths: Sequence[float] = (),
    repeats: int | None = None,
) -> None:
    """Replace all the files of any previous evaluation. `gallery=0` omits the report."""
    # Imported here to save each job of a sweep a second.
    from anomaly.evaluation.studies.suite import Studies

    is_requested = {
        "metrics.json": True,
        "report.html": gallery,
        "matches.csv": evaluation.catalogue,
    }
    output_directory.validate_available(
        [], [name for name in is_requested if is_requested[name]], overwrite=False
    )
    studies = Studies.from_evaluation(evaluation, column, strengths, repeats)
    with output_directory.manifest.create_staging_directory() as staging_directory:
        evaluation.write_results(staging_directory, studies.summary)
        if studies.recoveries is not None:
            write_csv(studies.recoveries, staging_directory / "completeness.csv")
        if gallery:
            from anomaly.report.page import write_report

            write_report(evaluation, studies, gallery, staging_directory)
        output_directory.manifest.publish_files(staging_directory, "evaluation")
