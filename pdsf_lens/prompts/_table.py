"""Choosing the prompt, group and factor columns of a table, whatever it was read from."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from pdsf_lens.errors import Refusal

from ._checks import RESERVED_COLUMNS, check_count, is_missing

GroupColumn = str | Literal[False] | None

# Column names that are recognised unasked. A later tier counts only when the earlier is absent.
_TEXT_NAMES = (
    ("prompt", "prompts", "text", "texts", "prompt_text", "messages"),
    ("question", "sentence", "instruction", "input"),
)
_GROUP_NAMES = (("group", "groups", "group_id"), ("category",))
# Row numbers, which look like a factor in a table of two rows.
_INDEX_NAME = re.compile(r"|prompt|index|(.*_)?id|unnamed_\d+")
_TRUTH = {"false": 0, "true": 1}


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text cannot be known. It is an error only in a column that is used."""

    reason: str


@dataclass(frozen=True)
class Table:
    """Named columns of equal length, and how a message refers to each row."""

    names: Sequence[str]
    columns: Sequence[Sequence[Any]]
    places: Sequence[str]


def table_of_frame(frame: pd.DataFrame) -> Table:
    """Return a DataFrame's columns, leaving out its index."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"Expected a pandas DataFrame, not {type(frame).__name__}.")
    check_count(len(frame))
    return Table(
        [str(name) for name in frame.columns],
        [column.tolist() for _, column in frame.items()],
        [f"row {label!r}" for label in frame.index],
    )


def is_text_name(name: Any, text: str | None) -> bool:
    """Whether `name` is the requested prompt column or, with none requested, a usual one."""
    if not isinstance(name, str):
        return False
    if text is not None:
        return plain(name) == plain(text)
    return any(plain(name) in tier for tier in _TEXT_NAMES)


def is_plain_header(cells: Sequence[Any], text: str | None) -> bool:
    """Whether cells are short names, with the prompts' among them, and so hardly a sentence."""
    names = [cell for cell in cells if isinstance(cell, str)]
    wanted = _TEXT_NAMES[0] if text is None else (plain(text),)
    return any(plain(name) in wanted for name in names) and all(
        plain(name) in wanted or (len(name.split()) <= 3 and not name.endswith((".", "?", "!")))
        for name in names
    )


def plain(name: str) -> str:
    """Return a column name without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def select(
    table: Table, *, text: str | None, group: GroupColumn, factors: Sequence[str] | None
) -> dict[str, Any]:
    """Return the table's prompts, groups and factors in the form of `PromptSet.to_dict`."""
    check_count(len(table.places))
    text_at = _text_column(table, text)
    group_at = _group_column(table, group, text_at)
    if factors is None:
        factors_at = _binary_columns(table, taken=(text_at, group_at))
    else:
        names = [factors] if isinstance(factors, str) else factors
        factors_at = [_named(table, name, "factors") for name in names]
    prompts = _prompts(table, text_at)
    return {
        "texts": prompts,
        "messages": None if isinstance(prompts[0], str) else prompts,
        "groups": None if group_at is None else _groups(table, group_at),
        "factors": _factors(table, factors_at),
    }


def _named(table: Table, name: str, option: str) -> int:
    if not isinstance(name, str):
        raise TypeError(f"{option}= takes column names as strings, not {name!r}.")
    found = [at for at, own in enumerate(table.names) if own == name]
    found = found or [at for at, own in enumerate(table.names) if plain(own) == plain(name)]
    if not found:
        raise Refusal(f"There is no column {name!r}. For {option}=, use {_listed(table.names)}.")
    if len(found) > 1:
        raise Refusal(f"{len(found)} columns are named {name!r}. Rename all but one.")
    return found[0]


def _usual(table: Table, tiers: Sequence[Sequence[str]]) -> list[int]:
    names = [plain(name) for name in table.names]
    matches = ([at for at, name in enumerate(names) if name in tier] for tier in tiers)
    return next(filter(None, matches), [])


def _only(table: Table, found: Sequence[int], option: str, what: str) -> int:
    if len(found) > 1:
        raise Refusal(
            f"The {what} could be in {_listed([table.names[at] for at in found])}. "
            f"Choose a column with {option}=, or rename the others."
        )
    return found[0]


