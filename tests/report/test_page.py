"""The report in Chromium."""

import io
import re

import healpy as hp
import numpy as np
import pytest
from PIL import Image, ImageStat
from playwright.sync_api import expect
from scipy import ndimage

import anomaly
from anomaly.evaluation.metrics.brightness_baseline import compute_brightness_scores
from anomaly.io.tables import read_table
from anomaly.pipeline.run import Run
from anomaly.report import sample_views
from tests.support import finished_runs
from tests.support.browser import browser, visit  # noqa: F401
from tests.support.finished_runs import MARKUP, RUNS_DIRECTORY

COMMON_FIGURES = {"scores", "intervals", "variance", "embeddings"}
MAP_FIGURES = {"candidate_map", "score_map"}


@pytest.fixture
def report(visit):  # noqa: F811
    """Yield a function that evaluates a run and opens its page, checking for errors at exit."""
    visits = []

    def open_report(run, *settings):
        anomaly.evaluate(f"run={run}", *settings)
        visits.append(visit((run / "report.html").as_uri()))
        return visits[-1].page

    yield open_report
    assert [page_visit.errors + page_visit.blocked_urls for page_visit in visits] == [[]] * len(
        visits
    )


def assert_figures(page, run, expected):
    """Assert that each panel is in `figures/`, and decodes on the page."""
    names = page.evaluate(
        """Promise.all([...document.querySelectorAll("figure img")].map(async (image) => {
            image.loading = "eager";
            await image.decode();
            return image.closest("figure").id.replace("figure-", "");
        }))"""
    )
    assert set(names) == expected
    files = [re.sub(r"_\d+$", "", file.stem) for file in (run / "figures").glob("*.png")]
    assert sorted(name for name in files if name != "mine") == sorted(names)


def select_filter(page, menu, tag):
    page.get_by_label(menu, exact=True).select_option(tag)


def get_visible_ranks(page, query=None):
    """Return the ranks of all cards that pass the filters, after searching for any `query`."""
    if query is not None:
        page.get_by_label("Search").fill(query)
    while page.locator("#more").is_visible():
        page.click("#more")
    return [int(rank) for rank in page.locator(".card:visible .face b").all_inner_texts()]


def test_galaxy_report(report, tmp_path):
    run = finished_runs.copy_run(finished_runs.get_mosaic_run(), tmp_path)
    references = (
        f"catalogue={RUNS_DIRECTORY / 'known.csv'}",
        f"labels={RUNS_DIRECTORY / 'labels.csv'}",
    )
    page = report(run, *references, "completeness=true", "strengths=[4,32]")
    studies = {"catalogue_yield", "label_yield", "label_curves", "effect_of_r", "shares"}
    assert_figures(page, run, COMMON_FIGURES | MAP_FIGURES | studies | {"completeness"})
    assert page.locator(".card").first.locator(".beside img").count() == 4

    select_filter(page, "Catalogue", "known")
    assert page.locator(".card:visible").count() == 6
    page.get_by_label("Search").fill("onerror")
    page.locator(".card:visible").click()
    assert MARKUP in page.inner_text("dialog")
    assert page.locator("dialog a").all_inner_texts() == ["SIMBAD", "Aladin", "SDSS", "Pan-STARRS"]
    page.keyboard.press("Escape")

    select_filter(page, "Catalogue", "")
    assert get_visible_ranks(page, "known") == [1, 2, 3, 4, 5, 6]
    assert get_visible_ranks(page, "alert(") == [1]
    assert_neighbors_open(page, Run(run))
    assert_back_keeps_the_filter(page, run)


def test_back_closes_card_and_partial_labels_are_counted_separately(report, tmp_path):
    run = finished_runs.copy_run(finished_runs.get_mosaic_run(), tmp_path)
    labels = read_table(RUNS_DIRECTORY / "labels.csv")[:20]
    labels.to_csv(tmp_path / "labels.csv", index=False)
    page = report(run, f"labels={tmp_path / 'labels.csv'}")
    assert page.inner_text("h1").startswith("6 flagged")
    table = page.locator("#detector-quality")
    assert table.locator("th").nth(1).inner_text() == "Flagged among the labelled"
    assert "3 of the 6 galaxies that this run flagged" in table.inner_text()
    bounds = [text.split(" to ") for text in page.locator("#trust td small").all_inner_texts()]
    assert len(bounds) == 4  # the precision at 10 and at 20, of the run and of brightness
    assert all(float(low) < float(high) for low, high in bounds)

    page.set_viewport_size({"width": 360, "height": 740})
    dialog, title = page.locator("dialog"), page.locator("dialog h3")
    select_filter(page, "Flag", "flagged")
    page.locator(".card").nth(4).click()
    scroll_y = page.evaluate("scrollY")
    page.keyboard.press("ArrowRight")
    page.go_back()
    expect(dialog).to_be_hidden()
    assert (page.url, page.evaluate("scrollY")) == ((run / "report.html").as_uri(), scroll_y)
    assert get_visible_ranks(page) == [1, 2, 3, 4, 5, 6]
    page.go_forward()
    expect(dialog).to_be_visible()
    page.reload()
    expect(title).to_contain_text("6. ")

    # Closing a card in any other way must leave no history entry behind.
    page.get_by_label("Close").click()
    page.locator(".card").first.click()
    page.keyboard.press("Escape")
    page.wait_for_function("history.state.cardId === null")
    page.go_back()
    assert page.url == "about:blank"


