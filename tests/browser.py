"""Fixtures that open a report in Chromium."""

from pathlib import Path

import pytest

from tests.programs import program

BROWSERS = "chromium", "chromium-browser", "google-chrome"
ON_A_MAC = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        path = program(*BROWSERS, ON_A_MAC, driver.chromium.executable_path)
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def view(browser):
    """Open a folder's report, which must need nothing else and cause no complaint."""

    def note_request(request):
        if not request.url.startswith(("file:", "data:")):
            trouble.append(request.url)

    def open_page(folder, name="report.html"):
        page.goto((Path(folder) / name).as_uri())
        return page

    trouble = []
    page = browser.new_page()
    page.on("request", note_request)
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: trouble.append(event))
    yield open_page
    page.close()
    assert not trouble
