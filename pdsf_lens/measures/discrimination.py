"""Whether prompts of one group point the same way: Cohen's d of pairwise cosines."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.decomposition.draws import haar, normal
from pdsf_lens.decomposition.pca import Axes
from pdsf_lens.decomposition.vectors import length
from pdsf_lens.errors import Refusal
from pdsf_lens.measures.cloud import Cloud, group_means
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, band, cohens_d, points, spread


class Discrimination(Definition):
    """Same-group minus other-group cosines in D, S and F, beside four controls."""

    name = "discrimination"
    title = "Discrimination between groups"
    axis = "Cohen's d, same minus other group"
    reading = (
        "Above zero, prompts of a group point the same way; but the procedure alone can push F "
        "below zero, so a value is evidence of more than group means and covariance only outside "
        "the surrogate's band."
    )
    variants = ("observed", "surrogate", "held-out")
    pairwise = True
    paper_ranks = True

    def formula(self, cloud: Cloud) -> Table:
        return effects(cloud.cut(cloud.rest), groups_of(cloud))

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        groups = groups_of(cloud)

        def held_out(fitted: Tensor, scored: Tensor) -> Table:
            return effects(cloud.subset(fitted).cut(cloud.rest[:, scored]), groups[scored])

        mixed = surrogates(cloud, draws)
        yield from band("surrogate", (effects(cloud.cut(x), groups) for x in mixed))
        yield from spread("held-out", (held_out(*pair) for pair in draws.halves(cloud)))
        cosines = {bin: Cosines(rows) for bin, rows in cloud.cut(cloud.rest).items()}
        permuted = (_same_group(groups[order]) for order in draws.permutations(len(cloud)))
        yield from band("null", ({b: c.effect(p) for b, c in cosines.items()} for p in permuted))
        yield from points("no anchor", self.formula(cloud.unanchored))


class Cosines:
    """The cosines of all pairs of rows, ready to be scored against any grouping."""

    def __init__(self, rows: Float[Tensor, "layer prompt k"]) -> None:
        n, rows = rows.shape[1], rows / length(rows)
        self._pairs = n * (n - 1) // 2
        cosines = rows @ rows.mT
        # With a mean of zero over pairs, the other-group sums follow from the same-group ones.
        cosines -= (cosines.sum(dim=(-2, -1), keepdim=True) - n) / (2 * self._pairs)
        cosines.diagonal(dim1=-2, dim2=-1).zero_()
        self._cosines = cosines
        self._squares = torch.linalg.matrix_norm(cosines).square() / 2

    def effect(self, same: Int[Tensor, "2 pair"]) -> Float[Tensor, "layer"]:
        """Cohen's d of the pairs in `same` against all others."""
        inside = self._cosines[:, same[0], same[1]]
        sizes = same.shape[1], self._pairs - same.shape[1]
        if min(sizes) == 0:
            return torch.full_like(self._squares, torch.nan)
        total, squares = inside.sum(dim=-1), inside.square().sum(dim=-1)
        a, b = total / sizes[0], -total / sizes[1]
        variances = squares / sizes[0] - a * a, (self._squares - squares) / sizes[1] - b * b
        return cohens_d(sizes, (a, b), variances)


def groups_of(cloud: Cloud) -> Int[Tensor, "prompt"]:
    """The groups, if some pair of the prompts shares one and some pair does not."""
    whole = cloud.whole or cloud
    if cloud.groups is None or whole.groups is None:
        raise Refusal(
            "Discrimination compares prompts within and between groups, and these prompts have "
            "none. Give the file a column named group, or pass groups= to PromptSet or Residuals."
        )
    if not 1 < (count := len(whole.groups.unique())) < len(whole):
        raise Refusal(
            "Discrimination needs at least two groups, and one of them with two prompts; got "
            f"{len(whole)} prompts in {count} group(s). Regroup the prompts."
        )
    return cloud.groups


def _same_group(groups: Int[Tensor, "prompt"]) -> Int[Tensor, "2 pair"]:
    return (groups[:, None] == groups).triu(1).nonzero().T


def effects(cuts: Mapping[Any, Tensor], groups: Int[Tensor, "prompt"]) -> Table:
    """Cohen's d of each set of rows."""
    same = _same_group(groups)
    return {key: Cosines(rows).effect(same) for key, rows in cuts.items()}


def surrogates(cloud: Cloud, draws: Draws) -> Iterator[Float[Tensor, "layer prompt d"]]:
    """X with the same group means, and its within-group residuals mixed by a Haar rotation.

    The rotation keeps the mean and the covariance of X, so a refit would find the same axes.
    """
    groups = groups_of(cloud)
    means = group_means(cloud.rest, groups)
    within = Axes.of(cloud.rest - means)
    rank = min(len(cloud) - len(groups.unique()), means.shape[-1])
    root = (within.directions(rank) * within.variances[:, None, :rank].sqrt()).mT
    for rng in draws.streams("surrogate"):
        gaussian = normal(rng, len(cloud), rank, like=root)
        yield means + haar(gaussian - group_means(gaussian, groups)) @ root
