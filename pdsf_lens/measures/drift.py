"""How far each bin turns from one layer to the next."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from pdsf_lens.arguments import Layers
from pdsf_lens.decomposition.fit_and_split import Bases
from pdsf_lens.decomposition.methods import Method
from pdsf_lens.decomposition.pca import mean_principal_angle
from pdsf_lens.errors import Refusal
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.measures.angle import random_like
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, band, spread


class Drift(Definition):
    """Degrees between each bin and the same bin one layer down, beside its split-half angle."""

    name = "drift"
    title = "Turn of each bin from the layer below"
    axis = "mean principal angle, degrees"
    reading = (
        "The split-half angle shows how much a bin depends on which prompts were drawn, and the "
        "null how far apart unrelated subspaces are."
    )
    jackknife = False

    def __init__(self, live: FittedModel, layers: Layers) -> None:
        super().__init__(live, layers)
        self.fit = self.fit.origin or self.fit  # drift belongs to the bases, and not to the states
        self.blocks = [block for block in self.blocks if block - 1 in self.fit.layers]
        if not self.blocks:
            raise Refusal('Drift compares a layer with the one below, so fit with layers="all".')

    def formula(self, cloud: Cloud) -> Table:
        return angles_between(cloud.bases, self._below(cloud))

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        yield from split_half_angles(cloud, draws)
        yield from chance_angles(cloud.bases, self._below(cloud), cloud.method, draws)

    def _below(self, cloud: Cloud) -> Bases:
        below = Cloud.of(self.fit, [block - 1 for block in cloud.blocks])
        return (
            below.subset(torch.from_numpy(self.fit.held.distinct)) if cloud.whole else below
        ).bases


def angles_between(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> Table:
    """The mean principal angle between two fits' bases, bin by bin."""
    return {bin: mean_principal_angle(basis, b[bin]) for bin, basis in a.items()}


def split_half_angles(cloud: Cloud, draws: Draws) -> Curves:
    """The angles between fits to two halves of the prompts."""
    halves = ((cloud.subset(a).bases, cloud.subset(b).bases) for a, b in draws.halves(cloud))
    return spread("split-half", (angles_between(a, b) for a, b in halves))


def chance_angles(
    a: Mapping[str, Tensor], b: Mapping[str, Tensor], method: Method, draws: Draws
) -> Curves:
    """The angles between `b` and random subspaces with the ranks of `a`."""

    def drawn(rng: np.random.Generator) -> Table:
        pairs = zip(a.items(), rng.spawn(len(a)), strict=True)
        return angles_between(
            {bin: random_like(basis, own, method) for (bin, basis), own in pairs}, b
        )

    return band("null", map(drawn, draws.streams("subspace")))
