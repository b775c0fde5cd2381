"""Each measure against an independent implementation."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import textbook
import tiny
import torch
from pytest import approx
from scipy.linalg import subspace_angles
from synthetic import clusters, lens_of, row

import pdsf_lens as pdsf
from pdsf_lens.explorer.parts_table import parts_of
from pdsf_lens.measures import definition
from pdsf_lens.measures.dimension import corrected_ratio

RATIO = "participation ratio"
GROUPED = ["discrimination", "discrimination_spectrum"]
MEASURES = [*GROUPED, "energy", "dimension", "angle", "shell", "complexity", "drift"]
MEASURES += ["concentration", "anchor_share", "spectrum"]


@pytest.fixture(scope="module", params=[60, 140], ids=["n > d", "n < d"])
def case(request):
    data = clusters(3, layers=2, d=request.param)
    left, bases = textbook.cut(data["states"][1], data["directions"])
    rows = {"D": left["D"] @ bases["D"], "S": left["S"] @ bases["S"], "F": left["F-topK"]}
    return lens_of(data), data | {"H": data["states"][1], "left": left, "bases": bases, "cut": rows}


def test_dimension(case):
    lens, data = case
    result = lens.dimension(layers=1)
    for bin, rows in zip("DSF", data["left"].values(), strict=True):
        shares = textbook.axes(rows)[1] / textbook.axes(rows)[1].sum()
        means = pd.DataFrame(rows).groupby(data["groups"]).transform("mean").to_numpy()
        expected = {
            ("observed", RATIO): textbook.ratio(rows),
            ("observed", f"{RATIO} inside the bin"): textbook.ratio(data["cut"][bin]),
            ("observed", "stable rank"): 1 / shares[0],
            ("observed", "entropy rank"): np.exp(-(shares * np.log(shares + 1e-300)).sum()),
            ("observed", "95% rank"): np.searchsorted(shares.cumsum(), 0.95) + 1,
            ("within groups", RATIO): textbook.ratio(rows - means),
            ("between groups", RATIO): textbook.ratio(means),
        }
        for (variant, estimator), value in expected.items():
            found = row(result, bin=bin, variant=variant, estimator=estimator)
            assert found.value == approx(value, rel=1e-4), (bin, variant, estimator)


def test_the_corrected_ratio_is_the_average_over_four_distinct_prompts():
    rows = np.random.default_rng(0).standard_normal((7, 4)) * [3, 2, 1, 1] + 5
    pairs = [(rows[i] - rows[j], rows[k] - rows[m]) for i, j, k, m in permutations(range(7), 4)]
    expected = sum((a @ a) * (b @ b) for a, b in pairs) / sum((a @ b) ** 2 for a, b in pairs)
    assert corrected_ratio(torch.tensor(rows)[None]).item() == approx(expected)


def test_angle(case):
    lens, data = case
    h, u = data["H"], data["directions"]
    along = (h * u).sum(1, keepdims=True) * u
    rank = round(textbook.ratio(along))
    pooled, main = (textbook.axes(rows)[0][:, :rank] for rows in (along, h))
    result = lens.angle(layers=1)
    expected = np.degrees(subspace_angles(pooled, main)).mean()
    assert row(result, estimator="pooled").value == approx(expected, abs=1e-3)
    each = np.degrees([subspace_angles(anchor[:, None], main) for anchor in u]).mean()
    assert row(result, estimator="per prompt").value == approx(each, abs=1e-3)


def test_shell(case):
    lens, data = case
    norms, result = np.linalg.norm(data["H"], axis=1), lens.shell(layers=1)
    cv = norms.std() / norms.mean()
    assert row(result, estimator="coefficient of variation").value == approx(cv, rel=1e-4)
    assert row(result, estimator="implied dimension").value == approx(1 / 2 / cv**2, rel=1e-4)
    radial = norms.var() / data["H"].var(axis=0).sum()
    assert row(result, estimator="radial share").value == approx(radial, rel=1e-4)
    reference = row(result, estimator="implied dimension", variant="isotropic")
    assert reference.value == approx(data["H"].shape[1])


def test_complexity(case):
    lens, data = case
    result, z = lens.complexity(layers=1), data["cut"]["F"]
    for bin, rows in (data["cut"] | {"F": z @ textbook.axes(z)[0][:, :50]}).items():
        assert row(result, bin=bin).value == approx(textbook.folding(rows), abs=1e-4)
    d, s = lens.ranks.loc[1, ["D", "S"]]
    plain = data["H"] @ textbook.axes(data["H"])[0]
    expected = textbook.folding(plain[:, d : d + s])
    assert row(result, bin="S", variant="no anchor").value == approx(expected, abs=1e-4)
    expected = textbook.folding(data["cut"]["F"] @ textbook.axes(z)[0][:, : min(d, s)])
    assert row(result, bin="F", variant="equal rank").value == approx(expected, abs=1e-4)


def test_discrimination(case):
    lens, data = case
    result = lens.discrimination(layers=1)
    for bin, rows in data["cut"].items():
        expected = textbook.discrimination(rows, data["groups"])
        assert row(result, bin=bin).value == approx(expected, abs=1e-4)
    window = data["left"]["D"] @ textbook.axes(data["left"]["D"])[0][:, 8:16]
    found = row(lens.discrimination_spectrum(layers=1), axis=8)
    assert found.value == approx(textbook.discrimination(window, data["groups"]), abs=1e-4)


def test_drift_anchor_share_concentration_and_spectrum(case):
    lens, data = case
    below = textbook.cut(data["states"][0], data["directions"])[1]["D"]
    expected = np.degrees(subspace_angles(below, data["bases"]["D"])).mean()
    assert row(lens.drift(), bin="D").value == approx(expected, abs=1e-3)
    d = pd.DataFrame(data["cut"]["D"])
    expected = d.groupby(data["tokens"]).transform("mean").var().sum() / d.var().sum()
    assert row(lens.anchor_share(layers=1), bin="D").value == approx(expected, rel=1e-4)
    energy = lens.decompose().S[1].square().sum(0).numpy()
    expected = energy[np.argsort((data["H"] ** 2).sum(0))[-5:]].sum() / energy.sum()
    assert row(lens.concentration(layers=1), bin="S").value == approx(expected, rel=1e-4)
    variances = textbook.axes(data["left"]["D"])[1]
    first_of_s = row(lens.spectrum(layers=1), axis=below.shape[1])
    assert first_of_s.value == approx(variances[below.shape[1]] / variances.sum(), rel=1e-4)
    assert first_of_s.bin == "S"


def test_factor_effects_find_the_planted_factor_only():
    data, levels = clusters(0), np.arange(80)
    factors = {"loud": levels % 2, "idle": levels // 2 % 2}
    data["states"] *= 1 + factors["loud"][:, None]
    prompts = pdsf.PromptSet([str(i) for i in levels], factors=factors)
    result = lens_of(data, prompts=prompts).factor_effects()
    left, bases = textbook.cut(data["states"][0], data["directions"])
    reach = (((left["D"] - left["D"].mean(0)) @ bases["D"]) ** 2).sum(1)
    expected = textbook.cohens_d(reach[1::2], reach[::2])
    assert row(result, estimator="loud").value == approx(expected, rel=1e-4)
    assert expected > row(result, estimator="loud", variant="null").high
    null = row(result, estimator="idle", variant="null")
    assert null.low < row(result, estimator="idle").value < null.high


@pytest.mark.parametrize("name", MEASURES)
def test_a_layers_values_depend_on_the_seed_and_not_on_the_other_layers(name):
    data = clusters(0, layers=3, size=5, d=48)
    data["states"][0, :, 4:] *= 0.05  # narrower bins, so that padding differs
    data["states"][1, :, 8:] *= 0.2
    measure = getattr(lens_of(data), name)
    together = measure().frame.query("layer == 1").reset_index(drop=True)
    pd.testing.assert_frame_equal(measure(layers=1).frame, together, atol=1e-4, rtol=1e-4)
    assert not measure(layers=1, seed=1).frame.equals(together)
    assert set(measure(controls=False).frame["variant"]) == {"observed"}


def test_groups_may_be_of_unequal_size_or_of_one_prompt():
    data = clusters(0)
    data["groups"] = np.array([0] * 40 + [1] * 30 + [2] * 7 + [3, 4, 5])
    result = lens_of(data).discrimination()
    left, bases = textbook.cut(data["states"][0], data["directions"])
    expected = textbook.discrimination(left["D"] @ bases["D"], data["groups"])
    assert row(result, bin="D").value == approx(expected, abs=1e-4)
    assert result.frame["value"].notna().all()


@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize(
    ("groups", "message"),
    [(None, "have none"), ([0] * 80, "at least two groups"), (range(80), "two prompts")],
)
def test_measures_that_need_groups_say_so(name, groups, message):
    with pytest.raises(ValueError, match=message):
        getattr(lens_of(clusters(0) | {"groups": groups}), name)()


def test_many_prompts_are_subsampled_for_pairwise_measures_with_a_note(monkeypatch):
    monkeypatch.setattr(definition, "MAX_PAIRWISE", 50)
    lens = lens_of(clusters(0))
    assert "random 50 of the 80 prompts" in lens.complexity(controls=False)._repr_html_()
    assert "random 50" in repr(lens.compare_anchors("predicted"))
    assert lens.energy(controls=False).note == ""


def test_other_anchors_need_no_new_capture(lens, prompts):
    without_model = pdsf.fit(lens.residuals)
    frame = without_model.compare_anchors(measures="energy", layers=2).frame
    for anchor in ("runner-up", "least likely", "random", "none"):
        fresh = pdsf.fit(lens.model, prompts, anchor=anchor).energy(2, controls=False).frame
        found = frame.query("anchor == @anchor and measure == 'energy'")
        np.testing.assert_allclose(found["value"], fresh["value"], atol=1e-5)
    turned = frame.query("measure == 'basis angle'").groupby("anchor")["value"].max()
    assert turned["predicted"] < 0.1 < turned["none"]


def test_anchors_are_the_ranked_or_given_tokens(lens, prompts):
    order = lens.model(**lens.inputs(prompts))[:, -1].argsort(descending=True)
    for anchor, place in (("predicted", 0), ("runner-up", 1), ("least likely", -1)):
        assert lens.with_anchor(anchor).residuals.tokens.tolist() == order[:, place].tolist()
    given = lens.with_anchor(order[:, 1])
    expected = lens.with_anchor("runner-up").decompose(prompts[5:7]).D
    torch.testing.assert_close(given.decompose(prompts[5:7]).D, expected)
    with pytest.raises(ValueError, match="no single one for 'New'"):
        given.decompose("New")
    the = lens.with_anchor([" the"])
    assert the.decompose("New").P.any()
    assert set(the.residuals.tokens.tolist()) == {lens.model.to_single_token(" the")}


def test_held_out_f_is_measured_when_half_the_prompts_fill_only_d_and_s():
    result = lens_of(clusters(0, size=6), ranks={"D": 12, "S": 16}).discrimination()
    assert row(result, bin="F", variant="held-out").value > 0
    pairs = lens_of(clusters(0, groups=30, size=2)).discrimination()
    assert pairs.note == "The prompts or groups are too few for: held-out."


def test_each_set_of_given_tokens_is_compared_under_its_own_name(lens):
    summary = lens.compare_anchors([5, [7]], measures="energy", layers=0).summary()
    assert list(summary.columns) == ["tokens [5]", "tokens [7]"]


def test_shares_add_up_and_their_intervals_stay_between_zero_and_one():
    data = clusters(0)
    data["states"] += 30 * np.random.default_rng(5).standard_normal(96)
    frame = lens_of(data).energy().frame
    assert frame.groupby("variant")["value"].sum().tolist() == approx([1, 1, 1])
    assert frame["low"].min() >= 0 and frame["high"].max() <= 1


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("method", ["exact", "paper"])
def test_chance_is_a_bins_rank_over_the_width_wherever_it_is_shown(family, method, prompts):
    lens = pdsf.fit(tiny.bridge(family), prompts, method=method, layers=1)
    parts = lens.split(torch.eye(tiny.WIDTH), 1, int(lens.residuals.tokens[0]))
    ranks = [int(torch.linalg.matrix_rank(parts[bin], atol=1e-4)) for bin in "PDSF"]
    expected = pytest.approx(np.array(ranks) / int(torch.linalg.matrix_rank(parts.state)))
    assert lens.energy().frame.query("variant == 'null'")["value"].to_numpy() == expected
    assert lens.trace("Hello").frame.query("position == 0")["chance"].to_numpy() == expected
    assert parts_of(lens, "Hello", 1)["chance"][:4].to_numpy() == expected
