"""What a claim is: one effect, the bar that it must pass, and the controls that it must lead."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdsf_lens.claims.trial import Effect, Trial

TWIN = "the untrained twin"


@dataclass(frozen=True)
class Quantity:
    """What an effect measures. A `ratio` is compared by factors, and a `share` counts outputs."""

    name: str
    style: str
    lower: bool = False
    ratio: bool = False
    share: bool = False

    def strength(self, value: Any) -> Any:
        """The value on a scale where differences count, and more is stronger."""
        return (np.log(value) if self.ratio else value) * (-1 if self.lower else 1)

    def value(self, strength: float) -> float:
        """The inverse of `strength`."""
        signed = -strength if self.lower else strength
        return float(np.exp(signed) if self.ratio else signed)


@dataclass(frozen=True)
class Need:
    """Part of a pattern: a quantity that has to pass a bar."""

    quantity: Quantity
    bar: float
    effect: Callable[[Trial], Effect]

    def __str__(self) -> str:
        side = "under" if self.quantity.lower else "over"
        return f"{self.quantity.name} is {side} {self.bar:{self.quantity.style}}"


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

    @property
    def reported(self) -> str:
        """The paper's figures."""
        if isinstance(self.figures, str):
            return self.figures
        return ", ".join(map(" ".join, self.figures.items()))

    def __str__(self) -> str:
        return f"{self.quantity}: {self.reported}"


@dataclass(frozen=True)
class Claim:
    """A claim, what the paper reports, and all that its verdict rests on.

    Args:
        effect: takes the trial, and the key of the `subject` or of a control to put in its place.
        section, trial: where a report shows the claim, and the trial that it needs.
        bar, needs: the pattern. With no bar, the needs are all of it.
        controls: the key of each, and its name. The untrained twin is always one more.
        beside: keys whose effect is shown and not judged.
        unit: what the interval is over.
    """

    effect: Callable[[Trial, str], Effect]
    name: str
    section: str
    trial: str
    statement: str
    published: Sequence[Published | str]
    quantity: Quantity
    bar: float | None
    margin: float
    controls: Mapping[str, str]
    subject: str = "observed"
    needs: Sequence[Need] = ()
    beside: Sequence[str] = ()
    unit: str = "prompts"

    @property
    def key(self) -> str:
        """Its name in a page's links."""
        return "claim-" + self.name.lower().replace(" ", "-")

    @property
    def pattern(self) -> list[Need]:
        """Everything that the pattern needs."""
        if self.bar is None:
            return [*self.needs]
        return [Need(self.quantity, self.bar, lambda t: self.effect(t, self.subject)), *self.needs]

    @property
    def seen_if(self) -> str:
        """The pattern in words."""
        return ", and ".join(map(str, self.pattern))

    @property
    def holds_if(self) -> str:
        """The controls in words."""
        own, side = self.quantity, "lower" if self.quantity.lower else "higher"
        margin = f"a factor of {self.margin:g}" if own.ratio else f"{self.margin:{own.style}}"
        margin = margin.replace("%", " points")
        subject = own.name if self.bar is None else "it"
        controls = "; ".join([*self.controls.values(), TWIN])
        return f"{subject} is {side} by {margin} than for: {controls}"


def claim(name: str, **record: Any) -> Callable[[Callable[[Trial, str], Effect]], Claim]:
    """Make the function below the effect of a `Claim`. Its trial is by default its section's."""
    return lambda effect: Claim(effect, name, **{"trial": record["section"]} | record)
