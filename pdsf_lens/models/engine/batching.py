"""Cutting work into batches of similar length that fit in memory."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pdsf_lens.models.adapter import Model

Indices = NDArray[np.int64]

# A CPU is as fast at a few hundred rows as at any more, and these fit in about this much.
CPU_BYTES = 2**31
# New tokens per pass. On a CPU, larger passes only fall out of the processor's caches.
CPU_TOKENS = 1024
# Elsewhere, this many numbers in the residual stream keep the device busy.
PASS_NUMBERS = 2**24
# A batch ends where its rows would be more than half padding, give or take this many tokens.
PADDING_SLACK = 32


def pass_tokens(model: Model) -> int:
    """How many new tokens, over all rows, one pass should take."""
    return CPU_TOKENS if model.device.type == "cpu" else PASS_NUMBERS // model.d_model


def window_width(model: Model, rows: int) -> int:
    """How many known tokens each row reads in one pass."""
    return max(1, pass_tokens(model) // rows) if model.shortcuts.share_passes else 1


def row_limit(model: Model, positions: int) -> int:
    """How many rows of this many positions fit, with their keys, values and logits."""
    cfg, budget = model.cfg, CPU_BYTES
    if model.device.type == "cuda":
        free = torch.cuda.mem_get_info(model.device)[0] + torch.cuda.memory_reserved(model.device)
        budget = (free - torch.cuda.memory_allocated(model.device)) // 2
    heads = getattr(cfg, "n_key_value_heads", None) or cfg.n_heads
    per_position = 2 * model.n_layers * heads * cfg.d_head
    if not model.shortcuts.share_passes:  # one pass holds the activations and attention patterns
        per_position += 16 * model.d_model + 3 * cfg.n_heads * positions
    return max(1, budget // (positions * per_position * model.dtype.itemsize + 8 * cfg.d_vocab))


def plan(
    lengths: Sequence[int], limit: Callable[[int], int], kinds: Sequence[Any]
) -> list[Indices]:
    """Batches in order of length, each of one kind and of at most `limit` prompts."""
    batches: list[list[int]] = []
    limits = {length: limit(length) for length in set(lengths)}
    for index in sorted(range(len(lengths)), key=lambda i: (kinds[i], lengths[i])):
        length, first = lengths[index], batches[-1][0] if batches else index
        similar = length <= 2 * lengths[first] + PADDING_SLACK and kinds[index] == kinds[first]
        if not (batches and similar) or len(batches[-1]) >= limits[length]:
            batches.append([])
        batches[-1].append(index)
    return [np.array(batch) for batch in batches]


def _out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "CPUAllocator" in str(error)


def in_batches[T](
    batches: list[Indices], work: Callable[[Indices], T]
) -> Iterator[tuple[Indices, T]]:
    """Run `work` on each batch. When memory runs out, that batch and all later ones are halved."""
    waiting = deque(batches)
    while waiting:
        batch = waiting.popleft()
        try:
            result = work(batch)
        except (RuntimeError, MemoryError) as error:
            if not _out_of_memory(error) or len(batch) == 1:
                raise
            rest = [batch, *waiting]
            waiting = deque(h for b in rest for h in np.array_split(b, min(2, len(b))))
        else:
            yield batch, result
