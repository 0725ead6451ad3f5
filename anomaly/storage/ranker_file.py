"""`ranker.json`: a run's fitted rankers. It holds only names and numbers, so it cannot run code."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from anomaly.detectors.ranking.ranker import KIND_COLUMNS, Embedding, Ranker, SimilarityRanker
from anomaly.errors import InputError
from anomaly.io.code_digest import VERSION

RANKER_FILE, RANKER_FORMAT = "ranker.json", 2


@dataclass(frozen=True)
class RankerChain:
    """Rankers in the order of fitting. Each one's score is the next one's prior.

    The field names are the keys of `ranker.json`.

    Attributes:
        earlier: The rankers from `ranker=` or `like=`.
        own: The ranker fitted to the labels of the run's own samples.
        answers_hash: The content hash of the file of those labels.
        domains: The `SampleData.domains` of the fitted data. Empty in format 1.
    """

    earlier: Sequence[Ranker | SimilarityRanker] = ()
    own: Ranker | SimilarityRanker | None = None
    answers_hash: str | None = None
    domains: Sequence[str] = ()

    @property
    def rankers(self) -> list[Ranker | SimilarityRanker]:
        """All rankers, in the order of application."""
        return [*self.earlier, *([self.own] if self.own else [])]

    def to_json(self) -> str:
        """Return the text of `ranker.json`."""
        header = {"format": RANKER_FORMAT, "version": VERSION}
        return json.dumps(header | asdict(self), default=np.ndarray.tolist) + "\n"


def read_rankers(directory: Path) -> RankerChain:
    """Return the rankers of the run in `directory`; none if it has no `ranker.json`.

    Raises:
        InputError: If the file is damaged or of a newer format.
    """
    path = directory / RANKER_FILE
    if not path.is_file():
        return RankerChain()
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > RANKER_FORMAT:
            raise InputError(f"{path} was written by a newer release. Upgrade anomaly.")
        fitted = _parse_ranker(content["own"]) if content["own"] else None
        domains = [str(name) for name in content["domains"]] if content["format"] > 1 else []
        inherited = [_parse_ranker(item) for item in content["earlier"]]
        return RankerChain(inherited, fitted, content["answers_hash"], domains)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged. Delete it, and review the run again.") from error


def _parse_ranker(content: dict[str, Any]) -> Ranker | SimilarityRanker:
    embedding = _parse_embedding(content["embedding"])
    dimensions, centre_count = len(embedding.origin), len(content["centres"])
    centres = _parse_array(content["centres"], centre_count, dimensions)
    if "weights" not in content:
        return SimilarityRanker(embedding, centres)
    weight_count = 2 + len(KIND_COLUMNS) + dimensions + centre_count
    return Ranker(embedding, centres, _parse_array(content["weights"], weight_count))


def _parse_embedding(content: dict[str, Any]) -> Embedding:
    names, dimensions = [str(name) for name in content["names"]], len(content["origin"])
    mean, scale = (_parse_array(content[key], len(names)) for key in ("mean", "spread"))
    if not (scale > 0).all():
        raise ValueError("spread must be positive")
    axes = _parse_array(content["axes"], len(names), dimensions)
    return Embedding(names, mean, scale, axes, _parse_array(content["origin"], dimensions))


def _parse_array(values: object, *shape: int) -> np.ndarray:
    array = np.array(values, np.float32)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"expected finite numbers of shape {shape}")
    return array
