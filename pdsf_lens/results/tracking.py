"""The parts, followed through a generation."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.errors import Refusal
from pdsf_lens.plots import behaviour
from pdsf_lens.plots.by_layer import by_layer
from pdsf_lens.results import statistics
from pdsf_lens.results.result import Names, Result, pick


@dataclass(frozen=True, eq=False, repr=False)
class Tracking(Result):
    """The parts at each step of generation. Steps after a row has finished are left out.

    `frame` has each part's `share` of ‖h‖², its `cosine` with itself at step 0 and, as a control,
    its mean `other_cosine` with the other prompts' at step 0. `decay` has each prompt's fit of F's
    cosine to a + (1 − a)·exp(−t/τ): the `static_share` a and the `time_constant` τ, in steps.
    `parts[bin]` and `parts["state"]` are `[prompt, step, d_model]`, and missing after the end.
    `variance` has each bin's share of the variance across prompts at each step, with its controls.

    >>> tracking = lens.track(prompts, max_new_tokens=8)
    >>> tracking.parts["F"].shape[:2] == (len(prompts), 8)
    True
    """

    decay: pd.DataFrame
    parts: dict[str, Float[Tensor, "prompt step d_model"]]
    variance: pd.DataFrame | None = None

    title = "Decay of F during generation"
    reading = (
        "The static share is the cosine that F keeps with its first step; as much of it as F also "
        "keeps with other prompts is common to all of them, and no memory of its own prompt."
    )

    def summary(self) -> pd.DataFrame:
        """Quartiles over prompts of the static share, its control and the time constant."""
        later = self.frame[(self.frame["bin"] == "F") & (self.frame["step"] > 0)]
        others = later.groupby("prompt")["other_cosine"].mean()
        values = self.decay.set_index("prompt").assign(cosine_with_other_prompts=others)
        quartiles = values.quantile([0.5, 0.25, 0.75]).T.rename_axis("quantity")
        named = quartiles.set_axis(["median", "lower quartile", "upper quartile"], axis=1)
        return named.assign(prompts=values.count())

    def plot(self, *, bins: Names = None) -> go.Figure:
        """Each part's cosine with its first step, beside other prompts' and F's fitted decay.

        P is left out: it is a fixed line, so its cosine is ±1.
        """
        frame = pick(self.frame[self.frame["bin"] != "P"], "bin", bins)
        own, others = (
            statistics.mean_curves(frame, ["bin"], "step", column)
            for column in ("cosine", "other_cosine")
        )
        steps, fits = np.arange(self.frame["step"].max() + 1), self.decay.dropna()
        a, tau = (fits[name].to_numpy()[:, None] for name in ("static_share", "time_constant"))
        fitted = pd.DataFrame(a + (1 - a) * np.exp(-steps / tau)).mean()
        return behaviour.decay(own, others, pd.DataFrame({"step": steps, "value": fitted}))

    def plot_variance(self, *, bins: Names = None) -> go.Figure:
        """Each bin's share of the variance by step, beside held-out prompts and chance."""
        if self.variance is None:
            raise Refusal("The release that saved this result kept no variance by step.")
        if self.variance.query("variant == 'observed'")["value"].isna().all():
            raise Refusal(
                "This result has no variance across prompts. Track two or more that differ."
            )
        title, axis = "Variance by bin during generation", "share of the variance across prompts"
        frame = pick(self.variance, "bin", bins).assign(interval=None)
        return by_layer(frame, title=title, axis=axis, facet="bin", share_y=True, x="step")
