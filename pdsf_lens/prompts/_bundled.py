"""The three bundled sets: model-written prompts that follow the design of Guda (2026)."""

import itertools
import json
from importlib import resources
from typing import Any

from ._set import PromptSet

_FACTORS = ("paraphrase", "constraint", "clutter", "format")


def factual() -> PromptSet:
    """Return 14 questions with one-token answers, each in 16 surface forms.

    A group is a question in arithmetic, logic, facts or linguistics. Its forms cross four
    factors: `paraphrase` (the second wording), `constraint` (a sentence that restricts the
    answer), `clutter` (an idle preamble) and `format` (a statement in place of a command).
    The prompts are model-written, to the design of SpecA in Guda (2026).

    >>> factual()
    PromptSet('factual', 224 prompts, 14 groups, factors: paraphrase, constraint, clutter, format)
    """
    parts = _data("factual")
    texts, groups, levels = [], [], []
    for question in parts["questions"]:
        for variant in itertools.product((0, 1), repeat=len(_FACTORS)):
            paraphrase, constraint, clutter, style = variant
            text = parts["template"].format(
                clutter=parts["clutter"][question["domain"]] if clutter else "",
                question=question["wordings"][paraphrase],
                constraint=parts["constraint"] if constraint else "",
                format=parts["format"][style].format(options=question["options"]),
            )
            texts.append(text)
            groups.append(question["group"])
            levels.append(variant)
    factors = dict(zip(_FACTORS, zip(*levels, strict=True), strict=True))
    return PromptSet(texts, groups, factors, "factual")


def narrative() -> PromptSet:
    """Return 96 one-sentence story openers: 8 in each of 12 categories.

    The prompts are model-written, to the design of SpecB in Guda (2026).

    >>> narrative()
    PromptSet('narrative', 96 prompts, 12 groups)
    """
    return _grouped("narrative")


def diverse() -> PromptSet:
    """Return 84 prompts: 4 in each of 21 groups, over eight regimes.

    The regimes are English narrative, English analytical, Romance languages, East Asian
    languages, code, mathematics, structured instructions and unusual register. The prompts are
    model-written, to the design of the Diverse set in Guda (2026).

    >>> diverse()
    PromptSet('diverse', 84 prompts, 21 groups)
    """
    return _grouped("diverse")


def _grouped(name: str) -> PromptSet:
    groups = _data(name)["groups"]
    texts = [text for group in groups for text in group["prompts"]]
    labels = [group["group"] for group in groups for _ in group["prompts"]]
    return PromptSet(texts, labels, name=name)


def _data(name: str) -> Any:
    file = resources.files(__package__) / "data" / f"{name}.json"
    return json.loads(file.read_text(encoding="utf-8"))
