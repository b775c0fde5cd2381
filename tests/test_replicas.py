"""The leaner copies that run in a model's place follow whatever is done to the model."""

from functools import wraps

import pytest
import tiny
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode
from two_paths import assert_same, results

import pdsf_lens as pdsf
from pdsf_lens.models.handle import running, wrap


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


CLASSES = {
    "llama: linear layers": lambda model: nn.Linear,
    "gpt2: linear layers": lambda model: type(model.blocks[1].mlp.out.original_component),
    "hooked: norms": lambda model: type(model.ln_final),
}


@pytest.mark.parametrize("hooks", [0, 1])
@pytest.mark.parametrize("name", CLASSES)
def test_a_change_to_a_class_is_followed_however_slight(name, hooks, prompts, monkeypatch):
    def kl():
        return lens.effects(prompts[:4], pdsf.Rotate("D"), layer=1).frame["kl"].to_numpy()

    if (family := name.partition(":")[0]) == "hooked" and not tiny.HAS_HOOKED:
        pytest.skip("TransformerLens 4 has no HookedTransformer")
    lens = pdsf.fit(tiny.hooked() if family == "hooked" else tiny.bridge(family), prompts)
    before, kind = kl(), CLASSES[name](lens.model)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", wraps(forward)(lambda *args: forward(*args) * 1.0002))
    with lens.model.hooks([("blocks.0.hook_resid_post", lambda resid, hook: resid)] * hooks):
        found = kl()
    with pdsf.fast_paths(False):
        expected = kl()
    assert abs(found - expected).sum() < 0.1 * abs(before - expected).sum()


def test_an_unchanged_model_is_checked_and_compared_once(either, prompts, monkeypatch):
    results(either, prompts)
    monkeypatch.setattr("pdsf_lens.models.fast.choice.OwnPass", None)
    monkeypatch.setattr("pdsf_lens.models.fast.unwrapping._transparent", None)
    assert either.trace("Hi").provenance["path"] == "fast"


def test_a_forward_method_that_the_user_replaced_is_the_one_used(prompts):
    lens = pdsf.fit(tiny.bridge(), prompts)
    before = lens.generate(prompts[:6], {}, max_new_tokens=1).tokens["baseline"]
    lens.model.blocks[1].mlp.__dict__["forward"] = torch.zeros_like
    expected = lens.model(**lens.inputs(prompts[:6]))[:, -1:].argmax(-1).tolist()
    assert lens.generate(prompts[:6], {}, max_new_tokens=1).tokens["baseline"] == expected != before
