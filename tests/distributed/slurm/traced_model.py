"""The default galaxy model, extended to record the node that runs each task."""

import os
from pathlib import Path

from anomaly.hst.extraction import tiled_detection
from anomaly.models.morphology import Morphology


def record_task(task):
    if path := os.environ.get("TRACE_FILE"):
        with Path(path).open("a") as file:
            file.write(f"{task} {os.environ['SLURMD_NODENAME']}\n")


class TracedMorphology(Morphology):
    def predict_step(self, batch, batch_idx=0):
        record_task("features")
        return super().predict_step(batch)


def traced_detect(*arguments, detect=tiled_detection.detect_sources):
    record_task("sources")
    return detect(*arguments)


tiled_detection.detect_sources = traced_detect
