"""Generating the baseline and every edit of every prompt in one loop."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from torch import Tensor

from pdsf_lens.arguments import Layers, check_seed
from pdsf_lens.decomposition.fit_and_split import Anchors
from pdsf_lens.interventions.comparison_frame import comparison_frame
from pdsf_lens.interventions.conditions import BASELINE, Arm, Edits, arms_of, described
from pdsf_lens.interventions.edit_hook import EditHook
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.interventions.sampling import chooser
from pdsf_lens.live.fitted_model import FittedModel, in_prompt_order
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine.decode import decode
from pdsf_lens.models.engine.replay import NEVER
from pdsf_lens.models.engine.streams import Batch
from pdsf_lens.models.tokenizing import decode_text, stop_tokens
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.generation import Generation


def generate(
    live: FittedModel,
    prompts: PromptSet,
    edits: Edits,
    layer: Layers,
    steps: int,
    seed: int,
    temperature: float,
    anchor: str,
) -> Generation:
    """Decode the baseline and every edit of every prompt."""
    layers, seed = live.fit.blocks(layer), check_seed(seed)
    with live.running() as model:
        call = EditingCall(live, model, prompts, layers, anchor)
        arms = arms_of(edits, list(call.bases.values()), [seed])
        copies = len(arms) + 1

        def work(batch: Batch, anchors: Anchors) -> tuple[Tensor, ...]:
            hook = EditHook(call, [None, *arms], layers, batch.prompts, anchors, steps)
            choose = chooser(prompts.texts, batch.prompts, temperature, seed)
            options = {"reread": hook.whole_prompt, "foresee": call.follow}
            decoded = decode(batch, copies, steps, hook.callbacks, choose=choose, **options)
            found = decoded.tokens.cpu(), decoded.live().cpu(), torch.from_numpy(hook.pushes())
            return tuple(rearrange(f, "(arm n) step -> n arm step", arm=copies) for f in found)

        rows = copies * (1 + call.follow)
        batches = call.each_batch(work, "Generating", steps=steps, copies=rows)
        ids, kept, pushes = (found.transpose(0, 1).numpy() for found in in_prompt_order(batches))
    tokens = [[ids[a, p, kept[a, p]].tolist() for p in range(len(prompts))] for a in range(copies)]
    settings = {"layers": layers, "seed": seed, "max_new_tokens": steps, "temperature": temperature}
    edited = described(arms) if arms else {}
    provenance = live.fit.provenance(
        model.provenance(), **settings, step_anchor=anchor, edits=edited
    )
    return _result(model, prompts, arms, layers, tokens, pushes, provenance)


def _first_difference(a: list[int], b: list[int]) -> int:
    return next((step for step, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), NEVER)


def _result(
    model: Model,
    prompts: PromptSet,
    arms: Sequence[Arm],
    layers: Sequence[int],
    tokens: list[list[list[int]]],
    pushes: np.ndarray,
    provenance: dict[str, Any],
) -> Generation:
    stops, names = set(stop_tokens(model)), [BASELINE, *(arm.condition for arm in arms)]

    def text(ids: list[int]) -> str:
        return decode_text(model, [token for token in ids if token not in stops])

    def mark(ids: list[int], whole: str, step: int) -> list[int] | None:
        """The changed token's characters. One that ends inside a character takes all of it."""
        if step == NEVER:
            return None
        start = len(os.path.commonprefix([text(ids[:step]), whole]))
        return [start, min(len(whole), max(start + 1, len(text(ids[: step + 1]))))]

    texts = [[text(ids) for ids in rows] for rows in tokens]
    first = [list(map(_first_difference, rows, tokens[0])) for rows in tokens]
    marks = [list(map(mark, *rows)) for rows in zip(tokens, texts, first, strict=True)]
    frame: pd.DataFrame = comparison_frame(
        arms,
        layers,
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
    return Generation(frame, provenance, list(prompts.texts), *by_name)
