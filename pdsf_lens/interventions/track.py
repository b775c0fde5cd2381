"""Following the parts from step to step of a generation."""

from typing import Any

import pandas as pd
import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import Anchors, split
from pdsf_lens.decomposition.subspaces import named_bins
from pdsf_lens.decomposition.vectors import NOISE, dot, length, unit
from pdsf_lens.errors import Refusal
from pdsf_lens.interventions.conditions import arms_of
from pdsf_lens.interventions.edit_hook import EditHook
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.live.fitted_model import FittedModel, in_prompt_order
from pdsf_lens.models.engine.decode import decode
from pdsf_lens.models.engine.passes import Recorder
from pdsf_lens.models.engine.streams import Batch
from pdsf_lens.prompts import PromptSet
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


def track(
    live: FittedModel, prompts: PromptSet, edit: Any, layer: Any, bins: Any, steps: int, seed: int
) -> Tracking:
    """Generate, with the edit if there is one, and read the parts back at every step."""
    block, bins = live.fit.block(layer), named_bins([*named_bins(bins), "F"])
    if len(arms := [] if edit is None else arms_of(edit, [], [seed])) > 1:
        raise Refusal("Tracking follows one edit at a time.")
    with live.running() as model:
        call, copies = EditingCall(live, model, prompts, [block]), len(arms) + 1

        def work(batch: Batch, anchors: Anchors) -> tuple[Tensor, ...]:
            hook = EditHook(call, [None, *arms], [block], batch.prompts, anchors, steps)
            recorder, n = Recorder(model, [block], copies * len(batch), steps), len(batch)
            callbacks = recorder.after(hook.callbacks)
            decoded = decode(batch, copies, steps, callbacks, reread=hook.whole_prompt)
            hook.pushes()  # refuses a non-finite edit
            return recorder.states[block][-n:], anchors, decoded.live()[-n:]

        batches = call.each_batch(work, "Tracking", steps=steps, copies=copies)
        states, anchors, unfinished = in_prompt_order(batches)
        parts = split(states, call.bases[block], rearrange(anchors, "p d -> p 1 d"), seed)
        recorded = {bin: parts[bin] for bin in bins}
    edited = arms[0].condition if arms else None
    provenance = live.fit.provenance(
        model.provenance(), layers=[block], seed=seed, max_new_tokens=steps, edit=edited
    )
    return _result(parts.state, recorded, unfinished, provenance)


def _result(
    state: Float[Tensor, "prompt step d_model"],
    parts: dict[str, Float[Tensor, "prompt step d_model"]],
    live: Bool[Tensor, "prompt step"],
    provenance: dict[str, Any],
) -> Tracking:
    curves = {bin: _curves(part, state, live) for bin, part in parts.items()}
    prompt, step = live.nonzero().T.cpu().numpy()
    labels = {"prompt": prompt, "step": step, "layer": provenance["layers"][0]}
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
    )
