"""Trials of behaviour: edits and their controls on the same prompts, under several seeds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch.nn.functional as F

from pdsf_lens.claims import experiments
from pdsf_lens.claims.lenses import Lenses, evenly
from pdsf_lens.claims.trial import MIN_PROMPTS, Trial, check_enough, folds_of
from pdsf_lens.edits.combine import Matched, OfMean
from pdsf_lens.edits.protocol import Edit, EditFunction, Run, start
from pdsf_lens.edits.rotate import Rotate
from pdsf_lens.edits.turn_and_stretch import Turn
from pdsf_lens.errors import Refusal
from pdsf_lens.interventions.effects import direction_and_magnitude
from pdsf_lens.measures.definition import MAX_PAIRWISE
from pdsf_lens.outcomes import degenerate
from pdsf_lens.outcomes.labels import FAILURE, FRAME_SHIFT, UNLABELLED
from pdsf_lens.prompts import PromptSet
from pdsf_lens.results.generation import Generation

# Timing is followed this far, which is over twice the paper's mean for S.
TIMING_TOKENS = 16
# The last block is left out, since the final norm hides any change of length there.
DEPTHS, PUSH = (0.15, 0.3, 0.5, 0.7, 0.85), 0.3
EARLY = 0.15
# A smaller KL is rounding.
LEAST_KL = 1e-6


@dataclass(frozen=True)
class _Seeded:
    """An edit with a seed of its own, so that one call can run several seeds."""

    edit: Edit
    seed: int

    def start(self, run: Run) -> EditFunction:
        return start(self.edit, replace(run, seed=self.seed))


def _seeded(edits: Mapping[tuple[str, int], Edit]) -> dict[str, Edit]:
    return {f"{name}#{seed}": _Seeded(edit, seed) for (name, seed), edit in edits.items()}


def edits_trial(frame: pd.DataFrame, prompts: PromptSet, measured: Mapping[str, Any]) -> Trial:
    """Average each measured column over a prompt's seeds, for every layer and condition."""
    frame = frame.assign(**measured, condition=frame["condition"].str.partition("#")[0])
    tables = {
        layer: rows.groupby(["prompt", "condition"])[[*measured]].mean().unstack().swaplevel(axis=1)
        for layer, rows in frame.groupby("layer")
    }
    return Trial.of_prompts(tables, folds_of(len(prompts), prompts.groups))


def _replayed_prompts(lenses: Lenses) -> PromptSet:
    prompts = lenses.edited if lenses.settings.replicate else lenses.prompts
    check_enough(len(prompts))
    return prompts[evenly(len(prompts), MAX_PAIRWISE)]


def _matched(lenses: Lenses, bin: str, *kinds: str, layer: Any = None) -> dict[str, Edit]:
    """Controls for rotating a bin, each at that rotation's push. A kind may be another bin."""
    lens = lenses.editor
    block = lenses.block if layer is None else lens.block(layer)
    controls: dict[str, Edit] = {
        "no anchor": Rotate(lens.control_basis("no anchor", bin, block)),
        "mean": OfMean(Rotate(bin)),
        "isotropic": Turn(1),
        "covariance": Turn(1, like=lens.residuals.states[block]),
    }
    return {
        f"{kind} at {bin}'s push": Matched(controls.get(kind) or Rotate(kind), to=Rotate(bin))
        for kind in kinds
    }


def _rotations(*bins: str) -> dict[str, Edit]:
    return {bin: Rotate(bin) for bin in bins}


def _replay(lenses: Lenses, edits: Mapping[str, Edit], layers: Any, tokens: int) -> Trial:
    prompts, lens = _replayed_prompts(lenses), lenses.editor
    run = lens.divergence(prompts, edits, layers=layers, seeds=lenses.seeds, max_new_tokens=tokens)
    changed = run.frame["first_divergence"].notna()
    measured = {
        "changed": changed,
        "tokens kept": run.frame["steps_observed"] - changed,
        "log KL": run.kl[:, 0].clamp_min(LEAST_KL).log().numpy(),
    }
    return edits_trial(run.frame, prompts, measured)


def first_token(lenses: Lenses) -> Trial:
    """What D and its controls do to the first token."""
    edits = _rotations("D", "S") | {"D about the mean": Rotate("D", about="mean")}
    edits |= _matched(lenses, "D", "S", "no anchor", "mean", "isotropic", "covariance")
    return _replay(lenses, edits, lenses.block, 1)


