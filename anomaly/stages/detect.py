"""The detection stage: score the samples and write the candidates."""

import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from lightning import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import distributed

from anomaly.config.build import compute_plugin_code_digest
from anomaly.config.nodes import ConfigNode
from anomaly.config.request import Request
from anomaly.config.resolve import resolve_detection
from anomaly.config.settings import DetectSettings, validate_settings
from anomaly.data import ReferenceFiles
from anomaly.distributed.launcher import TIMEOUT, is_rank_zero
from anomaly.errors import InputError
from anomaly.evaluation.references import load_catalogue, validate_references
from anomaly.io.cache import compute_digest
from anomaly.io.tables import write_csv
from anomaly.parallel import get_rank_info
from anomaly.pipeline.assembly import SearchFactory, assemble_search
from anomaly.pipeline.compatibility import validate_domains, validate_training_finished
from anomaly.pipeline.run import (
    CANDIDATES_COPY_FILE,
    Run,
    compute_pixel_probe,
    find_reference_checkpoint,
    load_reference_data,
    open_ranker_run,
)
from anomaly.pipeline.search import Ranking, Search
from anomaly.review.answers import reconcile_labels
from anomaly.stages.evaluate import evaluate_run, track_results
from anomaly.stages.reranking import RankerPipeline
from anomaly.storage import ranker_file
from anomaly.storage.checkpoint import Checkpoint, load_checkpoint
from anomaly.storage.input_digests import compute_input_digest
from anomaly.storage.output_directory import OutputDirectory
from anomaly.storage.run_record import RunRecord
from anomaly.storage.score_table import write_scores, write_skipped_inputs
from anomaly.training.tracking import Tracker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DetectionInputs:
    """A detection's resolved settings, with the stored objects that they name, each opened once."""

    settings: DetectSettings
    checkpoint: Checkpoint | None
    ranker_run: Run | None


def load_detection_inputs(request: Request) -> DetectionInputs:
    """Open the checkpoint and the ranker that `request` names, and resolve its settings.

    Raises:
        InputError: If either cannot be opened, or if a setting is invalid or conflicts with them.
    """
    config, ranker_run = request.config, None
    if config["ranker"]:
        ranker_run = open_ranker_run(str(config["ranker"]), config, request.config_dirs)
        checkpoint, location = ranker_run.load_checkpoint(), ranker_run.settings.checkpoint
        fixed_keys = checkpoint.stored.fixed_keys if checkpoint else frozenset()
        stored = replace(ranker_run.stored_settings, fixed_keys=fixed_keys, noun="ranker")
        settings = resolve_detection(request, stored).replace(ranker=str(ranker_run.directory))
    else:
        location, reference = config["checkpoint"], config["reference"]
        location = location or (reference and find_reference_checkpoint(str(reference)))
        checkpoint = load_checkpoint(location)
        settings = resolve_detection(request, checkpoint.stored if checkpoint else None)
    for name, directory in ("reference", settings.reference), ("ranker", settings.ranker):
        if directory and Path(directory).resolve() == Path(settings.output_dir).resolve():
            raise InputError(f"{settings.output_dir} is the {name}. Choose another output_dir.")
    if checkpoint is None:
        return DetectionInputs(settings, None, ranker_run)
    if checkpoint.path.resolve().parent == Path(settings.output_dir, "checkpoints").resolve():
        raise InputError(
            f"{settings.output_dir} holds the checkpoint in use. Choose another output_dir."
        )
    validate_training_finished(location or checkpoint.path, checkpoint.path)
    return DetectionInputs(
        settings.replace(checkpoint=str(checkpoint.path)), checkpoint, ranker_run
    )


