"""Construction of a detection's search from overrides, to time it without the command."""

from anomaly.config.request import compose_request
from anomaly.pipeline.assembly import assemble_search
from anomaly.stages.detect import load_detection_inputs


def build_search(*overrides):
    inputs = load_detection_inputs(compose_request("detect", overrides))
    return assemble_search(inputs.settings, inputs.checkpoint)
