"""The error that the commands print as one line, without a traceback."""


class InputError(Exception):
    """An invalid file or setting. The message names the setting, its value and the remedy."""
