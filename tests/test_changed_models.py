"""The lens runs the model as it is at each call, and records what it ran."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import pdsf_lens as pdsf
from pdsf_lens.models import bridged

STEPS = {"max_new_tokens": 4}
BUILDERS = {"llama": tiny.bridge, "gpt2": lambda: tiny.bridge("gpt2")}
BUILDERS |= {"hooked": tiny.hooked} if tiny.HAS_HOOKED else {}
each_model = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


class Squash(nn.Module):
    def forward(self, x):
        return x.roll(1, -1).tanh()


def splice(model, module):
    """As SAELens attaches an SAE."""
    name = "hook_out" if hasattr(model, "original_model") else "hook_resid_post"
    setattr(model.blocks[1], name, module)


def flip(module, inputs, output):
    return -output


def silence(output, hook):
    return torch.zeros_like(output)


def everywhere(model):
    def flip_one_mlp(module, inputs, output):
        return -output if module is model.blocks[2].mlp else None

    return nn.modules.module.register_module_forward_hook(flip_one_mlp)


def noise(model):
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)


def rewrite_tokens(module, inputs):
    return (inputs[0] // 2, *inputs[1:])


# Each changes a model. What it returns, if anything, is entered, and so undone at the end.
WEIGHTS = {
    "zeroed": lambda model: model.blocks[1].mlp.W_out.data.zero_(),
    "one number": lambda model: model.blocks[3].mlp.W_out.data[0, 0].add_(0.1),
    "swapped heads": lambda model: (w := model.blocks[0].attn.W_O.data).copy_(w.flip(0)),
    "noise": noise,
    "unembedding": lambda model: model.W_U.data.neg_(),
}
OTHERS = {
    "module at a hook point": lambda model: splice(model, Squash()),
    "torch's module at a hook point": lambda model: splice(model, nn.Softshrink(0.001)),
    "another MLP": lambda model: setattr(model.blocks[2], "mlp", Squash()),
    "torch's module as MLP": lambda model: setattr(model.blocks[0], "mlp", nn.Tanh()),
    "another forward": lambda model: vars(model.blocks[3].mlp).update(forward=torch.sin),
    "hook": lambda model: model.hooks([("blocks.3.hook_mlp_out", silence)]),
    "torch hook": lambda model: model.blocks[3].mlp.register_forward_hook(flip),
    "hook on the norm": lambda model: model.ln_final.register_forward_hook(flip),
    "hook on the root": lambda model: model.register_forward_hook(flip),
    "hook before the root": lambda model: model.register_forward_pre_hook(rewrite_tokens),
    "global hook": everywhere,
}
MODES = {
    "train": lambda model: model.train(),
    "float64": lambda model: model.to(torch.float64),
    "rounded": lambda model: model.to(torch.bfloat16).to(torch.float32),
    "inference mode": lambda model: torch.inference_mode(),
}
CHANGES = WEIGHTS | OTHERS | MODES


def apply(change, model, stack):
    if hasattr(result := change(model), "__exit__"):
        stack.enter_context(result)


def own_tokens(lens, text, steps=4):
    """Greedy decoding by the model's own forward pass, with no cache."""
    model, tokens = lens.model, lens.inputs(text)["input"]
    training, start = model.training, tokens.shape[1]
    with torch.no_grad():
        while tokens.shape[1] < start + steps and not (tokens[0, start:] == 0).any():
            tokens = torch.cat([tokens, model.eval()(tokens)[:, -1:].argmax(-1)], dim=1)
    model.train(training)
    return tokens[0, start:].tolist()


def assert_runs_the_model(lens, texts):
    expected = [own_tokens(lens, text) for text in texts]
    assert lens.generate(texts, {}, **STEPS).tokens["baseline"] == expected
    return expected


@settings(max_examples=40)
@given(
    st.sampled_from(list(BUILDERS)),
    st.lists(st.sampled_from(list(CHANGES)), min_size=1, max_size=3),
)
def test_a_new_fit_agrees_with_the_models_own_pass_whatever_was_done_to_it(prompts, kind, names):
    model, texts = BUILDERS[kind](), prompts[:3]
    pdsf.fit(model, texts)
    with ExitStack() as stack:
        for name in sorted(names, key=lambda name: (name not in WEIGHTS, name == "inference mode")):
            apply(CHANGES[name], model, stack)
            lens = pdsf.fit(model, texts)
            expected = assert_runs_the_model(lens, texts)
            assert lens.residuals.tokens.tolist() == [tokens[0] for tokens in expected]
            seen, training = [], model.training
            with model.blocks[2].register_forward_hook(lambda *call, to=seen: to.append(call[2])):
                model.eval()(lens.inputs(texts[0])["input"])
            model.train(training)
            state = (seen[0][0] if isinstance(seen[0], tuple) else seen[0])[0, -1].float()
            assert_close(lens.residuals.states[2, 0], state, atol=2e-3, rtol=1e-3)


