"""`Add` and `Transplant`: put in a vector of your own, or another prompt's part."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from jaxtyping import Float
from torch import Tensor

from pdsf_lens.arguments import as_floats, block_of
from pdsf_lens.decomposition.fit_and_split import Parts
from pdsf_lens.decomposition.subspaces import Bin, check_bin
from pdsf_lens.decomposition.vectors import length, unit
from pdsf_lens.edits.protocol import BinEdit, Builtin, EditFunction, Run, Step, describe
from pdsf_lens.errors import Refusal
from pdsf_lens.prompts import PromptSet


def _per_prompt(rows: Tensor, run: Run, what: str) -> Float[Tensor, "prompt d_model"]:
    shape = len(run.texts), run.subspaces.d_model
    if rows.shape not in (shape, shape[1:], (1, shape[1])):
        raise Refusal(
            f"Give one {what} for all prompts or one for each: shape [{shape[1]}] or "
            f"{list(shape)}; got {list(rows.shape)}."
            + " For one per layer, give a dict from layers to vectors."
            * (what == "vector")
        )
    return rows.to(run.mean).expand(shape)


@dataclass(frozen=True, eq=False, repr=False)
class Add(Builtin):
    """Add a vector, `[d_model]` or `[prompt, d_model]`, or only its part in `bin`.

    The vector is a tensor or an array. A dict of them gives one for each edited layer.

    >>> states = lens.residuals.states
    >>> steer = pdsf.Add({layer: states[layer, 0] - states[layer, 1] for layer in (1, 2)}, bin="D")
    >>> run = lens.generate(prompts, steer, layer=[1, 2], max_new_tokens=4)
    """

    vector: Any
    bin: Bin | None = None
    stateless: ClassVar[bool] = True

    def __post_init__(self) -> None:
        given, floats = self.vector, partial(as_floats, "The first argument of Add")
        by_layer = isinstance(given, Mapping)
        vars(self)["vector"] = (
            {k: floats(v) for k, v in given.items()} if by_layer else floats(given)
        )
        if self.bin is not None:
            check_bin(self.bin)

    def _at(self, run: Run) -> Float[Tensor, "*prompt d_model"]:
        if not isinstance(self.vector, dict):
            return self.vector
        held = {block_of(layer, run.n_layers): vector for layer, vector in self.vector.items()}
        if run.layer not in held:
            raise Refusal(
                f"Add has no vector for layer {run.layer}. Give one, or edit only {list(held)}."
            )
        return held[run.layer]

    def start(self, run: Run) -> EditFunction:
        """Check the vector's shape."""
        vectors = run.subspaces.method.visible(_per_prompt(self._at(run), run, "vector"))
        bin = self.bin
        if bin is None:
            return lambda parts, step: parts.state + vectors[step.prompts]
        run.rank(bin)
        return lambda parts, step: parts.state + parts.project(vectors[step.prompts], bin)


@dataclass(frozen=True, eq=False, repr=False)
class Transplant(BinEdit):
    """Replace a part by a donor prompt's, projected into the recipient's bin, at the same length.

    `donors` is one prompt for all, or one for each. A donor's part is that of its last token. For
    P, which is only a line, the donor's own direction is used as it is. To ask what a part carries,
    use `Patch`, which rescales nothing.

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
        return f"Transplant({describe(self.bin)}, {describe(self.donors)})"
