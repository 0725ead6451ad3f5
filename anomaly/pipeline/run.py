"""`Run`: a finished detection, opened for evaluation, review or export."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.config.build import build_data, compute_plugin_code_digest
from anomaly.config.nodes import ConfigNode, find_targets
from anomaly.config.settings import (
    DataConfig,
    DetectSettings,
    FinishedRunSettings,
    validate_settings,
)
from anomaly.config.stored import COMPONENT_TYPES, StoredSettings
from anomaly.data import SampleData
from anomaly.errors import InputError
from anomaly.geometry import angle_to_chord, to_unit_vectors
from anomaly.io.files import to_absolute_path
from anomaly.io.tables import read_table
from anomaly.pipeline.assembly import assemble_search
from anomaly.pipeline.search import Search
from anomaly.storage import ranker_file
from anomaly.storage.checkpoint import PREVIOUS_BEST_TEMPLATE, Checkpoint, load_checkpoint
from anomaly.storage.input_digests import compute_input_digest, describe_latest_change
from anomaly.storage.migrations import format1, format2
from anomaly.storage.run_record import read_record
from anomaly.storage.score_table import read_scores

log = logging.getLogger(__name__)

CANDIDATES_COPY_FILE = ".candidates.csv"  # a copy, so that users may sort and trim candidates.csv
_PROBED_CANDIDATE_COUNT = 16
_POSITION_TOLERANCE = angle_to_chord(0.05 / 3600)


class Run:
    """A finished detection. In Jupyter it is displayed as the images of its best candidates.

    A run directory never causes an import. If the run uses custom classes, pass `config_dirs` or
    `classes`.

    Args:
        directory: The output directory of the detection.
        cache_dir: The cache directory, by default the run's.
        accelerator: By default the CPU if the run used it, and otherwise `auto`.
        config_dirs: The directories of the run's custom configs.
        classes: Custom class paths, such as `{"model.network._target_": "mine.Network"}`.

    Raises:
        InputError: If the directory holds no finished detection.
    """

    def __init__(
        self,
        directory: str | Path,
        cache_dir: str | None = None,
        *,
        accelerator: str | None = None,
        config_dirs: Sequence[str | Path] = (),
        classes: Mapping[str, str] | None = None,
    ) -> None:
        self.directory = to_absolute_path(directory)
        self._cache_dir, self._accelerator = cache_dir, accelerator
        self._config_dirs = [str(to_absolute_path(path)) for path in config_dirs]
        self._classes = classes or {}
        record = read_record(self.directory)
        if record is None or record.stage != "detect":
            raise InputError(
                f"run={directory} holds no detection. Give a directory that detect.py wrote."
            )
        if not record.finished:
            raise InputError(f"run={directory} is not finished. Run detect.py into it again.")
        self.record = record
        self.settings = validate_settings(DetectSettings, record.settings)

    @classmethod
    def from_settings(cls, settings: FinishedRunSettings) -> "Run":
        """Open the run that an evaluation's, export's or review's `settings` name."""
        return cls(
            settings.run,
            settings.cache_dir,
            accelerator=settings.trainer.accelerator,
            config_dirs=settings.config_dirs,
            classes=settings.named_classes,
        )

    def __fspath__(self) -> str:
        return str(self.directory)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The score table, with a row for each sample."""
        return read_scores(self.directory)

    @cached_property
    def candidates(self) -> pd.DataFrame:
        """The candidates as detected, best first, indexed by their rows in `scores`.

        Raises:
            InputError: If the candidates file lacks a required column, or its rows do not match
                `scores`.
        """
        path = self.directory / CANDIDATES_COPY_FILE
        path = path if path.exists() else self.directory / "candidates.csv"
        table = read_table(path)
        if {"rank", "id", "score", "flagged"} <= set(table):
            table = table.sort_values("rank")
            listed_rows = np.flatnonzero(self.scores["id"].isin(table["id"]))
            indices = pd.Index(self.scores["id"].iloc[listed_rows]).get_indexer(table["id"])
            rows = np.append(listed_rows, -1)[indices]
            if (rows >= 0).all() and table["rank"].tolist() == list(range(1, len(table) + 1)):
                return table.set_axis(rows)
        raise InputError(f"{path} lacks rows or columns of the run's. Run detect.py again.")

    @property
    def score_before_answers(self) -> pd.Series:
        """The prior for a review: the score before any ranker was fitted to this run's labels."""
        prior_score = self.scores.get("score_before_answers", self.scores.get("detector_score"))
        return prior_score if self.settings.learn else self.scores["score"]

    @property
    def cache_dir(self) -> str | None:
        """The requested cache directory, or else the run's."""
        return self._cache_dir or self.settings.cache_dir

    @property
    def training_directory(self) -> Path | None:
        """The checkpoint's run, which may hold `logs/version_*/metrics.csv` and `lr_finder.csv`."""
        return Path(self.settings.checkpoint).parents[1] if self.settings.checkpoint else None

    @cached_property
    def search(self) -> Search:
        """The run's data, model and detector, at its precision, on one local device.

        Raises:
            InputError: If the data, the reference or the checkpoint has changed since the run.
        """
        was_on_cpu = self.settings.trainer.accelerator == "cpu"
        accelerator = self._accelerator or ("cpu" if was_on_cpu else "auto")
        trainer = {"accelerator": accelerator, "precision": self.settings.trainer.precision}
        local_settings = {
            "trainer": trainer,
            "cache_dir": self.cache_dir,
            "config_dirs": self._config_dirs,
        }
        settings = validate_settings(
            DetectSettings,
            self.record.settings
            | self._restore_components()
            | local_settings
            | {"null_maps": None},
        )
        search = assemble_search(settings, self.load_checkpoint(), load_reference_data(settings))
        search.restore_samples(self.scores)
        if self.record.plugin_code not in (
            None,
            compute_plugin_code_digest(*settings.components.values()),
        ):
            log.warning("Your classes were edited after this run, whose scores are the old code's.")
        if not (self.has_same_inputs(search.data) and self._has_same_samples(search.data)):
            raise InputError(
                f"The data of {self.directory} has changed since the run"
                f"{describe_latest_change(search.data, self.written_ns)}. "
                "Restore the input files, or run detect.py again with overwrite=true."
            )
        expected = self.record.reference_content
        if search.reference and expected not in (None, compute_input_digest(search.reference)):
            raise InputError(
                f"The data of reference={settings.reference} has changed since "
                f"{self.directory} was scored against it. "
                "Restore it, or run detect.py again with overwrite=true."
            )
        return search

    @property
    def written_ns(self) -> int:
        """The modification time of the run's scores, in nanoseconds."""
        return (self.directory / "scores.fits").stat().st_mtime_ns

    @property
    def stored_settings(self) -> StoredSettings:
        """The recorded settings, for another job to inherit."""
        record = self.record
        return StoredSettings(
            str(self.directory),
            record.settings,
            record.classes,
            self.settings.config_dirs,
            legacy_data_arguments=format2.get_legacy_data_arguments(record.settings["data"]),
        )

    def _restore_components(self) -> ConfigNode:
        """Return the data, model and detector configs. No class comes from the run directory."""
        stored = self.stored_settings
        components = {
            group: stored.restore_section(group, self._config_dirs, self._classes)
            for group in COMPONENT_TYPES
        }
        components["data"] |= {"base_url": None} if "base_url" in components["data"] else {}
        components["data"] = (
            format2.get_default_reader(self.record.settings["data"]) | components["data"]
        )
        if self.record.format == 1:
            components["data"] = format1.add_legacy_reader(components["data"])
        components["detector"]["null_skies"] = self.settings.detector.null_skies
        return components

    def load_checkpoint(self, relocated: Checkpoint | None = None) -> Checkpoint | None:
        """Return the run's checkpoint, or None if its model needs none.

        Args:
            relocated: Replaces the recorded path, if it has the same weights.

        Raises:
            InputError: If the file is missing or its weights have changed.
        """
        if relocated and relocated.identity == self.record.checkpoint_identity:
            self.settings = self.settings.replace(checkpoint=str(relocated.path))
        path, identity = self.settings.checkpoint, self.record.checkpoint_identity
        if path and not Path(path).is_file():
            raise InputError(
                f"{self.directory}: checkpoint not found: {path}. "
                "Restore it, or run detect.py again."
            )
        if not path:
            return None
        # An extended training keeps its previous best weights beside the new ones.
        for file in (Path(path), *Path(path).parent.glob(PREVIOUS_BEST_TEMPLATE.format("*"))):
            checkpoint = load_checkpoint(file)
            assert checkpoint is not None
            if checkpoint.identity == identity or (
                self.record.format == 1 and format1.matches_identity(checkpoint.weights, identity)
            ):
                return checkpoint
        raise InputError(f"{path} has changed since this run. Run detect.py again.")

    def has_same_inputs(self, data: SampleData) -> bool:
        """Return whether the files of `data` have the content that this run read.

        Files are hashed only if their paths, sizes or times have changed. A run of format 1 has no
        digest, so its ids, positions and best candidates' pixels are compared instead.
        """
        if data.key == self.record.data_key:
            return True
        if self.record.data_content:
            return compute_input_digest(data) == self.record.data_content
        return self._has_same_samples(data) and np.allclose(
            compute_pixel_probe(data, self.candidates), self.record.pixel_probe, rtol=1e-3
        )

    def _has_same_samples(self, data: SampleData) -> bool:
        """Compare ids and positions, since another release may parse the same files differently."""
        samples, scores = data.samples, self.scores
        if not samples["id"].astype(str).equals(scores["id"].astype(str)):
            return False
        current, stored = (
            to_unit_vectors(table["ra"], table["dec"]) for table in (samples, scores)
        )
        return not (np.linalg.norm(current - stored, axis=1) > _POSITION_TOLERANCE).any()