@each_model
@pytest.mark.parametrize("name", OTHERS)
def test_a_live_lens_runs_hooks_and_modules_and_records_them(build, name, prompts):
    lens = pdsf.fit(build(), prompts[:8])
    before = lens.generate(prompts[:3], **STEPS)
    with ExitStack() as stack:
        apply(OTHERS[name], lens.model, stack)
        assert_runs_the_model(lens, prompts[:3])
        run = lens.generate(prompts[:3], pdsf.Rotate("D"), **STEPS)
        replayed = lens.divergence(prompts[:3], pdsf.Rotate("D"), layers=0.7, **STEPS)
    assert replayed.frame["first_divergence"].equals(run.frame["first_divergence"])
    assert (before.provenance["path"], run.provenance["path"]) == ("fast", "plain")
    assert len(run.provenance["hooks"]) + len(run.provenance["spliced"]) == 1
    assert "fitted_under" in run.provenance
    assert "fitted_under" not in before.provenance


@pytest.mark.ties
def test_provenance_names_hooks_and_modules(prompts):
    model = tiny.bridge()
    splice(model, Squash())
    with model.hooks([("blocks.2.hook_out", silence)]), model.register_forward_hook(flip):
        described = pdsf.fit(model, prompts, layers=0).energy().provenance
    assert described["hooks"] == ["the model: flip", "blocks.2.hook_out: silence"]
    assert described["spliced"] == {"blocks.1.hook_out": "Squash"}


@each_model
@pytest.mark.parametrize("name", WEIGHTS)
def test_changed_weights_are_refused_until_the_bases_are_carried_over(build, name, prompts):
    lens = pdsf.fit(build(), prompts[:8])
    WEIGHTS[name](lens.model)
    for call in (lens.generate, lens.decompose, lens.trace, lens.with_anchor("none").effects):
        with pytest.raises(pdsf.Refusal, match=r"weights of .* have changed.*lens\.on\(prompts, m"):
            call("Hello")
    carried = lens.on(prompts[:8], model=lens.model)
    assert torch.equal(carried.basis("D", 2), lens.basis("D", 2))
    assert_runs_the_model(carried, prompts[:3])


@each_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_runs_and_is_recorded_and_a_change_after_it_is_refused(build, dtype, prompts):
    lens = pdsf.fit(build(), prompts[:8])
    lens.model.to(dtype)
    described = lens.generate("Hello", **STEPS).provenance
    assert (f"torch.{described['dtype']}", described["fitted_under"]["dtype"]) == (
        str(dtype),
        "float32",
    )
    lens.model.to(torch.float32)
    assert lens.trace("Hello").provenance["dtype"] == "float32"
    lens.model.blocks[1].mlp.W_out.data[0] = 0
    with pytest.raises(pdsf.Refusal, match="have changed"):
        lens.trace("Hello")


def test_autocast_is_run_and_recorded(lens):
    with torch.autocast(tiny.DEVICE, torch.bfloat16):
        state = lens.model.run_with_cache("Hello")[1]["resid_post", 2][0, -1]
        assert_close(lens.decompose("Hello").state[2, 0], state.float())
        assert "autocast" in lens.trace("Hello").provenance["hooks"][0]


@each_model
def test_processing_the_weights_of_a_live_lens_changes_nothing(build, prompts):
    lens = pdsf.fit(model := build(), prompts)
    before = lens.generate(prompts[10:14], **STEPS).tokens
    model.process_weights_() if build is tiny.hooked else model.enable_compatibility_mode()
    assert lens.generate(prompts[10:14], **STEPS).tokens == before


