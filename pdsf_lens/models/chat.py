"""Applying a chat template: once, with the user's options, and on a fixed date."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from pdsf_lens.errors import Refusal, warn
from pdsf_lens.models.adapter import Model

Messages = Sequence[Mapping[str, str]]
# Takes the place of the user's words, to show what a template puts around them.
STAND_IN = {"role": "user", "content": "¶"}
# How a template asks for the date, and our option that answers it.
CLOCK, TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""), "today"


def _source(model: Model, options: Mapping[str, Any]) -> str:
    return model.tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))


def pinned(model: Model, options: Mapping[str, Any]) -> dict[str, Any]:
    """The template's options, with today's date if it asks for one and they give none."""
    source = _source(model, options)
    known = {TODAY, *inspect.signature(model.tokenizer.apply_chat_template).parameters}
    if unknown := [name for name in options if name not in known and name not in source]:
        warn(f"The chat template of {model.name} has no option {unknown[0]!r}, and ignores it.")
    try:
        today = date.fromisoformat(str(options.get(TODAY, date.today())))
    except ValueError:
        raise Refusal(f'today is a date such as "2026-07-26"; got {options[TODAY]!r}.') from None
    others = {name: value for name, value in options.items() if name != TODAY}
    return others | {TODAY: today.isoformat()} if CLOCK.search(source) else others


@dataclass(frozen=True)
class Template:
    """A model's chat template, with its options and a system prompt for prompts that have none."""

    model: Model
    options: Mapping[str, Any]
    system: str | None = None

    def of_text(self, text: str) -> str:
        """A text as the user's message, unless it already holds the template."""
        bos, head, turn = self._marks
        text = text.removeprefix(bos)
        if turn.search(text):
            if self.system is not None and self.system.strip() not in text:
                warn("A text that already holds the chat template gets no system prompt.")
            return head + text
        return self.of_messages([{"role": "user", "content": text}])

    def of_messages(self, messages: Messages) -> str:
        """A conversation up to where the assistant goes on: in its last message, or a new one."""
        if self.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        instruction = messages[0]["content"].strip() if messages[0]["role"] == "system" else ""
        remedy = "If it has no system role, put that text in the user's message instead. "
        try:
            text = self.apply(messages, ongoing=messages[-1]["role"] == "assistant")
        except (TemplateError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise Refusal(
                f"The chat template of {self.model.name} refuses a conversation of {roles}. "
                f"{remedy * bool(instruction)}It says: {error}"
            ) from error
        if instruction and instruction.split()[0] not in text:
            raise Refusal(
                f"The chat template of {self.model.name} drops the system prompt. {remedy}"
            )
        return text

    def apply(self, messages: Messages, *, ongoing: bool = False) -> str:
        """What Transformers makes of these messages."""
        options = {"add_generation_prompt": not ongoing, **self.options, "tokenize": False}
        if ongoing:
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        if today := options.pop(TODAY, None):
            spell, source = date.fromisoformat(today).strftime, _source(self.model, options)
            options["chat_template"] = CLOCK.sub(lambda call: repr(spell(call[2])), source)
        return self.model.tokenizer.apply_chat_template(list(messages), **options)

    @cached_property
    def _marks(self) -> tuple[str, str, re.Pattern[str]]:
        """BOS, what the template writes of it, and the pattern of a templated text."""
        tokenizer = self.model.tokenizer
        before, _, after = (
            Template(self.model, {}).apply([STAND_IN]).rpartition(STAND_IN["content"])
        )
        bos = tokenizer.bos_token or ""
        bos = "" if bos in after else bos  # SmolLM2's opens every turn
        head = bos if before.startswith(bos) else ""
        rest = before.removeprefix(head).lstrip()
        opener = max(filter(rest.startswith, tokenizer.get_added_vocab()), key=len, default="")
        asks, closes = rest.strip().rpartition("\n")[2], after.strip()
        signs = [rf"\A{re.escape(opener)}"] * bool(opener)  # its first special token
        signs += [f"{re.escape(asks)}.*{re.escape(closes)}"] * bool(asks and closes)  # a whole turn
        return bos, head, re.compile("|".join(signs) or "(?!)", re.DOTALL)
