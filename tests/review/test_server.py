"""The review's routes, authentication, queue and command-line errors."""

import csv
import io
import logging
import re
import socket
import subprocess

import numpy as np
import pandas as pd
import pytest
from astropy.coordinates import SkyCoord
from astropy.table import Table
from PIL import Image
from werkzeug.test import Client

from anomaly import detect
from anomaly.detectors.ranking.reranker import Reranker
from anomaly.hst.catalogue import PAPER_OBJECTS
from anomaly.hst.datamodules.base import PAPER_CLASSES
from anomaly.io.tables import read_fits, read_labels, read_table
from anomaly.pipeline.run import Run
from anomaly.review.access_control import require_token
from anomaly.review.app import create_app
from anomaly.review.neighbors import parse_neighbor_rows
from anomaly.review.queue import ReviewQueue
from anomaly.review.server import open_listener
from anomaly.review.session import ReviewSession
from anomaly.samples import Footprints
from tests.review.servers import COMMAND

TOKEN = "sesame"


def create_client(directory, previous_labels=None):
    session = ReviewSession(Run(directory), ["ring"], previous_labels)
    return session, Client(require_token(create_app(session), TOKEN))


def post_json(client, route, **body):
    return client.post(f"/{TOKEN}/api/{route}", json={"since": 0, **body})


def post_answer(client, rows, **fields):
    """Post `fields` for `rows`, with the first row's current values as the expected ones."""
    answers_by_row = {entry["row"]: entry for entry in post_json(client, "news").json["answers"]}
    current = answers_by_row.get(rows[0] if isinstance(rows, list) else None, {})
    expected_values = {name: current.get(name, "") for name in fields}
    return post_json(client, "answers", rows=rows, fields=fields, seen=expected_values)


def get_queued_rows(client, count=1000, passed=()):
    return [
        e["row"] for e in post_json(client, "queue", count=count, passed=passed).json["objects"]
    ]


def test_every_route_requires_token(runs):
    session, client = create_client(runs["galaxies"])
    rules = create_app(session).url_map.iter_rules()
    paths = [re.sub(r"<.*?>", "0", rule.rule) for rule in rules]
    assert len(paths) > 10
    for start in ("", "/", "/sesam", "/sesamee", "/sésame"):
        for path in paths:
            assert client.get(start + path).status_code == 403
    body = {"rows": [0], "fields": {"answer": "ordinary"}, "seen": {"answer": ""}, "since": 0}
    assert client.post("/guess/api/answers", json=body).status_code == 403
    assert not session.answers.path.exists()


def test_token_is_not_leaked(runs, caplog):
    session, client = create_client(runs["galaxies"])
    redirect = client.get(f"/{TOKEN}", base_url="http://localhost:9999")  # as through a tunnel
    assert redirect.location == f"{TOKEN}/"
    page = client.get(f"/{TOKEN}/", base_url="http://localhost:9999")
    assert page.status_code == 200
    assert page.headers["Referrer-Policy"] == "no-referrer"
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert "Set-Cookie" not in page.headers

    session.cards = None  # causes an internal error, which Flask logs
    with caplog.at_level(logging.DEBUG):
        assert client.get(f"/{TOKEN}/api/run").status_code == 500
    assert "/api/run" in caplog.text
    assert TOKEN not in caplog.text


def test_only_page_and_run_objects_are_served(runs):
    _, client = create_client(runs["galaxies"])
    for path in (
        *("static/../app.py", "static/%2e%2e/app.py", f"static/{__file__}", "run.json"),
        *("api/objects/36", "api/objects/-1", "api/objects/36/thumbnail.png"),
        *("api/objects/0/99.png", "api/objects/0/0.png?stretch=other", "api/accepted.py"),
    ):
        assert client.get(f"/{TOKEN}/{path}", follow_redirects=True).status_code in (403, 404)


