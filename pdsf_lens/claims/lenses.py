"""A task, and one model's lenses and prompts for it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from pdsf_lens import prompts as bundled
from pdsf_lens.arguments import SEED, Layer, check_seed, whole_number
from pdsf_lens.errors import warn
from pdsf_lens.lens import Lens, fit
from pdsf_lens.models.tokenizing import Chat
from pdsf_lens.prompts import PromptSet

PAPER_RANKS = {"D": 12, "S": 16}
# Given a bare story opener, a small chat model apologises or comments on it.
REQUEST = "Continue this story:\n\n"


@dataclass(frozen=True)
class ReportOptions:
    """Everything but the model and the prompts that can change a result.

    Args:
        layer: where generation is edited: a block, or a depth as a float.
        seed, seeds: the first seed, and how many there are.
        tokens: how many tokens to generate.
        behaviour_prompts: at most this many prompts have whole outputs generated.
        depth_layers: at most this many layers enter the depth map and the geometry's verdicts.
        chat, system: as in `fit`.
        skip: the experiments to leave out, and with them their trials.
        replicate: whether to tokenize, fix ranks and choose prompts as the paper does.
    """

    method: Literal["exact", "paper"] = "exact"
    layer: Layer = 0.7
    seed: int = SEED
    seeds: int = 3
    tokens: int = 32
    behaviour_prompts: int = 48
    depth_layers: int = 8
    chat: Chat = "auto"
    system: str | None = None
    skip: tuple[str, ...] = ()
    replicate: bool = False

    def __post_init__(self) -> None:
        for name in ("seeds", "tokens", "behaviour_prompts", "depth_layers"):
            vars(self)[name] = whole_number(name, getattr(self, name), most=10**6)
        check_seed(check_seed(self.seed) + self.seeds - 1)


@dataclass(frozen=True)
class Task:
    """One prompt set, with the settings to run it under."""

    prompts: PromptSet
    settings: ReportOptions

    @property
    def name(self) -> str:
        """What pages call the set."""
        return self.prompts.name or "prompts"


def evenly(total: int, most: int) -> list[int]:
    """Up to `most` evenly spaced positions among `total`."""
    return np.linspace(0, total - 1, min(total, most)).round().astype(int).tolist()


def _without_repeats(prompts: PromptSet) -> PromptSet:
    """A repeat would count as more evidence, and could fall on both sides of a fold."""
    repeated = prompts.frame["text"].duplicated()
    if repeated.any():
        warn(f"{repeated.sum()} of {len(prompts)} prompts repeat an earlier one, and are left out.")
    return prompts[~repeated]


class Lenses:
    """One model's lenses for one task. `shared` keeps what an experiment and a trial both use."""

    def __init__(self, model: Any, task: Task, *, untrained: bool = False) -> None:
        self.model, self.settings, self.untrained = model, task.settings, untrained
        given, self.seed = _without_repeats(task.prompts), task.settings.seed
        stories = not given.messages and set(given) <= set(bundled.narrative())
        self.chat = self.settings.chat
        templated = model.tokenizer.chat_template and self.chat is not False
        asks = stories and templated and not self.settings.replicate
        self.request = REQUEST if asks else ""
        texts = {"texts": [self.request + text for text in given]}
        self.prompts = PromptSet.from_dict(given.to_dict() | texts) if asks else given
        if replies := sum(chat[-1]["role"] == "assistant" for chat in given.messages or ()):
            warn(
                f"{replies} conversations end in the assistant's words, and are measured at their "
                "last token. To measure before the reply, pass --drop-last-reply."
            )
        self.lens = self.fit(self.prompts)
        self.chat = self.lens.provenance["chat_options"] or self.chat  # with any date pinned
        self.block = self.lens.block(self.settings.layer)
        self.seeds = range(self.seed, self.seed + self.settings.seeds)
        self.shared: dict[Any, Any] = {}

    def fit(self, prompts: PromptSet) -> Lens:
        """A lens on these prompts, under the task's settings."""
        settings, bos = self.settings, False if self.settings.replicate else None
        options: Any = {"method": settings.method, "chat": self.chat, "system": settings.system}
        return fit(self.model, prompts, prepend_bos=bos, **options)

    @cached_property
    def ranked(self) -> Lens:
        """The lens for angle, complexity and discrimination, whose ranks the paper fixes."""
        if not self.settings.replicate:
            return self.lens
        return fit(self.model, self.lens.residuals, method="paper", ranks=PAPER_RANKS)

    @cached_property
    def edited(self) -> PromptSet:
        """The prompts for whole outputs: the paper's first ones, or else some from all over."""
        count = self.settings.behaviour_prompts
        if self.settings.replicate:
            return self.prompts[:count]
        return self.prompts[evenly(len(self.prompts), count)]

    @cached_property
    def editor(self) -> Lens:
        """The lens for edits, which the paper fits on the edited prompts alone."""
        return self.fit(self.edited) if self.settings.replicate else self.lens

    def layers(self, most: int) -> list[int]:
        """Evenly spaced blocks, with the edited one in place of the nearest."""
        spaced = evenly(len(self.lens.layers), most)
        nearest = min(spaced, key=lambda block: abs(block - self.block))
        return [self.block if block == nearest else block for block in spaced]

    @property
    def generating(self) -> dict[str, Any]:
        """Arguments of every call that generates."""
        return {"layer": self.block, "max_new_tokens": self.settings.tokens, "seed": self.seed}
