"""Idempotent execution of the page's write requests."""

import threading
from collections.abc import Callable


class RequestLog[Result]:
    """The result of each request by its id, so that a client can recover from a lost response."""

    def __init__(self) -> None:
        self._results: dict[str, Result | None] = {}
        self._lock = threading.Lock()

    def execute_once(self, request_id: str, operation: Callable[[], Result]) -> Result | None:
        """Run `operation` unless `request_id` is already known.

        Returns:
            The result of the first execution, or None if the request was cancelled.
        """
        with self._lock:
            if request_id not in self._results:
                self._results[request_id] = operation()
            return self._results[request_id]

    def get_or_cancel(self, request_id: str) -> Result | None:
        """Return the result of `request_id`, or cancel it and return None if it has not run.

        Cancellation makes the outcome final, even if the request is still in transit.
        """
        with self._lock:
            return self._results.setdefault(request_id, None)
