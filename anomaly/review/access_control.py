"""Token authentication and security headers, against other users of a host and other sites.

The token is the first segment of every path. A cookie would also be sent to every other port of
localhost, and an origin check would fail behind a tunnel.
"""

import secrets
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment
from wsgiref.util import shift_path_info

from werkzeug import Response

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
FORBIDDEN_MESSAGE = "Open the full address that anomaly-review printed. It changes at each start.\n"


def require_token(app: WSGIApplication, token: str) -> WSGIApplication:
    """Serve `app` only under `/<token>/`. The app never receives the token, so cannot log it."""

    def handle_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        provided_token = shift_path_info(environ) or ""
        if secrets.compare_digest(provided_token.encode(), token.encode()):
            if environ["PATH_INFO"]:
                response = Response.from_app(app, environ)
            else:  # a relative redirect keeps a tunnel's port
                response = Response(status=307, headers={"Location": f"{token}/"})
        else:
            response = Response(FORBIDDEN_MESSAGE, 403, mimetype="text/plain")
        response.headers.update(SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response(environ, start_response)

    return handle_request
