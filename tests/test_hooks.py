"""Edits in the model's own calls, and the user's hooks in ours."""

import pytest
import tiny
import torch

import pdsf_lens as pdsf

STEPS = {"max_new_tokens": 8}
UNEVEN = ["Go", "The tide came in over the flats.", "Why not?"]


def own_generate(model, inputs, **options):
    tokens = model.generate(**inputs, do_sample=False, verbose=False, **STEPS, **options)
    return tokens[:, inputs["input"].shape[1] :].tolist()


def trimmed(rows, like):
    return [row[: len(other)] for row, other in zip(rows, like, strict=True)]


def hook_count(model):
    return sum(len(point._forward_hooks) for point in model.hook_dict.values())


@pytest.mark.parametrize("prepend_bos", [True, False])
@pytest.mark.parametrize("texts", [UNEVEN, ["A", "I"]], ids=["uneven", "one token"])
def test_the_models_own_generate_gives_our_tokens_twice_in_a_block(
    either, prompts, prepend_bos, texts
):
    lens = pdsf.fit(either.model, prompts, prepend_bos=prepend_bos, chat=False)
    edit = pdsf.Chain(pdsf.Rotate("S"), pdsf.Freeze("D", lag=1))
    run = lens.generate(texts, {"x": edit}, layer=[1, 2], **STEPS)
    with lens.hooks(edit, texts, layer=[1, 2]) as inputs:
        for _ in range(2):
            assert trimmed(own_generate(lens.model, inputs), run.tokens["x"]) == run.tokens["x"]
    baseline = run.tokens["baseline"]
    assert trimmed(own_generate(lens.model, inputs), baseline) == baseline != run.tokens["x"]


def test_a_function_may_ask_for_f_dynamic_inside_the_models_generate(either, prompts):
    lens = pdsf.fit(either.model, prompts[6:36], layers=1)

    def edit(parts, step):
        return parts.state - parts["F-dynamic"]

    with lens.hooks(edit, UNEVEN, layer=1) as inputs:
        made = own_generate(lens.model, inputs)
    expected = lens.generate(UNEVEN, {"x": edit}, layer=1, **STEPS).tokens["x"]
    assert trimmed(made, expected) == expected


def test_hooks_find_the_last_token_of_a_list_that_is_padded_on_the_right(either, prompts):
    lens = pdsf.fit(either.model, prompts, chat=False)
    model, hooks = lens.model, lens.fwd_hooks(pdsf.Rotate("D"), UNEVEN, layer=1)
    left = model.run_with_hooks(**lens.inputs(UNEVEN), fwd_hooks=hooks)[:, -1]
    ends = lens.inputs(UNEVEN)["attention_mask"].sum(dim=1) - 1
    right = model.run_with_hooks(UNEVEN, fwd_hooks=hooks)[range(3), ends]
    torch.testing.assert_close(right, left, atol=1e-3, rtol=0)
    assert not torch.allclose(left, model(**lens.inputs(UNEVEN))[:, -1], atol=0.01)
    left.sum().backward()
    assert any(p.grad is not None for p in model.parameters())
    model.zero_grad()


def test_hooks_refuse_other_prompts_and_uncached_generation(either):
    with either.hooks(pdsf.Rotate("D"), UNEVEN) as inputs:
        with pytest.raises(ValueError, match="use_past_kv_cache"):
            own_generate(either.model, inputs, use_past_kv_cache=False)
        for tokens in (inputs["input"][:2], inputs["input"].flip(0)):
            with pytest.raises(ValueError, match="made for other tokens"):
                either.model(tokens)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_users_hooks_survive_and_none_of_ours_does(either, error):
    def broken(parts, step):
        if step.index == 2:
            raise error
        return parts.state

    model, calls = either.model, []
    before = hook_count(model)
    with model.hooks([("blocks.0.hook_resid_post", lambda resid, hook: calls.append(1))]):
        during = hook_count(model)
        for call in (either.generate, either.divergence, either.track):
            with pytest.raises(error):
                call(UNEVEN, broken, **STEPS)
        with pytest.raises(error), either.hooks(broken, UNEVEN) as inputs:
            own_generate(model, inputs)
        assert hook_count(model) == during > before
        calls.clear()
        model("Still there?")
        assert calls == [1]
    assert hook_count(model) == before


