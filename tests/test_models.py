import subprocess
import sys
from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close

import pdsf_lens as pdsf

STEPS = {"max_new_tokens": 8}
needs_hooked = pytest.mark.skipif(not tiny.HAS_HOOKED, reason="no HookedTransformer")


def test_importing_does_not_import_transformerlens():
    code = "import sys, pdsf_lens; print({'transformer_lens', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_p_is_the_direction_in_which_the_centred_logit_rises(family, prompts):
    lens, reference = pdsf.fit(tiny.bridge(family), prompts), tiny.transformers_model(family)
    norm = reference.transformer.ln_f if family == "gpt2" else reference.model.norm
    origin = torch.zeros(tiny.WIDTH, requires_grad=True)  # where the norm's own scaling is flat
    logits = reference.lm_head(norm(origin))
    (logits[int(lens.residuals.tokens[0])] - logits.mean()).backward()
    assert_close(lens.residuals.directions[0].cpu(), origin.grad / origin.grad.norm())


@pytest.mark.parametrize("family", ["gpt2", "llama", pytest.param("hooked", marks=needs_hooked)])
def test_processing_the_weights_changes_neither_lens_nor_tokens(family, prompts):
    model = tiny.hooked() if family == "hooked" else tiny.bridge(family)
    raw = pdsf.fit(model, prompts)
    run, paper = raw.generate(prompts[10:18], **STEPS), pdsf.fit(model, prompts, method="paper")
    assert not torch.allclose(paper.residuals.directions, raw.residuals.directions, atol=0.01)
    model.process_weights_() if family == "hooked" else model.enable_compatibility_mode()
    processed = pdsf.fit(model, prompts)
    assert_close(processed.decompose().D, raw.decompose().D, atol=0.02, rtol=0)
    assert processed.generate(prompts[10:18], **STEPS).tokens == run.tokens
    with pytest.raises(ValueError, match="from_pretrained_no_processing"):
        pdsf.fit(model, prompts, method="paper")


@needs_hooked
@pytest.mark.parametrize("step", ["center_unembed", "center_writing_weights"])
def test_the_papers_method_notices_each_kind_of_processing(step, prompts):
    model = tiny.hooked()
    steps = dict.fromkeys(["fold_ln", "center_unembed", "center_writing_weights"], False)
    model.process_weights_(**steps | {step: True})
    with pytest.raises(ValueError, match="were processed"):
        pdsf.fit(model, prompts, method="paper")


@needs_hooked
@pytest.mark.parametrize(
    "settings",
    [
        {"positional_embedding_type": "rotary", "rotary_dim": 24, "n_key_value_heads": 2},
        {"positional_embedding_type": "alibi"},
        {"positional_embedding_type": "shortformer"},
        {"use_local_attn": True, "window_size": 6, "attn_types": ["local", "global"] * 2},
    ],
    ids=["rotary", "alibi", "shortformer", "local"],
)
def test_hooked_variants_decode_as_their_forward_pass_does(settings, prompts):
    lens = pdsf.fit(tiny.hooked(chat=True, **settings), prompts[:12])
    for text, made in zip(
        prompts[:4], lens.generate(prompts[:4], {}, **STEPS).tokens["baseline"], strict=True
    ):
        ids = lens.inputs(text)["input"][0].tolist()
        logits = lens.model(torch.tensor([ids + made[:-1]]))
        assert logits[0, len(ids) - 1 :].argmax(-1).tolist() == made


@pytest.mark.parametrize(
    ("has_template", "options", "expected"),
    [
        (False, {}, "<|endoftext|>Hi"),
        (False, {"prepend_bos": False}, "Hi"),
        (True, {"chat": False}, "<|endoftext|>Hi"),
        (True, {}, "<|start|>system…<|start|>user\nHi<|end|>\n<|start|>assistant\n"),
        (True, {"prepend_bos": True}, "<|endoftext|><|start|>system…assistant\n"),
    ],
)
def test_later_calls_tokenize_by_the_fits_one_bos_rule(has_template, options, expected, prompts):
    lens = pdsf.fit(tiny.bridge(chat=has_template), prompts[:4], **options)
    text, (start, _, end) = (
        lens.model.to_string(lens.inputs("Hi")["input"][0]),
        expected.partition("…"),
    )
    assert text.startswith(start) and text.endswith(end) if end else text == start


def test_chat_messages_go_through_the_template(prompts):
    lens = pdsf.fit(tiny.bridge(chat=True), prompts[:4])
    turns = [{"role": role, "content": role.upper()} for role in ("user", "assistant", "user")]
    chats = pdsf.PromptSet.from_messages([turns])
    text = lens.model.to_string(lens.inputs(chats)["input"][0])
    assert "<|start|>assistant\nASSISTANT<|end|>\n<|start|>user\nUSER" in text
    with pytest.raises(ValueError, match="no chat template is in use"):
        pdsf.fit(lens.model, prompts[:4], chat=False).generate(chats)


def test_a_prompt_that_ends_in_the_padding_token_is_not_masked(lens):
    texts = ["The end<|endoftext|>", "A longer prompt than the other one"]
    _, cache = lens.model.run_with_cache(texts[0])
    assert_close(
        lens.decompose(texts).state[2, 0], cache["resid_post", 2][0, -1], atol=1e-3, rtol=0
    )


