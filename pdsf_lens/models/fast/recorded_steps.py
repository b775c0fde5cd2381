"""Decode steps that are recorded once and replayed, as CUDA graphs or from a tape.

A GPU spends most of a step waiting for Python, and a CPU with few rows a third. A step of fixed
shapes needs no Python. It is recorded in segments that end at the tapped layers, so callbacks run
between them as usual and any edit works.

Shapes are fixed by reading the whole cache at every step. The new token is always its last column,
and the columns that are not yet filled are masked, as padding is.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, cast
from weakref import WeakSet

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from pdsf_lens.errors import warn
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine.cache import Heads, KeyValues
from pdsf_lens.models.engine.streams import Batch, Stream
from pdsf_lens.models.fast.cuda_graphs import record_cuda_graph
from pdsf_lens.models.fast.tape import Tape
from pdsf_lens.models.taps import Resid, Segment, Taps

# Recording costs a few steps, which a short generation would not win back.
MIN_STEPS = 8
# Dropping rows means recording again. Below this many, reading the weights takes longest anyway.
BUSY_ROWS = {"cuda": 256, "cpu": 2}


RECORDERS: dict[str, Callable[[Segment, torch.device], Segment]] = {
    "cuda": record_cuda_graph,
    "cpu": Tape,
}
_FAILED: WeakSet[Any] = WeakSet()


def _recordable(model: Model) -> bool:
    """Experts have shapes that vary, and the others here wait for the device inside a step."""
    experts = any("expert" in name for name in model.modules)
    devices = {
        p.device for m in model.modules.values() for p in m._parameters.values() if p is not None
    }
    placed = len(devices) > 1 or any("_hf_hook" in vars(m) for m in model.modules.values())
    ruled_out = experts or placed or model.quantization or model.watches_overflow
    return not ruled_out and model.module not in _FAILED


class _FixedKeyValues(KeyValues):
    """Another cache's buffers, written at the `columns` and always read whole."""

    def __init__(self, cache: KeyValues, rows: int, device: torch.device) -> None:
        super().__init__(cache.capacity, cache.capacity - 1)
        self.buffers = {layer: [b[:rows] for b in pair] for layer, pair in cache.buffers.items()}
        self.columns = torch.tensor([cache.length, self.length], device=device)
        for buffer in chain(*self.buffers.values()):
            buffer[:, :, cache.length :] = 0  # a mask cannot hide a NaN

    def write(self, layer: int, keys: Heads, values: Heads) -> tuple[Heads, Heads]:
        for buffer, new in zip(self.buffers[layer], (keys, values), strict=True):
            buffer.index_copy_(2, self.columns, new.expand(-1, -1, 2, -1))
        return tuple(self.buffers[layer])  # type: ignore[return-value]


class FixedStep:
    """A stream's next steps, recorded over tensors that stay where they are."""

    def __init__(self, stream: Stream, tapped: Sequence[int]) -> None:
        model, (rows, known) = stream.model, stream.mask.shape
        self.stream, self.growing = stream, cast(KeyValues, stream.cache)
        self.cache = _FixedKeyValues(self.growing, rows, model.device)
        self.mask = F.pad(stream.mask, (0, self.cache.capacity - known))
        self.mask[:, -1] = True
        zeros = partial(torch.zeros, rows, 1, device=model.device)
        cuts = sorted({*tapped, model.n_layers - 1})
        self.tokens = zeros(dtype=torch.long)
        self.outputs = {cut: zeros(model.d_model, dtype=model.dtype) for cut in cuts}
        run = partial(model.through_blocks, self.tokens, self.mask, self.cache, {})
        record, entries = RECORDERS[model.device.type], [None, *self.outputs.items()]
        self.segments = {
            cut: record(partial(run, entries[i], cut), model.device) for i, cut in enumerate(cuts)
        }

    def advance(self, tokens: Int[Tensor, "row 1"], taps: Taps) -> Resid:
        """Feed one token to every row, and keep the stream in step."""
        self.tokens.copy_(tokens)
        for layer, segment in self.segments.items():
            output = taps[layer](segment()) if layer in taps else segment()
            resid = self.outputs[layer].copy_(output)
        self.mask[:, self.growing.length] = True
        self.cache.columns[0] += 1
        self.growing.length += 1
        self.stream.mask = self.mask[:, : self.growing.length]
        return resid


class Recording:
    """A stream whose steps are replayed, once it has read its prompts."""

    def __init__(self, stream: Stream, tapped: Sequence[int]) -> None:
        self.stream, self.tapped = stream, tapped
        self.step: FixedStep | None = None

    @property
    def drop_share(self) -> float:
        """The share of finished rows at which it pays to record again without them."""
        return 0.5 if len(self.stream.mask) > BUSY_ROWS[self.stream.model.device.type] else 1

    def advance(self, tokens: Int[Tensor, "row 1"], taps: Taps) -> Resid:
        """Feed one token to every row."""
        model = self.stream.model
        if self.step is None and self.stream.unread is None and model.module not in _FAILED:
            try:
                self.step = FixedStep(self.stream, self.tapped)
            except torch.OutOfMemoryError:
                raise  # for the batch to be halved
            except RuntimeError as error:
                warn(f"Steps of {model.name} cannot be recorded, so they run more slowly: {error}")
                _FAILED.add(model.module)
        return (self.step or self.stream).advance(tokens, taps)

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        """Go on with these rows."""
        self.step = None
        self.stream.keep(rows)


def recording(
    batch: Batch, prompts: Int[Tensor, "row"], steps: int, reread: int, tapped: Sequence[int]
) -> Recording | None:
    """A stream that records its step, where that is right and can pay."""
    model = batch.model
    if steps < MIN_STEPS or not (model.ignores_gaps(batch.capacity(steps)) and _recordable(model)):
        return None
    return Recording(batch.fork(prompts, steps, reread), tapped)
