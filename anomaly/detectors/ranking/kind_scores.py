"""A score for each kind of peculiar galaxy, and their combination into one ranking."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from anomaly.samples import StatName


class PeculiarityKind(NamedTuple):
    """The measures that define a kind, and its weight in the combined ranking."""

    weights: Mapping[StatName, float]  # the kind's strength is this weighted sum of measures
    visibility_level: float  # the strength at which the kind is clearly visible
    ranking_weight: float  # the kind's fraction of the ranking if all kinds are equally visible
    reasons: Mapping[StatName, float]  # the visibility level of each measure to report as a reason
    rank_offset: float = 2.0  # added to the ranks, because the first few may be spurious


KIND_RULES = {
    "merger": PeculiarityKind(
        {
            "asymmetry": 1,
            "lopsided_core": 1.5,
            "bend": 1,
            "tail": 0.5,
            "pair": 1,
            "lopsided_group": 1,
        },
        visibility_level=2.0,
        ranking_weight=0.78,
        reasons={
            "second_nucleus": 0.3,
            "companion": 0.3,
            "clumps": 0.5,
            "tail": 0.38,
            "asymmetry": 0.5,
        },
        rank_offset=0,
    ),
    "clumpy": PeculiarityKind({"clumps": 1, "twist": 0.5}, 0.65, 0.03, {"clumps": 0.4}),
    "ring": PeculiarityKind({"ring": 1}, 0.45, 0.1, {"ring": 0.5}),
    "lens": PeculiarityKind({"arc": 1}, 0.2, 0.06, {"arc": 0.2}),
    "other": PeculiarityKind({}, 1.5, 0.03, {}),  # scored by neighbour distance and colour
}
# With a larger weight, evidence from a poorly suited model degrades the ranking.
_EVIDENCE_WEIGHT = 0.5
_STRENGTH_POWER, _QUANTILE_COUNT = 3, 512
_STRONG_RING_FACTOR = 2  # in units of the ring's visibility level
# The discount rises from 0 to its maximum over this range of the mean `chance_pair`.
_CROWDING_RANGE, _MAX_DISCOUNT = (0.15, 0.6), 0.85
_CROWDED_ODDS_FACTOR = 3  # multiplies the single-stamp odds of a chance pair in a crowded field


def compute_chance_pair_discount(chance_pair: np.ndarray, reference_rows: np.ndarray) -> np.ndarray:
    """Return (N,) factors that down-weight chance projections in a crowded field.

    In a sparse field the factor is 1, because a galaxy with several neighbours is then likely to be
    in a physical group.
    """
    crowding = np.interp(chance_pair[reference_rows].mean(), _CROWDING_RANGE, (0, _MAX_DISCOUNT))
    odds = _CROWDED_ODDS_FACTOR * chance_pair.clip(0, 1)
    return 1 - crowding * odds / (odds + 1 - chance_pair.clip(0, 1))


def compute_tail_score(values: np.ndarray, reference_rows: np.ndarray) -> np.ndarray:
    """Return −log10 of the fraction of `reference_rows` whose value is at least as high.

    A score of 2 is the top 1%, for any scale of `values`. It is interpolated between quantiles.
    """
    reference = np.sort(values[reference_rows])
    levels = np.unique(
        reference[-np.geomspace(1, len(reference), _QUANTILE_COUNT).round().astype(int)]
    )
    tail_fractions = 1 - np.searchsorted(reference, levels) / len(reference)
    return np.interp(values, levels, np.log10(1 / tail_fractions))


def reorder_by_evidence(
    strengths: np.ndarray, evidence: np.ndarray, reference_rows: np.ndarray
) -> np.ndarray:
    """Quantile-map the combined ranking of `strengths` and `evidence` back onto `strengths`."""
    strength_score = compute_tail_score(strengths, reference_rows)
    combined_score = compute_tail_score(
        strength_score + _EVIDENCE_WEIGHT * compute_tail_score(evidence, reference_rows),
        reference_rows,
    )
    return np.interp(combined_score, np.sort(strength_score), np.sort(strengths))


def combine_kind_scores(
    strengths: Mapping[str, np.ndarray], scores: Mapping[str, np.ndarray], reference_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Combine each galaxy's tail `scores` into one score, and assign its kind.

    This is a weighted harmonic mean of p-values (Wilson 2019), so a galaxy that is extreme in one
    kind ranks high regardless of the others. A kind whose strength is below its visibility level is
    down-weighted, so that a run without rings lists few galaxies as rings.
    """
    terms, rarities = [], []
    for kind, score in scores.items():
        rule = KIND_RULES[kind]
        visibility = np.minimum(strengths[kind] / rule.visibility_level, 1) ** _STRENGTH_POWER
        terms.append(
            rule.ranking_weight * visibility / (10**-score + rule.rank_offset / reference_count)
        )
        rarities.append(visibility * 10**score)
    # An arc or a clump also makes a galaxy asymmetric, so the ranking weights do not affect the
    # assigned kind. Every peculiar galaxy is isolated in feature space, so "other" is assigned only
    # if its term is the largest.
    other = list(scores).index("other")
    rarities[other] = np.where(np.argmax(terms, axis=0) == other, np.inf, 0)
    kinds = np.array(list(scores), object)[np.argmax(rarities, axis=0)]
    # A strong ring dominates the appearance, even if it also makes the galaxy asymmetric or clumpy.
    is_ringed = strengths["ring"] > _STRONG_RING_FACTOR * KIND_RULES["ring"].visibility_level
    kinds[is_ringed & np.isin(kinds, ("merger", "clumpy"))] = "ring"
    return np.log10(1 + sum(terms)), kinds
