"""The evaluation stage, on runs over small synthetic data."""

import shutil

import numpy as np
import pandas as pd
import pytest
from astropy.table import Table
from sklearn.metrics import average_precision_score, matthews_corrcoef, roc_auc_score

import anomaly
from anomaly.errors import InputError
from anomaly.evaluation.evaluation import Evaluation
from anomaly.evaluation.studies import detector_comparison
from anomaly.evaluation.studies.populations import rank_separating_features
from anomaly.io.tables import read_table
from anomaly.pipeline.run import Run
from tests.support import finished_runs
from tests.support.commands import run_command
from tests.support.finished_runs import PAIRS, RUNS_DIRECTORY, read_metrics
from tests.support.sky_maps import compute_separation_deg


@pytest.fixture
def galaxy_run(tmp_path):
    return finished_runs.copy_run(finished_runs.get_mosaic_run(), tmp_path)


@pytest.fixture
def sky_run(tmp_path):
    return finished_runs.copy_run(finished_runs.get_autoencoder_run(), tmp_path)


def evaluate(run, *settings):
    return read_metrics(anomaly.evaluate(f"run={run}", "report=false", *settings))


def evaluate_headline(run, **references):
    return evaluate(run, *(f"{name}={file}" for name, file in references.items()))["headline"]


def test_label_metrics_include_brightness_and_chance(galaxy_run):
    metrics = evaluate(galaxy_run, f"labels={RUNS_DIRECTORY / 'labels.csv'}")
    methods = metrics["labels"]["methods"]
    assert next(iter(metrics["headline"].items())) == ("labels_average_precision", 1)
    assert methods["run"]["precision_at_10"] == 0.6
    assert methods["run"]["intervals"]["auroc"] is None  # every resample gives 1
    assert methods["chance"]["average_precision"] == pytest.approx(6 / 49)

    assert metrics["shares"]["column"] == "z"
    assert metrics["shares"]["counts"]["accepted"] == np.histogram(PAIRS, 8, (0, 48))[0].tolist()
    by_rank = metrics["comparison"]["effect_of_r"]["R"]
    assert by_rank["10"]["shared"] == 1
    assert by_rank["1"]["average_precision"] < by_rank["10"]["average_precision"]  # pairs are alike
    assert metrics["separating_features"]["outliers"] == 6


def test_brightness_baseline_ranks_by_flux(galaxy_run, tmp_path):
    # Of the four pairs of an outlier and another, the outlier is the brighter in three.
    (tmp_path / "four.csv").write_text("id,is_outlier\ng0,0\ng15,1\ng30,0\ng48,1\n")
    evaluate_headline(galaxy_run, labels=tmp_path / "four.csv")
    assert read_metrics(galaxy_run)["labels"]["methods"]["brightness"]["auroc"] == 3 / 4


@pytest.mark.parametrize("file_format", ["csv", "fits", "votable"])
def test_catalogue_counts_distinct_objects_in_the_footprint(galaxy_run, tmp_path, file_format):
    known = pd.read_csv(RUNS_DIRECTORY / "known.csv")
    extra = pd.DataFrame({"name": ["far away"], "ra": [10.0], "dec": [2.0]})
    Table.from_pandas(pd.concat([known, known[:1], extra])).write(
        tmp_path / "list", format=file_format
    )
    original_bytes = (galaxy_run / "candidates.csv").read_bytes()
    headline = evaluate_headline(galaxy_run, catalogue=tmp_path / "list")

    summary = read_metrics(galaxy_run)["catalogue"]
    assert [summary["listed"], summary["in_footprint"], headline["catalogue_found"]] == [8, 6, 6]
    assert summary["methods"]["chance"]["found"] == pytest.approx(20 * 6 / 49)
    matches = read_table(galaxy_run / "matches.csv")
    assert matches["status"].tolist() == ["known"] * 6 + ["new"] * 14
    pairs = zip(PAIRS, known["name"], strict=True)
    assert dict(matches[["id", "match"]][:6].to_numpy()) == {f"g{n}": name for n, name in pairs}
    assert ",=1+1" not in (galaxy_run / "matches.csv").read_text()
    assert (galaxy_run / "candidates.csv").read_bytes() == original_bytes


