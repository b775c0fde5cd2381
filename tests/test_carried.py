"""`lens.on`: the same bases on new states, with every measure read out of sample."""

import numpy as np
import pandas as pd
import pytest
import textbook
import tiny
import torch
from examples import MEASURES
from synthetic import row

import pdsf_lens as pdsf

STORIES = pdsf.prompts.narrative()


@pytest.fixture(scope="module")
def fitted(model):
    return pdsf.fit(model, STORIES[::2])


@pytest.fixture(scope="module")
def held_out(fitted):
    return fitted.on(STORIES[1::2])


@pytest.mark.parametrize("name", MEASURES)
def test_on_its_own_prompts_a_lens_observes_the_same(fitted, name):
    own, carried = (getattr(x, name)([1, 2]).frame for x in (fitted, fitted.on(STORIES[::2])))
    if name == "variance":  # a carried lens's rows are held out already
        own = own[own["variant"] != "held-out"].reset_index(drop=True)
    pd.testing.assert_frame_equal(
        own[["layer", "bin", "variant"]], carried[["layer", "bin", "variant"]]
    )
    observed = own["variant"] == "observed"
    np.testing.assert_allclose(
        own["value"][observed], carried["value"][observed], rtol=1e-3, atol=1e-6
    )


def test_measures_cut_new_states_with_the_old_bases(fitted, held_out):
    def rest(lens):
        h, u = lens.residuals.states[2].cpu().double(), lens.residuals.directions.cpu().double()
        return (h - (h * u).sum(1, keepdim=True) * u).numpy()

    x, groups = rest(held_out), held_out.residuals.groups
    d, s = (fitted.basis(bin, 2).cpu().double().numpy() for bin in "DS")
    y = x - x @ d @ d.T
    z = y - y @ s @ s.T
    ratio = {"estimator": "participation ratio"}
    for bin, left, inside in (("D", x, x @ d), ("S", y, y @ s), ("F", z, z)):
        found = row(held_out.dimension(2), bin=bin, **ratio).value
        assert found == pytest.approx(textbook.ratio(left), rel=1e-4)
        found = row(held_out.discrimination(2), bin=bin).value
        assert found == pytest.approx(textbook.discrimination(inside, groups), abs=1e-4)
    assert row(held_out.complexity(2), bin="S").value == pytest.approx(
        textbook.folding(y @ s), 1e-4
    )
    first = row(held_out.spectrum(2), axis=0).value
    assert first == pytest.approx((x @ d[:, 0]).var() / x.var(0).sum(), rel=1e-4)
    shares = [row(lens.energy(2), bin="D", variant="variance").value for lens in (fitted, held_out)]
    assert shares[1] < 0.8 * shares[0]


def test_edits_are_those_of_the_lens_that_the_bases_came_from(fitted, held_out):
    edits = {"mean": pdsf.Rotate("D", about="mean"), "S": pdsf.Rotate("S")}
    own, carried = (x.generate(STORIES[:4], edits, max_new_tokens=6) for x in (fitted, held_out))
    assert own.tokens == carried.tokens
    assert (carried.provenance["fitted_prompts"], carried.provenance["carried_to"]) == (
        48,
        "narrative",
    )


def test_other_anchors_are_fitted_on_the_first_prompts_too(fitted, held_out):
    for anchor in ("none", [","]):
        other = held_out.with_anchor(anchor)
        assert torch.equal(other.basis("D", 1), fitted.with_anchor(anchor).basis("D", 1))
        expected = fitted.with_anchor(anchor).on(STORIES[1::2]).decompose().D
        torch.testing.assert_close(other.decompose().D, expected)


def test_it_saves_whole_and_belongs_to_the_new_model(fitted, tmp_path):
    other = tiny.bridge(seed=1)
    carried = fitted.on(STORIES[:20], model=other)
    loaded = pdsf.Lens.load(path := carried.save(tmp_path / "lens"), other)
    pd.testing.assert_frame_equal(loaded.dimension().frame, carried.dimension().frame)
    assert loaded.provenance == carried.provenance
    with pytest.raises(pdsf.Refusal, match="is another model"):
        pdsf.Lens.load(path, fitted.model)


def test_what_cannot_be_carried_is_refused(fitted):
    for other in (tiny.bridge(num_hidden_layers=3), tiny.bridge("gpt2")):
        with pytest.raises(pdsf.Refusal, match="depth, width and kind of norm"):
            fitted.on(STORIES, model=other)
    with pytest.raises(pdsf.Refusal, match="at least 3 prompts"):
        fitted.on("Hello").energy()
