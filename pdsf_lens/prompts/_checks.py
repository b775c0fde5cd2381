"""The rules that every prompt set obeys, and the limits on its size."""

from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pdsf_lens.errors import Refusal

# The sets of Guda (2026) hold at most 224 prompts, and a large study about 10,000.
MAX_PROMPTS = 100_000
# About 250,000 tokens, which is beyond the context that a residual stream is studied at.
MAX_PROMPT_CHARS = 1_000_000
# Room for the most prompts at 2,000 bytes each. It also bounds a workbook's unpacked size.
MAX_FILE_BYTES = 200_000_000
# Room for the most prompts in a table of 100 columns.
MAX_CELLS = 10_000_000

Message = dict[str, str]
Conversation = tuple[Message, ...]

# The columns of `PromptSet.frame` that a factor must not shadow.
RESERVED_COLUMNS = ("text", "group")
# What ShareGPT's files call the keys of a message, and the roles.
_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant"}


def ordered(values: Any, what: str, expected: str) -> tuple[Any, ...]:
    """Return the items of a sequence, refusing things whose iteration would mislead."""
    if isinstance(values, pd.DataFrame):
        raise TypeError(f"{what} is a DataFrame. Pass one column, or use PromptSet.from_frame.")
    if (
        isinstance(values, (str, bytes, Mapping, AbstractSet))
        or not isinstance(values, Iterable)
        or getattr(values, "ndim", 1) == 0
    ):
        raise TypeError(f"{what} must be {expected}, not {type(values).__name__}.")
    if len(items := tuple(islice(values, MAX_PROMPTS + 1))) > MAX_PROMPTS:  # it may be endless
        check_count(len(items))
    return items


def check_count(count: int) -> None:
    """Refuse a set with no prompts, or with more than the limit."""
    if count == 0:
        raise Refusal("There are no prompts. A prompt set needs at least one.")
    if count > MAX_PROMPTS:
        raise Refusal(
            f"There are more prompts than the limit of {MAX_PROMPTS:,}. "
            "Take a sample, or split them into several sets."
        )


def check_size(size: int, what: str) -> None:
    """Refuse a file that is larger than the limit."""
    if size > MAX_FILE_BYTES:
        raise Refusal(
            f"{what} is larger than the limit of {MAX_FILE_BYTES // 10**6} MB. "
            "Keep only the prompts, or split the file."
        )


def check_table(rows: int, cells: int) -> None:
    """Refuse a table that has more rows or more cells than the limits."""
    check_count(max(rows, 1))
    if cells > MAX_CELLS:
        raise Refusal(
            f"The table has more cells than the limit of {MAX_CELLS:,}. "
            "Remove the rows and columns that you do not need."
        )


def checked_texts(values: Any) -> tuple[str, ...]:
    """Return the prompts as plain strings."""
    texts = ordered(values, "prompts", "a string or a list of strings")
    check_count(len(texts))
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            remedy = "Convert it or remove it"
            if isinstance(text, (Mapping, list, tuple)):
                remedy = "Use PromptSet.from_messages for chat, or from_frame for a table"
            raise TypeError(
                f"Prompt {index} is {type(text).__name__} ({text!r:.40}), not a string. {remedy}."
            )
        if not text.strip():
            raise Refusal(f"Prompt {index} is empty or only whitespace. Write it or remove it.")
        if len(text) > MAX_PROMPT_CHARS:
            raise Refusal(
                f"Prompt {index} has {len(text):,} characters, over the limit of "
                f"{MAX_PROMPT_CHARS:,}. Shorten it or split it."
            )
    return tuple(str(text) for text in texts)


def checked_groups(values: Any, count: int) -> tuple[str, ...]:
    """Return one group label per prompt, as strings."""
    groups = _one_per_prompt(values, count, "groups")
    for index, group in enumerate(groups):
        if not pd.api.types.is_scalar(group):
            raise TypeError(
                f"The group of prompt {index} is {type(group).__name__}. Use a string or a number."
            )
        if not is_filled(group):
            raise Refusal(
                f"Prompt {index} has no group. Give every prompt a group, or give no groups."
            )
    return tuple(str(group) for group in groups)