def test_invalid_answers_are_rejected_and_not_saved(runs):
    session, client = create_client(runs["galaxies"])
    for rows in ([-1], [36], ["0"], 0):
        assert post_answer(client, rows, answer="ordinary").status_code in (400, 404)
    for fields in ({"answer": "fine"}, {"time": "x"}, {"note": 1}, {"note": "x" * 2001}):
        assert post_answer(client, [0], **fields).status_code == 400
    assert post_answer(client, [0], note="\ud800").status_code == 400
    unchecked_response = post_json(
        client, "answers", rows=[0], fields={"answer": "ordinary"}, seen={}
    )
    assert unchecked_response.status_code == 400
    assert post_json(client, "undo", change="unknown").status_code == 404
    assert "nothing to export" in client.get(f"/{TOKEN}/api/accepted.csv").text
    assert not session.answers.path.exists()


def test_peak_marker_matches_image_maximum(runs):
    _, client = create_client(runs["sky"])
    (row,) = get_queued_rows(client, 1)
    peak = post_json(client, "queue", count=1, passed=[]).json["objects"][0]["peak"]
    last = len(client.get(f"/{TOKEN}/api/objects/{row}").json["titles"]) - 1
    levels = np.array(
        Image.open(io.BytesIO(client.get(f"/{TOKEN}/api/objects/{row}/{last}.png").data))
    )
    y, x = np.unravel_index((levels % 255).argmax(), levels.shape)  # 255 is missing data
    assert np.array(peak) * len(levels) == pytest.approx([x + 0.5, y + 0.5], abs=1)


def test_queue_contains_each_object_once(overrides_by_track, tmp_path):
    full_run = Run(
        detect(*overrides_by_track["sky"], "top=10000", f"output_dir={tmp_path / 'all'}")
    )
    _, client = create_client(
        detect(*overrides_by_track["sky"], "top=3", f"output_dir={tmp_path / 'few'}")
    )
    rows = get_queued_rows(client)
    assert 3 < len(rows) < len(full_run.scores)
    assert sorted(rows) == sorted(full_run.candidates.index)
    assert get_queued_rows(client, 3, passed=rows[:2]) == rows[2:5]

    similar_rows = [
        e["row"] for e in client.get(f"/{TOKEN}/api/objects/{rows[0]}/similar").json["objects"]
    ]
    assert {*similar_rows} <= {*rows}
    data = full_run.search.data
    peaks = data.coverage.compute_peak_positions(
        *full_run.scores[["peak_x", "peak_y"]].to_numpy().T
    ).iloc[similar_rows]
    positions = SkyCoord(peaks["ra"], peaks["dec"], unit="deg")
    nearest = positions.match_to_catalog_sky(positions, nthneighbor=2)[1].deg
    assert nearest.min() > data.coverage.get_merge_radius_deg(at_peaks=True)


def build_small_queue(*, overlapping):
    """Sample 1 was merged into candidate 0, and candidate 2 is a likely artefact."""
    hits = Footprints(np.outer([0, 0.1, 10, 20, np.nan], [1, 0, 0]), radius=1)
    candidates = pd.DataFrame({"artefact": ["", "", "", "star"]}, [0, 3, 4, 2])
    ranker = Reranker(np.array([[0.0], [0.1], [5], [1], [9]]), np.array([4, 3, 5, 2, 1]))
    return ReviewQueue(ranker, candidates, hits, overlapping=overlapping)


def test_artefacts_come_last_and_an_answer_covers_overlapping_samples():
    queue = build_small_queue(overlapping=True)
    assert queue.get_next_rows(dict, 9) == [0, 3, 4, 2]
    assert sorted(queue.get_next_rows(lambda: {1: False, 4: False}, 9)) == [2, 3]
    assert (
        queue.find_similar_rows(3, 2, answered=[])
        == queue.find_similar_rows(3, 2, answered=[0, 1])
        == [0, 2]
    )
    assert queue.find_similar_rows(3, 2, answered=[1]) == [1, 2]
    assert queue.find_similar_rows(1, 2, answered=[1]) == [3, 2]


def test_answer_on_adjacent_source_does_not_cover_candidate():
    queue = build_small_queue(overlapping=False)
    assert sorted(queue.get_next_rows(lambda: {1: False}, 9)) == [0, 2, 3, 4]
    assert queue.find_similar_rows(3, 2, answered=[1]) == [0, 2]