def _text_column(table: Table, text: str | None) -> int:
    if text is not None:
        return _named(table, text, "text")
    found = _usual(table, _TEXT_NAMES)
    if not found and len(table.names) == 1:
        return 0
    if not found:
        raise Refusal(
            "No column is named 'prompt' or 'text'. Rename the one with the prompts, or set "
            f"text= to {_listed(table.names)}."
        )
    # A saved `PromptSet.frame` has its index, named `prompt`, beside `text`.
    numbers = [at for at in found if all(str(cell).isdigit() for cell in table.columns[at])]
    worded = [at for at in found if at not in numbers or table.names[at] != "prompt"]
    return _only(table, worded or found, "text", "prompts")


def _group_column(table: Table, group: GroupColumn, text_at: int) -> int | None:
    if group is False:
        return None
    if group is not None:
        return _named(table, group, "group")
    found = [
        at
        for at in _usual(table, _GROUP_NAMES)
        if at != text_at and not all(map(is_missing, table.columns[at]))
    ]
    return _only(table, found, "group", "groups") if found else None


def _binary_columns(table: Table, *, taken: Sequence[int | None]) -> list[int]:
    found = []
    for at, (name, cells) in enumerate(zip(table.names, table.columns, strict=True)):
        if at in taken or name.strip() in RESERVED_COLUMNS or _INDEX_NAME.fullmatch(plain(name)):
            continue
        numbers = [_number(cell) for cell in cells]
        if set(numbers) == {0, 1}:
            found.append(at)
        elif set(numbers) == {0, 1, None} and numbers.count(None) * 2 < len(numbers):
            row = numbers.index(None)
            warnings.warn(
                f"Column {name!r} is mostly 0 and 1 but has {cells[row]!r:.40} at "
                f"{table.places[row]}, so it is not read as a factor. Correct that cell, or name "
                "the factors with factors=.",
                stacklevel=4,
            )
    return found


def _cells(table: Table, at: int) -> list[tuple[str, Any]]:
    cells = list(zip(table.places, table.columns[at], strict=True))
    for place, cell in cells:
        if isinstance(cell, Unreadable):
            raise TypeError(f"Column {table.names[at]!r} at {place} {cell.reason}")
    return cells


def _prompts(table: Table, at: int) -> list[Any]:
    cells = _cells(table, at)
    chat = all(_is_conversation(cell) for _, cell in cells)
    for place, cell in cells:
        if is_missing(cell):
            raise Refusal(f"The prompt at {place} is missing. Write it or remove that entry.")
        if not chat and not isinstance(cell, str):
            raise Refusal(
                f"The prompt at {place} is {cell!r:.40}, not text. Make every prompt a string, "
                "or every prompt a list of chat messages."
            )
    return [cell for _, cell in cells]


def _is_conversation(cell: Any) -> bool:
    return isinstance(cell, (list, tuple, np.ndarray)) and any(
        isinstance(message, Mapping) for message in cell
    )


def _groups(table: Table, at: int) -> list[str]:
    groups = []
    for place, cell in _cells(table, at):
        if is_missing(cell) or not pd.api.types.is_scalar(cell):
            raise Refusal(
                f"The prompt at {place} has no label in column {table.names[at]!r}. "
                "Give every prompt one group, or pass group=False."
            )
        whole = isinstance(cell, float) and cell.is_integer()
        groups.append(str(int(cell) if whole else cell).strip())
    return groups


def _factors(table: Table, positions: Sequence[int]) -> dict[str, list[int]]:
    factors: dict[str, list[int]] = {}
    for at in positions:
        name = table.names[at].strip()
        if name in factors:
            raise Refusal(f"Two factors are named {name!r}. Rename one.")
        for place, cell in _cells(table, at):
            if _number(cell) not in (0, 1):
                raise Refusal(
                    f"Factor {name!r} is {cell!r:.40} at {place}. Write 0 or 1 (or false or true)."
                )
        factors[name] = [int(_number(cell) == 1) for cell in table.columns[at]]
    return factors


def _number(cell: Any) -> float | None:
    """Return the finite number or truth value that a cell spells, if it spells one."""
    if not isinstance(cell, (str, Real, np.bool_)):
        return None
    spelling = str(cell).strip().lower()
    try:
        number = float(_TRUTH.get(spelling, spelling))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _listed(names: Sequence[str]) -> str:
    shown = " or ".join(f"{name!r:.40}" for name in names[:12])
    return shown + (" …" if len(names) > 12 else "")
