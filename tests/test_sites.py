"""Reading and editing inside a block, and what each head and MLP writes."""

import numpy as np
import pytest
import tiny
import torch

import pdsf_lens as pdsf

SITES = ["resid_pre", "resid_mid", "attn_out", "mlp_out"]
TEXTS = ["So the cat and the door", "She walked", "It was the last of the day and the"]
VECTOR = 2 * torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def by_hand(ids, site):
    """A Llama's last logits with the vector added at a site of block 1, in Transformers alone."""
    plain = tiny.transformers_model("llama")
    block, added = plain.model.layers[1], torch.zeros(1, len(ids), tiny.WIDTH)
    added[0, -1] = VECTOR
    if site == "resid_pre":
        block.register_forward_pre_hook(lambda module, args: (args[0] + added, *args[1:]))
    elif site == "mlp_out":
        block.mlp.register_forward_hook(lambda module, args, output: output + added)
    else:  # resid_mid is resid_pre + attn_out
        block.self_attn.register_forward_hook(lambda m, args, out: (out[0] + added, *out[1:]))
    return plain(torch.tensor([ids])).logits[0, -1]


@torch.no_grad()
@pytest.mark.parametrize("site", SITES)
def test_an_edit_at_a_site_goes_into_the_residual_stream(lens, prompts, site):
    edit, inputs = pdsf.Add(VECTOR), lens.inputs(TEXTS)
    expected = torch.stack([by_hand(lens.inputs(t)["input"][0].tolist(), site) for t in TEXTS])
    listed = lens.model.run_with_hooks(
        **inputs, fwd_hooks=lens.fwd_hooks(edit, TEXTS, layer=1, site=site)
    )
    there = pdsf.fit(lens.model, prompts, site=site)
    with there.hooks(edit, TEXTS, layer=1):
        attached = lens.model(**inputs)
    for logits in (listed, attached):
        torch.testing.assert_close(logits[:, -1].cpu(), expected, atol=1e-3, rtol=0)
    effects = there.effects(TEXTS, edit, layer=1, metric=lambda logits, _: logits[:, 9])
    np.testing.assert_allclose(effects.frame["metric"], expected[:, 9], atol=1e-3)
    assert effects.provenance["site"] == site


@pytest.mark.parametrize("site", SITES)
def test_a_lens_reads_and_generates_where_it_was_fitted(either, prompts, site, tmp_path):
    model, steps = either.model, {"max_new_tokens": 4}
    with torch.no_grad():
        _, cache = model.run_with_cache(**either.inputs(prompts))
    fitted = pdsf.fit(model, prompts, site=site)
    expected = cache[f"blocks.2.hook_{site}"][:, -1]
    torch.testing.assert_close(fitted.residuals.states[2], expected, atol=1e-3, rtol=1e-3)
    cached = pdsf.fit(model, pdsf.Residuals.from_cache(cache, model, prompts=prompts, site=site))
    assert torch.equal(cached.residuals.tokens, either.residuals.tokens)
    lens = pdsf.Lens.load(cached.save(tmp_path / "lens"), model)
    edit = pdsf.Chain(pdsf.Rotate("D"), pdsf.Patch("S", TEXTS[::-1]))
    made = lens.generate(TEXTS, {"x": edit}, layer=2, **steps).tokens["x"]
    with fitted.hooks(edit, TEXTS, layer=2) as inputs:
        own = model.generate(**inputs, **steps, do_sample=False, verbose=False)
    assert [row[-4:][: len(ids)] for row, ids in zip(own.tolist(), made, strict=True)] == made


def test_own_tensors_run_at_the_site_that_they_name_and_no_other(model, prompts):
    held = pdsf.fit(model, prompts, site="mlp_out").residuals

    def run(site):
        own = pdsf.Residuals(held.states, held.tokens, prompts=prompts, site=site)
        return pdsf.fit(model, own).effects(TEXTS, pdsf.Rotate("D"))

    assert run("mlp_out").provenance["site"] == "mlp_out"
    with pytest.raises(pdsf.Refusal, match=r"not the attn_out.*site="):
        run("attn_out")


def test_a_site_that_a_model_lacks_is_refused(prompts):
    with pytest.raises(pdsf.Refusal, match="has no resid_mid"):
        pdsf.fit(tiny.bridge("gpt_neox"), prompts, site="resid_mid")


def test_a_site_that_does_not_reach_the_stream_is_refused(prompts, monkeypatch):
    from pdsf_lens.models.bridged import Bridged

    monkeypatch.setattr(Bridged, "mid_feeds_skip", True)
    with pytest.raises(pdsf.Refusal, match="not part of its residual stream"):
        pdsf.fit(tiny.bridge(), prompts, site="resid_mid")


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma2", "granite", "opt"])
@pytest.mark.parametrize("method", ["exact", "paper"])
def test_writers_sum_to_the_state_and_to_each_part(family, method, prompts):
    sizes = {"ffn_dim": 128, "word_embed_proj_dim": tiny.WIDTH} if family == "opt" else {}
    lens = pdsf.fit(tiny.bridge(family, biases=True, **sizes), prompts, method=method)
    frame = lens.writers(prompts[:9], layer=2).frame
    sums = frame.groupby(["bin", "variant"])["value"].sum()
    assert len(sums) == 12 and frame["layer"].max() == 2
    np.testing.assert_allclose(sums, 1, atol=1e-3)


@torch.no_grad()
def test_writers_agree_with_stacked_head_results(either):
    model, frame = either.model, either.writers(TEXTS, layer=2).frame
    logits, cache = model.run_with_cache(**either.inputs(TEXTS))
    heads, tokens = cache.stack_head_results(layer=3, pos_slice=-1), logits[:, -1].argmax(dim=-1)
    mlps = torch.stack([cache[f"blocks.{i}.hook_mlp_out"][:, -1] for i in range(3)])
    state = either.split(cache["blocks.2.hook_resid_post"][:, -1], 2, tokens)
    for bin in ("P", "D", "F"):
        for variant, part in (
            ("observed", state[bin]),
            ("variance", state[bin] - state[bin].mean(0)),
        ):
            rows = frame[(frame["bin"] == bin) & (frame["variant"] == variant)]
            for name, written in (("head", heads), ("MLP", mlps)):
                inside = either.split(written.transpose(0, 1), 2, tokens[:, None])[bin]
                expected = (inside * part[:, None]).sum(dim=(0, 2)) / part.square().sum()
                found = rows.loc[rows["writer"].str.startswith(name), "value"]
                np.testing.assert_allclose(found, expected.cpu(), atol=1e-4)


def test_writers_follow_an_ablated_head_and_refuse_an_unknown_writer(either):
    def ablate(z, hook):
        return z * (torch.arange(4, device=z.device) != 1)[:, None]

    with either.model.hooks([("blocks.1.attn.hook_z", ablate)]):
        frame = either.writers(TEXTS, layer=2).frame
    assert frame.query("layer == 1 and writer == 'head 1'")["value"].abs().max() < 1e-6
    for site in ("attn_out", "resid_post"):
        steer = [(f"blocks.1.hook_{site}", lambda resid, hook: resid + VECTOR.to(resid))]
        with either.model.hooks(steer), pytest.raises(pdsf.Refusal, match="something else writes"):
            either.writers(TEXTS, layer=2)
