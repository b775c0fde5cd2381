"""Results that show what lies inside the bins."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go

from pdsf_lens.arguments import Layer
from pdsf_lens.plots import inside
from pdsf_lens.results.base import Result, layer_table, pick, some_layers


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Result):
    """Each bin's share of ‖h‖² by `layer` and `position`, with the `token` and its `prediction`.

    >>> figure = lens.trace("The capital of France is").plot()
    """

    title = "Each bin's share of the state, averaged over tokens"
    reading = (
        "Each position is anchored on its own prediction but cut by bases fitted on last tokens; "
        "chance is the share of a random subspace of the same rank."
    )

    def summary(self) -> pd.DataFrame:
        """Mean shares at a few layers, beside chance."""
        means = some_layers(self.frame).groupby(["layer", "bin"], sort=False)[["value", "chance"]]
        named = means.mean().set_axis(["observed", "chance"], axis=1).reset_index()
        return layer_table(named.melt(["layer", "bin"], var_name="variant"), ["bin", "variant"])

    def plot(self) -> go.Figure:
        """A token × layer heat map for each bin."""
        return inside.token_map(self.frame)


@dataclass(frozen=True, eq=False, repr=False)
class Readout(Result):
    """The `token`s that each `bin` promotes and suppresses, with the `value` added to the logit.

    >>> list(lens.readout("The capital of France is", layer=-1).summary().columns)
    ['promotes', 'suppresses']
    """

    title = "Tokens that each part promotes and suppresses"
    reading = (
        "This reads each part straight through the unembedding, skipping the later blocks; the "
        "random bin shows what arbitrary directions look like."
    )

    def summary(self) -> pd.DataFrame:
        """The tokens, strongest first."""
        tokens = self.frame.groupby(["bin", "effect"], sort=False)["token"]
        return tokens.agg(lambda column: " ".join(map(repr, column))).unstack(sort=False)

    def plot(self) -> go.Figure:
        """The tokens as bars."""
        return inside.labelled_bars(self.frame, title=self.title, label="token", axis="logit added")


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
        frame = some_layers(self.frame)
        squares = (frame["x"] ** 2 + frame["y"] ** 2).groupby(
            [frame["layer"], frame["bin"]], sort=False
        )
        return layer_table((squares.mean() ** 0.5).reset_index(name="value"), ["bin"])

    def plot(self, *, layer: Layer | None = None) -> go.Figure:
        """Prompts coloured by group, with a slider that starts at `layer`."""
        return inside.prompts_in_bins(self.frame, self._block(layer))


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

    def plot(self, *, axis: int = 0) -> go.Figure:
        """The prompts at both ends of one axis, as bars."""
        frame, title = pick(self.frame, "axis", axis), f"Prompts at both ends of axis {axis}"
        return inside.labelled_bars(frame, title=title, label="text", axis="coordinate")