@pytest.mark.skipif(tiny.HAS_HOOKED, reason="TransformerLens 3 refuses disk offload")
@pytest.mark.parametrize("offloaded", [["layers.1", "layers.2"], ["layers.3", "norm", "lm_head"]])
def test_a_model_partly_on_disk_gives_the_same_tokens(offloaded, prompts, tmp_path):
    folder = tiny.save_folder(tmp_path / "model")
    names = ["embed_tokens", "rotary_emb", "norm", "lm_head", *(f"layers.{i}" for i in range(4))]
    places = {
        name if name == "lm_head" else f"model.{name}": "disk" if name in offloaded else "cpu"
        for name in names
    }
    spread = pdsf.load(folder, device_map=places, offload_folder=str(tmp_path / "offload"))
    assert any(p.is_meta for p in spread.parameters())
    a, b = (pdsf.fit(model, prompts) for model in (pdsf.load(folder, device="cpu"), spread))
    assert a.generate(prompts[4:8], **STEPS).tokens == b.generate(prompts[4:8], **STEPS).tokens
    maps = [lens.divergence(prompts[4:8], **STEPS).frame["steps_observed"] for lens in (a, b)]
    assert maps[0].equals(maps[1])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_parts_contributions_add_up_to_the_lead_over_the_runner_up(family, prompts):
    lens = pdsf.fit(tiny.bridge(family), prompts)
    top = lens.model(**lens.inputs(prompts))[:, -1].topk(2)
    bias = lens.model.unembed(
        lens.model.ln_final(torch.zeros(1, 1, tiny.WIDTH, device=tiny.DEVICE))
    )
    lead = (top.values - bias[0, 0][top.indices]).diff().neg().mean().item()
    frame = (
        lens.contributions(-1).frame.query("variant == 'observed'").set_index(["estimator", "bin"])
    )
    assert frame.loc["lead over the runner-up", "value"].sum() == pytest.approx(lead, abs=1e-3)
    assert frame.loc["predicted logit", "value"].drop("P").abs().max() < 1e-3


def test_readout_trace_and_extremes_show_what_the_parts_hold(lens, prompts):
    parts, model = lens.decompose(), lens.model
    scale = parts.state[3, 0].square().mean().rsqrt()
    logits = (parts.D[3, 0] * scale * model.ln_final.weight @ model.W_U).detach()
    frame = lens.readout(prompts[0], layer=3, bins="D", top=2).frame
    order = logits.argsort(descending=True).tolist()
    assert frame["token_id"].tolist() == [*order[:2], order[-1], order[-2]]
    assert frame["value"][0] == pytest.approx((logits.max() - logits.mean()).item(), rel=1e-3)

    trace = lens.trace(prompts[0]).frame
    last = trace[trace["position"] == trace["position"].max()].query("layer == 2 and bin == 'S'")
    share = parts.S[2, 0].square().sum() / parts.state[2, 0].square().sum()
    assert last["value"].item() == pytest.approx(share.item(), rel=1e-3)
    assert (trace.groupby(["layer", "position"])["value"].sum() - 1).abs().max() < 1e-5

    along = ((parts.state - parts.P)[2] @ lens.basis("S", 2))[:, 1]
    ends = lens.extremes(layer=2).summary().loc["S", 1]
    assert ends.tolist() == [prompts[int(along.argmax())], prompts[int(along.argmin())]]


def test_bare_tensors_take_depth_norm_and_directions_from_the_model(prompts):
    lens = pdsf.fit(tiny.bridge("gpt2"), prompts)
    bare = pdsf.fit(lens.model, pdsf.Residuals(lens.residuals.states[:2], lens.residuals.tokens))
    assert bare.block(0.5) == 1
    assert_close(bare.decompose().D, lens.decompose().D[:2])


def test_directions_that_the_user_sets_are_the_ones_used(lens):
    own = torch.eye(tiny.WIDTH)[:48]
    changed = pdsf.fit(replace(lens.residuals, directions=own))
    assert_close(changed.decompose().P[0].cpu(), lens.residuals.states[0].cpu() * own)
    assert_close(changed.split(lens.residuals.states[0], 0, own).D, changed.decompose().D[0])
    with pytest.raises(ValueError, match="directions of your own"):
        pdsf.fit(lens.model, replace(lens.residuals, directions=own)).generate("Hi")


def test_a_push_leaves_out_what_layer_norm_cannot_see(prompts):
    effects = pdsf.fit(tiny.bridge("gpt2"), prompts).effects(prompts[:3], lambda p, s: p.state + 1)
    assert effects.frame[["push", "kl"]].max(axis=None) < 1e-5


@pytest.mark.parametrize("family", ["gpt2", pytest.param("hooked", marks=needs_hooked)])
@pytest.mark.ties
def test_an_anchor_is_not_decided_by_the_rounding_of_large_logits(family, prompts):
    model = tiny.hooked() if family == "hooked" else tiny.bridge(family)
    expected = pdsf.fit(model, prompts).residuals.anchors
    with torch.no_grad():
        model.unembed.b_U.add_(2.0**21)  # float32 now tells logits apart only to a quarter
    found = pdsf.fit(model, prompts).residuals.anchors
    pairs = [torch.stack([a["predicted"].tokens, a["runner-up"].tokens]) for a in (expected, found)]
    same_two = (pairs[0].sort(dim=0).values == pairs[1].sort(dim=0).values).all(dim=0)
    assert same_two.sum() > 24
    assert torch.equal(pairs[0][0, same_two], pairs[1][0, same_two])
