"""`PromptSet`: prompts in a fixed order, with optional groups and factors."""

import html
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, SupportsIndex, overload

import numpy as np
import pandas as pd

from pdsf_lens.errors import Refusal

from . import _checks
from ._checks import Conversation
from ._columns import GroupColumn, choose
from ._formats import Format, read_file
from ._grid import HeaderRow
from ._records import is_dataset, table_of_frame

_PREVIEW_ROWS = 10
_PREVIEW_CHARS = 200


@dataclass(frozen=True, init=False, repr=False)
class PromptSet:
    """An immutable, ordered set of prompts.

    Args:
        texts: The prompts. Each is kept exactly as given.
        groups: One label per prompt, for measures that compare groups.
        factors: For each named factor, one level per prompt: 0 or 1.
        name: What figures and reports call the set.

    An integer index gives a text. A slice, a list of indices or a boolean mask gives a set.

    >>> prompts = PromptSet(["2 + 2 =", "3 + 4 =", "Once upon a"], ["sum", "sum", "story"])
    >>> prompts
    PromptSet(3 prompts, 2 groups)
    >>> prompts[-1]
    'Once upon a'
    >>> prompts[[2, 0]].groups
    ('story', 'sum')
    """

    texts: tuple[str, ...]
    groups: tuple[str, ...] | None
    factors: dict[str, tuple[int, ...]]
    name: str | None
    messages: tuple[Conversation, ...] | None

    def __init__(
        self,
        texts: str | Iterable[str],
        groups: Iterable[object] | None = None,
        factors: Mapping[str, Iterable[int]] | None = None,
        name: str | None = None,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string or None, not {type(name).__name__}.")
        texts = _checks.checked_texts([texts] if isinstance(texts, str) else texts)
        vars(self).update(
            texts=texts,
            groups=None if groups is None else _checks.checked_groups(groups, len(texts)),
            factors={} if factors is None else _checks.checked_factors(factors, len(texts)),
            name=name,
            messages=None,
        )

    @classmethod
    def of(cls, prompts: Prompts) -> PromptSet:
        """Return a set as it is, and make one from a string, strings or a `Dataset`.

        >>> PromptSet.of("The capital of France is").texts
        ('The capital of France is',)
        """
        if isinstance(prompts, PromptSet):
            return prompts
        if isinstance(prompts, PathLike):
            raise TypeError("prompts is a path. Open the file with PromptSet.read(path).")
        if isinstance(prompts, str) and _names_a_file(prompts):
            raise Refusal(
                f"{prompts!r} is the name of a file. Open it with PromptSet.read({prompts!r}), "
                f"or pass [{prompts!r}] if the name itself is the prompt."
            )
        if not is_dataset(prompts):
            return cls(prompts)
        try:
            return cls.from_frame(prompts)
        except Refusal as error:
            raise Refusal(f"{error} Options go to PromptSet.from_frame(dataset, ...).") from error

    @classmethod
    def read(
        cls,
        path: str | PathLike[str],
        *,
        text: str | None = None,
        group: GroupColumn = None,
        factors: Sequence[str] | None = None,
        format: Format | None = None,
        header: HeaderRow = "auto",
        delimiter: str | None = None,
        sheet: str | None = None,
    ) -> PromptSet:
        r"""Read a text, CSV, TSV, xlsx, JSON, JSON Lines or Parquet file into a set named after it.

        A file that is ambiguous, damaged or over a limit raises a `Refusal`.

        Args:
            path: The file. Text may be UTF-8, Windows-1252, or UTF-16 with a byte-order mark.
            text: The column of prompts, or several to join, as in "context+question". By default,
                one named `prompt`, `text` or the like, or else the only column of text.
            group: The column of groups, or False for none. By default `group`, `group_id` or,
                failing those, `category` or `label`.
            factors: The factor columns. By default, all that hold both 0 and 1 and nothing else.
            format: The format, when the file's ending does not give it.
            header: The header's row, from 1, or None to call the columns "1", "2" and so on.
            delimiter: The delimiter of a CSV or TSV file. By default the header shows it.
            sheet: The name of a workbook's sheet, when several hold prompts.

        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "mine.csv")
        ...     _ = path.write_text("Prompt;Group\n007;spy\nNA;code\n")
        ...     PromptSet.read(path).texts
        ('007', 'NA')
        """
        file = Path(path).expanduser()
        try:
            found = read_file(file, format, text, header, delimiter, sheet)
            if isinstance(found, pd.DataFrame):
                found = choose(found, text=text, group=group, factors=factors) | {"name": file.stem}
            elif (text, group, factors) != (None, None, None):
                raise Refusal("This is a saved set, with no columns. Pass only its path.")
            return cls.from_dict(found)
        except (ValueError, TypeError) as error:
            raise Refusal(f"{file}: {error}") from error

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame | Iterable[Any],
        *,
        text: str | None = None,
        group: GroupColumn = None,
        factors: Sequence[str] | None = None,
        name: str | None = None,
    ) -> PromptSet:
        """Make a prompt of each row of a DataFrame or `Dataset`, choosing columns as `read` does.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"opener": ["Hi", "Dear Sir"], "formal": [0, 1]})
        >>> PromptSet.from_frame(frame, text="opener").factors
        {'formal': (0, 1)}
        """
        fields = choose(table_of_frame(frame), text=text, group=group, factors=factors)
        return cls.from_dict(fields | {"name": name})

    @classmethod
    def from_messages(
        cls,
        conversations: Iterable[Iterable[Mapping[str, Any]]],
        groups: Iterable[object] | None = None,
        *,
        factors: Mapping[str, Iterable[int]] | None = None,
        name: str | None = None,
    ) -> PromptSet:
        r"""Make one prompt of each conversation, a list of `{"role", "content"}` dicts.

        The model's chat template is applied to `.messages`; `.texts` is only for reading.

        >>> chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        >>> PromptSet.from_messages([chat]).texts
        ('system: Be brief.\nuser: Hi',)
        """
        messages = _checks.checked_conversations(conversations)
        texts = ["\n".join(f"{m['role']}: {m['content']}" for m in chat) for chat in messages]
        prompts = cls(texts, groups, factors, name)
        vars(prompts).update(messages=messages)
        return prompts

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> PromptSet:
        """Rebuild the set that `to_dict` described.

        >>> PromptSet.from_dict({"texts": ["a", "b"], "groups": ["x", "y"]})
        PromptSet(2 prompts, 2 groups)
        """
        if not isinstance(data, Mapping) or "texts" not in data:
            raise Refusal("The data has no 'texts'. Pass the result of PromptSet.to_dict().")
        groups, factors, name = data.get("groups"), data.get("factors"), data.get("name")
        if data.get("messages") is not None:
            return cls.from_messages(data["messages"], groups, factors=factors, name=name)
        return cls(data["texts"], groups, factors, name)

    def to_dict(self) -> dict[str, Any]:
        """Describe the whole set in lists, dicts and strings that JSON can hold.

        >>> PromptSet(["a"]).to_dict()
        {'texts': ['a'], 'groups': None, 'factors': {}, 'name': None, 'messages': None}
        """
        messages = self.messages and [[dict(m) for m in chat] for chat in self.messages]
        return {
            "texts": list(self.texts),
            "groups": None if self.groups is None else list(self.groups),
            "factors": {factor: list(levels) for factor, levels in self.factors.items()},
            "name": self.name,
            "messages": messages,
        }

    def without_last_reply(self) -> PromptSet:
        """Return the set without the assistant's words at the end of each conversation.

        The model is then measured where it is about to reply. Other conversations stay as they are.

        >>> chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        >>> finished = PromptSet.from_messages([chat])
        >>> finished
        PromptSet(1 conversation, 1 ending in the assistant's words)
        >>> finished.without_last_reply().texts
        ('user: Hi',)
        """
        if self.messages is None:
            raise Refusal("These prompts are plain texts, with no reply to drop. Use them as is.")
        chats = [list(chat) for chat in self.messages]
        for index, chat in enumerate(chats):
            while chat and chat[-1]["role"] == "assistant":
                chat.pop()
            if not chat:
                raise Refusal(f"Conversation {index} is only a reply. Add a question or remove it.")
        return self.from_messages(chats, self.groups, factors=self.factors, name=self.name)

    @property
    def frame(self) -> pd.DataFrame:
        """A new table indexed by `prompt`, with `text`, any `group` and a column per factor.

        >>> list(PromptSet(["a", "b"], ["x", "y"], {"formal": [0, 1]}).frame.columns)
        ['text', 'group', 'formal']
        """
        groups = {} if self.groups is None else {"group": self.groups}
        return pd.DataFrame({"text": self.texts, **groups, **self.factors}).rename_axis("prompt")

    def __len__(self) -> int:
        return len(self.texts)

    def __iter__(self) -> Iterator[str]:
        return iter(self.texts)

    def __hash__(self) -> int:
        return hash((self.texts, self.groups, self.name))

    @overload
    def __getitem__(self, key: int | np.integer[Any]) -> str: ...

    @overload
    def __getitem__(self, key: slice | Iterable[int]) -> PromptSet: ...

    def __getitem__(self, key: Any) -> str | PromptSet:
        if isinstance(key, slice):
            return self._take(range(len(self))[key])
        if isinstance(key, SupportsIndex) and getattr(key, "ndim", 0) == 0:
            return self.texts[self._position(key)]
        indices = key.tolist() if hasattr(key, "tolist") else key
        indices = _checks.ordered(indices, "An index", "an integer, a slice or a list of integers")
        if not indices or not all(isinstance(index, (bool, np.bool_)) for index in indices):
            return self._take([self._position(index) for index in indices])
        if len(indices) != len(self):
            raise IndexError(f"The mask has {len(indices)} values for {len(self)} prompts.")
        return self._take([position for position, keep in enumerate(indices) if keep])

    def __repr__(self) -> str:
        facts = [] if self.name is None else [repr(self.name)]
        facts.append(_counted(len(self), "prompt" if self.messages is None else "conversation"))
        if replies := self._replies():
            facts.append(f"{replies:,} ending in the assistant's words")
        if self.groups is not None:
            facts.append(_counted(len(set(self.groups)), "group"))
        if self.factors:
            facts.append(f"factors: {', '.join(self.factors)}")
        return f"PromptSet({', '.join(facts)})"

    def _repr_html_(self) -> str:
        preview = self[:_PREVIEW_ROWS].frame
        preview["text"] = [_shortened(text) for text in preview["text"]]
        hidden = len(self) - len(preview)
        more = f"<p>and {hidden:,} more in <code>.frame</code></p>" if hidden else ""
        if self._replies():
            more += (
                "<p>A conversation that ends in the assistant's words is measured at their last "
                "token. To measure before the reply, use <code>.without_last_reply()</code>.</p>"
            )
        return f"<div><p><b>{html.escape(repr(self))}</b></p>{preview.to_html()}{more}</div>"

    def _replies(self) -> int:
        return sum(chat[-1]["role"] == "assistant" for chat in self.messages or ())

    def _position(self, index: SupportsIndex) -> int:
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"There is no prompt {position}. Use 0 to {len(self) - 1}.")
        return position

    def _take(self, positions: Sequence[int]) -> PromptSet:
        groups = None if self.groups is None else [self.groups[i] for i in positions]
        factors = {name: [levels[i] for i in positions] for name, levels in self.factors.items()}
        if self.messages is None:
            return type(self)([self.texts[i] for i in positions], groups, factors, self.name)
        messages = [self.messages[i] for i in positions]
        return self.from_messages(messages, groups, factors=factors, name=self.name)


type Prompts = PromptSet | str | Iterable[str]
"""What works wherever a set does: a `PromptSet`, a string, strings or a Hugging Face `Dataset`."""


def _names_a_file(text: str) -> bool:
    return os.path.isfile(os.path.expanduser(text) if text.startswith("~/") else text)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _shortened(text: str) -> str:
    return text if len(text) <= _PREVIEW_CHARS else text[:_PREVIEW_CHARS] + "…"
