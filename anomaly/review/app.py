"""The review's Flask routes. Objects are addressed by row, so no request contains a path."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flask import Flask, Response, abort, jsonify, request
from werkzeug.exceptions import HTTPException

from anomaly.errors import InputError
from anomaly.io.files import escape_undecodable
from anomaly.review.answer_feed import AnswerFeed
from anomaly.review.answers import ANSWER_CHOICES, EDITABLE_FIELDS, AnswerChange
from anomaly.review.export import serialize_table
from anomaly.review.request_log import RequestLog
from anomaly.review.session import ReviewSession

MAX_TEXT_LENGTH = 2000
MAX_QUEUE_COUNT = 1000
NEIGHBOR_COUNT = 5
SIMILAR_COUNT = 47  # with the object itself, two pages of the grid
MIMETYPES = {"csv": "text/csv", "fits": "application/fits"}


class WriteResult(NamedTuple):
    changed_rows: list[int]
    undoable_changes: Sequence[AnswerChange] = ()


def create_app(session: ReviewSession) -> Flask:
    """Return the app that serves the page and the JSON API of `session`, without authentication."""
    app = Flask(__name__)
    request_log, feed = RequestLog[WriteResult](), AnswerFeed(session.answers)

    def validate_rows(rows: object) -> list[int]:
        if not isinstance(rows, list) or any(type(row) is not int for row in rows):
            abort(400, "rows: must be a list of integers.")
        if not all(0 <= row < len(session.ids) for row in rows):
            abort(404, "This run has no such object.")
        return rows

    def respond_with_objects(rows: list[int], **extra_fields: object) -> Response:
        objects = [
            {"row": r, "id": session.ids[r], "peak": session.cards.get_marker(r)} for r in rows
        ]
        return jsonify(objects=objects, **extra_fields)

    def respond_with_changes(since: int, **extra_fields: object) -> Response:
        """Respond with every answer that any client has changed after version `since`."""
        version, answers = feed.get_changes_since(since)
        changed = [
            {"row": row, **stored_answer._asdict()} for row, stored_answer in answers.items()
        ]
        return jsonify(version=version, answers=changed, **extra_fields)

    def apply_write(operation: Callable[[], WriteResult]) -> Response:
        """Run `operation` at most once for the body's `request_id`, which is optional."""
        since, has_id = _get_body_field("since", int), "request_id" in request.get_json()
        request_id = _get_body_field("request_id", str) if has_id else uuid.uuid4().hex
        result = request_log.execute_once(request_id, operation)
        if result is None:
            abort(409, f"Request {request_id} was cancelled.")
        return respond_with_changes(since, change=request_id, done=result.changed_rows)

    @app.get("/")
    def get_page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/api/run")
    def get_run() -> Response:
        return jsonify(
            name=escape_undecodable(session.name),
            key=session.key,
            count=session.object_count,
            classes=session.classes,
            legend=session.cards.legend,
            stretches=session.cards.stretches,
        )

    @app.post("/api/queue")
    def get_queue() -> Response:
        count, skipped_rows = (
            _get_body_field("count", int),
            validate_rows(_get_body_field("passed", list)),
        )
        return respond_with_objects(
            session.get_next_rows(min(max(count, 0), MAX_QUEUE_COUNT), set(skipped_rows))
        )

    @app.get("/api/answered")
    def get_answered() -> Response:
        return respond_with_objects(session.get_answered_rows(request.args.get("answer")))

    @app.post("/api/news")
    def get_changes() -> Response:
        return respond_with_changes(_get_body_field("since", int))

    @app.post("/api/answers")
    def update_answers() -> Response:
        rows = validate_rows(_get_body_field("rows", list))
        fields, expected = _get_answer_fields(), _get_body_field("seen", dict)
        if expected.keys() != fields.keys():
            abort(400, "seen: must have the same keys as fields.")

        def save_answers() -> WriteResult:
            changes = session.answers.update_answers(rows, fields, expected)
            return WriteResult([change.row for change in changes], changes)

        return apply_write(save_answers)

    @app.post("/api/undo")
    def undo_change() -> Response:
        result = request_log.get_or_cancel(_get_body_field("change", str))
        if result is None:
            abort(404, "There is no such change to undo.")
        changes = list(result.undoable_changes)
        return apply_write(lambda: WriteResult(session.answers.undo(changes)))

    @app.post("/api/outcome")
    def resolve_outcome() -> Response:
        """Return as `done` the rows that `request_id` changed, or null if it was never applied."""
        result = request_log.get_or_cancel(_get_body_field("request_id", str))
        return respond_with_changes(
            _get_body_field("since", int), done=result.changed_rows if result else None
        )

    @app.get("/api/objects/<int:row>")
    def get_details(row: int) -> Response:
        card = session.cards.build_card(*validate_rows([row]))
        # The similarity search has its own metric, so its results must not be called neighbours.
        if rows := session.neighbor_rows.get(row):
            title = "Nearest neighbours"
        else:
            title, rows = "Similar candidates", session.find_similar_rows(row, NEIGHBOR_COUNT)
        return respond_with_objects(rows, neighbors_title=title, **card._asdict())

    @app.get("/api/objects/<int:row>/similar")
    def get_similar(row: int) -> Response:
        return respond_with_objects(
            [*validate_rows([row]), *session.find_similar_rows(row, SIMILAR_COUNT)]
        )

    @app.get("/api/objects/<int:row>/thumbnail.png", defaults={"image_index": None})
    @app.get("/api/objects/<int:row>/<int:image_index>.png")
    def get_image(row: int, image_index: int | None) -> Response:
        validate_rows([row])
        name = request.args.get("stretch", session.cards.stretches[0])
        stretch = next((known for known in session.cards.stretches if known == name), None)
        if stretch is None:
            abort(404, f"stretch: must be one of {', '.join(session.cards.stretches)}.")
        cards = session.cards
        png = (
            cards.render_thumbnail(row, stretch)
            if image_index is None
            else cards.render_image(row, image_index, stretch)
        )
        if png is None:
            abort(404, "There is no such image.")
        return Response(png, 200, {"Cache-Control": "private, max-age=3600"}, "image/png")

    @app.get("/api/accepted.<any(csv, fits):file_format>")
    def export_accepted(file_format: str) -> Response:
        content, notice = serialize_table(session.build_accepted_table(), file_format)
        headers = {"Content-Disposition": f"attachment; filename=accepted.{file_format}"}
        if notice:
            headers["Remark"] = notice
        return Response(content, 200, headers, MIMETYPES[file_format])

    for error_type in (HTTPException, InputError, OSError):
        app.register_error_handler(error_type, _handle_error)
    return app


