"""Unsupervised anomaly detection in astronomical data.

    scores = anomaly.score(images)

Each stage is also a function that returns the run's directory and raises `InputError` on invalid
input. It takes settings as command-line overrides, keywords or dictionaries:

    model = anomaly.train(data={"name": "healpix", "maps": "maps/*.fits"})
    run = anomaly.detect(checkpoint=model, top=100)
    anomaly.evaluate(f"run={run}", {"mask": "ut78.fits"})
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from anomaly.pipeline.run import Run

__all__ = ["Run", "detect", "evaluate", "export", "score", "train"]

# Imports are deferred to the first call, so that a command's --help does not load torch.


def train(*settings: str | Mapping[str, object], **keywords: object) -> Path:
    """Train a model, as `train.py` does. Pass the result to `detect` as its `checkpoint`.

    Args:
        *settings: Command-line overrides such as "seed=1", or dictionaries of settings.
        **keywords: More settings. A nested dictionary sets dotted keys.

    Returns:
        The run's directory.

    Raises:
        InputError: If a setting or an input file is invalid.
    """
    return _run_stage("train", *settings, keywords)


def detect(*settings: str | Mapping[str, object], **keywords: object) -> Path:
    """Rank the samples, as `detect.py` does. A notebook displays the result's best candidates.

    Args:
        *settings: Command-line overrides such as "top=100", or dictionaries of settings.
        **keywords: More settings. A nested dictionary sets dotted keys.

    Returns:
        The run's directory.

    Raises:
        InputError: If a setting, an input file or the checkpoint is invalid.
    """
    return _run_stage("detect", *settings, keywords)


def evaluate(*settings: str | Mapping[str, object], **keywords: object) -> Path:
    """Write the metrics and the report of the detection that `run` names.

    Args:
        *settings: Command-line overrides such as "run=runs/search", or dictionaries of settings.
        **keywords: More settings. A nested dictionary sets dotted keys.

    Returns:
        The run's directory.

    Raises:
        InputError: If a setting is invalid, or `run` holds no detection.
    """
    return _run_stage("evaluate", *settings, keywords)


def export(*settings: str | Mapping[str, object], **keywords: object) -> Path:
    """Write cut-outs and tables into `export/` of the detection that `run` names.

    Args:
        *settings: Command-line overrides such as "run=runs/search", or dictionaries of settings.
        **keywords: More settings. A nested dictionary sets dotted keys.

    Returns:
        The run's directory.

    Raises:
        InputError: If a setting is invalid, or `run` holds no detection.
    """
    return _run_stage("export", *settings, keywords)


def score(
    images: object, *settings: Mapping[str, object], nest: bool = False, **keywords: object
) -> "pd.DataFrame":
    """Score an array without keeping any files.

    Args:
        images: Stamps, as one array or a list; one large image; or HEALPix maps in Galactic
            coordinates, as (pixels) or (bands, pixels).
        *settings: Dictionaries of the settings of `detect` and `train`.
        nest: Whether HEALPix maps are in NESTED order rather than RING.
        **keywords: More settings.

    Returns:
        For stamps, a row each in the input order, with `score` and `rank`. Otherwise a row for
        each object, best first.

    Raises:
        InputError: If `images` or a setting is invalid.
    """
    from anomaly.api.arrays import score_array

    return score_array(images, [*settings, keywords], nest=nest)


def _run_stage(stage: str, *settings: str | Mapping[str, object]) -> Path:
    from anomaly.api.stages import run_stage

    return run_stage(stage, settings)


def __getattr__(name: str) -> object:
    if name != "Run":
        raise AttributeError(f"module 'anomaly' has no attribute '{name}'")
    from anomaly.pipeline.run import Run

    return Run


def _render_run_html(run: "Run") -> str:
    from anomaly.report.notebook import render_run_html

    return render_run_html(run)


def _register_notebook_formatter() -> None:
    """Make IPython display a `Run` as its best candidates, without importing either."""
    ipython = sys.modules.get("IPython")
    if ipython and (shell := ipython.get_ipython()):
        formatter = shell.display_formatter.formatters["text/html"]
        formatter.for_type_by_name("anomaly.pipeline.run", "Run", _render_run_html)


_register_notebook_formatter()
