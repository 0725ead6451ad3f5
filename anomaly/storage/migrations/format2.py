"""Settings that release 0.2.0 stored and that have since changed."""

from collections.abc import Mapping
from typing import Any


def migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a run's settings without the removed key `model.stand_in`."""
    model = {key: value for key, value in settings["model"].items() if key != "stand_in"}
    return settings | {"model": model}


def get_legacy_data_arguments(data_settings: Mapping[str, object]) -> dict[str, Any]:
    """Return the stored data arguments that still apply although they are no longer settings.

    `reader=1` selects the galaxy reader of release 0.1.0, which finds other samples in a file.
    """
    return {"reader": 1} if data_settings.get("reader") == 1 else {}


def get_default_reader(data_settings: Mapping[str, object]) -> dict[str, Any]:
    """Return the data arguments that read an older run's files as its release did.

    A galaxy run that predates `data.pixel_type` gets `reader=2`, which takes ambiguous pixel values
    for counts and raises no error. A run on HEALPix maps that predates `data.ordering` gets
    `validate_maps=False`, so that its maps are neither rejected nor trimmed.
    """
    if data_settings.get("name") == "healpix" and "ordering" not in data_settings:
        return {"validate_maps": False}
    return {"reader": 2} if "science" in data_settings and "pixel_type" not in data_settings else {}
