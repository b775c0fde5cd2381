"""The explorer: driven from Python on a tiny model, and by hand in JupyterLab in Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from html import escape
from pathlib import Path

import pandas as pd
import pytest

import pdsf_lens as pdsf
from pdsf_lens.decomposition.subspaces import BINS
from pdsf_lens.explorer import parts_table
from pdsf_lens.explorer.choices import CONTROL, EDITS

PROMPT, STEPS = "Once upon a time", 6
MARKUP = '<b id="typed">bold</b> $x^2$ {braces} & more'


@pytest.fixture
def explorer(lens):
    return lens.explore(PROMPT, max_new_tokens=STEPS)


def shown(explorer):
    return "".join(child.value for child in explorer.children[2:])


def edited(explorer):
    return list(explorer.run.tokens.values())[1]


def test_it_shows_what_generate_gives_for_the_same_choices(either):
    explorer = either.explore(PROMPT, max_new_tokens=STEPS)
    explorer.prompt.value, explorer.layer.value = "The door opened", 0
    explorer.bin.value, explorer.seed.value = "S", 7
    edit = pdsf.Rotate("S")
    edits = {"rotate S": edit, CONTROL: pdsf.Matched(pdsf.Rotate("random"), to=edit)}
    expected = either.generate("The door opened", edits, layer=0, seed=7, max_new_tokens=STEPS)
    assert explorer.run.tokens == expected.tokens
    assert expected.browse() in shown(explorer)
    assert "<mark>" in shown(explorer)


def test_strength_scales_the_push(lens, explorer):
    explorer.edit.value, explorer.strength.value = "remove", 0.25
    scaled = lens.generate(PROMPT, {"scaled": pdsf.Scale("D", 0.75)}, max_new_tokens=STEPS)
    pushes = explorer.run.pushes["remove D × 0.25"][0]
    assert pushes == pytest.approx(scaled.pushes["scaled"][0], rel=1e-3)


def test_strength_zero_changes_neither_the_edit_nor_its_control(explorer):
    explorer.strength.value = 0
    assert explorer.run.frame["first_divergence"].isna().all()
    assert "<mark>" not in shown(explorer)


@pytest.mark.parametrize("bin", ["D", "random"])
def test_the_control_pushes_as_hard_as_a_rotation_in_another_direction(explorer, bin):
    explorer.layer.value, explorer.bin.value = 0, bin
    pushes = explorer.run.pushes
    assert pushes[CONTROL][0][0] == pytest.approx(pushes[f"rotate {bin}"][0][0], rel=1e-3)
    assert explorer.run.tokens[CONTROL] != edited(explorer)


@pytest.mark.parametrize("edit", EDITS)
def test_every_edit_acts_on_every_bin_but_a_line_cannot_be_scrambled(model, prompts, edit):
    explorer = pdsf.fit(model, prompts, layers=1).explore(PROMPT, max_new_tokens=3)
    explorer.edit.value = edit
    for bin in BINS:
        explorer.bin.value = bin
        assert (explorer.error is not None) == (bin == "P" and edit in ("rotate", "mix"))
        if bin != "P":
            assert max(explorer.run.pushes[f"{edit} {bin}"][0]) > 1e-3


def test_the_parts_are_those_of_the_chosen_prompt_and_layer(model, lens, explorer):
    explorer.prompt.value, explorer.layer.value = "The door opened", 3
    split, table = lens.decompose("The door opened", layers=3), explorer.parts
    share = float(split.S.square().sum() / split.state.square().sum())
    assert table.loc["S", "share"] == pytest.approx(share, rel=1e-4)
    assert table.loc["S", "chance"] == pytest.approx(lens.ranks.loc[3, "S"] / model.cfg.d_model)
    assert table.loc["random", "chance"] == pytest.approx(12 / model.cfg.d_model)
    read = lens.readout("The door opened", layer=3, bins="S").frame
    assert table.loc["S", "promotes"] == read["token"].tolist()[: parts_table.PROMOTED]
    assert f"{share:.1%}" in shown(explorer) and "at layer 3" in shown(explorer)


@pytest.mark.parametrize(
    ("control", "bad", "message", "keeps_parts"),
    [
        ("prompt", " ", "Type a prompt", False),
        ("prompt", "word " * 400, "context", False),
        ("bin", "P", "cannot be rotated", True),
        ("seed", -1, "A seed", True),
    ],
    ids=["empty", "too long", "rotating P", "negative seed"],
)
def test_an_error_replaces_the_outputs_until_it_is_put_right(
    explorer, control, bad, message, keeps_parts
):
    control, before = getattr(explorer, control), shown(explorer)
    good, control.value = control.value, bad
    assert message in shown(explorer) and explorer.run is None
    assert "pdsf-outputs" not in shown(explorer)
    assert ("pdsf-parts" in shown(explorer)) == keeps_parts
    control.value = good
    assert explorer.error is None and shown(explorer) == before


def test_prompts_tokens_and_messages_stay_text(model, prompts, explorer):
    explorer.prompt.value = MARKUP
    assert "<b id=" not in shown(explorer) and "&lt;b id=" in shown(explorer)
    table = parts_table.table(explorer.parts.assign(promotes=pd.Series({"P": [MARKUP]}))[:1], 0)
    assert escape(MARKUP) in table
    given = pdsf.fit(model, prompts, anchor=list(range(5, 5 + len(prompts))), layers=1)
    refused = given.explore(MARKUP)
    assert MARKUP in refused.error and escape(MARKUP) in shown(refused)


def test_it_starts_on_the_first_prompt_at_the_fitted_layer_nearest_to_the_usual(model, prompts):
    explorer = pdsf.fit(model, prompts, layers=[2, 3], anchor="none").explore(max_new_tokens=2)
    assert (explorer.prompt.value, explorer.layer.value) == (prompts[0], 2)
    assert explorer.layer.options == (2, 3) and explorer.error is None


def test_progress_is_shown_on_the_button_and_not_printed(lens, explorer, monkeypatch, capsys):
    labels, generate, button = [], lens.generate, explorer.children[0].children[1]

    def slow(*args, **options):
        print("a progress bar")
        labels.append(button.description)
        return generate(*args, **options)

    monkeypatch.setattr(pdsf.Lens, "generate", staticmethod(slow))
    explorer.seed.value = 1
    assert labels == ["Running…"] and button.description == "Run"
    assert capsys.readouterr().out == ""


def test_a_lens_without_a_model_says_how_to_attach_one(lens):
    assert "Lens.load(path, model)" in pdsf.fit(lens.residuals).explore().error


def test_several_prompts_are_refused(lens, prompts):
    with pytest.raises(TypeError, match="one prompt"):
        lens.explore(prompts)


def test_without_ipywidgets_the_error_names_the_extra(lens, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(ImportError, match="`widgets` extra"):
        lens.explore()


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook that opens the explorer, in a JupyterLab of its own."""
    pytest.importorskip("jupyterlab")
    import nbformat

    source = (
        "import tiny, pdsf_lens as pdsf\n"
        f"pdsf.fit(tiny.bridge(), pdsf.prompts.narrative()[:48]).explore({PROMPT!r}, "
        f"max_new_tokens={STEPS})"
    )
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)], metadata=kernel)
    nbformat.write(notebook, tmp_path / "explore.ipynb")
    token, home = secrets.token_hex(), tmp_path / "jupyter"
    env = {f"JUPYTER_{kind}_DIR": str(home) for kind in ("CONFIG", "DATA", "RUNTIME")}
    env |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(Path(__file__).parent)}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    offline = [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options, *offline]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | env) as server:
        try:
            info, deadline = home / f"jpserver-{server.pid}.json", time.monotonic() + 120
            while not (info.exists() and info.read_text()):
                assert server.poll() is None and time.monotonic() < deadline, "No JupyterLab."
                time.sleep(0.2)
            port = json.loads(info.read_text())["port"]
            yield f"http://127.0.0.1:{port}/lab/tree/explore.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = driver.chromium.launch(executable_path=chromium, args=quiet)
        opened = browser.new_page(viewport={"width": 1600, "height": 1000})
        opened.set_default_timeout(180_000)
        yield opened
        browser.close()


