"""How much of the state each bin holds."""

import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.pca import centre
from pdsf_lens.decomposition.subspaces import PARTS
from pdsf_lens.measures.cloud import Cloud, energy_of
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, points


class Energy(Definition):
    """Σ‖part‖²/Σ‖h‖², beside the share of variance and the share of a random subspace."""

    name = "energy"
    title = "Energy by bin"
    axis = "share of the state's energy"
    reading = (
        "Observed is each part's share of ‖h‖², and variance its share of the four parts' "
        "variances across prompts; a bin holds more than its width explains where they exceed the "
        "null, a random subspace of the same rank."
    )
    bounds = (0, 1)

    def formula(self, cloud: Cloud) -> Table:
        total = energy_of(cloud.states)
        return {bin: _present(energy_of(cloud.parts[bin])) / total for bin in PARTS}

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        # Each prompt has its own anchor, so the parts' variances add up to more than the state's.
        varying = {bin: energy_of(centre(cloud.parts[bin])) for bin in PARTS}
        total = sum(varying.values())
        yield from points("variance", {bin: _present(own) / total for bin, own in varying.items()})
        yield from points("null", {bin: _present(cloud.subspaces.chance(bin)) for bin in PARTS})


def _present(totals: Float[Tensor, "layer"]) -> Float[Tensor, "layer"]:
    """An empty bin has no share, which is not the same as a share of zero."""
    return torch.where(totals > 0, totals, torch.nan)
