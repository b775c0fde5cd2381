"""Generating the baseline and every edit of every prompt in one loop."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.arguments import Layers, check_seed
from pdsf_lens.decomposition.subspaces import PARTS
from pdsf_lens.interventions.comparison_frame import comparison_frame, in_order
from pdsf_lens.interventions.conditions import BASELINE, Arm, Edits, arms_of, described, stacks_of
from pdsf_lens.interventions.decoding import DecodedArms, decode_arms
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.engine.replay import NEVER
from pdsf_lens.models.token_text import spell
from pdsf_lens.models.tokenizing import stop_tokens
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.generation import Generation, run_name


def generate(
    live: FittedModel,
    prompts: PromptSet,
    edits: Edits,
    layer: Layers,
    layers: Any,
    steps: int,
    seed: int,
    temperature: float,
    anchor: str,
    record: bool,
) -> Generation:
    """Decode the baseline and every edit of every prompt."""
    stacks, seed = stacks_of(live.fit, layer, layers), check_seed(seed)
    blocks = sorted(set().union(*stacks))
    with live.running() as model:
        call = EditingCall(live, model, prompts, blocks, steps, temperature, anchor)
        arms, recorded = arms_of(edits, call.bases, stacks, [seed]), blocks * bool(record)
        decoded = decode_arms(call, arms, seed, "Generating", recorded, recorded)
        named = [run_name(arm.condition, arm.layer if len(stacks) > 1 else None) for arm in arms]
        names = [BASELINE, *named]
        kept = [_parts(decoded, names, when) for when in (decoded.before, decoded.after) if record]
    provenance = call.provenance(
        layers=blocks if layers is None else [*map(list, stacks)],
        seed=seed,
        max_new_tokens=steps,
        temperature=temperature,
        step_anchor=anchor,
        edits=described(arms) if arms else {},
    )
    frame, by_name = _outputs(decoded, arms, names)
    return Generation(frame, provenance, list(prompts.texts), *by_name, *kept)


def _parts(
    decoded: DecodedArms, names: Sequence[str], states: dict[int, Tensor]
) -> dict[str, dict[str, Float[Tensor, "layer prompt step d_model"]]]:
    """By condition, the state and its parts. They are NaN once an output has ended."""
    found = {}
    for arm, name in enumerate(names):
        layers, live = [decoded.parts(states, arm, block) for block in states], decoded.live[:, arm]
        bins = [*PARTS, *decoded.call.live.fit.own_bins]
        stacked = {"state": torch.stack([parts.state for parts in layers])}
        stacked |= {bin: torch.stack([parts[bin] for parts in layers]) for bin in bins}
        found[name] = {
            b: torch.where(live[..., None], v, torch.nan).cpu() for b, v in stacked.items()
        }
    return found


def _first_difference(a: list[int], b: list[int]) -> int:
    return next((step for step, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), NEVER)


def _mark(spelt: tuple[str, list[tuple[int, int]]], step: int) -> list[int] | None:
    """The changed token's characters. A stop token has none, and comes last."""
    text, spans = spelt
    return None if step == NEVER else list([*spans, (len(text), len(text))][step])


def _outputs(
    decoded: DecodedArms, arms: Sequence[Arm], names: Sequence[str]
) -> tuple[pd.DataFrame, list[Any]]:
    """The frame, and by condition the tokens, texts, pushes and marks."""
    model, prompts = decoded.call.model, decoded.call.prompts
    found = decoded.tokens, decoded.live, decoded.pushes
    ids, kept, pushes = (values.transpose(0, 1).cpu().numpy() for values in found)
    tokens = [
        [row[live].tolist() for row, live in zip(*arm, strict=True)]
        for arm in zip(ids, kept, strict=True)
    ]
    stops = set(stop_tokens(model))
    spelt = [[spell(model, [t for t in ids if t not in stops]) for ids in rows] for rows in tokens]
    texts = [[text for text, _ in rows] for rows in spelt]
    first = [list(map(_first_difference, rows, tokens[0], strict=True)) for rows in tokens]
    marks = [list(map(_mark, *rows, strict=True)) for rows in zip(spelt, first, strict=True)]
    frame: pd.DataFrame = comparison_frame(
        arms,
        np.arange(len(prompts)),
        np.array(first[1:], np.int64).ravel(),
        np.array([len(ids) for ids in tokens[0]]),
        pushes[1:].reshape(-1, pushes.shape[-1]),
    ).assign(
        prompt_text=list(prompts.texts) * len(arms),
        baseline=texts[0] * len(arms),
        output=[output for outputs in texts[1:] for output in outputs],
    )
    trimmed = [
        [row[: len(ids)].tolist() for row, ids in zip(*pair, strict=True)]
        for pair in zip(pushes, tokens, strict=True)
    ]
    by_name: list[dict[str, Any]] = [
        dict(zip(names, values, strict=True)) for values in (tokens, texts, trimmed, marks)
    ]
    return in_order([frame])[0], by_name
