"""One key-value cache for both model classes, written in place and cheap to fork."""

from collections.abc import Container
from itertools import chain
from typing import Protocol

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

Heads = Float[Tensor, "row head pos d_head"]


class Cache(Protocol):
    """What can drop finished rows: any cache, and the streams that hold one."""

    @property
    def drop_share(self) -> float:
        """Dropping rows copies the cache, which pays once this share of them has finished."""

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        """Drop all other rows."""


class KeyValues:
    """Keys and values by layer, in buffers of `capacity` positions of which `length` are filled.

    There is `room` for rows to branch up to that number. A cache that `forgets` serves one pass,
    and holds no layer after it has run.
    """

    drop_share = 0.25

    def __init__(
        self, capacity: int, length: int = 0, *, room: int = 0, forgets: bool = False
    ) -> None:
        self.capacity, self.length, self.room, self.forgets = capacity, length, room, forgets
        self.buffers: dict[int, list[Heads]] = {}
        self._opening: tuple[KeyValues, Int[Tensor, "row pos"]] | None = None

    def _buffer(self, like: Heads, rows: int) -> Heads:
        return like.new_empty(max(rows, self.room), like.shape[1], self.capacity, like.shape[3])

    def _begin(self, layer: int, keys: Heads, values: Heads) -> list[Heads]:
        pair = [self._buffer(new, len(new)) for new in (keys, values)]
        if self._opening is not None:
            opening, columns = self._opening
            for buffer, source in zip(pair, opening.buffers[layer], strict=True):
                moved = source[0][:, columns.to(source.device)]
                buffer[:, :, : self.length] = rearrange(moved, "head row pos d -> row head pos d")
        return pair

    def write(self, layer: int, keys: Heads, values: Heads) -> tuple[Heads, Heads]:
        """Store a pass's keys and values after the filled positions, and return all so far."""
        pair = self.buffers.get(layer) or self._begin(layer, keys, values)
        if not self.forgets:
            self.buffers[layer] = pair
        end = self.length + keys.shape[2]
        all_keys, all_values = (buffer[: len(keys), :, :end] for buffer in pair)
        all_keys[:, :, self.length :] = keys
        all_values[:, :, self.length :] = values
        return all_keys, all_values

    def fork(
        self,
        rows: Int[Tensor, "row"],
        length: int,
        capacity: int,
        layers: Container[int],
        room: int,
    ) -> KeyValues:
        """A copy of some rows' first `length` positions at some layers."""
        fork = KeyValues(capacity, length, room=room)
        for layer in filter(layers.__contains__, self.buffers):
            fork.buffers[layer] = [
                fork._buffer(source, len(rows)) for source in self.buffers[layer]
            ]
            for buffer, source in zip(fork.buffers[layer], self.buffers[layer], strict=True):
                filled = buffer[: len(rows), :, :length]
                torch.index_select(source[:, :, :length], 0, rows.to(source.device), out=filled)
        return fork

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        """Go on with these rows, which may repeat. Only those that change places are copied."""
        places = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for buffer in chain(*self.buffers.values()) if len(places) else ():
            filled, moved = buffer[:, :, : self.length], places.to(buffer.device)
            filled[moved] = filled[rows.to(buffer.device)[moved]]

    def shifted(self, padding: Int[Tensor, "row"], capacity: int, *, forgets: bool) -> KeyValues:
        """This cache's one row, moved right by each new row's left padding.

        The length stays, so a padded row computes the end of the shared opening again. No gap
        opens inside a row, which sliding windows and ALiBi would count as distance.
        """
        shifted = KeyValues(capacity, self.length, forgets=forgets)
        columns = (torch.arange(self.length, device=padding.device) - padding[:, None]).clamp_min(0)
        shifted._opening = (self, columns) if self.length else None
        return shifted
