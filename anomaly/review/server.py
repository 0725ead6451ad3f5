"""`anomaly-review`: serves the review app on the loopback interface until interrupted."""

import gc
import getpass
import logging
import secrets
import socket
from pathlib import Path

import waitress

from anomaly.config.settings import ReviewSettings
from anomaly.errors import InputError
from anomaly.io.cache import Cache
from anomaly.io.files import escape_undecodable
from anomaly.storage.run_record import read_record

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
DEFAULT_PORT = 8765


def run_review(settings: ReviewSettings) -> None:
    """Serve the review of `settings.run` until Ctrl-C, then save the fitted rankers.

    Raises:
        InputError: If the run does not exist, the port is unavailable or the labels are invalid.
    """
    if (record := read_record(Path(settings.run))) is None:
        raise InputError(
            f"run={settings.run}: no run found. Give an output directory of detect.py."
        )
    cache = Cache(settings.cache_dir or record.settings["cache_dir"])
    with open_listener(settings.port) as listener, cache.lock_usage():
        # These take seconds to load, so they follow the quick checks.
        from anomaly.evaluation.labels.ranker_fitting import save_rankers
        from anomaly.pipeline.run import Run
        from anomaly.review.access_control import require_token
        from anomaly.review.app import create_app
        from anomaly.review.session import ReviewSession

        run = Run.from_settings(settings)
        previous_labels = Path(settings.labels) if settings.labels else None
        classes = settings.classes or run.search.data.presentation.classes
        session = ReviewSession(run, [str(name) for name in classes], previous_labels)
        gc.freeze()  # a full collection would traverse torch and delay a response
        token, port = secrets.token_urlsafe(24), listener.getsockname()[1]
        # Its messages include paths, which contain the token. Flask logs the app's errors.
        logging.getLogger("waitress").setLevel(logging.CRITICAL)
        server = waitress.create_server(
            require_token(create_app(session), token),
            sockets=[listener],
            threads=8,
            max_request_body_size=2**22,
        )
        labels_path = escape_undecodable(str(session.answers.path))
        # Printed, never logged: a log file may be readable by others.
        print(
            f"Review at http://{HOST}:{port}/{token}/\n"
            "From another computer, run this there first:\n"
            f"  ssh -N -L {port}:{HOST}:{port} {getpass.getuser()}@{socket.gethostname()}\n"
            f"Each answer is saved at once to {labels_path}. Ctrl-C stops.",
            flush=True,
        )
        server.run()
        try:
            save_rankers(run)
        except InputError as error:  # ranker= then learns from the answers themselves
            log.warning("The answers are saved, but not as a ranker: %s", error)


def open_listener(port: int | None) -> socket.socket:
    """Listen on loopback at `port`. If None, use `DEFAULT_PORT`, or else any free port."""
    try:
        return socket.create_server((HOST, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return socket.create_server((HOST, 0))
        raise InputError(
            f"port={port} is in use or not allowed. Give another, or leave it out."
        ) from error
