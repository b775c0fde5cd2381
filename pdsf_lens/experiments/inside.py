"""Looking inside the bins: by token, through the unembedding, and prompt by prompt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pdsf_lens.arguments import Layers, whole_number
from pdsf_lens.experiments.fitting import Fit
from pdsf_lens.experiments.measuring import over_layers
from pdsf_lens.experiments.splitting import directions_of, observe, split, subspaces
from pdsf_lens.geometry.estimates import Estimate, points
from pdsf_lens.geometry.pca import centre, dot, length, rank_of
from pdsf_lens.geometry.subspaces import PARTS, named_bins
from pdsf_lens.models.capture import capture_positions, rank_tokens
from pdsf_lens.models.head import Head
from pdsf_lens.models.text import decode_text
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.inside import Extremes, Projection, Readout, Trace
from pdsf_lens.results.measures import Measure


def _one(text: Any) -> PromptSet:
    if len(prompts := PromptSet.of(text)) != 1:
        raise ValueError(f"Give one text here; got {len(prompts)}.")
    return prompts


def _tidy(values: Tensor, **axes: Sequence[Any]) -> pd.DataFrame:
    """A tensor as a frame, with a column for each axis and one for the value."""
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
    return pd.DataFrame({"value": values.double().flatten().cpu().numpy()}, index).reset_index()


def trace(fit: Fit, text: Any, layers: Layers) -> Trace:
    """Each bin's share of the state at every token, anchored on that position's prediction."""
    blocks, shares, chance = fit.blocks(layers), [], []
    with fit.running() as model:
        (ids,) = fit.encode(model, _one(text))
        states, final = capture_positions(model, ids, blocks)
        predicted = rank_tokens(model, final)[0]
        anchors = directions_of(fit, Head(model), predicted)
    for block, layer_states in zip(blocks, states, strict=True):
        bases = fit.subspaces([block]).at(0)
        parts = split(layer_states, bases, anchors)
        shares.append(torch.stack([length(parts[bin]) / length(parts.state) for bin in PARTS]))
        chance.append([bases.rank(bin) / (bases.d_model - bases.centred) for bin in PARTS])
    frame = _tidy(torch.stack(shares).square(), layer=blocks, bin=PARTS, position=range(len(ids)))
    for name, tokens in (("token", ids), ("prediction", predicted.tolist())):
        frame[name] = frame["position"].map(
            dict(enumerate(decode_text(model, [t]) for t in tokens))
        )
    return Trace(frame.assign(chance=np.repeat(chance, len(ids))), fit.provenance())


def readout(fit: Fit, text: Any, layer: Any, bins: Any, top: int) -> Readout:
    """The tokens that each part of one prompt's state raises and lowers most."""
    top = whole_number("top", top)
    block, model, bins = fit.block(layer), fit.model(), named_bins(bins)
    states, anchors = observe(fit, _one(text), [block])
    parts, head = split(states[0], subspaces(fit, [block]).at(0), anchors), Head(model)
    logits = head.read(torch.cat([parts[bin] for bin in bins]) * head.scale(parts.state))
    logits = logits[:, : len(model.tokenizer)]
    top = min(top, logits.shape[-1])
    tokens = torch.stack([logits.topk(top).indices, logits.topk(top, largest=False).indices], dim=1)
    values = logits.gather(-1, tokens.flatten(1))
    frame = _tidy(values, bin=bins, effect=["promotes", "suppresses"], rank=range(top))
    ids = tokens.flatten().tolist()
    frame = frame.assign(layer=block, token=[decode_text(model, [t]) for t in ids], token_id=ids)
    return Readout(
        frame[frame["value"] != 0].reset_index(drop=True), fit.provenance(layers=[block])
    )


def contributions(fit: Fit, layers: Layers) -> Measure:
    """What each part adds to the predicted logit, and to its lead over the runner-up."""
    head, held = Head(fit.model()), fit.residuals.held_anchors()
    targets = {
        name: head.gradients(anchor.tokens).to(fit.directions)
        for name in ("predicted", "runner-up")
        if (anchor := held.get(name)) is not None and anchor.tokens is not None
    }
    if "predicted" not in targets:
        raise ValueError("Contributions need the predicted tokens: pass tokens= to Residuals.")
    readers = {"predicted logit": targets["predicted"]}
    if "runner-up" in targets:
        readers["lead over the runner-up"] = targets["predicted"] - targets["runner-up"]

    def estimate(chunk: Sequence[int]) -> Iterator[Estimate]:
        parts = split(fit.states(chunk), fit.subspaces(chunk), fit.directions)
        scale = head.scale(parts.state)
        sources = {"observed": {b: b for b in PARTS}, "random bin": dict.fromkeys("DS", "random")}
        for variant, bins in sources.items():
            table = {
                (bin, name): (dot(parts[source], reader) * scale).mean(dim=(1, 2))
                for bin, source in bins.items()
                for name, reader in readers.items()
            }
            yield from points(variant, table)

    frame = over_layers(fit, "contributions", fit.blocks(layers), estimate)
    return Measure(frame, fit.provenance(), "contributions", "")


def _scores(fit: Fit, block: int) -> dict[str, Tensor]:
    """The fitted prompts' centred coordinates in D, S and the start of F."""
    rest, (row,) = centre(fit.cloud([block]).rest[0]), fit.rows([block])
    bases = {bin.removesuffix("-topK"): basis[row] for bin, basis in fit.bases.items()}
    return {bin: rest @ basis[:, : rank_of(basis)].to(rest) for bin, basis in bases.items()}


def _labelled(fit: Fit, frame: pd.DataFrame) -> pd.DataFrame:
    residuals, n = fit.residuals, len(fit.directions)
    texts = residuals.prompts.texts if residuals.prompts else [f"prompt {i}" for i in range(n)]
    columns = {"text": texts, "group": residuals.groups or ["all prompts"] * n}
    return frame.assign(**{k: frame["prompt"].map(dict(enumerate(v))) for k, v in columns.items()})


def projection(fit: Fit, layers: Layers) -> Projection:
    """Every fitted prompt on the first two axes of D, S and F."""
    frames = [
        pd.DataFrame(scores[:, :2].cpu().numpy(), columns=["x", "y"])
        .reset_index(names="prompt")
        .assign(layer=block, bin=bin)
        for block in fit.blocks(layers)
        for bin, scores in _scores(fit, block).items()
        if scores.shape[1] >= 2
    ]
    if not frames:
        raise ValueError("No bin has two axes at these layers. Fit on more prompts.")
    return Projection(_labelled(fit, pd.concat(frames, ignore_index=True)), fit.provenance())


def extremes(fit: Fit, layer: Any, count: int) -> Extremes:
    """The prompts at both ends of each axis of D and S."""
    count = whole_number("count", count)
    block, frames, count = fit.block(layer), [], min(count, len(fit.directions) // 2)
    for bin, scores in list(_scores(fit, block).items())[:2]:
        order = scores.T.argsort(dim=-1)
        ends = torch.cat([order.flip(-1)[:, :count], order[:, :count]], dim=-1)
        axes = {"axis": range(len(order)), "end": ["high", "low"], "rank": range(count)}
        frame = _tidy(scores.T.gather(-1, ends), bin=[bin], **axes)
        frames.append(frame.assign(layer=block, prompt=ends.flatten().cpu().numpy()))
    frame = _labelled(fit, pd.concat(frames, ignore_index=True))
    return Extremes(frame, fit.provenance(layers=[block]))
