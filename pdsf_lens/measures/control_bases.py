"""Directions that have a bin's rank, and lack the one thing that is claimed for the bin."""

import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.arguments import check_seed
from pdsf_lens.decomposition.draws import gaussian, generator, haar
from pdsf_lens.decomposition.dynamic import step_axes
from pdsf_lens.decomposition.pca import fix_signs
from pdsf_lens.decomposition.subspaces import RANK_BOUNDS
from pdsf_lens.errors import Refusal
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.prompts import Prompts

KINDS = ("no anchor", "random", "steps")


def control_basis(
    live: FittedModel,
    kind: str,
    bin: str,
    block: int,
    seed: int,
    prompts: Prompts | None,
    steps: int | None,
) -> Float[Tensor, "d_model rank"]:
    """Orthonormal columns, as many as `bin` has at this block."""
    if kind not in KINDS:
        raise Refusal(f"Unknown control {kind!r}. Choose from {', '.join(KINDS)}.")
    fitted = live.subspaces([block]).at(0)
    if not (rank := int(fitted.rank(bin))):
        raise Refusal(f"{bin} is empty at layer {block}. About 40 prompts fill every bin.")
    if kind == "random":
        rng = generator(check_seed(seed), "random subspace")
        return haar(fitted.method.visible(gaussian(rng, rank, fitted.d_model).to(fitted.mean)).T)
    if kind == "steps":
        with live.running() as model:
            run = live.clean_steps(model, [block], prompts, steps)
        axes = step_axes(fitted.method.visible(run.states[block]), run.unfinished)
        if (spanned := int(axes.rank)) < rank:
            raise Refusal(f"The steps span {spanned} axes, and {bin} has {rank}. Generate more.")
        return fix_signs(axes.directions(rank)[0].to(fitted.mean))
    if bin not in RANK_BOUNDS:
        raise Refusal(f"Only {', '.join(RANK_BOUNDS)} can be cut with no anchor; got {bin!r}.")
    plain = Cloud.of(live.fit.origin or live.fit, [block]).unanchored.subspaces.at(0)
    return fix_signs(plain.bases[bin].to(torch.float32))
