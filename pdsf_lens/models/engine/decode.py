"""The decode loop: every condition of every prompt in one cached batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from pdsf_lens.models.capture import logit_rows
from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.engine.cache import Cache
from pdsf_lens.models.engine.passes import Callbacks, Chooser, Pass, Rows, bind, greedy
from pdsf_lens.models.engine.streams import Batch
from pdsf_lens.models.taps import Resid, Taps
from pdsf_lens.models.tokenizing import stop_tokens

# Asking which rows have finished makes the host wait for an accelerator, so it asks less often.
CHECK_EVERY = {"cpu": 1, "accelerator": 16}


class Stepper(Cache, Protocol):
    """A `Stream`, or a fast path that stands in for one."""

    def advance(self, tokens: Int[Tensor, "row 1"], taps: Taps) -> Resid: ...


@dataclass(frozen=True)
class Decoded:
    """Generated ids, of which each row's first `lengths` count. A stop token is one of them.

    `foreseen` is what the model would have predicted at each step with no callback.
    """

    tokens: Int[Tensor, "row step"]
    lengths: Indices
    foreseen: Int[Tensor, "row step"] | None = None

    def live(self) -> Bool[Tensor, "row step"]:
        """The steps at which each row had not yet finished."""
        steps = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        return steps < torch.from_numpy(self.lengths).to(steps)[:, None]


def shrink(rows: Rows, ends: Indices, step: int, streams: Sequence[Cache]) -> Rows:
    """The rows with new ends, and without the finished ones if enough of them are."""
    live = np.flatnonzero(ends > step)
    if not 0 < len(live) <= (1 - streams[0].drop_share) * len(ends):
        return rows if np.array_equal(ends, rows.ends) else Rows(rows.ids, ends, rows.index)
    for stream in streams:
        stream.keep(torch.from_numpy(live).to(rows.index.device))
    return Rows.of(rows.ids[live], ends[live], rows.index.device)


def decode(
    batch: Batch,
    copies: int,
    steps: int,
    callbacks: Callbacks,
    *,
    choose: Chooser = greedy,
    reread: int = 0,
    foresee: bool = False,
) -> Decoded:
    """Continue `copies` of each prompt. The first copy is the baseline of the others.

    Callbacks also see `reread` positions before the prompt's last. With `foresee`, a second stream
    without callbacks runs ahead, to tell them what the model would have predicted.
    """
    model, n, device = batch.model, len(batch), batch.model.device
    rows = Rows.of(np.arange(copies * n), steps, device)
    stops = torch.tensor(stop_tokens(model), dtype=torch.long, device=device)
    every = CHECK_EVERY["cpu" if device.type == "cpu" else "accelerator"]
    # Column 0 holds the prompt's last token, so each step reads one column and writes the next.
    tokens = batch.tokens[rows.index % n, -1:].repeat(1, steps + 1)
    touched = torch.zeros(copies * n, steps, dtype=torch.bool, device=device)
    prompts, faster = rows.index % n, model.shortcuts.stepper
    stream = faster and faster(batch, prompts, steps, reread, sorted(callbacks))
    streams = [stream or batch.fork(prompts, steps, reread)]
    streams += [batch.fork(prompts, steps)] if foresee else []
    foreseen = torch.zeros_like(tokens[:, 1:]) if foresee else None

    def lengths(made: int) -> Indices:
        stopped = torch.isin(tokens[:, 1 : made + 1], stops).cpu().numpy()
        return np.where(stopped.any(axis=1), stopped.argmax(axis=1) + 1, steps)

    for step in range(steps):
        fed, clean = tokens[rows.index, step, None], None
        if foreseen is not None:
            clean = model.logits(streams[1].advance(fed, {})[:, -1]).argmax(dim=-1, keepdim=True)
            foreseen[rows.index, step] = clean[:, 0]
        at = Pass(rows, range(step, step + 1), fed, clean)
        final = streams[0].advance(fed, bind(callbacks, at, touched))[:, -1]
        chosen, pieces = tokens[:, step + 1], -(-len(final) // logit_rows(model))
        for states, index in zip(final.chunk(pieces), rows.index.chunk(pieces), strict=True):
            chosen[index] = choose(model.logits(states), prompts[index], step)
        torch.where(touched.any(dim=1), chosen, chosen[prompts], out=chosen)
        batch.tick(1 / steps)
        if (step + 1) % every == 0 and step + 1 < steps:
            ends = lengths(step + 1)[rows.ids]
            if ends.max() <= step + 1:
                break
            rows = shrink(rows, ends, step + 1, streams)
    return Decoded(tokens[:, 1:], lengths(step + 1), foreseen)