def timing(lenses: Lenses) -> Trial:
    """How long outputs last under S and its controls."""
    edits = _rotations("D", "S", "F-topK")
    edits |= _matched(lenses, "S", "D", "no anchor", "mean", "isotropic")
    return _replay(lenses, edits, lenses.block, min(TIMING_TOKENS, lenses.settings.tokens))


def direction(lenses: Lenses) -> Trial:
    """A turn and both changes of length, at several depths."""
    edits = {name.split()[0]: edit for name, edit in direction_and_magnitude(PUSH).items()}
    return _replay(lenses, edits, list(DEPTHS), 1)


def recovery(lenses: Lenses) -> Trial:
    """The angle that an early edit leaves at its own block and at the last."""
    edits = _rotations("D", "S") | _matched(lenses, "D", "no anchor", "isotropic", layer=EARLY)
    arms = _seeded({(name, seed): edit for name, edit in edits.items() for seed in lenses.seeds})
    prompts = _replayed_prompts(lenses)
    angles = lenses.editor.effects(prompts, arms, layer=EARLY).recovery
    ends = {"edit": angles["layer"].min(), "top": angles["layer"].max()}
    measured = {
        f"{part} at the {end}": angles["angle"].where(
            (angles["bin"] == part) & (angles["layer"] == at)
        )
        for part in ("state", "D", "S")
        for end, at in ends.items()
    }
    return edits_trial(angles.assign(layer=ends["edit"]), prompts, measured)


def decay(lenses: Lenses) -> Trial:
    """How near F, and the whole state, stay to their first step."""
    folds, parts = (
        folds_of(len(lenses.edited), lenses.edited.groups),
        experiments.tracking(lenses).parts,
    )
    cosines = {
        (name, "cosine"): F.cosine_similarity(part[:, 1:], part[:, :1], dim=-1).nanmean(1).numpy()
        for name, part in parts.items()
    }
    return Trial.of_prompts({lenses.block: pd.DataFrame(cosines)}, folds)


@experiments.once
def _twins_baselines(lenses: Lenses) -> list[str]:
    return lenses.editor.generate(lenses.edited, {}, **lenses.generating).texts["baseline"]


def _outcomes(
    lenses: Lenses,
    experiment: Callable[[Lenses], Generation],
    edits_under: Callable[[int], Mapping[str, Edit]],
) -> Trial:
    """Label whole outputs, under half of the seeds. Those of the `experiment` are used again."""
    check_enough(len(lenses.edited))
    baselines = (
        _twins_baselines(lenses) if lenses.untrained else experiment(lenses).texts["baseline"]
    )
    if (sound := degenerate(baselines).count(False)) < MIN_PROMPTS:
        raise Refusal(
            f"{sound} of {len(baselines)} unedited outputs are free of loops and garbage, and "
            f"a verdict needs {MIN_PROMPTS}."
        )
    seeds, first = lenses.seeds[: -(-len(lenses.seeds) // 2)], experiment(lenses)
    wanted = {(name, seed): edit for seed in seeds for name, edit in edits_under(seed).items()}
    done = {name for name, _ in wanted if name in first.texts}
    rest = {k: edit for k, edit in wanted.items() if k[1] != lenses.seed or k[0] not in done}
    runs = [replace(first, frame=first.frame[first.frame["condition"].isin(done)])]
    if rest:
        runs.append(lenses.editor.generate(lenses.edited, _seeded(rest), **lenses.generating))
    frame = pd.concat([run.outcomes().frame for run in runs], ignore_index=True).query("~flagged")
    label = frame["outcome"]
    shifted = np.where(label == UNLABELLED, np.nan, label == FRAME_SHIFT)
    return edits_trial(frame, lenses.edited, {FAILURE: label == FAILURE, FRAME_SHIFT: shifted})


def outcomes(lenses: Lenses) -> Trial:
    """The kinds of change that the bins and D's controls make."""
    edits = _rotations("D", "S", "F-topK")
    edits |= _matched(lenses, "D", "S", "no anchor", "mean", "isotropic")
    return _outcomes(lenses, experiments.generation, lambda seed: edits)


def temporal(lenses: Lenses) -> Trial:
    """How often the edits in time, and their controls, make generation fail."""
    return _outcomes(lenses, experiments.temporal, partial(experiments.temporal_edits, lenses))


# Each trial, after the experiment that `skip` knows it by.
BEHAVIOUR_TRIALS = {
    "first-token": ("generation", first_token),
    "timing": ("generation", timing),
    "outcomes": ("generation", outcomes),
    "direction": ("direction", direction),
    "recovery": ("effects", recovery),
    "decay": ("tracking", decay),
    "temporal": ("temporal", temporal),
}
