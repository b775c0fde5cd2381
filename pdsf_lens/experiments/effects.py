"""Single-pass effects: what one edit does to the next token, and to the layers above it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pdsf_lens.arguments import Layers, as_list
from pdsf_lens.edits import Edit, Mix, Scale, Stretch, Turn
from pdsf_lens.experiments.conditions import Arm, Edits, arms_of, default_edits, described
from pdsf_lens.experiments.divergence import clean_baseline
from pdsf_lens.experiments.fitting import Fit
from pdsf_lens.experiments.intervention import Intervention, Setting
from pdsf_lens.experiments.splitting import split
from pdsf_lens.experiments.trials import Batch, comparison_frame, each_batch
from pdsf_lens.geometry.pca import angle_between
from pdsf_lens.geometry.subspaces import PARTS, Subspaces
from pdsf_lens.models.passes import Recorder, greedy
from pdsf_lens.models.replay import replay
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.effects import Effects


def direction_and_magnitude(pushes: Any) -> dict[str, Edit]:
    """For each size of push: a turn, and a lengthening and a shortening by the same distance."""
    edits: dict[str, Edit] = {}
    for push in as_list(pushes):
        edits |= {
            f"turn {push:g}": Turn(push),
            f"lengthen {push:g}": Stretch(push),
            f"shorten {push:g}": Stretch(-push),
        }
    return edits


def _recovery(
    bases: Subspaces, clean: Tensor, edited: Tensor, batch: Batch, arms: Sequence[Arm]
) -> pd.DataFrame:
    """Degrees between each clean part and the edited one, at one layer."""
    states = torch.cat([clean, edited]).view(len(arms) + 1, len(batch.prompts), -1)
    parts = split(states, bases, batch.anchors)
    vectors = {"state": parts.state} | {bin: parts[bin] for bin in PARTS if bases.rank(bin) > 1}
    angles = torch.stack([angle_between(v[:1].expand_as(v[1:]), v[1:]) for v in vectors.values()])
    index = pd.MultiIndex.from_product(
        [list(vectors), [arm.condition for arm in arms], batch.prompts],
        names=["bin", "condition", "prompt"],
    )
    return pd.DataFrame({"angle": angles.rad2deg().flatten().cpu().numpy()}, index).reset_index()


def effects(fit: Fit, prompts: PromptSet, edits: Edits, *, layer: Layers, seed: int) -> Effects:
    """Edit the prompt pass, and compare it with the clean one."""
    layers = fit.blocks(layer)
    above = [block for block in fit.layers if block >= layers[0]]
    with fit.running() as model:
        setting = Setting(fit, model, prompts, above)
        if edits is None:
            rotations = default_edits([setting.bases[block] for block in layers])
            edits = rotations | {"F mixed": Mix("F"), "F halved": Scale("F", 0.5)}
        arms = arms_of(edits, [], [seed])
        conditions = described(arms)

        def work(batch: Batch) -> tuple[pd.DataFrame, pd.DataFrame]:
            clean = clean_baseline(setting, batch, 1, greedy)
            editor = Intervention(setting, arms, layers, batch.prompts, batch.anchors, 1)
            recorder = Recorder(model, above, len(arms) * len(batch.prompts), 1)
            callbacks = recorder.after(editor.callbacks)
            found = replay(
                clean, len(arms), callbacks, reread=editor.whole_prompt, stop_early=False
            )
            measured = batch.prompts, found.first, clean.decoded.lengths, editor.pushes()
            frame = comparison_frame(arms, layers, *measured).assign(
                kl=found.kl[:, 0].astype(float)
            )
            angles = [
                _recovery(setting.bases[b], clean.states[b], edited, batch, arms).assign(layer=b)
                for b, edited in recorder.states.items()
            ]
            return frame, pd.concat(angles)

        batches = each_batch(setting, 1, len(arms) + 1, "Editing", work)
        frame, recovery = map(pd.concat, zip(*(found for _, found in batches), strict=True))
    frame = frame.assign(changed=frame.pop("first_divergence").notna()).drop(
        columns="steps_observed"
    )
    order = np.lexsort((frame["prompt"], pd.factorize(frame["condition"])[0]))
    return Effects(
        frame.iloc[order].reset_index(drop=True),
        fit.provenance(layers=layers, seed=seed, edits=conditions),
        recovery.sort_values(["layer", "prompt"], kind="stable", ignore_index=True),
    )
