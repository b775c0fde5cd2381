"""Prompts that have been read once, and the streams of rows that continue them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pdsf_lens.models.adapter import Model
from pdsf_lens.models.engine.batching import (
    PADDING_SLACK,
    Indices,
    in_batches,
    pass_tokens,
    plan,
    row_limit,
)
from pdsf_lens.models.engine.cache import Cache, KeyValues
from pdsf_lens.models.taps import KnownResid, Resid, Taps
from pdsf_lens.models.tokenizing import Ids, pad, shared_opening
from pdsf_lens.progress import progress

# A shorter shared opening saves less than its own pass costs.
MIN_OPENING = 8
# Attention kernels pad a mask whose width is no multiple of this, at every layer.
ALIGNMENT = 16


@dataclass
class Stream:
    """Rows that advance together. `unread` prompt tokens go in with the next pass."""

    model: Model
    cache: Cache
    mask: Bool[Tensor, "row pos"]
    unread: Int[Tensor, "row pos"] | None = None

    @property
    def drop_share(self) -> float:
        """The share of finished rows at which it pays to go on without them."""
        return self.cache.drop_share

    def advance(
        self,
        tokens: Int[Tensor, "row new"],
        taps: Taps,
        entry: KnownResid | None = None,
        last: int | None = None,
    ) -> Resid:
        """Feed real tokens to every row, after any unread ones. The rest is as in `Model.run`."""
        self.mask = F.pad(self.mask, (0, tokens.shape[1]), value=True)
        if self.unread is not None:
            tokens, self.unread = torch.cat([self.unread, tokens], dim=1), None
        return self.model.run(tokens, self.mask, self.cache, taps, entry, last)

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        """Go on with these rows."""
        self.cache.keep(rows)
        self.mask = self.mask[rows]


@dataclass(frozen=True)
class Batch:
    """Some of a call's `prompts` after one clean pass, with the states at their last position.

    `tick` moves the progress bar by a share of this batch.
    """

    model: Model
    prompts: Indices
    tokens: Int[Tensor, "prompt pos"]
    mask: Bool[Tensor, "prompt pos"]
    cache: KeyValues | None
    states: dict[int, Float[Tensor, "prompt d_model"]]
    tick: Callable[[float], object]

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def final(self) -> Float[Tensor, "prompt d_model"]:
        """The last block's output."""
        return self.states[self.model.top]

    def capacity(self, steps: int) -> int:
        """How many positions a stream's cache has for this many steps."""
        return -(-(self.tokens.shape[1] - 1 + steps) // ALIGNMENT) * ALIGNMENT

    def fork(
        self,
        prompts: Int[Tensor, "row"],
        steps: int,
        reread: int = 0,
        layers: range | None = None,
        room: int = 0,
    ) -> Stream:
        """A stream with a row per entry of `prompts`, about to read the prompt's last token.

        The `reread` positions before that are read again, and on the plain path all are. The rest
        of the prompt comes from the cache, for all `layers` or some. There is `room` for more rows.
        """
        known, mask = self.tokens.shape[1] - 1, self.mask[prompts, :-1]
        if self.cache is None:
            cache = self.model.new_cache(known + steps)
            return Stream(self.model, cache, mask, self.tokens[prompts, :-1])
        kept = max(0, known - reread)
        unread = self.tokens[prompts, kept:-1] if reread else None
        layers = range(self.model.n_layers) if layers is None else layers
        share = self.model.shortcuts.share_keys
        shared = share and share(self, prompts, kept, known + steps, room)
        cache = shared or self.cache.fork(prompts, kept, self.capacity(steps), layers, room)
        return Stream(self.model, cache, mask, unread)


class BatchReader:
    """Reads batches of prompts. The opening that all of them share is computed once.

    Keys and values are kept only if the batches are to be `continued`.
    """

    def __init__(self, model: Model, ids: Sequence[Ids], *, continued: bool = False) -> None:
        self.model, self.ids, self._continued = model, ids, continued
        shared = shared_opening(row[:-1] for row in ids)
        pays = len(ids) > 1 and shared >= MIN_OPENING and not model.past_switch(max(map(len, ids)))
        self.shared = shared if pays and model.shortcuts.share_passes else 0
        self._opening = KeyValues(self.shared)
        if self.shared:
            self._feed(*pad(model, [ids[0][: self.shared]]), self._opening, {})

    def _feed(self, tokens: Tensor, mask: Tensor, cache: KeyValues, taps: Taps) -> None:
        """Read what is not yet cached, some columns at a time."""
        passes = -(-len(tokens) * (tokens.shape[1] - cache.length) // pass_tokens(self.model))
        passes = 1 if self.model.past_switch(tokens.shape[1]) else passes
        cache.forgets &= passes == 1
        for columns in tokens[:, cache.length :].chunk(passes, dim=1):
            end = cache.length + columns.shape[1]
            self.model.run(columns, mask[:, :end], cache, taps if end == mask.shape[1] else {})

    def each[T](
        self,
        work: Callable[[Batch], T],
        limit: Callable[[int], int],
        title: str,
        layers: Collection[int] = (),
        kinds: Sequence[int] = (),
    ) -> Iterator[tuple[Indices, T]]:
        """Run `work` on every batch.

        `limit` gives the most prompts for a batch of some length. Prompts of different `kinds`
        never share one.
        """
        total, done = len(self.ids), 0

        def read(prompts: Indices) -> T:
            def tick(share: float) -> None:
                bar.update(min(share * len(prompts), total - bar.n))

            return work(self._read(prompts, layers, tick))

        lengths = [len(row) for row in self.ids]
        apart = zip(map(self.model.past_switch, lengths), kinds or [0] * total, strict=True)
        batches = plan(lengths, limit, list(apart))
        with progress(total, title, "prompt") as bar:
            for prompts, result in in_batches(batches, read):
                done += len(prompts)
                bar.update(done - bar.n)
                yield prompts, result

    def _read(self, prompts: Indices, layers: Collection[int], tick: Callable[..., None]) -> Batch:
        """One clean pass over some prompts, keeping the last position at `layers` and the top."""
        model, states = self.model, dict[int, Tensor]()
        tokens, mask = pad(model, [self.ids[prompt] for prompt in prompts])

        def keep(layer: int, resid: Resid) -> Resid:
            states[layer] = resid[:, -1].to(model.device, copy=True)
            return resid

        taps = {layer: partial(keep, layer) for layer in sorted({*layers, model.top})}
        cache = None
        if model.shortcuts.share_passes:
            padding = (~mask).sum(dim=1)
            cache = self._opening.shifted(padding, tokens.shape[1], forgets=not self._continued)
            self._feed(tokens, mask, cache, taps)
        else:
            model.run(tokens, mask, model.new_cache(tokens.shape[1], forgets=True), taps)
        check_finite(states, prompts)
        return Batch(model, prompts, tokens, mask, cache, states, tick)


def each_batch[T](
    model: Model,
    ids: Sequence[Ids],
    steps: int | Sequence[Ids],
    work: Callable[[Batch], T],
    title: str,
    copies: int = 1,
) -> Iterator[tuple[Indices, T]]:
    """Run `work` on batches with room for `copies` of each prompt, and for its next `steps`.

    Given continuations share a batch if they are of similar length, and the longest would fit.
    """
    kinds = []
    for prompt, given in zip(ids, steps, strict=True) if isinstance(steps, Sequence) else ():
        rounded = max(PADDING_SLACK, 2 ** (len(given) - 1).bit_length())
        kinds.append(rounded if rounded <= model.room(len(prompt)) else len(given))
    most = max(map(len, steps)) if isinstance(steps, Sequence) else steps
    reader = BatchReader(model, ids, continued=True)
    return reader.each(work, lambda n: row_limit(model, n + most) // copies, title, kinds=kinds)


def check_finite(states: Mapping[int, Float[Tensor, "row d_model"]], prompts: Indices) -> None:
    """Stop at the first layer with a non-finite state. `prompts` has each row's prompt."""
    broken = torch.stack([~state.isfinite().all(dim=-1) for state in states.values()]).nonzero()
    if len(broken):
        layer, row = broken[0].tolist()
        raise ValueError(
            f"Prompt {prompts[row]} has non-finite activations by layer "
            f"{list(states)[layer]}. Load the model in float32 or bfloat16, and check its "
            "weights and any hooks on it."
        )


def in_prompt_order(batches: Iterator[tuple[Indices, tuple[Tensor, ...]]]) -> list[Tensor]:
    """Join the tensors that each batch gave, with their rows in the order of the call's prompts."""
    indices, found = zip(*batches, strict=True)
    order = np.argsort(np.concatenate(indices))
    return [torch.cat(pieces)[order] for pieces in zip(*found, strict=True)]
