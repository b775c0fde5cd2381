"""Whether prompts of one group point the same way: Cohen's d of pairwise cosines."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.geometry.cloud import Cloud, group_means
from pdsf_lens.geometry.draws import haar, normal
from pdsf_lens.geometry.estimates import (
    SPLITS,
    Controls,
    Estimate,
    Table,
    band,
    cohens_d,
    halves,
    observed,
    points,
    spread,
)
from pdsf_lens.geometry.measures.dimension import SHOWN_AXES
from pdsf_lens.geometry.pca import Axes, length

# Axes per window along the spectrum: a cosine in fewer is mostly noise.
WINDOW = 8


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


def _groups(cloud: Cloud) -> Int[Tensor, "prompt"]:
    if cloud.groups is None:
        raise ValueError(
            "Discrimination compares prompts within and between groups, and these have none. "
            "Pass groups= to PromptSet or Residuals, or use a bundled set."
        )
    return cloud.groups


def has_pairs(cloud: Cloud) -> bool:
    """Whether some pair of prompts shares a group and some pair does not."""
    return cloud.groups is not None and 1 < len(cloud.groups.unique()) < len(cloud)


def _checked_groups(cloud: Cloud) -> Int[Tensor, "prompt"]:
    count = len(_groups(cloud).unique())
    if not has_pairs(cloud):
        raise ValueError(
            "Discrimination needs at least two groups, and one of them with two prompts; got "
            f"{len(cloud)} prompts in {count} group(s). Regroup the prompts."
        )
    return _groups(cloud)


def _same_group(groups: Int[Tensor, "prompt"]) -> Int[Tensor, "2 pair"]:
    return (groups[:, None] == groups).triu(1).nonzero().T


def _effects(cuts: Mapping[Any, Tensor], groups: Int[Tensor, "prompt"]) -> Table:
    same = _same_group(groups)
    return {key: Cosines(rows).effect(same) for key, rows in cuts.items()}


def surrogates(cloud: Cloud, controls: Controls) -> Iterator[Float[Tensor, "layer prompt d"]]:
    """X with the same group means, and its within-group residuals mixed by a Haar rotation.

    The rotation keeps the mean and the covariance of X, so a refit would find the same axes.
    """
    groups = _groups(cloud)
    means = group_means(cloud.rest, groups)
    within = Axes.of(cloud.rest - means)
    rank = min(len(cloud) - len(groups.unique()), means.shape[-1])
    root = (within.directions(rank) * within.variances[:, None, :rank].sqrt()).mT
    for rng in controls.streams("surrogate"):
        gaussian = normal(rng, len(cloud), rank, like=root)
        yield means + haar(gaussian - group_means(gaussian, groups)) @ root


def discrimination(cloud: Cloud, controls: Controls | None) -> Iterator[Estimate]:
    """Same-group minus other-group cosines in D, S and F, beside four controls."""
    groups = _checked_groups(cloud)

    def measure(c: Cloud) -> Table:
        return _effects(c.cut(c.rest), _groups(c))

    def held_out(fitted: Tensor, scored: Tensor) -> Table:
        return _effects(cloud.subset(fitted).cut(cloud.rest[:, scored]), groups[scored])

    yield from observed(measure, cloud, controls)
    if controls is None:
        return
    yield from band(
        "surrogate", (_effects(cloud.cut(x), groups) for x in surrogates(cloud, controls))
    )
    splits = (halves(cloud, rng) for rng in controls.streams("halves", SPLITS))
    yield from spread("held-out", (held_out(*split) for split in splits))
    cosines = {bin: Cosines(rows) for bin, rows in cloud.cut(cloud.rest).items()}
    permuted = (_same_group(groups[order]) for order in controls.permutations(len(cloud)))
    yield from band("null", ({bin: c.effect(p) for bin, c in cosines.items()} for p in permuted))
    yield from points("no anchor", measure(cloud.unanchored))


def discrimination_spectrum(cloud: Cloud, controls: Controls | None) -> Iterator[Estimate]:
    """Discrimination in consecutive windows of eight principal axes, beside the surrogate."""
    groups = _checked_groups(cloud)
    directions = cloud.axes.directions(min(SHOWN_AXES, len(cloud) - 1))

    def along(rest: Float[Tensor, "layer prompt d"]) -> Table:
        scores = rest @ directions
        starts = range(0, max(1, scores.shape[-1] - WINDOW + 1), WINDOW)
        return _effects({("X", k): scores[..., k : k + WINDOW] for k in starts}, groups)

    yield from points("observed", along(cloud.rest))
    if controls is not None:
        yield from band("surrogate", map(along, surrogates(cloud, controls)))
