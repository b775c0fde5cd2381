"""How folded each bin's cloud is: near neighbours against all pairs."""

from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.decomposition.draws import unit_scores
from pdsf_lens.decomposition.pca import Axes, centre, window
from pdsf_lens.errors import Refusal
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.definition import Definition
from pdsf_lens.measures.estimates import Curves, Draws, Table, band, points

# The paper's settings.
NEIGHBOURS = 8
F_AXES = 50
MIN_PROMPTS = 10


class Complexity(Definition):
    """The folding of P, D, S and F, beside other cuts and Gaussian clouds of the same shape."""

    name = "complexity"
    title = "Folding of each bin (lower is more folded)"
    axis = "near / all-pair distance"
    reading = (
        "A bin is more folded than its rank and spectrum explain where it lies below the Gaussian "
        "null. The anchor plays a part only where the bin differs from the cut with no anchor."
    )
    variants = ("observed", "null", "no anchor", "shifted PCA")
    pairwise = True
    paper_ranks = True

    def formula(self, cloud: Cloud) -> Table:
        if len(cloud) < MIN_PROMPTS:
            raise Refusal(
                f"Complexity compares each prompt with its {NEIGHBOURS} nearest neighbours, so it "
                f"needs at least {MIN_PROMPTS} prompts; got {len(cloud)}."
            )
        return _foldings(_coordinates(cloud))

    def controls(self, cloud: Cloud, draws: Draws) -> Curves:
        with_p = {"P": cloud.pooled_rank, **_ranks(cloud)}
        plain, own = cloud.unanchored.axes, _coordinates(cloud)
        yield from points("shifted PCA", _foldings(_cut(plain, with_p)))
        yield from points("no anchor", _foldings(_cut(plain, _ranks(cloud))))
        least = torch.minimum(cloud.ranks["D"], cloud.ranks["S"])
        yield from points("equal rank", _foldings({b: window(own[b], 0, least) for b in "DSF"}))

        used = torch.stack([*with_p.values()]).sum(dim=0).clamp_max(plain.rank)
        scores = plain.scores(int(used.max()))

        def shuffled(rng: np.random.Generator) -> Table:
            keys = torch.from_numpy(rng.random(scores.shape[-1])).to(scores)
            unused = torch.arange(len(keys), device=keys.device) >= used[:, None]
            order = (keys + unused).argsort(dim=-1)
            return _foldings(_deal(scores.take_along_dim(order[:, None], dim=-1), with_p))

        spreads = {bin: Axes.of(rows).variances[:, None].sqrt() for bin, rows in own.items()}

        def gaussian(rng: np.random.Generator) -> Table:
            pairs = zip(spreads.items(), rng.spawn(len(spreads)), strict=True)
            return {
                bin: folding(
                    unit_scores(stream, len(cloud), spread.shape[-1], like=spread) * spread
                )
                for (bin, spread), stream in pairs
            }

        yield from band("shuffled", map(shuffled, draws.streams("shuffled")))
        yield from band("null", map(gaussian, draws.streams("gaussian")))


def _coordinates(cloud: Cloud) -> dict[str, Float[Tensor, "layer prompt k"]]:
    return {"P": cloud.states.double() @ cloud.pooled, **_cut(cloud.axes, _ranks(cloud))}


def folding(rows: Float[Tensor, "layer prompt k"]) -> Float[Tensor, "layer"]:
    """Mean distance to the 8 nearest neighbours over the mean distance of all pairs."""
    n, rows = rows.shape[1], centre(rows).float()
    distances = torch.cdist(rows, rows)
    distances.diagonal(dim1=-2, dim2=-1).zero_()
    # Each row's nearest point is itself, at distance zero.
    nearest = distances.topk(NEIGHBOURS + 1, largest=False, sorted=False).values
    near = nearest.sum(dim=-1).mean(dim=-1) / NEIGHBOURS
    return near / (distances.sum(dim=-1).mean(dim=-1) / (n - 1))


def _foldings(coordinates: Mapping[str, Tensor]) -> Table:
    return {bin: folding(rows) for bin, rows in coordinates.items()}


def _deal(
    scores: Float[Tensor, "layer prompt k"], ranks: Mapping[str, Int[Tensor, "layer"]]
) -> dict[str, Tensor]:
    """Hand consecutive columns to the bins."""
    dealt, start = {}, torch.zeros_like(ranks["D"])
    for bin, rank in ranks.items():
        dealt[bin] = window(scores, start, rank.clamp_max((scores.shape[-1] - start).clamp_min(0)))
        start = start + rank
    return dealt


def _ranks(cloud: Cloud) -> dict[str, Int[Tensor, "layer"]]:
    d, s = cloud.ranks["D"], cloud.ranks["S"]
    return {"D": d, "S": s, "F": torch.full_like(d, F_AXES)}


def _cut(axes: Axes, ranks: Mapping[str, Int[Tensor, "layer"]]) -> dict[str, Tensor]:
    return _deal(axes.scores(int(torch.stack([*ranks.values()]).sum(dim=0).max())), ranks)
