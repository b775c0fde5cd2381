"""First divergence and KL without decoding.

Until a run with callbacks first differs from the baseline it has the baseline's tokens, and below
the lowest callback it has the baseline's activations. So the baseline's tokens are fed many steps
at a time, through the upper blocks only, and rows leave once they have diverged.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from torch import Tensor

from pdsf_lens.models.capture import logit_rows
from pdsf_lens.models.engine.baseline import Baseline
from pdsf_lens.models.engine.batching import Indices, window_width
from pdsf_lens.models.engine.decode import shrink
from pdsf_lens.models.engine.passes import Callbacks, Pass, Rows, bind

NEVER = np.iinfo(np.int64).max
# Windows double, as most rows diverge early. They hold at least this share of a full pass, since
# a smaller one would cost as much.
MIN_WINDOW_SHARE = 1 / 16
# How many logits stay in a CPU's cache while KL makes its several passes over them.
CACHED = 2**19


Reader = Callable[[Float[Tensor, "n d_vocab"], Indices, Indices], Float[Tensor, "n"]]
"""Takes a number from logits, given each one's prompt in the batch and its step."""


@dataclass(frozen=True)
class Replayed:
    """Each row's first changed step, or `NEVER`, and KL(clean‖edited) at the steps compared.

    `values` are what a `Reader` took from the edited logits, and `clean` from the baseline's.
    """

    first: Indices
    kl: NDArray[np.float32]
    values: NDArray[np.float32]
    clean: NDArray[np.float32]


def _kl(
    clean: Float[Tensor, "place d_vocab"], places: Indices, logits: Float[Tensor, "n d_vocab"]
) -> Float[Tensor, "n"]:
    """KL(clean‖edited) for logits at these places. A CPU takes as many as stay in its cache."""
    clean, found = clean.log_softmax(dim=-1), []
    size = max(1, CACHED // logits.shape[-1]) if logits.is_cpu else len(logits)
    for start in range(0, len(logits), size):
        before = clean[places[start : start + size]]
        gaps = before - logits[start : start + size].log_softmax(dim=-1)
        found.append(gaps.mul_(before.exp_()).sum(dim=-1))
    return torch.cat(found).clamp_min(0)


def _score(
    baseline: Baseline,
    final: Float[Tensor, "row step d_model"],
    at: Pass,
    touched: Bool[Tensor, "row step"],
    found: Replayed,
    read: Reader | None,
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
        clean, logits = baseline.logits(*pairs), model.logits(final[slot, column])
        edited, shared = moved[row, step] > 0, inverse.ravel()
        if read is not None:
            found.clean[row, step] = before = read(clean.clone(), *pairs).cpu().numpy()[shared]
            after = read(logits.clone(), row % n, step).cpu().numpy()
            found.values[row, step] = np.where(edited, after, before)
        where = torch.from_numpy(np.stack([row % n, step])).to(model.device)
        changed = baseline.choose(logits, *where) != baseline.decoded.tokens[*where]
        found.kl[row, step] = np.where(edited, _kl(clean, shared, logits).cpu().numpy(), 0)
        np.minimum.at(found.first, row, np.where(changed.cpu().numpy() & edited, step, NEVER))
        if stop_early:
            waiting = waiting[:, found.first[at.rows.ids[waiting[0]]] == NEVER]


def replay(
    baseline: Baseline,
    copies: int,
    callbacks: Callbacks,
    *,
    reread: int,
    stop_early: bool,
    predicted: Int[Tensor, "prompt step"] | None = None,
    read: Reader | None = None,
) -> Replayed:
    """Run `copies` of each prompt along the baseline's tokens, with callbacks.

    They also see `reread` positions before the prompt's last, and are told what was `predicted`.
    """
    batch, decoded = baseline.batch, baseline.decoded
    model, n, steps = batch.model, len(batch), decoded.tokens.shape[1]
    rows = Rows.of(np.arange(copies * n), np.tile(decoded.lengths, copies), model.device)
    lowest = min(callbacks) if model.shortcuts.share_passes else -1
    stream = batch.fork(rows.index % n, steps, reread, range(lowest + 1, model.n_layers))
    touched = torch.zeros(copies * n, steps, dtype=torch.bool, device=model.device)
    found = Replayed(
        np.full(copies * n, NEVER), *np.full((3, copies * n, steps), np.nan, np.float32)
    )
    step, fed = 0, baseline.fed
    while step < rows.ends.max():
        full = window_width(model, len(rows.ids))
        width = min(full, max(step, full * MIN_WINDOW_SHARE)) if stop_early else full
        stop = min(step + max(1, int(width)), int(rows.ends.max()))
        window = rows.index % n, slice(step, stop)
        clean = None if predicted is None else predicted[window]
        at, entry = Pass(rows, range(step, stop), fed[window], clean), None
        if lowest >= 0:
            earlier = baseline.earlier[lowest]
            earlier = earlier[window[0], earlier.shape[1] - (0 if step else reread) :]
            entry = lowest, torch.cat([earlier, baseline.states[lowest][window]], dim=1)
        final = stream.advance(fed[window], bind(callbacks, at, touched), entry)[:, step - stop :]
        _score(baseline, final, at, touched, found, read, stop_early=stop_early)
        step = stop
        diverged = stop_early & (found.first[rows.ids] < NEVER)
        rows = shrink(rows, np.where(diverged, 0, rows.ends), step, [stream])
    if stop_early:
        found.kl[np.arange(steps) > found.first[:, None]] = np.nan
    return found