def test_candidate_finds_only_its_nearest_object(galaxy_run, tmp_path):
    known = pd.read_csv(RUNS_DIRECTORY / "known.csv")
    companions = [known.assign(dec=known["dec"] + arcsec / 3600) for arcsec in (0.3, -0.6)]
    pd.concat([*companions, known]).to_csv(tmp_path / "triples.csv", index=False)
    summary = Evaluation.from_run(
        Run(galaxy_run), None, tmp_path / "triples.csv", None
    ).catalogue.summary
    run, chance = summary["methods"]["run"], summary["methods"]["chance"]
    assert summary["in_footprint"] == 18
    assert run["found"] == run["known_candidates"] == 6
    assert [run["average_precision"], run["f1"]] == pytest.approx([6 / 18, 2 * 6 / (6 + 18)])
    assert chance["found"] == pytest.approx(20 * 6 / 49)


def test_match_radius_shrinks_for_dense_catalogue(sky_run, tmp_path):
    sparse = evaluate(sky_run, f"catalogue={RUNS_DIRECTORY / 'spots.csv'}")["catalogue"]
    assert sparse["radius_deg"] == Run(sky_run).search.data.coverage.match_radius_deg
    rng = np.random.default_rng(0)
    dense = {"ra": rng.uniform(0, 360, 150), "dec": np.degrees(np.arcsin(rng.uniform(-1, 1, 150)))}
    pd.DataFrame(dense).to_csv(tmp_path / "dense.csv")
    summary = evaluate(sky_run, f"catalogue={tmp_path / 'dense.csv'}")["catalogue"]
    assert 150 * np.pi * summary["radius_deg"] ** 2 / 41_253 == pytest.approx(0.105, rel=0.4)
    explicit = evaluate(sky_run, f"catalogue={tmp_path / 'dense.csv'}", "radius_arcsec=1800")
    assert explicit["catalogue"]["radius_deg"] == 0.5


def test_patch_is_true_positive_if_its_peak_matches_an_object(tmp_path):
    """The radius is so small that few patches' centres lie within it."""
    run = finished_runs.copy_run(finished_runs.get_filter_run(), tmp_path)
    metrics = evaluate(run, f"catalogue={RUNS_DIRECTORY / 'spots.csv'}", "radius_arcsec=7200")
    scores = Run(run).scores
    peaks = Run(run).search.data.coverage.compute_peak_positions(
        scores["peak_x"].to_numpy(), scores["peak_y"].to_numpy()
    )
    on_spot, centred = (
        np.array(
            [
                min(
                    compute_separation_deg(*position, *spot[:2]) for spot in finished_runs.SPOTS
                ).item()
                < 2
                for position in positions
            ]
        )
        for positions in (table[["glon", "glat"]].to_numpy() for table in (peaks, scores))
    )
    assert centred[scores["flagged"]].mean() < 0.5 < on_spot[scores["flagged"]].mean()
    precision = metrics["comparison"]["outliers"]["run"]["precision"]
    assert precision == pytest.approx(on_spot[scores["flagged"]].mean())
    assert metrics["separating_features"]["outliers"] == on_spot.sum()


def test_artefacts_are_excluded_from_inliers_and_chance(galaxy_run):
    run = Run(galaxy_run)
    is_artefact = ~run.scores.index.isin(run.candidates.index) & (run.scores.index % 2 == 0)
    run.scores["artefact"] = np.where(is_artefact, "star", "")
    evaluation, remaining_count = (
        Evaluation.from_run(run, None, RUNS_DIRECTORY / "known.csv", None),
        49 - is_artefact.sum(),
    )
    assert remaining_count < 40
    assert evaluation.catalogue.recovered_by_rank["chance"][-1] == pytest.approx(
        20 * 6 / remaining_count
    )
    assert rank_separating_features(evaluation)["others"] == remaining_count - 6


def test_brightness_is_measured_only_for_labelled_samples(galaxy_run, tmp_path, caplog):
    (tmp_path / "three.csv").write_text("id,is_outlier\ng41,1\ng2,0\ng20,0\n")
    with caplog.at_level("INFO", "anomaly"):
        labels = Evaluation.from_run(Run(galaxy_run), None, None, tmp_path / "three.csv").labels
    assert "brightness of 3 samples" in caplog.text
    assert np.argsort(labels.methods["brightness"].score).tolist() == [1, 2, 0]


