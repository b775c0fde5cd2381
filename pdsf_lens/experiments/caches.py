"""Finding each prompt's last state in an `ActivationCache`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pdsf_lens.models.base import Model
from pdsf_lens.prompts import PromptSet

_REMEDY = "Say where each prompt ends, with prompts=, mask= or positions=."


def _padding(held: Any, model: Model, shape: torch.Size) -> Bool[Tensor, "prompt pos"] | None:
    """Which positions hold the padding token, if the cache has the embeddings to tell."""
    if "hook_embed" not in held:
        return None
    with torch.no_grad():
        pad = model.module.embed(
            torch.tensor([[model.tokenizer.pad_token_id]], device=model.device)
        )
    embedded = held["hook_embed"].reshape(shape).to(pad).float()
    return (F.cosine_similarity(embedded, pad.float(), dim=-1) > 0.9999) | ~embedded.any(dim=-1)


def _ends(
    held: Any, model: Model, shape: torch.Size, prompts: PromptSet | None
) -> Int[Tensor, "prompt"]:
    n, width = shape[:2]
    last, padding = torch.full((n,), width - 1), _padding(held, model, shape)
    if n == 1 or (padding is not None and not padding[:, -1].any()):
        return last
    if prompts is None:
        if padding is None and width == 1:
            return last
        raise ValueError(f"The cache's last position may be padding. {_REMEDY}")
    if len(prompts) != n:
        raise ValueError(f"The cache holds {n} prompts, but {len(prompts)} were given.")
    encoded = model.tokenizer(list(prompts.texts), add_special_tokens=False)["input_ids"]
    lengths = torch.tensor([len(ids) for ids in encoded])
    if lengths.min() == lengths.max() or (
        padding is None and model.tokenizer.padding_side == "left"
    ):
        return last
    if width - lengths.max() not in (0, 1):  # with or without BOS
        raise ValueError(
            f"The cache has {width} positions, but the longest prompt has {lengths.max()} tokens. "
            "Cache every position, or say where each prompt ends with mask= or positions=."
        )
    return last - (lengths.max() - lengths)


def last_states(
    cache: Any, model: Model, prompts: PromptSet | None, mask: Tensor | None, positions: Any
) -> tuple[list[int], Float[Tensor, "layer prompt d_model"]]:
    """The cached blocks, and their `resid_post` at the end of each prompt."""
    held, found = getattr(cache, "cache_dict", cache), {}
    for layer in range(model.n_layers):
        for name in (f"blocks.{layer}.hook_out", f"blocks.{layer}.hook_resid_post"):
            if name in held:
                found[layer] = held[name].detach().reshape(-1, *held[name].shape[-2:])
    if not found:
        raise ValueError("The cache holds no resid_post. Widen the names_filter of run_with_cache.")
    shape = next(iter(found.values())).shape
    if positions is not None:
        ends = torch.as_tensor(positions).cpu().flatten()
    elif mask is not None:
        if mask.shape != shape[:2]:
            raise ValueError(f"mask must have shape {list(shape[:2])}; got {list(mask.shape)}.")
        ends = mask.cpu().long().cumsum(dim=-1).argmax(dim=-1)
    else:
        ends = _ends(held, model, shape, prompts)
    if len(ends) not in (1, shape[0]) or ((ends >= shape[1]) | (ends < -shape[1])).any():
        raise ValueError(
            f"Give one position under {shape[1]}, or one for each of {shape[0]} prompts."
        )
    rows = torch.arange(shape[0])
    return list(found), torch.stack([s[rows, ends].to(model.device) for s in found.values()])
