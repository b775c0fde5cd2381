"""Each fast path gives the plain path's results, and leaves the model as it was."""

import pandas as pd
import pytest
import tiny
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import pdsf_lens as pdsf
from pdsf_lens.models import capture
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine import batching, streams
from pdsf_lens.models.fast import kernels
from pdsf_lens.models.fast.shared_prompts import SharedPrompts
from pdsf_lens.models.handle import running, wrap

STEPS = {"max_new_tokens": 10}
EDITS = {"D": pdsf.Dose(pdsf.Rotate("D"), 0.1), "lag": pdsf.Freeze("S", lag=1)}


def results(lens, prompts):
    texts = prompts[1::7]
    replayed = lens.divergence(texts, EDITS, layers=[0, 2], stop_early=False, **STEPS)
    tokens = lens.generate(texts, EDITS, layer=1, **STEPS).tokens
    return tokens, replayed.frame, replayed.kl, lens.decompose(texts).D


def assert_same(a, b):
    assert a[0] == b[0]
    pd.testing.assert_frame_equal(a[1], b[1], rtol=1e-3)
    torch.testing.assert_close(a[2:], b[2:], atol=2e-3, rtol=1e-3, equal_nan=True)


def snapshot(model):
    """Everything about a model's modules that a call could disturb."""
    modules = [m for root in wrap(model).roots for m in root.modules()]
    config = getattr(getattr(model, "original_model", None), "config", None)
    return (
        [(id(m), m.training, dict(m._modules), len(m._forward_hooks)) for m in modules],
        [(p.data_ptr(), p._version, p.requires_grad) for m in modules for p in m.parameters(False)],
        config and (config.to_dict(), config._attn_implementation),
    )


@pytest.mark.parametrize("family", [f for f in tiny.FAMILIES if f != "lfm2"])
def test_every_ordinary_family_takes_the_fast_path(family):
    with running(wrap(tiny.bridge(family))) as model:
        assert model.shortcuts.share_passes


def test_the_fast_path_gives_the_plain_paths_results(either, prompts, monkeypatch):
    fast = results(either, prompts)
    with pdsf.fast_paths(False):
        assert_same(fast, results(either, prompts))
        assert either.trace("Hi").provenance["path"] == "plain"
    assert either.trace("Hi").provenance["path"] == "fast"


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_weights_changed_between_calls_are_the_ones_used(family, prompts):
    lens = pdsf.fit(tiny.bridge(family), prompts)
    before = lens.generate(prompts[:6], {}, max_new_tokens=1).tokens["baseline"]
    with torch.no_grad():
        for block in lens.model.blocks:
            block.attn.v.weight.neg_()
    expected = lens.model(**lens.inputs(prompts[:6]))[:, -1:].argmax(-1).tolist()
    lens = lens.on(prompts, model=lens.model)
    assert lens.generate(prompts[:6], {}, max_new_tokens=1).tokens["baseline"] == expected != before


def test_the_model_is_left_as_it_was_after_a_result_and_after_an_exception(either, prompts):
    model = either.model
    model.train()
    try:
        before = snapshot(model)
        results(either, prompts)
        with pytest.raises(ZeroDivisionError):
            either.generate("Hello", lambda parts, step: 1 / 0)
        assert snapshot(model) == before
        assert torch.is_grad_enabled()
    finally:
        model.eval()


def test_small_budgets_change_no_result(either, prompts, monkeypatch):
    roomy = results(either, prompts)
    monkeypatch.setattr(batching, "CPU_BYTES", 2**20)
    monkeypatch.setattr(batching, "CPU_TOKENS", 16)
    monkeypatch.setattr(batching, "PASS_NUMBERS", 16 * tiny.WIDTH)
    monkeypatch.setattr(capture, "LOGITS_AT_ONCE", 3 * tiny.VOCAB)
    assert_same(roomy, results(either, prompts))


def test_batches_shrink_when_memory_runs_out(lens, prompts, monkeypatch):
    roomy, refused, advance = results(lens, prompts), [], streams.Stream.advance

    def cramped(stream, tokens, *args, **options):
        if len(tokens) > 6 and stream.mask.shape[1] > 5:
            refused.append(len(tokens))
            raise torch.OutOfMemoryError
        return advance(stream, tokens, *args, **options)

    monkeypatch.setattr(streams.Stream, "advance", cramped)
    assert_same(roomy, results(lens, prompts))
    assert refused


