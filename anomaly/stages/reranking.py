"""Re-ranking a detection from a user's labels or examples: `ranker=`, `like=` and `learn=true`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from anomaly.config.build import build_data
from anomaly.config.request import load_default_config
from anomaly.config.settings import DataConfig, DetectSettings, validate_settings
from anomaly.data import SampleData
from anomaly.detectors.base import Detection
from anomaly.detectors.ranking.ranker import SimilarityRanker
from anomaly.errors import InputError
from anomaly.evaluation.labels.ranker_fitting import fit_label_ranker, load_current_rankers
from anomaly.evaluation.references import load_labels
from anomaly.io.cache import compute_digest
from anomaly.io.tables import SampleNameIndex
from anomaly.pipeline.compatibility import validate_domains
from anomaly.pipeline.run import Run
from anomaly.pipeline.search import Search
from anomaly.storage.input_digests import compute_input_digest
from anomaly.storage.ranker_file import RankerChain

log = logging.getLogger(__name__)


class RankerPipeline:
    """Applies the inherited rankers or the examples, then a ranker fitted to the labels.

    Args:
        settings: The detection's settings.
        search: The search to re-rank. The constructor computes none of its features.
        ranker_run: The run that `settings.ranker` names.

    Raises:
        InputError: If the ranker, an example or the labels do not apply to the data.
    """

    def __init__(self, settings: DetectSettings, search: Search, ranker_run: Run | None) -> None:
        self._settings, self._search = settings, search
        chain = load_current_rankers(ranker_run) if ranker_run else RankerChain()
        self._inherited = RankerChain(chain.rankers)
        if ranker_run and not self._inherited.rankers:
            raise InputError(
                f"ranker={settings.ranker} has no fitted ranker. Review it, or use learn=true."
            )
        if ranker_run:
            domains = chain.domains or _read_domains(ranker_run)
            validate_domains(f"ranker={settings.ranker}", domains, search.data.domains)
        self._example_ids = [name for name in settings.like or () if not _is_file_path(name)]
        self._example_data = self._load_example_files(
            [n for n in settings.like or () if n not in self._example_ids]
        )
        self._example_indices = self._find_example_rows() if self._example_ids else np.empty(0, int)
        self.labels = load_labels(search.data, str(settings.labels)) if settings.learn else None

    @property
    def input_digest(self) -> str | None:
        """A digest of the ranker and the examples that is independent of their paths."""
        if not (self._inherited.rankers or self._settings.like):
            return None
        return compute_digest(
            self._inherited.to_json(),
            self._example_ids,
            self._example_data and compute_input_digest(self._example_data),
        )

    def rerank(self, detection: Detection) -> tuple[Detection, RankerChain]:
        """Return `detection` with the new scores and unchanged flags, and the applied rankers."""
        table, chain = self._search.features, self._inherited
        if self._settings.like:
            examples = [table.values[self._example_indices]]
            if self._example_data:  # with a reference, they are not too few for the detector
                search = replace(
                    self._search.with_data(self._example_data), reference=self._search.data
                )
                examples.append(search.features.values)
            chain = RankerChain([SimilarityRanker.from_examples(np.concatenate(examples), table)])
        score, columns = detection.score, {**detection.columns, "detector_score": detection.score}
        for ranker in chain.earlier:
            score = ranker.rerank(table, score, columns)
        if self.labels:
            columns |= {"score_before_answers": score} if chain.earlier else {}
            chain = fit_label_ranker(chain, self._search, score, columns, self.labels.path)
            score = chain.rankers[-1].rerank(table, score, columns)
            log.info(
                "Re-ranked from the %d labels in %s, so this order does not test the detector. "
                "Its score is the column detector_score.",
                *(len(self.labels.rows), self.labels.path),
            )
        if not chain.rankers:
            return detection, chain
        chain = replace(chain, domains=self._search.data.domains)
        return replace(detection, score=score, columns=columns), chain

    def _find_example_rows(self) -> np.ndarray:
        """Return the rows of the samples that `like` names by id."""
        data = self._search.data
        names = SampleNameIndex(data.samples["id"], data.list_input_files)
        matches = [names.find_rows(name) for name in self._example_ids]
        for name, rows in zip(self._example_ids, matches, strict=True):
            if not rows:
                raise InputError(
                    f"like: {name} is neither a file nor an id of this data, "
                    f"such as {names.ids[0]!r}."
                )
            if len(rows) > 1:
                ambiguous_ids = " and ".join(repr(names.ids[row]) for row in rows[:2])
                raise InputError(f"like: {name} matches both {ambiguous_ids}. Give the full id.")
        return np.unique(matches)

    def _load_example_files(self, paths: list[str]) -> SampleData | None:
        """Return the files at `paths` as a data module with the searched data's bands and size."""
        settings = self._settings
        if not paths:
            return None
        if settings.data.example_files is None:
            raise InputError(f"like: data={settings.data.name} takes ids, and no image files.")
        config = load_default_config("data", settings.data.example_files, settings.config_dirs)
        data_config = validate_settings(DataConfig, config | {"images": paths}, "data")
        try:
            examples = build_data(
                data_config, settings.cache_dir, self._search.data.trained_state()
            )
            stamp_count = len(examples.samples)
        except InputError as error:
            raise InputError(f"like: {str(error).replace('data.images', 'the example')}") from error
        # Each example must be comparable with some of the data, which may hold several domains.
        if not set(examples.domains) <= set(self._search.data.domains):
            raise InputError(
                f"like: the examples hold {' and '.join(examples.domains)}, but the searched data "
                f"holds {' and '.join(self._search.data.domains)}, whose features are not "
                "comparable. Give examples of the same type, or ids from candidates.csv."
            )
        log.info("Ranking by similarity to the %d stamps that like= names.", stamp_count)
        return examples


def _read_domains(run: Run) -> Sequence[str]:
    """Return the domains of a run whose `ranker.json` lacks them, if its data still opens."""
    try:
        return run.search.data.domains
    except InputError as error:
        log.warning("Cannot verify that ranker=%s applies to this data: %s", run.directory, error)
        return ()


def _is_file_path(name: str) -> bool:
    """Return whether `name` is a file. The resolved settings hold files as absolute paths."""
    return Path(name).is_absolute() and Path(name).exists()
