"""Single-pass effects: what one edit does to the next token, and to the layers above it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.arguments import Layers, as_list
from pdsf_lens.decomposition.fit_and_split import split
from pdsf_lens.decomposition.subspaces import PARTS
from pdsf_lens.decomposition.vectors import angle_between
from pdsf_lens.edits.in_prompt import AtPositions
from pdsf_lens.edits.protocol import BadResult, Edit, describe
from pdsf_lens.edits.rotate import Mix
from pdsf_lens.edits.scale import Scale
from pdsf_lens.edits.turn_and_stretch import Stretch, Turn
from pdsf_lens.interventions.comparison_frame import in_order
from pdsf_lens.interventions.conditions import (
    Arm,
    Edits,
    arms_of,
    default_edits,
    described,
    stacks_of,
)
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.interventions.replaying import ReplayedArms, replay_arms
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.engine.baseline import Baseline
from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.engine.replay import Reader
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.next_token import Effects
from pdsf_lens.results.result import tidy

Metric = Callable[[Float[Tensor, "batch d_vocab"], Int[Tensor, "batch"]], Float[Tensor, "batch"]]
"""A number for each row of next-token logits, given which prompt the row is."""


def direction_and_magnitude(pushes: Any) -> dict[str, Edit]:
    """For each size of push: a turn, and a lengthening and a shortening by the same distance."""
    kinds: Any = {"turn": Turn, "lengthen": Stretch, "shorten": lambda push: Stretch(-push)}
    return {f"{name} {push:g}": kinds[name](push) for push in as_list(pushes) for name in kinds}


def _recovery(call: EditingCall, turn: ReplayedArms) -> Iterator[pd.DataFrame]:
    """Degrees between each clean part and the edited ones, at each recorded layer."""
    labels: Any = {
        "condition": [a.condition for a in turn.arms],
        "prompt": turn.baseline.batch.prompts,
    }
    for block, edited in turn.states.items():
        bases, both = call.bases[block], torch.cat([turn.baseline.states[block], edited])
        parts = split(both.view(len(turn.arms) + 1, len(turn.anchors), -1), bases, turn.anchors)
        vectors = {"state": parts.state} | {bin: parts[bin] for bin in PARTS if bases.rank(bin) > 1}
        angles = [angle_between(v[:1].expand_as(v[1:]), v[1:]) for v in vectors.values()]
        frame = tidy(torch.stack(angles).rad2deg(), bin=list(vectors), **labels)
        yield frame.rename(columns={"value": "angle"}).assign(layer=block)


def _reader(metric: Metric, baseline: Baseline) -> Reader:
    def read(logits: Tensor, rows: Indices, steps: Indices) -> Tensor:
        values = metric(logits, torch.from_numpy(baseline.batch.prompts[rows]).to(logits.device))
        if not isinstance(values, Tensor) or values.shape != (len(rows),):
            got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise BadResult(
                f"metric(logits, prompts) must return one number for each row of logits, shape "
                f"[{len(rows)}]; got {got}. Index what you hold per prompt with `prompts`."
            )
        return values.float()

    return read


def _where(arms: Sequence[Arm]) -> pd.DataFrame | None:
    """Each condition's inner `edit` and its one `position`, if those tell all of them apart."""
    edits: Any = {arm.condition: arm.edit for arm in arms}
    single = (isinstance(e, AtPositions) and isinstance(e.positions, list) for e in edits.values())
    if not all(single) or any(
        len(e.positions) > 1 or as_list(e.positions[0]) != e.positions for e in edits.values()
    ):
        return None
    names = [describe(edit.edit) for edit in edits.values()]
    bins = [getattr(edit.edit, "bin", ()) for edit in edits.values()]
    bins = ["state" if bin is None else bin for bin in bins]
    by_bin = all(isinstance(bin, str) for bin in bins) and len(set(bins)) == len(set(names))
    positions = [edit.positions[0] for edit in edits.values()]
    where = pd.DataFrame({"edit": bins if by_bin else names, "position": positions}, list(edits))
    return None if where.duplicated().any() else where


def effects(
    live: FittedModel,
    prompts: PromptSet,
    edits: Edits,
    layer: Layers,
    layers: Any,
    seed: int,
    metric: Metric | None,
) -> Effects:
    """Edit the prompt pass, and compare it with the clean one."""
    stacks = stacks_of(live.fit, layer, layers)
    above = [block for block in live.fit.layers if block >= stacks[0][0] and len(stacks) == 1]

    def keep(turn: ReplayedArms) -> tuple[pd.DataFrame, list[pd.DataFrame]]:
        frame, found = turn.frame().drop(columns="steps_observed"), turn.found
        frame["kl"], frame["changed"] = (
            found.kl[:, 0].astype(float),
            frame.pop("first_divergence").notna(),
        )
        if metric is not None:
            frame["metric"], frame["baseline_metric"] = np.hstack(
                [found.values, found.clean], dtype=float
            ).T
        return frame, list(_recovery(call, turn))

    with live.running() as model:
        call = EditingCall(live, model, prompts, sorted(set(above).union(*stacks)))
        if edits is None:
            rotations = default_edits([call.bases[block] for stack in stacks for block in stack])
            edits = rotations | {"F mixed": Mix("F"), "F halved": Scale("F", 0.5)}
        arms = arms_of(edits, call.bases, stacks, [seed])
        conditions, reader = described(arms), metric and partial(_reader, metric)
        turns = replay_arms(call, arms, keep, "Editing", reader=reader, recorded=above)
    frame, angles = in_order(frame for frame, _ in turns)[0], [a for _, some in turns for a in some]
    recovery = pd.concat(
        angles or [pd.DataFrame(columns=["bin", "condition", "prompt", "angle", "layer"])]
    )
    provenance = call.provenance(
        layers=list(stacks[0]) if layers is None else [*map(list, stacks)],
        seed=seed,
        edits=conditions,
        **({} if metric is None else {"metric": describe(metric)}),
    )
    return Effects(
        frame if (where := _where(arms)) is None else frame.join(where, on="condition"),
        provenance,
        recovery.sort_values(["layer", "prompt"], kind="stable", ignore_index=True),
    )
