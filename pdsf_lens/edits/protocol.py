"""What an edit is, and what it is told."""

import hashlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from jaxtyping import Float, Int
from torch import Tensor

from pdsf_lens.decomposition.fit_and_split import Parts
from pdsf_lens.decomposition.subspaces import Bin, Subspaces, check_bin
from pdsf_lens.edits.tracebacks import ShortTraceback, last_frames
from pdsf_lens.errors import Refusal
from pdsf_lens.prompts import PromptSet


@dataclass(frozen=True)
class Step:
    """Where an edit is being applied.

    `index` is 0 in the prompt pass and grows by one per generated token. `prompts`, `[batch]`,
    says which prompt each row is, however rows were sorted, batched or dropped. `position`,
    `[batch]`, counts each row's tokens from 0, with any BOS and template and without padding.

    >>> def fade(parts, step):
    ...     return parts.state - parts.S / (1 + step.index)
    >>> run = lens.generate("Once upon a time", fade, max_new_tokens=4)
    """

    index: int
    prompts: Int[Tensor, "batch"]
    layer: int
    seed: int
    position: Int[Tensor, "batch"]
    _token: Int[Tensor, "batch"] | None

    @property
    def token(self) -> Int[Tensor, "batch"]:
        """The id of the token that each row is reading."""
        if self._token is None:
            raise Refusal("A list of hooks cannot see generated tokens. Use lens.hooks for that.")
        return self._token


@dataclass(frozen=True)
class Run:
    """What an edit's `start` method is told, once for each batch and layer.

    `texts` are all of the call's prompts, which `step.prompts` indexes, and `lengths` their numbers
    of tokens. `decompose(prompts)` gives the clean `Parts` of any prompts' last states at this
    layer. `follow(donors)` gives a function from a step to the states that the donors have at the
    same place in their own clean run, which are NaN once that has ended.

    >>> class Accumulate:
    ...     def start(self, run):
    ...         total = run.mean.new_zeros(len(run.texts), len(run.mean))
    ...         def edit(parts, step):
    ...             total[step.prompts] += parts.S
    ...             return parts.state - parts.S + total[step.prompts] / (step.index + 1)
    ...         return edit
    >>> run = lens.generate("Once upon a time", Accumulate(), max_new_tokens=4)
    """

    texts: tuple[str, ...]
    layer: int
    seed: int
    subspaces: Subspaces
    decompose: Callable[[Any], Parts]
    follow: Callable[[Any], Callable[[Step], Float[Tensor, "batch d_model"]]]
    lengths: Int[Tensor, "prompt"]
    n_layers: int
    _batch: tuple[int, ...]

    def per_prompt(self, draw: Callable[[tuple[str, ...], tuple[int, ...]], Tensor]) -> Tensor:
        """A table to index with `step.prompts`, filled in only for the prompts of this batch.

        `draw` is given their texts and their numbers, and returns a row for each.
        """
        drawn = draw(tuple(self.texts[prompt] for prompt in self._batch), self._batch)
        drawn = drawn.to(self.mean if drawn.is_floating_point() else self.mean.device)
        table = drawn.new_empty(len(self.texts), *drawn.shape[1:])
        table[list(self._batch)] = drawn
        return table

    @property
    def mean(self) -> Float[Tensor, "d_model"]:
        """The mean state of the prompts that the lens was fitted on."""
        return self.subspaces.mean

    def rank(self, bin: Bin) -> int:
        """How many coordinates `bin` has here. An empty bin is refused."""
        rank = int(self.subspaces.rank(bin))
        if rank == 0:
            remedy = {"P": "with an anchor", "F-dynamic": "with a longer fit_dynamic"}
            remedy |= dict.fromkeys(self.subspaces.own, "with directions for this layer")
            raise Refusal(
                f"{bin} is empty at layer {self.layer}, so it cannot be edited. Fit the lens "
                f"{remedy.get(str(bin), 'on more, or more varied, prompts')}, or edit another bin."
            )
        return rank


