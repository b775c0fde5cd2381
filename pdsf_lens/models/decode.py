"""The decode loop: every condition of every prompt in one cached batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from pdsf_lens.models.batching import Indices
from pdsf_lens.models.graphs import replayable
from pdsf_lens.models.passes import Callbacks, Chooser, Pass, Rows, bind, greedy
from pdsf_lens.models.streams import Context, Stream
from pdsf_lens.models.text import stop_tokens

# Asking which rows have finished makes the host wait for an accelerator, so it asks less often.
CHECK_EVERY = {"cpu": 1, "accelerator": 8}
# Dropping rows copies the cache, which pays once this share of them has finished.
DROP_SHARE = 0.25


@dataclass(frozen=True)
class Decoded:
    """Generated ids, of which each row's first `lengths` count. A stop token is one of them."""

    tokens: Int[Tensor, "row step"]
    lengths: Indices

    def lists(self) -> list[list[int]]:
        """Each row's ids."""
        return [row[:n] for row, n in zip(self.tokens.tolist(), self.lengths, strict=True)]


def shrink(rows: Rows, ends: Indices, step: int, streams: list[Stream]) -> Rows:
    """The rows with new ends, and without the finished ones if enough of them are."""
    live = np.flatnonzero(ends > step)
    if len(live) > (1 - DROP_SHARE) * len(ends) or not streams or not len(live):
        return rows if np.array_equal(ends, rows.ends) else Rows(rows.ids, ends, rows.index)
    for stream in streams:
        stream.keep(torch.from_numpy(live).to(rows.index.device))
    return Rows.of(rows.ids[live], ends[live], rows.index.device)


def decode(
    context: Context,
    copies: int,
    steps: int,
    callbacks: Callbacks,
    *,
    choose: Chooser = greedy,
    reread: bool = False,
    foresee: bool = False,
    tick: Callable[[], object] = lambda: None,
) -> Decoded:
    """Continue `copies` of each prompt. The first copy is the baseline of the others.

    With `reread`, callbacks see the whole prompt. With `foresee`, a second stream without
    callbacks runs ahead, to tell them what the model would have predicted.
    """
    model, n, device = context.model, len(context), context.model.device
    rows = Rows.first(copies * n, steps, device)
    stops = torch.tensor(stop_tokens(model), dtype=torch.long, device=device)
    every = CHECK_EVERY["cpu" if device.type == "cpu" else "accelerator"]
    # Column 0 holds the prompt's last token, so each step reads one column and writes the next.
    tokens = context.tokens[rows.index % n, -1:].repeat(1, steps + 1)
    touched = torch.zeros(copies * n, steps, dtype=torch.bool, device=device)
    lengths = torch.full((copies * n,), steps, device=device)
    stream = context.fork(rows.index % n, steps, reread=reread)
    twins = [context.fork(rows.index % n, steps, reread=False)] if foresee else []
    with replayable(stream, callbacks.keys(), steps) as runner:
        droppable = [stream, *twins] if runner is stream else []
        for step in range(steps):
            fed = tokens[rows.index, step, None]
            clean = None
            for twin in twins:
                clean = model.logits(twin.advance(fed, {})[:, 0]).argmax(dim=-1, keepdim=True)
            at = Pass(rows, range(step, step + 1), stream.prompt_mask, clean)
            logits = model.logits(runner.advance(fed, bind(callbacks, at, touched))[:, 0])
            chosen = tokens[:, step + 1]
            chosen[rows.index] = choose(logits, rows.ids % n, np.full(len(rows.ids), step))
            chosen[:] = torch.where(touched.any(dim=1), chosen, chosen[:n].repeat(copies))
            lengths = torch.where(torch.isin(chosen, stops), lengths.clamp_max(step + 1), lengths)
            tick()
            if (step + 1) % every == 0:
                ends = lengths.cpu().numpy()[rows.ids]
                if ends.max() <= step + 1:
                    break
                rows = shrink(rows, ends, step + 1, droppable)
    return Decoded(tokens[:, 1:], lengths.cpu().numpy())
