"""Anchors for prompts and tensors that a fit has not seen, chosen as it chose its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.arguments import as_list
from pdsf_lens.decomposition.vectors import unit
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.anchors import standard_tokens
from pdsf_lens.fitted.fit import Fit
from pdsf_lens.fitted.residuals import PROBES
from pdsf_lens.models.adapter import Model, tolerance_of
from pdsf_lens.models.tokenizing import Encoding, token_ids


def encoding_of(fit: Fit, model: Model) -> Encoding:
    """How the fit's prompts became tokens."""
    return Encoding.noted_in(model, fit.residuals.source)


def tolerance(fit: Fit, model: Model) -> float:
    """How far rounding, in the fit or in `model`, may move a state relative to its norm."""
    fitted_in = getattr(torch, fit.residuals.source.get("dtype", model.dtype_name))
    return max(model.tolerance, tolerance_of(fitted_in))


def _anchored_on_tokens(fit: Fit, model: Model) -> bool:
    """Whether the fitted anchors are their tokens' directions, as new prompts' will be."""
    held = fit.residuals
    if fit.anchor == "none" or ("model" in held.source and not held.anchors[fit.anchor].own):
        return True
    if (tokens := fit.residuals.tokens) is None:
        return False
    gaps = directions_of(fit, model, tokens[:PROBES]).to(fit.directions) - fit.directions[:PROBES]
    return bool(gaps.norm(dim=-1).max() <= tolerance(fit, model))


def directions_of(fit: Fit, model: Model, tokens: Int[Tensor, "*b"]) -> Float[Tensor, "*b d_model"]:
    """The tokens' directions under the fit's method; zero if it has no anchor."""
    return model.head.directions(tokens, raw=fit.method.raw_rows) * (fit.anchor != "none")


def check_token_anchors(fit: Fit, model: Model) -> None:
    """Refuse a fit whose anchors no model can give to other prompts."""
    if not _anchored_on_tokens(fit, model):
        raise Refusal(
            "This lens is anchored on directions of your own, so the model cannot supply anchors "
            "for it. Use lens.split(tensor, layer, directions), or give Residuals tokens= alone."
        )


def anchors_of(
    fit: Fit, model: Model, final: Float[Tensor, "prompt d_model"], texts: Sequence[str]
) -> Float[Tensor, "prompt d_model"]:
    """The directions of any prompts' anchors."""
    check_token_anchors(fit, model)
    if fit.anchor == "given":
        return directions_of(fit, model, tokens_given_for(fit, texts))
    named = standard_tokens(model, final, texts)
    return directions_of(fit, model, named.get(fit.anchor, named["predicted"]))


def tokens_given_for(fit: Fit, texts: Sequence[str]) -> Int[Tensor, "prompt"]:
    """The tokens that the user anchored these texts on."""
    given, fitted = fit.residuals.tokens, fit.residuals.texts
    assert given is not None
    if len(given.unique()) == 1:
        return given[:1].repeat(len(texts))
    known: dict[str, set[int]] = {}
    for text, token in zip(fitted or (), given.tolist(), strict=False):
        known.setdefault(text, set()).add(token)
    if unclear := [text for text in texts if len(known.get(text, ())) != 1]:
        raise Refusal(
            f"This lens is anchored on tokens given per prompt, and has no single one for "
            f"{unclear[0]!r}. Use the fitted prompts, or lens.split(tensor, layer, tokens)."
        )
    return given.new_tensor([min(known[text]) for text in texts])


def anchors_for(
    fit: Fit, model: Model | None, shape: torch.Size, tokens: Any
) -> Float[Tensor, "... d"]:
    """An anchor for each vector of a tensor. `tokens` covers its leading axes, from the first."""
    d_model = fit.directions.shape[-1]
    if shape[-1:] != (d_model,):
        raise Refusal(f"Expected a tensor of shape [..., {d_model}]; got {list(shape)}.")
    if fit.anchor == "none":
        anchors = torch.zeros(d_model)
    elif tokens is None:
        raise Refusal("Say which tokens the tensor is anchored on.")
    elif torch.is_tensor(tokens) and tokens.is_floating_point() and tokens.shape[-1:] == shape[-1:]:
        anchors = unit(fit.method.visible(tokens))
    elif model is None:
        anchors = _stored_directions(fit, tokens)
    else:
        anchors = directions_of(fit, model, token_ids(model, tokens))
    given, wanted = anchors.shape[:-1] if anchors.numel() > d_model else (), shape[:-1]
    if len(given) > len(wanted) or any(g not in (1, wanted[i]) for i, g in enumerate(given)):
        raise Refusal(
            f"tokens has shape {list(given)}, which is not how {list(wanted)} begins. Give one "
            "token, one per row, or one per row and position."
        )
    places = range(len(wanted) - len(given) + 1)
    if len(given) and sum(wanted[i : i + len(given)] == given for i in places) > 1:
        raise Refusal(
            f"tokens has shape {list(given)}, which fits more than one place in {list(wanted)}. "
            "Give it an axis of length 1 wherever it does not vary, as in tokens[:, None] or "
            "tokens[None]."
        )
    return anchors.reshape(*given, *[1] * (len(wanted) - len(given)), d_model).expand(shape)


def _stored_directions(fit: Fit, tokens: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch d_model"]:
    """Without a model, the only tokens with a known direction are the fit's own anchors."""
    if (known := fit.residuals.tokens) is not None and np.array(as_list(tokens)).dtype.kind == "i":
        matches = torch.as_tensor(tokens).to(known)[..., None] == known
        if matches.any(dim=-1).all():
            return fit.directions[matches.int().argmax(dim=-1)]
    raise Refusal(
        "Without a model, only the fitted anchors' ids are known. Use Lens.load(path, model)."
    )