def test_similar_objects_outside_shortlist_are_queued(
    monkeypatch,
):
    monkeypatch.setattr("anomaly.review.queue.SHORTLIST_SIZE", 50)
    monkeypatch.setattr("anomaly.review.queue.SIMILAR_PER_EXAMPLE", 5)
    values = np.random.default_rng(0).normal(size=(200, 4))
    values[[0, 60, 61]] = 9
    hits = Footprints(np.full((200, 3), np.nan), radius=0)
    ranker, candidates = Reranker(values, -np.arange(200)), pd.DataFrame(index=range(200))
    queue = ReviewQueue(ranker, candidates, hits, overlapping=False)
    assert max(queue.get_next_rows(dict, 200)) == 49
    assert {60, 61} <= {*queue.get_next_rows(lambda: {0: True, 1: False, 2: False}, 20)}
    assert queue.get_next_rows(lambda: dict.fromkeys(range(199), False), 9) == [199]


def test_queue_is_reranked_by_answers(runs):
    session, client = create_client(runs["galaxies"])
    rings = [row for row, name in enumerate(session.ids) if not name.startswith("blob")]
    blobs = [row for row in range(36) if row not in rings]
    mean_ranks = []
    for liked, disliked in ((rings, blobs), (blobs, rings)):
        post_answer(client, liked[:3], answer="interesting")
        post_answer(client, disliked[:3], answer="ordinary")
        mean_ranks.append(np.mean([get_queued_rows(client).index(row) for row in rings[3:]]))
    assert mean_ranks[0] < 3 < 10 < mean_ranks[1]


def test_new_run_imports_previous_answers(runs, overrides_by_track, tmp_path):
    session, client = create_client(runs["galaxies"])
    post_answer(client, [1], answer="interesting", kind="jet", note="faint")
    post_answer(client, [2], answer="artefact")
    previous_labels, expected = session.answers.path, session.answers.get_answers_by_row()
    learnt = detect(
        *overrides_by_track["galaxies"],
        f"labels={previous_labels}",
        "learn=true",
        f"output_dir={tmp_path / 'learnt'}",
    )
    plain = detect(*overrides_by_track["galaxies"], f"output_dir={tmp_path / 'plain'}")
    for new, other in (create_client(learnt), create_client(plain, previous_labels)):
        assert new.answers.get_answers_by_row() == expected
        assert get_queued_rows(other) == get_queued_rows(client)


def test_answered_object_is_not_requeued_after_stride_changes(runs, overrides_by_track):
    session, client = create_client(runs["sky"])
    (best,) = get_queued_rows(client, 1)
    post_answer(client, [best], answer="interesting")
    detect(
        *overrides_by_track["sky"], "data.stride=0.4", f"output_dir={runs['sky']}", "overwrite=true"
    )
    later, client = create_client(runs["sky"])
    assert session.ids[best] not in later.ids

    old, new = read_labels(later.answers.path), Run(runs["sky"]).candidates
    positions = SkyCoord(new["ra"], new["dec"], unit="deg")
    same = new.index[positions.separation(SkyCoord(old["ra"], old["dec"], unit="deg")).deg < 1]
    assert len(same) == 1
    assert same[0] not in get_queued_rows(client)
    assert len(get_queued_rows(client)) > 0.9 * len(new)


def test_export_keeps_user_columns_and_objects_of_other_runs(runs, tmp_path):
    session, client = create_client(runs["galaxies"])
    session.answers.path.write_text(
        f"id,is_outlier,ra,dec,z,score\nolder,1,10.5,-3,0.5,A\n{session.ids[4]},1,,,,B\nno,0,,,,\n"
    )
    (tmp_path / "out.fits").write_bytes(client.get(f"/{TOKEN}/api/accepted.fits").data)
    table = read_fits(tmp_path / "out.fits")
    assert table["id"].tolist() == ["older", session.ids[4]]
    assert table.loc[0, ["ra", "dec", "z", "score_labels"]].tolist() == [10.5, -3, 0.5, "A"]
    assert table.loc[1, "score"] == Run(runs["galaxies"]).scores.loc[4, "score"]
    assert len(read_labels(session.answers.path)) == 3


