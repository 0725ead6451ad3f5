"""Command-line overrides: their conversion to Hydra's grammar, and Hydra's errors about them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import ConfigCompositionException, MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError

from anomaly.config.nodes import flatten_config
from anomaly.errors import InputError
from anomaly.io.files import expand_glob, to_absolute_path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel holds the configs inside the package; a checkout holds them beside it.
CONFIG_DIRECTORY = str(
    _PACKAGE_DIRECTORY / "conf"
    if (_PACKAGE_DIRECTORY / "conf").is_dir()
    else _PACKAGE_DIRECTORY.parent / "conf"
)

# Hydra's grammar rejects many characters of an unquoted path, and reads "70" as a number.
_DIRECTORY_KEYS = {"output_dir", "cache_dir"}
_FILE_LIST_KEYS = {"data.maps", "data.images", "data.weights", "data.rms"}
_STRING_KEYS = {
    *_DIRECTORY_KEYS,
    *_FILE_LIST_KEYS,
    *("checkpoint", "ckpt_path", "run", "mask", "catalogue", "labels", "classes", "ranker", "like"),
    *("data.catalogue", "data.folder", "data.bands"),
}
# The keys of these groups depend on a class, so they are validated only once that is known.
_OPEN_GROUPS = ("data.", "model.", "detector.", "trainer.", "logger.", "callbacks.")
_IMAGE_SUFFIXES = (".fit", ".fits", ".fz", ".gz", ".png", ".jpg", ".jpeg", ".tif", ".tiff")


def repair_overrides(arguments: Sequence[str]) -> list[str]:
    """Convert command-line arguments to Hydra's override grammar. Flags are unchanged.

    Raises:
        InputError: If the shell has expanded a glob or braces into several arguments.
    """
    _reject_shell_expansions(arguments)
    # Hydra accepts no null for a group, and no experiment is the default.
    return [_convert_argument(argument) for argument in arguments if argument != "experiment=null"]


def _convert_argument(argument: str) -> str:
    prefixed_key, equals, value = argument.partition("=")
    key = prefixed_key.lstrip("+")
    if not equals:
        return argument
    if argument in ("logger=null", "callbacks=null"):
        return f"~{key}"
    if key in _STRING_KEYS or (key.startswith("model.") and key.endswith(".encoder")):
        value = _quote_paths(value or "null", single=key in _DIRECTORY_KEYS)
    if key.startswith(_OPEN_GROUPS):
        return f"++{key}={value}"
    return f"{key if key == 'experiment' else prefixed_key}={value}"


def parse_overrides(overrides: Sequence[str]) -> list[Override]:
    """Parse `overrides` with Hydra's grammar."""
    return OverridesParser.create().parse_overrides(list(overrides))


def get_overridden_keys(overrides: Sequence[str]) -> frozenset[str]:
    """Return the dotted keys that `overrides` set, also in a dictionary like `detector={m:3}`."""
    keys = set()
    for override in parse_overrides(overrides):
        keys.add(override.key_or_group)
        if not override.is_sweep_override() and isinstance(value := override.value(), dict):
            keys |= flatten_config({override.key_or_group: value}).keys()
    return frozenset(keys)


@contextmanager
def translate_hydra_errors(overrides: Sequence[str]) -> Iterator[None]:
    """Re-raise Hydra's errors about `overrides` as `InputError`, with a remedy.

    Raises:
        InputError: If an override cannot be parsed, names an unknown config or setting, or has
            several values outside a sweep.
    """
    try:
        yield
    except OverrideParseException as error:
        raise InputError(
            f"Could not read {error.override}. Write name=value, in quotes if the value holds "
            "brackets or spaces; --help lists the names."
        ) from error
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        options = f" Choose from {', '.join(error.options)}." if error.options else ""
        raise InputError(f"There is no config {group}={name}.{options}") from error
    except ConfigCompositionException as error:
        if isinstance(cause := error.__cause__, ConfigAttributeError | ConfigKeyError):
            # Hydra's advice to add a + would hide the typo.
            raise InputError(f"There is no setting {cause.full_key}. --help lists them.") from error
        for sweep_override in (
            () if cause else filter(Override.is_sweep_override, parse_overrides(overrides))
        ):
            raise InputError(
                f"{str(sweep_override.input_line).lstrip('+')} has several values. "
                "Add -m to sweep them, or [ ] to give a list."
            ) from error
        raise


def _reject_shell_expansions(arguments: Sequence[str]) -> None:
    """Reject the shell's expansions of `data.maps= *.fits` and `data.maps=map_{70,100}.fits`."""
    key_counts = Counter(argument.partition("=")[0].lstrip("+") for argument in arguments)
    for key in _FILE_LIST_KEYS:
        if key_counts[key] > 1:  # Hydra would keep only the last
            raise InputError(
                f"{key} is given {key_counts[key]} times. Give several files as a quoted glob, "
                f"or as a list: {key}=[a.fits,b.fits]."
            )
    for argument in arguments:
        if "=" not in argument and argument.lower().endswith(_IMAGE_SUFFIXES):
            raise InputError(
                f"{argument} has no setting name. Write each setting as name=value, and "
                "several files as a quoted glob or a list: [a.fits,b.fits]."
            )


def _quote_paths(value: str, *, single: bool) -> str:
    """Quote each path in `value`. Commas separate items, unless `single` or the path exists."""
    if value in ("null", "[]") or re.match(r"\[?\s*(['\"]).*\1", value) or "${" in value:
        return value
    if single or next(expand_glob(to_absolute_path(value)), None):
        return quote_value(value)
    if value.startswith("[") and value.endswith("]"):
        items = (quote_value(item.strip()) for item in value[1:-1].split(","))
        return value if "],[" in value else f"[{','.join(items)}]"
    return ",".join(quote_value(item) for item in re.split(r",(?! )", value))


def to_absolute_string(path: str) -> str:
    """Return the absolute form of `path` as a string, the type that configs store."""
    return str(to_absolute_path(path))


def quote_value(path: str) -> str:
    """Quote `path` as one string in Hydra's grammar, after expanding a leading `~`."""
    expanded = str(to_absolute_path(path)) if path.startswith("~") else path
    escaped = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), expanded)
    return f"'{escaped}'"
