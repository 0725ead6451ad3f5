"""A review from start to export, in Chromium."""

import csv
import re
from urllib.parse import urlsplit

import pandas as pd
import pytest
from astropy.table import Table
from playwright.sync_api import expect

from anomaly import detect
from anomaly.io.tables import read_fits, read_table
from tests.review.pages import (
    download_export,
    enter_text,
    press_keys,
    read_saved_labels,
)
from tests.review.servers import ReviewProcess, forward_port, serve_review
from tests.review.stamps import MARKUP_NAME
from tests.support.browser import browser, visit  # noqa: F401

NOTE = '=HYPERLINK("x"), <b>bold</b> é 1'


@pytest.mark.parametrize("track", ["sky", "galaxies"])
def test_label_undo_kill_restart_and_export(track, runs, visit):  # noqa: F811
    run = runs[track]
    top_candidate = read_table(run / "candidates.csv").iloc[0]
    with ReviewProcess(f"run={run}") as server:
        page_visit = visit(server.address)
        page, first = page_visit.page, press_keys(page_visit.page)
        assert first == top_candidate["id"]
        assert page.locator("#detail-images img").first.evaluate("image => image.naturalWidth") > 16
        expect(page.locator("#neighbors .tile")).not_to_have_count(0)
        expect(page.locator("#reasons li")).not_to_have_count(0)
        expect(page.locator("#legend")).to_contain_text(
            "Simulated data. Red is hot" if track == "sky" else "White is bright"
        )

        enter_text(page, "c", "ring")
        enter_text(page, "n", NOTE)
        second = press_keys(page, "1")
        assert read_saved_labels(run) == {first: "interesting"}
        third = press_keys(page, "2")
        assert press_keys(page, "1", "u") == third
        assert read_saved_labels(run) == {first: "interesting", second: "ordinary"}
        assert press_keys(page, "ArrowLeft") == second
        assert press_keys(page, "1") == third
        assert read_saved_labels(run)[second] == "interesting"
        assert press_keys(page, "u") == second
        fourth = press_keys(page, "ArrowRight", "3")
        assert (page_visit.errors, page_visit.blocked_urls) == ([], [])

        server.kill()
        assert press_keys(page, "1") == fourth
        expect(page.locator("#error")).to_contain_text("Possibly not saved")
    assert read_saved_labels(run) == {first: "interesting", second: "ordinary", third: "artefact"}

    with serve_review(run) as address:
        page_visit = visit(address)
        page = page_visit.page
        assert press_keys(page) not in read_saved_labels(run)
        expect(page.locator("#answer-counts")).to_contain_text("1 interesting1 ordinary1 artefact")
        assert press_keys(page, "a", "ArrowRight", "ArrowRight") == first
        expect(page.locator("#note-input")).to_have_value(NOTE)

        as_csv, as_fits = download_export(page, "CSV"), download_export(page, "FITS")
        for table in (read_table(as_csv), read_fits(as_fits)):
            assert table[["id", "class", "note"]].to_numpy().tolist() == [[first, "ring", NOTE]]
            numbers = ["ra", "dec", "score", "rank"]
            assert table.loc[0, numbers].tolist() == pytest.approx(
                top_candidate[numbers].tolist(), nan_ok=True
            )
        assert len(Table.read(as_fits, format="fits")) == 1
        with as_csv.open(encoding="utf-8", newline="") as file:
            assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
        assert (page_visit.errors, page_visit.blocked_urls) == ([], [])


def test_review_works_through_tunnel_and_reports_restart(runs, visit):  # noqa: F811
    run = runs["galaxies"]
    with ReviewProcess(f"run={run}") as server, forward_port(server.address) as tunnel:
        assert urlsplit(tunnel.address).port != urlsplit(server.address).port
        page_visit = visit(tunnel.address.replace("127.0.0.1", "localhost"))
        page = page_visit.page
        page.goto(page.url.removesuffix("/"))  # as an address is often copied
        first = press_keys(page)
        press_keys(page, "1", "g")
        expect(page.locator("#tiles img")).to_have_count(24)
        assert read_table(download_export(page, "CSV"))["id"].tolist() == [first]
        assert (page_visit.errors, page_visit.blocked_urls) == ([], [])

        server.kill()
        with ReviewProcess(f"run={run}", f"port={tunnel.remote_port}"):
            press_keys(page, "2")
            expect(page.locator("#error")).to_contain_text("It changes at each start")
    assert read_saved_labels(run) == {first: "interesting"}


