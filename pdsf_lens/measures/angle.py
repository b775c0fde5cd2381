"""How far the prediction lies from the axes along which prompts differ most."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.draws import haar, normal
from pdsf_lens.decomposition.methods import Method
from pdsf_lens.decomposition.pca import mean_principal_angle, rank_of, window
from pdsf_lens.decomposition.vectors import unit
from pdsf_lens.errors import Refusal
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, band


class Angle(Definition):
    """Degrees between pooled P and as many of the states' main axes, beside random subspaces."""

    name = "angle"
    title = "Angle between the prediction and the main axes"
    axis = "degrees"
    reading = (
        "Any two narrow subspaces of a wide space are nearly orthogonal, so the angle is news only "
        "where it leaves the null band of random subspaces."
    )
    needs_anchor = True
    paper_ranks = True
    bounds = (0, 90)

    def formula(self, cloud: Cloud) -> Table:
        if self.fit.anchor == "none":
            raise Refusal("The angle is that of the anchor, and this lens has none.")
        return _angles(cloud.pooled, cloud.anchors, cloud.plain_axes.basis(cloud.pooled_rank))

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        main = cloud.plain_axes.basis(cloud.pooled_rank)
        _, which = cloud.anchors.unique(dim=0, return_inverse=True)

        def by_chance(rng: np.random.Generator) -> Table:
            # The same anchor token gets the same random direction, as it does in the model.
            drawn = normal(rng, int(which.max()) + 1, main.shape[1], like=main)
            anchors = unit(cloud.method.visible(drawn))[which]
            return _angles(random_like(cloud.pooled, rng, cloud.method), anchors, main)

        yield from band("null", map(by_chance, draws.streams("subspace")))


def _angles(pooled: Tensor, anchors: Tensor, main: Float[Tensor, "layer d k"]) -> Table:
    each = (anchors.double() @ main).norm(dim=-1).clamp(max=1).acos().rad2deg()
    return {
        ("P", "pooled"): mean_principal_angle(pooled, main),
        ("P", "per prompt"): torch.where(rank_of(main) > 0, each.mean(dim=-1), torch.nan),
    }


def random_like(
    basis: Float[Tensor, "layer d k"], rng: np.random.Generator, method: Method
) -> Float[Tensor, "layer d k"]:
    """A uniformly random subspace with each layer's rank."""
    gaussian = method.visible(normal(rng, basis.shape[2], basis.shape[1], like=basis))
    rank = rank_of(basis)
    return window(haar(gaussian.T).expand_as(basis), 0, rank)