def open_ranker_run(location: str, config: ConfigNode, config_dirs: Sequence[str]) -> Run:
    """Open the run that `ranker=` names, with the custom classes in this job's `config`.

    Args:
        location: A detection's directory, or the ranker file in it.
        config: This job's composed config.
        config_dirs: The user's config directories.

    Raises:
        InputError: If `location` holds no detection, or `config` names another checkpoint.
    """
    path = to_absolute_path(location)
    directory = path.parent if path.name == ranker_file.RANKER_FILE else path
    if (
        not directory.is_dir()
        or (record := read_record(directory)) is None
        or record.stage != "detect"
    ):
        raise InputError(
            f"ranker={location} holds no detection. Give a directory that detect.py wrote."
        )
    targets = find_targets({group: config[group] for group in COMPONENT_TYPES})
    classes = {key: name for key, name in targets.items() if key in record.classes}
    run = Run(directory, config["cache_dir"], config_dirs=config_dirs, classes=classes)
    requested_checkpoint = load_checkpoint(config["checkpoint"])
    run_checkpoint = run.load_checkpoint(requested_checkpoint)
    if requested_checkpoint and (
        run_checkpoint is None or run_checkpoint.identity != requested_checkpoint.identity
    ):
        raise InputError(f"ranker={location} was fitted with another model. Omit checkpoint=.")
    return run


