"""Edits made of other edits: matched, dosed, chained or limited in time."""

import math
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import ClassVar

from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import Parts
from pdsf_lens.decomposition.vectors import angle_between, length, turn, unit
from pdsf_lens.edits import protocol
from pdsf_lens.edits.protocol import Builtin, Edit, EditFunction, Run, Step, describe, start
from pdsf_lens.errors import Refusal


class Wrapper(Builtin):
    """An edit that has memory exactly when one of the edits inside it has."""

    edit: Edit
    outermost: ClassVar[bool] = False

    @property
    def _inner(self) -> tuple[Edit, ...]:
        return (self.edit,)

    @property
    def stateless(self) -> bool:
        """Whether no edit inside keeps memory."""
        return all(map(protocol.stateless, self._inner))

    def __post_init__(self) -> None:
        for edit in self._inner:
            protocol.check_edit(edit)
            if isinstance(edit, Wrapper) and edit.outermost:
                raise Refusal(
                    f"Put {type(edit).__name__} outermost, around {type(self).__name__}(...). An "
                    "edit inside it can read step.position."
                )


@dataclass(frozen=True, eq=False, repr=False)
class Matched(Wrapper):
    """Turn the state the way `edit` pushes it, through the angle that `to` would, at the same norm.

    Bins hold very different shares of the state, so rotating them is not a fair race. This is the
    control for the size of the push.

    >>> fair = pdsf.Matched(pdsf.Rotate("S"), to=pdsf.Rotate("D"))
    >>> run = lens.generate(prompts, {"S matched to D": fair}, max_new_tokens=4)
    """

    edit: Edit
    _: KW_ONLY
    to: Edit

    @property
    def _inner(self) -> tuple[Edit, ...]:
        return self.edit, self.to

    def start(self, run: Run) -> EditFunction:
        """Start both edits."""
        own, other = start(self.edit, run), start(self.to, run)

        def matched(parts: Parts, step: Step) -> Tensor:
            angle = angle_between(parts.state, other(parts, step))
            return turn(parts.state, own(parts, step) - parts.state, angle)

        return matched


@dataclass(frozen=True, eq=False, repr=False)
class Dose(Wrapper):
    """Push the state the way `edit` does, by exactly `push` times the state's norm.

    >>> run = lens.generate(prompts, pdsf.Dose(pdsf.Rotate("D"), 0.1), max_new_tokens=4)
    >>> round(float(run.summary()["push"].iloc[0]), 3)
    0.1
    """

    edit: Edit
    push: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (math.isfinite(self.push) and self.push >= 0):
            raise Refusal(f"push is a share of the state's norm, from 0; got {self.push!r}.")

    def start(self, run: Run) -> EditFunction:
        """Start the edit."""
        own = start(self.edit, run)
        return lambda parts, step: (
            parts.state + self.push * length(parts.state) * unit(own(parts, step) - parts.state)
        )


@dataclass(frozen=True, eq=False, repr=False)
class OfMean(Wrapper):
    """Add the change that `edit` would make to the mean state of the fitted prompts.

    This is the control for a part's shared mean: it touches nothing that sets a prompt apart.

    >>> run = lens.generate(prompts, pdsf.OfMean(pdsf.Rotate("D")), max_new_tokens=4)
    """

    edit: Edit

    def start(self, run: Run) -> EditFunction:
        """Start the edit."""
        own = start(self.edit, run)
        return lambda parts, step: (
            parts.state + own(parts.of(run.mean.expand_as(parts.state)), step) - run.mean
        )


class Chain(Wrapper):
    """Apply edits in turn, each to the state that the one before left.

    >>> both = pdsf.Chain(pdsf.Rotate("D"), pdsf.Scale("S", 0.5))
    >>> run = lens.generate(prompts, {"both": both}, max_new_tokens=4)
    """

    def __init__(self, *edits: Edit) -> None:
        self.edits = edits
        self.__post_init__()

    @property
    def _inner(self) -> tuple[Edit, ...]:
        return self.edits

    def start(self, run: Run) -> EditFunction:
        """Start every edit."""
        functions = [start(edit, run) for edit in self.edits]

        def chain(parts: Parts, step: Step) -> Tensor:
            for function in functions:
                parts = parts.of(function(parts, step))
            return parts.state

        return chain

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(describe, self.edits))})"


@dataclass(frozen=True, eq=False, repr=False)
class AtSteps(Wrapper):
    """Apply an edit at the given step or steps only. An edit with memory still sees every step.

    >>> once = pdsf.AtSteps(pdsf.Mix("F"), 0)
    >>> late = pdsf.AtSteps(pdsf.Freeze("F"), range(2, 64))
    >>> run = lens.generate(prompts, {"once": once, "late": late}, max_new_tokens=4)
    """

    edit: Edit
    steps: int | Collection[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(isinstance(step, Integral) and step >= 0 for step in self._steps):
            raise Refusal(f"Steps are whole numbers from 0; got {self.steps!r}.")

    @property
    def _steps(self) -> Collection[int]:
        return self.steps if isinstance(self.steps, Collection) else (self.steps,)

    def start(self, run: Run) -> EditFunction:
        """Start the edit."""
        own, watches = start(self.edit, run), not self.stateless

        def limited(parts: Parts, step: Step) -> Tensor:
            if step.index in self._steps:
                return own(parts, step)
            if watches:
                own(parts, step)
            return parts.state

        return limited
