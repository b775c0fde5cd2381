"""The conditions of an experiment: named edits with their seeds and doses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from pdsf_lens.arguments import SEED, as_list, check_seed
from pdsf_lens.decomposition.subspaces import Subspaces
from pdsf_lens.edits.combine import Dose, Matched, WholePrompt
from pdsf_lens.edits.protocol import Edit, check_edit, describe
from pdsf_lens.edits.rotate import Rotate
from pdsf_lens.errors import Refusal, warn

BASELINE = "baseline"
MAX_SEEDS = 10_000
Edits = Edit | Mapping[str, Edit] | None


@dataclass(frozen=True)
class Arm:
    """One edit under one seed, and at one dose if the push is fixed."""

    condition: str
    edit: Edit
    seed: int
    dose: float | None = None

    @property
    def whole_prompt(self) -> bool:
        """Whether the edit covers every position of the prompt."""
        return isinstance(self.edit, WholePrompt)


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


def arms_of(
    edits: Edits, layers: Sequence[Subspaces], seeds: Sequence[int], pushes: Any = None
) -> list[Arm]:
    """Every edit at every dose under every seed."""

    def dosed(edit: Edit, dose: float | None) -> Edit:
        if isinstance(edit, WholePrompt):
            return WholePrompt(dosed(edit.edit, dose))
        return edit if dose is None else Dose(edit, dose)

    named = default_edits(layers) if edits is None else named_edits(edits)
    if edits is None and pushes is not None:  # equal doses are a match already
        named = {name: edit for name, edit in named.items() if not isinstance(edit, Matched)}
    if not as_list(pushes):
        raise Refusal("pushes is empty. Give sizes such as [0.1, 0.3], or leave it out.")
    return [
        Arm(name, dosed(edit, dose), check_seed(seed), dose)
        for name, edit in named.items()
        for dose in as_list(pushes)
        for seed in seeds
    ]


def described(arms: Sequence[Arm]) -> dict[str, str]:
    """What each condition does, for a result's provenance. There must be one."""
    if not arms:
        raise Refusal("There is nothing to compare with the baseline. Give at least one edit.")
    return {arm.condition: describe(arm.edit) for arm in arms}
