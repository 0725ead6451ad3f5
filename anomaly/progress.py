"""Progress bars, for terminals and notebooks but not for log files."""

import sys
from collections.abc import Iterable

from tqdm import tqdm


def is_interactive() -> bool:
    """Return whether stderr is a terminal or a notebook."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def track_progress(
    steps: Iterable[object] | None, title: str, *, quiet: bool = False, **options: object
) -> tqdm:
    """Return a progress bar that appears after one second, in interactive sessions only.

    Args:
        steps: The items to iterate over, or None to call `update` manually.
        title: The bar's label.
        quiet: Whether to hide the bar.
        options: Further arguments of `tqdm`.
    """
    return tqdm(steps, title, **{"disable": quiet or not is_interactive(), "delay": 1} | options)
