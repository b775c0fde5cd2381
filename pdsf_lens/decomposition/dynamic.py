"""F-dynamic: the directions in which F moves from one generated token to the next."""

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from pdsf_lens.decomposition.pca import Axes, rounded_ratio
from pdsf_lens.decomposition.subspaces import RANK_BOUNDS, Subspaces


def step_axes(x: Float[Tensor, "prompt step d_model"], live: Bool[Tensor, "prompt step"]) -> Axes:
    """The principal axes of each prompt's covariance over its live steps, averaged."""
    mask = rearrange(live, "prompt step -> prompt step 1")
    x, steps = torch.where(mask, x, 0).double(), mask.sum(dim=1, keepdim=True)
    moves = (x - x.sum(dim=1, keepdim=True) / steps) / (steps - 1).clamp_min(1).sqrt()
    return Axes.of(moves[live][None])


def dynamic_basis(
    f: Float[Tensor, "prompt step d_model"], live: Bool[Tensor, "prompt step"], fitted: Subspaces
) -> Float[Tensor, "d_model rank"]:
    """F-dynamic: the main axes along which F moves."""
    f = f.double()
    taken = torch.cat([fitted.bases["D"], fitted.bases["S"]], dim=-1).to(f)
    axes = step_axes(f - f @ taken @ taken.T, live)
    rank = rounded_ratio(axes.variances, *RANK_BOUNDS["F-topK"]).clamp_max(axes.rank)
    room = fitted.d_model - 2 - taken.shape[-1]
    return axes.basis(rank)[0, :, : min(int(rank), room)].to(fitted.mean)
