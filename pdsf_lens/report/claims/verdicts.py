"""What a claim is, and how two yes-or-no tests make its verdict."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pdsf_lens.report.findings import Untested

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


@dataclass(frozen=True)
class Claim:
    """A claim, its published figure, and its rule in words and as a function.

    `section` is where a report shows it, and `quantity` names the evidence's two numbers.
    """

    name: str
    section: str
    statement: str
    published: str
    seen_if: str
    holds_if: str
    quantity: str
    test: Callable[[Any], Evidence]

    def judge(self, measured: Any) -> Judgement:
        """Apply the rule to what `test` takes: one run's findings, or a frame of many."""
        try:
            evidence = self.test(measured)
        except Untested as reason:
            return Judgement(self, UNTESTED, None, str(reason))
        if math.isnan(evidence.value) or math.isnan(evidence.control_value):
            return Judgement(self, UNTESTED, None, "These prompts leave the measure undefined.")
        verdict = NOT_SEEN if not evidence.seen else HOLDS if evidence.beyond else SEEN
        return Judgement(self, verdict, evidence, "")


@dataclass(frozen=True)
class Judgement:
    """A claim's verdict with its evidence, or with the reason why it has none."""

    claim: Claim
    verdict: str
    evidence: Evidence | None
    reason: str
