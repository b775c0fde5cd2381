"""How many directions carry the variance across prompts."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.geometry import pca
from pdsf_lens.geometry.cloud import Cloud, after, group_means
from pdsf_lens.geometry.draws import signs
from pdsf_lens.geometry.estimates import Controls, Estimate, Table, band, observed, points

RATIO = "participation ratio"
# Enough axes to show the widest D, S and F-topK and some of what follows.
SHOWN_AXES = 100


def _estimators(variances: Float[Tensor, "layer k"]) -> dict[str, Float[Tensor, "layer"]]:
    shares = variances / variances.sum(dim=-1, keepdim=True)
    reached = shares.sort(dim=-1, descending=True).values.cumsum(dim=-1)
    one = reached[:, -1].round()  # missing where there is no variance
    return {
        RATIO: pca.participation_ratio(variances),
        "stable rank": 1 / shares.amax(dim=-1),
        "entropy rank": torch.special.entr(shares).sum(dim=-1).exp(),
        **{f"{p}% rank": (reached < p / 100).sum(dim=-1) + one for p in (90, 95, 99)},
    }


def _widths(cloud: Cloud) -> Table:
    table: dict[tuple[str, str], Tensor] = {}
    for bin, start in cloud.starts.items():
        tail = after(cloud.axes.variances, start)
        table |= {(bin, name): value for name, value in _estimators(tail).items()}
        inside = tail - after(tail, start + cloud.ranks[bin]) if bin in cloud.ranks else tail
        table[bin, f"{RATIO} inside the bin"] = pca.participation_ratio(inside)
    return table


def _tail_ratios(cloud: Cloud, variances: Float[Tensor, "layer k"]) -> Table:
    tails = {bin: after(variances, start) for bin, start in cloud.starts.items()}
    return {(bin, RATIO): pca.participation_ratio(tail) for bin, tail in tails.items()}


def corrected_ratio(rows: Float[Tensor, "layer prompt d"]) -> Float[Tensor, "layer"]:
    """The participation ratio from unbiased estimates of (tr Σ)² and tr Σ².

    Both are averages over four distinct prompts, in closed form, so they need four prompts.
    """
    n, rows = rows.shape[1], pca.centre(rows)
    norms = rows.square().sum(dim=-1)
    trace, square = norms.sum(dim=-1).square(), pca.scatter(rows).square().sum(dim=(-2, -1))
    fourth = n * (n - 1) * norms.square().sum(dim=-1)
    above = 2 * square + (n * n - 3 * n + 1) * trace - fourth
    below = (n - 1) * (n - 2) * square + trace - fourth
    return torch.where((below > 0) & (n >= 4), above / below, torch.nan)


def _uncorrelated(cloud: Cloud, controls: Controls) -> Iterator[Float[Tensor, "layer k"]]:
    """Spectra of X with random signs: every entry keeps its size, and correlations are lost."""
    rows = cloud.axes.rows
    for rng in controls.streams("signs"):
        yield pca.spectrum(rows * signs(rng, *rows.shape[1:]).to(rows))


def dimension(cloud: Cloud, controls: Controls | None) -> Iterator[Estimate]:
    """The effective dimension of X, Y and Z, under the names D, S and F."""
    yield from observed(_widths, cloud, controls, bounds=(1, cloud.states.shape[-1]))
    if controls is None:
        return
    yield from band("null", (_tail_ratios(cloud, v) for v in _uncorrelated(cloud, controls)))
    yield from points("no anchor", _tail_ratios(cloud, cloud.unanchored.axes.variances))
    cuts = cloud.cut(cloud.axes.rows)
    left = {"D": cloud.axes.rows, "S": cuts["F"] + cuts["S"] @ cloud.bases["S"].mT, "F": cuts["F"]}
    for bin, rows in left.items():
        yield Estimate((bin, RATIO), "corrected", corrected_ratio(rows))
        if cloud.groups is not None:
            means = group_means(rows, cloud.groups)
            for variant, part in (("within groups", rows - means), ("between groups", means)):
                variances = pca.spectrum(part)
                real = variances.sum(dim=-1) > pca.NOISE**2 * rows.square().sum(dim=(-2, -1))
                ratio = pca.participation_ratio(variances * real[:, None])
                yield Estimate((bin, RATIO), variant, ratio)


def spectrum(cloud: Cloud, controls: Controls | None) -> Iterator[Estimate]:
    """Each principal axis's share of the variance of X."""

    def shares(variances: Float[Tensor, "layer k"]) -> Table:
        shown = (variances / variances.sum(dim=-1, keepdim=True)).T
        return {("X", k): shown[k] for k in range(min(SHOWN_AXES, len(cloud) - 1, len(shown)))}

    yield from points("observed", shares(cloud.axes.variances))
    if controls is not None:
        yield from band("null", map(shares, _uncorrelated(cloud, controls)))
