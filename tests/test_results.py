"""Statistics, figures and displays."""

import csv
import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import plotly.io
import pytest
from examples import every_result
from scipy import stats

import pdsf_lens as pdsf
from pdsf_lens.plots.style import BIN_COLOURS

MARKUP = '<script>alert(1)</script><a href="https://example.com">x</a>'


def divergence(firsts, observed, steps=8):
    """A result from first divergences by condition, where None means unchanged."""
    rows = [
        (prompt, name, 0, 42, first, observed[prompt] if first is None else first + 1, 0.5)
        for name, column in firsts.items()
        for prompt, first in enumerate(column)
    ]
    names = ["prompt", "condition", "layer", "seed", "first_divergence", "steps_observed", "push"]
    frame = pd.DataFrame(rows, columns=names).astype({"first_divergence": "Int64"})
    return pdsf.Divergence(frame, {"max_new_tokens": steps}, [], None)


def test_survival_counts_all_outputs_and_the_papers_figures_drop_the_unchanged():
    result = divergence({"a": [0, 0, 2, None, 5, None, None, 3]}, [8, 8, 8, 3, 8, 8, 5, 8])
    expected = stats.ecdf([0, 0, 2, 5, 3, 99, 99, 99]).sf.evaluate(np.arange(8))
    curve, (summary,) = result.survival(), result.summary().itertuples()
    np.testing.assert_allclose(curve["value"], expected)
    assert (curve["low"] < curve["value"]).all() and (curve["value"] < curve["high"]).all()
    assert (summary.immediate, summary.paper_immediate, summary.paper_mean) == (0.25, 0.4, 2)
    assert summary.steps_unchanged == (0 + 0 + 2 + 3 + 5 + 8 + 5 + 3) / 8
    wilson = stats.binomtest(2, 8).proportion_ci(method="wilson")
    assert (summary.immediate_low, summary.immediate_high) == pytest.approx(wilson)


def test_comparisons_are_paired():
    first = [0, 1, 2, 3, 4, 5, 6] * 2
    result = divergence({"a": first, "b": [f + 1 for f in first]}, [8] * 14)
    (gap,) = result.compare("a", "b").itertuples()
    assert (gap.steps_unchanged_low, gap.steps_unchanged_high) == pytest.approx((-1, -1))
    assert gap.immediate == pytest.approx(1 / 7)
    assert gap.p_value == pytest.approx(stats.binomtest(0, 14).pvalue)


def test_two_runs_are_compared_condition_by_condition():
    first = [0, 1, 2, 3, 4, 5, 6] * 2
    later = [f + (f > 0) for f in first]
    own, other = divergence({"a": first, "b": first}, [8] * 14), divergence({"b": later}, [8] * 14)
    (gap,) = own.compare(other).itertuples()
    assert (gap.condition, gap.steps_unchanged) == ("b", pytest.approx(-6 / 7))
    assert gap.p_value == pytest.approx(stats.binomtest(0, 12).pvalue)


def test_the_kind_of_change_is_compared_between_depths_prompt_by_prompt():
    kinds = {
        0: ["Failure"] * 9 + ["Variant"] * 3,
        2: ["Failure"] * 2 + ["Variant"] * 9 + ["Failure"],
    }
    rows = [
        (p, "D", layer, 0.1, kind, p == 0) for layer in kinds for p, kind in enumerate(kinds[layer])
    ]
    frame = pd.DataFrame(
        rows, columns=["prompt", "condition", "layer", "push", "outcome", "flagged"]
    )
    outcomes = pdsf.Outcomes(frame, {"n_layers": 4, "labels": "judge"})
    assert outcomes.summary()["Failure"].tolist() == [8 / 11, 2 / 11]
    (gap,) = outcomes.compare("Failure", 0, -2).itertuples()
    assert (gap.value, gap.p_value) == pytest.approx((6 / 11, stats.binomtest(7, 8).pvalue))


def test_outcome_shares_leave_out_degenerate_baselines(lens, prompts):
    run = lens.generate(prompts[:3], {"x": pdsf.Rotate("D")}, max_new_tokens=2)
    sound, loop = "The ferry left at dawn and nobody waved from the pier.", "no " * 30
    run = replace(
        run, frame=run.frame.assign(baseline=[sound, sound, loop], output=[sound, loop, ""])
    )
    (row,) = run.outcomes().summary().to_dict("records")
    assert (row["flagged"], row["Equivalent"], row["Failure"]) == (1, 0.5, 0.5)
    assert run.outcomes(judge=lambda a, b: "Variant").summary()["Variant"].item() == 0.5