def test_unusable_references_give_no_metric(galaxy_run, tmp_path):
    (tmp_path / "far.csv").write_text("ra,dec\n10,2\n")
    (tmp_path / "yes.csv").write_text("id,is_outlier\ng3,1\n")
    metrics = evaluate(galaxy_run, f"catalogue={tmp_path}/far.csv", f"labels={tmp_path}/yes.csv")
    assert metrics["headline"] == {}
    assert metrics["catalogue"]["methods"]["run"]["average_precision"] is None
    assert metrics["labels"]["methods"]["run"]["auroc"] is None


def test_modified_reference_is_reloaded(galaxy_run, tmp_path):
    path = tmp_path / "known.csv"
    for count in (6, 2):
        pd.read_csv(RUNS_DIRECTORY / "known.csv")[:count].to_csv(path)
        assert evaluate_headline(galaxy_run, catalogue=path)["catalogue_found"] == count
    assert evaluate_headline(galaxy_run) == {}
    assert not (galaxy_run / "matches.csv").exists()


def test_training_labels_are_excluded_from_evaluation(galaxy_run, tmp_path):
    labels = pd.read_csv(RUNS_DIRECTORY / "labels.csv").assign(is_outlier=np.arange(49) % 4 == 0)
    labels[:30].to_csv(tmp_path / "training.csv", index=False)
    labels.to_csv(tmp_path / "all.csv", index=False)
    learned = finished_runs.detect_mosaic(
        tmp_path / "learned", f"labels={tmp_path / 'training.csv'}", "learn=true"
    )
    truth, before = labels["is_outlier"], Run(galaxy_run).scores["score"]
    after = Run(learned).scores["score"]

    for file in ("training.csv", shutil.copy(tmp_path / "training.csv", tmp_path / "copy.csv")):
        unbiased = evaluate_headline(learned, labels=tmp_path / file)
        assert unbiased["labels_auroc"] == pytest.approx(roc_auc_score(truth[:30], before[:30]))
        assert unbiased["labels_auroc"] < roc_auc_score(truth[:30], after[:30])
        assert "detector_score" in read_metrics(learned)["labels"]["note"]
    held_out = evaluate_headline(learned, labels=tmp_path / "all.csv")
    assert held_out["labels_auroc"] == pytest.approx(roc_auc_score(truth[30:], after[30:]))

    reused = Run(finished_runs.detect_mosaic(tmp_path / "reused", f"ranker={learned}"))
    training, mixed = (
        Evaluation.from_run(reused, None, None, tmp_path / name).labels
        for name in ("training.csv", "all.csv")
    )
    assert training.summary["judged_column"] == "detector_score"
    assert (mixed.summary["judged_column"], mixed.rows.tolist()) == ("score", [*range(30, 49)])


def test_examples_are_excluded_from_the_label_metrics(tmp_path):
    run = Run(finished_runs.detect_mosaic(tmp_path / "run", "like=[g3,g11]"))
    metrics = Evaluation.from_run(run, None, None, RUNS_DIRECTORY / "labels.csv").labels
    assert set(range(49)) - set(metrics.rows) == {3, 11}
    assert metrics.summary["judged_column"] == "score"


@pytest.mark.parametrize("p", [0.2, 0.6])
def test_mask_metrics_match_paper_definitions(sky_run, p):
    metrics, run = evaluate(sky_run, f"mask={RUNS_DIRECTORY / 'mask.fits'}", f"p={p}"), Run(sky_run)
    scores, fractions = (
        run.scores,
        run.search.data.coverage.compute_masked_fractions(RUNS_DIRECTORY / "mask.fits"),
    )
    # The mask's edge crosses a patch 24° high at b = 30°.
    np.testing.assert_allclose(fractions, np.clip(0.5 + (scores["glat"] - 30) / 24, 0, 1), atol=0.1)
    masked, flagged = fractions > p, scores["flagged"].to_numpy()
    run_metrics, table = metrics["mask"]["methods"]["run"], metrics["comparison"]["mask"]
    assert run_metrics["precision"] == pytest.approx(masked[flagged].mean())
    assert run_metrics["recall"] == pytest.approx(flagged[masked].mean())
    assert metrics["headline"]["mask_matthews"] == pytest.approx(matthews_corrcoef(masked, flagged))
    assert table["brightness"]["auroc"] > 0.95  # the last band brightens northwards

    worst = scores["e_r"].rank(ascending=False) <= round(len(scores) * 300 / 10_240)
    assert table["e_r"]["precision"] == pytest.approx(masked[worst].mean())
    expected = average_precision_score(masked, scores["e_r"])
    assert table["e_r"]["average_precision"] == pytest.approx(expected)
    matthews = metrics["comparison"]["matthews"]
    assert list(matthews) == ["run", "statistical", "dbscan", "e_r", "e_max"]
    assert matthews["run"]["e_r"] == pytest.approx(matthews_corrcoef(flagged, worst))


