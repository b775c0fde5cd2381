"""The effects of one edited pass."""

from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go

from pdsf_lens.plots import behaviour
from pdsf_lens.results import statistics
from pdsf_lens.results.result import Result, pick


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
