"""Every family of models is right, or is refused with its true reason."""

from functools import wraps
from pathlib import Path

import numpy as np
import pytest
import textbook
import tiny
import torch
from torch.testing import assert_close

import pdsf_lens as pdsf
from pdsf_lens.models.twin import blueprint

MLP, GROUPED = {"intermediate_size": 128}, tiny.GROUPED
HEADS, WINDOW = GROUPED | {"head_dim": 24}, {"sliding_window": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = MLP | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 24, "v_head_dim": 24}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "first_k_dense_replace": 1}
LATENT |= {"moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2}
LATENT |= {"n_shared_experts": 1, "n_group": 1, "topk_group": 1}
LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8}
MAMBA |= {"mamba_chunk_size": 16, "lm_head_multiplier": 0.25, "embedding_multiplier": 2.0}
SWITCH = {"original_max_position_embeddings": 48}
FACTORS = {"short_factor": [1.0] * 12, "long_factor": [4.0] * 12, "rope_theta": 1e4}
LONG_ROPE = GROUPED | SWITCH | {"rope_parameters": {"rope_type": "longrope"} | FACTORS | SWITCH}
OPT = {"ffn_dim": 128, "word_embed_proj_dim": tiny.WIDTH, "init_std": 0.15}
FAMILIES = {
    "GPT-2": ("gpt2", {}),
    "Pythia": ("gpt_neox", MLP),
    "Llama": ("llama", GROUPED),
    "Gemma 2": ("gemma2", HEADS | WINDOW),
    "Gemma 3": ("gemma3_text", HEADS | WINDOW | {"sliding_window_pattern": 2}),
    "Qwen 2": ("qwen2", GROUPED),
    "Qwen 3": ("qwen3", HEADS),
    "Qwen 3.5": ("qwen3_5_text", HEADS | LINEAR),
    "Mistral": ("mistral", GROUPED | WINDOW),
    "Mixtral": ("mixtral", GROUPED | EXPERTS),
    "GPT-OSS": ("gpt_oss", HEADS | EXPERTS | WINDOW),
    "Phi-2": ("phi", MLP),
    "Phi-3": ("phi3", GROUPED),
    "LongRoPE": ("phi3", LONG_ROPE),
    "OLMo": ("olmo", GROUPED),
    "OLMo 2": ("olmo2", GROUPED),
    "OLMo 3": ("olmo3", GROUPED | WINDOW),
    "DeepSeek-V2": ("deepseek_v2", LATENT),
    "DeepSeek-V3": ("deepseek_v3", LATENT),
    "Cohere": ("cohere", GROUPED),
    "Cohere 2": ("cohere2", GROUPED | WINDOW),
    "Falcon-7B": ("falcon", {}),
    "Falcon-40B": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "Falcon-RW": ("falcon", {"alibi": True, "parallel_attn": False, "multi_query": False}),
    "Falcon-H1": ("falcon_h1", HEADS | MAMBA),
    "OPT": ("opt", OPT),
    "OPT-350m": ("opt", OPT | {"do_layer_norm_before": False}),
    "BLOOM": ("bloom", {}),
    "MPT": ("mpt", {}),
    "Granite": ("granite", {}),
    "LFM2": ("lfm2", {}),
}
REFUSED = {"OPT-350m": "no final norm"}
if tiny.HAS_HOOKED:
    REFUSED |= dict.fromkeys(["Cohere", "Cohere 2"], "rotary embedding.*transformer-lens>=4")
    REFUSED |= {"Falcon-40B": "splits the attention weights", "Falcon-RW": "ALiBi.*lens>=4"}
    REFUSED |= {"MPT": "no cached keys and values for MPT"}
# One prompt ends before LongRoPE's switch and two past it. All share an opening.
OPENING, STEPS = "The keeper of the lighthouse opened the door and ", 6
TEXTS = [OPENING + "saw", OPENING + "saw the sea, " * 8, OPENING + "waited for a ship. " * 7]


def pair(name, folder):
    """A family's model as a user loads it, and the same weights in plain Transformers."""
    family, settings = FAMILIES[name]
    reference = tiny.transformers_model(family, biases=True, **settings)
    reference.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return pdsf.load(folder), reference


def rising_direction(reference, token):
    """Where the token's logit rises above the mean logit, from a state of zero."""
    origin = torch.zeros(tiny.WIDTH, requires_grad=True)
    logits = textbook.forward(reference, [1], lambda state, step: origin, layer=-1)[0]
    (logits[token] - logits.mean()).backward()
    return origin.grad / origin.grad.norm()