def checked_factors(factors: Any, count: int) -> dict[str, tuple[int, ...]]:
    """Return each factor's 0/1 level per prompt."""
    if not isinstance(factors, (Mapping, pd.DataFrame)):
        raise TypeError(
            f"factors must be a dict such as {{'formal': [0, 1]}}, not {type(factors).__name__}."
        )
    checked = {}
    for name, values in factors.items():
        if not isinstance(name, str) or not name.strip() or name in RESERVED_COLUMNS:
            raise Refusal(f"{name!r} cannot name a factor. Use any string but 'text' and 'group'.")
        levels = _one_per_prompt(values, count, f"factor {name!r}")
        for index, level in enumerate(levels):
            if not isinstance(level, (Real, np.bool_)) or level not in (0, 1):
                raise Refusal(
                    f"Factor {name!r} is {level!r} for prompt {index}, but a level is 0 or 1. "
                    "Recode it, or use groups for labels with more values."
                )
        checked[name] = tuple(int(level) for level in levels)
    return checked


def checked_conversations(values: Any) -> tuple[Conversation, ...]:
    """Return a private copy of each conversation, as a tuple of plain dicts."""
    conversations = ordered(values, "conversations", "a list of conversations")
    check_count(len(conversations))
    return tuple(_conversation(messages, index) for index, messages in enumerate(conversations))


def is_filled(value: Any) -> bool:
    """Whether a value is other than None, NaN, blank text or an empty list."""
    if isinstance(value, (str, list, np.ndarray)):
        return len(value.strip() if isinstance(value, str) else value) > 0
    return not (pd.api.types.is_scalar(value) and pd.isna(value))


def is_conversation(value: Any) -> bool:
    """Whether a value is a list of messages, in OpenAI's form or ShareGPT's."""
    keys = value[0].keys() if is_list_of(value, dict) else set()
    return {"role", "content"} <= keys or _KEYS.keys() <= keys


def is_list_of(value: Any, kind: type) -> bool:
    """Whether a value is a list, or the array that pandas makes of one, that starts with a kind."""
    listed = isinstance(value, (list, tuple, np.ndarray)) and len(value) > 0
    return listed and isinstance(value[0], kind)


def _one_per_prompt(values: Any, count: int, what: str) -> tuple[Any, ...]:
    items = ordered(values, what, "a list with one value per prompt")
    if len(items) != count:
        raise Refusal(
            f"The length of {what} is {len(items)}, but there are {count} prompts. "
            "Give one value per prompt."
        )
    return items


def _conversation(values: Any, index: int) -> Conversation:
    expected = "a list of messages (wrap a single conversation in another list)"
    messages = tuple(
        _message(message, f"Message {position} of conversation {index}")
        for position, message in enumerate(ordered(values, f"Conversation {index}", expected))
    )
    if not any(message["content"].strip() for message in messages):
        raise Refusal(f"Conversation {index} is empty. Write it or remove it.")
    return messages


def _message(given: Any, where: str) -> Message:
    """Return a message in OpenAI's or ShareGPT's form as its role, its text and other strings."""
    message = dict(given) if isinstance(given, Mapping) else {}
    if "role" not in message:
        message = {_KEYS.get(key, key): value for key, value in message.items()}
        message["role"] = _ROLES.get(str(message.get("role")), message.get("role"))
    if any(is_filled(message.get(key)) for key in ("tool_calls", "function_call", "audio")):
        raise Refusal(f"{where} holds a tool call or audio. Write it as text, or remove it.")
    if is_list_of(message.get("content"), object):
        message["content"] = "".join(_text_of_part(part, where) for part in message["content"])
    message = {str(key): str(value) for key, value in message.items() if isinstance(value, str)}
    if "content" not in message or not message.get("role", "").strip():
        raise Refusal(
            f"{where} is {given!r:.60}. "
            "Write it as {'role': 'user', 'content': '...'}, with strings for values."
        )
    return message


def _text_of_part(part: Any, where: str) -> str:
    if not isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str):
        raise Refusal(f"{where} has a part that is not text, {part!r:.60}. Remove that part.")
    return text
