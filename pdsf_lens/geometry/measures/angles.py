"""Angles between subspaces: the prediction against the main axes, and a bin against itself."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.geometry.cloud import Cloud
from pdsf_lens.geometry.draws import haar, normal
from pdsf_lens.geometry.estimates import (
    SPLITS,
    Controls,
    Estimate,
    Table,
    band,
    halves,
    observed,
    points,
    spread,
)
from pdsf_lens.geometry.pca import mean_principal_angle, rank_of, unit, window
from pdsf_lens.geometry.subspaces import visible


def _random_like(
    basis: Float[Tensor, "layer d k"], rng: np.random.Generator, *, centred: bool
) -> Float[Tensor, "layer d k"]:
    """A uniformly random subspace with each layer's rank."""
    gaussian = visible(normal(rng, basis.shape[2], basis.shape[1], like=basis), centred=centred)
    rank = rank_of(basis)
    return window(haar(gaussian.T).expand_as(basis), torch.zeros_like(rank), rank)


def _angles(pooled: Tensor, anchors: Tensor, main: Float[Tensor, "layer d k"]) -> Table:
    each = (anchors.double() @ main).norm(dim=-1).clamp(max=1).acos().rad2deg()
    return {
        ("P", "pooled"): mean_principal_angle(pooled, main),
        ("P", "per prompt"): torch.where(rank_of(main) > 0, each.mean(dim=-1), torch.nan),
    }


def angle(cloud: Cloud, controls: Controls | None) -> Iterator[Estimate]:
    """Degrees between pooled P and as many of the states' main axes, beside random subspaces."""
    rank = rank_of(cloud.pooled)

    def measure(c: Cloud) -> Table:
        pooled = c.pooled if c is cloud else c.anchor_axes.basis(rank)
        return _angles(pooled, c.anchors, c.plain_axes.basis(rank))

    def by_chance(rng: np.random.Generator) -> Table:
        # The same anchor token gets the same random direction, as it does in the model.
        _, which = cloud.anchors.unique(dim=0, return_inverse=True)
        drawn = normal(rng, int(which.max()) + 1, main.shape[1], like=main)
        anchors = unit(visible(drawn, centred=cloud.centred))[which]
        return _angles(_random_like(cloud.pooled, rng, centred=cloud.centred), anchors, main)

    yield from observed(measure, cloud, controls, bounds=(0, 90))
    if controls is not None:
        main = cloud.plain_axes.basis(rank)
        yield from band("null", map(by_chance, controls.streams("subspace")))


def between(a: Cloud, b: Cloud) -> Table:
    """The mean principal angle between two fits' bases, bin by bin."""
    return {bin: mean_principal_angle(basis, b.bases[bin]) for bin, basis in a.bases.items()}


def drift(cloud: Cloud, below: Cloud, controls: Controls | None) -> Iterator[Estimate]:
    """Degrees between each bin and the same bin one layer down, beside its split-half angle."""
    yield from points("observed", between(cloud, below))
    if controls is None:
        return
    splits = (halves(cloud, rng) for rng in controls.streams("halves", SPLITS))
    yield from spread("split-half", (between(cloud.subset(a), cloud.subset(b)) for a, b in splits))

    def by_chance(rng: np.random.Generator) -> Table:
        streams = rng.spawn(len(cloud.bases))
        return {
            bin: mean_principal_angle(_random_like(b, own, centred=cloud.centred), below.bases[bin])
            for (bin, b), own in zip(cloud.bases.items(), streams, strict=True)
        }

    yield from band("null", map(by_chance, controls.streams("subspace")))