def test_logits_never_exist_for_every_position_at_once(lens, prompts, monkeypatch):
    sizes, logits = [], Model.logits
    monkeypatch.setattr(capture, "LOGITS_AT_ONCE", 2 * tiny.VOCAB)
    monkeypatch.setattr(Model, "logits", lambda m, x: sizes.append(len(x)) or logits(m, x))
    lens.trace("A long text. " * 20)
    lens.divergence(prompts[:2], EDITS, layers=1, stop_early=False, max_new_tokens=40)
    assert max(sizes) <= capture.logit_rows(wrap(lens.model)) < 40


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="needs oneDNN")
def test_onednn_changes_no_result(either, prompts, monkeypatch):
    found = []
    for available in (False, True):
        monkeypatch.setattr(kernels, "ONEDNN", available)
        found.append(results(either, prompts))
    assert_same(*found)


@pytest.mark.skipif(tiny.DEVICE != "cpu", reason="an accelerator records its steps instead")
def test_rows_share_the_blocks_below_an_edit_until_their_tokens_part(either, prompts, monkeypatch):
    sizes, run = [], Model.run

    def counted(model, tokens, mask, cache, taps, entry=None, last=None):
        sizes.extend([len(tokens)] * (last == 1))
        return run(model, tokens, mask, cache, taps, entry, last)

    monkeypatch.setattr(Model, "run", counted)
    made = either.generate(prompts[:5], EDITS, layer=1, **STEPS).tokens.values()
    histories = [{(p, *rows[p][:step]) for rows in made for p in range(5)} for step in range(10)]
    assert sizes == list(map(len, histories)) and sizes[0] == 5 < sizes[-1]


@pytest.mark.skipif(tiny.DEVICE != "cpu", reason="an accelerator records its steps instead")
@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "glm4", "nemotron", "gpt2", "gpt_neox", "phi3"]
)
def test_attending_to_a_prompt_once_changes_no_result(family, prompts, monkeypatch):
    sizes = {} if family.startswith("gpt") else tiny.GROUPED | {"head_dim": 24}
    lens, attend, shapes = (
        pdsf.fit(tiny.bridge(family, **sizes), prompts),
        SharedPrompts.attend,
        set(),
    )

    def noted(cache, layer, query, *more):
        shapes.add((len(query), query.shape[2] > 1))
        return attend(cache, layer, query, *more)

    def run():
        late = EDITS | {"late": pdsf.AtPositions(pdsf.Rotate("S"), -3)}
        replayed = lens.divergence(prompts[:24], late, layers=1, **STEPS)
        tokens = [lens.generate(prompts[:24], e, layer=1, **STEPS).tokens for e in (EDITS, late)]
        return tokens, replayed.frame, replayed.kl

    monkeypatch.setattr(SharedPrompts, "attend", noted)
    stops = [ids[3] for ids in lens.generate(prompts[:24:2], {}, **STEPS).tokens["baseline"]]
    monkeypatch.setattr(lens.model.original_model.generation_config, "eos_token_id", stops)
    found = run()
    with pdsf.fast_paths(False):
        assert_same(found, run())
    assert {(24, False), (72, False), (96, True)} < shapes


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "phi3"])
def test_a_joint_matrix_is_used_only_while_the_bridges_copies_of_it_are_intact(family, prompts):
    model = tiny.bridge(family, **tiny.GROUPED if family == "phi3" else {})
    state, value = torch.get_rng_state(), model.blocks[2].attn.v.weight
    with running(wrap(model)) as intact:
        assert intact.shortcuts.sdpa and torch.equal(state, torch.get_rng_state())
    before = pdsf.fit(model, prompts[:12]).residuals.states
    value.data = value.data.bfloat16().float()  # too little for the self-check to see
    after = pdsf.fit(model, prompts[:12]).residuals.states
    with pdsf.fast_paths(False):
        expected = pdsf.fit(model, prompts[:12]).residuals.states
    assert (after - expected).norm() < 0.02 * (before - expected).norm()


LLAMA = {"positional_embedding_type": "rotary", "rotary_dim": 24, "n_key_value_heads": 2}
LLAMA |= {"gated_mlp": True, "act_fn": "silu", "normalization_type": "RMS"}
HOOKED = {
    "llama": LLAMA,
    "folded": LLAMA | {"normalization_type": "RMSPre", "use_qk_norm": True},
    "ungrouped": LLAMA | {"ungroup_grouped_query_attention": True},
    "by head": LLAMA | {"use_attn_result": True, "use_split_qkv_input": True},
    "gemma": LLAMA | {"attn_scores_soft_cap": 2.0, "use_normalization_before_and_after": True},
    "gptj": {"positional_embedding_type": "rotary", "rotary_dim": 8, "rotary_adjacent_pairs": True}
    | {"parallel_attn_mlp": True, "normalization_type": "LNPre"},
}


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="TransformerLens 4 has no HookedTransformer")
@pytest.mark.parametrize("name", HOOKED)
def test_a_hooked_models_replica_gives_its_results(name, prompts):
    lens = pdsf.fit(tiny.hooked(chat=True, biases=True, **HOOKED[name]), prompts)
    with running(wrap(lens.model)) as model:
        assert model.shortcuts.unwrap
    fast = results(lens, prompts)
    with pdsf.fast_paths(False):
        assert_same(fast, results(lens, prompts))


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="TransformerLens 4 has no HookedTransformer")
def test_a_hooked_models_step_copies_no_weight(prompts):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.clone.default:
                sizes.append(args[0].numel())
            return operator(*args, **(kwargs or {}))

    sizes, lens = [], pdsf.fit(tiny.hooked(**LLAMA), prompts)
    for fast in (True, False):
        with pdsf.fast_paths(fast), running(wrap(lens.model)) as model, Sizes():
            one = torch.ones(1, 1, dtype=torch.long, device=model.device)
            sizes.clear()
            model.logits(model.run(one, one.bool(), model.new_cache(1), {})[:, 0])
        assert (max(sizes, default=0) < tiny.WIDTH**2 / 2) == fast


