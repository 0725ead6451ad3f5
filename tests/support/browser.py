"""Headless Chromium for tests: `from tests.support.browser import browser, visit  # noqa: F401`."""

import os
import shutil
from dataclasses import dataclass, field

import pytest
from playwright.sync_api import Page, sync_playwright

OFFLINE_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


@dataclass
class PageVisit:
    """An open page, with the errors and blocked requests that it has produced."""

    page: Page
    errors: list[str] = field(default_factory=list)  # console errors and uncaught exceptions
    blocked_urls: list[str] = field(default_factory=list)  # blocked requests to other origins


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        problem = "no chromium on PATH"
        pytest.fail(problem) if os.environ.get("CI") else pytest.skip(problem)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def visit(browser):
    """Return a function that opens a URL. The page can reach only its own file or server."""
    context = browser.new_context(viewport={"width": 1280, "height": 900})

    def open_page(url):
        page_visit = PageVisit(context.new_page())
        allowed_prefix = url if url.startswith("file:") else "/".join(url.split("/")[:3]) + "/"

        def block_request(route):
            page_visit.blocked_urls.append(route.request.url)
            route.abort()

        page_visit.page.route(
            lambda request_url: not request_url.startswith(allowed_prefix), block_request
        )
        page_visit.page.on(
            "console",
            lambda message: message.type == "error" and page_visit.errors.append(message.text),
        )
        page_visit.page.on("pageerror", lambda error: page_visit.errors.append(str(error)))
        page_visit.page.goto(url)
        return page_visit

    yield open_page
    context.close()
