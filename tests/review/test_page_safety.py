"""Mistyped keys, second tabs and bad connections neither lose nor invent answers, in Chromium."""

# ruff: noqa: F811

from collections import Counter

import pytest
from playwright.sync_api import expect

from anomaly import detect
from anomaly.hst.simulator.mosaic import simulate_mosaic
from anomaly.pipeline.run import Run
from tests.review.pages import (
    enter_text,
    get_button,
    get_tile_ids,
    press_keys,
    read_saved_labels,
)
from tests.review.servers import forward_port, serve_review
from tests.support.browser import browser, visit  # noqa: F401


@pytest.fixture
def run(runs):
    return runs["galaxies"]


@pytest.fixture
def tunnelled_page(run, visit):
    """A page, and the tunnel between it and its server."""
    with serve_review(run) as address, forward_port(address) as tunnel:
        page = visit(tunnel.address).page
        press_keys(page)
        yield page, tunnel


def test_opened_neighbor_receives_the_answer(open_review_tab, run):
    page = open_review_tab()
    first, neighbors = press_keys(page), get_tile_ids(page, "#neighbors")
    page.locator("#neighbors .tile").last.dblclick()
    assert press_keys(page) == neighbors[-1]
    assert press_keys(page, "1") == first
    assert read_saved_labels(run) == {neighbors[-1]: "interesting"}


@pytest.mark.parametrize("gap_ms", [0, 450])
def test_double_click_answers_once(open_review_tab, run, gap_ms):
    def double_click(name):
        get_button(page, name).first.hover()
        for count in (1, 2):
            page.mouse.down(click_count=count)
            page.mouse.up(click_count=count)
            page.wait_for_timeout(gap_ms)
        press_keys(page)
        return len(read_saved_labels(run))

    page = open_review_tab()
    assert double_click("Ordinary") == 1
    press_keys(page, "g")
    assert double_click("Interesting") == 2
    assert double_click("The rest are ordinary") == 25
    assert double_click("Undo") == 2


def test_key_before_next_image_is_rejected_with_warning(open_review_tab, run):
    page = open_review_tab()
    first = press_keys(page)
    page.evaluate("""() => {
      for (const key of "12")
        document.body.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
    }""")
    press_keys(page)
    expect(page.locator("#warning")).to_contain_text("Not counted")
    assert read_saved_labels(run) == {first: "interesting"}


@pytest.mark.parametrize("keys", [["m"], ["g", "PageDown", "PageUp"]], ids=["similar", "grid"])
def test_answering_last_tile_keeps_the_page(open_review_tab, run, keys):
    page = open_review_tab()
    press_keys(page, *keys)
    *rest, last = get_tile_ids(page)[keys == ["m"] :]  # the example is not one of the rest
    page.locator("#tiles .tile").last.click()
    press_keys(page)
    page.keyboard.type("1r")
    press_keys(page)
    assert read_saved_labels(run) == {last: "interesting", **dict.fromkeys(rest, "ordinary")}


def test_conflicting_answer_is_shown_before_replacement(open_review_tab, run):
    page, other_page = open_review_tab(), open_review_tab()
    first = press_keys(page)
    press_keys(other_page, "1")
    assert press_keys(page, "2") == first
    assert read_saved_labels(run) == {first: "interesting"}
    expect(page.locator("#warning")).to_contain_text("called interesting")
    second = press_keys(page, "2")
    assert read_saved_labels(run) == {first: "ordinary"}

    press_keys(other_page, "q")
    assert press_keys(other_page, "q") == second
    press_keys(other_page, "3")
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(get_button(page, "Artefact")).to_have_attribute("aria-pressed", "true")


def test_bulk_answer_and_undo_skip_other_tabs_answers(open_review_tab, run):
    page, other_page = open_review_tab(), open_review_tab()
    press_keys(page, "g")
    press_keys(other_page, "g", "1", "1")
    press_keys(page, "r")
    expect(page.locator("#status")).to_contain_text("Saved 22 as ordinary. Left 2")
    assert Counter(read_saved_labels(run).values()) == {"ordinary": 22, "interesting": 2}

    other_page.evaluate("dispatchEvent(new Event('focus'))")
    press_keys(other_page, "3")
    press_keys(page, "u")
    expect(page.locator("#status")).to_contain_text("Undid 21 as ordinary. Left 1")
    assert Counter(read_saved_labels(run).values()) == {"interesting": 2, "artefact": 1}


def test_conflicting_note_is_shown_before_replacement(open_review_tab, run):
    page, other_page = open_review_tab(), open_review_tab()
    enter_text(other_page, "n", "theirs")
    first = press_keys(page, "n")
    page.keyboard.type("ours\n")
    expect(page.locator("#failed-drafts")).to_contain_text("replace “theirs”")
    assert read_saved_labels(run, "note") == {first: "theirs"}
    get_button(page, "Save").click()
    expect(page.locator("#failed-drafts")).to_be_hidden()
    assert read_saved_labels(run, "note") == {first: "ours"}


