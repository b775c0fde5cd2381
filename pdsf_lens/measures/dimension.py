"""How many directions carry the variance across prompts."""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.arguments import Layers
from pdsf_lens.decomposition import pca
from pdsf_lens.decomposition.draws import signs_like
from pdsf_lens.decomposition.pca import after
from pdsf_lens.decomposition.vectors import NOISE
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.measures.cloud import Cloud, energy_of, group_means
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, band, points

RATIO = "participation ratio"
Rows = Float[Tensor, "layer prompt d"]


class Dimension(Definition):
    """The effective dimension of X, Y and Z, under the names D, S and F."""

    name = "dimension"
    title = "Effective dimension where each bin begins"
    axis = "effective dimension"
    reading = (
        "This counts the directions that share the variance left at each cut. The null keeps each "
        "coordinate's size but not their correlations, so a count below it means that coordinates "
        "vary together. The anchor plays a part only where the count differs from that with no "
        "anchor."
    )
    estimators = ("participation ratio",)
    variants = ("observed", "null", "no anchor")

    def __init__(self, live: FittedModel, layers: Layers) -> None:
        super().__init__(live, layers)
        self.bounds = 1, self.fit.directions.shape[-1]

    def formula(self, cloud: Cloud) -> Table:
        table: dict[tuple[str, str], Tensor] = {}
        for bin, tail in _tails(cloud).items():
            table |= {(bin, name): value for name, value in _estimators(tail).items()}
            table[bin, f"{RATIO} inside the bin"] = pca.participation_ratio(
                _inside(cloud, bin, tail)
            )
        return table

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        yield from band("null", (_ratios(cloud, rows) for rows in uncorrelated(cloud, draws)))
        yield from points("no anchor", _ratios(cloud.unanchored))
        for bin, rows in _left(cloud, cloud.axes.rows).items():
            yield from points("corrected", {(bin, RATIO): corrected_ratio(rows)})
            if cloud.groups is not None:
                means = group_means(rows, cloud.groups)
                for variant, part in (("within groups", rows - means), ("between groups", means)):
                    variances = pca.spectrum(part)
                    real = variances.sum(dim=-1) > NOISE**2 * energy_of(rows)
                    ratio = pca.participation_ratio(variances * real[:, None])
                    yield from points(variant, {(bin, RATIO): ratio})


def _left(cloud: Cloud, x: Rows) -> dict[str, Rows]:
    """X, Y and Z."""
    cuts = cloud.cut(x)
    return {"D": x, "S": cuts["F"] + cuts["S"] @ cloud.bases["S"].mT, "F": cuts["F"]}


def _tails(cloud: Cloud, x: Rows | None = None) -> dict[str, Float[Tensor, "layer k"]]:
    """The variances of X, Y and Z. With bases cut from X itself, they are tails of its spectrum."""
    if cloud.carried:
        left = _left(cloud, cloud.axes.rows if x is None else x)
        return {bin: pca.spectrum(rows) for bin, rows in left.items()}
    variances, d = cloud.axes.variances if x is None else pca.spectrum(x), cloud.ranks["D"]
    return {"D": variances, "S": after(variances, d), "F": after(variances, d + cloud.ranks["S"])}


def _inside(cloud: Cloud, bin: str, tail: Float[Tensor, "layer k"]) -> Float[Tensor, "layer j"]:
    """The variances within a bin."""
    if bin == "F":
        return tail
    if cloud.carried:
        return pca.spectrum(cloud.axes.rows @ cloud.bases[bin])
    return tail - after(tail, cloud.ranks["D"] + cloud.ranks["S"] * (bin == "S"))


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


def _ratios(cloud: Cloud, x: Rows | None = None) -> Table:
    return {(bin, RATIO): pca.participation_ratio(tail) for bin, tail in _tails(cloud, x).items()}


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


def uncorrelated(cloud: Cloud, draws: Draws) -> Iterator[Rows]:
    """X with random signs: every entry keeps its size, and correlations are lost."""
    rows = cloud.axes.rows
    for rng in draws.streams("signs"):
        yield rows * signs_like(rng, rows[0])