def test_grid_similarity_search_and_redetection(runs, overrides_by_track, visit):  # noqa: F811
    run = runs["galaxies"]
    with serve_review(run) as address:
        page_visit = visit(address)
        page = page_visit.page
        press_keys(page, "g", "r")
        expect(page.locator("#tiles .tile")).to_have_count(12)
        press_keys(page, "r")
        expect(page.get_by_text("Nothing is left")).to_be_visible()
        assert pd.Series(read_saved_labels(run)).value_counts().to_dict() == {"ordinary": 36}
        press_keys(page, "u", "u")
        assert read_saved_labels(run) == {}

        page.locator("#tiles").get_by_title(MARKUP_NAME).click()
        assert press_keys(page) == MARKUP_NAME
        expect(page.locator("img[src=x]")).to_have_count(0)
        nearest = press_keys(page, "m")
        assert nearest.startswith("ring")
        press_keys(page, "Enter", "Escape")
        expect(page.locator("#tiles")).to_be_visible()

        # A new detection into the same directory, while the server runs.
        detect(
            *overrides_by_track["galaxies"], "detector=lof", f"output_dir={run}", "overwrite=true"
        )
        press_keys(page, "3")
        assert read_saved_labels(run) == {nearest: "artefact"}
        assert (page_visit.errors, page_visit.blocked_urls) == ([], [])


def test_fits_export_has_units_and_reports_encoding(open_review_tab):
    page = open_review_tab()
    enter_text(page, "n", "50% sure")
    press_keys(page, "1", "a")
    table = Table.read(download_export(page, "FITS"), format="fits")
    assert (table["note"][0], table["ra"].unit, table["dec"].unit) == ("50% sure", "deg", "deg")

    enter_text(page, "c", "décentré")
    assert "CSV" in Table.read(download_export(page, "FITS"), format="fits").meta["comments"][-1]
    expect(page.locator("#warning")).to_contain_text("percent-encoded")
    assert "décentré,50% sure" in download_export(page, "CSV").read_text(encoding="utf-8")


def test_shortcuts_work_after_clicking_controls(open_review_tab):
    page = open_review_tab()
    for number, name in enumerate(["Stretch", "Help", "One at a time"], 1):
        page.get_by_role("button", name=name).click()
        press_keys(page, "Escape", "2")
        expect(page.locator("#answer-counts")).to_contain_text(f"{number} ordinary")
    assert page.locator("#detail-images img").first.get_attribute("src").endswith("stretch=sqrt")


def test_csv_export_reports_an_added_apostrophe(open_review_tab):
    page = open_review_tab()
    enter_text(page, "n", "-ve residual")
    press_keys(page, "1")
    assert ",'-ve residual," in download_export(page, "CSV").read_text(encoding="utf-8")
    expect(page.locator("#warning")).to_contain_text("apostrophe")
    assert Table.read(download_export(page, "FITS"), format="fits")["note"][0] == "-ve residual"
    expect(page.locator("#warning")).not_to_contain_text("apostrophe")


FIND_LAYOUT_ERRORS = """() => {
  const errors = [];
  const getBox = (element) => element.getBoundingClientRect();
  for (const region of document.querySelectorAll("header, main, aside")) {
    const controls = [...region.querySelectorAll("button, input, h1, .tile, #answer-counts span")]
      .filter((element) => element.checkVisibility() && !element.closest("#answer-buttons"));
    for (const [index, control] of controls.entries()) {
      const box = getBox(control);
      if (box.left < getBox(region).left || box.right > getBox(region).right)
        errors.push(`${control.textContent} overflows ${region.tagName}`);
      for (const other of controls.slice(index + 1)) {
        const { left, right, top, bottom } = getBox(other);
        if (left < box.right && box.left < right && top < box.bottom && box.top < bottom)
          errors.push(`${control.textContent} overlaps ${other.textContent}`);
      }
    }
  }
  if (document.documentElement.scrollWidth > innerWidth) errors.push("horizontal scroll");
  return errors;
}"""


def test_controls_do_not_overlap_at_any_viewport_width(open_review_tab):
    page = open_review_tab()
    for keys in (["1"], ["m"], ["Enter"], ["g", "1"], ["a"]):
        press_keys(page, *keys)
        for width in (320, 375, 600, 800, 801, 880, 960, 1024, 1280):
            page.set_viewport_size({"width": width, "height": 720})
            assert page.evaluate(FIND_LAYOUT_ERRORS) == [], (keys, width)


@pytest.mark.parametrize("size", [(1280, 720), (375, 667)], ids=["desktop", "phone"])
def test_captions_are_distinct_and_answer_buttons_are_visible(open_review_tab, size):
    page = open_review_tab()
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    for view in "qg":
        press_keys(page, view)
        expect(page.get_by_role("button", name="Artefact")).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == size[0]
    tiles = page.locator("#tiles .tile[title^=blob]").all()
    assert len(tiles) >= 18
    for tile in tiles:
        caption, number = tile.locator("span"), tile.get_attribute("title").split("_")[5]
        assert re.findall(r"\d+", caption.text_content())[0] == number
        assert caption.evaluate("e => e.scrollWidth <= e.clientWidth && e.clientHeight < 30")
