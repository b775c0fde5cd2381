"""F over the steps of generation: the directions in which it moves, and how fast it drifts."""

from __future__ import annotations

import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from pdsf_lens.geometry.pca import NOISE, Axes, rounded_ratio
from pdsf_lens.geometry.subspaces import RANK_BOUNDS, Subspaces

# Three steps after the first are the fewest that test a curve with two parameters.
MIN_DECAY_STEPS = 4


def dynamic_basis(
    f: Float[Tensor, "prompt step d_model"], live: Bool[Tensor, "prompt step"], fitted: Subspaces
) -> Float[Tensor, "d_model rank"]:
    """F-dynamic: the main axes of each prompt's covariance over its live steps, averaged."""
    mask = rearrange(live, "prompt step -> prompt step 1")
    f, steps = torch.where(mask, f, 0).double(), mask.sum(dim=1, keepdim=True)
    moves = (f - f.sum(dim=1, keepdim=True) / steps) / (steps - 1).clamp_min(1).sqrt()
    rows = moves[live]
    taken = torch.cat([fitted.bases["D"], fitted.bases["S"]], dim=-1).to(rows)
    axes = Axes.of((rows - rows @ taken @ taken.T)[None])
    rank = rounded_ratio(axes.variances, *RANK_BOUNDS["F-topK"]).clamp_max(axes.rank)
    room = fitted.d_model - 2 - taken.shape[-1]
    return axes.basis(rank)[0, :, : min(int(rank), room)].to(fitted.mean)


def fit_decay(
    cosines: Float[Tensor, "prompt step"], live: Bool[Tensor, "prompt step"]
) -> tuple[Float[Tensor, "prompt"], Float[Tensor, "prompt"]]:
    """Least squares for cos(t) = a + (1 − a)·exp(−t/τ): each prompt's static share a, and τ.

    For a given τ the best a has a closed form, so τ is searched on a grid from 0.05 to 1,000
    steps, half a percent apart. Prompts with too few steps give missing values.
    """
    steps = torch.arange(cosines.shape[-1], dtype=torch.float64, device=cosines.device)
    taus = torch.logspace(-1.3, 3, 2000, dtype=torch.float64, device=cosines.device)
    shape = 1 - torch.exp(-steps / taus[:, None])
    fall = torch.where(live, 1 - cosines.double(), 0)
    cross = einsum(fall, shape, "prompt step, tau step -> prompt tau")
    power = einsum(live.double(), shape.square(), "prompt step, tau step -> prompt tau")
    depth = (cross / power).clamp(0, 2)  # 1 − a, and a is a cosine
    best = (depth.square() * power - 2 * depth * cross).nan_to_num(0).argmin(dim=-1)
    enough = live.sum(dim=-1) >= MIN_DECAY_STEPS
    static = 1 - depth.gather(-1, best[:, None])[:, 0]
    moves = static < 1 - NOISE  # a part that stays put has no time constant
    return torch.where(enough, static, torch.nan), torch.where(
        enough & moves, taus[best], torch.nan
    )
