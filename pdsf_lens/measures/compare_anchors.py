"""Measures and bases under other anchors."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import pandas as pd

from pdsf_lens.arguments import SEED, Layers, as_list
from pdsf_lens.decomposition.pca import mean_principal_angle
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.anchors import ANCHORS, anchor_name
from pdsf_lens.live.derived import with_anchor
from pdsf_lens.live.fitted_model import FittedModel
from pdsf_lens.measures.definition import definitions, frame_of
from pdsf_lens.measures.estimates import MIN_DRAWS, Draws, points
from pdsf_lens.results.measure import AnchorComparison, Caption

USUAL = ("energy", "dimension", "angle", "complexity", "discrimination")


class BasisAngle(Caption):
    name = "basis angle"
    title = "Angle to the lens's own bases"
    axis = "mean principal angle, degrees"
    reading = "Near zero, a bin is the same whatever the anchor."


def _anchor_label(anchor: Any) -> str:
    named = anchor is None or isinstance(anchor, str)
    return anchor_name(anchor) if named else f"tokens {as_list(anchor)}"


def compare_anchors(
    live: FittedModel, anchors: Any, measures: Any, layers: Layers, **options: Any
) -> AnchorComparison:
    """Refit under each anchor, and lay its measures and bases beside the lens's own."""
    fit, blocks = live.fit, live.fit.blocks(layers)
    if anchors is None:
        held = [*fit.residuals.held_anchors(), "none"]
        anchors = [name for name in (*ANCHORS, "given") if name in held]
    if not isinstance(anchors, Mapping):
        anchors = {_anchor_label(anchor): anchor for anchor in as_list(anchors)}
    known = {name: kind for name, kind in definitions().items() if not kind.along_axes}
    chosen = USUAL if measures is None else as_list(measures)
    if unknown := [name for name in chosen if name not in known]:
        raise Refusal(f"Unknown measure {unknown[0]!r}. Choose from {', '.join(known)}.")
    Draws(options.get("seed", SEED), options.get("draws", MIN_DRAWS))  # refuses bad ones now
    frames, notes = [], {}
    for label, anchor in anchors.items():
        other = with_anchor(live, anchor)
        own, theirs = fit.subspaces(blocks).bases, other.fit.subspaces(blocks).bases
        apart = {bin: mean_principal_angle(own[bin], theirs[bin]) for bin in own}
        found = {BasisAngle.name: frame_of(points("observed", apart), blocks)}
        for name in chosen:
            if other.fit.anchor != "none" or not known[name].needs_anchor:
                # Of the usual measures, those that these prompts cannot give are left out.
                with suppress(Refusal) if measures is None else nullcontext():
                    result = known[name](other, blocks).run(**options)
                    found[name], notes[name] = result.frame, result.note
        frames += [frame.assign(anchor=label, measure=name) for name, frame in found.items()]
    return AnchorComparison(pd.concat(frames, ignore_index=True), fit.provenance(**options), notes)
