"""The blocks below an edit, run once for all rows that have read the same tokens.

An edit changes nothing below itself until it changes a token. So the conditions of a prompt start
as one row in those blocks, and each branches off when it first reads a token of its own.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from pdsf_lens.models.engine.streams import Batch
from pdsf_lens.models.taps import Resid, Taps


class Branching:
    """A `lower` stream up to the first tapped layer, and an `upper` one with every row."""

    def __init__(
        self, batch: Batch, prompts: Int[Tensor, "row"], steps: int, reread: int, layer: int
    ) -> None:
        self.layer, self.branches = layer, prompts.cpu().numpy()
        below, above = range(layer + 1), range(layer + 1, batch.model.n_layers)
        self.lower = batch.fork(prompts[: len(batch)], steps, reread, below, len(prompts))
        self.upper = batch.fork(prompts, steps, reread, above, len(prompts))
        self.drop_share = self.upper.drop_share

    def advance(self, tokens: Int[Tensor, "row 1"], taps: Taps) -> Resid:
        """Feed one token to every row."""
        pairs = np.stack([self.branches, tokens[:, 0].cpu().numpy()])
        (parents, read), branches = np.unique(pairs, axis=1, return_inverse=True)
        # A branch's first child takes its place in the cache, so only further ones are copied.
        order = np.argsort(np.diff(parents, prepend=-1) == 0, kind="stable")
        self.branches = np.argsort(order)[branches.ravel()]
        parents, read = torch.from_numpy(np.stack([parents, read])[:, order]).to(tokens)
        self.lower.keep(parents)
        resid = self.lower.advance(read[:, None], {}, last=self.layer)
        return self.upper.advance(tokens, taps, (self.layer, resid[self.branches]))

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        """Go on with these rows."""
        self.upper.keep(rows)
        self.branches = self.branches[rows.cpu().numpy()]


def branching(
    batch: Batch, prompts: Int[Tensor, "row"], steps: int, reread: int, tapped: Sequence[int]
) -> Branching | None:
    """Two streams, if there are rows to share them."""
    shares = tapped and len(prompts) > len(batch)
    return Branching(batch, prompts, steps, reread, tapped[0]) if shares else None