def find_reference_checkpoint(location: str) -> str | None:
    """Return the checkpoint of `reference=`: `location` itself, or that of its detection."""
    return Run(location).settings.checkpoint if _is_detection(location) else location


def load_reference_data(settings: DetectSettings) -> SampleData | None:
    """Return the data of the detection or training that `settings.reference` names, if any.

    Raises:
        InputError: If that data has changed, or was itself scored against a reference.
    """
    location, config_dirs = settings.reference, settings.config_dirs
    if location is None:
        return None
    if not _is_detection(location) and (checkpoint := load_checkpoint(location)):
        section = checkpoint.stored.restore_section("data", config_dirs, {})
        section |= {"base_url": None} if "base_url" in section else {}
        data_config = validate_settings(DataConfig, section, "data")
        data = build_data(data_config, settings.cache_dir, checkpoint.data_state)
        record = read_record(checkpoint.path.parents[1])
        expected = record.data_content if record and record.stage == "train" else None
        if expected not in (None, compute_input_digest(data)):
            raise InputError(
                f"The data of reference={location} has changed since the training. Restore the "
                "input files, or give a detection of the current ones as reference=."
            )
        return data
    run = Run(location, settings.cache_dir, config_dirs=config_dirs)
    if run.settings.reference:
        raise InputError(
            f"reference={location} was itself scored against {run.settings.reference}. Give that."
        )
    return run.search.data


def _is_detection(location: str) -> bool:
    path = to_absolute_path(location)
    if not path.exists():
        raise InputError(f"reference={location} does not exist. Give a run's directory.")
    record = read_record(path) if path.is_dir() else None
    return record is not None and record.stage == "detect"


def compute_pixel_probe(data: SampleData, candidates: pd.DataFrame) -> list[float]:
    """Return the RMS of the best candidates' images, a cheap fingerprint of the pixel data."""
    images = data.read(candidates.index[:_PROBED_CANDIDATE_COUNT].to_numpy()).image.numpy()
    return np.sqrt(np.square(images).mean((1, 2, 3), float)).tolist()
