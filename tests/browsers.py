"""Chromium and Firefox under Selenium, and a JupyterLab of the test's own to open in them."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest

DRIVERS = {"chromium": "chromedriver", "firefox-esr": "geckodriver"}


class Tab:
    """A page, whose elements are named by CSS selectors."""

    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.driver.execute_script(script, selector)

    def see(self, selector, text=""):
        """Wait until some such element holds the text."""
        deadline = time.monotonic() + 180
        while not any(text in found for found in self.texts(selector)):
            assert time.monotonic() < deadline, f"{text!r} is not in {self.texts(selector)}"
            time.sleep(0.05)

    def run_cell(self, number):
        cell = self.driver.find_elements("css selector", ".jp-CodeCell .cm-content")[number]
        cell.send_keys("\ue009\ue007")  # Control+Enter


@contextmanager
def opened(browser):
    """A tab in the named browser. The test is skipped where that or its driver is missing."""
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which(browser), shutil.which(DRIVERS[browser])
    if not (program and driver):
        pytest.skip(f"{browser} and {DRIVERS[browser]} are not both on PATH")
    kind = "Chrome" if browser == "chromium" else "Firefox"
    options = getattr(webdriver, f"{kind}Options")()
    options.binary_location = program
    options.add_argument("--headless")
    if browser == "chromium":
        options.add_argument("--disable-background-networking")
        options.add_argument("--disable-component-update")
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            options.add_argument("--no-sandbox")
    with getattr(webdriver, kind)(options, getattr(webdriver, f"{kind}Service")(driver)) as session:
        session.set_window_size(1440, 1400)
        yield Tab(session)


@contextmanager
def jupyterlab(folder, *sources):
    """The address of a notebook with these code cells."""
    pytest.importorskip("jupyterlab")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "test.ipynb")
    token, home, tests = secrets.token_hex(), folder / "jupyter", Path(__file__).parent
    env = {f"JUPYTER_{kind}_DIR": str(home) for kind in ("CONFIG", "DATA", "RUNTIME")}
    env |= {"JUPYTER_TOKEN": token, "PYTHONPATH": f"{tests}{os.pathsep}{tests.parent}"}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    offline = [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options, *offline]
    with subprocess.Popen(command, cwd=folder, env=os.environ | env) as server:
        try:
            info, deadline = home / f"jpserver-{server.pid}.json", time.monotonic() + 120
            while not (info.exists() and info.read_text()):
                assert server.poll() is None and time.monotonic() < deadline, "No JupyterLab."
                time.sleep(0.2)
            port = json.loads(info.read_text())["port"]
            yield f"http://127.0.0.1:{port}/lab/tree/test.ipynb?token={token}"
        finally:
            server.terminate()
