import numpy as np
import pandas as pd
import pytest
import textbook
import tiny
import torch

import pdsf_lens as pdsf
from pdsf_lens.interventions.track import fit_decay
from pdsf_lens.models.adapter import Model

STEPS = {"max_new_tokens": 12}


class Echo:
    """A custom edit with memory: it adds a little of the running sum of S."""

    def start(self, run):
        total = run.mean.new_zeros(len(run.texts), tiny.WIDTH)

        def edit(parts, step):
            total[step.prompts] += parts.S
            return parts.state + 0.02 * step.index * total[step.prompts]

        return edit


def every_edit():
    bins = ["D", "S", "F", "F-topK", "F-dynamic", "F-static", "random"]
    vector = torch.linspace(-1, 1, tiny.WIDTH)
    edits = [
        *(pdsf.Dose(pdsf.Rotate(bin), 0.1) for bin in bins),
        pdsf.Rotate("D", about="mean"),
        pdsf.Rotate(torch.eye(tiny.WIDTH)[:, :4]),
        pdsf.Freeze("P"),
        pdsf.Freeze("S", lag=2),
        pdsf.Scale("F", 0.8),
        pdsf.Mix("S"),
        pdsf.Transplant("D", "A different prompt."),
        pdsf.Add(vector, "F"),
        pdsf.Turn(0.1),
        pdsf.Stretch(0.5),
        pdsf.Matched(pdsf.Rotate("S"), to=pdsf.Rotate("random")),
        pdsf.AtSteps(pdsf.Rotate("F"), range(5, 9)),
        pdsf.Chain(pdsf.Scale("D", 0.7), pdsf.Freeze("P")),
        Echo(),
    ]
    return {f"edit {i}": edit for i, edit in enumerate(edits)}


@pytest.mark.parametrize(
    ("layer", "options"),
    [(1, {}), (-1, {}), ([0, 2], {}), (1, {"anchor": "follow"}), (1, {"temperature": 0.7})],
    ids=["middle", "last", "two at once", "following", "sampled"],
)
def test_replay_and_decoding_agree_on_every_edit(either, prompts, layer, options):
    edits, texts = every_edit(), prompts[3::9]
    if layer == 1:
        edits["whole"] = pdsf.WholePrompt(pdsf.Scale("S", 0.8))
    either.fit_dynamic(prompts[:8], **STEPS)
    decoded = either.generate(texts, edits, layer=layer, seed=7, **STEPS, **options).frame
    replayed = either.divergence(texts, edits, layers=[layer], seeds=[7], **STEPS, **options).frame
    pd.testing.assert_frame_equal(replayed, decoded[replayed.columns], rtol=1e-3, atol=1e-5)
    assert replayed["first_divergence"].nunique() > 6


@pytest.mark.parametrize(
    "options", [{}, {"anchor": "follow"}, {"temperature": 0.7}], ids=["plain", "follow", "sampled"]
)
def test_layers_that_share_their_passes_each_give_what_decoding_gives(either, prompts, options):
    texts, layers = prompts[3::9], [3, 0, [0, 2], [2, 3], 1]
    edits = {
        "weak": pdsf.Dose(pdsf.Rotate("D"), 0.1),
        "strong": pdsf.Rotate("F"),
        "memory": Echo(),
        "whole": pdsf.WholePrompt(pdsf.Scale("S", 0.8)),
        "donor": pdsf.Patch("D", "A different prompt."),
    }
    replayed = either.divergence(texts, edits, layers=layers, seeds=[7], **STEPS, **options).frame
    for layer, (_, cell) in zip(layers, replayed.groupby("layer", sort=False), strict=True):
        decoded = either.generate(texts, edits, layer=layer, seed=7, **STEPS, **options).frame
        cell = cell.drop(columns="layer").reset_index(drop=True)
        pd.testing.assert_frame_equal(cell, decoded[cell.columns], rtol=1e-3, atol=1e-5)


def test_a_block_runs_once_for_all_the_edits_below_it(either, prompts, monkeypatch):
    passes, run = [], Model.run

    def noted(model, tokens, mask, cache, taps, entry=None, last=None):
        passes.extend([(entry[0], last, len(tokens))] if entry else [])
        return run(model, tokens, mask, cache, taps, entry, last)

    monkeypatch.setattr(Model, "run", noted)
    either.effects(prompts[:5], pdsf.Rotate("D"), layers=[2, 0, 1])
    assert passes == [(0, 1, 5), (1, 2, 10), (2, 3, 15)]


@pytest.mark.parametrize("limit", [1, 5])
def test_arms_take_turns_when_memory_runs_out(lens, prompts, monkeypatch, limit):
    def cramped(model, tokens, *args, **options):
        if len(tokens) > limit:
            raise torch.OutOfMemoryError
        return run(model, tokens, *args, **options)

    roomy, run = lens.effects(prompts[:2], layers="all").frame, Model.run
    monkeypatch.setattr(Model, "run", cramped)
    found = lens.effects(prompts[:2], layers="all").frame
    pd.testing.assert_frame_equal(found, roomy, rtol=1e-3, atol=1e-5)


def test_an_edit_may_run_its_donor_in_the_middle_of_a_pass(either, prompts):
    class Early:
        def start(self, run):
            donor = run.follow("A different prompt.")
            return lambda parts, step: parts.state.lerp(donor(step), 0.1)

    class Late:
        def start(self, run):
            return lambda parts, step: Early().start(run)(parts, step)

    def frames(edit):
        texts, edits = prompts[:3], {"edit": edit}
        yield either.divergence(texts, edits, layers=[0, 1, 2], **STEPS).frame
        yield either.generate(texts, edits, layer=[0, 2], **STEPS).frame
        yield either.effects(texts, edits, layer=0).recovery

    for late, early in zip(frames(Late()), frames(Early()), strict=True):
        pd.testing.assert_frame_equal(late, early)


