"""The explorer's menu of edits, and the two conditions that a choice from it makes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from pdsf_lens.edits.combine import Matched
from pdsf_lens.edits.freeze import Freeze
from pdsf_lens.edits.protocol import Edit, EditFunction, Run, start
from pdsf_lens.edits.rotate import Mix, Rotate
from pdsf_lens.edits.scale import Scale
from pdsf_lens.edits.turn_and_stretch import Turn
from pdsf_lens.errors import Refusal

CONTROL = "random, matched"
EDITS: dict[str, Callable[[str], Edit]] = {
    "rotate": Rotate,
    "mix": Mix,
    "freeze": Freeze,
    "remove": lambda bin: Scale(bin, 0),
    "flip": lambda bin: Scale(bin, -1),
}


@dataclass(frozen=True)
class _Partly:
    """Move the state `strength` times as far as `edit` would, along the same line."""

    edit: Edit
    strength: float

    def start(self, run: Run) -> EditFunction:
        whole = start(self.edit, run)
        return lambda parts, step: torch.lerp(parts.state, whole(parts, step), self.strength)


def conditions(edit: str, bin: str, strength: float, rank: int) -> dict[str, Edit]:
    """The chosen edit, and a turn of the state through the same angle in a random direction.

    >>> list(conditions("remove", "S", 0.5, rank=16))
    ['remove S × 0.5', 'random, matched']
    """
    if rank == 1 and edit in ("rotate", "mix"):
        raise Refusal(
            f"{bin} is a single direction, and a line cannot be rotated or mixed. Set edit to flip "
            "or remove, or choose another bin."
        )
    chosen = _Partly(EDITS[edit](bin), strength)
    name = f"{edit} {bin}" if strength == 1 else f"{edit} {bin} × {strength:g}"
    # The random bin cannot be its own control, so there the direction comes from the whole space.
    direction = Turn(1) if bin == "random" else Rotate("random")
    return {name: chosen, CONTROL: Matched(direction, to=chosen)}
