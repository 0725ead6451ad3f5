"""The per-kind scores of the peculiarity detector, and their combined ranking."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import rankdata

from anomaly.config.request import compose_request
from anomaly.config.resolve import resolve_detection
from anomaly.detectors.ranking.kind_scores import compute_tail_score
from anomaly.errors import InputError
from anomaly.samples import KINDS, FeatureTable
from tests.detectors.builders import build_detector, run_detector

RING_ROWS, LENS_ROWS = np.arange(100, 105), np.arange(105, 108)


def make_survey(count=2000):
    """Return a table with 100 galaxies high in most measures, and a few with only a ring or arc."""
    rng = np.random.default_rng(0)
    stats = {
        name: rng.uniform(0, 0.1, count) for name in build_detector("peculiarity").required_stats
    }
    for name in stats.keys() - {"ring", "arc", "chance_pair"}:
        stats[name][:100] += np.linspace(0.5, 0.2, 100)
    stats["ring"][RING_ROWS] += 0.4
    stats["arc"][LENS_ROWS] += 0.4
    return FeatureTable(np.column_stack([*stats.values()]).astype("f4"), [*stats], stats=stats)


def test_tail_score_is_log_fraction_of_higher_values():
    values = np.random.default_rng(0).standard_cauchy(20_000)
    expected = -np.log10(rankdata(-values) / len(values))
    assert compute_tail_score(values, np.arange(len(values))) == pytest.approx(expected, abs=0.01)


def test_single_kind_outliers_rank_higher_by_kind_than_by_sum():
    table = make_survey()
    detection, summed = (
        run_detector("peculiarity", table),
        run_detector("peculiarity", table, measures=[*table.stats]),
    )
    assert rankdata(-summed.score)[[*RING_ROWS, *LENS_ROWS]].min() > 100
    assert rankdata(-detection.score)[[*RING_ROWS, *LENS_ROWS]].max() < 80
    assert (
        set(detection.columns["kind"][RING_ROWS])
        == set(detection.columns["reason"][RING_ROWS])
        == {"ring"}
    )
    assert set(detection.columns["kind"][LENS_ROWS]) == {"lens"}


def test_strong_ring_takes_precedence_over_merger():
    table = make_survey()
    table.stats["ring"][[0, *RING_ROWS]] = [1.0, 2, 2, 2, 2, 2]
    assert run_detector("peculiarity", table).columns["kind"][:2].tolist() == ["ring", "merger"]


@pytest.mark.parametrize("kind", KINDS)
def test_kind_selects_score_and_keeps_all_score_columns(kind):
    detection, combined = (
        run_detector("peculiarity", make_survey(200), kind=kind),
        run_detector("peculiarity", make_survey(200)),
    )
    assert np.array_equal(detection.score, combined.columns[f"score_{kind}"])
    assert {f"score_{each}" for each in KINDS} <= detection.columns.keys()


def test_evidence_is_scale_invariant_and_affects_only_its_kind():
    table = make_survey()
    evidence = np.random.default_rng(1).normal(size=len(table))
    evidence[RING_ROWS[:2]], evidence[RING_ROWS[2:]] = 9, -9
    baseline = run_detector("peculiarity", table).columns
    small, large = (
        run_detector(
            "peculiarity", replace(table, stats=table.stats | {"evidence_ring": values})
        ).columns
        for values in (evidence, 1e4 * evidence - 7)
    )
    assert small["score_ring"] == pytest.approx(large["score_ring"])
    assert set(np.argsort(-small["score_ring"])[:2]) == set(RING_ROWS[:2])
    assert np.array_equal(small["score_lens"], baseline["score_lens"])


@pytest.mark.parametrize(("field_chance", "is_discounted"), [(0.05, False), (0.7, True)])
def test_chance_pair_is_discounted_only_in_crowded_field(field_chance, is_discounted):
    table = make_survey()
    chance = np.full(len(table), field_chance)
    chance[:100] = np.tile([0.9, 0], 50)
    detection = run_detector(
        "peculiarity", replace(table, stats=table.stats | {"chance_pair": chance})
    )
    top_rows = np.argsort(-detection.columns["score_merger"])[:20]
    assert (chance[top_rows] == 0).all() == is_discounted


def test_regular_galaxy_has_empty_reason():
    reasons = run_detector("peculiarity", make_survey()).columns["reason"]
    assert all(reasons[:50])
    assert not any(reasons[200:])


def test_kind_setting_is_forwarded_and_validated():
    settings = resolve_detection(compose_request("detect", ["data=hst_demo", "kind=lens"]))
    assert settings.detector.arguments["kind"] == "lens"
    with pytest.raises(InputError, match="kind=lens needs galaxies and detector=peculiarity"):
        resolve_detection(compose_request("detect", ["data=hst_demo", "detector=lof", "kind=lens"]))
    with pytest.raises(InputError, match=r"kind=spiral.*merger"):
        build_detector("peculiarity", kind="spiral")
    with pytest.raises(InputError, match="both set the score"):
        build_detector("peculiarity", kind="ring", measures=["arc"])
