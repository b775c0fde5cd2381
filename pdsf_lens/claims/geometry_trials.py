"""Trials of geometry: a measure and its controls, fitted again without each fold of prompts."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import pandas as pd
import torch
from torch import Tensor

from pdsf_lens.claims.lenses import Lenses, evenly
from pdsf_lens.claims.trial import FOLDS, Trial, folds_of, kept_rows
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.chunks import over_chunks
from pdsf_lens.lens import Lens
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.definition import MAX_PAIRWISE, Definition
from pdsf_lens.measures.dimension import Dimension
from pdsf_lens.measures.discrimination import Discrimination
from pdsf_lens.measures.estimates import Curves, Draws, points, spread
from pdsf_lens.prompts import factual

# A verdict takes only a control's median, which needs fewer draws than its band.
DRAWS, SHUFFLES = 9, 3


def _shuffled_anchors(whole: Cloud, draws: Draws) -> list[Cloud]:
    """Removing a few different anchors from states with a large mean makes clusters by itself."""
    orders = islice(draws.permutations(len(whole)), SHUFFLES)
    return [replace(whole, anchors=whole.anchors[order], whole=whole) for order in orders]


def _estimates(
    measure: Definition, whole: Cloud, shuffled: Sequence[Cloud], rows: Tensor, draws: Draws | None
) -> Curves:
    yield from points("observed", measure.formula(cloud := whole.subset(rows)))
    if draws is None:
        return
    yield from measure.controls(cloud, draws)
    yield from spread("shuffled anchors", (measure.formula(c.subset(rows)) for c in shuffled))
    left = cloud.axes.rank - cloud.ranks["D"] - cloud.ranks["S"]
    axes = {"S": cloud.ranks["S"], "F": left, "shifted F": left - cloud.pooled_rank}
    yield from points("axes", axes)


def measure_trial(
    kind: type[Definition], lens: Lens, blocks: Sequence[int], seed: int | None, most: int = FOLDS
) -> Trial:
    """The measure at these blocks, with its controls if there is a seed to draw them."""
    fit, measure = lens._fit, kind(lens._live, blocks)
    draws, groups = None if seed is None else Draws(seed, DRAWS, least=1), fit.residuals.groups
    used = torch.tensor(evenly(len(fit.directions), MAX_PAIRWISE))
    folds = folds_of(len(used), groups and [groups[row] for row in used], most)

    def measured(chunk: Sequence[int]) -> list[tuple[str, int, int, float]]:
        whole, rows = Cloud.of(fit, chunk), []
        shuffled = [] if draws is None else _shuffled_anchors(whole, draws)
        for fold, kept in kept_rows(folds).items():
            for found in _estimates(measure, whole, shuffled, used[torch.from_numpy(kept)], draws):
                bin, *estimator = found.key if isinstance(found.key, tuple) else [found.key]
                name = ", ".join(map(str, [bin, found.variant, *estimator]))
                rows += [
                    (name, b, fold, v) for b, v in zip(chunk, found.value.tolist(), strict=True)
                ]
        return rows

    rows = [row for chunk in over_chunks(measured, blocks, fit.residuals.states) for row in chunk]
    return Trial.of_rows(rows, len(used))


def beside_factual(trial: Trial, lens: Lens) -> Trial:
    """The trial, with the dimension that a lens on the factual set has at its layers."""
    blocks, folds = trial.frame["layer"].unique().tolist(), trial.frame["fold"].max() + 1
    other = measure_trial(Dimension, lens, blocks, None, folds).frame
    other["statistic"] = "factual, " + other["statistic"]
    return Trial(pd.concat([trial.frame, other], ignore_index=True), trial.prompts)


def geometry_trial(kind: type[Definition], lenses: Lenses) -> Trial:
    """The trial of a measure for a report."""
    lens = lenses.ranked if kind.paper_ranks else lenses.lens
    blocks = lenses.layers(lenses.settings.depth_layers)
    if kind is Discrimination and lenses.settings.replicate:
        blocks = [lens.block(-2)]
    trial = measure_trial(kind, lens, blocks, lenses.seed)
    if kind is Dimension and lenses.prompts.groups:
        with suppress(Refusal):  # the factual set does not fit this model's context
            own = lenses.prompts == factual()
            return beside_factual(trial, lens if own else lenses.fit(factual()))
    return trial
