"""Generating with edits: in our own loop, or through hooks in the model's."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pdsf_lens.arguments import Layers, check_seed
from pdsf_lens.experiments.conditions import BASELINE, Arm, Edits, arms_of, described
from pdsf_lens.experiments.fitting import Fit
from pdsf_lens.experiments.intervention import Intervention, Setting
from pdsf_lens.experiments.splitting import observe
from pdsf_lens.experiments.trials import Batch, comparison_frame, each_batch
from pdsf_lens.models.base import Model
from pdsf_lens.models.decode import decode
from pdsf_lens.models.hooks import Hooks
from pdsf_lens.models.replay import NEVER
from pdsf_lens.models.text import decode_text, stop_tokens
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.generation import Generation


def generate(
    fit: Fit,
    prompts: PromptSet,
    edits: Edits,
    *,
    layer: Layers,
    max_new_tokens: int,
    seed: int,
    temperature: float,
    anchor: str,
) -> Generation:
    """Decode the baseline and every edit of every prompt."""
    layers, steps, seed = fit.blocks(layer), max_new_tokens, check_seed(seed)
    with fit.running() as model:
        setting = Setting(fit, model, prompts, layers, anchor)
        arms = arms_of(edits, list(setting.bases.values()), [seed])
        copies = len(arms) + 1

        def work(batch: Batch) -> tuple[list[list[int]], np.ndarray]:
            editor = Intervention(
                setting, [None, *arms], layers, batch.prompts, batch.anchors, steps
            )
            decoded = decode(
                batch.context,
                copies,
                steps,
                editor.callbacks,
                choose=batch.chooser(temperature, seed),
                reread=editor.whole_prompt,
                foresee=setting.follow,
                tick=lambda: batch.advance(1 / steps),
            )
            return decoded.lists(), editor.pushes()

        tokens: list[list[list[int]]] = [[[]] * len(prompts) for _ in range(copies)]
        pushes = np.zeros((copies, len(prompts), steps), np.float32)
        for indices, (rows, pushed) in each_batch(
            setting, steps, copies * (1 + setting.follow), "Generating", work
        ):
            pushes[:, indices] = pushed.reshape(copies, len(indices), steps)
            for row, ids in enumerate(rows):
                tokens[row // len(indices)][indices[row % len(indices)]] = ids
    settings = {"layers": layers, "seed": seed, "max_new_tokens": steps, "temperature": temperature}
    provenance = fit.provenance(
        **settings, step_anchor=anchor, edits=described(arms) if arms else {}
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


def hooks(fit: Fit, edit: Any, prompts: PromptSet, *, layer: Layers, seed: int) -> Hooks:
    """Hooks that apply one edit to these prompts, anchored on a clean pass made now."""
    if edit is None or isinstance(edit, dict):
        raise TypeError("Hooks apply one edit. To compare several, use lens.generate.")
    layers, model = fit.blocks(layer), fit.model()
    arms, setting = arms_of(edit, [], [seed]), Setting(fit, model, prompts, layers)
    anchors = observe(fit, prompts, layers[:1])[1]

    def begin() -> Any:
        return Intervention(setting, arms, layers, np.arange(len(prompts)), anchors).callbacks

    begin()  # so that a bad edit is refused here, and donors are read while no hook is attached
    return Hooks(model, fit.encode(model, prompts), layers, begin)
