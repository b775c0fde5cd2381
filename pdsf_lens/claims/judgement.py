"""The one rule that judges every claim.

A claim is one effect. The pattern is there if the effect passes a bar, and it goes beyond a control
if it leads that control's effect by a margin. Each of those tests is passed when its whole 90%
interval is on the right side, failed when all of it is on the wrong side, and otherwise open.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd

from pdsf_lens.claims.claim import TWIN, Claim, Quantity
from pdsf_lens.claims.trial import Effect, Trial, interval
from pdsf_lens.errors import Refusal

HOLDS, SEEN, NOT_SEEN = "holds", "seen only", "not seen"
OPEN, UNTESTED = "inconclusive", "not tested"
VERDICTS = {
    HOLDS: "The pattern is there, and leads every control by more than the margin.",
    SEEN: "The pattern is there, and a named control gives as much, within the margin, or more.",
    NOT_SEEN: "The interval rules the pattern out, on this model and these prompts.",
    OPEN: "These prompts cannot decide between the other verdicts.",
    UNTESTED: "The experiment was not run, or cannot apply.",
}
OVERALL = "overall"
MOST_PROMPTS = 10_000


@dataclass(frozen=True)
class Bracket:
    """The effect of a claim's subject or of a control, with its interval."""

    name: str
    value: float
    low: float
    high: float
    style: str

    @property
    def numbers(self) -> str:
        """The value, and then its interval."""
        value, low, high = (f"{x:z{self.style}}" for x in (self.value, self.low, self.high))
        return f"{value} ({low} to {high})"

    def __str__(self) -> str:
        return f"{self.name[0].upper()}{self.name[1:]}: {self.numbers}"


@dataclass(frozen=True)
class Judgement:
    """A verdict with its reason, the effect with its interval, and the nearest control's effect.

    `brackets` has the effect and then every control's, for a chart. `needs` has the rest of the
    pattern.
    """

    claim: Claim = field(repr=False)
    verdict: str
    reason: str
    value: float = np.nan
    low: float = np.nan
    high: float = np.nan
    control_value: float = np.nan
    twin_value: float = np.nan
    explained_by: str = ""
    holds_at: str = ""
    prompts_needed: float = np.nan
    observed: str = ""
    control: str = ""
    brackets: tuple[Bracket, ...] = ()
    needs: tuple[Bracket, ...] = ()

    @property
    def controls(self) -> list[Bracket]:
        """The controls that were judged, from the strongest to the weakest."""
        judged = [each for each in self.brackets[1:] if each.name not in self.claim.beside]
        return sorted(judged, key=lambda each: -self.claim.quantity.strength(each.value))

    def row(self) -> dict[str, Any]:
        """The judgement as a row of a table."""
        cells = {name: vars(self)[name] for name in COLUMNS[:-1]}
        return cells | {"claim": self.claim.name, "quantity": self.claim.quantity.name}


COLUMNS = [*(f.name for f in fields(Judgement) if f.name not in ("brackets", "needs")), "quantity"]


def judge(claim: Claim, trial: Trial | str, twin: Trial | str) -> Judgement:
    """The verdict on a trial and its twin's. A string is the reason why there is no trial."""
    try:
        return _Hearing(claim, trial, twin).judgement()
    except Refusal as reason:
        return Judgement(claim, UNTESTED, str(reason))


