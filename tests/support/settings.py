"""Resolution of overrides into settings, as the commands do it."""

from anomaly.config.request import compose_request
from anomaly.stages.detect import load_detection_inputs
from anomaly.stages.train import resolve_training_settings


def resolve_training_overrides(*overrides):
    return resolve_training_settings(compose_request("train", list(map(str, overrides))))


def resolve_detection_overrides(*overrides):
    return load_detection_inputs(compose_request("detect", list(map(str, overrides)))).settings
