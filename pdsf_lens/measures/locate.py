"""Where the user's own vectors lie among the bins."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
lazy from scipy.special import betaincinv

from pdsf_lens.arguments import Layers, as_floats
from pdsf_lens.decomposition.fit_and_split import split
from pdsf_lens.decomposition.pca import centre
from pdsf_lens.decomposition.subspaces import PARTS, Subspaces
from pdsf_lens.decomposition.vectors import NOISE, length, unit
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.fit import Fit
from pdsf_lens.measures.definition import frame_of
from pdsf_lens.measures.estimates import Estimate, points
from pdsf_lens.measures.variance import present
from pdsf_lens.results.measure import Caption, Measure
from pdsf_lens.results.result import Names, pick, tidy

# How many numbers the parts of one slice of vectors may hold.
AT_ONCE = 2**22


class Locating(Caption):
    name = "locate"
    title = "Where the vectors lie"
    axis = "share of the vector's energy"
    reading = (
        "The null is the share of a random direction. Differences between states lie mostly in D "
        "and S by construction, so a vector made from them is special only where it leaves the "
        "curve of a typical difference."
    )


def _checked(vectors: Any, fitted: Subspaces) -> Float[Tensor, "vector d_model"]:
    given = torch.atleast_2d(as_floats("vectors", vectors).detach())
    if given.ndim != 2 or given.shape[1] != fitted.d_model or not len(given):
        raise Refusal(
            f"Give one vector of shape [{fitted.d_model}], or several as rows, [n, "
            f"{fitted.d_model}]; got {list(given.shape)}. Transpose a matrix whose vectors are "
            "columns."
        )
    seen = fitted.method.visible(given).to(fitted.mean)
    if len(empty := (~(length(seen) > NOISE * length(given).to(seen)))[:, 0].nonzero()):
        raise Refusal(
            f"Vector {int(empty[0])} is zero or not finite, as the model sees it. Drop it."
        )
    return unit(seen)


def _shares(
    vectors: Float[Tensor, "vector d_model"], bases: Subspaces, anchors: Tensor, bins: list[str]
) -> Float[Tensor, "vector bin"]:
    """Each unit vector's energy in each bin, averaged over the anchors."""
    distinct, counts = anchors.unique(dim=0, return_counts=True)
    found, weights = [], (counts / len(anchors)).to(vectors)
    for some in vectors.split(max(1, AT_ONCE // distinct.numel())):
        parts = split(some[:, None].expand(-1, *distinct.shape), bases, distinct)
        found.append(
            torch.stack([parts[bin].square().sum(dim=-1) @ weights for bin in bins], dim=1)
        )
    return torch.cat(found)


def _by_chance(fitted: Subspaces, bin: str) -> Estimate:
    """A random direction's share of a subspace has a beta distribution."""
    share, width = present(fitted.chance(bin)).cpu(), fitted.d_model - fitted.method.centred
    inside, outside = share.numpy() * width / 2, (1 - share.numpy()) * width / 2
    low, high = (torch.from_numpy(betaincinv(inside, outside, q)) for q in (0.025, 0.975))
    return Estimate(bin, "null", share, low, high, "95% band")


def locate(fit: Fit, vectors: Any, layers: Layers) -> Location:
    """Each vector's shares under the fitted prompts' anchors. A bare lens has none, and no P."""
    blocks, bins = fit.blocks(layers), [*PARTS, *fit.own_bins]
    fitted, anchors = fit.subspaces(blocks), fit.directions * (not fit.bare)
    fitted, given = replace(fitted, anchored=bool(anchors.any())), _checked(vectors, fitted)
    shares = torch.stack([_shares(given, fitted.at(i), anchors, bins) for i in range(len(blocks))])
    observed = tidy(shares, layer=blocks, vector=range(len(given)), bin=bins).assign(
        variant="observed"
    )
    controls = [_by_chance(fitted, bin) for bin in bins]
    if not fit.bare:
        parts = split(unit(centre(fit.states(blocks))), fitted, anchors)
        typical = {bin: parts[bin].square().sum(dim=-1).mean(dim=-1) for bin in bins}
        controls += points("typical difference", typical)
    frame = pd.concat([observed, frame_of(controls, blocks)], ignore_index=True)
    return Location(frame.astype({"vector": "Int64"}), fit.provenance(), Locating.name, "")


@dataclass(frozen=True, eq=False, repr=False)
class Location(Measure):
    """The share of each `vector` in each bin, by layer. The controls' rows belong to no vector.

    >>> found = lens.locate(torch.randn(3, model.cfg.d_model))
    >>> figure = found.of(0).plot()
    """

    def of(self, vector: int) -> Location:
        """One of the vectors. The table and the figure of several show their mean and range."""
        own, controls = pick(self.frame, "vector", vector), self.frame["vector"].isna()
        return replace(self, frame=pd.concat([own, self.frame[controls]], ignore_index=True))

    def _shown(self, estimator: Names, variants: Names) -> pd.DataFrame:
        frame = super()._shown(estimator, variants)
        if (count := frame["vector"].nunique()) < 2:
            return frame
        own = frame[frame["vector"].notna()].groupby(["layer", "bin", "variant"], sort=False)[
            "value"
        ]
        means = own.agg(value="mean", low="min", high="max").reset_index()
        means["interval"] = f"mean and range of {count:,} vectors"
        return pd.concat([means, frame[frame["vector"].isna()]])