def assert_neighbors_open(page, run):
    """Open the last candidate's neighbours, some of which have no card."""
    assert len(get_visible_ranks(page, "")) == 20
    page.locator(".card").last.click()
    ids = run.candidates["neighbors"].iloc[-1].split("|")[:4]
    assert set(ids) - set(run.candidates["id"])
    for index, name in enumerate(ids):
        thumbnail = page.locator("dialog .beside img").nth(index).get_attribute("src")
        page.locator("dialog .beside button").nth(index).click()
        assert name in page.inner_text("dialog h3").split()
        assert page.get_attribute("dialog .face img", "src") == thumbnail
        page.click("#back")
        assert page.inner_text("dialog h3").startswith("20. ")
    page.keyboard.press("ArrowLeft")
    assert page.inner_text("dialog h3").startswith("19. ")
    page.keyboard.press("Escape")


def assert_back_keeps_the_filter(page, run):
    select_filter(page, "Catalogue", "new")
    before = get_visible_ranks(page, "g1")
    assert 0 < len(before) < 14
    page.click("nav a[href='#trust']")
    page.goto((run / "report.html").as_uri() + "?elsewhere")
    for _ in range(2):
        page.go_back()
        assert page.get_by_label("Catalogue", exact=True).input_value() == "new"
        assert page.get_by_label("Search").input_value() == "g1"
        assert get_visible_ranks(page) == before


def test_sky_demo_counts_are_consistent_and_points_are_filterable(report, tmp_path):
    short_training = (
        "data.nside=64",
        "data.anomalies=20",
        "trainer.max_epochs=1",
        "stream.steps_per_epoch=3",
    )
    model = anomaly.train("data=sky_demo", *short_training, f"output_dir={tmp_path / 'model'}")
    run = anomaly.detect(f"checkpoint={model}", "top=150", f"output_dir={tmp_path / 'run'}")
    page, table = report(run), Run(run).candidates.set_index("rank")
    assert "This data is simulated" in page.inner_text("header")
    assert "mask" not in page.inner_text("header")
    page.locator(".card").first.click()
    assert page.locator("dialog a").count() == 0
    page.keyboard.press("Escape")
    assert_marker_is_on_point_source(page, Run(run))

    data = Run(run).search.data
    lon, lat = data.samples[["glon", "glat"]].to_numpy()[:50].T
    map_values = hp.read_map(data.maps.map_paths()[-1])[hp.ang2pix(64, lon, lat, lonlat=True)]
    assert compute_brightness_scores(data)["score"][:50].tolist() == pytest.approx(
        map_values, rel=1e-3
    )

    flagged = table.index[table["flagged"]].tolist()
    assert page.inner_text("h1").startswith(f"{len(flagged)} flagged candidates")
    assert page.text_content("option[value=flagged]") == f"Flagged ({len(flagged)})"
    select_filter(page, "Flag", "flagged")
    assert get_visible_ranks(page) == flagged
    select_filter(page, "Catalogue", "known")
    known = len(get_visible_ranks(page))
    assert f"{known} are in truth.csv" in page.inner_text("#findings")
    row = page.locator("#detector-quality tr.run td").all_inner_texts()
    assert float(row[1]) == pytest.approx(known / len(flagged), abs=0.001)

    select_filter(page, "Flag", "")
    select_filter(page, "Catalogue", "")
    points = table["shape"] == "point"
    for tag, rows in (("point", points), ("extended", ~points)):
        select_filter(page, "Kind", tag)
        assert get_visible_ranks(page) == table.index[rows].tolist() != []
    select_filter(page, "Kind", "")
    kinds = read_table(run / "matches.csv").set_index("rank")["match_kind"]
    assert (kinds == "string").any()
    rings = (table["shape"] == "ring") | (kinds == "ring")
    assert get_visible_ranks(page, "ring") == table.index[rings].tolist()


def assert_marker_is_on_point_source(page, run):
    """Compare the best point source's marker with the sharpest pixel of its image."""
    row = run.candidates.index[run.candidates["shape"] == "point"][0]
    [panel] = sample_views.build_input_panels(run.search.data, [row])
    pixels = panel.pixels[sample_views.ScoreExplainer(run).get_peak_band(row), ::-1]
    y, x = np.unravel_index(np.nanargmax(np.abs(ndimage.laplace(pixels))), pixels.shape)
    expected = pytest.approx((np.array([x, y]) + 0.5) / len(pixels), abs=0.04)
    image, marker = (
        page.locator(f"#sample-{row} .face {tag}").bounding_box() for tag in ("img", "i")
    )
    offsets = [marker[axis] + marker["width"] / 2 - image[axis] for axis in "xy"]
    assert np.divide(offsets, image["width"]) == expected