class _Hearing:
    """A claim's tests on one trial, at each layer and on the mean over layers."""

    def __init__(self, claim: Claim, trial: Trial | str, twin: Trial | str) -> None:
        if isinstance(trial, str):
            raise Refusal(trial)
        self.claim, self.trial, self.of_twin = claim, trial, ""
        self.own = self._strength(trial, claim.subject)
        self.others = {name: self._strength(trial, key) for key, name in claim.controls.items()}
        self.needs = {need: need.quantity.strength(need.effect(trial)) for need in claim.pattern}
        known = np.isfinite(self.own + sum([*self.others.values(), *self.needs.values()])).all()
        if known.mean() <= 0.5:
            raise Refusal("These prompts are too few for it at most layers.")
        self.layers = known.index[known]
        try:
            if isinstance(twin, str):
                raise Refusal(twin)
            untrained = self._strength(twin, claim.subject).reindex_like(self.own)[self.layers]
            if not (defined := np.isfinite(untrained).all()).mean() > 0.5:
                raise Refusal("These prompts are too few for the effect in it.")
            self.others[TWIN] = untrained.loc[:, defined]
            if not defined.all():
                self.of_twin = f"The twin has a value at {defined.sum()} of these layers."
        except Refusal as reason:
            self.of_twin = f"No twin: {reason}"

    def _strength(self, trial: Trial, key: str) -> Effect:
        return self.claim.quantity.strength(self.claim.effect(trial, key))

    def _estimate(self, effect: Effect, quantity: Quantity) -> tuple[pd.Series, pd.Series]:
        value, reach = interval(
            effect.reindex(columns=self.layers).assign(**{OVERALL: lambda e: e.mean(axis=1)})
        )
        # If all n outputs agree the jackknife sees no spread, yet up to 3/n of others could differ.
        return value, reach.clip(lower=3 / self.trial.prompts * quantity.share)

    def _score(self, excess: Effect, quantity: Quantity) -> pd.Series:
        """A test is passed above 1 and failed below −1."""
        value, reach = self._estimate(excess, quantity)
        return value / reach.clip(lower=1e-9)

    def _shown(self, effect: Effect, quantity: Quantity) -> tuple[float, float, float]:
        value, reach = (each[OVERALL] for each in self._estimate(effect, quantity))
        low, high = sorted(quantity.value(value + side) for side in (-reach, reach))
        if quantity.share:
            low, high = max(low, 0 if quantity.lower else -1), min(high, 1)
        return quantity.value(value), low, high

    def _bracket(self, name: str, effect: Effect, quantity: Quantity) -> Bracket:
        return Bracket(name, *self._shown(effect, quantity), quantity.style)

    def judgement(self) -> Judgement:
        claim, quantity = self.claim, self.claim.quantity
        margin, tested = abs(quantity.strength(claim.margin)), [*self.layers, OVERALL]
        pattern = pd.DataFrame(
            {
                need: self._score(effect - need.quantity.strength(need.bar), need.quantity)
                for need, effect in self.needs.items()
            }
        )
        leads = pd.DataFrame(
            {k: self._score(self.own - v - margin, quantity) for k, v in self.others.items()},
            index=tested,
        )
        there, ahead = pattern.min(axis=1), leads.min(axis=1)
        cases = [there < -1, (there > 1) & (ahead < -1), (there > 1) & (ahead > 1)]
        verdicts = pd.Series(np.select(cases, [NOT_SEEN, SEEN, HOLDS], OPEN), tested)
        values = {name: self._shown(effect, quantity)[0] for name, effect in self.others.items()}
        verdict = verdicts[OVERALL]
        explained = "; ".join(leads.columns[leads.loc[OVERALL] < -1]) * (verdict == SEEN)
        needed = self._needed(there[OVERALL], ahead[OVERALL]) if verdict == OPEN else np.nan
        failed = ", and that ".join(map(str, pattern.columns[pattern.loc[OVERALL] < -1]))
        reasons = {
            HOLDS: "",
            SEEN: f"As much with: {explained}.",
            NOT_SEEN: f"The interval rules out that {failed}.",
            OPEN: _would_decide(needed, claim.unit),
        }
        where = ", ".join(str(k) for k in self.layers if verdicts[k] == HOLDS)
        layered = self._where(where) if len(self.layers) > 1 else ""
        own = self._bracket(quantity.name, self.own, quantity)
        needs = [self._bracket(n.quantity.name, self.needs[n], n.quantity) for n in claim.needs]
        others = self.others | {key: self._strength(self.trial, key) for key in claim.beside}
        controls = [self._bracket(name, effect, quantity) for name, effect in others.items()]
        return Judgement(
            claim,
            str(verdict),
            _joined([reasons[verdict], layered, self.of_twin]),
            *self._shown(self.own, quantity),
            max(values.values(), key=quantity.strength, default=np.nan),
            values.get(TWIN, np.nan),
            explained,
            where,
            needed,
            ". ".join(map(str, [own, *needs])),
            ". ".join(map(str, controls)),
            (own, *controls),
            tuple(needs),
        )

    def _where(self, layers: str) -> str:
        tested = f"{len(self.layers)} layers tested"
        if not layers:
            return f"It holds at none of {tested}."
        return f"Of {tested}, it holds at layer{'s' * (',' in layers)} {layers}."

    def _needed(self, there: float, ahead: float) -> float:
        """How many prompts would decide, if the estimates stayed. Intervals shrink as 1/√n."""
        weakest = abs(there) if there < 0 else np.minimum(there, abs(ahead))
        count = self.trial.prompts / np.maximum(weakest, 1e-3) ** 2
        return float(np.ceil(count / 10) * 10)


def _would_decide(prompts: float, unit: str) -> str:
    if np.isnan(prompts):
        return "No control could be measured."
    about = f"Over {MOST_PROMPTS:,}" if prompts > MOST_PROMPTS else f"About {prompts:,.0f}"
    return f"{about} {unit} would decide."


def _joined(sentences: Iterable[str]) -> str:
    return " ".join(filter(None, sentences))
