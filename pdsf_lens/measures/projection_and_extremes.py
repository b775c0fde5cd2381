"""Where each fitted prompt lies along the bins' axes."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch
from torch import Tensor

from pdsf_lens.arguments import Layer, Layers, whole_number
from pdsf_lens.decomposition.pca import centre, rank_of
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.fit import Fit
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.plots.tokens_and_prompts import labelled_bars, prompts_in_bins
from pdsf_lens.results.result import Names, Result, layer_table, pick, some_layers, tidy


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
        raise Refusal("No bin has two axes at these layers. Fit on more prompts.")
    return Projection(_labelled(fit, pd.concat(frames, ignore_index=True)), fit.provenance())


@dataclass(frozen=True, eq=False, repr=False)
class Projection(Result):
    """Every fitted prompt at `x` and `y`, the first two axes of each bin, by layer.

    >>> figure = lens.projection().plot(layer=1)
    """

    title = "Spread of the prompts on each bin's first two axes"
    reading = (
        "The figure shows only two axes of each bin, so test any grouping that you see in it with "
        "lens.discrimination()."
    )

    def summary(self) -> pd.DataFrame:
        """The root-mean-square distance from the centre, at a few layers."""
        frame = some_layers(self.frame.assign(square=self.frame["x"] ** 2 + self.frame["y"] ** 2))
        squares = frame.groupby(["layer", "bin"], sort=False)["square"]
        return layer_table((squares.mean() ** 0.5).reset_index(name="value"), ["bin"])

    def plot(
        self, *, layer: Layer | None = None, slider: bool = True, bins: Names = None
    ) -> go.Figure:
        """Prompts at `layer`, coloured by group, with a `slider` to reach the other layers."""
        shown, frame = self._block(layer), pick(self.frame, "bin", bins)
        return prompts_in_bins(pick(frame, "layer", None if slider else shown), shown)


def extremes(fit: Fit, layer: Any, count: int) -> Extremes:
    """The prompts at both ends of each axis of D and S."""
    count = whole_number("count", count)
    block, frames, count = fit.block(layer), [], min(count, len(fit.directions) // 2)
    for bin, scores in list(_scores(fit, block).items())[:2]:
        order = scores.T.argsort(dim=-1)
        ends = torch.cat([order.flip(-1)[:, :count], order[:, :count]], dim=-1)
        axes = {"axis": range(len(order)), "end": ["high", "low"], "rank": range(count)}
        frame = tidy(scores.T.gather(-1, ends), bin=[bin], **axes)
        frames.append(frame.assign(layer=block, prompt=ends.flatten().cpu().numpy()))
    frame = _labelled(fit, pd.concat(frames, ignore_index=True))
    return Extremes(frame, fit.provenance(layers=[block]))


@dataclass(frozen=True, eq=False, repr=False)
class Extremes(Result):
    """The prompts at the high and low `end` of each `axis` of D and S.

    >>> figure = lens.extremes(layer=-1).plot(axis=1)
    """

    title = "Prompts at both ends of each axis"
    reading = (
        "What the ends have in common suggests what an axis tracks; every axis has ends, so treat "
        "it as a guess to test."
    )

    def summary(self) -> pd.DataFrame:
        """The most extreme prompt at each end."""
        first = self.frame[self.frame["rank"] == 0]
        return first.pivot(index=["bin", "axis"], columns="end", values="text")

    def plot(self, *, axis: int = 0, bins: Names = None) -> go.Figure:
        """The prompts at both ends of one axis, as bars."""
        frame, title = pick(self.frame, "axis", axis), f"Prompts at both ends of axis {axis}"
        return labelled_bars(pick(frame, "bin", bins), title=title, label="text", axis="coordinate")


def _scores(fit: Fit, block: int) -> dict[str, Tensor]:
    """The fitted prompts' centred coordinates in D, S and the start of F."""
    rest, (row,) = centre(Cloud.of(fit, [block]).rest[0]), fit.rows([block])
    bases = {bin.removesuffix("-topK"): basis[row] for bin, basis in fit.bases.items()}
    return {bin: rest @ basis[:, : rank_of(basis)].to(rest) for bin, basis in bases.items()}


def _labelled(fit: Fit, frame: pd.DataFrame) -> pd.DataFrame:
    residuals, n = fit.residuals, len(fit.directions)
    texts = residuals.texts or [f"prompt {i}" for i in range(n)]
    more: dict[str, Any] = {}
    if residuals.rows is not None:  # a row is labelled by its token, and `prompt` is not its number
        more = {name: residuals.rows[name] for name in ("position", "token", "prompt")}
        texts = [
            f"[{token}] at {at} of: {text}"
            for at, token, _, text in zip(*more.values(), texts, strict=True)
        ]
    columns = {"text": texts, "group": residuals.groups or ["all prompts"] * n, **more}
    return frame.assign(**{k: frame["prompt"].map(dict(enumerate(v))) for k, v in columns.items()})
