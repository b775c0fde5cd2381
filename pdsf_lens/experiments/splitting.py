"""Splitting states with a fit: finding their anchors, and F-dynamic when it is first needed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pdsf_lens.arguments import SEED, as_list
from pdsf_lens.experiments.anchors import standard_tokens
from pdsf_lens.experiments.fitting import Fit, stack_padded
from pdsf_lens.geometry.frames import Frames
from pdsf_lens.geometry.parts import Parts
from pdsf_lens.geometry.pca import unit
from pdsf_lens.geometry.subspaces import Subspaces, visible
from pdsf_lens.geometry.temporal import dynamic_basis
from pdsf_lens.models.batching import Indices, in_batches, plan, row_limit
from pdsf_lens.models.capture import capture
from pdsf_lens.models.decode import decode
from pdsf_lens.models.head import Head
from pdsf_lens.models.passes import Recorder
from pdsf_lens.models.streams import Reader
from pdsf_lens.models.text import token_ids
from pdsf_lens.progress import progress
from pdsf_lens.prompts import PromptSet

# The paper's length of generation, and enough prompts for 16,000 steps against a rank of 64.
DYNAMIC_STEPS = 64
DYNAMIC_PROMPTS = 256


def subspaces(fit: Fit, blocks: Sequence[int]) -> Subspaces:
    """These blocks' bases. Asking for F-dynamic fits it, in one generation, where it is missing."""

    @cache
    def dynamic() -> Float[Tensor, "layer d_model rank"]:
        if missing := [block for block in blocks if block not in fit.dynamic]:
            fit_dynamic(fit, missing, None, None)
        return stack_padded([fit.dynamic[block][None] for block in blocks])

    return replace(fit.subspaces(blocks), dynamic=dynamic)


def split(
    states: Float[Tensor, "*batch d_model"], bases: Subspaces, anchors: Tensor, seed: int = SEED
) -> Parts:
    """The parts of captured states, on their own device."""
    state = visible(states, centred=bases.centred)
    return Parts(state, Frames(bases.to(state), anchors.to(state), seed))


