"""How much of the state each bin holds, and what that share is made of."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.geometry.cloud import Cloud, group_means
from pdsf_lens.geometry.estimates import (
    Controls,
    Estimate,
    Table,
    band,
    cohens_d,
    observed,
    points,
)
from pdsf_lens.geometry.pca import centre
from pdsf_lens.geometry.subspaces import PARTS

HUGE_COORDINATES = 5


def _total(rows: Float[Tensor, "layer prompt d"]) -> Float[Tensor, "layer"]:
    return torch.linalg.vector_norm(rows, dim=-1).double().square().sum(dim=-1)


def _present(totals: Float[Tensor, "layer"]) -> Float[Tensor, "layer"]:
    """An empty bin has no share, which is not the same as a share of zero."""
    return torch.where(totals > 0, totals, torch.nan)


def energy(cloud: Cloud, controls: Controls | None) -> Iterator[Estimate]:
    """Σ‖part‖²/Σ‖h‖², beside the share of variance and the share of a random subspace."""

    def shares(c: Cloud) -> Table:
        return {bin: _present(_total(c.parts[bin])) / _total(c.states) for bin in PARTS}

    yield from observed(shares, cloud, controls, bounds=(0, 1))
    if controls is None:
        return
    # Each prompt has its own anchor, so the parts' variances add up to more than the state's.
    varying = {bin: _total(centre(cloud.parts[bin])) for bin in PARTS}
    total = sum(varying.values())
    yield from points("variance", {bin: _present(own) / total for bin, own in varying.items()})
    width = cloud.states.shape[-1] - cloud.centred
    line = torch.full_like(cloud.ranks["D"], cloud.subspaces.anchored)
    ranks = {"P": line, "D": cloud.ranks["D"], "S": cloud.ranks["S"]}
    ranks["F"] = width - line - ranks["D"] - ranks["S"]
    yield from points("null", {bin: _present(rank.double()) / width for bin, rank in ranks.items()})


def concentration(cloud: Cloud, controls: Controls | None) -> Iterator[Estimate]:
    """Each part's energy in the state's five largest coordinates, beside five random ones."""

    def by_coordinate(c: Cloud) -> dict[str, Float[Tensor, "layer d_model"]]:
        return {bin: c.parts[bin].square().sum(dim=1) for bin in PARTS}

    def within(energies: dict[str, Tensor], chosen: Int[Tensor, "#layer k"]) -> Table:
        return {
            bin: e.take_along_dim(chosen.to(e.device), dim=-1).sum(dim=-1) / e.sum(dim=-1)
            for bin, e in energies.items()
        }

    def in_largest(c: Cloud) -> Table:
        order = c.states.square().sum(dim=1).argsort(dim=-1, descending=True)
        return within(by_coordinate(c), order[:, :HUGE_COORDINATES])

    yield from observed(in_largest, cloud, controls, bounds=(0, 1))
    if controls is not None:
        energies, orders = by_coordinate(cloud), controls.permutations(cloud.states.shape[-1])
        yield from band("null", (within(energies, o[None, :HUGE_COORDINATES]) for o in orders))


def anchor_share(cloud: Cloud, controls: Controls | None) -> Iterator[Estimate]:
    """The share of each bin's variance that is explained by which token is the anchor."""
    if cloud.tokens is None:
        raise ValueError("The anchor's share needs a lens with an anchor, and its tokens.")

    def centred_cuts(c: Cloud) -> dict[str, Tensor]:
        return {bin: centre(rows) for bin, rows in c.cut(c.rest).items()}

    def explained(cuts: dict[str, Tensor], tokens: Tensor | None) -> Table:
        assert tokens is not None
        return {bin: _total(group_means(r, tokens)) / _total(r) for bin, r in cuts.items()}

    yield from observed(
        lambda c: explained(centred_cuts(c), c.tokens), cloud, controls, bounds=(0, 1)
    )
    if controls is not None:
        yield from points("no anchor", explained(centred_cuts(cloud.unanchored), cloud.tokens))
        cuts, orders = centred_cuts(cloud), controls.permutations(len(cloud))
        yield from band("null", (explained(cuts, cloud.tokens[order]) for order in orders))


def factor_effects(cloud: Cloud, controls: Controls | None) -> Iterator[Estimate]:
    """Cohen's d of ‖Dᵀ(x − mean x)‖² between each factor's levels, 1 minus 0."""
    if not cloud.factors:
        raise ValueError(
            "These prompts have no 0/1 factors. Use prompts.factual(), or pass factors= to "
            "PromptSet."
        )

    def reach(c: Cloud) -> Float[Tensor, "layer prompt"]:
        return (c.axes.rows @ c.bases["D"]).square().sum(dim=-1)

    def effect(values: Float[Tensor, "layer prompt"], levels: Int[Tensor, "prompt"]) -> Tensor:
        on, off = values[:, levels == 1], values[:, levels == 0]
        means = on.mean(dim=-1), off.mean(dim=-1)
        variances = (on.T - means[0]).square().mean(0), (off.T - means[1]).square().mean(0)
        return cohens_d((on.shape[-1], off.shape[-1]), means, variances)

    def effects(c: Cloud, values: Tensor) -> Table:
        return {("D", name): effect(values, levels) for name, levels in c.factors.items()}

    yield from observed(lambda c: effects(c, reach(c)), cloud, controls)
    if controls is not None:
        values, orders = reach(cloud), controls.permutations(len(cloud))
        yield from band("null", (effects(cloud, values[:, order]) for order in orders))