@pytest.mark.parametrize("track", ["sky", "mosaic"])
def test_similar_tiles_and_queue_partition_the_candidates(track, runs, visit, tmp_path):
    if track == "mosaic":
        simulate_mosaic(field := tmp_path / "field.fits", 900, 0)
        overrides = "data=mosaic", f"data.images={field}", "data.size=128", "top=1000"
        runs[track] = detect(*overrides, f"output_dir={tmp_path / track}")
    run = runs[track]
    with serve_review(run) as address:
        page = visit(address).page
        press_keys(page)
        assert (page.locator("#links a").count() > 0) == (track == "mosaic")  # the sky is simulated
        press_keys(page, "m")
        similar_ids = get_tile_ids(page)[1:]
        press_keys(page, "r", "q")
        assert sorted(read_saved_labels(run)) == sorted(similar_ids)
        response = page.request.post(f"{address}api/queue", data={"count": 1000, "passed": []})
        pending_ids = [entry["id"] for entry in response.json()["objects"]]
        count = page.request.get(f"{address}api/run").json()["count"]
    assert (
        len({*similar_ids, *pending_ids})
        == len(similar_ids) + len(pending_ids)
        == count
        < len(Run(run).scores)
    )


def test_note_survives_failed_save_and_reload(tunnelled_page, run):
    page, tunnel = tunnelled_page
    first = press_keys(page, "g", "n")
    tunnel.is_disconnected = True
    page.keyboard.type("two tails")
    page.locator("#tiles .tile").nth(5).click()
    sixth = press_keys(page)
    assert sixth != first
    expect(page.locator("#failed-drafts")).to_contain_text(f"“two tails” of {first}")
    expect(page.locator("#note-input")).to_have_value("")

    tunnel.is_disconnected = False
    press_keys(page, "c")
    page.keyboard.type("half typ")
    page.reload()
    press_keys(page)
    assert (read_saved_labels(run, "note"), read_saved_labels(run, "class")) == (
        {first: "two tails"},
        {sixth: "half typ"},
    )
    expect(page.locator("#failed-drafts")).to_be_hidden()


@pytest.mark.parametrize("is_saved_first", [False, True])
def test_typing_after_answer_applies_to_that_object(tunnelled_page, run, is_saved_first):
    page, tunnel = tunnelled_page
    first = press_keys(page)
    if is_saved_first:
        # In the page, so that a slow machine cannot stretch the moment.
        page.evaluate("""() => new MutationObserver((_, observer) => {
          observer.disconnect();
          document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "c", bubbles: true}));
        }).observe(document.getElementById("detail-images"), {childList: true})""")
        press_keys(page, "1")
    else:
        tunnel.is_unblocked.clear()
        page.keyboard.type("1c")
    page.keyboard.type("polar ")
    tunnel.is_unblocked.set()
    assert press_keys(page) == first
    page.keyboard.type("ring\n")
    expect(page.locator("#object-id")).not_to_have_text(first)
    expect(page.locator("#class-input")).to_have_value("")
    assert (read_saved_labels(run), read_saved_labels(run, "class")) == (
        {first: "interesting"},
        {first: "polar ring"},
    )


def test_stalled_server_is_reported_and_extra_keys_are_ignored(tunnelled_page, run):
    page, tunnel = tunnelled_page
    first = press_keys(page, "g")
    tunnel.is_unblocked.clear()
    page.keyboard.type("11")
    expect(page.get_by_text("Waiting for the server")).to_be_visible()
    page.keyboard.type("1r")
    expect(page.locator("#warning")).to_contain_text("Not counted")
    tunnel.is_unblocked.set()
    press_keys(page)
    expect(page.get_by_text("Waiting for the server")).to_be_hidden()
    assert read_saved_labels(run) == {first: "interesting"}


def test_object_without_image_cannot_be_answered(open_review_tab, run):
    page = open_review_tab()
    first = press_keys(page, "g")
    broken = page.locator("#tiles img").first.evaluate(
        "image => image.src.replace('linear', 'sqrt')"
    )
    page.route(lambda address: address == broken, lambda route: route.fulfill(body=b"no picture"))
    press_keys(page, "s", "1", "r", "PageUp")
    assert Counter(read_saved_labels(run).values()) == {"ordinary": 23}
    assert first not in read_saved_labels(run)
    page.unroute_all()
    get_button(page, "Try again").click()
    press_keys(page, "1")
    assert read_saved_labels(run)[first] == "interesting"
