"""When each edit first changes the output, over layers, seeds and doses, by replay."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pdsf_lens.interventions.comparison_frame import in_order
from pdsf_lens.interventions.conditions import Edits, arms_of, described, seeds_of, stacks_of
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.interventions.replaying import replay_arms
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.comparison import Divergence


def divergence(
    live: FittedModel,
    prompts: PromptSet,
    edits: Edits,
    layers: Any,
    seeds: int | Sequence[int],
    pushes: Any,
    max_new_tokens: int,
    temperature: float,
    anchor: str,
    stop_early: bool,
) -> Divergence:
    """Replay every edit at every layer, seed and dose."""
    stacks, listed = stacks_of(live.fit, None, layers), seeds_of(seeds)
    with live.running() as model:
        blocks = sorted(set().union(*stacks))
        call = EditingCall(live, model, prompts, blocks, max_new_tokens, temperature, anchor)
        arms = arms_of(edits, call.bases, stacks, listed, pushes)
        conditions = described(arms)
        turns = replay_arms(
            call,
            arms,
            lambda turn: (turn.frame(), turn.found.kl),
            "Replaying",
            stop_early=stop_early,
        )
    frames, kls = zip(*turns, strict=True)
    frame, order = in_order(frames)
    provenance = call.provenance(
        layers=[*map(list, stacks)],
        edits=conditions,
        seeds=listed,
        max_new_tokens=max_new_tokens,
        step_anchor=anchor,
        temperature=temperature,
        stop_early=stop_early,
    )
    kl = torch.from_numpy(np.concatenate(kls)[order])
    return Divergence(frame, provenance, list(prompts.texts), kl)
