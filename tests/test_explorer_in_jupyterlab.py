"""The explorer, used by hand in JupyterLab in Chromium and Firefox."""

import browsers
import pytest

import pdsf_lens as pdsf

pytestmark = pytest.mark.real
Keys = pytest.importorskip("selenium.webdriver").Keys

MARKUP = '<b id="typed">bold</b> $x^2$ 首都'
CURRENT, STATUS = ".pdsf-results:not(.pdsf-stale)", ".pdsf-panel [role=status]"
# The kernel waits while a file named "hold" exists: in each run, and in the second cell.
OPEN = """import os, time, tiny, pdsf_lens as pdsf
def wait():
    while os.path.exists("hold"): time.sleep(0.05)
lens = pdsf.fit(tiny.bridge(), pdsf.prompts.narrative()[:48])
explorer = lens.explore("Once upon a time", max_new_tokens=6)
explorer._panel.observe(lambda change: change.new["doing"] and wait(), "shown")
explorer"""
BUSY, FROM_PYTHON = 'print("busy", flush=True); wait()', 'explorer.bin.value = "F"'
WATCH = """const results = document.querySelector(".pdsf-results");
window.drawn = [];
new MutationObserver(() => drawn.push(results.querySelector("b").textContent))
  .observe(results, {childList: true});"""


@pytest.fixture(params=browsers.DRIVERS)
def tab(request, tmp_path):
    with (
        browsers.opened(request.param) as tab,
        browsers.jupyterlab(tmp_path, OPEN, BUSY, FROM_PYTHON) as address,
    ):
        tab.driver.get(address)
        tab.see(".jp-StatusBar-Widget", "Idle")
        tab.run_cell(0)
        tab.see(CURRENT, "rotate D at layer 1, seed 42.")
        yield tab


def control(tab, label):
    holder = f"//*[contains(@class, 'pdsf-explorer')]//label[text()='{label}']/.."
    kinds = "[self::input or self::select or self::textarea or @role='slider']"
    return tab.driver.find_element("xpath", f"{holder}//*{kinds}")


def choose(tab, label, option):
    control(tab, label).find_element("xpath", f"option[text()='{option}']").click()


def dimmed(tab):
    return float(tab.find(".pdsf-results").value_of_css_property("opacity")) < 0.5


def test_a_result_looks_current_only_when_it_is(tab, tmp_path, lens):
    hold = tmp_path / "hold"
    tab.driver.execute_script(WATCH)
    assert not dimmed(tab)

    # While another cell runs, the kernel can tell the page nothing.
    hold.touch()
    tab.run_cell(1)
    tab.see(".jp-OutputArea-output pre", "busy")
    control(tab, "layer").send_keys(Keys.RIGHT)
    tab.see(STATUS, "Out of date. Waiting for the kernel")
    assert dimmed(tab)
    control(tab, "layer").send_keys(Keys.LEFT)
    tab.see(CURRENT, "at layer 1")
    control(tab, "layer").send_keys(Keys.LEFT)
    choose(tab, "bin", "S")
    hold.unlink()
    tab.see(CURRENT, "rotate S at layer 0, seed 42.")

    # The user leaves these settings while they are being run.
    hold.touch()
    choose(tab, "edit", "mix")
    tab.see(STATUS, "Generating…")
    assert dimmed(tab)
    choose(tab, "edit", "flip")
    control(tab, "strength").send_keys(Keys.END)
    control(tab, "seed").send_keys(Keys.END, "0")
    hold.unlink()
    tab.see(CURRENT, "flip S × 2 at layer 0, seed 420.")
    drawn = tab.driver.execute_script("return drawn")
    assert drawn == ["rotate S at layer 0, seed 42.", "flip S × 2 at layer 0, seed 420."]

    # A new prompt waits for Shift+Enter, which adds no line and does not run the cell.
    control(tab, "prompt").send_keys(MARKUP)
    tab.see(STATUS, "Press Shift+Enter or Run")
    assert dimmed(tab)
    control(tab, "prompt").send_keys(Keys.SHIFT, Keys.ENTER)
    prompt = control(tab, "prompt").get_property("value")
    tab.see(f"{CURRENT} summary", prompt)
    assert MARKUP in prompt and "\n" not in prompt
    assert not tab.texts("#typed, .pdsf-explorer mjx-container")
    edit = pdsf.Matched(pdsf.Rotate("random"), to=pdsf.Scale("S", -3))
    expected = lens.generate(prompt, {"x": edit}, layer=0, seed=420, max_new_tokens=6).texts["x"][0]
    assert expected.strip().splitlines()[0] in tab.texts(".pdsf-card-3 .pdsf-text")[0]

    # A run that is stopped says so, and Run starts it again.
    hold.touch()
    choose(tab, "bin", "F-dynamic")
    tab.see(STATUS, "Fitting F-dynamic at layer 0")
    tab.find("[data-command='notebook:interrupt-kernel']").click()
    tab.see(f"{CURRENT} [role=alert]", "was stopped")
    hold.unlink()
    tab.find(".pdsf-run").click()
    tab.see(CURRENT, "flip F-dynamic × 2 at layer 0")

    tab.run_cell(2)
    tab.see(CURRENT, "flip F × 2 at layer 0")
    assert not dimmed(tab)