def directions_of(fit: Fit, head: Head, tokens: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch d"]:
    """The tokens' directions under the fit's method; zero if it has no anchor."""
    return head.directions(tokens, raw=fit.method == "paper") * (fit.anchor != "none")


def anchors_of(
    fit: Fit, head: Head, final: Float[Tensor, "prompt d_model"], texts: Sequence[str]
) -> Float[Tensor, "prompt d_model"]:
    """The directions of any prompts' anchors, chosen as the fit chose its own."""
    if not fit.anchored_on_tokens(head):
        raise ValueError(
            "This lens is anchored on directions of your own, so the model cannot supply anchors "
            "for it. Use lens.split(tensor, layer, directions), or give Residuals tokens= alone."
        )
    if fit.anchor != "given":
        named = standard_tokens(head.model, final, texts)
        return directions_of(fit, head, named.get(fit.anchor, named["predicted"]))
    given, fitted = fit.residuals.tokens, fit.residuals.prompts
    assert given is not None
    if len(given.unique()) == 1:
        return directions_of(fit, head, given[:1].expand(len(texts)))
    known: dict[str, set[int]] = {}
    for text, token in zip(fitted.texts if fitted else (), given.tolist(), strict=False):
        known.setdefault(text, set()).add(token)
    if unclear := [text for text in texts if len(known.get(text, ())) != 1]:
        raise ValueError(
            f"This lens is anchored on tokens given per prompt, and has no single one for "
            f"{unclear[0]!r}. Use the fitted prompts, or lens.split(tensor, layer, tokens)."
        )
    return directions_of(fit, head, torch.tensor([min(known[text]) for text in texts]))


def observe(
    fit: Fit, prompts: Any, blocks: Sequence[int]
) -> tuple[Float[Tensor, "layer prompt d_model"], Float[Tensor, "prompt d_model"]]:
    """Clean states and anchors: of the fitted prompts if `prompts` is None."""
    if prompts is None:
        return fit.residuals.states[fit.rows(blocks)], fit.directions
    prompts = PromptSet.of(prompts)
    with fit.running() as model:
        states, final = capture(model, fit.encode(model, prompts), blocks)
        return states, anchors_of(fit, Head(model), final, prompts.texts)


def split_tensor(
    fit: Fit, tensor: Float[Tensor, "*batch d_model"], block: int, tokens: Any
) -> Parts:
    """The parts of any tensor. `tokens` covers its leading axes, from the first on."""
    tensor, d_model = torch.as_tensor(tensor), fit.directions.shape[-1]
    if tensor.shape[-1:] != (d_model,):
        raise ValueError(f"Expected a tensor of shape [..., {d_model}]; got {list(tensor.shape)}.")
    if fit.anchor == "none":
        anchors = torch.zeros(d_model)
    elif tokens is None:
        raise ValueError("Say which tokens the tensor is anchored on.")
    elif (
        isinstance(tokens, Tensor)
        and tokens.is_floating_point()
        and tokens.shape[-1:] == (d_model,)
    ):
        anchors = unit(visible(tokens, centred=fit.centred))
    elif fit.module is None:
        anchors = _stored_directions(fit, tokens)
    else:
        model = fit.model()
        anchors = directions_of(fit, Head(model), token_ids(model, tokens))
    given, wanted = anchors.shape[:-1], tensor.shape[:-1]
    if anchors.numel() == d_model:
        given = torch.Size()
    if len(given) > len(wanted) or any(
        g not in (1, w) for g, w in zip(given, wanted, strict=False)
    ):
        raise ValueError(
            f"tokens has shape {list(given)}, which is not how {list(wanted)} begins. Give one "
            "token, one per row, or one per row and position."
        )
    anchors = anchors.reshape(*given, *[1] * (len(wanted) - len(given)), d_model)
    return split(tensor, subspaces(fit, [block]).at(0), anchors.expand(tensor.shape))


def _stored_directions(fit: Fit, tokens: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch d_model"]:
    """Without a model, the only tokens with a known direction are the fit's own anchors."""
    if fit.residuals.tokens is not None and np.asarray(as_list(tokens)).dtype.kind == "i":
        matches = (
            torch.as_tensor(tokens).to(fit.residuals.tokens)[..., None] == fit.residuals.tokens
        )
        if matches.any(dim=-1).all():
            return fit.directions[matches.int().argmax(dim=-1)]
    raise ValueError(
        "Without a model, only the fitted anchors' ids are known. Use Lens.load(path, model)."
    )


def live_steps(lengths: Indices, steps: int, device: torch.device) -> Bool[Tensor, "row step"]:
    """The steps at which each row had not yet finished."""
    return torch.from_numpy(np.arange(steps) < lengths[:, None]).to(device)


def _clean_steps(
    fit: Fit, prompts: PromptSet, blocks: Sequence[int], steps: int | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """By batch: `[layer, prompt, step, d_model]` of clean generation, anchors, and live steps."""
    with fit.running() as model:
        if steps is None:
            room = model.cfg.n_ctx - max(map(len, fit.encode(model, prompts))) + 1
            steps = min(DYNAMIC_STEPS, room) if model.cfg.n_ctx > 0 else DYNAMIC_STEPS
        ids, head, count = fit.encode(model, prompts, steps), Head(model), steps
        reader = Reader(model, ids)
        batches = plan([len(row) for row in ids], lambda length: row_limit(model, length + count))

        def work(batch: Indices) -> tuple[Tensor, Tensor, Tensor]:
            context, recorder = reader.read(batch), Recorder(model, blocks, len(batch), count)
            lengths = decode(context, 1, count, recorder.after({}), tick=bar.update).lengths
            anchors = anchors_of(fit, head, context.final, [prompts.texts[i] for i in batch])
            states = torch.stack([*recorder.states.values()])
            return states, anchors, live_steps(lengths, count, model.device)

        with progress(len(batches) * count, "Fitting F-dynamic", "step") as bar:
            yield from (found for _, found in in_batches(batches, work))


def fit_dynamic(fit: Fit, blocks: Sequence[int], prompts: Any, steps: int | None) -> None:
    """Fit F-dynamic at these blocks on clean generation, by default from the fitted prompts."""
    if prompts is None:
        fit.model()
        if (fitted := fit.residuals.prompts) is None:
            raise ValueError(
                "These residuals came without prompts: call lens.fit_dynamic(prompts)."
            )
        prompts = fitted[:: -(-len(fitted) // DYNAMIC_PROMPTS)]
    states, anchors, live = zip(
        *_clean_steps(fit, PromptSet.of(prompts), blocks, steps), strict=True
    )
    for row, block in enumerate(blocks):
        bases = fit.subspaces([block]).at(0)
        parts = split(torch.cat([s[row] for s in states]), bases, torch.cat(anchors)[:, None])
        fit.dynamic[block] = dynamic_basis(parts.F, torch.cat(live), bases)
        fit.dynamic_fits[block] = {"prompts": len(parts.state), "max_new_tokens": live[0].shape[1]}
