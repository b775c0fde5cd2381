"""The parts that a lens hands out, which can show themselves as a table and as a figure."""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go
import torch

from pdsf_lens.decomposition.fit_and_split import Parts
from pdsf_lens.decomposition.subspaces import PARTS
from pdsf_lens.plots import markup
from pdsf_lens.plots.by_layer import by_layer
from pdsf_lens.results.result import Names, layer_table, pick, some_layers, tidy

TITLE = "Each part's share of the states' squared length"
READING = (
    "P lies along the anchor token. D and S are the directions in which the fitted prompts differ "
    "most and next most, and F is the rest. Chance is the share of as many random directions."
)


class PartsByLayer(Parts):
    """`Parts` that know their `layers`. The method itself draws nothing, so that is added here.

    >>> parts = lens.decompose("The capital of France is")
    >>> round(float(parts.summary().xs("observed", level="variant")[0].sum()), 3)
    1.0
    >>> figure = parts.plot(bins=["P", "D"])
    """

    def __init__(self, parts: Parts, layers: Sequence[int]) -> None:
        vars(self).update(vars(parts))
        self.layers = tuple(layers)

    @property
    def frame(self) -> pd.DataFrame:
        """By `layer` and `bin`, Σ‖part‖² / Σ‖h‖² over all the states, beside chance."""
        count, bases = len(self.layers), self._bases.subspaces
        whole, *squares = (
            vectors.detach().reshape(count, -1).double().square().sum(dim=1)
            for vectors in (self._h, *map(self._part, PARTS))
        )
        chance = torch.stack([bases.chance(bin).expand(count) for bin in PARTS])
        shares = torch.stack([torch.stack(squares) / whole, chance], dim=1)
        return tidy(shares, bin=PARTS, variant=["observed", "chance"], layer=self.layers)

    def summary(self) -> pd.DataFrame:
        """The shares at a few layers."""
        return layer_table(some_layers(self.frame), ["bin", "variant"])

    def plot(self, *, bins: Names = None) -> go.Figure:
        """The shares against depth, with a panel for each part."""
        frame = pick(self.frame, "bin", bins).assign(interval=None)
        return by_layer(frame, title=TITLE, axis="share of ‖h‖²", facet="bin", share_y=True)

    def _repr_html_(self) -> str:
        return markup.table(f"{self!r}. {TITLE}", self.summary(), READING)
