"""First divergence and KL without decoding.

Until a run with callbacks first differs from the baseline it has the baseline's tokens, and below
the lowest callback it has the baseline's activations. So the baseline's tokens are fed many steps
at a time, through the upper blocks only, and rows leave once they have diverged.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import NDArray
from torch import Tensor

from pdsf_lens.models.capture import logit_rows
from pdsf_lens.models.engine.batching import Indices, pass_tokens
from pdsf_lens.models.engine.decode import Decoded, shrink
from pdsf_lens.models.engine.passes import Callbacks, Chooser, Pass, Rows, bind
from pdsf_lens.models.engine.streams import Batch

NEVER = np.iinfo(np.int64).max
# Windows double, as most rows diverge early. They hold at least this share of a full pass, since
# a smaller one would cost as much.
MIN_WINDOW_SHARE = 1 / 16


@dataclass(frozen=True)
class Baseline:
    """A clean generation: its tokens, and `resid_post` at each step for some layers and the top."""

    batch: Batch
    decoded: Decoded
    states: dict[int, Float[Tensor, "prompt step d_model"]]
    choose: Chooser
    predicted: Tensor | None = None


@dataclass(frozen=True)
class Replayed:
    """Each row's first changed step, or `NEVER`, and KL(clean‖edited) at the steps compared."""

    first: Indices
    kl: NDArray[np.float32]


def _score(
    baseline: Baseline,
    final: Float[Tensor, "row step d_model"],
    at: Pass,
    touched: Bool[Tensor, "row step"],
    found: Replayed,
    *,
    stop_early: bool,
) -> None:
    """Compare one window with the baseline, earliest steps first and a slice at a time."""
    model, n = baseline.batch.model, len(baseline.batch)
    steps = np.array(at.steps)
    columns, slots = np.nonzero(steps[:, None] < at.rows.ends)
    order = np.lexsort((at.rows.ids[slots] % n, columns))  # rows of one prompt share clean logits
    waiting, moved = np.stack([slots[order], columns[order]]), touched.cumsum(dim=1).cpu().numpy()
    while waiting.size:
        (slot, column), waiting = np.split(waiting, [logit_rows(model)], axis=1)
        row, step = at.rows.ids[slot], steps[column]
        pairs, inverse = np.unique(np.stack([row % n, step]), axis=1, return_inverse=True)
        clean = model.logits(baseline.states[model.n_layers - 1][*pairs]).log_softmax(dim=-1)
        logits, shared = model.logits(final[slot, column]), torch.from_numpy(inverse.ravel())
        changed = baseline.choose(logits, row % n, step) != baseline.decoded.tokens[row % n, step]
        gaps = clean[shared].sub_(logits.log_softmax(dim=-1))
        kl = gaps.mul_(clean.exp_()[shared]).sum(dim=-1).clamp_min(0).cpu().numpy()
        edited = moved[row, step] > 0
        found.kl[row, step] = np.where(edited, kl, 0)
        np.minimum.at(found.first, row, np.where(changed.cpu().numpy() & edited, step, NEVER))
        if stop_early:
            waiting = waiting[:, found.first[at.rows.ids[waiting[0]]] == NEVER]


def replay(
    baseline: Baseline, copies: int, callbacks: Callbacks, *, reread: bool, stop_early: bool
) -> Replayed:
    """Run `copies` of each prompt along the baseline's tokens, with callbacks."""
    batch, decoded = baseline.batch, baseline.decoded
    model, n, steps = batch.model, len(batch), decoded.tokens.shape[1]
    rows = Rows.of(np.arange(copies * n), np.tile(decoded.lengths, copies), model.device)
    shared = model.shortcuts.share_passes
    lowest = min(callbacks) if shared and not reread else -1
    stream = batch.fork(rows.index % n, steps, reread=reread, above=lowest)
    fed = torch.cat([batch.tokens[:, -1:], decoded.tokens], dim=1)
    touched = torch.zeros(copies * n, steps, dtype=torch.bool, device=model.device)
    found = Replayed(np.full(copies * n, NEVER), np.full((copies * n, steps), np.nan, np.float32))
    step = 0
    while step < rows.ends.max():
        full = pass_tokens(model) / len(rows.ids)
        width = min(full, max(step, full * MIN_WINDOW_SHARE)) if stop_early else full
        stop = min(step + max(1, int(width) if shared else 1), int(rows.ends.max()))
        window = rows.index % n, slice(step, stop)
        clean = None if baseline.predicted is None else baseline.predicted[window]
        at = Pass(rows, range(step, stop), stream.prompt_mask, clean)
        entry = (lowest, baseline.states[lowest][window]) if lowest >= 0 else None
        final = stream.advance(fed[window], bind(callbacks, at, touched), entry)
        _score(baseline, final, at, touched, found, stop_early=stop_early)
        step = stop
        diverged = stop_early & (found.first[rows.ids] < NEVER)
        rows = shrink(rows, np.where(diverged, 0, rows.ends), step, [stream])
    if stop_early:
        found.kl[np.arange(steps) > found.first[:, None]] = np.nan
    return found
