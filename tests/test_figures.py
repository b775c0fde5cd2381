"""The first picture, and figures in a browser and on paper."""

import re

import pytest
import torch
from browsing import QUIET, chromium, chromium_path
from plotly.colors import hex_to_rgb, unlabel_rgb

import pdsf_lens as pdsf
from pdsf_lens.measures.picture import picture
from pdsf_lens.plots import for_paper
from pdsf_lens.plots.style import BIN_COLOURS, CONTROL, INK, OTHER_COLOURS, plain

PRICES, JAPANESE = "$5 to $9", "日本の首都は東京で、とても大きな町です。" * 6


def legend(figure):
    return {trace.name: trace.line.color for trace in figure.data if trace.showlegend}


def test_the_picture_draws_the_prompts_parts_and_the_lenss_cuts(lens):
    figure, parts = lens.plot("Once upon a", layer=2), lens.decompose("Once upon a", layers=2)
    left = {bar.name: bar.x[0] for bar in figure.data if bar.name and bar.xaxis != "x2"}
    shares = {bin: float(parts[bin].norm() / parts.state.norm()) ** 2 for bin in "PDSF"}
    assert left == pytest.approx(shares, abs=1e-5)
    right = {bar.name: len(bar.x) for bar in figure.data if bar.xaxis == "x2"}
    assert [right["D"], right["S"]] == lens.ranks.loc[2, ["D", "S"]].tolist()
    token = lens.model.to_string(lens.model(**lens.inputs("Once upon a"))[0, -1].argmax())
    words = " ".join(note.text for note in figure.layout.annotations)
    assert "“Once upon a”" in words and (plain(token) in words or "�" in token)


def test_the_picture_counts_the_commonest_anchors(lens):
    counts = lens.residuals.tokens.unique(return_counts=True)[1].sort(descending=True).values
    assert picture(lens._live, None, 1).anchors["rows"].tolist() == counts[:5].tolist()


def test_the_picture_needs_no_model_no_text_and_no_anchor(lens, model, prompts):
    own = pdsf.Residuals(torch.randn(40, 64), directions=torch.randn(40, 64))
    for words, each in {
        "predicted token, no. ": pdsf.fit(lens.residuals),
        "along its anchor": pdsf.fit(own),
        "there is no anchor": lens.with_anchor("none"),
        "at position": pdsf.fit(model, prompts[:8], positions="all"),
    }.items():
        notes = each.plot(layer=-1).layout.annotations
        assert words in " ".join(note.text for note in notes).replace("<br>", " ")


def test_parts_show_their_shares_by_layer(lens):
    parts = lens.decompose(layers=[1, 3])
    energy = lens.energy([1, 3], controls=False).frame.set_index(["bin", "layer"])["value"]
    drawn = next(t for t in parts.plot(bins="S").data if t.name == "observed: S")
    assert (list(drawn.x), list(drawn.y)) == ([1, 3], pytest.approx(energy["S"].tolist(), 1e-4))
    assert f"{energy['D', 3]:.3g}" in parts._repr_html_()
    one = lens.split(lens.residuals.states[3], 3, lens.residuals.tokens)
    assert one.summary()[3].tolist() == pytest.approx(parts.summary()[3].tolist(), 1e-4)


def test_a_legend_has_every_panels_colour(lens, prompts):
    anchors = lens.compare_anchors(["predicted", "none"], measures="energy", layers=[1, 2])
    tracking = lens.track(prompts[:4], max_new_tokens=4)
    for result in (lens.energy([1, 2]), anchors, tracking):
        colours = legend(result.plot(bins=["D", "S"])).values()
        assert [bin for bin in "PDSF" if BIN_COLOURS[bin] in colours] == ["D", "S"]


def test_bins_keep_a_measures_axis_and_an_unknown_one_is_refused(lens):
    alike = lens.compare(lens.with_anchor("none"), 1, controls=False)
    assert alike.plot(estimator="CKA", bins="D").layout.yaxis.title.text == "CKA"
    with pytest.raises(pdsf.Refusal, match="no bin 'Q'"):
        alike.plot(bins="Q")


def test_one_layer_is_drawn_with_no_slider_and_named(lens):
    for result in (lens.spectrum(controls=False), lens.projection()):
        alone, sliding = result.plot(layer=1, slider=False), result.plot(layer=1)
        assert not alone.layout.sliders and alone.layout.title.text.endswith("at layer 1")
        step = sliding.layout.sliders[0].steps[1].args[0]
        assert [y for y in step["y"] if y] == [list(trace.y) for trace in alone.data]


