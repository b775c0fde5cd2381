"""The conditions of an experiment: named edits with their seeds and doses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from numbers import Integral
from typing import Any

from pdsf_lens.arguments import SEED, Usual, as_list, check_seed
from pdsf_lens.decomposition.subspaces import Subspaces
from pdsf_lens.edits.combine import Dose, Matched
from pdsf_lens.edits.in_prompt import InPrompt
from pdsf_lens.edits.protocol import Edit, check_edit, describe
from pdsf_lens.edits.rotate import Rotate
from pdsf_lens.errors import Refusal, warn
from pdsf_lens.fitted.fit import Fit

BASELINE = "baseline"
MAX_SEEDS = 10_000
Edits = Edit | Mapping[str, Edit] | None


Stack = tuple[int, ...]
"""Blocks that are edited at once."""


@dataclass(frozen=True)
class Arm:
    """One edit at some layers under one seed, and at one dose if the push is fixed.

    `number` is its place among the call's arms.
    """

    condition: str
    edit: Edit
    seed: int
    layers: Stack
    dose: float | None = None
    number: int = 0

    @property
    def layer(self) -> int | str:
        """The layer as a frame shows it."""
        return self.layers[0] if len(self.layers) == 1 else "+".join(map(str, self.layers))


def stacks_of(fit: Fit, layer: Any, layers: Any) -> list[Stack]:
    """Each of `layers` in turn if they are given, and otherwise all of `layer` at once."""
    if layers is None:
        return [tuple(fit.blocks(layer))]
    if not isinstance(layer, Usual | None):
        raise Refusal("Give layer= to edit its layers at once, or layers= to edit them in turn.")
    named = fit.layers if isinstance(layers, str) and layers == "all" else as_list(layers) or [[]]
    return list(dict.fromkeys(tuple(fit.blocks(stack)) for stack in named))


def default_edits(layers: Sequence[Subspaces]) -> dict[str, Edit]:
    """The paper's four rotations and the two matched controls, less any bin too narrow to turn."""
    bins = ("D", "S", "F-topK", "random")
    wide = [bin for bin in bins if all(bases.rank(bin) > 1 for bases in layers)]
    if narrow := [bin for bin in bins if bin not in wide]:
        warn(f"Left out {', '.join(narrow)}: too narrow to rotate. Fit on more prompts.")
    edits: dict[str, Edit] = {bin: Rotate(bin) for bin in wide}
    matched = [bin for bin in ("S", "random") if bin in wide and "D" in wide]
    return edits | {f"{bin} matched to D": Matched(Rotate(bin), to=Rotate("D")) for bin in matched}


def named_edits(edits: Edit | Mapping[str, Edit]) -> dict[str, Edit]:
    """One edit or a dict of them, checked and named."""
    if isinstance(edits, list | tuple):
        raise TypeError("Name the edits in a dict to compare them, or join them with Chain(...).")
    named = dict(edits) if isinstance(edits, Mapping) else {describe(edits): edits}
    for name, edit in named.items():
        check_edit(edit)
        if not isinstance(name, str) or name == BASELINE:
            raise Refusal(f"A condition's name is a string other than {BASELINE!r}; got {name!r}.")
    return named


def seeds_of(seeds: int | Sequence[int]) -> list[int]:
    """A list of seeds; a count means that many from 42 on."""
    listed = range(SEED, SEED + int(seeds)) if isinstance(seeds, Integral) else as_list(seeds)
    if not 0 < len(listed) <= MAX_SEEDS:
        raise Refusal(
            f"seeds is a count from 1 to {MAX_SEEDS:,}, or a list of seeds; got {seeds!r:.60}."
        )
    return list(dict.fromkeys(map(check_seed, listed)))


def _dosed(edit: Edit, dose: float | None) -> Edit:
    if dose is None:
        return edit
    return (
        replace(edit, edit=Dose(edit.edit, dose))
        if isinstance(edit, InPrompt)
        else Dose(edit, dose)
    )


def arms_of(
    edits: Edits,
    bases: Mapping[int, Subspaces],
    stacks: Sequence[Stack],
    seeds: Sequence[int],
    pushes: Any = None,
) -> list[Arm]:
    """Every edit at every layer and dose, under every seed."""
    if not as_list(pushes):
        raise Refusal("pushes is empty. Give sizes such as [0.1, 0.3], or leave it out.")
    arms: list[Arm] = []
    for stack in stacks:
        named = default_edits([bases[b] for b in stack]) if edits is None else named_edits(edits)
        if edits is None and pushes is not None:  # equal doses are a match already
            named = {name: edit for name, edit in named.items() if not isinstance(edit, Matched)}
        for (name, edit), dose, seed in product(named.items(), as_list(pushes), seeds):
            arms.append(Arm(name, _dosed(edit, dose), check_seed(seed), stack, dose, len(arms)))
    return arms


def described(arms: Sequence[Arm]) -> dict[str, str]:
    """What each condition does, for a result's provenance. There must be one."""
    if not arms:
        raise Refusal("There is nothing to compare with the baseline. Give at least one edit.")
    return {name: describe(edit) for name, edit in {a.condition: a.edit for a in arms}.items()}
