"""When edited outputs part from their baselines: what generation and replay both measure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from pdsf_lens.arguments import as_list
from pdsf_lens.errors import Refusal
from pdsf_lens.plots import behaviour, markup
from pdsf_lens.results import statistics
from pdsf_lens.results.result import Result, pick

# The summary columns that a figure can show, with their axis titles.
VALUES = {
    "immediate": "share changed at the first token",
    "steps_unchanged": "tokens before the first change",
    "changed": "share changed at all",
}

# What two runs must share for their prompts to be pairs.
PAIRED = ("model", "chat", "chat_options", "system", "prepend_bos", "max_new_tokens", "temperature")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """`frame` has a row per prompt and condition (and layer, seed and dose).

    `first_divergence` is the first step whose token differs from the baseline's, and missing if
    none does. `steps_observed` is how many were compared. `push` is ‖new − state‖/‖state‖,
    averaged over those of them at which the edit acted.
    """

    prompts: list[str]

    title = "When each edit first changes the output"
    reading = (
        "Immediate is the share of all outputs that change at the first token, and steps unchanged "
        "the mean number of tokens before a change or the end, while the paper's two figures count "
        "changed outputs only; compare conditions only at a similar push."
    )

    @property
    def _keys(self) -> list[str]:
        return [key for key in ("condition", "layer", "dose") if key in self.frame]

    def _cells(self) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
        for values, rows in self.frame.groupby(self._keys, sort=False):
            yield dict(zip(self._keys, values, strict=True)), rows

    def _survival(self, rows: pd.DataFrame) -> statistics.Array:
        return statistics.survival(rows, self.provenance["max_new_tokens"])

    def survival(self) -> pd.DataFrame:
        """The share of all outputs unchanged after each `step`, with 95% intervals."""
        curves = []
        for labels, rows in self._cells():
            value, low, high = statistics.interval(self._survival(rows))
            columns = {"step": range(len(value)), "value": value, "low": low, "high": high}
            curves.append(pd.DataFrame(labels | columns))
        names = [*self._keys, "step", "value", "low", "high"]
        return pd.concat(curves, ignore_index=True) if curves else pd.DataFrame(columns=names)

    def summary(self) -> pd.DataFrame:
        """A row per condition and layer, with 95% intervals.

        `paper_immediate` and `paper_mean` are the paper's figures, which leave out the outputs
        that never changed.
        """
        summaries = []
        for labels, rows in self._cells():
            first = rows["first_divergence"].astype(float)
            immediate, count = (first == 0).mean(), rows["prompt"].nunique()
            lasted = statistics.resampled_mean(statistics.steps_unchanged(rows))
            summaries.append(
                {**labels, "prompts": count, "push": rows["push"].mean()}
                | _columns("immediate", (immediate, *statistics.wilson(immediate, count)))
                | _columns("steps_unchanged", statistics.interval(lasted))
                | {"changed": first.notna().mean()}
                | {"paper_immediate": (first.dropna() == 0).mean(), "paper_mean": first.mean()}
            )
        return pd.DataFrame(summaries)

    def compare(self, a: "str | Comparison", b: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Condition `a` minus condition `b`, or each of several, on the same prompts, by layer.

        Given another run in place of both, such as one under another anchor, it is each condition
        here minus the same one there. Intervals resample prompts. `p_value` is a sign test of which
        one changes a prompt first.
        """
        if isinstance(a, Comparison) != (b is None):
            raise TypeError("compare takes two conditions' names, or one other run.")
        if isinstance(a, Comparison):
            return self._against(a)
        keys, found, others = self._keys[1:], [], as_list(b)
        for values, rows in pick(self.frame, "condition", [a, *others]).groupby(keys, sort=False):
            sides = dict(iter(rows.groupby("condition")))
            labels = dict(zip(keys, values, strict=True))
            found += [
                {"condition": a, "minus": other} | labels | self._gap(sides[a], sides[other])
                for other in others
                if {a, other} <= sides.keys()
            ]
        return pd.DataFrame(found)

    def _against(self, other: "Comparison") -> pd.DataFrame:
        runs = self.provenance, other.provenance
        unlike = [key for key in PAIRED if (runs[0].get(key) or 0) != (runs[1].get(key) or 0)]
        unlike += ["prompts"] * (self.prompts != other.prompts)
        unlike += ["seeds"] * (set(self.frame["seed"]) != set(other.frame["seed"]))
        if unlike:
            raise Refusal(
                f"The runs differ in their {unlike[0]}, so they are not paired. Match that."
            )
        theirs = {tuple(labels.items()): rows for labels, rows in other._cells()}
        found = [
            labels | self._gap(rows, theirs[key])
            for labels, rows in self._cells()
            if (key := tuple(labels.items())) in theirs
        ]
        if not found:
            raise Refusal("The runs share no condition at any layer. Give both the same edits.")
        return pd.DataFrame(found)

    def _gap(self, a: pd.DataFrame, b: pd.DataFrame) -> dict[str, float]:
        longer = statistics.steps_unchanged(a) - statistics.steps_unchanged(b)
        sooner = self._survival(b)[:, 0] - self._survival(a)[:, 0]
        return (
            {"push": a["push"].mean() - b["push"].mean()}
            | _columns("immediate", statistics.interval(sooner))
            | _columns("steps_unchanged", statistics.interval(statistics.resampled_mean(longer)))
            | {"p_value": statistics.sign_test(longer)}
        )

    def _labelled(self, frame: pd.DataFrame, layer: Any, but: str = "") -> pd.DataFrame:
        """One layer's rows, if given, with whatever else varies written into the condition."""
        if self.frame.empty:
            raise Refusal("This run has a baseline and no edit, so there is nothing to draw.")
        frame = self._at_layer(frame, layer)
        for key in self._keys[1:]:
            if key != but and frame[key].nunique() > 1:
                suffix = f", {key} " + frame[key].astype(str)
                frame = frame.assign(condition=frame["condition"] + suffix)
        return frame

    def _pushes(self, layer: Any) -> dict[str, float]:
        return self._labelled(self.frame, layer).groupby("condition")["push"].mean().to_dict()

    def plot_survival(self, *, layer: Any = None) -> go.Figure:
        """The share of outputs that still match the baseline, step by step."""
        curves = self._labelled(self.survival(), layer)
        start = curves[curves["step"] == 0].assign(step=-1, value=1.0, low=1.0, high=1.0)
        curves = pd.concat([start, curves])
        figure = behaviour.curves(
            curves.assign(step=curves["step"] + 1),
            x="step",
            title="How long outputs stay unchanged (95% intervals)",
            x_axis="tokens generated",
            y_axis="share still equal to the baseline",
            pushes=self._pushes(layer),
            shape="hv",
        )
        return figure.update_yaxes(range=[-0.02, 1.02], tickformat=".0%")

    def plot(self) -> go.Figure:
        """The survival curves."""
        return self.plot_survival()

    def _repr_html_(self) -> str:
        summary = self.summary()
        shown = [c for c in summary if not c.endswith(("_low", "_high"))]
        return markup.table(self.title, summary[shown], self.reading)


