"""Each bin's share of the state at every token of one text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch

from pdsf_lens.arguments import Layers
from pdsf_lens.decomposition.fit_and_split import split
from pdsf_lens.decomposition.subspaces import PARTS
from pdsf_lens.decomposition.vectors import length
from pdsf_lens.errors import Refusal
from pdsf_lens.live.anchoring import directions_of
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.capture import capture_positions, rank_tokens
from pdsf_lens.models.tokenizing import decode_text
from pdsf_lens.plots.tokens_and_prompts import token_map
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.result import Names, Result, layer_table, pick, some_layers, tidy


def trace(live: FittedModel, text: Any, layers: Layers) -> Trace:
    """Each bin's share of the state at every token, anchored on that position's prediction."""
    fit, blocks = live.fit, live.fit.blocks(layers)
    with live.running() as model:
        (ids,) = live.encode(model, one_prompt(text))
        ((_, states, final),) = capture_positions(model, [ids], [np.arange(len(ids))], blocks)
        predicted = rank_tokens(model, final)[0]
        anchors = directions_of(fit, model, predicted)
    parts, bins = split(states, fit.subspaces(blocks), anchors), (*PARTS, *fit.own_bins)
    shares = torch.stack([length(parts[bin]) / length(parts.state) for bin in bins], dim=1)
    chance = torch.stack([fit.subspaces(blocks).chance(bin) for bin in bins], dim=1)
    frame = tidy(shares.square(), layer=blocks, bin=bins, position=range(len(ids)))
    for name, tokens in (("token", ids), ("prediction", predicted.tolist())):
        frame[name] = [decode_text(model, [token]) for token in tokens] * chance.numel()
    provenance = fit.provenance(model.provenance())
    return Trace(frame.assign(chance=np.repeat(chance.tolist(), len(ids))), provenance)


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Result):
    """Each bin's share of ‖h‖² by `layer` and `position`, with the `token` and its `prediction`.

    >>> figure = lens.trace("The capital of France is").plot()
    """

    title = "Each bin's share of the state, averaged over tokens"
    reading = (
        "Each position is anchored on its own prediction but cut by the lens's own bases; "
        "chance is the share of a random subspace of the same rank."
    )

    def summary(self) -> pd.DataFrame:
        """Mean shares at a few layers, beside chance."""
        means = some_layers(self.frame).groupby(["layer", "bin"], sort=False)[["value", "chance"]]
        named = means.mean().set_axis(["observed", "chance"], axis=1).reset_index()
        return layer_table(named.melt(["layer", "bin"], var_name="variant"), ["bin", "variant"])

    def plot(self, *, bins: Names = None) -> go.Figure:
        """A token × layer heat map for each bin."""
        return token_map(pick(self.frame, "bin", bins))


def one_prompt(text: Any) -> PromptSet:
    """The text as a set of one prompt."""
    if len(prompts := PromptSet.of(text)) != 1:
        raise Refusal(f"Give one text here; got {len(prompts)}.")
    return prompts
