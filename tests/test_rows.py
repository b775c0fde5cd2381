"""Lenses on other positions, on other prompts, and with no residuals."""

import numpy as np
import pytest
import textbook
import tiny
import torch
from scipy.linalg import subspace_angles

import pdsf_lens as pdsf
from pdsf_lens import storage
from pdsf_lens.live import rows


def degrees(a, b):
    return np.degrees(subspace_angles(*(np.asarray(x, float) for x in (a, b))))


@pytest.fixture(scope="module")
def everywhere(model, prompts):
    return pdsf.fit(model, prompts, positions="all")


@torch.no_grad()
@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ("all", lambda n, k: range(k, n)),
        (-2, lambda n, k: [n - 2]),
        (slice(0, 3), lambda n, k: range(3)),
    ],
)
def test_a_row_is_a_prompt_and_a_position_with_its_own_prediction(
    either, prompts, positions, expected
):
    model, some = either.model, prompts[:6]
    held = pdsf.fit(model, some, positions=positions).residuals
    opening = 1
    if model.tokenizer.chat_template:
        before = tiny.TEMPLATE.partition("{%")[0] + "<|start|>user\n"
        opening = len(model.tokenizer.encode(before, add_special_tokens=False))
    for prompt, own in held.rows.groupby("prompt"):
        ids = either.inputs(some[prompt])["input"]
        logits, cache = model.run_with_cache(ids)
        places, numbers = list(expected(ids.shape[1], opening)), own.index.tolist()
        assert own["position"].tolist() == places
        assert own["token"].tolist() == [model.tokenizer.decode(t) for t in ids[0, places, None]]
        assert torch.equal(held.tokens[numbers], logits[0, places].argmax(dim=-1))
        states = cache["blocks.1.hook_resid_post"][0, places]
        torch.testing.assert_close(held.states[1, numbers], states, atol=1e-3, rtol=1e-3)
    assert held.groups == tuple(some.groups[p] for p in held.rows["prompt"])


@pytest.mark.parametrize(
    "options", [{}, {"method": "paper"}, {"anchor": "none"}, {"anchor": 7}], ids=str
)
def test_a_streamed_fit_keeps_a_sample_and_finds_the_bases_of_every_row(
    prompts, options, monkeypatch
):
    model = tiny.bridge("gpt2")
    whole = pdsf.fit(model, prompts, positions="all", **options)
    monkeypatch.setattr(rows, "KEPT_ROWS", 150)
    streamed, total = (
        pdsf.fit(model, prompts, positions="all", **options),
        len(whole.residuals.rows),
    )
    assert (len(streamed.residuals.rows), streamed.provenance["fitted_rows"]) == (150, total)
    assert streamed.ranks.equals(whole.ranks)
    _, bases = textbook.cut(
        whole.decompose().state[2].cpu().numpy(), whole._fit.directions.cpu().numpy()
    )
    for bin in ("D", "S"):
        assert degrees(streamed.basis(bin, 2).cpu(), bases[bin]).max() < 0.1
    numbers = whole.residuals.rows.reset_index().merge(streamed.residuals.rows)["index"].tolist()
    torch.testing.assert_close(streamed.residuals.states, whole.residuals.states[:, numbers])
    ablated = [
        each.effects(prompts[:2], pdsf.Scale("F", 0, about="mean")).frame
        for each in (streamed, whole)
    ]
    np.testing.assert_allclose(ablated[0]["kl"], ablated[1]["kl"], rtol=1e-2)
    carried = whole.on(prompts)
    assert carried.residuals.rows.equals(streamed.residuals.rows)
    assert f"150 of its {total:,} rows" in streamed.variance(layers=1).note


def test_a_lens_on_rows_is_saved_and_recognises_its_model(everywhere, model, tmp_path):
    path = everywhere.save(tmp_path / "lens")
    loaded = pdsf.Lens.load(path, model)
    assert loaded.residuals.rows.equals(everywhere.residuals.rows)
    assert loaded.on(["Once upon a time"]).residuals.rows["position"].min() == 1
    assert loaded.with_anchor("runner-up").extremes().frame["prompt"].max() < 48
    with pytest.raises(pdsf.Refusal, match="another model"):
        pdsf.Lens.load(path, tiny.bridge(seed=1))


def test_rows_of_one_prompt_are_no_evidence_for_its_group(everywhere):
    """Each prompt's rows get a common offset, and the groups are arbitrary."""
    held, generator = everywhere.residuals, torch.Generator().manual_seed(0)
    offsets = (
        5 * held.states.std() * torch.randn(48, tiny.WIDTH, generator=generator).to(held.states)
    )
    states, groups = held.states[:1] + offsets[held.owners], held.owners % 4
    outside = []
    for labels in ({"rows": held.rows, "prompts": held.prompts}, {}):
        lens = pdsf.fit(pdsf.Residuals(states, directions=held.directions, groups=groups, **labels))
        frame = lens.discrimination().frame.set_index(["bin", "variant"])
        outside.append(frame.loc[("D", "observed"), "value"] > frame.loc[("D", "null"), "high"])
    assert outside == [False, True]


