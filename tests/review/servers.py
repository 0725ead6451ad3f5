"""Review servers for tests: a subprocess, a faster in-process server, and a TCP tunnel."""

import logging
import re
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from werkzeug.serving import make_server

from anomaly.pipeline.run import Run
from anomaly.review.access_control import require_token
from anomaly.review.app import create_app
from anomaly.review.session import ReviewSession

COMMAND = [sys.executable, "-c", "from anomaly.cli import review; review()"]


class ReviewProcess:
    def __init__(self, *arguments):
        """Start `anomaly-review`, and wait until it prints its address. It logs to our stderr."""
        self.process = subprocess.Popen(
            [*COMMAND, "port=0", *arguments], stdout=subprocess.PIPE, text=True
        )
        self.startup_output = "".join(self.process.stdout.readline() for _ in range(4))
        match = re.search(r"http://\S+", self.startup_output)
        assert match, "the server did not start"
        self.address = match[0]

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process.returncode is None:
            self.kill()


@contextmanager
def _serve_in_thread(server):
    threading.Thread(target=server.serve_forever, args=(0.05,)).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def serve_review(run):
    """Serve the review of the directory `run` in a thread, and yield its address."""
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    app = require_token(create_app(ReviewSession(Run(run), [])), "sesame")
    with _serve_in_thread(server := make_server("127.0.0.1", 0, app, threaded=True)):
        yield f"http://127.0.0.1:{server.port}/sesame/"


class Tunnel(socketserver.ThreadingTCPServer):
    """Forwards a local port to a review's port, as `ssh -L` does."""

    daemon_threads = True

    def __init__(self, address):
        super().__init__(("127.0.0.1", 0), None)
        self.remote_port, self.is_disconnected, self.is_unblocked = (
            urlsplit(address).port,
            False,
            threading.Event(),
        )
        self.is_unblocked.set()
        self.address = address.replace(f":{self.remote_port}/", f":{self.server_address[1]}/")

    def finish_request(self, client, _):
        with socket.create_connection(("127.0.0.1", self.remote_port)) as upstream:
            threading.Thread(target=self._copy, args=(upstream, client), daemon=True).start()
            self._copy(client, upstream)

    def _copy(self, source, sink):
        with suppress(OSError):
            while (
                (data := source.recv(2**16))
                and self.is_unblocked.wait()
                and not self.is_disconnected
            ):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def forward_port(address):
    with _serve_in_thread(tunnel := Tunnel(address)):
        yield tunnel