def run_detection(inputs: DetectionInputs, tracker: Tracker) -> dict[str, float]:
    """Write the scores, candidates and maps, evaluate them if requested, and return the metrics.

    Raises:
        InputError: If the inputs are incompatible, or the output directory holds another run.
    """
    settings, checkpoint = inputs.settings, inputs.checkpoint
    output_directory = OutputDirectory(Path(settings.output_dir))
    factory = SearchFactory(settings, checkpoint)
    search = factory.create_search(load_reference_data(settings))
    if settings.ranker and not settings.reference and not search.is_large_enough():
        log.info(
            "Too few samples for the detector: scoring them among those of %s.", settings.ranker
        )
        settings = settings.replace(reference=settings.ranker)
        search = factory.create_search(load_reference_data(settings))
    should_evaluate = _should_evaluate(settings, search)
    if should_evaluate:
        validate_references(search.data, **settings.references, matched=search.has_fixed_samples)
    rankers = RankerPipeline(settings, search, inputs.ranker_run)
    _validate_input_domains(settings, search, checkpoint)
    record = _build_record(settings, search, checkpoint, rankers)
    outputs = "scores.fits", "candidates.csv"
    output_directory.validate_available(
        output_directory.find_differences(record), outputs, overwrite=settings.overwrite
    )
    tracker.start_run(record.settings, record.key)

    if get_rank_info():
        _extract_distributed(search)
        if not is_rank_zero():
            return {}
    elif search.devices.needs_launcher() and not _has_features(search):
        search.check_size()
        search.devices.run_on_ranks(
            _extract_on_rank, settings.for_ranks(search.devices.accelerator)
        )
    detection, ranker_chain = rankers.rerank(search.calibrate_detection(search.detect()))
    ranking = search.rank(detection)
    candidates = search.build_catalogue(ranking)
    if settings.catalogue:
        matches = load_catalogue(search.data, settings.catalogue).match_candidates(candidates)
        candidates = candidates.assign(
            **matches[["status", "match"]].drop(columns=list(candidates), errors="ignore")
        )

    metrics = {"flagged": float(ranking.scores["flagged"].sum())}
    pixel_probe = compute_pixel_probe(search.data, candidates)
    record = record.replace(data_key=search.data.key, pixel_probe=pixel_probe, metrics=metrics)
    with output_directory.acquire_lock():
        reconcile_labels(output_directory.path / "labels.csv", search.data)
        with output_directory.manifest.create_staging_directory() as staging_directory:
            header = {"DETECTOR": settings.detector.name, "THRESH": detection.threshold}
            write_scores(ranking.scores, staging_directory, header)
            write_skipped_inputs(search.data.skipped_inputs, staging_directory)
            write_csv(candidates, staging_directory / "candidates.csv")
            shutil.copyfile(
                staging_directory / "candidates.csv", staging_directory / CANDIDATES_COPY_FILE
            )
            if ranker_chain.rankers:
                (staging_directory / ranker_file.RANKER_FILE).write_text(ranker_chain.to_json())
            search.data.photometry.write_maps(staging_directory, ranking.detection.score)
            output_directory.publish_detection(
                record, staging_directory, overwrite=settings.overwrite
            )
        _log_summary(ranking, output_directory.path)
        run = Run(output_directory.path)
        run.search, run.scores, run.candidates = search, ranking.scores, candidates  # as on disk
        if should_evaluate or settings.report:
            metrics = evaluate_run(run, output_directory, report=settings.report) | metrics
        track_results(tracker, run, metrics)
    return metrics


def _validate_input_domains(
    settings: DetectSettings, search: Search, checkpoint: Checkpoint | None
) -> None:
    if search.reference:
        domains = search.reference.domains
        validate_domains(f"reference={settings.reference}", domains, search.data.domains)
    if checkpoint and (domains := checkpoint.data_state.get("domains", [])):
        validate_domains(f"checkpoint={settings.checkpoint}", domains, search.data.domains)


def _build_record(
    settings: DetectSettings, search: Search, checkpoint: Checkpoint | None, rankers: RankerPipeline
) -> RunRecord:
    """Return the record of the unfinished run, with a digest of each input."""
    null_digests = [compute_input_digest(data) for data in search.null_data]
    return RunRecord.from_settings(
        settings,
        search.devices.precision,
        data_content=compute_input_digest(search.data),
        null_content=compute_digest(*null_digests) if null_digests else None,
        checkpoint_identity=checkpoint.identity if checkpoint else None,
        reference_content=compute_input_digest(search.reference) if search.reference else None,
        plugin_code=compute_plugin_code_digest(*settings.components.values()),
        labels_content=rankers.labels.key if rankers.labels else None,
        ranker_content=rankers.input_digest,
    )


def _should_evaluate(settings: DetectSettings, search: Search) -> bool:
    has_references = any(settings.references.values())
    if settings.evaluate is None:
        return has_references
    return settings.evaluate and (has_references or search.data.reference_files != ReferenceFiles())


def _has_features(search: Search) -> bool:
    return all(member.has_features() for member in (search, *search.null_searches))


def _extract_on_rank(config: ConfigNode) -> None:
    """Rebuild the search from `config` in a launched process, and extract its features."""
    settings = validate_settings(DetectSettings, config)
    checkpoint = load_checkpoint(settings.checkpoint)
    _extract_distributed(assemble_search(settings, checkpoint, load_reference_data(settings)))


def _extract_distributed(search: Search) -> None:
    """Compute the features of `search` and of its null data jointly with the other ranks."""
    fabric = Fabric(**search.devices.get_lightning_kwargs(), strategy=DDPStrategy(timeout=TIMEOUT))
    fabric.launch()
    for member in (search, *search.null_searches):
        member.extract_features(fabric)
    distributed.destroy_process_group()


def _log_summary(ranking: Ranking, directory: Path) -> None:
    scores = ranking.scores
    log.info(
        "Flagged %d of %d samples. The best %d distinct candidates: %s",
        *(
            scores["flagged"].sum(),
            len(scores),
            len(ranking.candidates),
            directory / "candidates.csv",
        ),
    )
    if (peakless_fraction := (scores.get("significance", pd.Series([1])) == 0).mean()) > 0.5:
        log.warning(
            "%.0f%% of the patches have no peak that is clear of missing pixels, so much of "
            "the sky was not searched. Give unmasked maps, and the mask as mask=.",
            100 * peakless_fraction,
        )
