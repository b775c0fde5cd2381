"""Decode steps as CUDA graphs.

With few rows, a GPU spends most of a step waiting for Python. A step of fixed shapes can be
recorded once and replayed. It is recorded in segments that end at the tapped layers, so callbacks
run between them as ordinary Python and any edit works.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor

from pdsf_lens.errors import warn
from pdsf_lens.models.engine.cache import Heads, KeyValues
from pdsf_lens.models.engine.streams import Stream
from pdsf_lens.models.taps import Resid, Taps

if TYPE_CHECKING:
    from pdsf_lens.models.bridged import Bridged

Segment = Callable[[], Resid]

# With more rows the GPU is the bottleneck, and dropping finished rows is worth more.
MAX_ROWS = 64
# Recording costs a few steps, which a short generation would not win back.
MIN_STEPS = 8
# Capacities are rounded up to this, so that similar calls reuse a recording.
BUCKET = 64


def record_cuda_graph(segment: Segment) -> Segment:
    """Record `segment`, and check one replay against running it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        expected = segment().float()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = segment()

    def again() -> Resid:
        graph.replay()
        return output

    if not (again() - expected).norm() <= 8 * torch.finfo(output.dtype).eps * expected.norm():
        raise RuntimeError("The recorded step does not reproduce the eager one.")
    return again


RECORDERS: dict[str, Callable[[Segment], Segment]] = {"cuda": record_cuda_graph}
# Each model's latest recording with its key, or None once recording has failed.
_KEPT: WeakKeyDictionary[Any, tuple[object, StaticStep] | None] = WeakKeyDictionary()


class _StaticKeyValues(KeyValues):
    """A cache whose shapes never change: it writes at `cursor` and returns whole buffers."""

    cursor: Int[Tensor, "1"]

    def write(self, layer: int, keys: Heads, values: Heads) -> tuple[Heads, Heads]:
        (all_keys, all_values), at = self.buffers[layer], self.cursor
        return all_keys.index_copy_(2, at, keys), all_values.index_copy_(2, at, values)


class StaticStep:
    """One decode step over fixed tensors, into which any stream of its shape can be loaded."""

    def __init__(self, stream: Stream, cuts: list[int], capacity: int) -> None:
        model, rows = cast("Bridged", stream.model), len(stream.mask)
        zeros = partial(torch.zeros, device=model.device)
        self.tokens, self.positions = (zeros(rows, 1, dtype=torch.long) for _ in range(2))
        self.mask = zeros(rows, 1, 1, capacity, dtype=torch.bool)
        self.cache = _StaticKeyValues(capacity)
        self.cache.cursor = zeros(1, dtype=torch.long)
        for layer, pair in cast(KeyValues, stream.cache).buffers.items():
            self.cache.buffers[layer] = [
                b.new_zeros(*b.shape[:2], capacity, b.shape[3]) for b in pair
            ]
        self.outputs = {cut: zeros(rows, 1, model.d_model, dtype=model.dtype) for cut in cuts}
        self.mask[..., 0] = True  # recording runs the step, which must have something to attend to
        run = partial(model.segment, self.tokens, self.mask, self.positions, self.cache, {})
        entries = [None, *self.outputs.items()]
        record = RECORDERS[model.device.type]
        self.segments = {cut: record(partial(run, entries[i], cut)) for i, cut in enumerate(cuts)}

    def load(self, stream: Stream) -> None:
        """Take over where `stream` stands."""
        length = stream.mask.shape[1]
        self.mask.zero_()[:, 0, 0, :length] = stream.mask
        self.positions.copy_(stream.mask.sum(dim=1, keepdim=True))
        self.cache.cursor.fill_(length)
        for layer, pair in cast(KeyValues, stream.cache).buffers.items():
            for own, source in zip(self.cache.buffers[layer], pair, strict=True):
                own.zero_()[:, :, :length] = source[:, :, :length]

    def advance(self, tokens: Int[Tensor, "row 1"], taps: Taps) -> Resid:
        """Feed one token to every row."""
        self.tokens.copy_(tokens)
        self.mask.index_fill_(-1, self.cache.cursor, True)
        for layer, segment in self.segments.items():
            output = taps[layer](segment()) if layer in taps else segment()
            resid = self.outputs[layer].copy_(output)
        self.cache.cursor += 1
        self.positions += 1
        return resid


@contextmanager
def recorded(stream: Stream, tapped: Collection[int], steps: int) -> Iterator[Stream | StaticStep]:
    """A recorded step in the stream's place where that can pay, and otherwise the stream."""
    model, (rows, known) = stream.model, stream.mask.shape
    capacity = -(-(known + steps) // BUCKET) * BUCKET
    suits = rows <= MAX_ROWS and steps >= MIN_STEPS and stream.unread is None
    failed = _KEPT.get(model.module, ()) is None
    if failed or not (suits and cast("Bridged", model).has_fixed_shapes(capacity)):
        yield stream
        return
    cuts = sorted({*tapped, model.n_layers - 1})
    pointers = [p.data_ptr() for root in model.roots for p in root.parameters()]
    key = rows, capacity, cuts, pointers, model.signature
    kept = _KEPT.pop(model.module, None)  # taken out while in use, in case a callback decodes too
    if kept is None or kept[0] != key:
        try:
            with torch.cuda.device(model.device if model.device.type == "cuda" else -1):
                kept = key, StaticStep(stream, cuts, capacity)
        except torch.OutOfMemoryError:
            raise  # for the batch to be halved, which says nothing of a smaller recording
        except RuntimeError as error:  # such as a mixture of experts, whose shapes vary
            warn(f"Steps of {model.name} cannot be recorded, so they run more slowly: {error}")
            kept = None
    try:
        if kept is not None:
            kept[1].load(stream)
        yield stream if kept is None else kept[1]
    finally:
        _KEPT[model.module] = kept
