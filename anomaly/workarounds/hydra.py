"""Workarounds that depend on Hydra's internals."""

from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hydra.plugins.sweeper import Sweeper


@contextmanager
def allow_lazy_argparse_help() -> Iterator[None]:
    """Disable argparse's validation of help strings within the context.

    Hydra 1.3 passes a lazy object as the help of `--shell-completion`, which argparse rejects
    with "badly formed help string" since Python 3.14.
    """
    original = getattr(ArgumentParser, "_check_help", None)
    ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        yield
    finally:
        ArgumentParser._check_help = original  # type: ignore[attr-defined]


@contextmanager
def validate_each_override_once() -> Iterator[None]:
    """Make sweepers validate only the first job in which each override occurs, within the context.

    Hydra composes every job an extra time to detect invalid overrides, which takes a third of the
    run time of a sweep of short jobs.
    """
    original = Sweeper.validate_batch_is_legal

    def validate_first_jobs(self: Sweeper, batch: Sequence[Sequence[str]]) -> None:
        first_jobs = {override: tuple(job) for job in reversed(batch) for override in job}
        original(self, list(dict.fromkeys(first_jobs.values())))

    Sweeper.validate_batch_is_legal = validate_first_jobs  # type: ignore[method-assign]
    try:
        yield
    finally:
        Sweeper.validate_batch_is_legal = original  # type: ignore[method-assign]
