"""Each fast path gives the plain path's results, and leaves the model as it was."""

import pandas as pd
import pytest
import tiny
import torch

import pdsf_lens as pdsf
from pdsf_lens.models import capture
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine import batching, streams
from pdsf_lens.models.fast import cuda_graphs as graphs
from pdsf_lens.models.handle import running, wrap

STEPS = {"max_new_tokens": 10}
EDITS = {"D": pdsf.Dose(pdsf.Rotate("D"), 0.1), "lag": pdsf.Freeze("S", lag=1)}


def results(lens, prompts):
    texts = prompts[::7]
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
    monkeypatch.setattr(batching, "PASS_TOKENS", dict.fromkeys(batching.PASS_TOKENS, 16))
    monkeypatch.setattr(capture, "LOGITS_AT_ONCE", 3 * tiny.VOCAB)
    assert_same(roomy, results(either, prompts))


def test_batches_shrink_when_memory_runs_out(lens, prompts, monkeypatch):
    roomy, refused, advance = results(lens, prompts), [], streams.Stream.advance

    def cramped(stream, tokens, *args):
        if len(tokens) > 6 and stream.mask.shape[1] > 5:
            refused.append(len(tokens))
            raise torch.OutOfMemoryError
        return advance(stream, tokens, *args)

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


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_fixed_shape_step_gives_the_same_results_and_is_kept(family, prompts, monkeypatch):
    lens, recorded = pdsf.fit(tiny.bridge(family, chat=True), prompts), []
    record = graphs.RECORDERS.get(tiny.DEVICE, lambda segment: segment)
    monkeypatch.delitem(graphs.RECORDERS, tiny.DEVICE, raising=False)
    eager, other = results(lens, prompts), lens.generate(prompts[:7], EDITS, layer=1, **STEPS)
    monkeypatch.setitem(graphs.RECORDERS, tiny.DEVICE, lambda s: recorded.append(s) or record(s))
    assert_same(eager, results(lens, prompts))
    count = len(recorded)
    assert lens.generate(prompts[:7], EDITS, layer=1, **STEPS).tokens == other.tokens
    assert len(recorded) == count > 0


def test_decoding_carries_on_when_recording_fails(prompts, monkeypatch):
    lens, attempts = pdsf.fit(tiny.bridge(), prompts), []

    def refuse(segment):
        attempts.append(segment())
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.delitem(graphs.RECORDERS, tiny.DEVICE, raising=False)
    eager = results(lens, prompts)
    monkeypatch.setitem(graphs.RECORDERS, tiny.DEVICE, refuse)
    with pytest.warns(pdsf.LensWarning, match="cannot be recorded.*not permitted"):
        assert_same(eager, results(lens, prompts))
    assert len(attempts) == 1


def test_a_recording_that_runs_out_of_memory_is_tried_with_fewer_rows(prompts, monkeypatch):
    lens, sizes = pdsf.fit(tiny.bridge(), prompts), []
    eager = lens.generate(prompts[:4], EDITS, **STEPS).tokens

    def cramped(segment):
        sizes.append(len(segment()))
        if sizes[-1] > 6:
            raise torch.OutOfMemoryError
        return segment

    monkeypatch.setitem(graphs.RECORDERS, tiny.DEVICE, cramped)
    assert lens.generate(prompts[:4], EDITS, **STEPS).tokens == eager
    assert sizes[:2] == [12, 6]


def test_a_forward_method_that_the_user_replaced_is_the_one_used(prompts):
    lens = pdsf.fit(tiny.bridge(), prompts)
    before = lens.generate(prompts[:6], {}, max_new_tokens=1).tokens["baseline"]
    lens.model.blocks[1].mlp.__dict__["forward"] = torch.zeros_like
    expected = lens.model(**lens.inputs(prompts[:6]))[:, -1:].argmax(-1).tolist()
    assert lens.generate(prompts[:6], {}, max_new_tokens=1).tokens["baseline"] == expected != before
