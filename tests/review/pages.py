"""Helpers that drive the review page in Chromium."""

from playwright.sync_api import expect

from anomaly.io.tables.labels import read_label_cells

expect.set_options(timeout=30_000)


def press_keys(page, *keys):
    """Press each of `keys` once the page is idle, and return the id that is then displayed."""
    for key in (*keys, None):
        expect(page.locator("body")).to_have_attribute("aria-busy", "false")
        if key:
            page.keyboard.press(key)
    return page.locator("#object-id").text_content()


def enter_text(page, key, text):
    press_keys(page, key)
    page.keyboard.type(text)
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text({"c": "the class", "n": "the note"}[key])


def get_button(page, name):
    return page.get_by_role("button", name=name)


def read_saved_labels(run, column="answer"):
    """Return the non-empty cells of `column` in labels.csv, by id."""
    if not (run / "labels.csv").exists():
        return {}
    cells = read_label_cells(run / "labels.csv")
    return {name.removeprefix("'"): c for name, c in cells[["id", column]].to_numpy() if c}


def get_tile_ids(page, parent="#tiles"):
    return page.locator(f"{parent} .tile").evaluate_all("tiles => tiles.map((t) => t.title)")


def download_export(page, file_format):
    with page.expect_download() as download_event:
        page.get_by_role("button", name=file_format, exact=True).click()
    return download_event.value.path()
