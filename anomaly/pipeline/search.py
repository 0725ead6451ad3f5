"""`Search`: the pipeline from a data module, through a model and a detector, to candidates."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from lightning import Fabric

from anomaly.data import SampleData
from anomaly.data.stream import Workers
from anomaly.detectors.base import Detection, Detector, Workspace
from anomaly.distributed.devices import Devices
from anomaly.errors import InputError
from anomaly.io.cache import compute_digest
from anomaly.io.code_digest import compute_plugin_digest
from anomaly.models.base import FeatureModel
from anomaly.pipeline.calibration import compute_p_values, estimate_false_alarms
from anomaly.pipeline.candidates import build_score_table, format_neighbor_ids, select_candidates
from anomaly.pipeline.extraction import get_extractor_class
from anomaly.pipeline.reference_scoring import concatenate_tables, drop_reference_rows
from anomaly.samples import FeatureTable


@dataclass(frozen=True)
class Ranking:
    """A detection with the tables that are derived from it."""

    detection: Detection
    scores: pd.DataFrame  # a row per sample
    candidates: pd.DataFrame  # best first, indexed by their rows in `scores`


@dataclass(eq=False)
class Search:
    """Joins a data module, a model and a detector. Results are computed lazily and cached.

    Attributes:
        model_key: A digest of the model's class, code, settings and weights.
        workers: What loads the batches; see `Workers`.
        top: The number of candidates to list.
        null_skies: The number of null simulations that calibrate `false_alarms`.
        reference: Other samples, among which those of `data` are scored.
        null_data: The user's null simulations, which replace `null_skies`.
    """

    data: SampleData
    model: FeatureModel
    detector: Detector
    model_key: str
    devices: Devices = field(default_factory=Devices)
    workers: Workers = 0
    top: int = 400
    null_skies: int = 0
    reference: SampleData | None = None
    null_data: Sequence[SampleData] = ()

    def __post_init__(self) -> None:
        simulation_count = 0 if self.null_data else self.null_skies
        self._extractor = get_extractor_class(type(self.model))(
            self.data, self.model, self.model_key, self.devices, self.workers, simulation_count
        )
        self.data = self._extractor.data

    def with_data(self, data: SampleData) -> "Search":
        """Return the same search of `data`, on one device and without null simulations."""
        return replace(
            self, data=data, devices=self.devices.to_single_device(), null_skies=0, null_data=()
        )

    def restore_samples(self, scores: pd.DataFrame) -> None:
        """Take the samples from a finished run's `scores`, if the model found them."""
        self._extractor.restore_samples(scores)
        self.data = self._extractor.data

    @property
    def has_fixed_samples(self) -> bool:
        """Whether the samples are known before the model has run."""
        return self._extractor.has_fixed_samples

    @cached_property
    def reference_search(self) -> "Search":
        """The search of the reference's samples, or this search if there is no reference."""
        if self.reference is None:
            return self
        return replace(self.with_data(self.reference), reference=None)

    def supports_detector(self, detector: Detector) -> bool:
        """Return whether `detector` accepts this model's statistics and this many samples."""
        try:
            detector.check_size(*self.features.values.shape)
        except InputError:
            return False
        return set(detector.required_stats) <= set(self.model.stat_names)

    @property
    def features_key(self) -> str:
        """A digest of all that determines `features`."""
        return self._extractor.key

    @cached_property
    def features(self) -> FeatureTable:
        """The feature table, with a row for each sample."""
        if not self.has_features():
            self.check_size()
        return self._extractor.load_features()

    def has_features(self) -> bool:
        """Return whether the model's outputs are in the cache."""
        return self._extractor.is_cached()

    def check_size(self, detector: Detector | None = None) -> None:
        """Raise `InputError` if the detector's settings need more samples or features.

        Args:
            detector: The detector to check, even if the model must run first. By default the
                search's detector is checked, provided that the samples are fixed.
        """
        shape = self._extractor.get_max_shape()
        if shape is None and detector is None:
            return
        sample_count, feature_count = shape or self.features.values.shape
        if self.reference and (reference_shape := self.reference_search._extractor.get_max_shape()):
            sample_count += reference_shape[0]
        (detector or self.detector).check_size(sample_count, feature_count)

    def is_large_enough(self) -> bool:
        """Return whether `check_size` passes."""
        try:
            self.check_size()
        except InputError:
            return False
        return True

    def extract_features(self, fabric: Fabric) -> None:
        """Compute the model's missing outputs. Every rank of `fabric` must call this."""
        self.check_size()
        self._extractor.fill_cache(fabric)

    def detect(self, detector: Detector | None = None) -> Detection:
        """Score and flag each sample with `detector`, by default the search's.

        Raises:
            InputError: If the detector needs more samples or features.
        """
        detector = detector or self.detector
        self.check_size(detector)
        detector_digest = compute_plugin_digest(type(detector))
        if (reference := self.reference_search) is not self:
            key = compute_digest(self.features_key, reference.features_key, detector_digest)
            workspace = Workspace(self.devices.torch_device, None, self.data.cache, key)
            table = concatenate_tables(self.features, reference.features)
            detection = detector.detect_excluding_artefacts(table, workspace)
            return drop_reference_rows(detection, reference.features)
        key, exact_count = self.features_key + detector_digest, 2 * self.top
        while True:
            workspace = Workspace(self.devices.torch_device, exact_count, self.data.cache, key)
            detection = detector.detect_excluding_artefacts(self.features, workspace)
            if not self._reports_inexact_score(detection):
                return detection
            exact_count *= 4

    def _reports_inexact_score(self, detection: Detection) -> bool:
        """Return whether the score of a flagged sample or a candidate is only a bound.

        Merging and artefacts take the candidates and the flags deeper than `top` into the ranking.
        """
        is_bound = detection.columns.get("score_is_bound")
        return is_bound is not None and bool(
            is_bound[detection.flagged].any()
            or is_bound[self.rank(detection).candidates.index].any()
        )

    def rank(self, detection: Detection | None = None, top: int | None = None) -> Ranking:
        """Select the `top` distinct candidates of `detection`. Both default to the search's."""
        detection = detection or self.detect()
        scores = build_score_table(self.data, self.features, detection)
        candidates = select_candidates(self.data, scores, top or self.top)
        return Ranking(detection, scores, candidates)

    def build_catalogue(self, ranking: Ranking) -> pd.DataFrame:
        """Return the candidates of `ranking` with their photometry and nearest neighbours."""
        candidates = ranking.candidates
        columns = dict(self.data.photometry.measure_candidates(candidates).items())
        if (neighbors := ranking.detection.neighbors) is not None:
            columns["neighbors"] = format_neighbor_ids(self.data, neighbors[candidates.index])
        return candidates.assign(**columns)

    def calibrate_detection(self, detection: Detection) -> Detection:
        """Return `detection` with the columns `false_alarms` and `p_value`, where available.

        If the detector has `max_false_alarms`, the flags and the threshold then follow from it.
        """
        columns, score = dict(detection.columns), detection.score
        if self.null_data:
            null_scores = [search.compute_distinct_scores() for search in self.null_searches]
            columns["false_alarms"] = estimate_false_alarms(score, null_scores)
            columns["p_value"] = compute_p_values(score, null_scores)
        else:
            false_alarms = self._extractor.estimate_false_alarms(
                score, lambda data: self.with_data(data).compute_distinct_scores()
            )
            columns |= {} if false_alarms is None else {"false_alarms": false_alarms}
        if "false_alarms" not in columns or self.detector.max_false_alarms is None:
            return replace(detection, columns=columns)
        flagged = columns["false_alarms"] <= self.detector.max_false_alarms
        threshold = float(score[~flagged].max(initial=0))
        return replace(detection, flagged=flagged, threshold=threshold, columns=columns)

    @property
    def null_searches(self) -> Iterator["Search"]:
        """The same search of each of `null_data`, on a new copy so that its maps are freed."""
        return (self.with_data(copy.copy(data)) for data in self.null_data)

    def compute_distinct_scores(self) -> np.ndarray:
        """Return the scores of all distinct candidates, best first."""
        return self.rank(top=len(self.data.samples)).candidates["score"].to_numpy()
