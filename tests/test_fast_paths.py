"""Each fast path gives the plain path's results, and leaves the model as it was."""

import pytest
import tiny
import torch
from torch import nn
from two_paths import EDITS, STEPS, assert_same, results

import pdsf_lens as pdsf
from pdsf_lens.models import capture
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine import batching, streams
from pdsf_lens.models.fast import kernels, rerouting
from pdsf_lens.models.fast.shared_prompts import SharedPrompts
from pdsf_lens.models.handle import running, wrap

IDLE = "blocks.0.hook_resid_post", lambda resid, hook: resid


def snapshot(model):
    """Everything about a model's modules that a call could disturb."""
    modules = [m for root in wrap(model).roots for m in root.modules()]
    config = getattr(getattr(model, "original_model", None), "config", None)
    return (
        [
            (id(m), m.training, dict(m._modules), len(m._forward_hooks), vars(m).get("forward"))
            for m in modules
        ],
        [(p.data_ptr(), p._version, p.requires_grad) for m in modules for p in m.parameters(False)],
        config and (config.to_dict(), config._attn_implementation),
    )


@pytest.mark.parametrize("family", [f for f in tiny.FAMILIES if f != "lfm2"])
def test_every_ordinary_family_takes_the_fast_path(family):
    with running(wrap(tiny.bridge(family))) as model:
        assert model.shortcuts.share_passes and not model.patched


def test_the_fast_path_gives_the_plain_paths_results(either, prompts, monkeypatch):
    fast = results(either, prompts)
    with pdsf.fast_paths(False):
        assert_same(fast, results(either, prompts))
        assert either.trace("Hi").provenance["path"] == "plain"
    assert either.trace("Hi").provenance["path"] == "fast"


@pytest.mark.parametrize("fast", [True, False])
def test_the_model_is_left_as_it_was_after_a_result_and_after_an_exception(either, prompts, fast):
    model = either.model
    model.train()
    try:
        before = snapshot(model)
        with either.model.hooks([] if fast else [IDLE]):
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


def test_capture_holds_no_keys_and_values(either, prompts):
    with running(wrap(either.model)) as model:
        ids = [tuple(row) for row in either.inputs(prompts[:4])["input"].tolist()]
        for continued in (False, True):
            reader = streams.BatchReader(model, ids, continued=continued)
            ((_, held),) = reader.each(lambda batch: len(batch.cache.buffers), lambda _: 4, "")
            assert held == tiny.LAYERS * continued


@pytest.mark.skipif(tiny.DEVICE != "cpu", reason="only a CPU has kernels of ours")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_hooked_layer_takes_our_kernel_with_the_weight_that_the_hook_gave_it(
    family, prompts, monkeypatch
):
    def negated(layer, inputs):
        layer.weight = nn.Parameter(-weight)

    lens, used = pdsf.fit(tiny.bridge(family), prompts), []
    layer = lens.model.blocks[1].mlp.out.original_component
    weight, before = layer.weight, lens.residuals.states[:, :6]
    monkeypatch.setattr(rerouting, "linear", lambda *a: used.append(a) or kernels.linear(*a))
    with layer.register_forward_pre_hook(negated):
        layer.register_forward_hook(lambda *_: setattr(layer, "weight", weight))
        found = pdsf.fit(lens.model, prompts).residuals.states[-1, :6]
        cache = lens.model.run_with_cache(**lens.inputs(prompts[:6]))[1]
    torch.testing.assert_close(
        found, cache["resid_post", tiny.LAYERS - 1][:, -1], atol=1e-3, rtol=1e-4
    )
    assert used and not torch.allclose(found, before[-1], atol=0.01)


def test_a_call_inside_a_pass_does_not_take_our_kernels_for_hooks(lens):
    def edit(parts, step):
        seen.extend(lens.trace("Hi").provenance["hooks"])
        return parts.state

    seen = []
    with lens.model.hooks([IDLE]):
        lens.generate("Hello", edit, max_new_tokens=1)
    assert seen and not any("Forward" in hook for hook in seen)