EditFunction = Callable[[Parts, Step], Float[Tensor, "batch d_model"]]


@runtime_checkable
class Starts(Protocol):
    """An edit that prepares, or keeps memory. If it keeps none, it says `stateless = True`."""

    def start(self, run: Run) -> EditFunction:
        """A fresh function for one run."""


Edit = EditFunction | Starts


class BadResult(ValueError):
    """An edit returned something that is no state. That is a fault, and not a refusal."""

    def _render_traceback_(self) -> list[str]:
        return last_frames(0)  # the edit has returned, so no frame is the user's


def start(edit: Edit, run: Run) -> EditFunction:
    """The function that applies `edit` in this run, and checks what it returns.

    A user's edit gets a copy of the state, as it may work in place. Built-in edits never do.
    """
    with ShortTraceback():
        function = edit.start(run) if isinstance(edit, Starts) else edit
    if not callable(function):
        raise BadResult(
            f"{describe(edit)}.start must return a function (parts, step) -> new state."
        )

    def checked(parts: Parts, step: Step) -> Tensor:
        state = parts.state
        with ShortTraceback():
            new = function(parts if isinstance(edit, Builtin) else parts.of(state.clone()), step)
        if not isinstance(new, Tensor) or new.shape != state.shape:
            got = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise BadResult(
                f"{describe(edit)} must return the new state, of shape {list(state.shape)} like "
                f"parts.state; got {got}."
            )
        return new.to(state)

    return checked


def stateless(edit: Edit) -> bool:
    """Whether the edit's result depends on nothing that it saw at earlier steps."""
    return getattr(edit, "stateless", not isinstance(edit, Starts))


def check_edit(edit: object) -> None:
    """Refuse what is not an edit."""
    if isinstance(edit, type) or not (callable(edit) or isinstance(edit, Starts)):
        raise TypeError(
            f"{edit!r} is not an edit. Pass a function (parts, step) -> new state, or an object "
            'such as Rotate("D").'
        )


def digest(value: object) -> str:
    """A few characters that tell long values apart."""
    return hashlib.blake2b(repr(value).encode(), digest_size=4).hexdigest()


def describe(value: object) -> str:
    """A short name for an edit or one of its arguments."""
    if isinstance(value, Tensor):
        return (
            f"tensor{list(value.shape)}#{digest(value.detach().cpu().double().numpy().tobytes())}"
        )
    if isinstance(value, PromptSet):
        return f"donors#{digest(value.texts)}"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {describe(item)}' for key, item in value.items())}}}"
    name = getattr(value, "__name__", None)
    if name is None and type(value).__repr__ is object.__repr__:
        name = type(value).__name__
    return "edit" if name == "<lambda>" else name or repr(value)


class Builtin:
    """Shows a built-in edit as the call that makes it."""

    def __repr__(self) -> str:
        ordered = sorted(fields(self), key=lambda field: field.kw_only is True)  # type: ignore[arg-type]
        shown = [
            f"{field.name}={describe(value)}" if position else describe(value)
            for position, field in enumerate(ordered)
            if (value := getattr(self, field.name)) is not None
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, eq=False, repr=False)
class BinEdit(Builtin):
    """A built-in edit of one bin."""

    bin: Bin

    def __post_init__(self) -> None:
        check_bin(self.bin)


@dataclass(frozen=True, eq=False, repr=False)
class PivotedEdit(BinEdit):
    """A built-in edit of one bin, about the origin or about the fitted prompts' mean."""

    _: KW_ONLY
    about: Literal["origin", "mean"] | None = None
    stateless: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.about not in (None, "origin", "mean"):
            raise Refusal(f'about must be "origin" or "mean"; got {self.about!r}.')

    def _arm(self, parts: Parts, run: Run) -> Parts:
        """The parts of the way from the pivot to the state."""
        return parts.of(parts.state - run.mean) if self.about == "mean" else parts
