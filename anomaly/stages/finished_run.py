"""Opening a finished run in order to add files to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anomaly.config.settings import FinishedRunSettings
from anomaly.io.cache import Cache
from anomaly.pipeline.run import Run
from anomaly.storage.output_directory import OutputDirectory, validate_writable


@contextmanager
def open_locked_run(settings: FinishedRunSettings) -> Iterator[tuple[Run, OutputDirectory]]:
    """Yield the run and its output directory, holding the directory's lock and the cache's.

    Wait for any job that is writing the directory, and open the run as that job leaves it.

    Raises:
        InputError: If `settings.run` holds no finished detection or is not writable.
    """
    output_directory = OutputDirectory(Path(settings.run))
    Run.from_settings(settings)  # validate first, since locking creates a file
    validate_writable(output_directory.path)
    with (
        output_directory.acquire_lock(wait=True),
        Cache((run := Run.from_settings(settings)).cache_dir).lock_usage(),
    ):
        yield run, output_directory
