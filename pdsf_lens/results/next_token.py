"""The effects of one edited pass."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from pdsf_lens.errors import Refusal
from pdsf_lens.plots import behaviour, maps
from pdsf_lens.results import statistics
from pdsf_lens.results.result import Result, pick


@dataclass(frozen=True, eq=False, repr=False)
class ByCondition(Result):
    """Numbers for each prompt under each condition, at one layer or at several in turn."""

    @property
    def _keys(self) -> list[str]:
        layered = self.frame["layer"].nunique() > 1
        return [
            "condition",
            *["layer"] * layered,
            *(k for k in ("edit", "position") if k in self.frame),
        ]

    @property
    def _cells(self) -> Any:
        return self.frame.groupby(self._keys, sort=False)

    def _estimate(self, name: str, values: pd.Series) -> dict[str, Any]:
        """Each cell's mean over prompts with its 95% interval, as three columns."""
        cells = self._cells.ngroup()
        by_prompt = values.groupby([self.frame["prompt"], cells]).mean().unstack().to_numpy(float)
        columns = statistics.interval(statistics.resampled_mean(by_prompt))
        return dict(zip((name, f"{name}_low", f"{name}_high"), columns, strict=True))

    def _figure(self, value: str, axis: str) -> go.Figure:
        """Bars by condition, curves by layer, or maps by layer and position."""
        names = {value: "value", f"{value}_low": "low", f"{value}_high": "high"}
        summary = self.summary().rename(columns=names)
        if "layer" not in summary:
            return behaviour.by_condition(summary, self.title, f"mean {axis}, with 95% interval")
        if "position" in summary:
            summary = summary.sort_values("position", kind="stable")
            labels = {"title": self.title, "x_axis": "position", "scale": f"mean {axis}"}
            return maps.signed_map(summary, panel="edit", x="position", **labels)
        return behaviour.curves(
            summary,
            x="layer",
            title=f"{self.title} (95% intervals)",
            x_axis="edited layer",
            y_axis=f"mean {axis}",
            pushes=self.frame.groupby("condition")["push"].mean().to_dict(),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Effects(ByCondition):
    """By prompt, condition and layer: the next token's `kl`, whether it `changed`, and the `push`.

    With a metric, the frame also has the `metric` and the `baseline_metric`. If every condition
    acts at one prompt position, it has that `position` and the inner `edit`.

    `recovery` has the `angle` in degrees between the clean and edited part of each `bin`, at the
    edited `layer` and every one above. It is empty where several layers were edited in turn.

    >>> effects = lens.effects(prompts, layer=0)
    >>> figure = effects.plot_recovery(bins=["state", "D"])
    """

    recovery: pd.DataFrame

    title = "Effect on the next token"

    @property
    def reading(self) -> str:
        angle = (
            ", and the final angle is how far the state still is from the clean one at the last "
            "fitted layer, in degrees"
        )
        effect = "The effect is the metric minus the baseline's. " * ("metric" in self.frame)
        return (
            f"{effect}KL(clean‖edited) is in nats{angle * bool(len(self.recovery))}; compare "
            "conditions only at a similar push."
        )

    def summary(self) -> pd.DataFrame:
        """Means by condition and layer, with 95% intervals for KL and for the metric's change."""
        frame, means = self.frame, self._cells[["push", "changed"]].mean()
        means = means.assign(**self._estimate("kl", frame["kl"])).reset_index()
        if "metric" in frame:
            means["metric"] = self._cells["metric"].mean().to_numpy()
            means = means.assign(
                **self._estimate("effect", frame["metric"] - frame["baseline_metric"])
            )
        if len(self.recovery):
            top = pick(pick(self.recovery, "bin", "state"), "layer", self.recovery["layer"].max())
            means["final_angle"] = means["condition"].map(top.groupby("condition")["angle"].mean())
        return means

    def plot(self) -> go.Figure:
        """The metric's change, or else KL: by condition, layer and position."""
        if "metric" in self.frame:
            return self._figure("effect", "change in the metric")
        return self._figure("kl", "KL(clean‖edited) in nats")

    def plot_recovery(self, *, bins: str | list[str] | None = None) -> go.Figure:
        """The angle between clean and edited parts through the later layers."""
        if self.recovery.empty:
            raise Refusal("Recovery is followed from one layer. Pass layer= in place of layers=.")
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
