"""The review and the report in Firefox, which Playwright cannot drive as Debian builds it."""

import os
import shutil
import socket
from contextlib import contextmanager

import pytest
from marionette_driver import By
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

import anomaly
from anomaly.pipeline.run import Run
from tests.review.pages import read_saved_labels
from tests.review.servers import serve_review

pytestmark = pytest.mark.browser

# Marionette's own preferences turn off updates, telemetry and the other background services.
# Without DNS, anything that they miss cannot leave the machine either.
OFFLINE_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "toolkit.telemetry.enabled": False,
}
DECODE_IMAGES_SCRIPT = """const [selector, done] = arguments;
  const images = [...document.querySelectorAll(selector)];
  for (const image of images) image.loading = "eager";
  Promise.all(images.map((image) => image.decode())).then(() => done(images.length), done);"""
RECORD_ERRORS_SCRIPT = """const note = (text) => { document.body.dataset.error = text; };
  addEventListener("error", (event) => note(event.message));
  addEventListener("unhandledrejection", (event) => note(event.reason));"""


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    path = shutil.which("firefox-esr") or shutil.which("firefox")
    if path is None:
        problem = "no firefox on PATH"
        pytest.fail(problem) if os.environ.get("CI") else pytest.skip(problem)
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    home = tmp_path_factory.mktemp("firefox")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("MOZ_REMOTE_SETTINGS_DEVTOOLS", "1")  # or their server cannot be unset
        options = {"workspace": str(home), "gecko_log": str(home), "headless": True}
        driver = Marionette(
            bin=path, port=port, prefs=OFFLINE_PREFERENCES, app="fxdesktop", **options
        )
    driver.start_session()
    driver.timeout.implicit = 30
    yield driver
    driver.cleanup()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return anomaly.detect("data=hst_demo", "data.side_px=1200", f"output_dir={directory}")


def find_element(firefox, selector):
    return firefox.find_element(By.CSS_SELECTOR, selector)


def type_keys(firefox, text):
    firefox.actions.sequence("key", "keyboard").send_keys(text).perform()


@contextmanager
def open_page(firefox, address):
    """Open `address`, and assert on exit that the page reported no error."""
    firefox.navigate(address)
    firefox.execute_script(RECORD_ERRORS_SCRIPT, sandbox=None)
    yield
    assert find_element(firefox, "body").get_attribute("data-error") is None


def test_review_saves_answers(firefox, run):
    def press_keys(*keys):
        for key in keys:
            find_element(firefox, "body[aria-busy=false]")
            type_keys(firefox, key)
        find_element(firefox, "body[aria-busy=false]")
        return find_element(firefox, "#object-id").text

    with serve_review(run) as address, open_page(firefox, address):
        first = press_keys()
        assert firefox.execute_async_script(DECODE_IMAGES_SCRIPT, ["main img"]) > 5
        second = press_keys("c", f"ring{Keys.ENTER}", "1")
        find_element(firefox, "#neighbors .tile:not(.interesting)").click()
        neighbor = press_keys()
        assert press_keys("3", Keys.ESCAPE) == second
        press_keys("g", "r", "u")
        assert not find_element(firefox, "#error").is_displayed()
    assert read_saved_labels(run) == {first: "interesting", neighbor: "artefact"}
    assert read_saved_labels(run, "class") == {first: "ring"}


def test_report_opens_a_card(firefox, run):
    anomaly.evaluate(f"run={run}")
    top_id = Run(run).candidates["id"].iloc[0]
    with open_page(firefox, (run / "report.html").as_uri()):
        assert firefox.execute_async_script(DECODE_IMAGES_SCRIPT, ["img[src]"]) > 5
        find_element(firefox, ".card").click()
        assert top_id in find_element(firefox, "dialog[open]").text
