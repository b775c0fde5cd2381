"""`AtPositions` and `WholePrompt`: edits that act before the prompt's last position."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

from pdsf_lens.edits.combine import Wrapper
from pdsf_lens.edits.protocol import Edit, EditFunction, Run, describe, start
from pdsf_lens.errors import Refusal
from pdsf_lens.positions import checked_positions


@dataclass(frozen=True, eq=False, repr=False)
class InPrompt(Wrapper):
    """An edit at some `positions` of the prompt, which all count as step 0."""

    edit: Edit
    _: KW_ONLY
    anchor: Literal["own", "last"] | None = None
    outermost: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.stateless:
            raise Refusal(
                f"{describe(self.edit)} keeps memory from step to step, so it cannot cover prompt "
                "positions at once. If it keeps none, give it the attribute stateless = True."
            )
        if self.anchor not in (None, "own", "last"):
            raise Refusal(f'anchor must be "own" or "last" here; got {self.anchor!r}.')

    @property
    def covered(self) -> Any:
        """The positions, as `checked_positions` gives them."""
        raise NotImplementedError

    def start(self, run: Run) -> EditFunction:
        """Start the edit."""
        return start(self.edit, run)


@dataclass(frozen=True, eq=False, repr=False)
class AtPositions(InPrompt):
    """Apply an edit at these positions of the prompt, and at no other token.

    `positions` is an index or indices, negative from the end; a slice; or one list per prompt.
    They count any BOS and template. A slice leaves BOS alone, unless it starts at 0. Each position
    is anchored on its own prediction, or with `anchor="last"` on the prompt's.

    >>> edits = {f"D at {at}": pdsf.AtPositions(pdsf.Scale("D", 0), at) for at in (-3, -2, -1)}
    >>> figure = lens.effects(prompts, edits, layers="all").plot()
    """

    positions: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["positions"] = checked_positions(self.positions)

    @property
    def covered(self) -> Any:
        return self.positions


@dataclass(frozen=True, eq=False, repr=False)
class WholePrompt(InPrompt):
    """Extend an edit from the prompt's last position and the generated ones to the whole prompt.

    BOS is left alone, unless `bos=True`. Each position is anchored on its own prediction, or with
    `anchor="last"` on the prompt's.

    >>> run = lens.generate(prompts, pdsf.WholePrompt(pdsf.Rotate("S")), max_new_tokens=4)
    """

    _: KW_ONLY
    bos: bool | None = None

    @property
    def covered(self) -> Any:
        return slice(0 if self.bos else None, None)
