"""How likely given continuations are under each edit."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pdsf_lens.arguments import as_list
from pdsf_lens.errors import Refusal
from pdsf_lens.interventions.comparison_frame import in_order
from pdsf_lens.interventions.conditions import BASELINE, Arm, Edits, arms_of, described, stacks_of
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.interventions.replaying import ReplayedArms, replay_arms
from pdsf_lens.live.anchoring import encoding_of
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine.baseline import Baseline
from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.engine.replay import NEVER, Reader
from pdsf_lens.models.tokenizing import Ids, token_ids
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.scores import Scores


def _continuations(live: FittedModel, model: Model, prompts: PromptSet, given: Any) -> list[Ids]:
    """Each prompt's continuation as ids, from a text or a list of ids."""
    listed = as_list(given)
    if len(listed) not in (1, len(prompts)) or not all(isinstance(c, Iterable) for c in listed):
        raise Refusal(
            f"Give one continuation for all prompts, or one for each of {len(prompts)}. Each is a "
            f"text or a list of token ids; got {given!r:.60}."
        )
    listed = listed * (len(prompts) // len(listed))
    if empty := [index for index, continuation in enumerate(listed) if not len(continuation)]:
        raise Refusal(f"Continuation {empty[0]} is empty. Give it at least one token.")
    texts = [c if isinstance(c, str) else "" for c in listed]
    encoded = encoding_of(live.fit, model).continuing(model, prompts, texts)
    return [
        ids if isinstance(c, str) else tuple(token_ids(model, as_list(c)).tolist())
        for c, ids in zip(listed, encoded, strict=True)
    ]


def _log_probability(baseline: Baseline) -> Reader:
    def read(logits: Tensor, prompts: Indices, steps: Indices) -> Tensor:
        tokens = baseline.decoded.tokens[prompts, steps]
        return logits.log_softmax(dim=-1).gather(-1, tokens[:, None])[:, 0]

    return read


def _frame(turn: ReplayedArms) -> pd.DataFrame:
    frame = turn.frame(np.full_like(turn.found.first, NEVER)).drop(columns="first_divergence")
    frame["tokens"] = frame.pop("steps_observed")
    counted = np.arange(turn.pushes.shape[1]) < frame[["tokens"]].to_numpy()
    for prefix, values in (("", turn.found.values), ("baseline_", turn.found.clean)):
        frame[f"{prefix}log_prob"] = total = values.sum(axis=1, dtype=float, where=counted)
        frame[f"{prefix}perplexity"] = np.exp(-total / frame["tokens"])
    return frame


def score(
    live: FittedModel,
    prompts: PromptSet,
    continuations: Any,
    edits: Edits,
    layer: Any,
    layers: Any,
    seed: int,
    anchor: str,
) -> Scores:
    """Feed each continuation with no edit, and replay it under each."""
    stacks = stacks_of(live.fit, layer, layers)
    with live.running() as model:
        given, blocks = (
            _continuations(live, model, prompts, continuations),
            sorted(set().union(*stacks)),
        )
        call = EditingCall(live, model, prompts, blocks, given, anchor=anchor)
        arms = arms_of(edits, call.bases, stacks, [seed])
        conditions = described(arms) if arms else {}
        arms = arms or [Arm(BASELINE, lambda parts, step: parts.state, seed, stacks[0])]
        frame, _ = in_order(replay_arms(call, arms, _frame, "Scoring", reader=_log_probability))
    shown = [*map(list, stacks)] if layers is not None else list(stacks[0])
    settings = {"layers": shown, "seed": seed, "step_anchor": anchor, "edits": conditions}
    return Scores(frame, call.provenance(**settings), list(prompts.texts), list(map(list, given)))
