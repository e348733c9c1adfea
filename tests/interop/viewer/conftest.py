from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from tests.outside import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
async def browser():
    path = program("chromium")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
async def page(browser, home):
    """A tab. The test fails if a script throws, a dialog pops up, or the page breaks its own security policy."""
    faults = []
    async with await browser.new_context(viewport={"width": 1400, "height": 900}, reduced_motion="reduce") as context:
        page = await context.new_page()
        page.requested = []
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        yield page
    assert not faults


@pytest.fixture
def installed():
    """The text of a file that .ci/install/browser.sh put in place."""

    def read(name):
        path = Path(__file__).parents[3] / ".cache/browser" / name
        if not path.exists():
            program(str(path))  # Skips or fails, as for any missing program.
        return path.read_text("utf-8")

    return read
