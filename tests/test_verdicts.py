"""Verdicts: the rule, its calibration, the twin, and the controls that claims rest on."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import tiny
import torch
from scipy import stats
from sklearn.decomposition import PCA
from test_report import Page, only
from torch.testing import assert_close

import pdsf_lens as pdsf
from pdsf_lens import cli
from pdsf_lens.claims import CLAIMS, behaviour_trials
from pdsf_lens.claims.claim import Claim, Quantity
from pdsf_lens.claims.findings import TRIALS
from pdsf_lens.claims.judgement import judge
from pdsf_lens.claims.lenses import Lenses, ReportOptions, Task
from pdsf_lens.claims.trial import Trial, folds_of, interval
from pdsf_lens.models.twin import blueprint

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import calibration
import planted

JUDGED = only(*(experiment for experiment, _ in TRIALS.values()))
QUICK = {"seeds": 1, "tokens": 6, "depth_layers": 2, "skip": JUDGED}
LONG = Claim(
    lambda trial, key: trial[key, "x"], "Long", "", "", "", [], Quantity("x", ".1f"),
    bar=10, margin=2, controls={"other": "the other"},
)  # fmt: skip


def trial_of(observed, other, noise=1.0, count=96, layers=(0,)):
    rng = np.random.default_rng(0)
    columns = pd.MultiIndex.from_product([["observed", "other"], ["x"]])
    tables = {
        layer: pd.DataFrame(
            np.add([observed + layer, other], noise * (z - z.mean(0))), columns=columns
        )
        for layer in layers
        for z in [rng.normal(size=(count, 2))]
    }
    return Trial.of_prompts(tables, folds_of(count, None))


@pytest.mark.parametrize(
    ("observed", "other", "twin", "verdict", "explained_by"),
    [
        (20, 10, 10, "holds", ""),
        (20, 19, 10, "seen only", "the other"),
        (20, 10, 25, "seen only", "the untrained twin"),
        (5, 0, 0, "not seen", ""),
        (10.1, 0, 0, "inconclusive", ""),
        (10.1, 30, 0, "inconclusive", ""),
        (20, 17.9, 0, "inconclusive", ""),
    ],
)
def test_the_rule_gives_each_verdict(observed, other, twin, verdict, explained_by):
    found = judge(LONG, trial_of(observed, other), trial_of(twin, 0, noise=0.5))
    assert (found.verdict, found.explained_by) == (verdict, explained_by)
    assert (found.value, found.control_value) == pytest.approx((observed, max(other, twin)))


def test_the_number_of_prompts_that_is_said_to_decide_about_does():
    needed = int(judge(LONG, trial_of(10.02, 0), "None.").prompts_needed)
    found = [
        judge(LONG, trial_of(10.02, 0, count=n), "").verdict for n in (needed // 6, needed * 6)
    ]
    assert found == ["inconclusive", "holds"]


def test_a_claim_over_layers_says_where_it_holds():
    assert judge(LONG, trial_of(8, 0, layers=(0, 1, 5, 9)), "None.").holds_at == "5, 9"


def test_with_no_control_at_all_nothing_holds():
    found = judge(replace(LONG, controls={}), trial_of(20, 0), "It does not fit.")
    assert found.verdict == "inconclusive"
    assert "No control could be measured. No twin: It does not fit." in found.reason


def test_the_interval_of_a_mean_is_students_over_the_groups():
    values, groups = np.random.default_rng(0).normal(size=96), pdsf.prompts.narrative().groups
    trial = Trial.of_prompts({0: pd.DataFrame({("a", "x"): values})}, folds_of(96, groups))
    value, reach = (each.item() for each in interval(trial["a", "x"]))
    expected = stats.ttest_1samp(values.reshape(12, 8).mean(axis=1), 0).confidence_interval(0.9)
    assert (value - reach, value + reach) == pytest.approx(expected)


@pytest.mark.parametrize("name", planted.NAMES)
def test_a_planted_effect_holds_and_an_explained_one_does_not(name):
    seeds = range(2 if name in planted.STATES else 10)
    assert np.mean([planted.verdict(name, s).verdict == "holds" for s in range(5)]) >= 0.8
    false = [planted.verdict(name, s, explained=True).verdict for s in seeds]
    assert false.count("holds") <= len(seeds) // 10


@pytest.mark.parametrize("kind", calibration.FEATURES)
def test_nothing_holds_on_features_of_the_text_with_no_model(kind):
    lens, factual = (calibration.feature_lens(s, kind, 128, 0) for s in calibration.SETS[1:])
    found = {j.verdict for j in calibration.judged_alone(calibration.GEOMETRY, lens, factual, 0)}
    assert "seen only" in found
    assert "holds" not in found


def test_nothing_holds_of_shuffled_groups():
    for claim in calibration.ABOUT_GROUPS:
        rng = np.random.default_rng(0)
        states, anchors = planted.STATES[claim.name](rng, True)
        order, prompts = rng.permutation(96), pdsf.prompts.narrative()
        lens = planted.lens_on(states[order], anchors[order], prompts)
        (found,) = calibration.judged_alone([claim], lens, lens, 0)
        assert found.verdict in ("seen only", "not seen", "inconclusive")


@pytest.fixture(scope="module")
def untrained(model):
    return pdsf.verdicts(model, **QUICK)


def test_every_claim_is_tested_on_an_untrained_model_beside_its_twin_and_none_holds(untrained):
    assert untrained.frame["claim"].tolist() == [claim.name for claim in CLAIMS]
    assert not {"holds", "not tested"} & set(untrained.frame["verdict"])
    assert untrained.frame["twin_value"].notna().all()


def test_verdicts_save_and_make_the_page_again(untrained, tmp_path):
    loaded = pdsf.Result.load(untrained.save(tmp_path / "verdicts.pdsf"))
    pd.testing.assert_frame_equal(loaded.frame, untrained.frame)
    text = Page(loaded.to_html(tmp_path / "page.html").read_bytes()).text
    assert all(each in text for row in untrained.frame["control"] for each in row.split(". "))
    assert "Thin shell" in loaded._repr_html_()
    assert len(loaded.plot().data[0].y) == len(CLAIMS)


def test_a_model_in_memory_gets_what_the_command_gives(tmp_path):
    folder, skip = tiny.save_folder(tmp_path / "model", chat=True), only("shell", "direction")
    options = ["--prompts", "narrative", "--skip", ",".join(skip), "--seed", "5"]
    assert cli.main(["study", str(folder), *options, "-o", str(tmp_path)]) == 0
    found = pdsf.verdicts(pdsf.load(folder), skip=skip, seed=5)
    columns = ["claim", "verdict", "value", "low", "control_value", "twin_value"]
    tested = found.frame.dropna(subset="value").reset_index()[columns]
    pd.testing.assert_frame_equal(tested, pd.read_csv(tmp_path / "claims.csv")[columns], rtol=1e-3)
    assert found.provenance["request"] == "Continue this story:\n\n"


def test_only_the_bundled_stories_get_a_request_and_only_under_a_template(model):
    def request(model, prompts):
        return Lenses(model, Task(prompts, ReportOptions())).request

    chat, stories = tiny.bridge(chat=True), pdsf.prompts.narrative()[:9]
    assert request(chat, stories)
    assert request(model, stories) == request(chat, pdsf.prompts.factual()[:9]) == ""


@pytest.mark.parametrize("options", [{"seeds": 0}, {"skip": "nothing"}, {"behaviour": "none"}])
def test_bad_options_are_refused(model, options):
    with pytest.raises(pdsf.Refusal):
        pdsf.verdicts(model, **options)


def test_thirty_prompts_give_no_verdict_on_an_f_that_has_two_axes(model):
    found = pdsf.verdicts(model, pdsf.prompts.narrative()[::3][:30], **QUICK, behaviour=False)
    verdicts = found.frame.set_index("claim")["verdict"]
    assert set(verdicts[["Folding", "Anchoring adds folding", "Reversal in F"]]) == {"not tested"}
    assert verdicts["Thin shell"] != "not tested"


def test_a_twin_has_the_models_shape_and_tokens_and_fresh_seeded_weights(either, prompts):
    make, state = blueprint(either.model), torch.get_rng_state()
    a, again, b = (pdsf.fit(make(seed), prompts) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert type(a.model) is type(either.model)
    assert torch.equal(a.inputs(prompts)["input"], either.inputs(prompts)["input"])
    assert_close(a.residuals.states, again.residuals.states)
    for other in (b, either):
        assert not torch.allclose(a.residuals.states, other.residuals.states, atol=0.1)


def test_a_twin_that_does_not_fit_is_named_and_the_other_controls_judge(model, monkeypatch):
    scarce = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 1000))
    row = pdsf.verdicts(model, skip=only("complexity")).frame.set_index("claim").loc["Folding"]
    assert row["verdict"] == "seen only"
    assert "No twin: Its 0.0 GB do not fit" in row["reason"]


@pytest.mark.ties
def test_baselines_that_mostly_loop_are_named_and_give_no_verdict(prompts):
    model = tiny.bridge()
    for block in model.blocks:  # so that each token predicts itself
        block.mlp.W_out.data *= 0.001
        block.attn.o.weight.data *= 0.001
    model.unembed.weight.data.copy_(model.embed.weight / model.ln_final.weight)
    with pytest.warns(pdsf.LensWarning, match="0 refuse and 48 are loops"):
        found = pdsf.verdicts(model, prompts, skip=only("generation"), seeds=1, tokens=16)
    assert "0 of 48 unedited" in found.frame.set_index("claim").loc["D reframes", "reason"]


def test_a_trial_averages_what_single_calls_give_seed_by_seed(model, prompts):
    prompts = prompts[8:]
    lenses = Lenses(model, Task(prompts, ReportOptions(seeds=3, tokens=12)))
    edits, options = {"S": pdsf.Rotate("S")}, {"max_new_tokens": 12}
    runs = [lenses.lens.generate(prompts, edits, seed=s, **options) for s in (42, 43, 44)]
    first = np.mean([run.frame["first_divergence"].eq(0).fillna(False).mean() for run in runs])
    assert behaviour_trials.first_token(lenses)["S", "changed"].iloc[0, 0] == pytest.approx(first)
    labels = pd.concat(run.outcomes().frame for run in runs[:2]).query("~flagged")["outcome"]
    failing = behaviour_trials.outcomes(lenses)["S", "Failure"].iloc[0, 0]
    assert 0 < failing == pytest.approx((labels == "Failure").mean())


def assert_same_span(basis, rows):
    assert np.linalg.svd(rows @ basis.cpu().numpy())[1] == pytest.approx([1] * len(rows), abs=1e-3)


def test_no_anchor_is_plain_pca_at_the_bins_rank(lens):
    d, s = lens.ranks.loc[2, ["D", "S"]]
    axes = PCA().fit(lens.residuals.states[2].cpu().double().numpy()).components_
    assert_same_span(lens.control_basis("no anchor", "D", 2), axes[:d])
    assert_same_span(lens.control_basis("no anchor", "S", 2), axes[d : d + s])


def test_step_axes_are_those_of_the_mean_covariance_over_steps(lens, prompts):
    found = lens.control_basis("steps", "S", 2, prompts=prompts, max_new_tokens=8)
    states = lens.track(prompts, layer=2, max_new_tokens=8).parts["state"].numpy()
    mean = np.mean([np.cov(x.T) for s in states if len(x := s[~np.isnan(s[:, 0])]) > 1], axis=0)
    assert_same_span(found, np.linalg.eigh(mean)[1].T[-lens.ranks.loc[2, "S"] :])


def test_a_random_subspace_has_the_bins_rank_and_follows_the_seed(lens):
    a, b = (lens.control_basis("random", "F", 2, seed=seed).cpu() for seed in (0, 1))
    assert_close(a.T @ a, torch.eye(tiny.WIDTH - 1 - lens.ranks.loc[2, ["D", "S"]].sum()))
    assert not torch.allclose(a, b, atol=0.01)
    with pytest.raises(pdsf.Refusal, match="can be cut with no anchor"):
        lens.control_basis("no anchor", "F", 2)


def changes(lens, prompts, edit):
    with lens.model.hooks(lens.fwd_hooks(edit, prompts, layer=2)):
        _, cache = lens.model.run_with_cache(**lens.inputs(prompts))
    return cache["blocks.3.hook_in"][:, -1] - lens.residuals.states[2]


def test_a_rotation_is_that_of_the_mean_plus_that_about_it(lens, prompts):
    edits = pdsf.Rotate("D"), pdsf.OfMean(pdsf.Rotate("D")), pdsf.Rotate("D", about="mean")
    whole, of_mean, about = (changes(lens, prompts, edit) for edit in edits)
    assert_close(whole, of_mean + about, atol=1e-3, rtol=1e-3)
    assert min(of_mean.norm(), about.norm()) > 0.1 * whole.norm()


def test_a_turn_like_some_rows_follows_their_covariance(lens, prompts):
    rows = torch.zeros(4, tiny.WIDTH) + 7
    rows[:, :2] += torch.tensor([[3.0, 0], [-3, 0], [0, 1], [0, -1]])
    energy = changes(lens, prompts, pdsf.Turn(0.01, like=rows)).square().sum(dim=0)
    assert energy[0] > 2 * energy[1] > 10 * energy[2:].sum()


def test_the_shared_mean_is_the_mean_parts_share_of_the_energy(lens):
    frame, part = lens.shared_mean(2).frame.set_index(["bin", "variant"]), lens.decompose().S[2]
    expected = part.mean(dim=0).square().sum() / part.square().sum(dim=-1).mean()
    assert frame.loc[("S", "observed"), "value"] == pytest.approx(float(expected), rel=1e-4)


def test_the_manual_states_every_rule():
    manual = (
        (Path(__file__).parents[1] / "docs" / "verdicts.md").read_text(encoding="utf-8").lower()
    )
    rules = [text for claim in CLAIMS for text in (claim.name, claim.statement, claim.seen_if)]
    assert [text for text in rules if text.lower() not in manual] == []
