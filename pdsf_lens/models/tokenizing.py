"""Between text and tokens: chat templates, BOS, padding and stop tokens."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from pdsf_lens.errors import Refusal
from pdsf_lens.models.adapter import Model
from pdsf_lens.models.chat import STAND_IN, Template, pinned
from pdsf_lens.models.token_text import decode_text
from pdsf_lens.prompts import PromptSet

Ids = tuple[int, ...]
Chat = bool | Literal["auto"] | Mapping[str, Any]


@dataclass(frozen=True)
class Encoding:
    """How prompts become tokens. A lens keeps the one that it was fitted with."""

    chat: bool
    prepend_bos: bool
    chat_options: Mapping[str, Any] = field(default_factory=dict)
    system: str | None = None

    @classmethod
    def choose(
        cls, model: Model, chat: Chat, prepend_bos: bool | None, system: str | None = None
    ) -> Encoding:
        """The template if there is one. BOS as the model's default, but off under a template."""
        if not (isinstance(chat, Mapping) or chat in ("auto", True, False)):
            raise Refusal(f'chat must be "auto", True, False or a dict of options; got {chat!r}.')
        if not isinstance(system, str | None):
            raise Refusal(f"system must be a text; got {system!r}.")
        has_template = bool(model.tokenizer.chat_template)
        use_template = has_template if chat == "auto" else isinstance(chat, Mapping) or bool(chat)
        if use_template and not has_template:
            raise Refusal(f"{model.name} has no chat template. Pass chat=False.")
        if system is not None and not use_template:
            raise Refusal(
                f"A system prompt needs a chat template, and none is in use for {model.name}. Put "
                "that text in the prompts instead."
            )
        options = pinned(model, chat if isinstance(chat, Mapping) else {}) if use_template else {}
        has_bos = model.tokenizer.bos_token_id is not None
        if prepend_bos and not has_bos:
            raise Refusal(
                f"The tokenizer of {model.name} has no BOS token. Pass prepend_bos=False."
            )
        if prepend_bos is None:
            prepend_bos = has_bos and not use_template and bool(model.cfg.default_prepend_bos)
        return cls(use_template, prepend_bos, options, system)

    @classmethod
    def noted_in(cls, model: Model, source: Mapping[str, Any]) -> Encoding:
        """The encoding that some residuals were captured with."""
        plain = cls.choose(model, source.get("chat", False), source.get("prepend_bos"))
        return plain.with_options_of(source)

    def with_options_of(self, source: Mapping[str, Any]) -> Encoding:
        """This encoding with any template options and system prompt that `source` notes."""
        return replace(self, **{k: source[k] for k in ("chat_options", "system") if k in source})

    @classmethod
    def possible(cls, model: Model, prompts: PromptSet) -> list[Encoding]:
        """Every way in which the user may have tokenized these prompts."""
        chats = [False] * (not prompts.messages) + [True] * bool(model.tokenizer.chat_template)
        boses = [False] + [True] * (model.tokenizer.bos_token_id is not None)
        return [cls.choose(model, chat, bos) for chat in chats for bos in boses]

    def rendered(self, model: Model, prompts: PromptSet) -> list[str]:
        """Each prompt's text as the model reads it."""
        template = Template(model, self.chat_options, self.system)
        if self.chat and prompts.messages:
            return list(map(template.of_messages, prompts.messages))
        if prompts.messages:
            raise Refusal(
                f"These prompts are chat messages, but no chat template is in use for "
                f"{model.name}. Use an instruction-tuned model with chat='auto', or plain texts."
            )
        return list(map(template.of_text, prompts) if self.chat else prompts)

    def opening(self, model: Model, prompts: PromptSet, ids: Sequence[Ids]) -> list[int]:
        """How many tokens of each prompt are the template's, before the user's first word."""
        if not self.chat:
            return [0] * len(ids)
        chats: Any = prompts.messages or [[]] * len(ids)
        others = PromptSet.from_messages(
            [*takewhile(lambda turn: turn["role"] == "system", chat), STAND_IN] for chat in chats
        )
        return list(map(shared_opening, zip(ids, self.encode(model, others), strict=True)))

    def continuing(self, model: Model, prompts: PromptSet, texts: Sequence[str]) -> list[Ids]:
        """Each text's tokens after its prompt, or alone if one would straddle the join."""
        before = self.rendered(model, prompts)
        own = _ids(model, before)
        joined = _ids(model, list(map(operator.add, before, texts, strict=True)))
        return [
            tuple(both[len(first) :] if both[: len(first)] == first else _ids(model, [text])[0])
            for first, both, text in zip(own, joined, texts, strict=True)
        ]

    def encode(
        self, model: Model, prompts: PromptSet, new_tokens: Any = 1, noun: str = "Prompt"
    ) -> list[Ids]:
        """Each prompt's ids. One that leaves no room for its `new_tokens` is refused, never cut."""
        encoded = _ids(model, self.rendered(model, prompts))
        bos, context = model.tokenizer.bos_token_id, model.context
        needs = np.broadcast_to(new_tokens, len(encoded))
        for index, (ids, new_tokens) in enumerate(zip(encoded, needs, strict=True)):
            if self.prepend_bos and ids[:1] != [bos]:
                ids.insert(0, bos)
            if not ids:
                raise Refusal(f"{noun} {index} gives no tokens. Remove it.")
            if context < len(ids) + new_tokens - 1:
                more = f" and {new_tokens} are to be generated" if new_tokens > 1 else ""
                raise Refusal(
                    f"{noun} {index} has {len(ids)} tokens{more}, but the context of {model.name} "
                    f"holds {context}. Shorten it{', or lower max_new_tokens' if more else ''}."
                )
            if (room := model.room(len(ids))) < new_tokens:
                raise Refusal(
                    f"{noun} {index} would grow past {model.rope_switch} tokens, where "
                    f"{model.name} changes its rotary embedding and its cached keys go stale. "
                    f"Lower max_new_tokens to {room}, or use a longer prompt."
                )
        return [tuple(ids) for ids in encoded]


