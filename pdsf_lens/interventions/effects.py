"""Single-pass effects: what one edit does to the next token, and to the layers above it."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from pdsf_lens.arguments import Layers, as_list
from pdsf_lens.decomposition.fit_and_split import Anchors, Parts, split
from pdsf_lens.decomposition.subspaces import PARTS, Subspaces
from pdsf_lens.decomposition.vectors import angle_between
from pdsf_lens.edits.protocol import Edit
from pdsf_lens.edits.rotate import Mix
from pdsf_lens.edits.scale import Scale
from pdsf_lens.edits.turn_and_stretch import Stretch, Turn
from pdsf_lens.interventions.comparison_frame import comparison_frame
from pdsf_lens.interventions.conditions import Edits, arms_of, default_edits, described
from pdsf_lens.interventions.divergence import clean_baseline
from pdsf_lens.interventions.edit_hook import EditHook
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.engine.passes import Recorder, greedy
from pdsf_lens.models.engine.replay import replay
from pdsf_lens.models.engine.streams import Batch
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.next_token import Effects
from pdsf_lens.results.result import tidy


def direction_and_magnitude(pushes: Any) -> dict[str, Edit]:
    """For each size of push: a turn, and a lengthening and a shortening by the same distance."""
    kinds: Any = {"turn": Turn, "lengthen": Stretch, "shorten": lambda push: Stretch(-push)}
    return {f"{name} {push:g}": kinds[name](push) for push in as_list(pushes) for name in kinds}


def _recovery(parts: Parts, bases: Subspaces, **labels: Any) -> pd.DataFrame:
    """Degrees between each clean part, which comes first, and the edited ones, at one layer."""
    vectors = {"state": parts.state} | {bin: parts[bin] for bin in PARTS if bases.rank(bin) > 1}
    angles = torch.stack([angle_between(v[:1].expand_as(v[1:]), v[1:]) for v in vectors.values()])
    return tidy(angles.rad2deg(), bin=list(vectors), **labels).rename(columns={"value": "angle"})


def effects(
    live: FittedModel, prompts: PromptSet, edits: Edits, layer: Layers, seed: int
) -> Effects:
    """Edit the prompt pass, and compare it with the clean one."""
    layers = live.fit.blocks(layer)
    above = [block for block in live.fit.layers if block >= layers[0]]
    with live.running() as model:
        call = EditingCall(live, model, prompts, above)
        if edits is None:
            rotations = default_edits([call.bases[block] for block in layers])
            edits = rotations | {"F mixed": Mix("F"), "F halved": Scale("F", 0.5)}
        arms = arms_of(edits, [], [seed])
        conditions = described(arms)

        def work(batch: Batch, anchors: Anchors) -> tuple[pd.DataFrame, pd.DataFrame]:
            clean = clean_baseline(call, batch, 1, greedy)
            hook = EditHook(call, arms, layers, batch.prompts, anchors, 1)
            recorder = Recorder(model, above, len(arms) * len(batch.prompts), 1)
            callbacks = recorder.after(hook.callbacks)
            found = replay(clean, len(arms), callbacks, reread=hook.whole_prompt, stop_early=False)
            measured = batch.prompts, found.first, clean.decoded.lengths, hook.pushes()
            frame = comparison_frame(arms, layers, *measured)
            frame["kl"] = found.kl[:, 0].astype(float)
            angles, labels = [], {"condition": list(conditions), "prompt": batch.prompts}
            for block, edited in recorder.states.items():
                both = torch.cat([clean.states[block], edited]).view(len(arms) + 1, len(batch), -1)
                parts = split(both, call.bases[block], anchors)
                angles.append(_recovery(parts, call.bases[block], **labels).assign(layer=block))
            return frame, pd.concat(angles)

        batches = call.each_batch(work, "Editing", steps=1, copies=len(arms) + 1)
        frame, recovery = map(pd.concat, zip(*(found for _, found in batches), strict=True))
    frame["changed"] = frame.pop("first_divergence").notna()
    del frame["steps_observed"]
    order = np.lexsort((frame["prompt"], pd.factorize(frame["condition"])[0]))
    return Effects(
        frame.iloc[order].reset_index(drop=True),
        live.fit.provenance(model.provenance(), layers=layers, seed=seed, edits=conditions),
        recovery.sort_values(["layer", "prompt"], kind="stable", ignore_index=True),
    )
