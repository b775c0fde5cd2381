"""Following the parts from step to step of a generation."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from pdsf_lens.experiments.conditions import arms_of
from pdsf_lens.experiments.fitting import Fit
from pdsf_lens.experiments.intervention import Intervention, Setting
from pdsf_lens.experiments.splitting import live_steps, split
from pdsf_lens.experiments.trials import Batch, each_batch
from pdsf_lens.geometry.pca import dot, length, unit
from pdsf_lens.geometry.subspaces import named_bins
from pdsf_lens.geometry.temporal import fit_decay
from pdsf_lens.models.decode import decode
from pdsf_lens.models.passes import Recorder
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.effects import Tracking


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
    fit: Fit,
    prompts: PromptSet,
    edit: Any,
    *,
    layer: Any,
    bins: Any,
    max_new_tokens: int,
    seed: int,
) -> Tracking:
    """Generate, with the edit if there is one, and read the parts back at every step."""
    block, steps, bins = fit.block(layer), max_new_tokens, named_bins([*named_bins(bins), "F"])
    if len(arms := [] if edit is None else arms_of(edit, [], [seed])) > 1:
        raise ValueError("Tracking follows one edit at a time.")
    with fit.running() as model:
        setting = Setting(fit, model, prompts, [block])

        def work(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
            editor = Intervention(
                setting, [None, *arms], [block], batch.prompts, batch.anchors, steps
            )
            n, copies = len(batch.prompts), len(arms) + 1
            recorder = Recorder(model, [block], copies * n, steps)
            options: Any = {"reread": editor.whole_prompt, "tick": lambda: batch.advance(1 / steps)}
            decoded = decode(
                batch.context, copies, steps, recorder.after(editor.callbacks), **options
            )
            editor.pushes()  # refuses a non-finite edit
            live = live_steps(decoded.lengths[-n:], steps, model.device)
            return recorder.states[block][-n:], batch.anchors, live

        indices, found = zip(
            *each_batch(setting, steps, len(arms) + 1, "Tracking", work), strict=True
        )
        order = np.argsort(np.concatenate(indices))
        states, anchors, live = (torch.cat(pieces)[order] for pieces in zip(*found, strict=True))
        parts = split(states, setting.bases[block], rearrange(anchors, "p d -> p 1 d"), seed)
        recorded = {bin: parts[bin] for bin in bins}
    edited = arms[0].condition if arms else None
    provenance = fit.provenance(layers=[block], seed=seed, max_new_tokens=steps, edit=edited)
    return _result(parts.state, recorded, live, provenance)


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
