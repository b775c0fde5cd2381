"""Running a geometry measure over layers, and laying it out as a frame."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from pdsf_lens.arguments import SEED, Layers, as_list
from pdsf_lens.experiments.anchors import ANCHORS, anchor_name
from pdsf_lens.experiments.fitting import Fit
from pdsf_lens.geometry.cloud import Cloud
from pdsf_lens.geometry.draws import generator
from pdsf_lens.geometry.estimates import MIN_DRAWS, Controls, Estimate, points
from pdsf_lens.geometry.measures import angles, complexity, dimension, discrimination, shares, shell
from pdsf_lens.geometry.pca import mean_principal_angle, rank_of
from pdsf_lens.progress import progress
from pdsf_lens.results.measures import AnchorComparison, Measure, Spectrum

MEASURES: dict[str, Callable[[Cloud, Controls | None], Iterable[Estimate]]] = {
    "energy": shares.energy,
    "concentration": shares.concentration,
    "anchor share": shares.anchor_share,
    "factor effects": shares.factor_effects,
    "dimension": dimension.dimension,
    "spectrum": dimension.spectrum,
    "angle": angles.angle,
    "shell": shell.shell,
    "complexity": complexity.complexity,
    "discrimination": discrimination.discrimination,
    "discrimination spectrum": discrimination.discrimination_spectrum,
}
PAIRWISE = ("complexity", "discrimination", "discrimination spectrum")
# Pairwise measures hold an n × n matrix per layer and draw. Past this they take a random sample.
MAX_PAIRWISE = 2500


def frame_of(estimates: Iterable[Estimate], blocks: Sequence[int]) -> pd.DataFrame:
    """One row per layer and estimate."""
    found = list(estimates)
    keys = [e.key if isinstance(e.key, tuple) else (e.key, None) for e in found]
    columns: dict[str, Any] = {"layer": np.tile(blocks, len(found))}
    labels: dict[str, list[Any]] = {
        "bin": [key[0] for key in keys],
        "variant": [e.variant for e in found],
        "estimator": [key[1] for key in keys],
    }
    columns |= {name: [v for v in values for _ in blocks] for name, values in labels.items()}
    missing = torch.full((len(blocks),), torch.nan)
    for name in ("value", "low", "high"):
        curves = [missing if getattr(e, name) is None else getattr(e, name) for e in found]
        columns[name] = torch.cat([curve.cpu().double() for curve in curves]).numpy()
    columns["interval"] = [e.interval for e in found for _ in blocks]
    frame = pd.DataFrame(columns)
    return frame if any(key[1] is not None for key in keys) else frame.drop(columns="estimator")


def over_layers(
    fit: Fit,
    name: str,
    blocks: Sequence[int],
    estimate: Callable[[Sequence[int]], Iterable[Estimate]],
) -> pd.DataFrame:
    """The frame of `estimate`, run on a chunk of layers at a time."""
    frames = []
    with progress(len(blocks), name.capitalize(), "layer") as bar:
        for frame in fit.over_chunks(lambda chunk: frame_of(estimate(chunk), chunk), blocks):
            frames.append(frame)
            bar.update(frame["layer"].nunique())
    return pd.concat(frames).sort_values("layer", kind="stable", ignore_index=True)


def measure(
    fit: Fit,
    name: str,
    layers: Layers,
    *,
    controls: bool = True,
    seed: int = SEED,
    draws: int = MIN_DRAWS,
) -> Measure:
    """One of `MEASURES`, or drift."""
    drawn, n, note = Controls(seed, draws) if controls else None, len(fit.directions), ""
    blocks, sample = fit.blocks(layers), None
    if name in PAIRWISE and n > MAX_PAIRWISE:
        sample = torch.from_numpy(np.sort(generator(seed, "sample").permutation(n)[:MAX_PAIRWISE]))
        note = f"Refitted and measured on a random {MAX_PAIRWISE:,} of the {n:,} prompts."
    if name == "drift" and not (blocks := [block for block in blocks if block - 1 in fit.layers]):
        raise ValueError(
            'Drift compares a layer with the one below, so fit both: use layers="all".'
        )
    if name == "angle" and fit.anchor == "none":
        raise ValueError("The angle is that of the anchor, and this lens has none.")

    def estimate(chunk: Sequence[int]) -> Iterable[Estimate]:
        cloud = fit.cloud(chunk)
        if name == "drift":
            return angles.drift(cloud, fit.cloud([block - 1 for block in chunk]), drawn)
        return MEASURES[name](cloud if sample is None else cloud.subset(sample), drawn)

    frame = over_layers(fit, name, blocks, estimate)
    provenance = fit.provenance(
        seed=seed,
        draws=draws if controls else 0,
        measured_prompts=n if sample is None else len(sample),
    )
    known = frame.groupby("variant", sort=False)["value"].count()
    if lacking := ", ".join(known.index[known == 0]):
        note = f"{note} The prompts or groups are too few for: {lacking}.".strip()
    if name.endswith("spectrum"):
        return Spectrum(_along_axes(fit, frame), provenance, name, note)
    return Measure(frame, provenance, name, note)


def _along_axes(fit: Fit, frame: pd.DataFrame) -> pd.DataFrame:
    """Name the estimator for what it is, the axis, and put each axis in its bin."""
    frame = frame.rename(columns={"estimator": "axis"})
    rows = fit.rows(frame["layer"].tolist())
    d, s = (rank_of(fit.bases[bin]).cpu().numpy()[rows] for bin in ("D", "S"))
    bins = np.select([frame["axis"] < d, frame["axis"] < d + s], ["D", "S"], "F")
    return frame.assign(bin=bins, rank_D=d, rank_S=s)


def _anchor_label(anchor: Any) -> str:
    named = anchor is None or isinstance(anchor, str)
    return anchor_name(anchor) if named else f"tokens {as_list(anchor)}"


def compare_anchors(
    fit: Fit, anchors: Any, measures: Any, layers: Layers, **options: Any
) -> AnchorComparison:
    """Refit under each anchor, and lay its measures and bases beside the lens's own."""
    if anchors is None:
        held = [*fit.residuals.held_anchors(), "none"]
        anchors = [name for name in (*ANCHORS, "given") if name in held]
    if not isinstance(anchors, Mapping):
        anchors = {_anchor_label(anchor): anchor for anchor in as_list(anchors)}
    if measures is None:
        cloud = fit.cloud(fit.layers[:1])
        measures = ["energy", "dimension", "angle"]
        measures += ["complexity"] * (len(cloud) >= complexity.MIN_PROMPTS)
        measures += ["discrimination"] * discrimination.has_pairs(cloud)
    comparable = [name for name in MEASURES if not name.endswith("spectrum")]
    if unknown := [name for name in as_list(measures) if name not in comparable]:
        raise ValueError(f"Unknown measure {unknown[0]!r}. Choose from {', '.join(comparable)}.")
    blocks, frames, notes = fit.blocks(layers), [], {}
    for label, anchor in anchors.items():
        other = Fit.of(fit.residuals, fit.method, anchor, fit.ranks, fit.module)
        own, theirs = fit.subspaces(blocks).bases, other.subspaces(blocks).bases
        apart = {bin: mean_principal_angle(own[bin], theirs[bin]) for bin in own}
        found = {"basis angle": frame_of(points("observed", apart), blocks)}
        for name in as_list(measures):
            if other.anchor != "none" or name not in ("angle", "anchor share"):
                result = measure(other, name, blocks, **options)
                found[name], notes[name] = result.frame, result.note
        frames += [frame.assign(anchor=label, measure=name) for name, frame in found.items()]
    return AnchorComparison(pd.concat(frames, ignore_index=True), fit.provenance(**options), notes)