def test_the_display_marks_the_first_changed_token(lens, prompts):
    run = lens.generate(prompts, {"x": pdsf.Dose(pdsf.Rotate("D"), 0.1)}, max_new_tokens=8)
    checked = 0
    for row in run.frame.dropna().itertuples():
        token = lens.model.to_string(run.tokens["x"][row.prompt][row.first_divergence])
        if token.isascii() and token.isprintable() and "<" not in token:
            same = run.tokens["baseline"][row.prompt][: row.first_divergence]
            start, end = run.marks["x"][row.prompt]
            assert row.output[start:end] == token
            assert re.sub("⟨.*?⟩", "\ufffd", row.output[:start]) == lens.model.to_string(same)
            checked += 1
    assert checked > 3
    assert run._repr_html_().count("<mark>") == run.frame["first_divergence"].count()


@pytest.fixture(scope="module")
def marked_up(model):
    """Results in which every prompt, group, condition and output is markup."""
    prompts = pdsf.PromptSet([f"{MARKUP} {i}" for i in range(40)], [MARKUP, "b"] * 20)
    results = every_result(pdsf.fit(model, prompts), {MARKUP: pdsf.Rotate("D")})
    run = results["generation"]
    texts = {name: [MARKUP] * 4 for name in run.texts}
    results["generation"] = replace(run, texts=texts, frame=run.frame.assign(output=MARKUP))
    for name in ("trace", "readout"):
        results[name] = replace(results[name], frame=results[name].frame.assign(token=MARKUP))
    return results


def figures(result):
    names = [name for name in dir(result) if name.startswith("plot")]
    skipped = set() if "dose" in result.frame else {"plot_dose"}
    skipped |= {"plot_recovery"} if "position" in result.frame else set()
    return [getattr(result, name)() for name in names if name not in skipped]


def test_text_stays_text_in_every_display_and_figure(marked_up):
    for name, result in marked_up.items():
        drawn = [json.dumps(json.loads(figure.to_json())) for figure in figures(result)]
        for shown in (result._repr_html_(), *drawn):
            assert "<script" not in shown and "<a " not in shown, name
    assert marked_up["generation"]._repr_html_().count("&lt;script&gt;") > 8
    assert "&lt;script&gt;" in marked_up["projection"].plot().data[0].hovertext[0]


def test_every_figure_has_data_and_titled_axes_and_changes_no_setting(marked_up):
    before = plotly.io.templates.default, plotly.io.renderers.default
    for name, result in marked_up.items():
        assert result.reading in repr(result)
        for figure in figures(result):
            assert figure.data and figure.layout.title.text, name
            assert any(axis.title.text for axis in figure.select_xaxes()), name
            assert figure.layout.yaxis.title.text, name
    assert (plotly.io.templates.default, plotly.io.renderers.default) == before


def test_a_figure_draws_the_frames_numbers_in_the_bins_colour(marked_up):
    result = marked_up["discrimination"]
    traces = [trace for trace in result.plot().data if str(trace.name).startswith("observed")]
    for bin, trace in zip("DSF", traces, strict=True):
        rows = result.frame.query("bin == @bin and variant == 'observed'")
        assert (list(trace.y), trace.line.color) == (rows["value"].tolist(), BIN_COLOURS[bin])


def test_exported_text_stays_text_in_a_spreadsheet(marked_up, tmp_path):
    risky = ["=1+1", " +SUM(A1)", "-2", "@cmd", "007", "TRUE", "March 5", "\tx", "'quoted"]
    risky += [
        "1e5",
        "12%",
        "$5",
        "(3)",
        "5 pm",
        "SEPT2",
        "2024-01-02T10:00",
        "2024年1月2日",
        "#N/A",
    ]
    safe = ["Plain, with; marks", "日本語\nnext line", "True enough", "3 bears"]
    safe += ["distilgpt2", "gpt2", "01-ai/Yi-6B", "./phi3", "olmo-2"]
    frame = pd.DataFrame({"output": risky + safe, "push": -0.5})
    path = replace(marked_up["outcomes"], frame=frame).to_csv(tmp_path / "out.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["output"] for row in rows] == [f"'{text}" for text in risky] + safe
    assert rows[0]["push"] == "-0.5"


def test_figures_take_depths_and_draw_a_single_window(model, prompts):
    few = pdsf.fit(model, prompts[:12])
    figure = few.discrimination_spectrum().plot(layer=-1)
    assert (figure.layout.sliders[0].active, figure.layout.yaxis.type) == (3, None)
    assert few.projection().plot(layer=0.5).layout.sliders[0].active == 1
