"""How likely given continuations are under edits."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from pdsf_lens.results.next_token import ByCondition


@dataclass(frozen=True, eq=False, repr=False)
class Scores(ByCondition):
    """By prompt and condition: a continuation's `log_prob` in nats, summed over its `tokens`.

    The frame also has its `perplexity`, both of these for the baseline, and the `push`.
    `continuations` are the ids that were fed.

    >>> scores = lens.score(prompts, " and then", {"no D": pdsf.Scale("D", 0, about="mean")})
    >>> scores.summary()["condition"].tolist()
    ['no D']
    """

    prompts: list[str]
    continuations: list[list[int]]

    title = "Likelihood of the continuations under each edit"
    reading = (
        "The effect is the mean change in a continuation's log-probability, in nats, and "
        "perplexity is over all tokens together; compare conditions only at a similar push."
    )

    def summary(self) -> pd.DataFrame:
        """By condition and layer: the effect with its 95% interval, and the perplexities."""
        sums = self._cells[["log_prob", "baseline_log_prob", "tokens"]].sum()
        perplexities = {
            f"{prefix}perplexity": np.exp(-sums[f"{prefix}log_prob"] / sums["tokens"])
            for prefix in ("", "baseline_")
        }
        effect = self._estimate("effect", self.frame["log_prob"] - self.frame["baseline_log_prob"])
        return (
            self._cells[["push", "log_prob"]].mean().assign(**effect, **perplexities).reset_index()
        )

    def plot(self) -> go.Figure:
        """The effect of each condition, by layer if there are several."""
        return self._figure("effect", "change in log-probability, nats")
