"""The default galaxy detector, which merges the rankings of all peculiarity kinds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal, cast

import numpy as np
from pydantic import Field

from anomaly.detectors import thresholds
from anomaly.detectors.base import Detection, Detector, Workspace
from anomaly.detectors.neighbor import Neighbor
from anomaly.detectors.preprocessing import validate_finite
from anomaly.detectors.ranking.colour_scores import compute_colour_scores
from anomaly.detectors.ranking.kind_scores import (
    KIND_RULES,
    combine_kind_scores,
    compute_chance_pair_discount,
    compute_tail_score,
    reorder_by_evidence,
)
from anomaly.errors import InputError
from anomaly.io.cache import compute_digest
from anomaly.samples import (
    COLOUR_PREFIXES,
    EVIDENCE_STATS,
    KINDS,
    MEMBER_SEPARATOR,
    FeatureTable,
    StatName,
)
from anomaly.validation import NonNegativeFloat, PositiveInt, validate_arguments, validate_value

_KIND_STATS: tuple[StatName, ...] = (
    *dict.fromkeys(name for rule in KIND_RULES.values() for name in (*rule.weights, *rule.reasons)),
    "chance_pair",
)
# A measure below this fraction of its visibility level is not reported as a reason.
_MIN_RELATIVE_VISIBILITY = 0.7


class Peculiarity(Detector):
    """Scores each of `KINDS` from a model's named measures, and ranks by all kinds or by one.

    A model's `evidence_<kind>` has half the weight of that kind's measures. The kind "other" scores
    the neighbour distance, excluding the `detail_…` features, or an outlying colour. If `measures`
    is set, the score is their sum plus `rarity` times the neighbour distance.

    Args:
        measures: The names of the measures to sum. The default ranks by kind.
        rarity: The weight of the neighbour distance in the kind "other".
        count: The number of samples to flag. The default is 2% of them.
        colour: The weight of an outlying colour in the kind "other".
        kind: The one kind to rank by. The default interleaves all kinds.

    Raises:
        InputError: If an argument is invalid.
    """

    @validate_arguments("detector", {"kind": "kind"})
    def __init__(
        self,
        measures: Annotated[Sequence[str], Field(min_length=1)] | None = None,
        rarity: NonNegativeFloat = 2.0,
        count: PositiveInt | None = None,
        colour: NonNegativeFloat = 6.0,
        kind: str | None = None,
    ) -> None:
        names = cast(Sequence[StatName], measures or ())
        if kind is not None:
            validate_value("kind", kind, Literal[*KINDS])
            if names:
                raise InputError(
                    f"kind={kind} and detector.measures both set the score: set only one of them."
                )
        self.kind, self.measures = kind, tuple(dict.fromkeys(names))
        self.required_stats = self.measures or _KIND_STATS
        self.colour, self.rarity = colour, rarity
        self.neighbor = Neighbor(count=count, approximate=True)

    def check_size(self, samples: int, features: int) -> None:
        self.neighbor.check_size(samples, features)

    def detect(self, table: FeatureTable, workspace: Workspace) -> Detection:
        for name in table.stats.keys() & {*self.required_stats, *EVIDENCE_STATS.values()}:
            validate_finite(table.stats[name], "measures")
        neighbor_detection = self.neighbor.detect(*_drop_detail_features(table, workspace))
        columns = {"neighbor_distance": neighbor_detection.score}
        if self.colour and (colour_score := compute_colour_scores(table)) is not None:
            columns["colour_oddity"] = colour_score
        if table.stats.keys() >= set(_KIND_STATS):
            score, columns = self._score_by_kind(table, columns)
        if self.measures:
            score, columns["reason"] = self._score_by_sum(table, columns)
        threshold = thresholds.compute_threshold(table, score, self.neighbor.count)
        return thresholds.flag_above(score, threshold, neighbor_detection.neighbors, columns)

    def _score_by_kind(
        self, table: FeatureTable, columns: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the score, and `columns` extended by `kind`, `reason` and `score_<kind>`."""
        reference_rows, distance = table.non_artefact_rows, columns["neighbor_distance"]
        strengths = {
            kind: _compute_weighted_sum(table, rule.weights) for kind, rule in KIND_RULES.items()
        }
        discount = compute_chance_pair_discount(table.stats["chance_pair"], reference_rows)
        strengths |= {kind: strengths[kind] * discount for kind in ("merger", "clumpy", "ring")}
        rarity = self.rarity * distance * discount
        strengths["other"], is_colour = self._apply_colour_score(rarity, columns)
        for kind, name in EVIDENCE_STATS.items():
            if name in table.stats:
                strengths[kind] = reorder_by_evidence(
                    strengths[kind], table.stats[name], reference_rows
                )
        scores = {kind: compute_tail_score(strengths[kind], reference_rows) for kind in KINDS}
        score, kinds = combine_kind_scores(strengths, scores, len(reference_rows))
        if self.kind:
            score, kinds = scores[self.kind], np.full(len(table), self.kind, object)
        is_isolated = rarity > _MIN_RELATIVE_VISIBILITY * KIND_RULES["other"].visibility_level
        reasons = np.array(["", "neighbor_distance", "colour"], object)[
            np.where(is_colour, 2, is_isolated)
        ]
        for kind, rule in KIND_RULES.items():
            if rule.reasons:
                rows = np.flatnonzero(kinds == kind)
                reasons[rows] = _name_most_visible_measure(table, rows, rule.reasons)
        if not self.kind:  # report an outlying colour if no shape measure is visible
            is_colour_only = is_colour & (reasons == "")
            kinds[is_colour_only], reasons[is_colour_only] = "other", "colour"
        kind_columns = {"kind": kinds, "reason": reasons} | {f"score_{k}": scores[k] for k in KINDS}
        return score, kind_columns | {**columns}

    def _score_by_sum(
        self, table: FeatureTable, columns: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the score from the sum of `self.measures`, and each sample's reason."""
        weights = dict.fromkeys(self.measures, 1.0)
        total = _compute_weighted_sum(table, weights) + self.rarity * columns["neighbor_distance"]
        score, is_colour = self._apply_colour_score(total, columns)
        return score, np.where(is_colour, "colour", _name_largest_excess(table, self.measures))

    def _apply_colour_score(
        self, score: np.ndarray, columns: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Raise colour outliers to up to `self.colour` above the median. Also mark the raised rows.

        The maximum is used because a sum would promote galaxies that scattered starlight makes both
        asymmetric and discoloured.
        """
        colour_score = columns.get("colour_oddity", np.zeros(len(score)))
        colour_floor = np.where(
            colour_score > 0, np.median(score) + self.colour * colour_score, -np.inf
        )
        return np.maximum(score, colour_floor), colour_floor > score


def _compute_weighted_sum(table: FeatureTable, weights: Mapping[StatName, float]) -> np.ndarray:
    total = np.zeros(len(table))
    for name, weight in weights.items():
        total += weight * table.stats[name]
    return total


def _name_most_visible_measure(
    table: FeatureTable, rows: np.ndarray, visibility_levels: Mapping[StatName, float]
) -> np.ndarray:
    """Return the name of the most visible measure in each of `rows`, or "" if none is visible."""
    visibility = np.array(
        [table.stats[name][rows] / level for name, level in visibility_levels.items()]
    )
    return np.array([*visibility_levels, ""], object)[
        np.where(visibility.max(0) > _MIN_RELATIVE_VISIBILITY, visibility.argmax(0), -1)
    ]


def _name_largest_excess(table: FeatureTable, names: Sequence[StatName]) -> np.ndarray:
    """Return the measure in which each sample most exceeds the median, or "" if there is none."""
    excess = np.array([table.stats[name] - np.median(table.stats[name]) for name in names])
    return np.where(excess.max(0) > 0, np.array(names)[excess.argmax(0)], "")


def _drop_detail_features(
    table: FeatureTable, workspace: Workspace
) -> tuple[FeatureTable, Workspace]:
    """Drop detail, colour and member features, and derive a separate cache key for the result."""
    selected = [
        n
        for n, name in enumerate(table.names)
        if not name.startswith(("detail_", *COLOUR_PREFIXES)) and MEMBER_SEPARATOR not in name
    ]
    if len(selected) == len(table.names):
        return table, workspace
    subset = replace(
        table, values=table.values[:, selected], names=[table.names[n] for n in selected]
    )
    return subset, replace(workspace, table_key=compute_digest(workspace.table_key, selected))