@each_model
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_gives_the_same_tokens(build, in_place, prompts):
    expected, model = pdsf.fit(build(), prompts).generate(prompts[10:13], **STEPS).tokens, build()
    compiled = (
        model.compile(backend="eager") or model
        if in_place
        else torch.compile(model, backend="eager")
    )
    lens = pdsf.fit(compiled, prompts)
    assert lens.model is compiled
    for fast in (True, False):
        with pdsf.fast_paths(fast):
            assert lens.generate(prompts[10:13], **STEPS).tokens == expected


def test_a_fast_path_that_fails_its_check_says_so(prompts, monkeypatch):
    segment = bridged.Bridged.segment
    monkeypatch.setattr(bridged.Bridged, "segment", lambda *args: segment(*args).roll(1, -1))
    with pytest.warns(pdsf.LensWarning, match="fast path does not reproduce tiny-llama"):
        lens = pdsf.fit(tiny.bridge(), prompts)
        assert_runs_the_model(lens, prompts[:3])
    assert lens.provenance["path"] == "plain"


def test_the_checks_do_not_run_the_users_hooks(prompts):
    model, shapes = tiny.bridge(), []
    with model.hooks([("blocks.1.hook_out", lambda resid, hook: shapes.append(len(resid)))]):
        pdsf.fit(model, ["one", "two", "three"])
    assert shapes == [3]


@pytest.mark.parametrize("fitted_with_hooks", [False, True])
def test_f_dynamic_does_not_depend_on_the_hooks_at_its_first_use(model, prompts, fitted_with_hooks):
    def hooked(layer, on=True):
        return model.hooks([(f"blocks.{layer}.hook_mlp_out", silence)] * on)

    with hooked(0, fitted_with_hooks):
        lens, untouched = (pdsf.fit(model, prompts[:8], layers=2) for _ in range(2))
    with hooked(1):
        lens.generate("Hello", pdsf.Rotate("F-dynamic"), layer=2, **STEPS)
    with hooked(0, fitted_with_hooks):
        assert_close(lens.basis("F-dynamic", 2), untouched.basis("F-dynamic", 2), atol=2e-3, rtol=0)


def test_one_long_prompt_does_not_cut_short_f_dynamic(model, prompts):
    lens = pdsf.fit(model, [*prompts[:8], "<|endoftext|>" * (tiny.CONTEXT - 2)], layers=1)
    lens.basis("F-dynamic", 1)
    assert lens.provenance["F-dynamic"] == {1: {"prompts": 8, "max_new_tokens": 64}}


def test_parts_keep_no_model_alive_but_can_fit_f_dynamic_while_it_lives(prompts):
    model = tiny.bridge()
    parts, later = (pdsf.fit(model, prompts[:8], layers=1).decompose() for _ in range(2))
    assert parts["F-dynamic"].any()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    with pytest.raises(pdsf.Refusal, match="no model"):
        later["F-dynamic"]


@pytest.mark.parametrize("fast", [True, False])
def test_threads_that_share_a_model_in_train_mode_get_the_same_result(prompts, fast):
    lens = pdsf.fit(tiny.bridge("gpt2", resid_pdrop=0.5).train(), prompts)

    def tokens(steps):
        return lens.generate(prompts[:4], pdsf.Rotate("D"), max_new_tokens=steps).tokens

    with pdsf.fast_paths(fast), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokens, [2, 12] * 4)) == [tokens(2), tokens(12)] * 4
    assert all(module.training for module in lens.model.original_model.modules())


@pytest.mark.parametrize("with_prompts", [True, False])
def test_a_lens_on_another_site_measures_but_does_not_edit_resid_post(lens, prompts, with_prompts):
    logits, cache = lens.model.run_with_cache(**lens.inputs(prompts))

    def fitted(site, layers=range(tiny.LAYERS)):
        states = torch.stack([cache[site, layer][:, -1] for layer in layers])
        known = {"prompts": prompts} if with_prompts else {}
        return pdsf.fit(lens.model, pdsf.Residuals(states, logits[:, -1].argmax(-1), **known))

    expected = lens.generate(prompts[10:13], **STEPS).tokens
    assert fitted("resid_post").generate(prompts[10:13], **STEPS).tokens == expected
    assert len(fitted("resid_mid").contributions().frame)
    with pytest.raises(pdsf.Refusal, match="not the resid_post"):
        fitted("resid_mid").generate("Hello")
    if not with_prompts:
        with pytest.warns(pdsf.LensWarning, match="Nothing shows"):
            run = fitted("resid_post", [0, 1]).generate("Hello", **STEPS)
        assert run.provenance["site"] == "assumed to be resid_post"