def assert_right(model, reference, prompts):
    lens = pdsf.fit(model, [*TEXTS, *prompts[:21]])
    seen = lens._fit.method.visible
    basis = [lens.basis(bin, 1).cpu().double().numpy() for bin in "DS"]
    edits = {"no S": pdsf.Scale("S", 0)}
    run = lens.generate(TEXTS, edits, layer=1, max_new_tokens=STEPS)
    replayed = lens.divergence(TEXTS, edits, layers=1, max_new_tokens=STEPS)
    assert replayed.frame["first_divergence"].equals(run.frame["first_divergence"])
    assert run.tokens["no S"] != run.tokens["baseline"]
    parts = lens.decompose(TEXTS)
    for row, text in enumerate(TEXTS):
        ids = lens.inputs(text)["input"][0].tolist()
        with torch.no_grad():
            logits, states = textbook.forward(reference, ids)
        states, anchor = seen(states), rising_direction(reference, int(logits.argmax()))
        close = {"rtol": 0, "atol": 1e-4 * float(states.abs().max())}
        assert_close(seen(lens.residuals.states[:, row]).cpu(), states, **close)
        assert_close(parts.P[:, row].cpu(), torch.outer(states @ anchor, anchor), **close)
        s = torch.from_numpy(textbook.tilted(anchor.double().numpy(), basis)[1]).float()
        for name, edit in {"baseline": None, "no S": lambda h, step, s=s: h - s @ (h @ s)}.items():
            assert run.tokens[name][row] == textbook.generate(reference, ids, STEPS, edit, 1)[0]


@pytest.mark.filterwarnings("error::pdsf_lens.LensWarning")
@pytest.mark.parametrize("name", FAMILIES)
def test_states_p_and_edited_tokens_are_those_of_uncached_transformers(name, prompts, tmp_path):
    if name in REFUSED:
        with pytest.raises(pdsf.Refusal, match=REFUSED[name]):
            pdsf.fit(pair(name, tmp_path)[0], prompts)
        return
    model, reference = pair(name, tmp_path)
    assert_right(model, reference, prompts)
    described = pdsf.fit(model, prompts[:3]).provenance
    assert (described["hooks"], described["spliced"]) == ([], {})
    twin = pdsf.fit(blueprint(model)(0), prompts[:3])
    assert twin.residuals.states.shape == (tiny.LAYERS, 3, tiny.WIDTH)
    with model.hooks([("blocks.0.hook_out", lambda resid, hook: resid)]):  # so the plain path
        assert_right(model, reference, prompts)


@pytest.mark.parametrize("name", ["GPT-OSS", "Gemma 3", "Granite", "Phi-3"])
def test_compatibility_mode_is_right_or_refused(name, prompts, tmp_path):
    model, reference = pair(name, tmp_path)
    model.enable_compatibility_mode()
    if name == "GPT-OSS" and tiny.HAS_HOOKED:
        with pytest.raises(pdsf.Refusal, match=r"compatibility mode.*transformer-lens>=4"):
            pdsf.fit(model, prompts)
    else:
        assert_right(model, reference, prompts)


def test_the_manual_lists_every_family():
    manual = (Path(__file__).parents[1] / "docs" / "models.md").read_text(encoding="utf-8")
    assert [name for name in FAMILIES if name not in manual] == []


def test_a_bridge_that_departs_from_transformers_is_refused_though_no_rule_names_it(
    prompts, monkeypatch
):
    model = tiny.bridge()
    wrapper = type(model.blocks[0].ln1)
    monkeypatch.setattr(
        wrapper, "forward", wraps(right := wrapper.forward)(lambda *a: 2 * right(*a))
    )
    with pytest.raises(pdsf.Refusal, match=r"differ by \d+% from those of Transformers"):
        pdsf.fit(model, prompts)


def test_long_rope_refuses_to_generate_across_its_switch(prompts, tmp_path):
    lens = pdsf.fit(pair("LongRoPE", tmp_path)[0], prompts)
    room = 48 - lens.inputs(TEXTS[0])["input"].shape[1] + 1
    assert len(lens.generate(TEXTS[0], {}, max_new_tokens=room).tokens["baseline"][0]) == room
    with pytest.raises(pdsf.Refusal, match=f"past 48 tokens.*max_new_tokens to {room},"):
        lens.generate(TEXTS[0], max_new_tokens=room + 1)


@pytest.mark.parametrize("name", ["Falcon-H1", "Granite"])
def test_kl_is_taken_on_the_logits_as_the_model_scales_them(name, prompts, tmp_path):
    model, reference = pair(name, tmp_path)
    lens = pdsf.fit(model, prompts[:8])
    ids = lens.inputs(TEXTS[0])["input"][0].tolist()
    clean, edited = (
        textbook.forward(reference, ids, edit, 1)[0].detach().double().softmax(-1).numpy()
        for edit in (None, lambda state, step: 3 * state)
    )
    found = lens.effects(TEXTS[0], pdsf.Stretch(2), layer=1).frame["kl"].item()
    assert found == pytest.approx(np.sum(clean * np.log(clean / edited)), rel=1e-2)


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="no HookedTransformer")
def test_attention_that_overflows_float16_is_refused(prompts):
    model = tiny.hooked().to(torch.float16)
    assert pdsf.fit(model, prompts[:6]).provenance["dtype"] == "float16"
    model.blocks[3].attn.b_Q.data += 100
    model.blocks[3].attn.b_K.data -= 100
    with pytest.raises(pdsf.Refusal, match=r"overflow in float16.*float32 or bfloat16"):
        pdsf.fit(model, prompts[:6])
