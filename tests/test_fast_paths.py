"""Each fast path gives the plain path's results, and leaves the model as it was."""

import pandas as pd
import pytest
import tiny
import torch

import pdsf_lens as pdsf
from pdsf_lens.models import capture
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine import batching, streams
from pdsf_lens.models.fast import kernels
from pdsf_lens.models.fast.shared_prompts import SharedPrompts
from pdsf_lens.models.handle import running, wrap

pytestmark = pytest.mark.usefixtures("no_near_ties")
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
@pytest.mark.parametrize("family", ["llama", "qwen2", "glm4", "nemotron"])
def test_attending_to_a_prompt_once_changes_no_token(family, prompts, monkeypatch):
    model = tiny.bridge(family, **tiny.GROUPED, head_dim=24)
    lens, attend, rows = pdsf.fit(model, prompts), SharedPrompts.attend, set()
    monkeypatch.setattr(SharedPrompts, "attend", lambda *a: rows.add(len(a[2])) or attend(*a))
    stops = [ids[3] for ids in lens.generate(prompts[:24:2], {}, **STEPS).tokens["baseline"]]
    monkeypatch.setattr(lens.model.original_model.generation_config, "eos_token_id", stops)
    found = lens.generate(prompts[:24], EDITS, layer=1, **STEPS).tokens
    with pdsf.fast_paths(False):
        assert found == lens.generate(prompts[:24], EDITS, layer=1, **STEPS).tokens
    assert {24, 72} < rows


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