def test_galaxies_are_filtered_by_kind_and_counted_without_artefacts(report, tmp_path):
    run = anomaly.detect("data=hst_demo", "data.side_px=1300", f"output_dir={tmp_path / 'run'}")
    page, table, scores = report(run), Run(run).candidates, Run(run).scores
    galaxies, is_galaxy = (scores["artefact"] == "").sum(), scores["artefact"][table.index] == ""
    assert galaxies < len(scores)
    assert page.inner_text("h1").endswith(f" from {galaxies} galaxies")
    assert f"{len(scores) - galaxies} likely artefact" in page.inner_text("#searched")
    assert f"the best {is_galaxy.sum()} candidates, and then" in page.inner_text("#findings")
    assert table["kind"][is_galaxy].nunique() > 1
    for kind, kind_rows in table[is_galaxy].groupby("kind"):
        select_filter(page, "Kind", kind)
        assert get_visible_ranks(page) == kind_rows["rank"].tolist()


def test_sky_report(report, tmp_path):
    run = finished_runs.copy_run(finished_runs.get_autoencoder_run(), tmp_path)
    page = report(run, f"mask={RUNS_DIRECTORY / 'mask.fits'}")
    masks = {"mask_over_p", "mask_curves", "swapped_roc", "detector_maps"}
    assert_figures(
        page,
        run,
        COMMON_FIGURES | MAP_FIGURES | masks | {"errors", "error_maps", "bands", "training"},
    )
    assert "mask" not in page.inner_text("header")

    page.locator(".card").first.click()
    titles = page.locator("dialog h4").all_inner_texts()
    assert titles == ["Input", "Reconstruction", "Squared error", "Error mask"]
    assert page.locator("dialog .strip").first.locator("b").all_inner_texts() == ["100", "143"]
    page.keyboard.press("ArrowRight")
    assert page.inner_text("dialog h3").startswith("2. ")
    page.keyboard.press("Escape")
    assert page.locator("dialog").is_hidden()
    assert_fits_a_phone(page)
    assert_follows_dark_mode(page)


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.click("#mask summary")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.wait_for_function(  # no plot shrinks much, so its text keeps its size
        """[...document.querySelectorAll("figure img")].every((image) =>
            image.complete && image.width > 0.45 * image.naturalWidth)"""
    )
    bars = [bar.bounding_box()["width"] for bar in page.locator("#fisher .bar").all()]
    scores = [float(text) for text in page.locator("#fisher th + td").all_inner_texts()]
    assert bars[0] > 60
    assert bars == pytest.approx([bars[0] * score / scores[0] for score in scores], abs=2)


def assert_follows_dark_mode(page):
    for scheme, levels in (("light", range(190, 256)), ("dark", range(70))):
        page.emulate_media(color_scheme=scheme)
        for selector in ("header", "#figure-scores"):
            screenshot = Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("L")
            assert round(ImageStat.Stat(screenshot).mean[0]) in levels


def test_long_list_without_references_or_positions(report, tmp_path):
    stamps = finished_runs.write_stamp_directory(tmp_path / "stamps", 1150)
    data = "data=cutouts", f"data.images={stamps}", "data.size=24"
    run = anomaly.detect(*data, "top=1150", f"output_dir={tmp_path / 'run'}")
    (run / "figures").mkdir()
    Image.new("L", (1, 1)).save(run / "figures" / "mine.png")
    page = report(run)
    assert_figures(page, run, COMMON_FIGURES | {"effect_of_r"})
    assert (run / "figures" / "mine.png").exists()
    assert "no reference to check this run against" in page.inner_text("#trust")

    # The page stays fast because few cards are laid out, and their details are in templates.
    assert page.locator(".card").count() == 1100
    assert page.locator(".card:visible").count() == 24
    assert page.evaluate("document.querySelectorAll('*').length") < 20 * 1100
    assert (run / "report.html").stat().st_size < 10_000 * 1100
    while page.locator("#more").is_visible():
        page.click("#more")
    page.locator(".card").last.click()
    assert page.inner_text("dialog h3").startswith("1100. ")


def test_report_with_two_stamps(report, tmp_path):
    data = (
        "data=cutouts",
        f"data.images={finished_runs.write_stamp_directory(tmp_path / 'stamps', 2)}",
    )
    run = anomaly.detect(*data, "data.colour=true", "top=2", f"output_dir={tmp_path / 'run'}")
    assert report(run).locator(".card:visible").count() == 2