def test_mask_without_masked_patches_gives_no_metric(sky_run):
    metrics = evaluate(sky_run, f"mask={RUNS_DIRECTORY / 'mask.fits'}", "p=1")
    assert metrics["headline"] == {}
    assert metrics["mask"]["methods"]["run"]["recall"] is None


def test_large_run_is_compared_on_a_subsample(sky_run, monkeypatch):
    monkeypatch.setattr(detector_comparison, "_MAX_SAMPLES", 100)
    metrics = evaluate(
        sky_run, f"mask={RUNS_DIRECTORY / 'mask.fits'}", f"catalogue={RUNS_DIRECTORY / 'spots.csv'}"
    )
    assert metrics["comparison"]["samples"] == 100 < metrics["samples"]
    assert metrics["comparison"]["mask"]["e_r"]["flagged"] == round(3 * metrics["samples"] / 100)
    for table in ("mask", "outliers"):
        assert metrics["comparison"][table]["run"]["flagged"] == metrics["flagged"]
    for method, expected in metrics["mask"]["methods"].items():
        assert metrics["comparison"]["mask"][method] == expected
    assert metrics["catalogue"]["methods"]["run"]["found_in_head"] == 3


def test_completeness_increases_with_strength_and_leaves_inputs_unchanged(galaxy_run):
    before = (RUNS_DIRECTORY / "field.fits").read_bytes()
    finished_runs.detect_mosaic(galaxy_run, "detector.count=8", "overwrite=true")
    metrics = evaluate(galaxy_run, "completeness=true", "strengths=[0.01,60]", "repeats=5")
    faint, bright = metrics["completeness"]["by_strength"]
    assert faint["run"] == faint["chance"] < 0.5 < bright["run"]
    assert len(pd.read_csv(galaxy_run / "completeness.csv")) == metrics["completeness"]["planted"]
    assert (RUNS_DIRECTORY / "field.fits").read_bytes() == before


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("catalogue=nowhere.csv", "catalogue: file not found: .*nowhere.csv"),
        ("catalogue={home}/labels.csv", "has no positions"),
        ("labels={home}/known.csv", "needs one column named is_outlier"),
        ("mask={home}/field.fits", "masks apply to HEALPix data"),
        ("column=redshift", "column=redshift is not a numeric column.* z"),
        ("p=2", "p=2"),
        ("strengths=[0]", "greater than 0"),
        ("report=maybe", "report=maybe"),
    ],
)
def test_invalid_settings_are_rejected(galaxy_run, setting, message):
    with pytest.raises(InputError, match=message):
        anomaly.evaluate(f"run={galaxy_run}", setting.format(home=RUNS_DIRECTORY))
    assert not (galaxy_run / "metrics.json").exists()


def test_invalid_mask_is_rejected_before_maps_are_prepared(tmp_path):
    settings = *finished_runs.get_sky_maps(), "model=rx", f"cache_dir={tmp_path}/cache"
    with pytest.raises(InputError, match=r"a\.fits is not a mask"):
        anomaly.detect(
            *settings, f"mask={RUNS_DIRECTORY}/maps/a.fits", f"output_dir={tmp_path}/run"
        )
    assert not list(tmp_path.glob("**/*.npy"))


def test_command_prints_output_path_and_leaves_working_directory_empty(
    galaxy_run, monkeypatch, capsys
):
    (working_directory := galaxy_run.parent / "empty").mkdir()
    monkeypatch.chdir(working_directory)
    assert run_command("evaluate", f"run={galaxy_run}", "report=false") is None
    assert capsys.readouterr().out.splitlines()[-1] == str(galaxy_run / "metrics.json")
    assert run_command("evaluate").startswith("Error: run is not set")
    assert not list(working_directory.iterdir())
