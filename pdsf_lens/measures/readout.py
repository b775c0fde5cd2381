"""The parts of one state, read as tokens."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch

from pdsf_lens.arguments import whole_number
from pdsf_lens.decomposition.fit_and_split import split
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.measures.trace import OfOnePrompt, one_prompt
from pdsf_lens.models.token_text import decode_text
from pdsf_lens.plots.tokens_and_prompts import labelled_bars
from pdsf_lens.results.result import Names, pick, tidy

TITLE = "Tokens that each part promotes and suppresses"


def readout(live: FittedModel, text: Any, layer: Any, bins: Any, top: int) -> Readout:
    """The tokens that each part of one prompt's state raises and lowers most."""
    fit, top, prompt = live.fit, whole_number("top", top), one_prompt(text)
    block, bins = fit.block(layer), fit.subspaces(fit.layers).named(bins)
    with live.running() as model:
        states, anchors = live.observe_in(model, prompt, [block])
    parts, head = split(states[0], live.subspaces([block]).at(0), anchors), model.head
    logits = head.read(torch.cat([parts[bin] for bin in bins]) * head.scale(parts.state))
    logits = logits[:, : len(model.tokenizer)]
    top = min(top, logits.shape[-1])
    tokens = torch.stack([logits.topk(top).indices, logits.topk(top, largest=False).indices], dim=1)
    values = logits.gather(-1, tokens.flatten(1))
    frame = tidy(values, bin=bins, effect=["promotes", "suppresses"], rank=range(top))
    ids = tokens.flatten().tolist()
    frame = frame.assign(layer=block, token=[decode_text(model, [t]) for t in ids], token_id=ids)
    frame = frame[frame["value"] != 0].reset_index(drop=True)
    return Readout(frame, live.fit.provenance(model.provenance(), layers=[block]), prompt.texts[0])


@dataclass(frozen=True, eq=False, repr=False)
class Readout(OfOnePrompt):
    """The `token`s that each `bin` promotes and suppresses, with the `value` added to the logit.

    >>> list(lens.readout("The capital of France is", layer=-1).summary().columns)
    ['promotes', 'suppresses']
    """

    reading = (
        "This reads each part straight through the unembedding, skipping the later blocks; the "
        "random bin shows what arbitrary directions look like."
    )

    @property
    def title(self) -> str:
        return self._quoted(TITLE)

    def summary(self) -> pd.DataFrame:
        """The tokens, strongest first."""
        tokens = self.frame.groupby(["bin", "effect"], sort=False)["token"]
        return tokens.agg(lambda column: " ".join(map(repr, column))).unstack(sort=False)

    def plot(self, *, bins: Names = None) -> go.Figure:
        """The tokens as bars."""
        frame = pick(self.frame, "bin", bins)
        return self._with_prompt(
            labelled_bars(frame, title=TITLE, label="token", axis="logit added")
        )
