"""`Patch`: activation patching, one bin at a time."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import Parts
from pdsf_lens.decomposition.subspaces import Bin, check_bin
from pdsf_lens.decomposition.vectors import NOISE, length
from pdsf_lens.edits.protocol import Builtin, EditFunction, Run, Step, describe
from pdsf_lens.prompts import PromptSet


@dataclass(frozen=True, eq=False, repr=False)
class Patch(Builtin):
    """Take a part from a donor prompt: the state becomes state + project(donor − state, bin).

    The bin is the recipient's and nothing is rescaled, so the patches of P, D, S and F add up to
    the donor's state. With `None` for the bin, the whole state is patched.

    `donors` is one prompt for all, or one for each. A donor is read at the same position, counted
    from the prompt's end, and after that at the same step of its own clean run, while that lasts.

    >>> edits = {bin: pdsf.Patch(bin, prompts[::-1]) for bin in ("D", "F", "random")}
    >>> effects = lens.effects(prompts, edits, layers="all")
    """

    bin: Bin | None
    donors: Any
    stateless: ClassVar[bool] = True

    def __post_init__(self) -> None:
        vars(self)["donors"] = PromptSet.of(self.donors)
        if self.bin is not None:
            check_bin(self.bin)

    def start(self, run: Run) -> EditFunction:
        """Run the donors."""
        if (bin := self.bin) is not None:
            run.rank(bin)
        donor = run.follow(self.donors)

        def patch(parts: Parts, step: Step) -> Tensor:
            gap = donor(step) - parts.state
            # A gap of rounding error is none, and nor is the NaN of a donor that has finished.
            gap = torch.where(length(gap) > NOISE * length(parts.state), gap, 0)
            return parts.state + (gap if bin is None else parts.project(gap, bin))

        return patch

    def __repr__(self) -> str:
        return f"Patch({describe(self.bin)}, {describe(self.donors)})"
