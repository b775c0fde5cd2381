"""What a callback is told about the pass that it runs in."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine.batching import Indices
from pdsf_lens.models.taps import Resid, Taps


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows of a stream: their numbers in the run, and the step before which each is finished.

    Row r continues prompt r mod n of a batch of n prompts. `index` is `ids` on the device.
    """

    ids: Indices
    ends: Indices
    index: Int[Tensor, "row"]

    @classmethod
    def of(cls, ids: Indices, ends: Indices | int, device: torch.device) -> Rows:
        """Rows from arrays on the host."""
        return cls(ids, np.broadcast_to(ends, ids.shape), torch.from_numpy(ids).to(device))


@dataclass(frozen=True)
class Pass:
    """A pass whose last positions are `steps`; any positions before them are the prompt's.

    `tokens` are those read at the steps, and `clean` what the model would predict there with no
    callback, where these are known.
    """

    rows: Rows
    steps: range
    tokens: Int[Tensor, "row step"] | None
    clean: Int[Tensor, "row step"] | None = None

    def first(self, count: int) -> Pass:
        """The pass of this many of the first rows."""
        rows = Rows(self.rows.ids[:count], self.rows.ends[:count], self.rows.index[:count])
        tokens, clean = (None if t is None else t[:count] for t in (self.tokens, self.clean))
        return Pass(rows, self.steps, tokens, clean)


Callback = Callable[[Resid, Pass], Resid]
Callbacks = Mapping[int, Callback]
Chooser = Callable[[Float[Tensor, "n d_vocab"], Int[Tensor, "n"], Any], Int[Tensor, "n"]]
"""Picks tokens from logits, given each one's prompt in the batch and its step."""


def greedy(logits: Float[Tensor, "n d_vocab"], prompts: Tensor, steps: Any) -> Tensor:
    """The most likely token."""
    return logits.max(dim=-1).indices  # on a CPU, faster than argmax


def bind(callbacks: Callbacks, at: Pass, touched: Bool[Tensor, "row step"]) -> Taps:
    """Taps for one pass, which note in `touched` where a callback changed anything.

    Rounding can make equal rows differ in other batches, so callers use this to give an untouched
    row the baseline's tokens.
    """

    def tap(callback: Callback, resid: Resid) -> Resid:
        result = callback(resid, at)
        if result is not resid:
            changed = (result != resid).any(dim=-1)
            if changed.shape[1] > 1:  # a change at one position reaches all later ones
                changed = changed.cumsum(dim=-1)[:, -len(at.steps) :] > 0
            touched[at.rows.index, at.steps.start : at.steps.stop] |= changed.to(touched.device)
        return result

    return {layer: partial(tap, callback) for layer, callback in callbacks.items()}


class Recorder:
    """Keeps the `states` at every step, and at some `earlier` positions just before the first."""

    def __init__(
        self, model: Model, layers: Collection[int], rows: int, steps: int, earlier: int = 0
    ) -> None:
        zeros = partial(torch.zeros, dtype=model.dtype, device=model.device)
        self.states = {layer: zeros(rows, steps, model.d_model) for layer in layers}
        self.earlier = {layer: zeros(rows, earlier, model.d_model) for layer in layers}

    def _record(self, layer: int, resid: Resid, at: Pass) -> Resid:
        store, earlier, steps = self.states[layer], self.earlier[layer], at.steps
        store[at.rows.index, steps.start : steps.stop] = resid[:, -len(steps) :].to(store)
        if count := min(earlier.shape[1], resid.shape[1] - len(steps)):
            earlier[at.rows.index, -count:] = resid[:, : -len(steps)][:, -count:].to(store)
        return resid

    def before(self, callbacks: Callbacks) -> Callbacks:
        """The recording, followed by these callbacks."""
        return _in_turn({layer: partial(self._record, layer) for layer in self.states}, callbacks)

    def after(self, callbacks: Callbacks) -> Callbacks:
        """These callbacks, followed by the recording."""
        return _in_turn(callbacks, self.before({}))


def _in_turn(first: Callbacks, second: Callbacks) -> Callbacks:
    def both(layer: int, resid: Resid, at: Pass) -> Resid:
        return second[layer](first[layer](resid, at), at)

    return {
        **first,
        **second,
        **{layer: partial(both, layer) for layer in first if layer in second},
    }
