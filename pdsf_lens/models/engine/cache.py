"""One key-value cache for both model classes, written in place and cheap to fork."""

from __future__ import annotations

from typing import Protocol

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

Heads = Float[Tensor, "row head pos d_head"]


class Cache(Protocol):
    """What decoding needs from any cache."""

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        """Drop all other rows."""


class KeyValues:
    """Keys and values by layer, in buffers of `capacity` positions of which `length` are filled."""

    def __init__(self, capacity: int, length: int = 0) -> None:
        self.capacity, self.length = capacity, length
        self.buffers: dict[int, list[Heads]] = {}

    def _buffer(self, like: Heads, rows: int) -> Heads:
        return like.new_empty(rows, like.shape[1], self.capacity, like.shape[3])

    def write(self, layer: int, keys: Heads, values: Heads) -> tuple[Heads, Heads]:
        """Store a pass's keys and values after the filled positions, and return all so far."""
        if layer not in self.buffers:
            self.buffers[layer] = [self._buffer(new, len(new)) for new in (keys, values)]
        end = self.length + keys.shape[2]
        all_keys, all_values = (buffer[:, :, :end] for buffer in self.buffers[layer])
        all_keys[:, :, self.length :] = keys
        all_values[:, :, self.length :] = values
        return all_keys, all_values

    def _rows(self, source: Heads, rows: Int[Tensor, "kept"]) -> Heads:
        buffer = self._buffer(source, len(rows))
        filled = slice(None), slice(None), slice(self.length)
        torch.index_select(source[filled], 0, rows.to(source.device), out=buffer[filled])
        return buffer

    def fork(self, rows: Int[Tensor, "row"], length: int, capacity: int, above: int) -> KeyValues:
        """A copy of some rows' first `length` positions, for the layers after `above`."""
        fork = KeyValues(capacity, length)
        for layer, pair in self.buffers.items():
            if layer > above:
                fork.buffers[layer] = [fork._rows(source, rows) for source in pair]
        return fork

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        """Drop all other rows."""
        for layer, pair in self.buffers.items():
            self.buffers[layer] = [self._rows(source, rows) for source in pair]

    def shifted(self, padding: Int[Tensor, "row"], capacity: int) -> KeyValues:
        """This cache's one row, moved right by each new row's left padding.

        The length stays, so a padded row computes the end of the shared opening again. No gap
        opens inside a row, which sliding windows and ALiBi would count as distance.
        """
        shifted = KeyValues(capacity, self.length)
        columns = (torch.arange(self.length, device=padding.device) - padding[:, None]).clamp_min(0)
        for layer, pair in self.buffers.items():
            shifted.buffers[layer] = [shifted._buffer(source, len(padding)) for source in pair]
            for buffer, source in zip(shifted.buffers[layer], pair, strict=True):
                moved = source[0][:, columns.to(source.device)]
                buffer[:, :, : self.length] = rearrange(moved, "head row pos d -> row head pos d")
        return shifted
