"""Following the parts from step to step of a generation."""

from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from pdsf_lens.arguments import Layers, check_seed
from pdsf_lens.decomposition.fit_and_split import Parts, fit_bases, split
from pdsf_lens.decomposition.pca import rank_of, variance_shares
from pdsf_lens.decomposition.subspaces import PARTS
from pdsf_lens.decomposition.vectors import NOISE, dot, length, unit
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.fit import MIN_PROMPTS
from pdsf_lens.interventions.conditions import arms_of
from pdsf_lens.interventions.decoding import DecodedArms, decode_arms
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.result import tidy
from pdsf_lens.results.tracking import Tracking

# Three steps after the first are the fewest that test a curve with two parameters.
MIN_DECAY_STEPS = 4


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
    moves = enough & (static < 1 - NOISE)  # a part that stays put has no time constant
    return torch.where(enough, static, torch.nan), torch.where(moves, taus[best], torch.nan)


def _curves(
    part: Float[Tensor, "prompt step d_model"], state: Tensor, live: Bool[Tensor, "prompt step"]
) -> dict[str, Float[Tensor, "prompt step"]]:
    """A part's share of the state, and its cosine with its own start and with the others'."""
    directions = unit(part)
    own = dot(directions, directions[:, :1])
    others = (dot(directions, directions[:, :1].sum(dim=0)) - own) / (len(part) - 1)
    curves = {
        "share": (length(part) / length(state)).square(),
        "cosine": own,
        "other_cosine": others,
    }
    known = live & part[:, :1].any(dim=-1)
    return {
        name: torch.where(known & curve[..., 0].isfinite(), curve[..., 0], torch.nan)
        for name, curve in curves.items()
    }


def _by_step(parts: Parts, live: Bool[Tensor, "prompt step"]) -> Float[Tensor, "bin step"]:
    """Each bin's share of the variance across the prompts that are still going."""
    stacked = torch.stack([parts[bin] for bin in PARTS])
    return variance_shares(rearrange(stacked, "bin prompt step d -> bin step prompt d"), live.T)


def _held_out(
    decoded: DecodedArms, block: int, live: Bool[Tensor, "prompt step"]
) -> Float[Tensor, "bin step"] | None:
    """The same shares, for each half of the prompts under bases fitted without it.

    There are none if the lens was fitted on no tracked prompt, so that they are held out already.
    """
    fit, texts = decoded.call.live.fit.origin or decoded.call.live.fit, decoded.call.prompts.texts
    fitted, bases = fit.residuals.texts, decoded.call.bases[block]
    if fit.bare or fitted is None or not set(texts) & set(fitted) or len(texts) < 4:
        return None
    ranks, shares = {bin: int(bases.rank(bin)) for bin in bases.bases}, []
    for half in (slice(0, None, 2), slice(1, None, 2)):
        left_out = set(texts[half])
        if (
            len(rows := [row for row, text in enumerate(fitted) if text not in left_out])
            < MIN_PROMPTS
        ):
            return None
        found = fit_bases(fit.states([block])[:, rows], fit.directions[rows], ranks)
        refit = replace(
            bases, bases={bin: basis[0, :, : int(rank_of(basis))] for bin, basis in found.items()}
        )
        parts = split(decoded.after[block][half, -1], refit, decoded.anchors_by_step(-1)[half])
        shares.append(_by_step(parts, live[half]))
    return torch.stack(shares).nanmean(dim=0)


def _variance(decoded: DecodedArms, block: int, parts: Parts, live: Tensor) -> pd.DataFrame:
    observed, bases = _by_step(parts, live), decoded.call.bases[block]
    chance = torch.stack([bases.chance(bin) for bin in PARTS])[:, None].expand_as(observed)
    variants = {"observed": observed, "held-out": _held_out(decoded, block, live), "null": chance}
    known = {name: shares.double() for name, shares in variants.items() if shares is not None}
    labels = {"variant": list(known), "bin": PARTS, "step": range(live.shape[1])}
    return tidy(torch.stack(list(known.values())), **labels).assign(layer=block)


def track(
    live: FittedModel,
    prompts: PromptSet,
    edit: Any,
    layer: Layers,
    bins: Any,
    steps: int,
    seed: int,
    temperature: float,
    anchor: str,
) -> Tracking:
    """Generate, with the edit if there is one, and read the parts back at every step."""
    blocks, seed = live.fit.blocks(layer), check_seed(seed)
    with live.running() as model:
        call = EditingCall(live, model, prompts, blocks, steps, temperature, anchor)
        bins = list(dict.fromkeys([*call.bases[block := blocks[-1]].named(bins), "F"]))
        if (
            len(arms := arms_of({} if edit is None else edit, call.bases, [tuple(blocks)], [seed]))
            > 1
        ):
            raise Refusal("Tracking follows one edit at a time.")
        decoded = decode_arms(call, arms, seed, "Tracking", after=[block])
        parts, unfinished = decoded.parts(decoded.after, -1, block), decoded.live[:, -1]
        recorded, variance = (
            {bin: parts[bin] for bin in bins},
            _variance(decoded, block, parts, unfinished),
        )
    provenance = call.provenance(
        layers=blocks,
        seed=seed,
        max_new_tokens=steps,
        temperature=temperature,
        step_anchor=anchor,
        edit=arms[0].condition if arms else None,
    )
    return _result(parts.state, recorded, unfinished, variance, provenance)


def _result(
    state: Float[Tensor, "prompt step d_model"],
    parts: dict[str, Float[Tensor, "prompt step d_model"]],
    live: Bool[Tensor, "prompt step"],
    variance: pd.DataFrame,
    provenance: dict[str, Any],
) -> Tracking:
    curves = {bin: _curves(part, state, live) for bin, part in parts.items()}
    prompt, step = live.nonzero().T.cpu().numpy()
    labels = {"prompt": prompt, "step": step, "layer": provenance["layers"][-1]}
    frames = [
        pd.DataFrame(labels | {"bin": bin}).assign(
            **{name: curve[live].double().cpu().numpy() for name, curve in named.items()}
        )
        for bin, named in curves.items()
    ]
    static, tau = (value.cpu().numpy() for value in fit_decay(curves["F"]["cosine"], live))
    kept = {"state": state} | parts
    return Tracking(
        pd.concat(frames, ignore_index=True),
        provenance,
        pd.DataFrame({"prompt": range(len(state)), "static_share": static, "time_constant": tau}),
        {name: torch.where(live[..., None], part, torch.nan).cpu() for name, part in kept.items()},
        variance,
    )
