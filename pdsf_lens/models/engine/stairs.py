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
    """Row r is prompt r mod n. It joins after the block `entries[r]`, which never falls with r.

    Rows that join at -1 run every block. The first pass also has `reread` prompt positions.
    """

    def __init__(self, baseline: Baseline, entries: Indices, reread: int) -> None:
        self._baseline, self._reread = baseline, reread
        self._stairs: list[_Stair] = []
        batch, steps = baseline.batch, baseline.decoded.tokens.shape[1]
        starts = np.unique(entries).tolist()
        for entry, last in zip(starts, [*starts[1:], batch.model.n_layers - 1], strict=True):
            joined = int(np.sum(entries <= entry))
            prompts = torch.arange(joined, device=batch.model.device) % len(batch)
            stream = batch.fork(prompts, steps, reread, range(entry + 1, last + 1))
            self._stairs.append(_Stair(entry, last, stream))
        self.drop_share = max(stair.stream.drop_share for stair in self._stairs)

    def advance(self, at: Pass, callbacks: Callbacks, touched: Bool[Tensor, "row step"]) -> Resid:
        """Feed the pass's tokens, and return the last block's output at its steps."""
        tokens, resid = at.tokens, None
        assert tokens is not None
        for stair in self._stairs:
            own = at.first(stair.rows)
            # Callbacks at a stair's last block wait for the rows that join there.
            end = np.inf if stair is self._stairs[-1] else stair.last
            taps = bind(
                {k: v for k, v in callbacks.items() if stair.entry <= k < end}, own, touched
            )
            entry = (
                None if stair.entry < 0 else (stair.entry, self._joined(resid, stair.entry, own))
            )
            resid = stair.stream.advance(tokens[: stair.rows], taps, entry, stair.last)
        assert resid is not None
        return resid[:, -len(at.steps) :].to(tokens.device)

    def _joined(self, below: Resid | None, layer: int, at: Pass) -> Resid:
        """The rows that come from below, and then the baseline's states for those that join."""
        baseline, steps = self._baseline, at.steps
        prompts = at.rows.index[0 if below is None else len(below) :] % len(baseline.batch)
        clean = baseline.states[layer][prompts, steps.start : steps.stop]
        if self._reread and not steps.start:
            clean = torch.cat([baseline.earlier[layer][prompts, -self._reread :], clean], dim=1)
        return clean if below is None else torch.cat([below.to(clean.device), clean])

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        """Go on with these rows, which are in order."""
        self._stairs = [stair for stair in self._stairs if stair.rows > rows[0]]
        for stair in self._stairs:
            stair.stream.keep(rows[rows < stair.rows])
