"""The models to time: real ones by name, or Llama shapes with random weights and no download."""

import copy
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import pdsf_lens as pdsf

FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
SHAPES = {
    "toy": (3, 128, 256, 4, 2),
    "deep": (32, 128, 128, 4, 2),
    "1B": (16, 2048, 8192, 32, 8),
    "8B": (32, 4096, 14336, 32, 8),
}


@dataclass
class Subject:
    """One set of weights as a bridge, in plain Transformers and as a `HookedTransformer`."""

    name: str
    bridge: Any
    plain: Any
    prompts: pdsf.PromptSet
    many_prompts: pdsf.PromptSet

    @cached_property
    def hooked(self):
        """TransformerLens 4 has none, and 3 loads only the names it lists. A Llama we can build."""
        if not version("transformer-lens").startswith("3."):
            return None
        from transformer_lens.loading_from_pretrained import make_model_alias_map

        plain = self.plain
        if self.name.lower() in make_model_alias_map():
            return pdsf.load(self.name, device=plain.device, dtype=plain.dtype, hooked=True)
        llama = plain.config.model_type == "llama"
        if llama and plain.config.rope_parameters["rope_type"] == "default":
            return _hooked_llama(plain, self.bridge.tokenizer)
        return None


def _hooked_llama(plain, tokenizer):
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained.weight_conversions import convert_llama_weights

    own = plain.config
    config = HookedTransformerConfig(
        n_layers=own.num_hidden_layers,
        d_model=own.hidden_size,
        d_mlp=own.intermediate_size,
        n_heads=own.num_attention_heads,
        n_key_value_heads=own.num_key_value_heads,
        d_head=own.head_dim,
        d_vocab=own.vocab_size,
        n_ctx=1024,
        act_fn=own.hidden_act,
        gated_mlp=True,
        normalization_type="RMS",
        eps=own.rms_norm_eps,
        positional_embedding_type="rotary",
        rotary_base=own.rope_parameters["rope_theta"],
        init_weights=False,
        device=str(plain.device),
        dtype=plain.dtype,
    )
    model = HookedTransformer(config, tokenizer=copy.deepcopy(tokenizer))
    model.load_state_dict(convert_llama_weights(plain, config), strict=False)  # masks are its own
    return model.eval()


def real(name, device, dtype):
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="sdpa")
    bridge, sets = pdsf.load(name, device=device, dtype=dtype), pdsf.prompts
    return Subject(name, bridge, plain.to(device).eval(), sets.narrative(), sets.factual())


def random(shape, device, dtype, length=48):
    """Prompts are random tokens, `length` of them on average, with no opening in common."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    vocab = 1000 if shape in ("toy", "deep") else 128_256

    def build(attention):
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=vocab, **dict(zip(FIELDS.split(), SHAPES[shape], strict=True))
        )
        with torch.device(device):
            return AutoModelForCausalLM.from_config(
                config, dtype=dtype, attn_implementation=attention
            ).eval()

    entries = {"<s>": 0} | {f"t{i}": i for i in range(1, vocab)}
    words = Tokenizer(models.WordLevel(entries, unk_token="<s>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="<s>")
    tokenizer.init_kwargs |= {"name_or_path": shape, "add_bos_token": True}
    inner = build("eager")  # a bridge takes over the model that it wraps, so each side has its own
    bridge = build_bridge_from_module(
        inner, "LlamaForCausalLM", hf_config=inner.config, tokenizer=tokenizer
    )
    rng = np.random.default_rng(0)
    ids = [rng.integers(1, vocab, n) for n in rng.integers(length // 2, length * 3 // 2, 224)]
    prompts = pdsf.PromptSet(
        [" ".join(f"t{i}" for i in row) for row in ids], [i // 8 for i in range(224)]
    )
    return Subject(shape, bridge, build("sdpa"), prompts[:96], prompts)
