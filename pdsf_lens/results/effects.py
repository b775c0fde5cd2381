"""Results of one edited pass, and of following the parts through a generation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.plots import behaviour
from pdsf_lens.results import statistics
from pdsf_lens.results.base import Result, pick


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Result):
    """By prompt and condition: the next token's `kl`, whether it `changed`, and the `push`.

    `recovery` has the `angle` in degrees between the clean and edited part of each `bin`, at the
    edited `layer` and every one above.

    >>> effects = lens.effects(prompts, layer=0)
    >>> figure = effects.plot_recovery(bins=["state", "D"])
    """

    recovery: pd.DataFrame

    title = "Effect on the next token"
    reading = (
        "KL(clean‖edited) is in nats, and the final angle is how far the state still is from the "
        "clean one at the last fitted layer, in degrees; compare conditions only at a similar push."
    )

    def summary(self) -> pd.DataFrame:
        """Means by condition, with a 95% interval for KL."""
        kl = statistics.mean_curves(self.frame, ["condition"], "seed", "kl").set_index("condition")
        top = pick(pick(self.recovery, "bin", "state"), "layer", self.recovery["layer"].max())
        means = self.frame.groupby("condition", sort=False)[["push", "changed"]].mean()
        final = top.groupby("condition")["angle"].mean()
        columns = {"kl": kl["value"], "kl_low": kl["low"], "kl_high": kl["high"]}
        return means.assign(**columns, final_angle=final).reset_index()

    def plot(self) -> go.Figure:
        """Mean KL by condition."""
        return behaviour.next_token(self.summary())

    def plot_recovery(self, *, bins: str | list[str] | None = None) -> go.Figure:
        """The angle between clean and edited parts through the later layers."""
        frame = pick(self.recovery, "bin", bins)
        return behaviour.curves(
            statistics.mean_curves(frame, ["bin", "condition"], "layer", "angle"),
            x="layer",
            facet="bin",
            title="Recovery through later layers (95% intervals)",
            x_axis="layer",
            y_axis="degrees from the clean part",
            pushes=self.frame.groupby("condition")["push"].mean().to_dict(),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Tracking(Result):
    """The parts at each step of generation. Steps after a row has finished are left out.

    `frame` has each part's `share` of ‖h‖², its `cosine` with itself at step 0 and, as a control,
    its mean `other_cosine` with the other prompts' at step 0. `decay` has each prompt's fit of F's
    cosine to a + (1 − a)·exp(−t/τ): the `static_share` a and the `time_constant` τ, in steps.
    `parts[bin]` and `parts["state"]` are `[prompt, step, d_model]`, and missing after the end.

    >>> tracking = lens.track(prompts, max_new_tokens=8)
    >>> tracking.parts["F"].shape[:2] == (len(prompts), 8)
    True
    """

    decay: pd.DataFrame
    parts: dict[str, Float[Tensor, "prompt step d_model"]]

    title = "Decay of F during generation"
    reading = (
        "The static share is the cosine that F keeps with its first step; as much of it as F also "
        "keeps with other prompts is common to all of them, and no memory of its own prompt."
    )

    def summary(self) -> pd.DataFrame:
        """Quartiles over prompts of the static share, its control and the time constant."""
        later = self.frame[(self.frame["bin"] == "F") & (self.frame["step"] > 0)]
        values = self.decay.set_index("prompt").assign(
            cosine_with_other_prompts=later.groupby("prompt")["other_cosine"].mean()
        )
        quartiles = values.quantile([0.5, 0.25, 0.75]).T.rename_axis("quantity")
        named = quartiles.set_axis(["median", "lower quartile", "upper quartile"], axis=1)
        return named.assign(prompts=values.count())

    def plot(self) -> go.Figure:
        """Each part's cosine with its first step, beside other prompts' and F's fitted decay.

        P is left out: it is a fixed line, so its cosine is ±1.
        """
        own, others = (
            statistics.mean_curves(self.frame[self.frame["bin"] != "P"], ["bin"], "step", column)
            for column in ("cosine", "other_cosine")
        )
        steps, fits = np.arange(self.frame["step"].max() + 1), self.decay.dropna()
        a, tau = (fits[name].to_numpy()[:, None] for name in ("static_share", "time_constant"))
        fitted = pd.DataFrame(a + (1 - a) * np.exp(-steps / tau)).mean()
        return behaviour.decay(own, others, pd.DataFrame({"step": steps, "value": fitted}))
