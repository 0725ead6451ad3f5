"""The schema of `metrics.json`. The field names are the file's keys, and are released."""

import json
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

METRICS_FORMAT = 1

Section = dict[str, Any]  # one section before validation, with NumPy scalars and NaN
Number = int | float | None  # None where the value is undefined


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class ClassificationScores(_StrictModel):
    """One method's metrics against a binary truth. The extra keys are `precision_at_<k>`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Number]

    flagged: int
    precision: Number
    recall: Number
    matthews: Number
    auroc: Number
    average_precision: Number
    intervals: dict[str, list[Number] | None] = {}  # 95% bounds, by metric


class RetrievalScores(_StrictModel):
    """One method's recovery of catalogued objects. The counts for chance are expectations."""

    average_precision: Number
    f1: Number
    found_in_head: Number
    found: Number
    known_candidates: Number


class MaskSection(_StrictModel):
    """Metrics against the samples whose masked fraction exceeds `p`."""

    file: str
    p: Number
    masked: int
    methods: dict[str, ClassificationScores]


class CatalogueSection(_StrictModel):
    """Metrics against a catalogue. `head` is the number of candidates behind `found_in_head`."""

    file: str
    listed: int
    in_footprint: int
    radius_deg: Number
    by_size: bool = False  # absent from the files of release 0.1
    head: int
    methods: dict[str, RetrievalScores]


class LabelsSection(_StrictModel):
    """Metrics of the score column `judged_column` against labels."""

    file: str
    labelled: int
    outliers: int
    judged_column: str
    note: str | None
    methods: dict[str, ClassificationScores]


class NeighborRankSection(_StrictModel):
    """The neighbour detector's metrics at each rank R, and its overlap with the top `best`."""

    best: int
    R: dict[str, dict[str, Number]]
    run: dict[str, Number]
    brightness: dict[str, Number]
    chance: dict[str, Number]


class ComparisonSection(_StrictModel):
    """Other detectors on the run's features. `matthews` correlates each pair's flags."""

    samples: int
    matthews: dict[str, dict[str, Number]]
    mask: dict[str, ClassificationScores] | None = None
    outliers: dict[str, ClassificationScores] | None = None
    effect_of_r: NeighborRankSection | None = None


class MeanWithError(_StrictModel):
    """A mean and its standard error."""

    mean: Number
    error: Number


class FeatureSeparation(_StrictModel):
    """One feature's Fisher score, and its mean in each group."""

    name: str
    column: int
    fisher: Number
    outliers: MeanWithError
    others: MeanWithError


class SeparationSection(_StrictModel):
    """The features that best separate outliers. `group` says how those were selected."""

    group: Literal["labelled", "catalogued", "flagged"]
    outliers: int
    others: int
    features: list[FeatureSeparation]


class HistogramSection(_StrictModel):
    """Each group's count and fraction in the bins of `column`."""

    column: str
    edges: list[Number]
    counts: dict[str, list[int]]
    shares: dict[str, list[Number]]


class ChiSquareSection(_StrictModel):
    """A scaled χ² fit to the reconstruction errors, and the count in its tail."""

    degrees_of_freedom: Number
    scale: Number
    limit: Number
    above_limit: int
    expected_above_limit: Number


class RecoveryAtStrength(_StrictModel):
    """Each method's recovered fraction at one strength, and the run's 68% interval."""

    strength: Number
    planted: int
    run: Number
    brightness: Number
    chance: Number
    interval: list[Number]


class CompletenessSection(_StrictModel):
    """The recovery of injected anomalies at the score `threshold`."""

    threshold: Number
    planted: int
    by_strength: list[RecoveryAtStrength]
    by_kind: dict[str, dict[str, Number]]


class MetricsFile(_StrictModel):
    """The content of `metrics.json`. A section that was not computed is absent from the file."""

    format: int
    data: str
    model: str
    detector: str
    samples: int
    flagged: int
    candidates: int
    headline: dict[str, Number]  # in order of priority
    labels: LabelsSection | None = None
    catalogue: CatalogueSection | None = None
    mask: MaskSection | None = None
    comparison: ComparisonSection | None = None
    separating_features: SeparationSection | None = None
    shares: HistogramSection | None = None
    chi_square: ChiSquareSection | None = None
    completeness: CompletenessSection | None = None

    @classmethod
    def from_results(cls, results: dict[str, object]) -> Self:
        """Validate `results`, with NumPy scalars as Python numbers, and NaN or infinity as None."""
        text = json.dumps(results, default=np.generic.item)
        return cls.model_validate(json.loads(text, parse_constant=lambda _: None))

    def to_json(self) -> str:
        """Return the file's text. Unlike pydantic's encoder, this accepts undecodable paths."""
        content = self.model_dump(exclude_unset=True)
        return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