def _get_body_field(name: str, expected_type: type) -> Any:
    value = request.json.get(name) if isinstance(request.json, dict) else None
    if type(value) is not expected_type:
        abort(400, f"{name}: must be of type {expected_type.__name__}.")
    return value


def _get_answer_fields() -> dict[str, str]:
    fields = _get_body_field("fields", dict)
    for name, text in fields.items():
        if name not in EDITABLE_FIELDS or not isinstance(text, str):
            abort(400, "fields: must map answer, kind or note to a string.")
        if len(text) > MAX_TEXT_LENGTH or any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text):
            abort(400, f"{name}: must be at most {MAX_TEXT_LENGTH} characters of plain text.")
    if fields.get("answer", "") not in ("", *ANSWER_CHOICES):
        abort(400, f"The answer must be one of {', '.join(ANSWER_CHOICES)}.")
    return fields


def _handle_error(error: Exception) -> Response:
    """Convert `error` to a one-line plain-text response, which the page displays."""
    if isinstance(error, HTTPException):
        return Response(error.description, error.code, mimetype="text/plain")
    if isinstance(error, InputError):
        return Response(escape_undecodable(str(error)), 409, mimetype="text/plain")
    text = f"{error}. Check the directory's permissions and free space, then try again."
    return Response(escape_undecodable(text), 500, mimetype="text/plain")
