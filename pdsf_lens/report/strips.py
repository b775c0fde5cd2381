"""Where a claim's effect, its controls and its bar lie along one short scale."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pdsf_lens.claims.judgement import Judgement

# The marks keep this far from both ends, in percent of the strip.
PADDING = 4


@dataclass(frozen=True)
class Strip:
    """A scale on which further right is better for the claim. Ratios are spaced by factors."""

    judgement: Judgement

    def needed(self, control: float) -> float:
        """The effect that leads a control's by just the margin."""
        claim = self.judgement.claim
        margin = abs(claim.quantity.strength(claim.margin))
        return claim.quantity.value(claim.quantity.strength(control) + margin)

    @cached_property
    def _span(self) -> tuple[float, float]:
        claim, brackets = self.judgement.claim, self.judgement.brackets
        values = [end for each in brackets for end in (each.low, each.high)]
        values += [self.needed(each.value) for each in self.judgement.controls or brackets]
        known = claim.quantity.strength(np.array([*values, claim.bar], float))
        return known[np.isfinite(known)].min(), known[np.isfinite(known)].max()

    def at(self, value: float) -> str:
        """How far along the strip a value lies."""
        (low, high), strength = self._span, self.judgement.claim.quantity.strength(value)
        share = np.clip(np.nan_to_num((strength - low) / (high - low)), 0, 1)
        return f"{PADDING + (100 - 2 * PADDING) * share:.1f}%"
