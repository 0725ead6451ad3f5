"""Dispatch of a composed request to its stage, for the commands, the Python API and sweeps."""

from contextlib import AbstractContextManager
from pathlib import Path

from anomaly.config.build import ModelFactory, build_data, build_detector
from anomaly.config.request import Request
from anomaly.config.resolve import (
    build_detection_request,
    build_stored_training,
    resolve_detection,
    resolve_evaluation,
    resolve_export,
)
from anomaly.config.settings import JobSettings, TrainSettings, is_loss_metric
from anomaly.config.trainer import build_logger_factory
from anomaly.distributed.launcher import configure_rank_logging, is_rank_zero
from anomaly.errors import InputError
from anomaly.evaluation.metrics.reference_metrics import HEADLINE_METRICS
from anomaly.evaluation.references import validate_references
from anomaly.io.cache import Cache
from anomaly.io.files import to_absolute_path
from anomaly.pipeline.assembly import validate_pairing
from anomaly.pipeline.extraction import get_extractor_class
from anomaly.stages.detect import load_detection_inputs, run_detection
from anomaly.stages.evaluate import run_evaluation
from anomaly.stages.train import resolve_training_settings, run_training
from anomaly.training.tracking import Tracker


def run_job(request: Request) -> dict[str, float]:
    """Run the stage of `request`, and return its metrics."""
    configure_rank_logging()
    stages = {
        "train": _run_training_job,
        "detect": _run_detection_job,
        "evaluate": _run_evaluation_job,
        "export": _run_export_job,
    }
    return stages[request.stage](request)


def validate_job(request: Request) -> None:
    """Raise `InputError` if a setting or the checkpoint of `request` is invalid. Read no data."""
    build_logger_factory(request.config.get("logger"))
    resolvers = {
        "train": resolve_training_settings,
        "detect": load_detection_inputs,
        "export": resolve_export,
    }
    resolvers.get(request.stage, resolve_evaluation)(request)


def _run_training_job(request: Request) -> dict[str, float]:
    with _create_tracker(request, "output_dir") as tracker:
        settings = resolve_training_settings(request)
        with _lock_cache(settings):
            if settings.is_evaluated_by_detection:
                _validate_detection(request, settings)
            losses = run_training(settings, tracker)
    if not settings.is_evaluated_by_detection or settings.is_trial:
        return losses
    return losses | _run_detection_job(build_detection_request(request))


def _run_detection_job(request: Request) -> dict[str, float]:
    with _create_tracker(request, "output_dir") as tracker:
        inputs = load_detection_inputs(request)
        with _lock_cache(inputs.settings):
            return run_detection(inputs, tracker)


def _run_evaluation_job(request: Request) -> dict[str, float]:
    if not is_rank_zero():
        return {}
    settings = resolve_evaluation(request)
    with _create_tracker(request, "run") as tracker:
        if not Path(settings.run).is_dir():
            tracker.disable()  # the logger has no directory to write to
        return run_evaluation(settings, tracker)


def _run_export_job(request: Request) -> dict[str, float]:
    from anomaly.stages.export import run_export  # its libraries are slow to load

    run_export(resolve_export(request))
    return {}


def _validate_detection(request: Request, training: TrainSettings) -> None:
    """Before a training starts, validate the detection and the metric that will evaluate it."""
    settings = resolve_detection(build_detection_request(request), build_stored_training(training))
    model = ModelFactory(settings.model)
    validate_pairing(settings, model, build_detector(settings.detector))
    data = build_data(settings.data, settings.cache_dir, model=model)
    has_fixed_samples = get_extractor_class(model.model_class).has_fixed_samples
    validate_references(data, matched=has_fixed_samples, **settings.references)
    reference_names = [
        n
        for n, file in settings.references.items()
        if file or getattr(data.reference_files, n, None)
    ]
    metric_names = [
        "flagged",
        *(f"{name}_{metric}" for name in reference_names for metric in HEADLINE_METRICS[name]),
    ]
    if not is_loss_metric(training.metric) and training.metric not in metric_names:
        raise InputError(
            f"metric={training.metric}: choose one of val_loss, {', '.join(metric_names)}. "
            "catalogue=, mask= and labels= each add more metrics."
        )


def _create_tracker(request: Request, directory_key: str) -> Tracker:
    logger_factory = build_logger_factory(request.config.get("logger"))
    directory = to_absolute_path(request.config[directory_key])
    return Tracker(logger_factory, request.stage, directory, request.config)


def _lock_cache(settings: JobSettings) -> AbstractContextManager[None]:
    return Cache(settings.cache_dir).lock_usage()