def test_kl_at_every_step_is_that_of_a_teacher_forced_pass(lens, prompts):
    vector = 0.5 * torch.linspace(-1, 1, tiny.WIDTH)
    options = {"layers": 1, **STEPS}
    full = lens.divergence(prompts[:4], pdsf.Add(vector), stop_early=False, **options)
    early = lens.divergence(prompts[:4], pdsf.Add(vector), **options)
    reference, ids = tiny.transformers_model("llama"), lens.inputs(prompts[2])["input"][0].tolist()
    made, clean = textbook.generate(reference, ids, 12)
    added = torch.zeros(len(ids) + len(made) - 1, tiny.WIDTH)
    added[len(ids) - 1 :] = vector
    with reference.model.layers[1].register_forward_hook(lambda _, __, out: out + added):
        forced = reference(torch.tensor([ids + made[:-1]])).logits[0, len(ids) - 1 :].detach()
    expected = (clean.softmax(-1) * (clean.log_softmax(-1) - forced.log_softmax(-1))).sum(-1)
    torch.testing.assert_close(full.kl[2, : len(made)], expected, atol=1e-4, rtol=1e-3)
    assert early.frame.equals(full.frame)
    assert early.kl.isfinite().sum(dim=1).tolist() == early.frame["steps_observed"].tolist()


def test_a_map_has_a_row_per_layer_seed_dose_and_prompt(lens, prompts):
    options = {"seeds": 2, "pushes": [0.01, 0.8], **STEPS}
    result = lens.divergence(prompts[:10], {"D": pdsf.Rotate("D")}, **options)
    frame = result.frame
    assert frame.groupby(["layer", "seed", "dose"]).size().tolist() == [10] * 4 * 2 * 2
    np.testing.assert_allclose(frame["push"], frame["dose"], rtol=1e-3)
    small, large = frame.groupby("dose")["steps_observed"].mean()
    assert small > 3 * large
    one = lens.generate(prompts[:10], pdsf.Dose(pdsf.Rotate("D"), 0.8), layer=2, seed=43, **STEPS)
    cell = frame.query("layer == 2 and seed == 43 and dose == 0.8")
    assert cell["steps_observed"].tolist() == one.frame["steps_observed"].tolist()


def test_effects_are_those_of_a_hooked_forward_pass(either, prompts):
    texts, edit, model = prompts[:5], pdsf.Rotate("D"), either.model
    effects, inputs = either.effects(texts, {"D": edit}, layer=1), either.inputs(texts)
    clean, clean_cache = model.run_with_cache(**inputs)
    with model.hooks(either.fwd_hooks(edit, texts, layer=1)):
        edited, cache = model.run_with_cache(**inputs)
    p, q = (logits[:, -1].log_softmax(-1).detach().cpu() for logits in (clean, edited))
    np.testing.assert_allclose(effects.frame["kl"], (p.exp() * (p - q)).sum(-1), atol=1e-3)
    assert effects.frame["changed"].tolist() == (p.argmax(-1) != q.argmax(-1)).tolist()
    a, b = (
        either.split(c["resid_post", 3][:, -1], 3, p.argmax(-1)).S for c in (clean_cache, cache)
    )
    found = effects.recovery.query("layer == 3 and bin == 'S'")["angle"]
    np.testing.assert_allclose(
        found, torch.cosine_similarity(a, b).acos().rad2deg().cpu(), atol=0.05
    )
    assert effects.recovery.query("layer == 1 and bin == 'S'")["angle"].max() < 0.01


def test_the_decay_fit_agrees_with_scipy():
    from scipy.optimize import curve_fit

    def curve(t, a, tau):
        return a + (1 - a) * np.exp(-t / tau)

    steps, rng = np.arange(40), np.random.default_rng(0)
    cosines = np.stack([curve(steps, 0.6, 3.0), curve(steps, 0.2, 9.0)])
    cosines += 0.02 * rng.standard_normal(cosines.shape)
    live = steps < np.array([[40], [25]])
    found = fit_decay(torch.tensor(np.where(live, cosines, np.nan)), torch.tensor(live))
    for i in range(2):
        expected = curve_fit(curve, steps[live[i]], cosines[i, live[i]], (0.5, 2))[0]
        np.testing.assert_allclose([value[i] for value in found], expected, rtol=0.01)


def test_tracking_compares_each_step_with_its_own_start_and_with_others(lens, prompts):
    tracking = lens.track(prompts[:3], **STEPS)
    f, found = tracking.parts["F"], tracking.frame.query("bin == 'F' and prompt == 0 and step == 4")
    cosines = torch.cosine_similarity(f[0, 4], f[:, 0])
    assert found["cosine"].item() == pytest.approx(cosines[0].item(), abs=1e-5)
    assert found["other_cosine"].item() == pytest.approx(cosines[1:].mean().item(), abs=1e-5)


def test_a_frozen_f_is_all_static_and_has_no_time_constant(lens, prompts):
    decay = lens.track(prompts[:3], pdsf.Freeze("F"), **STEPS).decay
    assert decay["static_share"].tolist() == pytest.approx([1] * 3, abs=1e-5)
    assert decay["time_constant"].isna().all()
