"""Classification of exceptions as user errors or bugs."""

import os

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from anomaly.errors import InputError

_USER_ERROR_TYPES = InputError, OSError, MemoryError, HydraException, OmegaConfBaseException


def format_user_error(error: BaseException) -> str | None:
    """Return a one-line message for a user error, or None if `error` needs a traceback.

    With ANOMALY_DEBUG=1 the result is always None.
    """
    if os.environ.get("ANOMALY_DEBUG") or not isinstance(error, _USER_ERROR_TYPES):
        return None
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, InputError):
        cause = cause.__cause__
    text = " ".join(str(cause or error).split())
    if cause is None and isinstance(error, OSError) and not isinstance(error, HydraException):
        return f"{text}. Check the path, its permissions and the free space, then run again."
    return text or type(error).__name__
