"""The sentences of the report's header."""

import numpy as np
import pandas as pd
import pytest

import anomaly
from anomaly.evaluation.evaluation import Evaluation
from anomaly.pipeline.run import Run
from anomaly.report.summary import RunSummary
from anomaly.training.progress import format_collapse_warning
from tests.support import finished_runs
from tests.support.finished_runs import RUNS_DIRECTORY


def build_summary(directory, mask=None, catalogue=None, labels=None):
    return RunSummary.from_evaluation(Evaluation.from_run(Run(directory), mask, catalogue, labels))


def test_catalogue_gives_counts_and_verdict():
    summary = build_summary(finished_runs.get_mosaic_run(), catalogue=RUNS_DIRECTORY / "known.csv")
    assert summary.title == "6 flagged candidates from 49 galaxies"
    assert summary.searched == "49 galaxies in “field.fits”."
    assert summary.findings.startswith("The list holds the best 20 candidates. 6 are flagged.")
    assert "6 are in known.csv and 0 are not" in summary.findings
    assert (
        summary.reliability.verdict == "The ranking beats chance, but not plain brightness."
    )  # pairs are bright
    assert "first 10 candidates include 6 of the 6 objects" in summary.reliability.evidence
    assert summary.reliability.evidence.endswith(f"about {10 * 6 / 49:.2g}.")


@pytest.mark.parametrize(
    ("labelled", "outliers", "verdict"),
    [
        (slice(None), slice(0, 12), "beats both chance and plain brightness"),
        (slice(None), slice(None, None, 8), "not clearly better than chance"),
        (slice(None), slice(0, 2), "unchecked"),
        (slice(0, 12), slice(0, 7), "Of 12 labelled galaxies near the top, 7 are marked"),
    ],
)
def test_verdict_depends_on_labels(tmp_path, labelled, outliers, verdict):
    ids = Run(finished_runs.get_mosaic_run()).scores.sort_values("score", ascending=False)["id"]
    labels = pd.DataFrame({"id": ids, "is_outlier": ids.isin(ids.iloc[outliers])}).iloc[labelled]
    labels.to_csv(tmp_path / "labels.csv", index=False)
    reliability = build_summary(
        finished_runs.get_mosaic_run(), labels=tmp_path / "labels.csv"
    ).reliability
    assert verdict in reliability.verdict
    assert reliability.is_warning == ("not clearly" in verdict)


@pytest.mark.parametrize(
    ("reference", "rows", "expected_cause"),
    [
        ("labels", [f"g{index},1" for index in range(12)], "every labelled sample is an outlier"),
        ("labels", [f"g{index},0" for index in range(12)], "no labelled sample is an outlier"),
        ("labels", [f"g{index},{int(index == 3)}" for index in range(49)], "only 1 outlier in"),
        ("catalogue", ["10,2"], "none of its objects lies on the data"),
    ],
)
def test_unchecked_verdict_names_its_cause(tmp_path, reference, rows, expected_cause):
    header = {"labels": "id,is_outlier", "catalogue": "ra,dec"}[reference]
    (tmp_path / "reference.csv").write_text("\n".join([header, *rows]))
    reliability = build_summary(
        finished_runs.get_mosaic_run(), **{reference: tmp_path / "reference.csv"}
    ).reliability
    assert reliability.verdict == "The ranking is unchecked."
    assert reliability.evidence.startswith("reference.csv cannot be used to check it: ")
    assert expected_cause in reliability.evidence


def test_truncated_list_is_reported(tmp_path):
    summary = build_summary(finished_runs.detect_mosaic(tmp_path / "run", "top=4"))
    assert summary.title.startswith("At least 4 flagged")
    assert "larger top=" in summary.findings


def test_mask_gives_no_verdict_and_overlapping_patches_count_once():
    summary, run = (
        build_summary(finished_runs.get_filter_run(), mask=RUNS_DIRECTORY / "mask.fits"),
        Run(finished_runs.get_filter_run()),
    )
    assert summary.reliability.verdict == "The ranking is unchecked."
    assert not summary.reliability.is_warning
    candidates, patches = run.candidates["flagged"].sum(), run.scores["flagged"].sum()
    assert summary.title.startswith(f"{candidates} flagged candidates")
    assert f"{patches} overlapping patches" in summary.findings
    assert f"{1 - np.sin(np.radians(5)):.0%} of the sky" in summary.searched  # the Galactic cut


def test_collapsed_model_is_reported_by_training_and_report(tmp_path, caplog):
    tiny_model = "model=compact", "model.widths=[4]", "model.depths=[1]", "data.patch_pixels=16"
    short_training = "stream.steps_per_epoch=2", "stream.validation_steps=1", "trainer.max_epochs=1"
    no_learning = "find_lr=false", "model.lr=1e-9", f"output_dir={tmp_path / 'model'}"
    model = anomaly.train(*finished_runs.get_sky_maps(), *tiny_model, *short_training, *no_learning)
    reliability = build_summary(
        anomaly.detect(f"checkpoint={model}", f"output_dir={tmp_path / 'run'}")
    ).reliability
    assert reliability.verdict == "Do not trust this list."
    assert "learnt nothing" in reliability.evidence
    assert reliability.evidence in caplog.messages


def test_collapse_warning_states_relative_error():
    assert "learnt nothing: its error is 3.7 times that of" in format_collapse_warning(3.69)
    assert "learnt nothing: its error is about the same as" in format_collapse_warning(1.01)
    assert "next to nothing: its error is only 5% smaller than" in format_collapse_warning(0.95)
    assert format_collapse_warning(0.5) is format_collapse_warning(float("nan")) is None
