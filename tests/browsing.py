"""A tab of Chromium with no network, for tests of pages and figures."""

import shutil
from contextlib import contextmanager

import pytest

QUIET = ["--disable-background-networking", "--disable-component-update"]


def chromium_path():
    if (path := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not on PATH")
    return path


@contextmanager
def chromium(width=1440):
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium_path(), args=QUIET)
        yield browser.new_page(offline=True, viewport={"width": width, "height": 900})
