"""`Add` and `Transplant`: put in a vector of your own, or another prompt's part."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxtyping import Float
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import Parts
from pdsf_lens.decomposition.subspaces import Bin, check_bin
from pdsf_lens.decomposition.vectors import length, unit
from pdsf_lens.edits.protocol import BinEdit, Builtin, EditFunction, Run, Step, describe, digest
from pdsf_lens.errors import Refusal
from pdsf_lens.prompts import PromptSet


def _per_prompt(rows: Tensor, run: Run, what: str) -> Float[Tensor, "prompt d_model"]:
    shape = len(run.texts), run.subspaces.d_model
    if rows.shape not in (shape, shape[1:], (1, shape[1])):
        raise Refusal(
            f"Give one {what} for all prompts or one for each: shape [{shape[1]}] or "
            f"{list(shape)}; got {list(rows.shape)}."
        )
    return rows.to(run.mean).expand(shape)


@dataclass(frozen=True, eq=False, repr=False)
class Add(Builtin):
    """Add a vector, `[d_model]` or `[prompt, d_model]`, or only its part in `bin`.

    >>> states = lens.residuals.states[-1]
    >>> steer = pdsf.Add(states[0] - states[1], bin="D")
    >>> run = lens.generate(prompts, steer, layer=-1, max_new_tokens=4)
    """

    vector: Float[Tensor, "*prompt d_model"]
    bin: Bin | None = None
    stateless: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.vector, Tensor):
            raise TypeError(f"Add takes a tensor first, then a bin; got {type(self.vector)}.")
        if self.bin is not None:
            check_bin(self.bin)

    def start(self, run: Run) -> EditFunction:
        """Check the vector's shape."""
        vectors = run.subspaces.method.visible(_per_prompt(self.vector, run, "vector"))
        bin = self.bin
        if bin is None:
            return lambda parts, step: parts.state + vectors[step.prompts]
        run.rank(bin)
        return lambda parts, step: parts.state + parts.project(vectors[step.prompts], bin)


@dataclass(frozen=True, eq=False, repr=False)
class Transplant(BinEdit):
    """Replace a part by a donor prompt's, projected into the recipient's bin, at the same length.

    `donors` is one prompt for all, or one for each. A donor's part is that of its last token. For
    P, which is only a line, the donor's own direction is used as it is.

    >>> swap = pdsf.Transplant("D", "Write a list of three fruits.")
    >>> run = lens.generate(prompts, {"swapped": swap}, max_new_tokens=4)
    """

    donors: Any
    stateless: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["donors"] = PromptSet.of(self.donors)

    def start(self, run: Run) -> EditFunction:
        """Read the donors' parts."""
        run.rank(self.bin)
        given = _per_prompt(run.decompose(self.donors)[self.bin], run, "donor")

        def transplant(parts: Parts, step: Step) -> Tensor:
            own = parts[self.bin]
            new = given[step.prompts]
            new = new if self.bin == "P" else parts.project(new, self.bin)
            return parts.state + (unit(new) * length(own) - own)

        return transplant

    def __repr__(self) -> str:
        return f"Transplant({describe(self.bin)}, donors#{digest(self.donors.texts)})"
