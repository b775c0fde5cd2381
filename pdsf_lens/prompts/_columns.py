"""Choosing the prompts, groups and factors of a table, whatever it was read from.

A table is a DataFrame whose index says how a message refers to each row, such as "row 3".
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Literal

import pandas as pd

from pdsf_lens.errors import Refusal, warn

from ._checks import RESERVED_COLUMNS, check_count, is_conversation, is_filled, is_list_of

GroupColumn = str | Literal[False] | None

# Column names that are recognised unasked. A later tier counts only when the earlier are absent.
TEXT_NAMES = (
    ("prompt", "prompts", "text", "texts", "prompt_text", "messages"),
    ("question", "sentence", "instruction", "input"),
    ("conversation", "conversations", "turns", "statement", "query"),
)
GROUP_NAMES = ("group", "groups", "group_id", "category", "label")
SYSTEM_NAMES = ("system", "system_prompt", "system_message")
# Columns that hold a part of the prompt, so that leaving one out deserves a warning.
PART_NAMES = (
    *SYSTEM_NAMES,
    *("instruction", "input", "context", "passage", "choices", "options", "history", "tools"),
)
# Row numbers and ids, which are neither prompts nor factors.
ID_NAME = re.compile(r"|prompt|idx|index(_level_\d+)?|(.*_)?id|unnamed_\d+")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?")


class Unreadable(str):
    """Why a cell's text cannot be known. It is an error only in a column that is used."""


def choose(
    table: pd.DataFrame, *, text: str | None, group: GroupColumn, factors: Sequence[str] | None
) -> dict[str, Any]:
    """Return the table's prompts, groups and factors in the form of `PromptSet.to_dict`."""
    check_count(len(table))
    columns = [column for _, column in table.items()]
    labels = _group_column(columns, group)
    parts = _text_columns(columns, text, labels)
    others = _without(columns, parts)
    prompts = _with_other_parts(_prompts(parts), parts, _without(others, [labels]))
    if labels is not None and _name(labels) != "label":  # a 0/1 `label` is a factor as well
        others = _without(others, [labels])
    if factors is None:
        levels = [column for column in others if _is_factor(column)]
    else:
        names = [factors] if isinstance(factors, str) else factors
        levels = [_named(columns, name, "factors") for name in names]
    return {
        "texts": prompts,
        "messages": None if isinstance(prompts[0], str) else prompts,
        "groups": None if labels is None else _groups(labels),
        "factors": _factors(levels),
    }