def test_ascii_fits_export_has_no_notice(runs):
    _, client = create_client(runs["sky"])
    post_answer(client, [0], answer="interesting", note="50% sure")
    export = client.get(f"/{TOKEN}/api/accepted.fits")
    assert b"50% sure" in export.data
    assert "Remark" not in export.headers


@pytest.mark.parametrize("file_format", ["csv", "fits"])
def test_export_has_a_notice_exactly_when_it_escapes_text(runs, file_format):
    _, client = create_client(runs["sky"])
    escaped_notes = set()
    for note in ("plain", "-5", "-ve", "=1+1", "@home", "#3", "é", "50%", "10%dead", "a\tb"):
        post_answer(client, [0], answer="interesting", note=note)
        response = client.get(f"/{TOKEN}/api/accepted.{file_format}")
        if file_format == "csv":
            exported = next(csv.DictReader(io.StringIO(response.text)))["note"]
        else:
            exported = Table.read(io.BytesIO(response.data), format="fits")["note"][0]
        assert ("Remark" in response.headers) == (exported != note), note
        escaped_notes |= {note} if exported != note else set()
    expected = {"csv": {"-ve", "=1+1", "@home", "#3"}, "fits": {"é", "10%dead", "a\tb"}}
    assert escaped_notes == expected[file_format]


def test_a_write_request_is_applied_at_most_once(runs):
    session, client = create_client(runs["galaxies"])
    body = {"rows": [0], "fields": {"answer": "ordinary"}, "seen": {"answer": ""}}
    for _ in range(2):
        assert post_json(client, "answers", request_id="save", **body).json["done"] == [0]
    assert post_json(client, "outcome", request_id="save").json["done"] == [0]
    for _ in range(2):
        assert post_json(client, "undo", request_id="undo", change="save").json["done"] == [0]
    post_json(client, "answers", request_id="save", **body)

    assert post_json(client, "outcome", request_id="delayed").json["done"] is None
    assert post_json(client, "answers", request_id="delayed", **body).status_code == 409
    assert not session.answers.get_answers_by_row()


@pytest.mark.parametrize("track", ["sky", "galaxies"])
def test_neighbor_tiles_match_the_neighbors_column(track, overrides_by_track, tmp_path):
    overrides = [
        setting for setting in overrides_by_track[track] if not setting.startswith("detector.")
    ]
    run = detect(*overrides, "detector=neighbor", "top=4", f"output_dir={tmp_path}")
    session, client = create_client(run)
    candidates = read_table(run / "candidates.csv")
    assert len(candidates) == 4
    for sample_id, neighbor_ids in candidates[["id", "neighbors"]].to_numpy():
        details = client.get(f"/{TOKEN}/api/objects/{session.ids.index(sample_id)}").json
        assert "|".join(tile["id"] for tile in details["objects"]) == neighbor_ids
        assert details["neighbors_title"] == "Nearest neighbours"
    unlisted = client.get(f"/{TOKEN}/api/objects/{get_queued_rows(client)[-1]}").json
    assert (unlisted["neighbors_title"], len(unlisted["objects"])) == ("Similar candidates", 5)


def test_neighbor_ids_may_contain_the_separator():
    candidates = pd.DataFrame({"neighbors": ["a|b|c", None, ""]}, [2, 0, 1])
    assert parse_neighbor_rows(candidates, pd.Index(["c", "a|b", "d"])) == {2: [1, 0]}


def test_suggested_classes_match_paper():
    assert set(PAPER_CLASSES) == set(pd.read_csv(PAPER_OBJECTS)["kind"])


def test_server_listens_on_loopback_only():
    with open_listener(0) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


def test_command_errors_are_one_line(runs, tmp_path):
    run = f"run={runs['sky']}"
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        for arguments, message in (
            ([], "run="),
            ([f"run={tmp_path}"], "detect.py"),
            ([run, "port=http"], "port=http"),
            ([run, f"port={occupied_socket.getsockname()[1]}"], "in use"),
            ([run, "host=0.0.0.0"], "host"),
        ):
            result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
            assert result.returncode == 1
            (line,) = result.stderr.splitlines()
            assert message in line
