"""How much of what sets the states apart lies in each bin."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import Parts, split
from pdsf_lens.decomposition.pca import variance_shares
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, points, spread


class Variance(Definition):
    """Each part's share of the four parts' variances across rows, beside held-out rows."""

    name = "variance"
    title = "Variance by bin"
    axis = "share of the variance across rows"
    reading = (
        "D and S are chosen to hold the most variance of these very rows. Held-out is their share "
        "in half of the prompts when they are fitted on the other half, and the null is that of a "
        "random subspace of the same rank."
    )
    bounds = (0, 1)

    def formula(self, cloud: Cloud) -> Table:
        return shares_of(cloud.parts, cloud.bins)

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        def held_out(fitted: Tensor, scored: Tensor) -> Table:
            parts = split(
                cloud.states[:, scored], cloud.subset(fitted).subspaces, cloud.anchors[scored]
            )
            return shares_of(parts, cloud.bins)

        if not cloud.carried:  # whose rows are held out already
            yield from spread("held-out", (held_out(*pair) for pair in draws.halves(cloud)))
        yield from points("null", by_chance(cloud))


def shares_of(parts: Parts, bins: Sequence[str]) -> Table:
    """Each bin's share of the variance. The bins begin with P, D, S and F."""
    shares = variance_shares(torch.stack([parts[bin] for bin in bins]))
    return dict(zip(bins, present(shares), strict=True))


def by_chance(cloud: Cloud) -> Table:
    """The share of a random subspace of each bin's rank."""
    return {bin: present(cloud.subspaces.chance(bin)) for bin in cloud.bins}


def present(totals: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    """An empty bin has no share, which is not the same as a share of zero."""
    return torch.where(totals > 0, totals, torch.nan)