@pytest.mark.parametrize("value", ["immediate", "steps_unchanged"])
def test_both_scales_of_the_depth_map_darken_upwards(lens, prompts, value):
    run = lens.divergence(prompts[:4], pdsf.Rotate("D"), layers=[0, 1], max_new_tokens=2, seeds=1)
    for heat in run.plot(value=value).data:
        ends = heat.colorscale[0][1], heat.colorscale[-1][1]
        low, high = (sum(hex_to_rgb(c) if c[0] == "#" else unlabel_rgb(c)) for c in ends)
        assert low > high and not heat.reversescale


def test_text_and_lines_stand_out_on_a_light_page_and_a_dark_one(lens):
    def luminance(colour):  # WCAG 2, for tones that are not nearly black
        red, green, blue = (((c / 255 + 0.055) / 1.055) ** 2.4 for c in hex_to_rgb(colour))
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    assert min(1.05 / luminance(INK), luminance(INK) / luminance("#111111")) > 4
    for colour in (*BIN_COLOURS.values(), *OTHER_COLOURS, CONTROL):
        assert luminance(colour) / luminance("#111111") > 3, colour
    assert lens.plot().layout.template.layout.paper_bgcolor == "rgba(0, 0, 0, 0)"


def test_dollar_signs_are_no_formula_and_wide_characters_count_twice():
    assert "$" not in plain(PRICES)
    lines = plain(JAPANESE, 40).split("<br>")
    assert ("".join(lines), max(map(len, lines))) == (JAPANESE, 20)


@pytest.mark.real
def test_in_a_browser_a_hidden_group_stays_hidden_and_hover_text_fits(model, tmp_path):
    prompts = pdsf.PromptSet([f"{JAPANESE[:45]}{i}" for i in range(40)], [PRICES, "b"] * 20)
    figure = pdsf.fit(model, prompts).projection().plot(layer=0)
    figure.write_html(tmp_path / "figure.html")
    with chromium(width=800) as tab:
        tab.goto((tmp_path / "figure.html").as_uri())
        tab.wait_for_selector(".point")
        assert tab.locator(".legendtext").all_text_contents() == [PRICES, "b"]
        tab.locator(".legendtoggle").first.click()
        tab.wait_for_function("document.querySelectorAll('.point').length == 60")
        rail = tab.locator(".slider-rail-touch-rect").bounding_box()
        tab.mouse.click(rail["x"] + rail["width"] - 5, rail["y"] + 8)
        tab.wait_for_selector("text=layer 3")
        drawn = "[...document.querySelector('.js-plotly-plot').data[1].x]"
        expected = figure.layout.sliders[0].steps[3].args[0]["x"][1]
        assert (tab.evaluate(drawn), tab.locator(".point").count()) == (list(expected), 60)
        tab.locator(".point").nth(30).hover(force=True)
        label = tab.locator(".hovertext").bounding_box()
        assert 0 <= label["x"] < label["x"] + label["width"] <= 800


def test_a_figure_for_a_paper_is_a_copy_at_its_printed_size(lens):
    figure = lens.spectrum(controls=False).plot()
    small = for_paper(figure, width=3, points=9).layout
    assert (small.width, small.font.size, small.sliders, small.title.text) == (288, 12, (), None)
    assert "<br>" in small.xaxis.title.text and figure.layout.sliders


@pytest.mark.real
def test_the_recipe_writes_a_pdf_and_an_svg_whose_labels_fit(lens, tmp_path, monkeypatch):
    kaleido = pytest.importorskip("kaleido")
    (quiet := tmp_path / "chrome").write_text(f'#!/bin/sh\nexec {chromium_path()} {QUIET[0]} "$@"')
    quiet.chmod(0o755)
    monkeypatch.setenv("BROWSER_PATH", str(quiet))
    figure = for_paper(lens.discrimination().plot(bins=["D", "F"]))
    for name in ("figure.pdf", "figure.svg"):
        kaleido.write_fig_sync(figure, tmp_path / name, kopts={"mathjax": False})
    box = re.search(rb"MediaBox \[0 0 ([\d.]+)", (tmp_path / "figure.pdf").read_bytes())
    assert float(box[1]) / 72 == pytest.approx(3.3, abs=0.03)
    with chromium() as tab:
        tab.goto((tmp_path / "figure.svg").as_uri())
        boxes = [text.bounding_box() for text in tab.locator("text:visible").all()]
    assert len(boxes) > 10
    for box in boxes:
        assert -1 <= box["x"] < box["x"] + box["width"] <= figure.layout.width + 1
        assert -1 <= box["y"] < box["y"] + box["height"] <= figure.layout.height + 1