def reregistered(norm):
    prune.l1_unstructured(norm, "w", 0.1)
    prune.remove(norm, "w")


def squared(method):
    return lambda *args, **options: method(*args, **options) ** 2


def patched(owner, name):
    return lambda model, patch: patch.setitem(
        vars(owner(model)), name, squared(getattr(owner(model), name))
    )


def attn(model):
    return model.blocks[1].attn


def class_patched(model, patch):
    kind, name = type(attn(model)), "calculate_attention_scores"
    patch.setattr(kind, name, squared(getattr(kind, name)))


SURGERY = {
    "hooked: a pruned gain": lambda m, _: reregistered(m.blocks[2].ln1),
    "hooked: one gain": lambda m, _: setattr(m.blocks[2].ln1, "w", nn.Parameter(m.W_E[0, :1] + 2)),
    "hooked: cast": lambda m, _: m.double(),
    "hooked: a method": patched(attn, "calculate_z_scores"),
    "hooked: a class's method": class_patched,
    "gpt2: a method": patched(attn, "_softmax_dropout_pattern"),
    "gpt2: a layer": lambda m, _: setattr(attn(m), "v", nn.Sequential(attn(m).v, nn.Tanh())),
    "gpt_neox: a copy": lambda m, _: attn(m).v.weight.data.mul_(1.01),
    "phi3: an activation": lambda m, _: vars(m.blocks[1].mlp).update(_activation_fn=torch.relu),
}


@pytest.mark.parametrize("name", SURGERY)
def test_a_replica_follows_what_is_done_to_the_model_after_its_first_use(
    name, prompts, monkeypatch
):
    if (family := name.partition(":")[0]) == "hooked" and not tiny.HAS_HOOKED:
        pytest.skip("TransformerLens 4 has no HookedTransformer")
    sizes = tiny.GROUPED if family == "phi3" else {}
    model = tiny.hooked(biases=True) if family == "hooked" else tiny.bridge(family, **sizes)
    pdsf.fit(model, prompts[:12])
    SURGERY[name](model, monkeypatch)
    lens = pdsf.fit(model, prompts[:12])
    cache = model.run_with_cache(**lens.inputs(prompts[:12]))[1]
    expected = cache["resid_post", tiny.LAYERS - 1][:, -1].float()
    torch.testing.assert_close(lens.residuals.states[-1], expected, atol=1e-3, rtol=1e-4)


def test_an_unchanged_model_is_checked_and_compared_once(either, prompts, monkeypatch):
    results(either, prompts)
    monkeypatch.setattr("pdsf_lens.models.fast.choice.OwnPass", None)
    monkeypatch.setattr("pdsf_lens.models.fast.unwrapping._transparent", None)
    assert either.trace("Hi").provenance["path"] == "fast"


def test_capture_holds_no_keys_and_values(either, prompts):
    with running(wrap(either.model)) as model:
        ids = [tuple(row) for row in either.inputs(prompts[:4])["input"].tolist()]
        for continued in (False, True):
            reader = streams.BatchReader(model, ids, continued=continued)
            ((_, held),) = reader.each(lambda batch: len(batch.cache.buffers), lambda _: 4, "")
            assert held == tiny.LAYERS * continued


def test_a_forward_method_that_the_user_replaced_is_the_one_used(prompts):
    lens = pdsf.fit(tiny.bridge(), prompts)
    before = lens.generate(prompts[:6], {}, max_new_tokens=1).tokens["baseline"]
    lens.model.blocks[1].mlp.__dict__["forward"] = torch.zeros_like
    expected = lens.model(**lens.inputs(prompts[:6]))[:, -1:].argmax(-1).tolist()
    assert lens.generate(prompts[:6], {}, max_new_tokens=1).tokens["baseline"] == expected != before