def plain(name: str) -> str:
    """Return a column name without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def is_text_name(name: str, text: str | None) -> bool:
    """Whether `name` is a requested prompt column or, with none requested, a usual one."""
    wanted = sum(TEXT_NAMES, ()) if text is None else map(plain, (text, *text.split("+")))
    return plain(name) in filter(None, wanted)


def number(cell: Any) -> float | None:
    """Return the number or truth value that a cell spells, if it spells one."""
    spelling = str(cell).strip().lower()
    return float(spelling) if _NUMBER.fullmatch(spelling) else {"false": 0, "true": 1}.get(spelling)


def _name(column: pd.Series) -> str:
    return plain(column.name)


def _without(columns: list[pd.Series], taken: list[pd.Series]) -> list[pd.Series]:
    return [column for column in columns if all(column is not other for other in taken)]


def _called(columns: list[pd.Series], *tiers: Sequence[str]) -> list[pd.Series]:
    """Return the columns of the first tier of names that has any."""
    return next(filter(None, ([c for c in columns if _name(c) in tier] for tier in tiers)), [])


def _named(columns: list[pd.Series], name: str, option: str) -> pd.Series:
    if not isinstance(name, str):
        raise TypeError(f"{option}= takes column names as strings, not {name!r}.")
    found = [column for column in columns if column.name == name] or _called(columns, [plain(name)])
    if not found:
        raise Refusal(f"There is no column {name!r} for {option}=, only {_listed(columns)}.")
    if len(found) > 1:
        raise Refusal(f"{len(found)} columns are named {name!r}. Rename all but one.")
    return found[0]


def _text_columns(
    columns: list[pd.Series], text: str | None, labels: pd.Series | None
) -> list[pd.Series]:
    """Return the columns that are joined, in order, to make a prompt."""
    if text is not None:
        several = isinstance(text, str) and not _called(columns, [plain(text)])
        return [_named(columns, name, "text") for name in (text.split("+") if several else [text])]
    worded = [c for c in _without(columns, [labels]) if None in map(number, filter(is_filled, c))]
    if found := _called(columns, *TEXT_NAMES):
        # A saved `PromptSet.frame` has its index, named `prompt`, beside `text`.
        found = _called(worded, list(map(_name, found))) or found
    else:
        found = _without(worded, _called(worded, GROUP_NAMES + SYSTEM_NAMES))
        found = [column for column in found if not ID_NAME.fullmatch(_name(column))]
    if sorted(map(_name, found)) in (["instruction"], ["input", "instruction"]):
        inputs = [c for c in _called(columns, ["input", "context"]) if not _is_binary(c)]
        return _called(found, ["instruction"]) + inputs
    if len(found) == 1 or len(columns) == 1:
        return found or columns
    cause = f"The prompts could be in {_listed(found)}" if found else "No column holds prompts"
    raise Refusal(f"{cause}. Call one column 'prompt'{_text_options(found)}.")


def _text_options(columns: list[pd.Series]) -> str:
    """Offer `text=` for the columns that it can read."""
    names = [column.name for column in columns]
    usable = [c for c in columns if names.count(c.name) == 1 and all(map(_is_prompt, c))]
    texts = [column.name for column in usable if isinstance(column.iloc[0], str)]
    join = f". To join columns, write text='{texts[0]}+{texts[1]}'" if len(texts) > 1 else ""
    return f", or set text= to {_listed(usable)}{join}" if usable else ""


def _prompts(parts: list[pd.Series]) -> list[Any]:
    """Return a text for each row, or a conversation for each row."""
    rows = zip(*map(_checked, parts), strict=True)
    prompts = [_joined(cells) if len(cells) > 1 else cells[0] for cells in rows]
    if _name(parts[0]) == "turns":
        prompts = [turns[0] if is_list_of(turns, str) else turns for turns in prompts]
    column = pd.Series(prompts, parts[0].index, dtype=object)
    _checked(column, is_filled, "The prompt at {place} is missing. Write it or remove that entry.")
    chat = all(is_list_of(prompt, dict) for prompt in prompts)
    return _checked(
        column,
        lambda prompt: chat or isinstance(prompt, str),
        "The prompt at {place} is {cell!r:.40}, not text. Make every prompt a string, "
        "or every prompt a list of chat messages.",
    )


def _joined(cells: Sequence[Any]) -> Any:
    """Put a blank line between the filled cells. A list or a record is returned, to be refused."""
    filled = list(filter(is_filled, cells))
    nested = (cell for cell in filled if not pd.api.types.is_scalar(cell))
    return next(nested, "\n\n".join(map(str, filled)))


def _with_other_parts(
    prompts: list[Any], parts: list[pd.Series], others: list[pd.Series]
) -> list[Any]:
    """Put each system prompt first, and warn of any other part that the prompts lack."""
    left_out, chat = [], not isinstance(prompts[0], str)
    for column in _called(others, PART_NAMES):
        pairs = [pair for pair in zip(column, prompts, strict=True) if is_filled(pair[0])]
        if _is_binary(column) or all(str(cell) in prompt for cell, prompt in pairs):
            continue
        # Beside plain prompts, a `system` such as "gpt-4" names a system.
        names = not chat and all(re.fullmatch(r"[!-~]+", str(cell)) for cell, _ in pairs)
        if _name(column) in SYSTEM_NAMES and not names:
            prompts = list(map(_with_system, _checked(column), prompts, strict=True))
        else:
            left_out.append(column)
    if left_out:
        joins = not chat and all(isinstance(c, str) for c in filter(is_filled, chain(*left_out)))
        joined = "+".join(column.name for column in parts + left_out)
        remedy = f"pass text={joined!r}" if joins else "write it into them"
        warn(f"The prompts do not include {_listed(left_out)}. If it belongs there, {remedy}.")
    return prompts


def _with_system(system: Any, prompt: Any) -> list[Any]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    first = {"role": "system", "content": system}
    return messages if not is_filled(system) or messages[0] == first else [first, *messages]


def _group_column(columns: list[pd.Series], group: GroupColumn) -> pd.Series | None:
    if group is not None:
        return None if group is False else _named(columns, group, "group")
    found = _called(columns, GROUP_NAMES[:3], ["category"])
    found = [column for column in found if any(map(is_filled, column))]
    # A `label` with gaps, lists or fractions is a score or an annotation.
    found = found or [
        column
        for column in _called(columns, ["label"])
        if all(_is_label(cell) and not (number(cell) or 0) % 1 for cell in column)
    ]
    if len(found) > 1:
        alike = len({column.name for column in found}) < len(found)
        remedy = "Rename all but one" if alike else "Choose a column with group="
        raise Refusal(f"The groups could be in {_listed(found)}. {remedy}.")
    return found[0] if found else None


def _groups(column: pd.Series) -> list[str]:
    """Return the labels. Those that differ only in case take the first spelling."""
    cells = _checked(
        column,
        _is_label,
        "The prompt at {place} has no label in column {name!r}. "
        "Give every prompt one group, or pass group=False.",
    )
    labels = [re.sub(r"^(-?\d+)\.0$", r"\1", str(cell).strip()) for cell in cells]
    labels = [unicodedata.normalize("NFC", label) for label in labels]
    spellings = {label.casefold(): label for label in reversed(labels)}
    return [spellings[label.casefold()] for label in labels]


def _is_factor(column: pd.Series) -> bool:
    if column.name.strip() in RESERVED_COLUMNS or ID_NAME.fullmatch(_name(column)):
        return False
    numbers = [number(cell) for cell in column]
    if set(numbers) == {0, 1, None} and numbers.count(None) * 2 < len(numbers):
        row = numbers.index(None)
        warn(
            f"Column {column.name!r} is mostly 0 and 1 but has {column.iloc[row]!r:.40} at "
            f"{column.index[row]}, so it is not read as a factor. Correct that cell, or name "
            "the other factors with factors=."
        )
    return set(numbers) == {0, 1}


def _factors(columns: list[pd.Series]) -> dict[str, list[int]]:
    if len({column.name.strip() for column in columns}) < len(columns):
        raise Refusal(f"Two of the factors {_listed(columns)} have one name. Rename one.")
    problem = "Factor {name!r} is {cell!r:.40} at {place}. Write 0 or 1 (or false or true)."
    levels = {c.name.strip(): _checked(c, lambda x: number(x) in (0, 1), problem) for c in columns}
    return {name: [int(number(cell) == 1) for cell in cells] for name, cells in levels.items()}


def _checked(
    column: pd.Series, fits: Callable[[Any], bool] = lambda cell: True, problem: str = ""
) -> list[Any]:
    """Return a column's cells, or refuse the first that is unreadable or does not fit."""
    for place, cell in column.items():
        if isinstance(cell, Unreadable):
            raise Refusal(f"Column {column.name!r} at {place} {cell}")
        if not fits(cell):
            raise Refusal(problem.format(name=column.name, place=place, cell=cell))
    return list(column)


def _is_binary(column: pd.Series) -> bool:
    return all(number(cell) in (0, 1) for cell in column)


def _is_prompt(cell: Any) -> bool:
    return is_conversation(cell) or (type(cell) is str and is_filled(cell))


def _is_label(cell: Any) -> bool:
    return pd.api.types.is_scalar(cell) and is_filled(cell)


def _listed(columns: Sequence[pd.Series]) -> str:
    shown = " or ".join(f"{column.name!r:.40}" for column in columns[:12])
    return shown + (" …" if len(columns) > 12 else "")
