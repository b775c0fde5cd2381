"""When each edit first changes the output, over layers, seeds and doses, by replay."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from pdsf_lens.arguments import as_list
from pdsf_lens.decomposition.fit_and_split import Anchors
from pdsf_lens.interventions.comparison_frame import comparison_frame
from pdsf_lens.interventions.conditions import Arm, Edits, arms_of, described, seeds_of
from pdsf_lens.interventions.edit_hook import EditHook
from pdsf_lens.interventions.editing_call import EditingCall
from pdsf_lens.interventions.sampling import chooser
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.models.capture import rank_tokens
from pdsf_lens.models.engine.batching import row_limit
from pdsf_lens.models.engine.decode import decode
from pdsf_lens.models.engine.passes import Chooser, Recorder
from pdsf_lens.models.engine.replay import Baseline, replay
from pdsf_lens.models.engine.streams import Batch
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.comparison import Divergence

# Batches leave room for this many arms at once; further arms take turns.
ARMS_AT_ONCE = 6


@dataclass(frozen=True)
class MapCell:
    """The arms to run at one layer, or at several layers edited together."""

    layers: Sequence[int]
    arms: Sequence[Arm]


def clean_baseline(call: EditingCall, batch: Batch, steps: int, choose: Chooser) -> Baseline:
    """Decode a batch with no edit, recording what replay starts from."""
    model, top = call.model, call.model.n_layers - 1
    recorder = Recorder(model, {*call.bases, top}, len(batch.prompts), steps)
    quiet, predicted = replace(batch, tick=lambda share: None), None  # the bar counts the edits
    decoded = decode(quiet, 1, steps, recorder.after({}), choose=choose)
    if call.follow:
        predicted = rank_tokens(model, recorder.states[top].flatten(0, 1))[0].view(-1, steps)
    return Baseline(batch, decoded, recorder.states, choose, predicted)


def _turns(arms: Sequence[Arm], size: int) -> Iterator[Sequence[Arm]]:
    """Arms in turns of at most `size`. Those over the whole prompt share less, so they go apart."""
    for whole in (False, True):
        alike = [arm for arm in arms if arm.whole_prompt == whole]
        yield from (alike[i : i + size] for i in range(0, len(alike), size))


def _replay_batch(
    call: EditingCall,
    cells: Sequence[MapCell],
    steps: int,
    temperature: float,
    stop_early: bool,
    batch: Batch,
    anchors: Anchors,
) -> list[tuple[pd.DataFrame, np.ndarray]]:
    n, total, turns = len(batch), sum(len(cell.arms) for cell in cells), []
    size = max(1, row_limit(call.model, batch.tokens.shape[1] + steps) // n - 1)
    seeds = list(dict.fromkeys(arm.seed for cell in cells for arm in cell.arms))
    # A sampled baseline depends on the seed, and a greedy one serves all seeds.
    for served in [[seed] for seed in seeds] if temperature else [seeds]:
        choose = chooser(call.prompts.texts, batch.prompts, temperature, served[0])
        baseline = clean_baseline(call, batch, steps, choose)
        lengths = baseline.decoded.lengths
        for cell in cells:
            for arms in _turns([arm for arm in cell.arms if arm.seed in served], size):
                hook = EditHook(call, arms, cell.layers, batch.prompts, anchors, steps)
                options = {"reread": hook.whole_prompt, "stop_early": stop_early}
                found = replay(baseline, len(arms), hook.callbacks, **options)
                measured = batch.prompts, found.first, lengths, hook.pushes()
                turns.append((comparison_frame(arms, cell.layers, *measured), found.kl))
                batch.tick(len(arms) / total)
    return turns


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
    fit = live.fit
    named = fit.layers if isinstance(layers, str) and layers == "all" else as_list(layers) or [[]]
    sites = list(dict.fromkeys(tuple(fit.blocks(site)) for site in named))
    listed, options = seeds_of(seeds), {"temperature": temperature, "stop_early": stop_early}
    with live.running() as model:
        call = EditingCall(live, model, prompts, sorted(set().union(*sites)), anchor)
        cells = [
            MapCell(site, arms_of(edits, [call.bases[b] for b in site], listed, pushes))
            for site in sites
        ]
        conditions = described([arm for cell in cells for arm in cell.arms])
        work = partial(_replay_batch, call, cells, max_new_tokens, temperature, stop_early)
        copies = 1 + min(max(len(cell.arms) for cell in cells), ARMS_AT_ONCE)
        batches = call.each_batch(work, "Replaying", steps=max_new_tokens, copies=copies)
        frames, kls = zip(*(turn for _, turns in batches for turn in turns), strict=True)
    frame = pd.concat(frames, ignore_index=True)
    if any(len(site) > 1 for site in sites):
        frame["layer"] = frame["layer"].astype(str)
    keys = [key for key in ("layer", "condition", "dose", "seed") if key in frame]
    order = np.lexsort((frame["prompt"], frame.groupby(keys, sort=False).ngroup()))
    frame, kl = frame.iloc[order].reset_index(drop=True), np.concatenate(kls)[order]
    settings = {"seeds": listed, "max_new_tokens": max_new_tokens, "step_anchor": anchor, **options}
    provenance = live.fit.provenance(
        model.provenance(), layers=[*map(list, sites)], edits=conditions, **settings
    )
    return Divergence(frame, provenance, list(prompts.texts), torch.from_numpy(kl))
