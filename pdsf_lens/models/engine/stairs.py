"""Rows that follow a baseline, each from its own layer upwards, in passes that they share.

Below its lowest callback a row has the baseline's states, so it joins the pass only there. Each
block then runs once for all the rows that have joined, however many layers they began at.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from pdsf_lens.models.engine.baseline import Baseline
from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.engine.passes import Callbacks, Pass, bind
from pdsf_lens.models.engine.streams import Stream
from pdsf_lens.models.taps import Resid


@dataclass(frozen=True)
class _Stair:
    """The blocks after `entry` up to `last`, for the rows that have joined by then."""

    entry: int
    last: int
    stream: Stream

    @property
    def rows(self) -> int:
        return len(self.stream.mask)


class Stairs:
    """Row r joins after the block `entries[r]`, which never falls as r grows.

    Rows that join at -1 run every block. The first pass also has `reread` prompt positions.
    """

    def __init__(self, baseline: Baseline, entries: Indices, reread: int) -> None:
        self._baseline, self._reread, self._stairs = baseline, reread, []
        batch, steps = baseline.batch, baseline.decoded.tokens.shape[1]
        starts = np.unique(entries).tolist()
        for entry, last in zip(starts, [*starts[1:], batch.model.n_layers - 1], strict=True):
            prompts = torch.arange(np.sum(entries <= entry), device=batch.model.device) % len(batch)
            stream = batch.fork(prompts, steps, reread, range(entry + 1, last + 1))
            self._stairs.append(_Stair(entry, last, stream))
        self.drop_share = max(stair.stream.drop_share for stair in self._stairs)

    def advance(self, at: Pass, callbacks: Callbacks, touched: Bool[Tensor, "row step"]) -> Resid:
        """Feed the pass's tokens, and return the last block's output at its steps."""
        below: list[Resid] = []
        for stair in self._stairs:
            own, top = at.first(stair.rows), stair is self._stairs[-1]
            here = {
                k: v for k, v in callbacks.items() if stair.entry <= k and (top or k < stair.last)
            }
            entry = None
            if stair.entry >= 0:
                joining = own.rows.index[sum(map(len, below)) :]
                entry = (
                    stair.entry,
                    torch.cat([*below, self._clean(stair.entry, joining, at.steps)]),
                )
            assert own.tokens is not None
            resid = stair.stream.advance(own.tokens, bind(here, own, touched), entry, stair.last)
            below = [resid.to(touched.device)]
        return below[0][:, -len(at.steps) :]

    def _clean(self, layer: int, rows: Int[Tensor, "row"], steps: range) -> Resid:
        prompts = rows % len(self._baseline.batch)
        states = self._baseline.states[layer][prompts, steps.start : steps.stop]
        if steps.start or not self._reread:
            return states
        return torch.cat([self._baseline.earlier[layer][prompts, -self._reread :], states], dim=1)

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        """Go on with these rows, which are in order."""
        self._stairs = [stair for stair in self._stairs if stair.rows > rows[0]]
        for stair in self._stairs:
            stair.stream.keep(rows[rows < stair.rows])