def test_variance_is_the_textbooks_and_falls_out_of_sample(lens, prompts):
    frame = lens.variance(layers=2).frame.set_index(["variant", "bin"])["value"]
    parts = lens.decompose(layers=2)
    variances = np.array([parts[bin][0].cpu().numpy().var(axis=0).sum() for bin in "PDSF"])
    np.testing.assert_allclose(frame["observed"], variances / variances.sum(), rtol=1e-4)
    assert frame["null", "D"] == pytest.approx(lens.ranks.loc[2, "D"] / tiny.WIDTH)
    assert frame["held-out", "D"] < 0.7 * frame["observed", "D"]
    by_step = lens.track(prompts, layer=2, max_new_tokens=3).variance
    first = by_step[by_step["step"] == 0].set_index(["variant", "bin"])["value"]
    np.testing.assert_allclose(first["observed"], frame["observed"], rtol=1e-3)
    ranks, halves = lens.ranks.loc[2].to_dict(), (prompts[::2], prompts[1::2])
    with pytest.warns(pdsf.LensWarning, match="span no more"):
        crossed = [
            pdsf.fit(lens.model, a, ranks=ranks, layers=2).on(b) for a, b in (halves, halves[::-1])
        ]
    expected = np.mean([each.variance(controls=False).frame["value"] for each in crossed], axis=0)
    np.testing.assert_allclose(first["held-out"], expected, rtol=1e-3)
    unseen = lens.track(["So the cat", "She walked"], max_new_tokens=2).variance
    assert set(unseen["variant"]) == {"observed", "null"}


def test_comparing_lenses_gives_scipys_angles_and_the_textbooks_cka(lens, prompts):
    other = lens.with_anchor("runner-up")
    frame = lens.compare(other, layers=2).frame.set_index(["estimator", "variant", "bin"])["value"]
    angles = frame["mean principal angle, degrees"]
    expected = degrees(lens.basis("S", 2).cpu(), other.basis("S", 2).cpu()).mean()
    assert angles["observed", "S"] == pytest.approx(expected, abs=0.05)
    assert angles["observed", "D"] < angles["split-half", "D"] < angles["null", "D"]
    wider = pdsf.fit(tiny.bridge("gpt2", hidden_size=128, num_hidden_layers=8), prompts)
    found = lens.compare(wider).frame.query("variant == 'observed' and bin == 'D'")
    assert (set(found["estimator"]), found["other_layer"].tolist()) == ({"CKA"}, [1, 3, 5, 7])
    x, y = (part - part.mean(dim=0) for part in (lens.decompose().D[1], wider.decompose().D[3]))
    cka = (x.T @ y).square().sum() / (x.T @ x).norm() / (y.T @ y).norm()
    assert found["value"].iloc[1] == pytest.approx(float(cka), rel=1e-3)
    with pytest.raises(pdsf.Refusal, match=r"widths 96 and 128.*lens\.on"):
        lens.on(prompts[:9]).compare(wider)


def test_a_lens_without_residuals_edits_as_before_and_holds_no_prompt(either, prompts, tmp_path):
    path, model = either.save(tmp_path / "bases", residuals=False), either.model
    content = storage.load(path, ["Lens"])[1]
    assert not any(text[:20] in repr(content["residuals"]["prompts"]) for text in prompts)
    assert content["residuals"]["states"].shape[1] == 4 and content["origin"] is None
    lens = pdsf.Lens.load(path, model)
    edits = {"D": pdsf.Rotate("D", about="mean"), "F": pdsf.Scale("F", 0, about="mean")}
    runs = [each.generate(prompts[:3], edits, max_new_tokens=4) for each in (lens, either)]
    assert runs[0].tokens == runs[1].tokens and runs[0].pushes == runs[1].pushes
    assert lens.provenance["fitted_prompts"] == 48 and "no residuals" in repr(lens)
    shares = [each.on(prompts[:9]).variance().frame["value"] for each in (lens, either)]
    np.testing.assert_allclose(*shares, rtol=1e-5)
    assert lens.compare(either).frame.query("variant == 'observed'")["value"].max() < 0.01
    for call in (lens.energy, lens.decompose, lens.projection, lens.on(prompts).spectrum):
        with pytest.raises(pdsf.Refusal, match="saved without"):
            call()


def test_a_lens_without_residuals_refuses_a_fine_tune(prompts, tmp_path):
    model = tiny.bridge()
    path = pdsf.fit(model, prompts).save(tmp_path / "bases", residuals=False)
    with torch.no_grad():
        next(model.blocks[1].mlp.parameters()).mul_(1.5)
    with pytest.raises(pdsf.Refusal, match="activations differ"):
        pdsf.Lens.load(path, model)


def test_bases_of_own_tensors_are_saved_alone_too(tmp_path):
    states, directions = torch.randn(2, 40, 64), torch.randn(40, 64)
    lens = pdsf.fit(pdsf.Residuals(states, directions=directions))
    loaded = pdsf.Lens.load(lens.save(tmp_path / "bases", residuals=False))
    assert torch.equal(*(each.split(states[1], 1, directions).D for each in (lens, loaded)))


def test_a_bare_lens_says_under_which_hooks_it_was_fitted(model, prompts, tmp_path):
    with model.hooks([("blocks.1.hook_mlp_out", lambda output, hook: 0 * output)]):
        ablated = pdsf.fit(model, prompts)
    bare = pdsf.Lens.load(ablated.save(tmp_path / "bare", residuals=False), model)
    assert bare.provenance["fitted_under"]["hooks"] == ablated.provenance["hooks"] != []
