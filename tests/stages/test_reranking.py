"""Rankers fitted on one field and applied to another: ranker=, like= and learn=true."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import anomaly
from anomaly.errors import InputError
from anomaly.evaluation.labels.ranker_fitting import save_rankers
from anomaly.pipeline.run import Run
from tests.support.galaxy_stamps import write_stamps


def detect_cutouts(images, directory, *overrides):
    overrides = "data=cutouts", f"data.images={images}", "trainer.accelerator=cpu", *overrides
    return Run(anomaly.detect(*overrides, f"output_dir={directory}"))


def get_top_kinds(run, count=4):
    return {name.partition("_")[0] for name in run.candidates["id"][:count]}


def write_labels(path, outlier_kind):
    ids = [f"{kind}_{n}.png" for kind in ("ring", "pair", "plain") for n in range(4)]
    pd.DataFrame({"id": ids, "is_outlier": [n.startswith(outlier_kind) for n in ids]}).to_csv(path)
    return path


@pytest.fixture(scope="module")
def ranker_run(stamp_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("taught")
    labels = write_labels(directory / "answers.csv", "ring")
    return detect_cutouts(
        stamp_directory, directory / "run", f"labels={labels}", "learn=true", "evaluate=false"
    )


def test_ranker_reproduces_its_training_scores(ranker_run, stamp_directory, tmp_path):
    repeated_run = detect_cutouts(stamp_directory, tmp_path, f"ranker={ranker_run.directory}")
    np.testing.assert_allclose(repeated_run.scores["score"], ranker_run.scores["score"], atol=1e-5)
    assert repeated_run.scores["flagged"].equals(ranker_run.scores["flagged"])


def test_review_transfers_to_other_fields_without_its_data(
    stamp_directory, other_stamp_directory, tmp_path
):
    first = detect_cutouts(
        shutil.copytree(stamp_directory, tmp_path / "field"), tmp_path / "first", "kind=clumpy"
    )
    with pytest.raises(InputError, match="no fitted ranker"):
        detect_cutouts(other_stamp_directory, tmp_path / "none", f"ranker={first.directory}")
    for outlier_kind in ("ring", "pair"):  # newer answers outrank the stored ranker
        write_labels(first.directory / "labels.csv", outlier_kind)
        run = detect_cutouts(
            other_stamp_directory, tmp_path / outlier_kind, f"ranker={first.directory}"
        )
        assert get_top_kinds(run) == {outlier_kind}
        save_rankers(first)
    assert run.settings.detector.arguments["kind"] == "clumpy"
    shutil.rmtree(tmp_path / "field")
    shutil.move(first.directory, tmp_path / "moved")
    repeated_run = detect_cutouts(
        other_stamp_directory, tmp_path / "again", f"ranker={tmp_path / 'moved'}"
    )
    assert repeated_run.scores["score"].equals(run.scores["score"])


def test_ranker_supplies_its_checkpoint(
    encoder_checkpoint, stamp_directory, other_stamp_directory, ranker_run, tmp_path
):
    model = shutil.copytree(encoder_checkpoint, tmp_path / "model")
    overrides = (
        f"labels={write_labels(tmp_path / 'answers.csv', 'pair')}",
        "learn=true",
        "evaluate=false",
    )
    fitted_run = detect_cutouts(stamp_directory, tmp_path / "a", f"checkpoint={model}", *overrides)
    ranker = f"ranker={fitted_run.directory}"
    run = detect_cutouts(other_stamp_directory, tmp_path / "b", ranker)
    assert "evidence_ring" in run.scores and get_top_kinds(run) == {"pair"}
    with pytest.raises(InputError, match="conflicts with the ranker"):
        detect_cutouts(other_stamp_directory, tmp_path / "c", ranker, "model=charm")
    with pytest.raises(InputError, match="another model"):
        detect_cutouts(
            other_stamp_directory,
            tmp_path / "c",
            f"ranker={ranker_run.directory}",
            f"checkpoint={model}",
        )
    shutil.rmtree(model)
    with pytest.raises(InputError, match="checkpoint not found"):
        detect_cutouts(other_stamp_directory, tmp_path / "c", ranker)
    moved = detect_cutouts(
        other_stamp_directory, tmp_path / "c", ranker, f"checkpoint={encoder_checkpoint}"
    )
    assert moved.scores["score"].equals(run.scores["score"])


def test_ranker_accepts_fewer_samples_than_detector(ranker_run, tmp_path):
    few = write_stamps(tmp_path / "few", 2, plain=1, pair=1, ring=1)
    assert get_top_kinds(
        detect_cutouts(few, tmp_path / "run", f"ranker={ranker_run.directory}"), 1
    ) == {"ring"}


def test_labels_extend_ranker_and_both_transfer(ranker_run, other_stamp_directory, tmp_path):
    overrides = (
        f"labels={write_labels(tmp_path / 'answers.csv', 'pair')}",
        "learn=true",
        "evaluate=false",
    )
    second = detect_cutouts(
        other_stamp_directory, tmp_path / "second", f"ranker={ranker_run.directory}", *overrides
    )
    assert second.scores["id"][second.score_before_answers.argmax()].startswith("ring")
    third = detect_cutouts(other_stamp_directory, tmp_path / "third", f"ranker={second.directory}")
    np.testing.assert_allclose(third.scores["score"], second.scores["score"], atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content.update(format=99), "newer release"),
        (lambda content: content["own"]["weights"].pop(), "damaged"),
        (lambda content: content["own"].update(centres="os.system"), "damaged"),
        (lambda content: content["own"]["embedding"]["mean"].__setitem__(0, np.nan), "damaged"),
        (lambda content: content["own"]["embedding"]["names"].__setitem__(0, "x"), "feature 'x'"),
    ],
)
def test_damaged_ranker_is_rejected(ranker_run, other_stamp_directory, tmp_path, damage, message):
    path = shutil.copytree(ranker_run.directory, tmp_path / "copy") / "ranker.json"
    damage(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        detect_cutouts(other_stamp_directory, tmp_path / "run", f"ranker={path}")


@pytest.mark.parametrize("kind", ["ring", pytest.param("pair", marks=pytest.mark.science)])
def test_example_finds_its_kind_by_id_file_or_label(
    stamp_directory, other_stamp_directory, tmp_path, kind
):
    by_id = detect_cutouts(stamp_directory, tmp_path / "id", f"like={kind}_2")
    assert get_top_kinds(by_id, 5) == {kind} and by_id.candidates["id"].iloc[0] == f"{kind}_2.png"
    by_file = detect_cutouts(
        stamp_directory, tmp_path / "file", f"like=[{other_stamp_directory / f'{kind}_0.png'}]"
    )
    assert get_top_kinds(by_file, 5) == {kind}
    (labels := tmp_path / "one.csv").write_text(f"id,is_outlier\n{kind}_2.png,1\n")
    by_label = detect_cutouts(stamp_directory, tmp_path / "label", f"labels={labels}", "learn=true")
    assert by_label.scores["score"].equals(by_id.scores["score"])
    assert get_top_kinds(
        detect_cutouts(other_stamp_directory, tmp_path / "on", f"ranker={by_id.directory}")
    ) == {kind}


def test_invalid_examples_are_rejected_and_other_examples_differ(
    stamp_directory, ranker_run, tmp_path
):
    (tmp_path / "text.png").write_text("no picture")
    detect_cutouts(stamp_directory, tmp_path / "run", "like=[ring_0,pair_0]")
    for overrides, message in [
        (["like=[ring_0,lost.fits]"], "lost.fits is neither a file nor an id"),
        ([f"like={tmp_path / 'text.png'}"], "like: .*text.png"),
        (["like=ring_0", f"ranker={ranker_run.directory}"], "Give one of them"),
        ([f"ranker={tmp_path}"], "holds no detection"),
        (["like=ring_1"], "differs in the ranker or examples"),
    ]:
        with pytest.raises(InputError, match=message):
            detect_cutouts(stamp_directory, tmp_path / "run", *overrides)
