"""Recovery from lost requests and responses, in Chromium."""

# ruff: noqa: F811

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.review.pages import enter_text, press_keys, read_saved_labels
from tests.review.servers import serve_review
from tests.support.browser import browser, visit  # noqa: F401


@pytest.fixture
def run(runs):
    return runs["galaxies"]


@pytest.fixture
def page(run, visit):
    """A page whose first object has a note, and which displays the second."""
    with serve_review(run) as address:
        page = visit(address).page
        enter_text(page, "n", "keep")
        press_keys(page, "ArrowRight")
        yield page


@contextmanager
def drop_response(page, route_name, *, is_delivered=True, stays_offline=True):
    """Abort requests to `route_name`, after the server has processed them if `is_delivered`."""

    def abort_request(route):
        if is_delivered:
            route.fetch()
        route.abort()

    page.route(f"**/api/{route_name}", abort_request)
    if stays_offline:
        page.route("**/api/outcome", lambda route: route.abort())
    yield
    press_keys(page)
    page.unroute_all()


def test_a_single_lost_response_is_recovered_automatically(page, run):
    object_id = press_keys(page)
    with drop_response(page, "answers", stays_offline=False):
        assert press_keys(page, "1") != object_id
    expect(page.locator("#status")).to_have_text(f"Saved interesting: {object_id}.")
    expect(page.locator("#error")).to_be_hidden()
    assert press_keys(page, "u") == object_id
    assert (read_saved_labels(run), [*read_saved_labels(run, "note").values()]) == ({}, ["keep"])


@pytest.mark.parametrize("is_delivered", [True, False])
@pytest.mark.parametrize("keys", ["1", "nlost\n"], ids=["answer", "note"])
def test_undo_after_a_connection_failure_leaves_earlier_changes(page, run, keys, is_delivered):
    with drop_response(page, "answers", is_delivered=is_delivered):
        page.keyboard.type(keys)
        expect(page.get_by_text("Possibly not saved")).to_be_visible()
    press_keys(page, "u")
    expect(page.locator("#status")).to_contain_text("Undid")
    assert (read_saved_labels(run), [*read_saved_labels(run, "note").values()]) == ({}, ["keep"])
    has_unsaved_note = keys != "1" and not is_delivered
    expect(page.locator("#failed-drafts")).to_be_visible(visible=has_unsaved_note)
    press_keys(page, "u")
    assert read_saved_labels(run, "note") == {}


@pytest.mark.parametrize("is_delivered", [True, False])
def test_repeating_an_unconfirmed_answer_makes_one_change(page, run, is_delivered):
    object_id = press_keys(page)
    with drop_response(page, "answers", is_delivered=is_delivered):
        assert press_keys(page, "1") == object_id
    assert press_keys(page, "1") != object_id
    assert read_saved_labels(run) == {object_id: "interesting"}
    press_keys(page, "u")
    assert (read_saved_labels(run), [*read_saved_labels(run, "note").values()]) == ({}, ["keep"])


@pytest.mark.parametrize("is_delivered", [True, False])
def test_repeating_an_unconfirmed_undo_reverts_one_change(page, run, is_delivered):
    object_id = press_keys(page)
    press_keys(page, "1")
    with drop_response(page, "undo", is_delivered=is_delivered):
        press_keys(page, "u")
        expect(page.locator("#error")).to_contain_text("Possibly not undone")
    assert press_keys(page, "u") == object_id
    assert (read_saved_labels(run), [*read_saved_labels(run, "note").values()]) == ({}, ["keep"])
