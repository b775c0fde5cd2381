"""When each edit first changes the output, over layers, seeds and doses, by replay."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from pdsf_lens.arguments import as_list
from pdsf_lens.experiments.conditions import Arm, Edits, arms_of, described, seeds_of
from pdsf_lens.experiments.fitting import Fit
from pdsf_lens.experiments.intervention import Intervention, Setting
from pdsf_lens.experiments.trials import Batch, comparison_frame, each_batch
from pdsf_lens.models.batching import row_limit
from pdsf_lens.models.capture import rank_tokens
from pdsf_lens.models.decode import decode
from pdsf_lens.models.passes import Chooser, Recorder
from pdsf_lens.models.replay import Baseline, replay
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.comparison import Divergence

# Batches leave room for this many arms at once; further arms take turns.
ARMS_AT_ONCE = 6


@dataclass(frozen=True)
class Cell:
    """The arms to run at one layer, or at several layers edited together."""

    layers: Sequence[int]
    arms: Sequence[Arm]


def clean_baseline(setting: Setting, batch: Batch, steps: int, choose: Chooser) -> Baseline:
    """Decode a batch with no edit, recording what replay starts from."""
    model, top = setting.model, setting.model.n_layers - 1
    recorder = Recorder(model, {*setting.bases, top}, len(batch.prompts), steps)
    decoded = decode(batch.context, 1, steps, recorder.after({}), choose=choose)
    predicted = None
    if setting.follow:
        predicted = rank_tokens(model, recorder.states[top].flatten(0, 1))[0].view(-1, steps)
    return Baseline(batch.context, decoded, recorder.states, choose, predicted)


def _turns(arms: Sequence[Arm], size: int) -> Iterator[Sequence[Arm]]:
    """Arms in turns of at most `size`. Those over the whole prompt share less, so they go apart."""
    for whole in (False, True):
        alike = [arm for arm in arms if arm.whole_prompt == whole]
        yield from (alike[i : i + size] for i in range(0, len(alike), size))


def _replay_batch(
    setting: Setting,
    batch: Batch,
    cells: Sequence[Cell],
    steps: int,
    *,
    temperature: float,
    stop_early: bool,
) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
    n, total = len(batch.prompts), sum(len(cell.arms) for cell in cells)
    size = max(1, row_limit(setting.model, batch.context.tokens.shape[1] + steps) // n - 1)
    seeds = list(dict.fromkeys(arm.seed for cell in cells for arm in cell.arms))
    # A sampled baseline depends on the seed, and a greedy one serves all seeds.
    for served in [[seed] for seed in seeds] if temperature else [seeds]:
        baseline = clean_baseline(setting, batch, steps, batch.chooser(temperature, served[0]))
        lengths = baseline.decoded.lengths
        for cell in cells:
            for arms in _turns([arm for arm in cell.arms if arm.seed in served], size):
                editor = Intervention(
                    setting, arms, cell.layers, batch.prompts, batch.anchors, steps
                )
                options = {"reread": editor.whole_prompt, "stop_early": stop_early}
                found = replay(baseline, len(arms), editor.callbacks, **options)
                measured = batch.prompts, found.first, lengths, editor.pushes()
                yield comparison_frame(arms, cell.layers, *measured), found.kl
                batch.advance(len(arms) / total)


def divergence(
    fit: Fit,
    prompts: PromptSet,
    edits: Edits,
    *,
    layers: Any,
    seeds: int | Sequence[int],
    pushes: Any,
    max_new_tokens: int,
    temperature: float,
    anchor: str,
    stop_early: bool,
) -> Divergence:
    """Replay every edit at every layer, seed and dose."""
    named = fit.layers if isinstance(layers, str) and layers == "all" else as_list(layers) or [[]]
    sites = list(dict.fromkeys(tuple(fit.blocks(site)) for site in named))
    listed, options = seeds_of(seeds), {"temperature": temperature, "stop_early": stop_early}
    with fit.running() as model:
        setting = Setting(fit, model, prompts, sorted({b for site in sites for b in site}), anchor)
        cells = [
            Cell(site, arms_of(edits, [setting.bases[b] for b in site], listed, pushes))
            for site in sites
        ]
        conditions = described([arm for cell in cells for arm in cell.arms])

        def work(batch: Batch) -> list[tuple[pd.DataFrame, np.ndarray]]:
            return list(_replay_batch(setting, batch, cells, max_new_tokens, **options))  # type: ignore[arg-type]

        copies = 1 + min(max(len(cell.arms) for cell in cells), ARMS_AT_ONCE)
        batches = each_batch(setting, max_new_tokens, copies, "Replaying", work)
        frames, kls = zip(*(turn for _, turns in batches for turn in turns), strict=True)
    frame = pd.concat(frames, ignore_index=True)
    if any(len(site) > 1 for site in sites):
        frame["layer"] = frame["layer"].astype(str)
    cell = frame.groupby(
        [c for c in ("layer", "condition", "dose", "seed") if c in frame], sort=False
    )
    order = np.lexsort((frame["prompt"], cell.ngroup()))
    settings = {"seeds": listed, "max_new_tokens": max_new_tokens, "step_anchor": anchor}
    return Divergence(
        frame.iloc[order].reset_index(drop=True),
        fit.provenance(
            layers=[list(site) for site in sites], edits=conditions, **settings, **options
        ),
        list(prompts.texts),
        torch.from_numpy(np.concatenate(kls)[order]),
    )