@pytest.mark.real
def test_in_jupyterlab_every_control_updates_the_page(page, lab, lens):
    def see(selector, text):
        page.locator(selector, has_text=text).first.wait_for()

    page.goto(lab)
    see(".jp-StatusBar-Widget", "Idle")
    page.locator(".jp-CodeCell .cm-content").click()
    page.keyboard.press("Control+Enter")
    see(".pdsf-card", "rotate D")
    page.set_default_timeout(30_000)  # the kernel has started
    assert page.locator(".pdsf-card mark").first.is_visible()

    page.get_by_label("prompt", exact=True).fill(MARKUP)
    page.get_by_role("button", name="Run", exact=True).click()
    see(".pdsf-outputs summary", MARKUP)
    assert page.locator("#typed, .jupyter-widgets mjx-container").count() == 0

    page.get_by_label("bin", exact=True).select_option("P")
    see(".jupyter-widgets [role=alert]", "cannot be rotated")
    page.get_by_label("edit", exact=True).select_option("flip")
    see(".pdsf-card", "flip P")
    assert page.locator(".jupyter-widgets [role=alert]").count() == 0

    layer, strength = page.locator(".jupyter-widgets [role=slider]").all()
    layer.drag_to(page.get_by_text("layer", exact=True))
    see(".pdsf-parts", "at layer 0")
    strength.drag_to(page.get_by_label("bin", exact=True))
    see(".pdsf-card", "flip P × 0")
    strength.drag_to(page.get_by_label("seed"))
    see(".pdsf-card", "flip P × 2")
    page.get_by_label("seed").fill("7")
    page.get_by_label("seed").press("Enter")
    control = pdsf.Matched(pdsf.Rotate("random"), to=pdsf.Scale("P", -3))
    expected = lens.generate(MARKUP, {CONTROL: control}, layer=0, seed=7, max_new_tokens=STEPS)
    first_line = expected.texts[CONTROL][0].strip().splitlines()[0]
    see(".pdsf-card-3 .pdsf-text", first_line)
