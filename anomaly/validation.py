"""Validation of arguments against their type annotations, with pydantic."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Annotated, Any, cast, get_type_hints

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from anomaly.errors import InputError

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

_STRICT = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
# These replace pydantic's messages, by error type, where it uses Python's spelling.
_REQUIREMENTS = {
    "bool_type": "must be true or false",
    "int_type": "must be an integer",
    "float_type": "must be a number",
    "string_type": "must be a string",
    "list_type": "must be a list, in [ ]",
    "sequence_str": "must be a list, in [ ]",
}


def validate_arguments[Target: Callable[..., Any]](
    section: str = "", setting_names: Mapping[str, str] | None = None
) -> Callable[[Target], Target]:
    """Return a decorator that validates each annotated argument of a function or constructor.

    Validation is strict: a boolean or a string is not a number, and NaN and infinity are rejected.
    NumPy scalars become Python scalars; all other values are passed on unchanged. Default values
    and arguments annotated with `pydantic.SkipValidation` are not validated.

    Args:
        section: The prefix of the setting names in error messages, such as "model".
        setting_names: The full setting name of each argument that is not `section.argument`.

    Returns:
        A decorator for a function, an `__init__` method or a dataclass. The decorated callable
        raises `InputError` for an invalid argument.
    """

    def decorate(target: Target) -> Target:
        function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
        signature = inspect.signature(function)

        @cache  # built on first use, to keep imports fast
        def get_adapter(name: str) -> TypeAdapter[Any]:
            annotation = get_type_hints(target, include_extras=True).get(name, Any)
            return _create_adapter(annotation)

        @wraps(function)
        def call_validated(*args: object, **kwargs: object) -> Any:
            bound = signature.bind(*args, **kwargs)
            for name, value in bound.arguments.items():
                parameter = signature.parameters[name]
                if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                    setting = (setting_names or {}).get(name, f"{section}.{name}".lstrip("."))
                    bound.arguments[name] = _validate(setting, value, get_adapter(name))
            return function(*bound.args, **bound.kwargs)

        if isinstance(target, type):
            target.__init__ = call_validated  # type: ignore[misc]
            return target
        return cast(Target, call_validated)

    return decorate


def validate_value[Value](setting: str, value: Value, annotation: object) -> Value:
    """Validate one value by the rules of `validate_arguments`.

    Args:
        setting: The name for error messages, such as "trainer.devices".
        value: The value to validate.
        annotation: Its type, with any constraints.

    Returns:
        `value`, with NumPy scalars converted to Python scalars.

    Raises:
        InputError: If `value` does not satisfy `annotation`.
    """
    return cast(Value, _validate(setting, value, _create_adapter(annotation)))


def describe_requirement(error: ErrorDetails) -> str:
    """Return the constraint that a value violated, as a phrase such as "must be an integer"."""
    if error["type"] == "is_instance_of" and error["ctx"]["class"] == "Sequence":
        return _REQUIREMENTS["list_type"]
    _, should, requirement = error["msg"].partition(" should ")
    return _REQUIREMENTS.get(error["type"], f"must {requirement}" if should else error["msg"])


def _create_adapter(annotation: Any) -> TypeAdapter[Any]:
    # The tuple lets the configuration apply to a dataclass too.
    return TypeAdapter(tuple[annotation], config=_STRICT)


def _validate(setting: str, value: object, adapter: TypeAdapter[Any]) -> object:
    """Discard pydantic's result: its conversion of 2 to 2.0 would change cache and run keys."""
    value = _convert_numpy_scalars(value)
    try:
        adapter.validate_python((value,))
    except ValidationError as error:
        requirements = dict.fromkeys(
            ("each item " if details["input"] is not value else "") + describe_requirement(details)
            for details in error.errors()
        )
        raise InputError(f"{setting}={value}: {', or '.join(requirements)}.") from error
    return value


def _convert_numpy_scalars(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(map(_convert_numpy_scalars, value))
    return value
