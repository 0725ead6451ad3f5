"""The schema of `metrics.json`, against the files that earlier releases wrote."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from anomaly.evaluation.schema import MetricsFile

ARCHIVE_DIRECTORY = Path(__file__).parents[1] / "formats"
RESULTS = {"format": 1, "data": "mosaic", "model": "morphology", "detector": "neighbor"}
RESULTS |= {"samples": 9, "flagged": np.int64(2), "candidates": 3, "headline": {"auroc": np.nan}}


@pytest.mark.parametrize("version", [1, 2])
def test_stored_metrics_round_trip_unchanged(version):
    with tarfile.open(ARCHIVE_DIRECTORY / f"format-{version}.tar.xz") as archive:
        members = (member for member in archive if member.name.endswith("/metrics.json"))
        stored = [json.load(archive.extractfile(member)) for member in members]
    assert stored
    assert [json.loads(MetricsFile.from_results(content).to_json()) for content in stored] == stored


def test_nan_becomes_null_and_absent_sections_are_omitted():
    content = json.loads(MetricsFile.from_results(RESULTS).to_json())
    assert content == RESULTS | {"headline": {"auroc": None}}


@pytest.mark.parametrize("change", [{"flags": 2}, {"flagged": "2"}, {"mask": {"file": "a.fits"}}])
def test_schema_rejects_unknown_mistyped_and_missing_keys(change):
    with pytest.raises(ValidationError):
        MetricsFile.from_results(RESULTS | change)
