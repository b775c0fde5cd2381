"""First divergence and KL without decoding.

Until a run with callbacks first differs from the baseline it has the baseline's tokens. So those
are fed many steps at a time, and rows leave once they have diverged.
"""

from collections.abc import Callable, Sequence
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
from pdsf_lens.models.engine.passes import Callbacks, Pass, Rows
from pdsf_lens.models.engine.stairs import Stairs

NEVER = np.iinfo(np.int64).max
# Windows grow by half, as most rows diverge early. They hold at least this share of a full pass,
# since a smaller one would cost as much.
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


def _compare(
    baseline: Baseline,
    final: Float[Tensor, "n d_model"],
    row: Indices,
    step: Indices,
    edited: NDArray[np.bool_],
    found: Replayed,
    read: Reader | None,
) -> None:
    """Note how these rows differ from the baseline at these steps. One product gives all logits."""
    model, asked = baseline.batch.model, np.stack([row % len(baseline.batch), step])
    pairs, inverse = np.unique(asked, axis=1, return_inverse=True)
    states, shared = torch.cat([baseline.states[model.top][*pairs], final]), inverse.ravel()
    clean, logits = model.logits(states).split([pairs.shape[1], len(row)])
    if read is not None:
        found.clean[row, step] = before = read(clean.clone(), *pairs).cpu().numpy()[shared]
        after = read(logits.clone(), *asked).cpu().numpy()
        found.values[row, step] = np.where(edited, after, before)
    where = torch.from_numpy(asked).to(model.device)
    changed = baseline.choose(logits, *where) != baseline.decoded.tokens[*where]
    found.kl[row, step] = np.where(edited, _kl(clean, shared, logits).cpu().numpy(), 0)
    np.minimum.at(found.first, row, np.where(changed.cpu().numpy() & edited, step, NEVER))


def _fitting(places: Indices, most: int) -> int:
    """How many of these sorted rows fit in `most` logits, with a clean one for each place."""
    needed = np.cumsum(1 + (np.diff(places[:most], prepend=-1) > 0))
    return max(1, int(np.sum(needed <= most)))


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
    ids, steps, n = at.rows.ids, np.array(at.steps), len(baseline.batch)
    columns, slots = np.nonzero(steps[:, None] < at.rows.ends)
    places = columns * n + ids[slots] % n
    waiting = np.stack([slots, columns, places])[:, np.argsort(places, kind="stable")]
    moved, most = touched.cumsum(dim=1).cpu().numpy() > 0, logit_rows(baseline.batch.model)
    while waiting.size:
        (slot, column, _), waiting = np.split(waiting, [_fitting(waiting[2], most)], axis=1)
        row, step = ids[slot], steps[column]
        _compare(baseline, final[slot, column], row, step, moved[row, step], found, read)
        if stop_early:
            waiting = waiting[:, found.first[ids[waiting[0]]] == NEVER]


def replay(
    baseline: Baseline,
    entries: Sequence[int],
    callbacks: Callbacks,
    *,
    reread: int,
    stop_early: bool,
    predicted: Int[Tensor, "prompt step"] | None = None,
    read: Reader | None = None,
) -> Replayed:
    """Run a copy of each prompt along the baseline's tokens, from each of the rising `entries`.

    No callback may act on a copy below its entry. They also see `reread` positions before the
    prompt's last, and are told what was `predicted`.
    """
    batch, decoded = baseline.batch, baseline.decoded
    model, n, copies, steps = batch.model, len(batch), len(entries), decoded.tokens.shape[1]
    rows = Rows.of(np.arange(copies * n), np.tile(decoded.lengths, copies), model.device)
    entries = entries if model.shortcuts.share_passes else [-1] * copies
    stairs = Stairs(baseline, np.repeat(entries, n), reread)
    touched = torch.zeros(copies * n, steps, dtype=torch.bool, device=model.device)
    found = Replayed(
        np.full(copies * n, NEVER), *np.full((3, copies * n, steps), np.nan, np.float32)
    )
    step, fed = 0, baseline.fed
    while step < rows.ends.max():
        full = window_width(model, len(rows.ids))
        width = min(full, max(step / 2, full * MIN_WINDOW_SHARE)) if stop_early else full
        stop = min(step + max(1, int(width)), int(rows.ends.max()))
        window = rows.index % n, slice(step, stop)
        clean = None if predicted is None else predicted[window]
        at = Pass(rows, range(step, stop), fed[window], clean)
        final = stairs.advance(at, callbacks, touched)
        _score(baseline, final, at, touched, found, read, stop_early=stop_early)
        step = stop
        diverged = stop_early & (found.first[rows.ids] < NEVER)
        rows = shrink(rows, np.where(diverged, 0, rows.ends), step, [stairs])
    if stop_early:
        found.kl[np.arange(steps) > found.first[:, None]] = np.nan
    return found