@pytest.mark.parametrize(
    "name", ["blocks.1.attn.hook_pattern", "blocks.0.hook_resid_post", "hook_embed"]
)
def test_the_users_hooks_act_as_in_the_models_own_generate(either, name):
    if name == "hook_embed" and not hasattr(either.model, "original_model"):
        pytest.skip("HookedTransformer.generate never fires hook_embed")

    def last_position_only(activation, hook):
        activation = activation.clone()
        activation[..., -1, :] *= -2
        return activation

    edits, model = {"D": pdsf.Rotate("D")}, either.model
    without = either.generate(UNEVEN, edits, **STEPS)
    with model.hooks([(name, last_position_only)]):
        run = either.generate(UNEVEN, edits, **STEPS)
        replayed = either.divergence(UNEVEN, edits, layers=0.7, **STEPS)
        with either.hooks(edits["D"], UNEVEN) as inputs:
            assert trimmed(own_generate(model, inputs), run.tokens["D"]) == run.tokens["D"]
    assert run.tokens["baseline"] != without.tokens["baseline"]
    assert replayed.frame["steps_observed"].equals(run.frame["steps_observed"])


@pytest.mark.parametrize("how", ["prompts", "mask", "positions", "resid only"])
def test_residuals_from_a_cache_are_those_of_a_fit(either, prompts, how):
    lens, model = pdsf.fit(either.model, prompts[:12], chat=False), either.model
    if how in ("mask", "positions"):
        inputs = lens.inputs(prompts[:12])
        cache = model.run_with_cache(**inputs)[1]
        where = {"mask": inputs["attention_mask"]} if how == "mask" else {"positions": -1}
    else:
        names = (
            [f"blocks.{i}.hook_resid_post" for i in lens.layers] if how == "resid only" else None
        )
        cache = model.run_with_cache(list(prompts[:12]), names_filter=names)[1]
        where = {"prompts": prompts[:12]}
        with pytest.raises(ValueError, match="may be padding"):
            pdsf.Residuals.from_cache(cache)
    residuals = pdsf.Residuals.from_cache(cache, **where)
    torch.testing.assert_close(residuals.states, lens.residuals.states, atol=1e-3, rtol=0)
    assert torch.equal(residuals.tokens, lens.residuals.tokens)
    again = pdsf.fit(model, residuals).generate(UNEVEN, pdsf.Rotate("D"), **STEPS)
    assert again.tokens == lens.generate(UNEVEN, pdsf.Rotate("D"), **STEPS).tokens


@pytest.mark.parametrize("options", [{"prepend_bos": False, "chat": False}, {}])
def test_a_cache_shows_its_padding_side_and_its_encoding(either, prompts, options):
    lens, model = pdsf.fit(either.model, prompts[:12], **options), either.model
    names = [f"blocks.{i}.hook_resid_post" for i in lens.layers]
    cache = model.run_with_cache(**lens.inputs(prompts[:12]), names_filter=names)[1]
    again = pdsf.fit(model, pdsf.Residuals.from_cache(cache, prompts=prompts[:12]))
    torch.testing.assert_close(again.residuals.states, lens.residuals.states, atol=1e-3, rtol=0)
    assert torch.equal(again.inputs("Hi")["input"], lens.inputs("Hi")["input"])
    with pytest.raises(ValueError, match="captured with prepend_bos"):
        pdsf.fit(model, again.residuals, prepend_bos=not lens.provenance["prepend_bos"])


def test_a_cache_of_the_padding_position_or_with_other_tokens_is_refused(either, prompts):
    names = [f"blocks.{i}.hook_resid_post" for i in either.layers]
    cache = either.model.run_with_cache(UNEVEN, names_filter=names, pos_slice=-1)[1]
    for where in ({}, {"prompts": UNEVEN}):
        with pytest.raises(ValueError, match="may be padding"):
            pdsf.Residuals.from_cache(cache, **where)
    with pytest.raises(ValueError, match="not the model's predictions"):
        pdsf.Residuals.from_cache(cache, positions=-1, tokens=7)


def test_hooks_and_caches_work_where_the_embeddings_are_normalised(prompts):
    lens = pdsf.fit(tiny.bridge("bloom"), prompts)
    expected = lens.generate(UNEVEN, {"D": pdsf.Rotate("D")}, **STEPS).tokens["D"]
    with lens.hooks(pdsf.Rotate("D"), UNEVEN) as inputs:
        assert lens.model(inputs["input"], attention_mask=inputs["attention_mask"])[:, -1].argmax(
            -1
        ).tolist() == [row[0] for row in expected]
    with pytest.raises(ValueError, match="may be padding"):
        pdsf.Residuals.from_cache(lens.model.run_with_cache(UNEVEN)[1])


def test_hooks_refuse_a_non_finite_edit(either):
    with (
        either.hooks(lambda parts, step: parts.state / 0, UNEVEN) as inputs,
        pytest.raises(ValueError, match="non-finite state"),
    ):
        own_generate(either.model, inputs)
