"""Figures of what edits do: survival, outcomes, the depth map, KL, recovery and decay."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from .by_layer import add_own_curve
from .style import (
    CONTROL,
    LEGEND_BELOW,
    add_curve,
    lines_for,
    only_once,
    panels,
    plain,
    whole_ticks,
)

# From mild to severe, in lightness as well as hue, and apart from the bins' colours.
OUTCOME_COLOURS = {
    "Equivalent": "#DDDDDD",
    "Variant": "#DDCC77",
    "Frame-shift": "#AA4499",
    "Failure": "#5544AA",
    "Unlabelled": "#88CCEE",
}


def curves(
    frame: pd.DataFrame,
    *,
    x: str,
    title: str,
    x_axis: str,
    y_axis: str,
    pushes: Mapping[str, float] | None = None,
    facet: str | None = None,
    shape: str = "linear",
    **trace: Any,
) -> go.Figure:
    """A curve with its band for each condition, and the size of its push in the legend."""
    parts = list(frame.groupby(facet, sort=False)) if facet else [("", frame)]
    figure = panels(title, [name for name, _ in parts], x=x_axis, y=y_axis)
    lines = lines_for(frame["condition"])
    for col, (_, panel) in enumerate(parts, start=1):
        for condition, curve in panel.groupby("condition", sort=False):
            name = f"{condition} (push {pushes[condition]:.2f})" if pushes else condition
            line = {**lines[condition], "shape": shape}
            add_curve(figure, curve, x, name, line, col=col, **trace)
    if frame[x].dtype.kind == "i":
        figure.update_xaxes(**whole_ticks(frame[x], max(4, 10 // len(parts))))
    figure.update_layout(showlegend=True, legend_tracegroupgap=2, legend_title_text="condition")
    return only_once(figure.update_layout(legend=LEGEND_BELOW if len(parts) > 1 else {}))


def depth_map(summary: pd.DataFrame, value: str, label: str) -> go.Figure:
    """A layer × condition map of one summary column, beside that of the push. Darker is more."""
    names = [label, "size of the push, ‖Δh‖/‖h‖"]
    conditions, layers = summary["condition"].unique(), summary["layer"].unique()
    height = max(320, 260 + 32 * len(conditions))
    figure = panels("Where each edit acts", names, x="edited layer", y="condition", height=height)
    numeric = summary["layer"].dtype.kind == "i" and set(pd.Series(layers).diff()[1:]) == {1}
    greys = ["#fafafa", "#444444"]
    for col, (column, scale) in enumerate(((value, "Purples"), ("push", greys)), start=1):
        grid = summary.pivot(index="condition", columns="layer", values=column)
        left, right = figure.get_subplot(1, col).xaxis.domain
        figure.add_heatmap(
            z=grid.loc[conditions, layers].to_numpy(float),
            x=layers if numeric else [str(layer) for layer in layers],
            y=[plain(condition) for condition in conditions],
            zmin=0,
            zmax=1 if column in ("immediate", "changed") else summary[column].max(),
            colorscale=scale,
            xgap=1,
            ygap=1,
            colorbar={"orientation": "h", "thickness": 10, "len": right - left},
            hovertemplate="%{y}, layer %{x}: %{z:.2f}<extra></extra>",
            row=1,
            col=col,
        )
        place = {"x": (left + right) / 2, "y": 0, "yref": "container", "yanchor": "bottom"}
        figure.data[-1].colorbar.update(place)
    figure.update_yaxes(type="category", autorange="reversed")
    return figure.update_xaxes(**whole_ticks(summary["layer"]) if numeric else {"type": "category"})


def _empty_rows(title: str, axis: str, pushes: Mapping[str, float]) -> go.Figure:
    """An empty figure with a row for each condition."""
    figure = panels(title, [""], x=axis, y="condition", height=190 + 34 * len(pushes))
    labels = [plain(f"{condition} (push {push:.2f})") for condition, push in pushes.items()]
    ticks = {"tickvals": list(range(len(pushes))), "ticktext": labels}
    return figure.update_yaxes(**ticks, range=[len(pushes) - 0.5, -0.5], zeroline=False)


def outcome_shares(shares: pd.DataFrame, pushes: Mapping[str, float]) -> go.Figure:
    """Stacked shares of the four outcomes."""
    figure = _empty_rows("What kind of change each edit makes", "share of outputs", pushes)
    for outcome, rows in shares.groupby("outcome", sort=False):
        figure.add_bar(
            x=rows["value"],
            y=rows["condition"].map(list(pushes).index),
            customdata=rows[["low", "high"]],
            name=outcome,
            orientation="h",
            marker_color=OUTCOME_COLOURS[outcome],
            hovertemplate="%{x:.0%} (%{customdata[0]:.0%} to %{customdata[1]:.0%})",
        )
    figure.update_xaxes(tickformat=".0%", range=[0, 1])
    return figure.update_layout(barmode="stack", legend_traceorder="normal")


def by_condition(summary: pd.DataFrame, title: str, axis: str) -> go.Figure:
    """A bar for each condition's `value`, with its interval."""
    pushes = dict(zip(summary["condition"], summary["push"], strict=True))
    figure, value = _empty_rows(title, axis, pushes), summary["value"]
    return figure.add_bar(
        x=value,
        y=list(range(len(summary))),
        orientation="h",
        error_x={"array": summary["high"] - value, "arrayminus": value - summary["low"]},
        error_x_color=CONTROL,
        marker_color=[line["color"] for line in lines_for(pushes).values()],
        marker_opacity=0.65,
        hoverinfo="x",
    )


def decay(own: pd.DataFrame, others: pd.DataFrame, fitted: pd.DataFrame) -> go.Figure:
    """Each part's cosine with its own first step and with other prompts', and F's fitted curve."""
    bins = [*own["bin"].unique()]
    title = "How far each part moves during generation (95% intervals)"
    figure = panels(title, bins, x="step", y="cosine with the part at step 0")
    for col, bin in enumerate(bins, start=1):
        add_own_curve(figure, own[own["bin"] == bin], "step", "the same prompt", col)
        line = {"color": CONTROL, "dash": "dash", "width": 1.4}
        add_curve(figure, others[others["bin"] == bin], "step", "other prompts", line, col=col)
        if bin == "F":
            line = {"color": "#7766CC", "dash": "dot", "width": 1.4}
            add_curve(figure, fitted, "step", "mean fitted decay", line, col=col)
    figure.update_layout(legend=LEGEND_BELOW)
    return only_once(figure.update_xaxes(**whole_ticks(own["step"], 4)))
