"""The decode loop: every condition of every prompt in one cached batch."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.engine.passes import Callbacks, Chooser, Pass, Rows, bind, greedy
from pdsf_lens.models.engine.streams import Batch, Stream
from pdsf_lens.models.tokenizing import stop_tokens

# Asking which rows have finished makes the host wait for an accelerator, so it asks less often.
CHECK_EVERY = {"cpu": 1, "accelerator": 8}
# Dropping rows copies the cache, which pays once this share of them has finished.
DROP_SHARE = 0.25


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
        steps = np.arange(self.tokens.shape[1])
        return torch.from_numpy(steps < self.lengths[:, None]).to(self.tokens.device)


def shrink(rows: Rows, ends: Indices, step: int, streams: list[Stream]) -> Rows:
    """The rows with new ends, and without the finished ones if enough of them are."""
    live = np.flatnonzero(ends > step)
    if len(live) > (1 - DROP_SHARE) * len(ends) or not streams or not len(live):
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
    lengths = torch.full((copies * n,), steps, device=device)
    stream = batch.fork(rows.index % n, steps, reread=reread)
    twins = [batch.fork(rows.index % n, steps)] if foresee else []
    foreseen = torch.zeros_like(tokens[:, 1:]) if foresee else None
    record = model.shortcuts.record
    with record(stream, callbacks.keys(), steps) if record else nullcontext(stream) as runner:
        droppable = [stream, *twins] if runner is stream else []
        for step in range(steps):
            fed = tokens[rows.index, step, None]
            clean = None
            if foreseen is not None:
                clean = model.logits(twins[0].advance(fed, {})[:, 0]).argmax(dim=-1, keepdim=True)
                foreseen[rows.index, step] = clean[:, 0]
            at = Pass(rows, range(step, step + 1), fed, clean)
            logits = model.logits(runner.advance(fed, bind(callbacks, at, touched))[:, 0])
            chosen = tokens[:, step + 1]
            chosen[rows.index] = choose(logits, rows.ids % n, np.full(len(rows.ids), step))
            chosen[:] = torch.where(touched.any(dim=1), chosen, chosen[:n].repeat(copies))
            lengths = torch.where(torch.isin(chosen, stops), lengths.clamp_max(step + 1), lengths)
            batch.tick(1 / steps)
            if (step + 1) % every == 0:
                ends = lengths.cpu().numpy()[rows.ids]
                if ends.max() <= step + 1:
                    break
                rows = shrink(rows, ends, step + 1, droppable)
    return Decoded(tokens[:, 1:], lengths.cpu().numpy(), foreseen)
