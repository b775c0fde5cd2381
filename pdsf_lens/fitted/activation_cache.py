"""Finding each prompt's last state in an `ActivationCache`.

A cache does not say where its padding is, or how its texts were tokenized. Given the prompts, the
shortest is run alone under each possible encoding, and looked for at both ends of its row.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.errors import Refusal
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.capture import capture
from pdsf_lens.models.sites import POST
from pdsf_lens.models.tokenizing import Encoding
from pdsf_lens.prompts import PromptSet

Resid = Float[Tensor, "prompt pos d_model"]


def _unpadded(held: Any, model: Model, resid: Resid) -> bool:
    """Whether the cache itself shows that no row ends in padding."""
    if len(resid) == 1 or model.embed_hook not in held or model.tokenizer.pad_token_id is None:
        return len(resid) == 1
    pad = model.module.embed(torch.tensor([[model.tokenizer.pad_token_id]], device=model.device))
    last = held[model.embed_hook][:, -1].to(pad).float()
    return bool(((F.cosine_similarity(last, pad[0].float()) < 0.9999) & last.any(dim=-1)).all())


def _recognise(
    model: Model, prompts: PromptSet, layer: int, resid: Resid, ends: Tensor | None
) -> tuple[Encoding | None, Int[Tensor, "prompt"] | None]:
    """The encoding and the ends under which the shortest prompt's own state is in the cache."""
    if len(prompts) != len(resid):
        raise Refusal(f"The cache holds {len(resid)} prompts, but {len(prompts)} were given.")
    found: tuple[Encoding | None, Tensor | None] = None, ends
    closest, width = model.tolerance, resid.shape[1]
    for encoding in Encoding.possible(model, prompts):
        ids = encoding.encode(model, prompts)
        lengths = torch.tensor([len(row) for row in ids])
        row = int(lengths.argmin())
        own = capture(model, [ids[row]], [layer])[0][0, 0]
        sides = [torch.full_like(lengths, width - 1)] + [lengths - 1] * int(lengths.max() <= width)
        for side in sides if ends is None else [ends]:
            error = float((resid[row, side[row]].to(own) - own).norm() / own.norm())
            if error < closest:
                closest, found = error, (encoding, side)
    return found


def _given_ends(resid: Resid, mask: Tensor | None, positions: Any) -> Int[Tensor, "prompt"] | None:
    n, width = resid.shape[:2]
    if positions is not None:
        ends = torch.as_tensor(positions).cpu().flatten()
        if len(ends) not in (1, n) or ((ends >= width) | (ends < -width)).any():
            raise Refusal(f"Give one position under {width}, or one for each of {n} prompts.")
        return ends.expand(n)
    if mask is not None and mask.shape != (n, width):
        raise Refusal(f"mask must have shape {[n, width]}; got {list(mask.shape)}.")
    return None if mask is None else mask.cpu().long().cumsum(dim=-1).argmax(dim=-1)


def _cached(held: Any, model: Model, site: str) -> dict[int, Resid]:
    """A site's activations by block, under its usual name or a bridge's own."""
    found = {}
    for layer in range(model.n_layers):
        usual = f"blocks.{layer}.hook_{site}"
        for name in (getattr(model.points.get(usual), "name", None), usual):
            if name in held:
                found[layer] = held[name].detach().reshape(-1, *held[name].shape[-2:])
    return found


def last_states(
    cache: Any, model: Model, prompts: PromptSet | None, mask: Tensor | None, positions: Any
) -> tuple[list[int], Float[Tensor, "layer prompt d_model"], Tensor | None, Encoding | None]:
    """The cached blocks and their states at each prompt's end.

    After them come the last block's output and the encoding, if the cache shows those.
    """
    held = getattr(cache, "cache_dict", cache)
    if not (found := _cached(held, model, model.site)):
        raise Refusal(f"The cache holds no {model.site}. Widen the names_filter of run_with_cache.")
    top = max(found)
    encoding, ends = None, _given_ends(found[top], mask, positions)
    if ends is None and _unpadded(held, model, found[top]):
        ends = torch.full((len(found[top]),), -1)
    if prompts is not None:
        encoding, ends = _recognise(model, prompts, top, found[top], ends)
    if ends is None:
        raise Refusal(
            "The cache's last position may be padding. Cache every position, and say where each "
            f"prompt ends with {'' if prompts else 'prompts=, '}mask= or positions=."
        )
    rows, final = torch.arange(len(ends)), _cached(held, model, POST).get(model.n_layers - 1)
    states = torch.stack([resid[rows, ends].to(model.device) for resid in found.values()])
    return list(found), states, None if final is None else final[rows, ends].to(states), encoding
