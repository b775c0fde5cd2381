"""The explorer, driven from Python on a tiny model."""

import sys
from html import escape

import pandas as pd
import pytest
import tiny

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
    return explorer._panel.shown["html"]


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
        ("prompt", "word " * 400, "The prompt has", False),
        ("bin", "P", "Set edit to flip", True),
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


def test_the_outputs_name_their_layer_seed_and_rank(lens, explorer):
    explorer.layer.value, explorer.seed.value, explorer.bin.value = 1, 7, "S"
    rank = lens.ranks.loc[1, "S"]
    assert f"rotate S at layer 1, seed 7.</b> S has rank {rank}." in shown(explorer)
    assert explorer.parts.loc["S", "rank"] == rank
    assert explorer.parts["rank"][:4].sum() == tiny.WIDTH


def test_it_says_when_f_dynamic_is_being_fitted_and_only_then(model, prompts):
    explorer, said = pdsf.fit(model, prompts[:24], layers=1).explore(max_new_tokens=2), []
    explorer._panel.observe(lambda change: said.append(change.new["doing"][:17]), "shown")
    explorer.bin.value = "F-static"
    explorer.bin.value = "F-dynamic"
    assert said == ["Fitting F-dynamic", "Generating…", "", "Generating…", ""]


def test_a_stopped_run_says_so_stops_the_cell_and_prints_nothing(explorer, monkeypatch, capsys):
    def interrupted(*args, **options):
        print("a progress bar")
        raise KeyboardInterrupt

    monkeypatch.setattr(pdsf.Lens, "generate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        explorer.seed.value = 1
    assert explorer.run is None and "was stopped" in explorer.error
    assert explorer.error in shown(explorer) and "pdsf-outputs" not in shown(explorer)
    assert capsys.readouterr().out == ""


def test_a_lens_without_a_model_says_how_to_attach_one(lens):
    assert "Lens.load(path, model)" in pdsf.fit(lens.residuals).explore().error


def test_several_prompts_are_refused(lens, prompts):
    with pytest.raises(TypeError, match="one prompt"):
        lens.explore(prompts)


def test_without_anywidget_the_error_names_the_extra(lens, monkeypatch):
    monkeypatch.setitem(sys.modules, "anywidget", None)
    with pytest.raises(ImportError, match="`widgets` extra"):
        lens.explore()
