"""What a claim is, and how two yes-or-no tests make its verdict."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pdsf_lens.errors import Refusal

HOLDS, SEEN, NOT_SEEN, UNTESTED = "holds", "seen only", "not seen", "not tested"
VERDICTS = {
    HOLDS: "The pattern is there, and goes beyond its control.",
    SEEN: "The pattern is there, but the control gives as much, or these prompts cannot tell the "
    "two apart.",
    NOT_SEEN: "The pattern is not there on this model and these prompts.",
    UNTESTED: "The experiment was not run, or cannot apply.",
}


@dataclass(frozen=True)
class Evidence:
    """What was measured beside its control, in words and as one number each, and both tests."""

    observed: str
    control: str
    value: float
    control_value: float
    seen: bool
    beyond: bool


def listed(values: Any, names: Iterable[str], style: str) -> str:
    """Some values after their names, for the words of an `Evidence`."""
    return ", ".join(f"{name}\N{NO-BREAK SPACE}{values[name]:{style}}" for name in names)


@dataclass(frozen=True)
class Published:
    """A quantity that the paper reports, and how to compute it here for a replication.

    `figures` are keyed by prompt set or, for edits of the narrative set, by condition. One figure
    alone stands for every set. `compute` takes the findings and the key.
    """

    quantity: str
    figures: str | Mapping[str, str]
    style: str
    compute: Callable[[Any, str], float]

    def __str__(self) -> str:
        if isinstance(self.figures, str):
            return f"{self.quantity}: {self.figures}"
        return f"{self.quantity}: " + ", ".join(map(" ".join, self.figures.items()))


@dataclass(frozen=True)
class Claim:
    """A claim, what the paper reports, and its rule in words and as a function.

    `section` is where a report shows it, and `quantity` names the evidence's two numbers.
    """

    test: Callable[[Any], Evidence]
    name: str
    section: str
    statement: str
    published: Sequence[Published | str]
    seen_if: str
    holds_if: str
    quantity: str

    def judge(self, measured: Any) -> Judgement:
        """Apply the rule to what `test` takes: one run's findings, or a frame of many."""
        try:
            evidence = self.test(measured)
        except Refusal as reason:
            return Judgement(self, UNTESTED, None, str(reason))
        if math.isnan(evidence.value) or math.isnan(evidence.control_value):
            return Judgement(self, UNTESTED, None, "These prompts leave the measure undefined.")
        verdict = NOT_SEEN if not evidence.seen else HOLDS if evidence.beyond else SEEN
        return Judgement(self, verdict, evidence, "")


def claim(name: str, **record: Any) -> Callable[[Callable[[Any], Evidence]], Claim]:
    """Make the function below the rule of a `Claim`."""
    return lambda test: Claim(test, name, **record)


@dataclass(frozen=True)
class Judgement:
    """A claim's verdict with its evidence, or with the reason why it has none."""

    claim: Claim
    verdict: str
    evidence: Evidence | None
    reason: str
