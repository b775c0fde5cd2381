"""How far each bin turns from one layer to the next."""

import numpy as np

from pdsf_lens.arguments import Layers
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
        return _between(cloud, self._below(cloud))

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        splits = (_between(cloud.subset(a), cloud.subset(b)) for a, b in draws.halves(cloud))
        yield from spread("split-half", splits)
        below = self._below(cloud).bases

        def by_chance(rng: np.random.Generator) -> Table:
            pairs = zip(cloud.bases.items(), rng.spawn(len(below)), strict=True)
            drawn = {bin: random_like(basis, own, cloud.method) for (bin, basis), own in pairs}
            return {bin: mean_principal_angle(drawn[bin], below[bin]) for bin in below}

        yield from band("null", map(by_chance, draws.streams("subspace")))

    def _below(self, cloud: Cloud) -> Cloud:
        return Cloud.of(self.fit, [block - 1 for block in cloud.blocks])


def _between(a: Cloud, b: Cloud) -> Table:
    """The mean principal angle between two fits' bases, bin by bin."""
    return {bin: mean_principal_angle(basis, b.bases[bin]) for bin, basis in a.bases.items()}
