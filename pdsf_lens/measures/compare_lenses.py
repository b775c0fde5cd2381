"""How alike two lenses' bins are."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.arguments import SEED, Layers, block_of
from pdsf_lens.decomposition.fit_and_split import Bases, split
from pdsf_lens.decomposition.pca import centre
from pdsf_lens.decomposition.subspaces import PARTS
from pdsf_lens.errors import Refusal
from pdsf_lens.fitted.chunks import over_chunks
from pdsf_lens.fitted.fit import Fit
from pdsf_lens.measures.cloud import Cloud
from pdsf_lens.measures.definition import frame_of, measured_rows
from pdsf_lens.measures.drift import angles_between, chance_angles, split_half_angles
from pdsf_lens.measures.estimates import MIN_DRAWS, Curves, Draws, Table, band, points
from pdsf_lens.results.measure import Caption, Measure

ANGLE, CKA = "mean principal angle, degrees", "CKA"


class LensComparison(Caption):
    name = "compare"
    title = "How alike the two lenses' bins are"
    axis = ANGLE
    reading = (
        "An angle near the split-half one is as close as two samples of this lens's prompts come, "
        "and one in the null band is that of unrelated subspaces. CKA is 1 where two bins arrange "
        "the prompts alike, whatever their coordinates, and its null shuffles the prompts."
    )
    estimators = (ANGLE,)


def _same_rows(a: Fit, b: Fit) -> bool:
    if a.bare or b.bare or a.residuals.texts is None or a.residuals.texts != b.residuals.texts:
        return False
    own, theirs = a.residuals.rows, b.residuals.rows
    return own is theirs if own is None or theirs is None else own["token"].equals(theirs["token"])


def _angles(fit: Fit, blocks: Sequence[int], theirs: Bases, draws: Draws | None) -> Curves:
    own = fit.subspaces(blocks).bases
    theirs = {bin: basis.to(own[bin]) for bin, basis in theirs.items()}
    yield from points("observed", angles_between(own, theirs))
    if draws and not (found := fit.origin or fit).bare:
        yield from split_half_angles(Cloud.of(found, blocks), draws)
    if draws:
        yield from chance_angles(own, theirs, fit.method, draws)


def _grams(fit: Fit, blocks: Sequence[int], rows: np.ndarray) -> dict[str, Tensor]:
    """Each part's centred Gram matrix, `[layer, row, row]`, scaled to norm one."""
    parts = split(fit.states(blocks)[:, rows], fit.subspaces(blocks), fit.directions[rows])
    centred = {bin: centre(parts[bin].double()) for bin in PARTS}
    grams = {bin: part @ part.mT for bin, part in centred.items()}
    return {bin: g / torch.linalg.matrix_norm(g, keepdim=True) for bin, g in grams.items()}


def _alignments(own: dict[str, Tensor], theirs: dict[str, Tensor], draws: Draws | None) -> Curves:
    """Linear centred kernel alignment (Kornblith and others, 2019)."""

    def aligned(order: Tensor) -> Table:
        def shuffled(gram: Float[Tensor, "layer row row"]) -> Tensor:
            return gram[:, order[:, None], order].to(own["D"])

        return {
            b: einsum(own[b], shuffled(theirs[b]), "layer i j, layer i j -> layer") for b in own
        }

    yield from points("observed", aligned(torch.arange(n := own["D"].shape[-1])))
    if draws:
        yield from band("null", map(aligned, draws.permutations(n)))


def compare(
    fit: Fit,
    other: Fit,
    layers: Layers,
    controls: bool = True,
    seed: int = SEED,
    draws: int = MIN_DRAWS,
) -> Measure:
    """Angles where the widths are equal, and CKA where the prompts are, at equal depths."""
    depths = fit.residuals.n_layers, other.residuals.n_layers
    beside = {block: block_of((block + 1) / depths[0], depths[1]) for block in fit.blocks(layers)}
    if not (blocks := [block for block, theirs in beside.items() if theirs in other.layers]):
        raise Refusal('The lenses have no layer of the same depth. Fit both with layers="all".')
    widths, paired = (fit.directions.shape[-1], other.directions.shape[-1]), _same_rows(fit, other)
    if widths[0] != widths[1] and not paired:
        raise Refusal(
            f"The lenses have widths {widths[0]} and {widths[1]}, so they can only be compared on "
            "the same prompts and tokens. Use lens.on(prompts).compare(other.on(prompts))."
        )
    drawn, rows, note = Draws(seed, draws) if controls else None, np.arange(0), ""
    if paired:
        rows, note = measured_rows(fit.held, seed, pairwise=True, by_prompt=True)

    def compared(chunk: Sequence[int]) -> list[pd.DataFrame]:
        theirs, found = [beside[block] for block in chunk], {}
        if widths[0] == widths[1]:
            found[ANGLE] = _angles(fit, chunk, dict(other.subspaces(theirs).bases), drawn)
        if paired:
            found[CKA] = _alignments(_grams(fit, chunk, rows), _grams(other, theirs, rows), drawn)
        return [frame_of(curves, chunk).assign(estimator=name) for name, curves in found.items()]

    frame = pd.concat(
        f for some in over_chunks(compared, blocks, fit.residuals.states) for f in some
    )
    frame = frame.sort_values("layer", kind="stable", ignore_index=True)
    provenance = fit.provenance(seed=seed, draws=draws * controls, other=other.provenance())
    frame["other_layer"] = frame["layer"].map(beside)
    return Measure(frame, provenance, LensComparison.name, note and f"For CKA: {note}")
