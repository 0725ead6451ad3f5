"""Which object a class, a note or an answer is applied to, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.review.pages import (
    enter_text,
    get_button,
    get_tile_ids,
    press_keys,
    read_saved_labels,
)
from tests.support.browser import browser, visit  # noqa: F401


@pytest.mark.parametrize("view_key", ["q", "g"])
@pytest.mark.parametrize("delay_ms", [None, 700], ids=["type-ahead", "delayed"])
def test_class_and_note_apply_to_the_last_answered_object(
    open_review_tab, runs, view_key, delay_ms
):
    page, run = open_review_tab(), runs["galaxies"]
    answered_id = press_keys(page, view_key)
    if delay_ms is None:
        page.keyboard.type("1cring\nntwo tails\n")
    else:
        next_id = press_keys(page, "1")
        for key, text in (("c", "ring"), ("n", "two tails")):
            page.wait_for_timeout(delay_ms)
            expect(page.locator("#last-answered-id")).to_have_text(answered_id)
            assert press_keys(page, key) == answered_id
            page.keyboard.type(f"{text}\n")
            expect(page.locator("#object-id")).to_have_text(next_id)
    expect(page.locator("#status")).to_contain_text("the note")
    assert press_keys(page) != answered_id
    assert read_saved_labels(run) == {answered_id: "interesting"}
    assert read_saved_labels(run, "class") == {answered_id: "ring"}
    assert read_saved_labels(run, "note") == {answered_id: "two tails"}


@pytest.mark.parametrize("method", ["shift", "click", "navigate"])
def test_the_displayed_object_can_be_annotated_before_it_is_answered(open_review_tab, runs, method):
    page, run = open_review_tab(), runs["galaxies"]
    displayed_id = press_keys(page, "2")
    if method == "shift":
        press_keys(page, "Shift+C")
    elif method == "click":
        page.locator("#class-input").click()
    else:
        displayed_id = press_keys(page, "ArrowRight", "c")
    expect(page.locator("#last-answered")).to_be_hidden()
    page.keyboard.type("ring\n")
    enter_text(page, "n", "faint")
    assert read_saved_labels(run, "class") == {displayed_id: "ring"}
    assert read_saved_labels(run, "note") == {displayed_id: "faint"}


def test_buttons_and_tab_edit_the_last_answered_object(open_review_tab, runs):
    page, run = open_review_tab(), runs["galaxies"]
    answered_id, next_id = press_keys(page), press_keys(page, "1", "s")
    get_button(page, "Its class").click()
    page.keyboard.type("ring")
    page.keyboard.press("Tab")
    page.keyboard.type("faint\n")
    expect(page.locator("#status")).to_contain_text("the note")
    assert press_keys(page) == next_id
    assert read_saved_labels(run, "class") == {answered_id: "ring"}
    assert read_saved_labels(run, "note") == {answered_id: "faint"}


@pytest.mark.parametrize(
    ("view_keys", "detail_keys"),
    [(["g"], []), (["g"], ["Enter"]), (["m", "PageDown"], []), (["g", "r", "a"], [])],
    ids=["grid", "detail", "similar", "answered"],
)
def test_the_next_key_does_not_replace_the_last_tiles_answer(
    open_review_tab, runs, view_keys, detail_keys
):
    page, run = open_review_tab(), runs["galaxies"]
    press_keys(page, *view_keys)
    last_id = get_tile_ids(page)[-1]
    page.locator("#tiles .tile").last.click()
    assert press_keys(page, *detail_keys, "1", "3") == "End of this page"
    expect(page.locator("#warning")).to_contain_text("Not counted")
    enter_text(page, "n", "faint")
    assert (read_saved_labels(run)[last_id], read_saved_labels(run, "note")) == (
        "interesting",
        {last_id: "faint"},
    )
    assert "artefact" not in read_saved_labels(run).values()

    assert press_keys(page, "ArrowLeft") == last_id
    press_keys(page, "3")
    assert read_saved_labels(run)[last_id] == "artefact"
