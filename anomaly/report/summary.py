"""The report's header: what was searched, what was found, and how reliable it is."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from anomaly.data import SampleData
from anomaly.evaluation.evaluation import Evaluation
from anomaly.geometry import to_lon_lat
from anomaly.pipeline.candidates import get_artefact_mask
from anomaly.pipeline.run import Run
from anomaly.report.explanations import ScoreExplainer
from anomaly.report.formatting import (
    format_count,
    format_count_with_verb,
    format_false_alarms,
    format_number,
    join_with_and,
    pluralise,
)
from anomaly.report.reliability import Reliability, assess_reliability
from anomaly.samples import RGB

_PROBE_COUNT, _MIN_PROBE_HITS = 100_000, 100  # random points that estimate the sky fraction
_MAX_NAMED_FILES = 3


@dataclass(frozen=True)
class RunSummary:
    """The sentences of the report's header."""

    title: str
    searched: str
    findings: str
    reliability: Reliability

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> "RunSummary":
        run = evaluation.run
        flag_count, total = (
            int(run.candidates["flagged"].sum()),
            int((~get_artefact_mask(run.scores)).sum()),
        )
        title = (
            format_count(flag_count, "flagged candidate") if flag_count else "No flagged candidate"
        )
        title = f"At least {title}" if flag_count and _is_truncated(run) else title
        title += f" from {format_count(total, run.search.data.presentation.noun)}"
        return cls(
            title,
            _describe_search(run),
            _describe_findings(evaluation),
            assess_reliability(evaluation),
        )


def _describe_search(run: Run) -> str:
    data, is_artefact = run.search.data, get_artefact_mask(run.scores)
    samples = format_count(int((~is_artefact).sum()), data.presentation.noun)
    text = f"{samples} in {_describe_source(run)}"
    if len(bands := data.layout.bands) > 1 and bands != RGB:
        text += f", in bands {join_with_and(bands)}"
    if data.presentation.as_map and (sky_fraction := _estimate_sky_fraction(data)):
        text += f", over {format_number(100 * sky_fraction, 2)}% of the sky"
    if is_artefact.any():
        artefact_counts = run.scores["artefact"][is_artefact].value_counts()
        text += f". Besides them, {format_count(int(is_artefact.sum()), 'likely artefact')} "
        text += f"{'was' if is_artefact.sum() == 1 else 'were'} set aside: "
        text += _format_counts(artefact_counts.to_dict())
    return f"{text}."


def _describe_source(run: Run) -> str:
    data_settings = run.settings.data
    if run.search.data.is_simulated:
        return "simulated data"
    paths = data_settings.arguments.get("maps") or data_settings.arguments.get("images")
    if not paths:
        return f"data={data_settings.name}"
    names = [f"“{Path(path).name}”" for path in (paths if isinstance(paths, list) else [paths])]
    return (
        join_with_and(names) if len(names) <= _MAX_NAMED_FILES else format_count(len(names), "file")
    )


def _estimate_sky_fraction(data: SampleData) -> float | None:
    hits = data.coverage.contains(
        *to_lon_lat(np.random.default_rng(0).normal(size=(_PROBE_COUNT, 3)))
    )
    return float(hits.mean()) if hits.sum() >= _MIN_PROBE_HITS else None


def _describe_findings(evaluation: Evaluation) -> str:
    run, explainer = evaluation.run, ScoreExplainer(evaluation.run)
    flagged = run.candidates[run.candidates["flagged"]]
    artefacts = int(get_artefact_mask(run.scores)[run.candidates.index].sum())
    list_text = (
        f"The list holds the best {format_count(len(run.candidates) - artefacts, 'candidate')}"
    )
    list_text += f", and then {format_count(artefacts, 'likely artefact')}." if artefacts else "."
    if flagged.empty:
        return f"{list_text} None scores high enough to be flagged."
    text = f"{list_text} {format_count_with_verb(len(flagged))} flagged"
    categories = Counter(explainer.get_category(explainer.get_record(row)) for row in flagged.index)
    sentences = [f"{text}." if None in categories else f"{text}, as {_format_counts(categories)}."]
    if (catalogue := evaluation.catalogue) and catalogue.headline_keys:
        known_count = int((catalogue.matches["status"][flagged.index] == "known").sum())
        name = catalogue.catalogue.path.name
        sentences.append(
            f"Of those, {format_count_with_verb(known_count)} in {name} "
            f"and {format_count_with_verb(len(flagged) - known_count)} not."
        )
    if _is_truncated(run):
        sentences.append("More are flagged than are listed: detect with a larger top= to see them.")
    elif (flag_count := run.scores["flagged"].sum()) > len(flagged):
        nouns = pluralise(run.search.data.presentation.noun)
        sentences.append(f"Each counts once, though {flag_count:,} overlapping {nouns} show them.")
    if "false_alarms" in flagged:
        expected = format_false_alarms(flagged["false_alarms"].max())
        sentences.append(f"False alarms to expect among them: {expected}.")
    else:
        sentences.append("A flag marks the highest scores, and is not a test of significance.")
    return " ".join(sentences)


def _is_truncated(run: Run) -> bool:
    """Return whether `top` excluded flagged objects from the candidates."""
    is_flagged = run.candidates["flagged"]
    may_continue = len(is_flagged) == run.settings.top and (
        is_flagged.iloc[-1] or "detector_score" in run.scores
    )
    return bool(may_continue and run.scores["flagged"].sum() > is_flagged.sum())


def _format_counts(counts: Mapping[Any, int]) -> str:
    return join_with_and(f"{name} ({count:,})" for name, count in Counter(counts).most_common())
