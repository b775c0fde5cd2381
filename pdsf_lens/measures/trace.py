"""Each bin's share of the state at every token of one text."""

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
from pdsf_lens.models.token_text import decode_text, token_labels
from pdsf_lens.plots.style import plain
from pdsf_lens.plots.tokens_and_prompts import token_map
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.result import Names, Result, layer_table, pick, some_layers, tidy


def trace(live: FittedModel, text: Any, layers: Layers) -> Trace:
    """Each bin's share of the state at every token, anchored on that position's prediction."""
    fit, blocks, prompt = live.fit, live.fit.blocks(layers), one_prompt(text)
    with live.running() as model:
        (ids,) = live.encode(model, prompt)
        ((_, states, final),) = capture_positions(model, [ids], [np.arange(len(ids))], blocks)
        predicted = rank_tokens(model, final)[0]
        anchors = directions_of(fit, model, predicted)
    parts, bins = split(states, fit.subspaces(blocks), anchors), (*PARTS, *fit.own_bins)
    shares = torch.stack([length(parts[bin]) / length(parts.state) for bin in bins], dim=1)
    chance = torch.stack([fit.subspaces(blocks).chance(bin) for bin in bins], dim=1)
    frame = tidy(shares.square(), layer=blocks, bin=bins, position=range(len(ids)))
    frame = frame.assign(
        token=token_labels(model, ids) * chance.numel(),
        prediction=[decode_text(model, [token]) for token in predicted.tolist()] * chance.numel(),
        chance=np.repeat(chance.tolist(), len(ids)),
    )
    return Trace(frame, fit.provenance(model.provenance()), prompt.texts[0])


@dataclass(frozen=True, eq=False, repr=False)
class OfOnePrompt(Result):
    """A result whose table and figure print its `prompt`. Older files have none."""

    prompt: str = ""

    def _quoted(self, title: str) -> str:
        return f"{title}: “{self.prompt}”" if self.prompt else title

    def _with_prompt(self, figure: go.Figure) -> go.Figure:
        lines = plain(self.prompt, 70)
        room = 17 * (lines.count("<br>") + 1)
        return figure.update_layout(
            title={"subtitle_text": lines, "y": 1, "yanchor": "top", "pad_t": 20},
            margin_t=figure.layout.margin.t + room,
            height=figure.layout.height + room,
        )


@dataclass(frozen=True, eq=False, repr=False)
class Trace(OfOnePrompt):
    """Each bin's share of ‖h‖² by `layer` and `position`, with the `token` and its `prediction`.

    Tokens that share a character are labelled `首 (1/2)` and `首 (2/2)`. A prediction that is only
    part of a character shows its bytes, as in `⟨E9 A6⟩`.

    >>> figure = lens.trace("The capital of France is").plot()
    """

    reading = (
        "Each position is anchored on its own prediction but cut by the lens's own bases; "
        "chance is the share of a random subspace of the same rank."
    )

    @property
    def title(self) -> str:
        return self._quoted("Each bin's share of the state, averaged over tokens")

    def summary(self) -> pd.DataFrame:
        """Mean shares at a few layers, beside chance."""
        means = some_layers(self.frame).groupby(["layer", "bin"], sort=False)[["value", "chance"]]
        named = means.mean().set_axis(["observed", "chance"], axis=1).reset_index()
        return layer_table(named.melt(["layer", "bin"], var_name="variant"), ["bin", "variant"])

    def plot(self, *, bins: Names = None) -> go.Figure:
        """A token × layer heat map for each bin."""
        return self._with_prompt(token_map(pick(self.frame, "bin", bins)))


def one_prompt(text: Any) -> PromptSet:
    """The text as a set of one prompt."""
    if len(prompts := PromptSet.of(text)) != 1:
        raise Refusal(f"Give one text here; got {len(prompts)}.")
    return prompts
