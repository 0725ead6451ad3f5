"""`anomaly.score`: saves an array to a temporary directory and runs the usual detection on it."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import healpy as hp
import numpy as np
import pandas as pd
from astropy.io import fits
from torch import Tensor

from anomaly.config.build import ModelFactory
from anomaly.config.keywords import flatten_keywords, to_overrides
from anomaly.config.nodes import ConfigNode
from anomaly.config.request import Request, compose_request
from anomaly.config.settings import DetectSettings, DeviceSettings, TrainSettings
from anomaly.errors import InputError
from anomaly.geometry import POSITION_COLUMNS
from anomaly.pipeline.candidates import rank_rows
from anomaly.pipeline.run import Run
from anomaly.stages.detect import load_detection_inputs
from anomaly.stages.job import run_job

_MAX_BANDS, _MIN_NSIDE = 32, 8
_TRAINING_ONLY_KEYS = TrainSettings.model_fields.keys() - DetectSettings.model_fields.keys()


def score_array(
    images: Any, settings: Sequence[Mapping[str, object]], *, nest: bool
) -> pd.DataFrame:
    """Implement `anomaly.score`, whose `settings` are given as a sequence of dictionaries.

    Args:
        images: Stamps, one large image or HEALPix maps; see `anomaly.score`.
        settings: Settings of `detect` and `train`. Later dictionaries take precedence.
        nest: Whether HEALPix maps are in NESTED order rather than RING.

    Raises:
        InputError: If `images` or a setting is invalid, or a setting selects the input or output
            location.
    """
    if not all(isinstance(mapping, Mapping) for mapping in settings):
        raise InputError('anomaly.score takes settings as keywords, such as kind="ring".')
    overrides = {
        key: value for mapping in settings for key, value in flatten_keywords(mapping).items()
    }
    for key in overrides.keys() & {"output_dir", "cache_dir", "data", "data.images", "data.maps"}:
        raise InputError(f"anomaly.score takes no {key}. For files and runs, use anomaly.detect.")
    with tempfile.TemporaryDirectory(prefix="anomaly-score-") as temporary_directory:
        directory = Path(temporary_directory)
        (directory / "input").mkdir()
        data_settings = _save_images(images, directory / "input", nest=nest)
        run = _train_and_detect(
            data_settings | overrides | {"cache_dir": directory / "cache"}, directory
        )
        if data_settings["data"] != "cutouts":
            table = run.candidates.reset_index(drop=True)
        elif len(run.scores) != len(images):
            raise InputError("Each image in a list must be one stamp, of at most 12 bands.")
        else:
            table = run.scores.drop(columns=["id", "duplicate_of"], errors="ignore")
            table.insert(0, "rank", np.argsort(rank_rows(run.scores)) + 1)
    empty_columns = [name for name in POSITION_COLUMNS if table[name].isna().all()]
    return table.drop(columns=empty_columns)


def _train_and_detect(overrides: ConfigNode, directory: Path) -> Run:
    """Run a detection, after training the model if it needs training and has no checkpoint."""
    detection_overrides = {
        key: value for key, value in overrides.items() if not _is_training_key(key)
    }
    settings = load_detection_inputs(
        _compose_request("detect", detection_overrides, directory / "run")
    ).settings
    if not settings.checkpoint and ModelFactory(settings.model).needs_training:
        shared_keys = {"data", "model", "trainer", "cache_dir", "workers", "config_dir"}
        training_overrides = {
            k: v
            for k, v in overrides.items()
            if _get_root_key(k) in shared_keys or _is_training_key(k)
        }
        run_job(_compose_request("train", training_overrides, directory / "model"))
        overrides = {
            key: value
            for key, value in detection_overrides.items()
            if _get_root_key(key) != "model"
        }
        overrides["checkpoint"] = directory / "model"
    run_job(_compose_request("detect", overrides, directory / "run"))
    return Run(directory / "run")


def _compose_request(stage: str, settings: ConfigNode, output_dir: Path) -> Request:
    return compose_request(stage, to_overrides([settings, {"output_dir": output_dir}]))


def _get_root_key(key: str) -> str:
    return key.partition(".")[0]


def _is_training_key(key: str) -> bool:
    root, _, rest = key.partition(".")
    return root in _TRAINING_ONLY_KEYS or (
        root == "trainer" and rest not in DeviceSettings.model_fields
    )


def _save_images(images: object, directory: Path, *, nest: bool) -> ConfigNode:
    """Write `images` into `directory`, and return the data settings that read them."""
    if isinstance(images, list | tuple):
        arrays = [_to_numeric_array(image) for image in images]
        if len({array.shape for array in arrays}) > 1:
            return _save_separate_files(arrays, directory, nest=nest)
        images = np.array(arrays)
    array = _to_numeric_array(images)
    if _is_healpix_map(array) or (
        array.ndim == 2 and len(array) <= _MAX_BANDS and _is_healpix_map(array[0])
    ):
        return _save_separate_files(list(np.atleast_2d(array)), directory, nest=nest)
    if array.ndim == 2:
        fits.writeto(directory / "image.fits", array.astype(np.float32))
        return {"data": "mosaic", "data.images": directory}
    if array.ndim not in (3, 4):
        raise InputError(
            f"images has the shape {array.shape}. Give stamps as (N, height, width), with or "
            "without an axis of bands; one large image; or HEALPix maps of 12 × Nside² pixels."
        )
    np.save(directory / "images.npy", array)
    return {"data": "cutouts", "data.images": directory}


def _save_separate_files(arrays: list[np.ndarray], directory: Path, *, nest: bool) -> ConfigNode:
    """Write a file for each band or stamp, and return the data settings that read them."""
    if all(map(_is_healpix_map, arrays)):
        paths = [directory / f"band{index + 1}.fits" for index in range(len(arrays))]
        for path, values in zip(paths, arrays, strict=True):
            hp.write_map(path, values, nest=nest, dtype=np.float32)
        return {"data": "healpix", "data.maps": paths}
    for index, array in enumerate(arrays):
        np.save(directory / f"{index:09}.npy", array)
    return {"data": "cutouts", "data.images": directory}


def _is_healpix_map(array: np.ndarray) -> bool:
    nside = round((array.size / 12) ** 0.5)
    has_map_shape = array.shape == (12 * nside**2,)
    return bool(has_map_shape and nside >= _MIN_NSIDE and hp.isnsideok(nside, nest=True))


def _to_numeric_array(images: object) -> np.ndarray:
    """Return `images` as a plain array, with NaN for masked values."""
    array = np.asanyarray(images.detach().cpu() if isinstance(images, Tensor) else images)
    if array.dtype.kind not in "iuf" or not array.size:
        raise InputError("images holds no numbers. Give an array; for files, use anomaly.detect.")
    if np.any(mask := getattr(array, "mask", False)):
        return np.where(mask, np.nan, np.asarray(array, np.float32))
    return np.asarray(array)
