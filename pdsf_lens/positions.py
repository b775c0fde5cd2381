"""Positions in a prompt, as `fit` and `AtPositions` take them."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pdsf_lens.arguments import as_list
from pdsf_lens.errors import Refusal

Positions = int | slice | Iterable[int] | Iterable[Iterable[int]] | Literal["last", "all"]
"""An index or indices, negative from the end; a slice; or one list of indices per prompt."""


def checked_positions(positions: Any) -> Any:
    """The positions as a slice, a list of indices, or a list of such lists."""
    if isinstance(positions, str) and positions in ("last", "all"):
        return [-1] if positions == "last" else slice(None)
    if isinstance(positions, slice):
        numbers = [n for n in (positions.start, positions.stop, positions.step) if n is not None]
        if all(isinstance(number, Integral) for number in numbers) and positions.step != 0:
            return positions
    else:
        listed = as_list(positions)
        nested = bool(listed) and all(isinstance(item, Iterable) for item in listed)
        rows = list(map(as_list, listed)) if nested else [listed]
        indices = [index for row in rows for index in row]
        if indices and all(isinstance(i, Integral) and not isinstance(i, bool) for i in indices):
            rows = [list(map(int, row)) for row in rows]
            return rows if nested else rows[0]
    raise Refusal(
        f"Unknown positions {positions!r:.60}. Give an index or indices, negative from the end; a "
        'slice; one list of indices per prompt; "last" or "all".'
    )


def from_the_end(positions: Any) -> bool:
    """Whether checked positions are all counted from the prompt's end."""
    if isinstance(positions, slice):
        return (positions.start or 0) < 0 and (positions.stop is None or positions.stop < 0)
    return all(index < 0 for item in positions for index in as_list(item))


def positions_in(
    positions: Any, lengths: Sequence[int], skips: Sequence[int]
) -> list[NDArray[np.int64]]:
    """Each prompt's positions from 0, in order.

    A slice leaves out a prompt's first `skips` positions, unless its start names one of them.
    """
    if isinstance(positions, slice):
        named = positions.start is not None and positions.start >= 0
        chosen = [np.sort(np.arange(length)[positions]) for length in lengths]
        chosen = chosen if named else [c[c >= k] for c, k in zip(chosen, skips, strict=True)]
        if not any(map(len, chosen)):
            raise Refusal(
                f"{positions} holds no position of these prompts, of which the longest has "
                f"{max(lengths)} tokens. Widen it, or use longer prompts."
            )
        return chosen
    rows = positions if isinstance(positions[0], list) else [positions] * len(lengths)
    if len(rows) != len(lengths):
        raise Refusal(
            f"There are {len(rows)} lists of positions for {len(lengths)} prompts. Give one list "
            "for each prompt, or one flat list for all."
        )
    for prompt, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        if outside := [index for index in row if not -length <= index < length]:
            raise Refusal(
                f"Position {outside[0]} is out of range for prompt {prompt}, which has {length} "
                f"tokens with any BOS and template. Use 0 to {length - 1} or -{length} to -1, a "
                "slice, or one list per prompt."
            )
    return [np.unique(np.array(row, np.int64) % n) for row, n in zip(rows, lengths, strict=True)]


def as_plain(positions: Any) -> Any:
    """Checked positions as a file can hold them."""
    if not isinstance(positions, slice):
        return positions
    ends = {"start": positions.start, "stop": positions.stop, "step": positions.step}
    return "all" if positions == slice(None) else ends


def from_plain(positions: Any) -> Any:
    """The inverse of `as_plain`."""
    return slice(*positions.values()) if isinstance(positions, dict) else positions