@dataclass(frozen=True, eq=False, repr=False)
class Divergence(Comparison):
    """First divergences by replay. `kl`, `[row of frame, step]`, is missing where not compared.

    >>> result = lens.divergence(prompts, layers=[0, 1], seeds=2, max_new_tokens=6)
    >>> figure = result.plot()
    >>> result.compare("D", "S matched to D")["layer"].tolist()
    [0, 1]
    """

    kl: Float[Tensor, "row step"]

    def kl_frame(self) -> pd.DataFrame:
        """KL(clean‖edited) in nats along the baseline's tokens: a row per frame row and `step`."""
        row, step = np.nonzero(self.kl.isfinite().numpy())
        labels = self.frame[["prompt", *self._keys, "seed"]].iloc[row].reset_index(drop=True)
        return labels.assign(step=step, kl=self.kl.numpy()[row, step].astype(float))

    def plot(self, *, value: str = "immediate") -> go.Figure:
        """Dose and response if there are doses, the depth map if layers, and otherwise survival."""
        if self.frame["layer"].nunique() > 1:
            return self.plot_depth(value=value)
        dosed = "dose" in self.frame and self.frame["dose"].nunique() > 1
        return self.plot_dose(value=value) if dosed else self.plot_survival()

    def plot_depth(self, *, value: str = "immediate") -> go.Figure:
        """The depth × condition map of `immediate`, `steps_unchanged` or `changed`."""
        summary = self._labelled(self.summary(), None, but="layer")
        return behaviour.depth_map(summary, value, _axis_title(value))

    def plot_dose(self, *, value: str = "immediate", layer: Any = None) -> go.Figure:
        """The response to each size of push."""
        if "dose" not in self.frame:
            raise Refusal("This result has no doses. Pass pushes=[0.1, 0.2, ...] to divergence.")
        title, summary = _axis_title(value), self._labelled(self.summary(), layer, but="dose")
        names = {value: "value", f"{value}_low": "low", f"{value}_high": "high"}
        return behaviour.curves(
            summary.rename(columns=names).sort_values("dose", kind="stable"),
            x="dose",
            title="Dose and response (95% intervals)",
            x_axis="size of the push, ‖Δh‖/‖h‖",
            y_axis=title,
            mode="lines+markers",
        )

    def plot_kl(self, *, layer: Any = None) -> go.Figure:
        """Mean KL by step. With `stop_early`, a step has only the outputs unchanged so far."""
        scope = "outputs not yet changed" if self.provenance["stop_early"] else "all outputs"
        frame = self._labelled(self.kl_frame(), layer)
        return behaviour.curves(
            statistics.mean_curves(frame, ["condition"], "step", "kl"),
            x="step",
            title=f"KL along the baseline's tokens, over {scope} (95% intervals)",
            x_axis="step",
            y_axis="mean KL(clean‖edited) in nats",
            pushes=self._pushes(layer),
        )


def _axis_title(value: str) -> str:
    if value not in VALUES:
        raise Refusal(f"Unknown value {value!r}. Choose from {', '.join(VALUES)}.")
    return VALUES[value]


def _columns(name: str, estimate: Sequence[Any]) -> dict[str, float]:
    """A value and its interval, as three columns."""
    return dict(zip((name, f"{name}_low", f"{name}_high"), map(float, estimate), strict=True))
