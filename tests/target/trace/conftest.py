import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

import torchblame
from torchblame.model.trace import load

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def traced(out):
    """Calls a function under torchblame.trace(), and returns what trace.json then holds."""
    import torch

    def run(function, raises=None):
        torch.compiler.reset()
        with pytest.raises(raises) if raises else nullcontext(), torchblame.trace(out):
            function()
        return load((out / "trace.json").read_bytes())

    yield run
    torch.compiler.reset()


@pytest.fixture(scope="session")
def sample():
    return load((Path(__file__).parents[2] / "samples" / "trace-1.json").read_bytes())


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        pytest.skip("report.html was NOT tested in a browser: install Chromium (on Debian, apt-get install chromium)")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser):
    """Opens a report at laptop width. The test fails if the page logs anything, or asks for anything but itself."""
    context = browser.new_context(viewport={"width": 1366, "height": 768})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    context.set_offline(True)
    trouble = []

    def open_report(path):
        page = context.new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on(
            "request", lambda request: request.url.partition("#")[0] == path.as_uri() or trouble.append(request.url)
        )
        page.goto(path.as_uri())
        page.wait_for_selector("[aria-busy]", state="detached")
        return page

    yield open_report
    context.close()
    assert trouble == []