def _ids(model: Model, texts: list[str]) -> list[list[int]]:
    return model.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def shared_opening(rows: Iterable[Ids]) -> int:
    """How many tokens all the rows begin with."""
    columns = zip(*rows, strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


def pad(model: Model, ids: Sequence[Ids]) -> tuple[Int[Tensor, "row pos"], Bool[Tensor, "row pos"]]:
    """Pad on the left. The mask comes from the lengths, as padding often shares an id with BOS."""
    width = max(map(len, ids))
    filler = (model.tokenizer.pad_token_id or 0,)
    tokens = torch.tensor([filler * (width - len(row)) + row for row in ids], device=model.device)
    starts = torch.tensor([width - len(row) for row in ids], device=model.device)
    return tokens, torch.arange(width, device=model.device) >= starts[:, None]


def _end_of_turn(tokenizer: Any) -> int | None:
    """The special token that the chat template puts right after a reply, if it has one."""
    if not tokenizer.chat_template:
        return None
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
    closing = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("Goodbye")[2]
    first = tokenizer(closing.strip(), add_special_tokens=False)["input_ids"][:1]
    added = tokenizer.added_tokens_decoder
    return first[0] if first and first[0] in added and added[first[0]].special else None


def stop_tokens(model: Model) -> list[int]:
    """Every token that ends a generation: the tokenizer's, the template's and the configs'."""
    named = [model.tokenizer.eos_token_id, _end_of_turn(model.tokenizer)]
    listed = [np.ravel(ids) for ids in [*named, *model.listed_stop_tokens()] if ids is not None]
    return sorted({int(token) for ids in listed for token in ids})


def token_ids(model: Model, tokens: Any) -> Int[Tensor, "..."]:
    """Ids from ids, or from strings that are one token each."""
    if isinstance(tokens, str):
        ids = model.tokenizer(tokens, add_special_tokens=False)["input_ids"]
        if len(ids) != 1:
            pieces = [decode_text(model, [token]) for token in ids]
            raise Refusal(f"{tokens!r} is {len(ids)} tokens, {pieces}. Give exactly one.")
        return torch.tensor(ids[0])
    if isinstance(tokens, Sequence) and any(isinstance(token, str) for token in tokens):
        return torch.stack([token_ids(model, token) for token in tokens])
    ids, size = torch.as_tensor(tokens), model.cfg.d_vocab
    if ids.is_floating_point() or ((ids < 0) | (ids >= size)).any():
        raise Refusal(f"Token ids are whole numbers from 0 to {size - 1}; got {tokens!r}.")
    return ids.long()
