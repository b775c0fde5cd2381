"""Tiny random models with a tokenizer trained on the bundled prompts. They need no network."""

import copy
import re
from functools import cache
from importlib.metadata import version

import torch

import pdsf_lens as pdsf

HAS_HOOKED = version("transformer-lens").startswith("3.")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB, WIDTH, LAYERS, CONTEXT = 640, 96, 4, 256
TEMPLATE = (
    "<|start|>system\nYou are a small and helpful assistant who answers briefly.<|end|>\n"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
GROUPED = {"intermediate_size": 128, "num_key_value_heads": 2}
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 128},
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 24},
    "gemma2": GROUPED | {"head_dim": 24, "sliding_window": 8},
    "mistral": GROUPED | {"sliding_window": 8},
    "mixtral": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "bloom": {},
    "granite": GROUPED | {"logits_scaling": 4.0},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"] * 2},
}


@cache
def _vocabulary():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|endoftext|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    trained.train_from_iterator([*pdsf.prompts.narrative(), *pdsf.prompts.factual()], trainer)
    return trained


def tokenizer(chat=False):
    """As in gpt2, one id serves as BOS, EOS and padding."""
    from transformers import PreTrainedTokenizerFast

    specials = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>")
    made = PreTrainedTokenizerFast(tokenizer_object=copy.deepcopy(_vocabulary()), **specials)
    made.init_kwargs |= {"name_or_path": "tiny", "add_bos_token": True}  # so it is not reloaded
    made.chat_template = TEMPLATE if chat else None
    return made


def _vary_norms(model, biases=False):
    """Trained norms have uneven gains and biases, which matter to the direction of P."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            norm = weight.ndim == 1 and ("norm" in name or "ln" in name)
            if norm or (biases and re.search(r"bias|sinks|\._?b_[A-Za-z]+$", name)):
                weight += 0.3 * torch.randn_like(weight)
    return model.eval()


def transformers_model(family="llama", *, seed=0, biases=False, **settings):
    """A plain Transformers model. The same arguments give the same weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | settings)
    return _vary_norms(
        AutoModelForCausalLM.from_config(config, attn_implementation="eager"), biases
    )


def bridge(family="llama", *, chat=False, dtype=torch.float32, **settings):
    """A `TransformerBridge` around `transformers_model`."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    inner = transformers_model(family, **settings).to(DEVICE, dtype)
    return build_bridge_from_module(
        inner,
        type(inner).__name__,
        hf_config=inner.config,
        tokenizer=tokenizer(chat),
        model_name=f"tiny-{family}",
    )


def hooked(*, chat=False, seed=0, biases=False, **settings):
    """A `HookedTransformer`, like gpt2 unless `settings` say otherwise."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    sizes = {"n_layers": LAYERS, "d_model": WIDTH, "d_head": 24, "n_ctx": CONTEXT, "d_vocab": VOCAB}
    usual = {"act_fn": "gelu", "initializer_range": 0.15, "model_name": "tiny-hooked"}
    config = HookedTransformerConfig(**sizes | usual | settings, seed=seed, device=DEVICE)
    return _vary_norms(HookedTransformer(config, tokenizer=tokenizer(chat)), biases)


def save_folder(folder, family="llama", *, chat=False, **settings):
    """A model on disk, for `pdsf.load` and the command line."""
    transformers_model(family, **settings).save_pretrained(folder)
    tokenizer(chat).save_pretrained(folder)
    return folder
